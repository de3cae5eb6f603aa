"""What happens between the steps of `csghmc.sample`: snapshots, checkpoints and health checks."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import csghmc

from ..device import device_of
from ..errors import UserError
from ..health import check_health
from ..networks import each_encoder
from ..options.methods import RULES
from ..precision import LossScaler, autocast_dtype
from ..progress import progress
from ..randomness import random_state, seed_for, set_random_state
from ..released import _upgrade_checkpoint
from ..views import TwoViews
from .jobs import Job
from .lab import Lab
from .specs import Member, Pretraining
from .store import WATCH_FILE, Payload, Store
from .watch import Watch

LONG_EPOCH_SECONDS = 60.0  # a longer epoch is saved in parts
RECENT_STEPS = 20


def due_after(member: Member, ends: Sequence[int], cycle_steps: int) -> int:
    """After how many steps a member is saved. `ends` are the steps that give a sample.

    The extra snapshots lie a fiftieth of a cycle apart: the epoch ends of the paper's 50-epoch
    cycle, and still inside the sampling stage of a short one.
    """
    age = member.run.cycles - member.cycle
    if age >= len(ends):
        raise UserError(f"csghmc.is_sample marks {len(ends)} samples: fewer than --samples.")
    return ends[-1 - age] - member.back * max(cycle_steps // 50, 1)


class Journal:
    """Brings a pre-training back to its last checkpoint, and keeps it saved from there on."""

    def __init__(
        self, store: Store, run: Pretraining, name: str, parts: Payload, due: dict[Member, int]
    ) -> None:
        """`parts` are the "model", the "optimizer" and the "scaler"."""
        self.store, self.run, self.parts, self.due = store, run, parts, due
        self.name = f"pre-training {name}"
        self.history = torch.empty(0)  # the loss of each step, up to the last checkpoint
        self.losses: list[Tensor] = []  # since then, still on the device
        self.device, self.noted = device_of(parts["model"]), time.monotonic()
        self.random: dict[str, Tensor] = {}  # the state of torch's generators at the checkpoint
        if saved := store.resume(run):
            kept = [store.encoder_path(m).exists() for m in due if due[m] <= len(saved["loss"])]
            if all(kept) and saved["model"].keys() == parts["model"].state_dict().keys():
                self.restore(saved)

    def restore(self, saved: Payload) -> None:
        _upgrade_checkpoint(saved, self.parts["optimizer"])
        self.history, self.random = saved["loss"], saved["random"]
        for name, part in self.parts.items():
            if saved[name]:
                part.load_state_dict(saved[name])

    @property
    def steps_done(self) -> int:
        return len(self.history) + len(self.losses)

    def recent_loss(self) -> float:
        """The mean of the last few steps. It waits for the device."""
        latest = [loss.cpu()[None] for loss in self.losses[-RECENT_STEPS:]]
        return torch.cat([self.history[-RECENT_STEPS:], *latest])[-RECENT_STEPS:].mean().item()

    def status(self, K: int) -> str:
        """The loss, the cycle and its stage, for the progress bar."""
        run, step = self.run, self.steps_done - 1
        words = [f"loss {self.recent_loss():.3f}"]
        if run.cycles > 1:
            words.append(f"cycle {step // K + 1}/{run.cycles}")
        if run.temperature:
            words.append("sampling" if csghmc.is_noisy(step, K, run.explore) else "exploring")
        return ", ".join(words)

    def steps(
        self,
        epoch_views: Callable[[int], Any],
        epoch_steps: int,
        steps: int,
        after_step: Callable[[], None],
        status: Callable[[], str] | None = None,
    ) -> Iterator[Any]:
        """The views of the steps that remain. The caller appends each step's loss to `losses`."""
        run, done = self.run, self.steps_done
        for step in progress(range(done, steps), self.name, steps, done, status=status):
            epoch, within = divmod(step, epoch_steps)
            if within == 0 or step == done:
                torch.manual_seed(seed_for("noise", run.seed, run.restart, epoch))
                views = epoch_views(epoch)
                for _ in range(within):  # it was stopped inside this epoch
                    next(views)
                if within:
                    set_random_state(self.device, self.random)
            yield next(views)
            if self.steps_done != step + 1:
                raise UserError("csghmc.sample must call `watch` once for each pair of views.")
            after_step()
            is_long = time.monotonic() - self.noted >= LONG_EPOCH_SECONDS
            if within + 1 == epoch_steps or step + 1 == steps or is_long:
                self.end_epoch((step + 1) / epoch_steps)

    def keep(self, members: Iterable[Member], encoder: nn.Module) -> None:
        """Save the encoder as those of the members that are due now."""
        for member in members:
            if self.due[member] == self.steps_done:
                self.store.save_encoder(member, each_encoder(encoder)[member.fold].state_dict())

    def end_epoch(self, epochs_done: float) -> None:
        latest, self.losses = torch.stack(self.losses).cpu(), []
        check_health(self.name, latest, self.parts["model"], len(self.history))
        self.history = torch.cat([self.history, latest])
        states = {name: part.state_dict() for name, part in self.parts.items()}
        states |= {"loss": self.history, "random": random_state(self.device)}
        self.store.end_epoch(self.run, states, epochs_done)
        self.noted = time.monotonic()

    def summary(self, rate: Callable[[int], float]) -> Payload:
        """Each step's loss and rate, and the steps that gave a sample."""
        return {
            "loss": self.history.tolist(),
            "rate": [rate(step) for step in range(self.steps_done)],
            "samples": sorted({step for member, step in self.due.items() if not member.back}),
        }


def sample_and_save(
    lab: Lab, run: Pretraining, job: Job, model: Any, sampler: Any, views: TwoViews, K: int
) -> Payload:
    """Run Algorithm 1 from the last checkpoint, and store the samples that `run` keeps."""
    steps = run.cycles * K
    ends = [k for k in range(steps + 1) if csghmc.is_sample(k, K)]
    due = {member: due_after(member, ends, K) for member in run.members()}
    scaler = LossScaler(sampler, lab.device, autocast_dtype(lab.device, run.precision))
    parts = {"model": model, "optimizer": sampler, "scaler": scaler}
    journal = Journal(lab.store, run, job.name, parts, due)
    monitor = Watch(lab.store.root / WATCH_FILE, job, run, views, K) if lab.watched else None

    def watch(loss: Tensor) -> None:
        journal.losses.append(loss.detach())
        scaler.attach(loss)

    start, yielded = journal.steps_done, []
    extras = [member for member in due if member.back]  # Algorithm 1 yields only a cycle's end

    def after_step() -> None:
        journal.keep(extras, model.encoder)
        if journal.steps_done % views.epoch_steps == 0 or journal.steps_done == steps:
            scaler.check(journal.name, finished=journal.steps_done == steps)
        if monitor and monitor.is_due(journal.steps_done):
            monitor.look(model, journal.steps_done, journal.recent_loss())

    status = partial(journal.status, K)
    remaining = journal.steps(views.epoch, views.epoch_steps, steps, after_step, status)
    for encoder in csghmc.sample(model, sampler, remaining, K, start, watch):
        yielded.append(journal.steps_done)
        journal.keep((member for member in due if not member.back), encoder)
    if yielded != [k for k in ends if k > start]:
        raise UserError("csghmc.sample must yield just where csghmc.is_sample says: edit that.")
    period = K if RULES[run.rule].cyclical else 1  # a cycle of one step is a constant rate
    return journal.summary(lambda step: csghmc.cyclical_lr(step, period, run.lr))


def save_untrained(store: Store, run: Pretraining, encoder: nn.Module) -> Payload:
    """What a run of no epochs leaves."""
    store.save_encoder(run.members()[0], encoder.state_dict())
    return {"loss": [], "rate": [], "samples": []}
