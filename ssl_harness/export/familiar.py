"""What the exported model takes for familiar, and from what distance on it marks an image."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from ..comparing import FEWEST_TO_JUDGE
from ..work.jobs import Job
from ..work.origins import origin
from ..work.store import Checkpoint, Payload
from ..work.stored import distances_from, remember, spec_for
from .model import known_features, summary_of

MARKED = 0.05  # the share of ordinary images that the threshold is set to mark


def what_is_familiar(job: Job, members: list[nn.Sequential]) -> tuple[list, dict[str, Any]]:
    """Each member's summary of the training images, and the ensemble's threshold."""
    found = [_of_member(job, member) for member in members]
    by_set = zip(*(each["distances"] for each in found), strict=True)
    test, *foreign = (torch.stack(by_member).mean(dim=0) for by_member in by_set)
    return [each["summary"] for each in found], _threshold(test, foreign, job.test.different)


def _of_member(job: Job, member: nn.Sequential) -> Payload:
    sets = [images.x for images in (job.test, *job.ood)]

    def compute(_: Checkpoint) -> Payload:
        summary = summary_of(known_features(member[0], job.train.x, job.device))
        return {"summary": summary, "distances": [distances_from(summary, member, x) for x in sets]}

    keys = [job.key_of(x) for x in (job.train.x, *sets)]
    return remember(job, "familiar", spec_for(job, "familiar", origin(member), sets=keys), compute)


def _threshold(test: Tensor, foreign: list[Tensor], different: int) -> dict[str, Any]:
    """The distance above which an image is called unfamiliar, and how many images that marks.

    It is fixed on the test images, which are new to the model and have no twin that it knows.
    It has no part in any score.
    """
    n, fixed_on = len(test), f"{different} different test images"
    if different < FEWEST_TO_JUDGE:
        return {"score": "Mahalanobis", "threshold": math.inf, "fixed_on": fixed_on}
    rank = math.ceil((1 - MARKED) * (n + 1))  # a new image is as likely to take any rank
    value = test.kthvalue(rank).values.item() * 1.0001 + 1e-6  # beyond a device's rounding
    found = {"score": "Mahalanobis", "threshold": value, "ordinary": 1 - rank / (n + 1)}
    if foreign:
        found["ood"] = (torch.cat(foreign) > value).double().mean().item()
    return found | {"fixed_on": fixed_on}
