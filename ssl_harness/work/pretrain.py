"""The one pre-training loop: lines 1-4 of Algorithm 1, around any objective and update rule."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..augment import Augmenter, draw
from ..device import Shelf, Stepper, autocast_dtype
from ..networks import Parts, build_parts
from ..progress import progress
from .specs import Member, Pretraining, seed_for
from .store import Payload
from .training import (
    Lab,
    batches,
    check_health,
    epoch_shape,
    generator_for,
    restore,
    training_state,
)


@dataclass(frozen=True)
class Learner:
    """A method, as evaluate.py assembles it from the idea files."""

    objective: Any  # a module with .loss(x1, x2) and .after_step()
    optimizer: torch.optim.Optimizer
    rate: Callable[[int], float]  # the learning rate of each step, counted from 0
    sets_own_rate: bool  # if not, the loop sets it
    cycle_ends: Sequence[int]  # the numbers of steps after which a cycle is complete


# (spec, each network's parts, images that a network trains on, steps in a cycle) -> the method
Assemble = Callable[[Pretraining, list[Parts], int, int], Learner]


class Loop:
    """A pre-training, step by step. With `folds`, a batch is an equal draw from each in turn."""

    def __init__(
        self, lab: Lab, run: Pretraining, pixels: Tensor, assemble: Assemble, folds: Tensor | None
    ) -> None:
        self.run, self.device = run, lab.device
        folds = torch.zeros(len(pixels)) if folds is None else folds
        self.groups = [(folds == i).nonzero()[:, 0] for i in range(run.folds)]
        seen = max(run.folds - 1, 1)  # the groups that one network trains on
        smallest = min(map(len, self.groups))
        share = max(run.batch_size // seen, 2)  # BatchNorm needs two
        self.epoch_steps, self.share = epoch_shape(smallest, share, run.min_steps)
        self.cycle_steps = run.epochs * self.epoch_steps // run.cycles
        self.steps = run.cycles * self.cycle_steps

        self.parts = [build_parts(run, i, lab.device, lab.weights) for i in range(run.folds)]
        self.learner = assemble(run, self.parts, len(pixels) * seen // run.folds, self.cycle_steps)
        dtype = autocast_dtype(lab.device, run.precision)
        self.stepper = Stepper(self.learner.optimizer, lab.device, dtype)
        self.shelf = Shelf(pixels, lab.device)
        self.augment = Augmenter(pixels.shape[1], lab.device)

    def views(self, epoch: int) -> Iterator[list[Tensor]]:
        """Lines 2-4: each step's two views. Methods with one seed get the same ones."""
        run = self.run
        random = generator_for("views", run.seed, run.restart, epoch)
        drawn = [g[batches(len(g), self.epoch_steps, self.share, random)] for g in self.groups]
        order = torch.cat(drawn, dim=1)  # [steps, folds × share]
        choices = draw(2 * order.numel(), run.min_crop, run.jitter, random)
        choices = choices.view(len(order), 2, order.shape[1], -1).to(self.device)
        for index, choice in zip(order.to(self.shelf.home), choices, strict=True):
            yield self.augment(self.shelf[index], choice)

    def step(self, step: int, x1: Tensor, x2: Tensor) -> Tensor:
        """Lines 5-17. Nothing here waits for the device, so the loss stays on it."""
        learner = self.learner
        if not learner.sets_own_rate:
            for group in learner.optimizer.param_groups:
                group["lr"] = learner.rate(step)
        loss = learner.objective.loss(x1, x2)
        self.stepper(loss)
        learner.objective.after_step()
        return loss.detach()

    def due(self, member: Member) -> int:
        """After how many steps a member is saved.

        The extra snapshots lie a fiftieth of a cycle apart: the epoch ends of the paper's
        50-epoch cycle, and still inside the sampling stage of a short one.
        """
        return self.learner.cycle_ends[member.cycle - 1] - member.back * max(
            self.cycle_steps // 50, 1
        )


def pretrain(
    lab: Lab,
    run: Pretraining,
    name: str,
    pixels: Tensor,
    assemble: Assemble,
    folds: Tensor | None = None,
) -> Payload:
    """Make sure that the run's encoders are stored. Returns each step's loss and rate."""

    def compute() -> Payload:
        if run.epochs:
            return train(lab, Loop(lab, run, pixels, assemble, folds), name)
        encoder = build_parts(run, 0, lab.device, lab.weights).encoder
        lab.store.save_encoder(run.members()[0], encoder.state_dict())
        return {"loss": [], "rate": [], "samples": []}

    return lab.store.once(run, compute)


def train(lab: Lab, loop: Loop, name: str) -> Payload:
    run, store = loop.run, lab.store
    model: nn.Module = loop.learner.objective
    due = {member: loop.due(member) for member in run.members()}
    history = torch.empty(0)  # the loss of each step so far
    if saved := store.resume(run):
        kept = [store.encoder_path(m).exists() for m in due if due[m] <= len(saved["loss"])]
        if all(kept):
            restore(model, loop.stepper, saved)
            history = saved["loss"]

    losses: list[Tensor] = []  # of this epoch
    remaining = range(len(history), loop.steps)
    for step in progress(remaining, f"pre-training {name}", loop.steps, len(history)):
        epoch, within = divmod(step, loop.epoch_steps)
        if within == 0:
            torch.manual_seed(seed_for("noise", run.seed, run.restart, epoch))
            views = loop.views(epoch)
        losses.append(loop.step(step, *next(views)))
        if step + 1 in due.values():  # lines 18-19
            for member in (m for m in due if due[m] == step + 1):
                store.save_encoder(member, loop.parts[member.fold].encoder.state_dict())
        if within + 1 == loop.epoch_steps or step + 1 == loop.steps:
            latest, losses = torch.stack(losses).cpu(), []
            check_health(f"pre-training {name}", latest, model, len(history))
            history = torch.cat([history, latest])
            store.checkpoint(run, training_state(model, loop.stepper) | {"loss": history})
    return {
        "loss": history.tolist(),
        "rate": [loop.learner.rate(step) for step in range(loop.steps)],
        "samples": sorted({step for member, step in due.items() if not member.back}),
    }
