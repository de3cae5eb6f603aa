"""How far a job's samples lie apart: its rows of results, and the data for the posterior's map."""

import base64
from collections.abc import Sequence
from itertools import combinations
from statistics import fmean
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import ood

from ..comparing import align, centred, cka, weight_cosine
from ..data.images import Images
from ..prediction import embed
from ..randomness import generator_for
from ._findings import Findings

COMPARED, MAPPED, THUMBNAIL = 500, 8, 32  # test images; those of them on the map; their pixels


def varied(images: Images, count: int) -> Tensor:
    """A seeded choice of images, in which each class has one before any has two."""
    order = torch.randperm(len(images), generator=generator_for("figure"))[:COMPARED]
    earlier = (images.y[order, None] == images.y[order]).tril().sum(dim=1)  # of its own class
    return order[earlier.argsort(stable=True)][:count]


def compare_samples(
    found: Findings, encoders: Sequence[nn.Module], logits: Tensor, device: Any, **keys: Any
) -> None:
    """`logits` [S, N, C] are those of the fine-tuned samples, for the test images."""
    if len(encoders) < 2:
        return
    test, keys = found.job.inputs.test, keys | {"members": len(encoders)}
    x = test.x[varied(test, COMPARED)]
    features = [embed(encoder, x, device) for encoder in encoders]
    if found.job._measures("diversity"):
        scores = {
            "weight_cosine": fmean(weight_cosine(a, b) for a, b in combinations(encoders, 2)),
            "cka": fmean(cka(a, b) for a, b in combinations(features, 2)),
            "member_accuracy": fmean(ood.accuracy(member, test.y) for member in logits),
        }
        found.add(scores, **keys)
    directions = [F.normalize(centred(z), dim=1) for z in features]  # or a few images fill the map
    found.curve("posterior", posterior_map(align(directions)) | thumbnails(x[:MAPPED]), **keys)


def posterior_map(aligned: Tensor) -> dict[str, Any]:
    """The first few images, in the plane that spreads them most: [S, N, d] -> [S, MAPPED, 2].

    A plane hides most of a cloud, so `radius` is measured in all d dimensions: how far a sample's
    point lies from its cloud's centre, over how far a centre lies from the mean of all images.
    So is `drift`: how far the first sample lies from the last, in steps between neighbours.
    """
    centres = aligned.mean(dim=0)
    radius = (aligned.var(dim=0).sum() / centres.square().sum().clamp(min=1e-30)).sqrt()
    step = aligned.diff(dim=0).square().sum() / (len(aligned) - 1)
    drift = ((aligned[0] - aligned[-1]).square().sum() / step.clamp(min=1e-30)).sqrt()
    middle = centres[:MAPPED].mean(dim=0)
    plane = torch.linalg.svd(centres[:MAPPED] - middle, full_matrices=False).Vh[:2]
    points = (aligned[:, :MAPPED] - middle) @ plane.T
    points = F.pad(points, (0, 2 - len(plane)))  # an encoder may have only one feature
    points = points.round(decimals=5)
    return {"points": points.tolist(), "radius": radius.item(), "drift": drift.item()}


def thumbnails(pixels: Tensor) -> dict[str, Any]:
    """Small copies as text, so that the figure can be drawn without the data."""
    side = min(pixels.shape[1], THUMBNAIL)
    small = F.adaptive_avg_pool2d(pixels.permute(0, 3, 1, 2).float(), side).permute(0, 2, 3, 1)
    return {"side": side, "pixels": base64.b64encode(small.byte().numpy().tobytes()).decode()}
