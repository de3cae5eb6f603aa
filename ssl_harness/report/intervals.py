"""The difference between two scores, with its paired 95% interval, and that in words."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

import ood

from ..comparing import FEWEST_TO_JUDGE
from ..work.evidence import from_text
from .tables import Row, by_seed, distinct, select, style_of

RowKeys = dict[str, Any]  # they select the rows of one score
WORDS = {1: "better", 0: "no clear difference", -1: "worse"}
NEUTRAL = {1: "higher", 0: "no clear difference", -1: "lower"}
LEAKS = {1: "leaks", 0: "no clear leak", -1: "below the control"}


@dataclass(frozen=True)
class Difference:
    score: float
    baseline: float
    margin: float
    over: str  # what the interval is over
    is_across_versions: bool  # did different code compute the two?

    @property
    def sign(self) -> int:
        """0 if the interval includes 0."""
        gap = self.score - self.baseline
        return (gap > self.margin) - (gap < -self.margin)

    @property
    def barely_passes(self) -> bool:
        return self.margin < abs(self.score - self.baseline) < 1.5 * self.margin


def difference(rows: list[Row], curves: list[Row], a: RowKeys, b: RowKeys) -> Difference | None:
    """Compare the score `a` with `b`, at the seeds that both have.

    The interval is the wider of two: that over the seeds, and that over the test images.
    """
    first, second = by_seed(select(rows, **a)), by_seed(select(rows, **b))
    seeds = [seed for seed in first if seed in second]
    if not seeds:
        return None
    score, baseline = fmean(first[seed] for seed in seeds), fmean(second[seed] for seed in seeds)
    margin, images = over_images([curve for curve in curves if curve["seed"] in seeds], a, b)
    if len(seeds) > 1:
        _, over_seeds = ood.mean_and_margin([first[seed] - second[seed] for seed in seeds])
        margin = max(over_seeds, margin)
    elif not images:
        return None
    over = f"{len(seeds)} seeds" if len(seeds) > 1 else f"{images:,} images"
    versions = distinct(select(rows, **a) + select(rows, **b), "code")
    return Difference(score, baseline, margin, over, len(versions) > 1)


def over_images(curves: list[Row], a: RowKeys, b: RowKeys) -> tuple[float, int]:
    """Half of the interval, and the number of images. Both are 0 if a score has no such curve.

    With too few images to judge by, the interval is infinite.
    """
    parts: dict[tuple, Any] = defaultdict(float)  # each image's part in the difference, by its set
    twins: dict[tuple, list | None] = {}  # the number that each image shares with its twins
    of_the_test_set = next(iter(select(curves, kind="twins")), {})
    for sign, score in (1, a), (-1, b):
        found = select(curves, kind="images", **score)
        if not found:
            return 0, 0
        for curve in found:  # in the membership test, each seed has its own images
            seed = curve["seed"] if "membership" in score["metric"] else None
            for name, text in curve["sets"].items():
                parts[name, seed] += sign * from_text(text) * curve.get("unit", 1) / len(found)
                twins[name, seed] = curve.get("twins", of_the_test_set).get(name)
    groups = [by_twins(parts[images], twins[images]) for images in parts]
    sizes = [len(each) for each in groups]
    if min(sizes) < FEWEST_TO_JUDGE:
        return math.inf, sum(sizes)
    margins = [ood.mean_and_margin(each)[1] for each in groups]
    return math.hypot(*margins), sum(sizes)  # the sets are independent


def by_twins(parts: Tensor, twins: list[int] | None) -> Tensor:
    """A video's frames are one piece of evidence, so their parts are summed."""
    if not twins or len(twins) != len(parts):
        return parts
    numbers, group = torch.tensor(twins).unique(return_inverse=True)
    sums = parts.new_zeros(len(numbers)).index_add(0, group, parts - parts.mean())
    return sums * len(numbers) / len(parts)


def cells_of(metric: str, found: Difference) -> list[str]:
    """The score, the baseline's, their difference, and the verdict."""
    factor, form, _ = style_of(metric)
    score, baseline, margin = factor * found.score, factor * found.baseline, factor * found.margin
    sign = -found.sign if metric.endswith("nll") else found.sign  # a lower NLL is better
    verdict = (LEAKS if metric == "membership_val" else WORDS)[sign]
    if not re.search("accuracy$|nll$|^auroc|^membership_val", metric):  # which way is better?
        verdict = NEUTRAL[sign]
    if found.barely_passes:
        verdict += ", narrowly"
    gap = f"{score - baseline:+{form}} ± {margin:{form}}"
    if margin == math.inf:
        gap, verdict = f"{score - baseline:+{form}}", "too few images to say"
    if found.is_across_versions:
        verdict += ", across versions"
    return [f"{score:{form}}", f"{baseline:{form}}", gap, verdict]
