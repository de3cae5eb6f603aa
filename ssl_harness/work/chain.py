"""Around `csghmc.sample`: the networks that it starts from, and its snapshots and checkpoints."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

import csghmc

from ..device import memory_format
from ..errors import UserError
from ..health import check_health
from ..networks import Mixed, build_encoder, copy_to, each_encoder, mlp
from ..precision import LossScaler, autocast_dtype
from ..progress import progress
from ..randomness import random_state, seed_for, set_random_state
from ..views import TwoViews
from ..whitening import freeze_if_whitened, whiten
from .jobs import Job
from .migration import upgrade_checkpoint
from .specs import Member, Pretraining
from .store import Checkpoint, Payload
from .watch import Watch

VIEW_SETTINGS = "epochs", "batch_size", "min_crop", "max_crop", "view_scale", "jitter", "min_steps"


def view_settings(run: Pretraining, device: torch.device, **changes: Any) -> dict[str, Any]:
    """The arguments of `two_views`. All methods with one seed get the same views."""
    own = {"seed": run.seed, "stream": run.restart, "layout": memory_format(device)}
    return {name: getattr(run, name) for name in VIEW_SETTINGS} | own | {"device": device} | changes


def new_networks(job: Job, run: Pretraining, x: Tensor, folds: Any) -> list[Any]:
    """Each network's encoder, projector and predictor. All methods with one seed start alike."""
    networks = []
    for fold in range(run.folds):
        torch.manual_seed(seed_for("weights", run.seed, run.restart, 0 if run.same_start else fold))
        encoder = build_encoder(run.encoder, run.widths, x.shape[1])
        if run.weights:
            encoder.load_state_dict(job.weights)
            freeze_if_whitened(encoder)
        for norm in (
            m for m in encoder.modules() if run.keep_norms and isinstance(m, nn.BatchNorm2d)
        ):
            # A few batches of views would spoil its statistics. Pre-training still normalises by
            # the batch, which keeps it stable, and all later stages by those statistics.
            norm.requires_grad_(False).momentum = 0
            if norm.affine and norm.running_var is not None:
                # A dead filter's output is constant. Any step on it would be magnified 300 times.
                norm.weight[norm.running_var < norm.eps] = 0
        projector, predictor = Mixed(), Mixed()
        if run.epochs:
            projector = mlp(encoder.width, run.output if run.folds > 1 else run.hidden, run.output)
            if run.folds > 1 or run.output_norm:  # the first is in P2, Tables 5 and 6
                projector.append(nn.BatchNorm1d(run.output, affine=not run.output_norm))
            predictor = mlp(run.output, run.hidden, run.output)
        for part in encoder, projector, predictor:
            part.precision = autocast_dtype(job.device, run.precision)
        networks.append(
            (encoder.place(job.device), *(h.to(job.device) for h in (projector, predictor)))
        )
        if run.whiten:  # never with its validation fold
            whiten(encoder, x[folds != fold] if run.folds > 1 else x)
    job.projectors[:] = [network[1] for network in networks]
    return networks


def due_after(member: Member, ends: Sequence[int], K: int) -> int:
    """After how many steps a member is saved. `ends` are the steps that give a sample.

    The extra snapshots lie a fiftieth of a cycle apart: the epoch ends of the paper's 50-epoch
    cycle, and still inside the sampling stage of a short one.
    """
    age = member.run.cycles - member.cycle
    if age >= len(ends):
        raise UserError(f"csghmc.is_sample marks {len(ends)} samples: fewer than --samples.")
    return ends[-1 - age] - member.back * max(K // 50, 1)


class Chain:
    """One pre-training, which goes on from its checkpoint and saves the run's members."""

    def __init__(
        self,
        job: Job,
        run: Pretraining,
        model: Any,
        sampler: Any,
        views: TwoViews,
        K: int,
        checkpoint: Checkpoint,
    ) -> None:
        self.job, self.run, self.model, self.sampler, self.views = job, run, model, sampler, views
        self.K, self.checkpoint, self.name = K, checkpoint, f"pre-training {job.name}"
        self.ends = [k for k in range(run.cycles * K + 1) if csghmc.is_sample(k, K)]
        self.due = {member: due_after(member, self.ends, K) for member in run.members()}
        self.scaler = LossScaler(sampler, job.device, autocast_dtype(job.device, run.precision))
        self.parts: Payload = {"model": model, "optimizer": sampler, "scaler": self.scaler}
        self.history = torch.empty(0)  # the loss of each step, up to the last checkpoint
        self.losses: list[Tensor] = []  # since then, still on the device
        self.readings: dict[int, Tensor] = {}  # of the thermometers, by the step, in this cycle
        if saved := checkpoint.state:
            earlier = (member for member, step in self.due.items() if step <= len(saved["loss"]))
            if all((job.store.root / member.file).exists() for member in earlier):
                upgrade_checkpoint(saved, sampler)
                self.history, self.readings = saved["loss"], dict(saved.get("readings", {}))
                for name in filter(saved.get, self.parts):
                    self.parts[name].load_state_dict(copy.deepcopy(saved[name]))

    @property
    def steps_done(self) -> int:
        return len(self.history) + len(self.losses)

    def train(self) -> Payload:
        """Returns each step's loss and rate, and the steps that gave a sample."""
        run, start, yielded = self.run, self.steps_done, []

        def note(loss: Tensor) -> None:
            self.losses.append(loss.detach())
            self.scaler.attach(loss)

        try:
            for encoder in csghmc.sample(
                self.model, self.sampler, self.rest(), self.K, start, note
            ):
                yielded.append(self.steps_done)
                self.keep(encoder, extras=False)
        except ValueError:  # if it has diverged, say where
            check_health(
                self.name, torch.tensor([*map(float, self.losses)]), self.model, len(self.history)
            )
            raise
        if yielded != [k for k in self.ends if k > start]:
            raise UserError("csghmc.sample must call `watch` each step, and yield at `is_sample`.")
        period = self.K if self.job.cyclical else 1  # a cycle of one step is a constant rate
        projectors = self.job.projectors if run.keeps_projectors else []
        return {
            "loss": self.history.tolist(),
            "rate": [csghmc.cyclical_lr(step, period, run.lr) for step in range(self.steps_done)],
            "samples": sorted({step for member, step in self.due.items() if not member.back}),
            "readings": [[step, *both.tolist()] for step, both in self.readings.items()],
            "projectors": [copy_to(g, torch.device("cpu")).state_dict() for g in projectors],
        }

    def rest(self) -> Iterator[tuple[Tensor, Tensor]]:
        """The views of the steps that remain. Between two of them, it saves what is due."""
        run, start, steps = self.run, self.steps_done, self.run.cycles * self.K
        watch = Watch(self.job, run, self.views, self.K)
        for step in (bar := progress(range(start, steps), self.name, steps, start)):
            epoch, within = divmod(step, self.views.epoch_steps)
            if within == 0 or step == start:
                torch.manual_seed(seed_for("noise", run.seed, run.restart, epoch))
                pairs = self.views.epoch(epoch)
                for _ in range(within):  # it was stopped inside this epoch
                    next(pairs)
                if within:
                    set_random_state(self.job.device, self.checkpoint.state["random"])
            yield next(pairs)
            self.keep(self.model.encoder, extras=True)  # Algorithm 1 yields only a cycle's end
            self.read_thermometers(step)
            if watch.is_due(step + 1):
                latest = [loss.cpu()[None] for loss in self.losses[-20:]]
                losses = torch.cat([self.history[-20:], *latest])[-20:]
                watch.look(self.model, step + 1, losses, self.readings)
            if (
                within + 1 == self.views.epoch_steps
                or step + 1 == steps
                or self.checkpoint.is_due()
            ):
                self.scaler.check(self.name, finished=step + 1 == steps)
                self.end_epoch()
                bar.set_postfix_str(f"loss {self.history[-20:].mean():.3f}{watch.latest}", False)

    def read_thermometers(self, step: int) -> None:
        """About 40 times in a cycle, and at its last step. `step` counts from 0."""
        self.readings = self.readings if step % self.K else {}
        is_due = (self.K - 1 - step % self.K) % max(self.K // 40, 1) == 0
        if is_due and "temperatures" in vars(type(self.sampler)):  # a subclass needs its own
            self.readings[step + 1] = self.sampler.temperatures().nan_to_num()

    def keep(self, encoder: nn.Module, extras: bool) -> None:
        for member, step in self.due.items():
            if step == self.steps_done and bool(member.back) == extras:
                self.job.store.save_encoder(member, each_encoder(encoder)[member.fold].state_dict())

    def end_epoch(self) -> None:
        latest, self.losses = torch.stack(self.losses).cpu(), []
        check_health(self.name, latest, self.model, len(self.history))
        self.history = torch.cat([self.history, latest])
        states = {name: part.state_dict() for name, part in self.parts.items()}
        states |= {"loss": self.history, "readings": self.readings}
        self.checkpoint.hold(states | {"random": random_state(self.job.device)})
