"""A difference between two scores, with its paired 95% interval."""

from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from ..work._evidence import from_text
from .tables import Row, _t_95, by_seed, mean_and_error, select

Score = dict[str, Any]  # the keys of its rows


@dataclass(frozen=True)
class Difference:
    score: float
    baseline: float
    margin: float
    over: str  # what the interval is over

    @property
    def sign(self) -> int:
        """0 if the interval includes 0."""
        gap = self.score - self.baseline
        return (gap > self.margin) - (gap < -self.margin)

    @property
    def is_narrow(self) -> bool:
        return self.margin < abs(self.score - self.baseline) < 1.5 * self.margin


def difference(rows: list[Row], curves: list[Row], a: Score, b: Score | None) -> Difference | None:
    """Over the seeds that both have, or over the images if that is one. No `b` means guessing."""
    first = by_seed(select(rows, **a))
    second = by_seed(select(rows, **b)) if b else dict.fromkeys(first, 0.5)
    seeds = [seed for seed in first if seed in second]
    if not seeds:
        return None
    means = fmean(first[seed] for seed in seeds), fmean(second[seed] for seed in seeds)
    _, error = mean_and_error(first[seed] - second[seed] for seed in seeds)
    if error is not None:
        return Difference(*means, _t_95(len(seeds) - 1) * error, f"{len(seeds)} seeds")

    parts: dict[str, Any] = defaultdict(float)  # each image's part in the difference, by its set
    for sign, score in [(1, a), (-1, b)] if b else [(1, a)]:
        if not (folds := select(curves, kind="images", seed=seeds[0], **score)):
            return None  # releases 1.0 and 1.2 kept none
        for name, text in (item for fold in folds for item in fold["sets"].items()):
            parts[name] += sign * from_text(text) / len(folds)
    count, fewest = sum(map(len, parts.values())), min(map(len, parts.values()))
    if fewest < 2:
        return None
    error = sum(part.var().item() / len(part) for part in parts.values()) ** 0.5
    return Difference(*means, _t_95(fewest - 1) * error, f"{count:,} images")


def caught(curves: list[Row], score: Score, marked: float) -> list[float]:
    """The share of the foreign images that outscore all but `marked` of the test images."""
    each = [from_text(curve["sets"]["foreign"]) > 1 - marked for curve in select(curves, **score)]
    return [fmean(found.double().mean().item() for found in each)] if each else []
