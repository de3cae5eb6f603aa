"""What the exported model takes for familiar, and from what distance on it marks an image."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from ..comparing import FEWEST_TO_JUDGE, MARKED
from ..networks import copy_to
from ..prediction import predict
from ..work.extras import known_features
from ..work.jobs import Job
from .model import distance, summary_of


def what_is_familiar(job: Job, members: list[nn.Sequential]) -> tuple[list, dict[str, Any], list]:
    """Each member's summary of the training images, and the ensemble's threshold.

    With them come the logits [members, N, C] of the test images, and of each foreign set.
    """
    summaries = [summary_of(known_features(m[0], job.train.x, job.device)) for m in members]
    logits, distances = [], []
    for images in job.test, *job.ood:
        pairs = zip(members, summaries, strict=True)
        found = [_logits_and_distances(m, images.x, known, job.device) for m, known in pairs]
        logits.append(torch.stack([each for each, _ in found]))
        distances.append(torch.stack([each for _, each in found]).mean(dim=0))
    return summaries, _threshold(distances[0], distances[1:], job.test.different), logits


def _logits_and_distances(
    member: nn.Sequential, x: Tensor, summary: list, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Both come from one pass, in which the images' features never leave the device."""
    summary = [{name: part.to(device) for name, part in each.items()} for each in summary]
    member, batches = copy_to(member, device), []
    member[0].register_forward_hook(lambda _, __, z: batches.append(distance(z, summary)))
    return predict(member, x), torch.cat(batches).cpu()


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
