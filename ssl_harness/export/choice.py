"""The classifier that a run exports: the best kind that it has, with all of the labels.

The usual kind is the job's encoders, frozen, each with a logistic regression. With --weights it is
those weights, frozen. Another kind replaces that only if it wins on held-out training images.
"""

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from .. import finetuning
from ..comparing import FEWEST_TO_JUDGE
from ..networks import new_classifier, with_linear_head
from ..prediction import embed_on, predict
from ..work.jobs import Job, set_current_job
from ..work.origins import mark, origin
from ..work.specs import Snapshot
from ..work.store import Checkpoint, Payload
from ..work.stored import CPU, remember, spec_for
from . import logistic
from .familiar import what_is_familiar


class Export(NamedTuple):
    job: Job
    members: list[nn.Sequential]
    name: str
    reason: str  # if there was a choice
    known: list  # these two are as in model.pt
    unfamiliar: dict


def choose_export(job: Job) -> Export:
    set_current_job(job)
    ensemble = job.row_keys(members=len(job.members))["method"]
    encoders = [_load(job, member) for member in job.snapshots if not member.back]
    frozen, tuned = f"{ensemble}, frozen", f"{ensemble}, fine-tuned"

    kinds = {frozen: encoders}  # the usual one comes first
    if job.runs[0].weights:
        kinds = {"the given weights, frozen": [job.history.untrained]}
        kinds |= {frozen: encoders} if job.runs[0].epochs else {}
    if job.members and job.folds == 1 and job.settings.labels[-1] == 1:
        kinds[tuned] = encoders

    name, reason = _best_kind(job, {kind: each[0] for kind, each in kinds.items()}, tuned)
    members = job.members if name == tuned else _with_heads(job, kinds[name])
    return Export(job, members, name, reason, *what_is_familiar(job, members))


def _load(job: Job, member: Snapshot) -> nn.Module:
    return mark(job.store.load_encoder(member, job.history.untrained), member)


def _best_kind(job: Job, encoders: dict[str, nn.Module], tuned: str) -> tuple[str, str]:
    """Its name, and the reason. Each learns from three quarters of the images, with one encoder."""
    usual, *others = encoders
    fit, held = finetuning.labelled_subset(job.train.y, 1, 0.25, job.seed, job.train.twins)
    count = len(held) if job.train.twins is None else len(job.train.twins[held].unique())
    if not others:
        return usual, ""
    if count < FEWEST_TO_JUDGE:
        return usual, "There are too few training images to try another kind of model."

    nll = {kind: _held_out(job, encoders[kind], kind == tuned, fit, held) for kind in encoders}
    best = usual
    for kind in others:
        gains = nll[best] - nll[kind]
        if gains.mean() > gains.std() / count**0.5:  # by a standard error
            best = kind
    scores = "; ".join(f"{losses.mean():.3f} for {kind}" for kind, losses in nll.items())
    return best, f"On {len(held)} held-out training images, the NLL was {scores}."


def _held_out(job: Job, encoder: nn.Module, is_tuned: bool, fit: Tensor, held: Tensor) -> Tensor:
    """Each held-out image's NLL, after learning from the images `fit`."""
    x, y, classes = job.train.x, job.train.y, len(job.train.classes)
    twins = None if job.train.twins is None else job.train.twins[fit]
    options = job.finetune_options(1.0) if is_tuned else {}
    if options.pop("rates", None):
        options["lr"] = [row["value"] for row in job.rows if row["metric"] == "finetune_lr"][-1]

    def compute(checkpoint: Checkpoint) -> Payload:
        if is_tuned:
            more: Payload = {"twins": twins, "state": checkpoint.state, "save": checkpoint.hold}
            classifier = finetuning.finetune(encoder, x[fit], y[fit], **options, **more)
            return {"nll": F.cross_entropy(predict(classifier, x[held]), y[held], reduction="none")}
        features = embed_on(job.device, encoder, x[fit])
        variance = logistic.choose_variance(features, y[fit], classes, twins)
        head = logistic.fit(features, y[fit], classes, variance)
        return {"nll": logistic.losses(head, embed_on(job.device, encoder, x[held]), y[held])}

    images = job.key_of(x, y) + job.train.twins_key
    spec = spec_for(job, "choice", origin(encoder), images=images, held=job.seed, **options)
    return remember(job, "choice", spec, compute)["nll"]


def _with_heads(job: Job, encoders: list[nn.Module]) -> list[nn.Sequential]:
    """All take the prior that suits the first."""
    first, variance = _with_head(job, encoders[0], None)
    return [first, *(_with_head(job, encoder, variance)[0] for encoder in encoders[1:])]


def _with_head(job: Job, encoder: nn.Module, variance: float | None) -> tuple[nn.Sequential, float]:
    """The encoder with a logistic regression on all the labels, and the variance of its prior."""
    x, y, classes = job.train.x, job.train.y, len(job.train.classes)

    def compute(_: Checkpoint) -> Payload:
        features = embed_on(job.device, encoder, x)
        chosen = variance or logistic.choose_variance(features, y, classes, job.train.twins)
        return {"head": logistic.fit(features, y, classes, chosen), "variance": chosen}

    images = job.key_of(x, y) + job.train.twins_key
    spec = spec_for(job, "head", origin(encoder), images=images, variance=variance)
    content = remember(job, "head", spec, compute)
    classifier = with_linear_head(
        new_classifier(encoder, x.shape[1], classes, CPU), content["head"]
    )
    return mark(classifier, spec), content["variance"]
