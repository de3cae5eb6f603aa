"""The classifier that a run exports: the best kind that it has, with all of the labels.

The usual kind is the job's encoders, frozen, each with a logistic regression. With --weights it is
those weights, frozen. Another kind replaces that only if it wins on held-out training images.
"""

import torch.nn.functional as F
from torch import Tensor, nn

from ..comparing import FEWEST_TO_JUDGE
from ..device import device_of
from ..finetuning import finetune, labelled_subset
from ..networks import new_classifier, with_linear_head
from ..prediction import embed_on, predict
from ..work.jobs import Job
from . import logistic


def choose_members(job: Job, untrained: nn.Module) -> tuple[list[nn.Sequential], str, str]:
    """The ensemble, its name, and the reason for it if there was a choice."""
    snapshots = job.snapshots or [each for run in job.runs for each in run.snapshots()]
    encoders = [job.store.load_encoder(each, untrained) for each in snapshots if not each.back]
    ensemble = job.row_keys(members=len(encoders))["method"]
    frozen, tuned = f"{ensemble}, frozen", f"{ensemble}, fine-tuned"

    kinds = {frozen: encoders}  # the usual one comes first
    if job.runs[0].weights:
        kinds = {"the given weights, frozen": [untrained]}
        kinds |= {frozen: encoders} if job.runs[0].epochs else {}
    if job.members and job.folds == 1 and job.settings.labels[-1] == 1:
        kinds[tuned] = encoders

    name, reason = _best_kind(job, {kind: each[0] for kind, each in kinds.items()}, tuned)
    return job.members if name == tuned else _with_heads(job, kinds[name]), name, reason


def _best_kind(job: Job, encoders: dict[str, nn.Module], tuned: str) -> tuple[str, str]:
    """Its name, and the reason. Each learns from three quarters of the images, with one encoder."""
    usual, *others = encoders
    fit, held = labelled_subset(job.train.y, 1, 0.25, job.seed, job.train.twins)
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
    if is_tuned:
        options = job.finetune_options(1.0) | job.checkpoint()
        options["twins"] = twins
        chosen = [row["value"] for row in job.rows if row["metric"] == "finetune_lr"]
        options["lr"] = chosen[-1] if chosen else options["lr"]
        classifier = finetune(encoder, x[fit], y[fit], **options)
        return F.cross_entropy(predict(classifier, x[held]), y[held], reduction="none")
    features = embed_on(job.device, encoder, x[fit])
    variance = logistic.choose_variance(features, y[fit], classes, twins)
    head = logistic.fit(features, y[fit], classes, variance)
    return logistic.losses(head, embed_on(job.device, encoder, x[held]), y[held])


def _with_heads(job: Job, encoders: list[nn.Module]) -> list[nn.Sequential]:
    """Each gets a logistic regression on all the labels, under the prior that suits the first."""
    x, y, classes = job.train.x, job.train.y, len(job.train.classes)
    members, variance = [], None
    for encoder in encoders:
        features = embed_on(job.device, encoder, x)
        variance = variance or logistic.choose_variance(features, y, classes, job.train.twins)
        head = logistic.fit(features, y, classes, variance)
        del features  # they may fill most of a card
        classifier = new_classifier(encoder, x.shape[1], classes, device_of(encoder))
        members.append(with_linear_head(classifier, head))
    return members
