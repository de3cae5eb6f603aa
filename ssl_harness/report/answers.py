"""The questions that a run answers. Each verdict follows from a paired 95% interval."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from statistics import fmean
from typing import Any, NamedTuple

from ..work.evidence import from_text
from .export import MARKED
from .figures import UNTRAINED, family
from .tables import METRICS, Row, by_seed, distinct, mean_and_error, select, t_95

Score = dict[str, Any]  # the keys of its rows
HEADING = ["", "score", "baseline", "difference", "verdict"]
WORDS = {1: "better", 0: "no clear difference", -1: "worse"}
LEAKS = {1: "leaks", 0: "no clear leak", -1: "below the control"}
MATCHED = "Step-matched SGD"
PAPERS = {"BYOL", "SnapBYOL", "EnsembleBYOL", MATCHED, "SimCLR", "SnapSimCLR", "BSimCLR"}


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
    """Over the seeds that both have, and never less than over the images. No `b` is guessing."""
    first = by_seed(select(rows, **a))
    second = by_seed(select(rows, **b)) if b else dict.fromkeys(first, 0.5)
    if not (seeds := [seed for seed in first if seed in second]):
        return None
    means = fmean(first[seed] for seed in seeds), fmean(second[seed] for seed in seeds)
    margin, count = over_images([c for c in curves if c["seed"] in seeds], a, b)
    _, error = mean_and_error(first[seed] - second[seed] for seed in seeds)
    if error is not None:
        return Difference(*means, max(t_95(len(seeds) - 1) * error, margin), f"{len(seeds)} seeds")
    return Difference(*means, margin, f"{count:,} images") if count else None


def over_images(curves: list[Row], a: Score, b: Score | None) -> tuple[float, int]:
    """Half of the interval, and the number of images. Releases 1.0 and 1.2 kept none."""
    parts: dict[tuple, Any] = defaultdict(float)  # each image's part in the difference, by its set
    for sign, score in [(1, a), (-1, b)] if b else [(1, a)]:
        if not (found := select(curves, kind="images", **score)):
            return 0, 0
        for curve in found:  # in the membership test, each seed has its own images
            seed = curve["seed"] if "membership" in score["metric"] else None
            for name, text in curve["sets"].items():
                parts[name, seed] += sign * from_text(text) * curve.get("unit", 1) / len(found)
    if (fewest := min(map(len, parts.values()))) < 2:
        return 0, 0
    error = sum(part.var().item() / len(part) for part in parts.values()) ** 0.5
    return t_95(fewest - 1) * error, sum(map(len, parts.values()))


def caught(curves: list[Row], score: Score, marked: float) -> list[float]:
    """The share of the foreign images that outscore all but `marked` of the test images."""
    each = [from_text(curve["sets"]["foreign"]) > 1 - marked for curve in select(curves, **score)]
    return [fmean(found.double().mean().item() for found in each)] if each else []


def in_words(share: float) -> str:
    if not share:
        return "0"
    return f"1/{1 / share:.0f}" if share < 0.2 else f"{share:.0%}" if share < 2 else f"{share:.0f}x"


class Line(NamedTuple):
    name: str
    score: Score
    baseline: Score | None  # None is guessing


@dataclass
class Section:
    """The findings of one experiment on one data set."""

    rows: list[Row]
    curves: list[Row]

    def __post_init__(self) -> None:
        names = [m for m in dict.fromkeys(map(family, self.rows)) if not m.endswith(" reseeded")]
        self.untrained = next((name for name in names if name in UNTRAINED), "")
        self.methods = sorted((m for m in names if m not in UNTRAINED), key=lambda m: m != "BBYOL")
        self.main, self.has_folds = next(iter(self.methods), ""), "folds" in self.rows[0]
        self.labels = max(distinct(select(self.rows, metric="accuracy"), "labels"), default=None)

    def score(self, method: str, metric: str, **keys: Any) -> Score:
        """With the most labels, and for an ensemble with all its members."""
        labels = None if metric == "linear_accuracy" else self.labels
        score = {"method": method, "metric": metric, "labels": labels} | keys
        return score | {"members": max(distinct(select(self.rows, **score), "members"), default=0)}

    def line(self, name: str, method: str, baseline: str, metric: str = "linear_accuracy") -> Line:
        return Line(name, self.score(method, metric), self.score(baseline, metric))


# Each question yields its lines, and sentences to go with them. A line without scores is left out.


def pretraining(s: Section) -> Iterator[Line | str]:
    pair, start = (s.main, s.untrained), "untrained" if s.untrained == "Random" else "its start"
    yield s.line(f"{s.main} vs {start}, frozen", *pair)
    yield s.line(f"{s.main} vs {start}, fine-tuned", *pair, "accuracy")


def sampling(s: Section) -> Iterator[Line | str]:
    yield s.line("BBYOL vs BYOL, frozen", "BBYOL", "BYOL")
    yield s.line("BBYOL vs BYOL, fine-tuned", "BBYOL", "BYOL", "accuracy")
    yield s.line("  the step size: large-step SGD vs BYOL", MATCHED, "BYOL", "accuracy")
    yield s.line("  the noise: BBYOL vs large-step SGD", "BBYOL", MATCHED, "accuracy")
    traces = select(s.curves, kind="training", method="BBYOL")
    if (noise := max((trace.get("noise", 1) for trace in traces), default=1)) < 0.5:
        yield (
            f"The noise is {in_words(noise)} of the paper's, too little to judge. "
            "The experiment scale-model has all of it."
        )


def averaging(s: Section) -> Iterator[Line | str]:
    samples, seeds = f"{s.main} ENS", f"{s.main} reseeded"
    S = s.score(samples, "accuracy")["members"]
    yield s.line(f"{S} {s.main} samples vs the last, fine-tuned", samples, s.main, "accuracy")
    yield s.line(f"  the seeds: the last, tuned {S}x, vs once", seeds, s.main, "accuracy")
    yield s.line(f"  the samples: {S} samples vs the last {S}x", samples, seeds, "accuracy")


def calibration(s: Section) -> Iterator[Line | str]:
    if not s.has_folds:
        ensemble, rival, name = f"{s.main} ENS", s.main, "one member"
        yield s.line(f"{s.main}'s average vs one BYOL", ensemble, "BYOL", "nll")
        if s.main == "BBYOL" and MATCHED in s.methods:
            rival, name = MATCHED, "one large-step SGD"
        it = "  it" if "BYOL" in s.methods else "the average"  # which follows the line above
        yield s.line(f"{it} vs {name}, both rescaled", ensemble, rival, "calibrated_nll")


def foreign(s: Section) -> Iterator[Line | str]:
    method = f"{s.main} ENS" if select(s.rows, method=f"{s.main} ENS") else s.main
    for ood in (sets := distinct(select(s.rows, metric="auroc"), "ood")):
        entropy, far = (s.score(method, metric, ood=ood) for metric in ("auroc", "auroc_distance"))
        yield Line(f"{ood} by entropy vs guessing", entropy, None)
        start = s.score(s.untrained, "auroc_distance", ood=ood) if s.untrained else None
        rival = {"": "guessing", "Random": "untrained"}.get(s.untrained, "its start")
        yield Line(f"{ood} by distance vs {rival}", far, start)
        if shares := [*caught(s.curves, entropy, MARKED), *caught(s.curves, far, MARKED)]:
            best = max(shares)
            word = "Most are" if best > 2 / 3 else "Some are" if best > 1 / 3 else "Few are"
            of = f" of {ood}" * (len(sets) > 1)
            yield (
                f"{word if best > 2 * MARKED else 'No'}: at {MARKED:.0%} false alarms, {s.main}'s "
                f"entropy catches {shares[0]:.0%}{of}, and its distance {shares[-1]:.0%}."
            )


def crossing(s: Section) -> Iterator[Line | str]:
    for method in (method for method in s.methods if method != "ParaSiam"):
        yield s.line(f"{method} vs ParaSiam, frozen", method, "ParaSiam")
        for curve in select(s.curves, kind="membership")[:1]:
            n = curve.get("n") or len(curve["train"] + curve["val"])
            name = f"{method} vs ParaSiam, leak AUROC, n = {n}"
            yield s.line(name, method, "ParaSiam", "membership_val")


def others(s: Section) -> Iterator[Line | str]:
    for method in () if s.has_folds else s.methods[1:]:
        if method not in PAPERS and not method.startswith("BBYOL "):
            yield s.line(f"{method} vs {s.main}, frozen", method, s.main)


QUESTIONS: dict[str, Callable[[Section], Iterator[Line | str]]] = {
    "Does pre-training help?": pretraining,
    "Does BBYOL beat BYOL, and is that the noise or the larger steps?": sampling,
    "Does averaging help, and is that the samples or the fine-tuning's seeds?": averaging,
    "Is it better calibrated? (NLL: lower is better. Rescaling fits a temperature)": calibration,
    "Are foreign images noticed? (AUROC: 50 is guessing)": foreign,
    "Does CrossSiam help, and do its held-out images leak? (ParaSiam's cannot)": crossing,
    "How does your method do?": others,
}


class Answer(NamedTuple):
    question: str
    cells: list[list[str]]  # as in HEADING
    note: str
    overs: list[str]  # what its intervals are over


def cells_of(line: Line, d: Difference) -> list[str]:
    metric = line.score["metric"]
    (factor, form), sign = METRICS[metric][1], -d.sign if metric.endswith("nll") else d.sign
    score, baseline, margin = factor * d.score, factor * d.baseline, factor * d.margin
    word = (LEAKS if metric == "membership_val" else WORDS)[sign] + ", narrowly" * d.is_narrow
    gap = f"{score - baseline:+{form}} ± {margin:{form}}"
    return [f"  {line.name}", f"{score:{form}}", f"{baseline:{form}}", gap, word]


def answers(sections: list[tuple[list[Row], list[Row]]]) -> Iterator[Answer]:
    """Each line comes from the first experiment that has it, for each data set and each k."""
    parts = [
        Section(select(rows, folds=k), select(curves, folds=k))
        for rows, curves in sections
        for k in distinct(rows, "folds")
    ]
    for question, ask in QUESTIONS.items():
        found: dict[str, dict[str, tuple[Line, Difference]]] = {}  # by where, and by the name
        notes: dict[str, list[str]] = {}
        for s in (s for s in parts if s.main):
            if ask is foreign and s.has_folds and found:  # it is P1's question
                continue
            said, first = [*ask(s)], s.rows[0]
            where = first["data"] + (f", k = {first['folds']}" if s.has_folds else "")
            for line in (line for line in said if isinstance(line, Line)):
                if d := difference(s.rows, s.curves, line.score, line.baseline):
                    found.setdefault(where, {}).setdefault(line.name, (line, d))
                    notes.setdefault(where, [text for text in said if isinstance(text, str)])
        for where, lines in found.items():
            is_needed = len(found) > 1 or len({s.rows[0]["data"] for s in parts}) > 1
            cells, overs = (
                [cells_of(*x) for x in lines.values()],
                [d.over for _, d in lines.values()],
            )
            yield Answer(question + f" [{where}]" * is_needed, cells, " ".join(notes[where]), overs)
