"""Which classifier a run exports. With --weights, their frozen encoder is a candidate too."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

import ood

from .. import finetuning, probing
from . import stored
from .jobs import Job, set_current_job
from .origins import mark, origin
from .store import Checkpoint, Payload


class Export(NamedTuple):
    job: Job  # its `members` are the classifiers
    name: str
    reason: str = ""  # if there was a choice


def choose_export(job: Job) -> Export:
    """Given weights win, unless fine-tuning beats them by a standard error on held-out images."""
    set_current_job(job)
    method = job.row_keys(members=len(job.members))["method"]
    if not (job.runs[0].weights and job.members):
        return Export(job, method)
    share, last = job.settings.labels[-1], job.samples[0]
    gains = _gains_over_start(
        job, mark(job.store.load_encoder(last, job.history.untrained), last), share
    )
    gain, error = gains.mean().item(), gains.std().item() / len(gains) ** 0.5
    x, y = job.train.x, job.train.y
    frozen = stored.probe(job.history.untrained, x, y, labels=share, **job.probe_options())
    accuracy = ood.accuracy(stored.predict(frozen, job.test.x), job.test.y)
    if gain <= error:
        job.members = [frozen]
        method = "the given weights, frozen, with a probe"
    reason = (
        f"Exported: {method}. On {len(gains)} held-out training images, {job.method_name}'s "
        f"fine-tuning changes the frozen weights' Brier score by {-gain:+.3f} ± {error:.3f}, where "
        f"lower is better. On the test images, the frozen weights score {accuracy:.1%}."
    )
    return Export(job, method, reason)


def _gains_over_start(job: Job, encoder: nn.Module, share: float) -> Tensor:
    """For each held-out image, how much fine-tuning beats a probe of the starting weights.

    Both learn from three quarters of the labels, and get the Brier score on the rest.
    """
    x, y = job.train.x, job.train.y
    fit, held = finetuning.labelled_subset(y, share, 0.25, job.seed)
    if len(held) < 2:
        return torch.zeros(2)
    tuning, probing_options = job.finetune_options(share), job.probe_options()
    tuning["holdout"] = 0
    if tuning.pop("rates", None):
        tuning["lr"] = [row["value"] for row in job.rows if row["metric"] == "finetune_lr"][-1]

    def compute(_: Checkpoint) -> Payload:
        frozen = probing.probe(job.history.untrained, x[fit], y[fit], **probing_options)
        tuned = finetuning.finetune(encoder, x[fit], y[fit], **tuning)
        before = finetuning.brier_scores(frozen, x[held], y[held])
        return {"gains": before - finetuning.brier_scores(tuned, x[held], y[held])}

    options = [each | {"device": None} for each in (tuning, probing_options)]
    arguments = {"images": job.key_of(x, y), "labels": share, "options": options}
    spec = stored.spec_for(job, "choice", origin(encoder), **arguments)
    return stored.remember(job, "choice", spec, compute)["gains"]
