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
from .attributes import pack, pack_attributes, unpack, unpack_attributes
from .jobs import Job
from .migration import upgrade_checkpoint
from .specs import Pretraining, Snapshot
from .store import Checkpoint, Payload
from .watch import Watch

CPU = torch.device("cpu")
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
        if run.keep_norms:
            _freeze_norms(encoder)
        projector, predictor = _new_heads(run, encoder.width) if run.epochs else (Mixed(), Mixed())
        encoder.place(job.device)
        precision = autocast_dtype(job.device, run.precision)
        encoder.precision = projector.precision = predictor.precision = precision
        if run.whiten:  # never with its validation fold
            whiten(encoder, x[folds != fold] if folds is not None else x)
        networks.append((encoder, projector.to(job.device), predictor.to(job.device)))
    job.projectors[:] = [projector for _, projector, _ in networks]
    return networks


def _new_heads(run: Pretraining, features: int) -> tuple[Mixed, Mixed]:
    if run.folds > 1:  # P2, Tables 5 and 6
        projector = mlp(features, run.output, run.output).append(nn.BatchNorm1d(run.output))
    else:
        projector = mlp(features, run.hidden, run.output)
        if run.output_norm:
            projector.append(nn.BatchNorm1d(run.output, affine=False))
    return projector, mlp(run.output, run.hidden, run.output)


def _freeze_norms(encoder: nn.Module) -> None:
    """A few batches of views would spoil BatchNorm's statistics.

    Pre-training still normalises by the batch, which keeps it stable. Later stages use the old
    statistics.
    """
    for norm in encoder.modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.requires_grad_(False)
            norm.momentum = 0
            if norm.affine and norm.running_var is not None:
                # A dead filter's output is constant. Any step on it would be magnified 300 times.
                norm.weight[norm.running_var < norm.eps] = 0


def due_after(snapshot: Snapshot, sample_steps: Sequence[int], K: int) -> int:
    """After how many steps a snapshot is saved. `sample_steps` are the cycles' ends.

    The extra snapshots lie a fiftieth of a cycle apart: the epoch ends of the paper's 50-epoch
    cycle, and still inside the sampling stage of a short one.
    """
    age = snapshot.run.cycles - snapshot.cycle
    if age >= len(sample_steps):
        raise UserError(
            f"csghmc.is_sample marks {len(sample_steps)} samples: fewer than --samples."
        )
    return sample_steps[-1 - age] - snapshot.back * max(K // 50, 1)


class Chain:
    """One pre-training, which goes on from its checkpoint and saves the run's snapshots."""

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
        self.sample_steps = [k for k in range(run.cycles * K + 1) if csghmc.is_sample(k, K)]
        self.due = {
            snapshot: due_after(snapshot, self.sample_steps, K) for snapshot in run.snapshots()
        }
        self.scaler = LossScaler(sampler, job.device, autocast_dtype(job.device, run.precision))
        self.parts: Payload = {"model": model, "optimizer": sampler, "scaler": self.scaler}
        self.owners = dict(model.named_modules(prefix="model"), optimizer=sampler)  # of attributes
        self.saved_losses = torch.empty(0)  # of each step, up to the last checkpoint
        self.new_losses: list[Tensor] = []  # since then, still on the device
        self.readings: dict[int, Tensor] = {}  # its temperatures in this cycle, by the step
        if checkpoint.state:
            self.resume(checkpoint.state)

    @property
    def steps_done(self) -> int:
        return len(self.saved_losses) + len(self.new_losses)

    def resume(self, saved: Payload) -> None:
        """Unless one of its earlier encoders has been deleted. Then it starts again."""
        earlier = [snapshot for snapshot, step in self.due.items() if step <= len(saved["loss"])]
        if all((self.job.store.root / snapshot.file).exists() for snapshot in earlier):
            upgrade_checkpoint(saved, self.sampler)
            self.saved_losses, self.readings = saved["loss"], dict(saved.get("readings", {}))
            for name, part in self.parts.items():
                if saved.get(name):
                    part.load_state_dict(unpack(copy.deepcopy(saved[name]), part.state_dict(), CPU))
            for name, attributes in copy.deepcopy(saved.get("attributes", {})).items():
                unpack_attributes(self.owners[name], attributes, self.job.device)

    def train(self) -> Payload:
        """Returns each step's loss and rate, and the steps that gave a sample."""
        run, start, yielded_at = self.run, self.steps_done, []
        views = self.remaining_views()
        try:
            for encoder in csghmc.sample(self.model, self.sampler, views, self.K, start, self.note):
                yielded_at.append(self.steps_done)
                self.save_snapshots(encoder, at_a_cycles_end=True)
        except ValueError:  # if it has diverged, say where
            losses = torch.tensor([*map(float, self.new_losses)])
            check_health(self.name, losses, self.model, len(self.saved_losses))
            raise
        if yielded_at != [k for k in self.sample_steps if k > start]:
            raise UserError("csghmc.sample must call `watch` each step, and yield at `is_sample`.")
        period = self.K if self.job.cyclical else 1  # a cycle of one step is a constant rate
        projectors = self.job.projectors if run.keeps_projectors else []
        return {
            "loss": self.saved_losses.tolist(),
            "rate": [csghmc.cyclical_lr(step, period, run.lr) for step in range(self.steps_done)],
            "samples": sorted({step for snapshot, step in self.due.items() if not snapshot.back}),
            "readings": [[step, *both.tolist()] for step, both in self.readings.items()],
            "projectors": [copy_to(g, CPU).state_dict() for g in projectors],
        }

    def note(self, loss: Tensor) -> None:
        self.new_losses.append(loss.detach())
        self.scaler.attach(loss)

    def remaining_views(self) -> Iterator[tuple[Tensor, Tensor]]:
        """The views of the steps that remain. Between two of them, it saves what is due."""
        start, steps = self.steps_done, self.run.cycles * self.K
        watch = Watch(self.job, self.run, self.views, self.K)
        bar = progress(range(start, steps), self.name, steps, start)
        for step in bar:
            if step == start or step % self.views.epoch_steps == 0:
                pairs = self.rest_of_epoch(step)
            yield next(pairs)

            done = step + 1
            self.save_snapshots(self.model.encoder, at_a_cycles_end=False)
            self.read_thermometers(step)
            if watch.is_due(done):
                watch.look(self.model, done, self.recent_loss(), self.readings)
            if done % self.views.epoch_steps == 0 or done == steps or self.checkpoint.is_due():
                self.scaler.check(self.name, finished=done == steps)
                self.hold_checkpoint()
                bar.set_postfix_str(f"loss {self.recent_loss():.3f}{watch.latest}", refresh=False)

    def rest_of_epoch(self, step: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Each epoch has its own seed, so a run that goes on draws the same views and noise."""
        epoch, skipped = divmod(step, self.views.epoch_steps)
        torch.manual_seed(seed_for("noise", self.run.seed, self.run.restart, epoch))
        pairs = self.views.epoch(epoch)
        if skipped:  # it was stopped inside this epoch
            for _ in range(skipped):
                next(pairs)
            set_random_state(self.job.device, self.checkpoint.state["random"])
        return pairs

    def recent_loss(self) -> float:
        new = [loss.cpu()[None] for loss in self.new_losses[-20:]]
        return torch.cat([self.saved_losses[-20:], *new])[-20:].mean().item()

    def read_thermometers(self, step: int) -> None:
        """Keep the sampler's `temperatures()`, about 40 times a cycle. `step` counts from 0."""
        if step % self.K == 0:
            self.readings = {}
        steps_left = self.K - 1 - step % self.K
        has_thermometers = "temperatures" in vars(type(self.sampler))  # a subclass needs its own
        if has_thermometers and steps_left % max(self.K // 40, 1) == 0:
            self.readings[step + 1] = self.sampler.temperatures().nan_to_num()

    def save_snapshots(self, encoder: nn.Module, at_a_cycles_end: bool) -> None:
        """Algorithm 1 yields only a cycle's end. Earlier snapshots are of the live model."""
        for snapshot, step in self.due.items():
            if step == self.steps_done and (snapshot.back == 0) == at_a_cycles_end:
                self.job.store.save_encoder(
                    snapshot, each_encoder(encoder)[snapshot.fold].state_dict()
                )

    def hold_checkpoint(self) -> None:
        losses = torch.stack(self.new_losses).cpu()
        self.new_losses = []
        check_health(self.name, losses, self.model, len(self.saved_losses))
        self.saved_losses = torch.cat([self.saved_losses, losses])
        state = {name: pack(part.state_dict()) for name, part in self.parts.items()}
        state["attributes"] = {name: pack_attributes(each) for name, each in self.owners.items()}
        state |= {"loss": self.saved_losses, "readings": self.readings}
        self.checkpoint.hold(state | {"random": random_state(self.job.device)})
