"""Release 1.0's `ssl_harness.pretrain`, and `evaluate.assemble`, on today's machinery."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

import csghmc

from ..options.methods import OBJECTIVES, RULES, Method
from ..precision import autocast_dtype
from ..work.journal import Journal, due_after, save_untrained
from ..work.lab import Lab, Parts, build_networks, build_parts  # noqa: F401
from ..work.specs import Member, Pretraining
from ..work.store import Payload
from ..work.stored import views_for
from .leftovers import Stepper


@dataclass(frozen=True)
class Learner:
    objective: Any  # a module with .loss(x1, x2) and .after_step()
    optimizer: torch.optim.Optimizer
    rate: Callable[[int], float]  # the learning rate of each step, counted from 0
    sets_own_rate: bool  # if not, the loop sets it
    cycle_ends: Sequence[int]  # the numbers of steps after which a cycle is complete


Assemble = Callable[[Pretraining, list[Parts], int, int], Learner]


def assemble(run: Pretraining, parts: list[Parts], n: int, cycle_steps: int) -> Learner:
    Method("", run.objective, run.rule).check()
    objective, rule = OBJECTIVES[run.objective].build(parts, run), RULES[run.rule]
    theta = [weight for weight in objective.parameters() if weight.requires_grad]
    plain = run.rule in ("sgd", "cyclic")  # a Learner's SGD takes its rate from the loop
    optimizer = (RULES["sgd"] if plain else rule).build(theta, run, n, cycle_steps)
    rate = partial(csghmc.cyclical_lr, cycle_steps=cycle_steps if rule.cyclical else 1, lr0=run.lr)
    ends = [k for k in range(run.cycles * cycle_steps + 1) if csghmc.is_sample(k, cycle_steps)]
    return Learner(objective, optimizer, rate, not plain, ends)


class Loop:
    """A pre-training that its caller takes step by step."""

    def __init__(
        self, lab: Lab, run: Pretraining, pixels: Tensor, assemble: Assemble, folds: Tensor | None
    ) -> None:
        self.run, self.device = run, lab.device
        self.two_views = views = views_for(run, pixels, folds, lab.device)
        self.groups, self.epoch_steps, self.share = views.groups, views.epoch_steps, views.share
        self.cycle_steps = len(views) // run.cycles
        self.steps = run.cycles * self.cycle_steps
        self.parts = build_networks(lab, run, pixels, folds)
        self.learner = assemble(run, self.parts, views.n, self.cycle_steps)
        dtype = autocast_dtype(lab.device, run.precision)
        self.stepper = Stepper(self.learner.optimizer, lab.device, dtype)
        self.shelf, self.augment = views.images, views.augment

    def views(self, epoch: int) -> Iterator[list[Tensor]]:
        self.two_views.images, self.two_views.augment = self.shelf, self.augment
        return map(list, self.two_views.epoch(epoch))

    def step(self, step: int, x1: Tensor, x2: Tensor) -> Tensor:
        learner = self.learner
        if not learner.sets_own_rate:
            for group in learner.optimizer.param_groups:
                group["lr"] = learner.rate(step)
        loss = learner.objective.loss(x1, x2)
        self.stepper(loss)
        learner.objective.after_step()
        return loss.detach()

    def due(self, member: Member) -> int:
        return due_after(member, self.learner.cycle_ends[: self.run.cycles], self.cycle_steps)


def pretrain(
    lab: Lab,
    run: Pretraining,
    name: str,
    pixels: Tensor,
    assemble: Assemble,
    folds: Tensor | None = None,
) -> Payload:
    def compute() -> Payload:
        if run.epochs:
            return train(lab, Loop(lab, run, pixels, assemble, folds), name)
        return save_untrained(lab.store, run, build_networks(lab, run, pixels, folds)[0].encoder)

    return lab.store.once(run, compute)


def train(lab: Lab, loop: Loop, name: str) -> Payload:
    learner, due = loop.learner, {member: loop.due(member) for member in loop.run.members()}
    parts = {"model": learner.objective, "optimizer": learner.optimizer}
    journal = Journal(lab.store, loop.run, name, parts | {"scaler": loop.stepper.scaler}, due)
    encoders = torch.nn.ModuleList(part.encoder for part in loop.parts)
    keep = partial(journal.keep, due, encoders)
    for views in journal.steps(loop.views, loop.epoch_steps, loop.steps, keep):
        journal.losses.append(loop.step(journal.steps_done, *views))
    return journal.summary(learner.rate)
