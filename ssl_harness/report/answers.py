"""The questions that a run answers. Each verdict follows from a paired 95% interval."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from statistics import fmean
from typing import Any, NamedTuple

from ..work.extras import from_text
from .export import MARKED
from .figures import UNTRAINED, family, most_labels
from .tables import Row, Table, by_seed, distinct, grouped, mean_and_error, select, share_of, t_95

Score = dict[str, Any]  # the keys of its rows
WORDS = {1: "better", 0: "no clear difference", -1: "worse"}
VERDICTS = {1: "yes", 0: "no clear difference", -1: "no, it does worse"}
LEAKS = {1: "leaks", 0: "no clear leak", -1: "below the control"}
SAME_STEPS = {"BBYOL": "Step-matched SGD", "BCrossSiam": "Step-matched CrossSiam"}
HOW = "Scores are in percent. ± is a paired 95% interval, and a clear difference lies beyond it."
ONE_SEED = (
    "With one seed, the intervals are over the images, and leave out the luck of training. For "
    "intervals over seeds, pass --seeds 0 1 2."
)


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
                parts[name, seed] += sign * from_text(text) / len(found)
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
    topic: str  # the lines of a topic get one verdict; those with none are only listed
    name: str
    score: Score
    baseline: Score | None  # None is guessing


class Verdict(str):
    """One that a question words itself. Any other text that it yields is a note."""


@dataclass
class Section:
    """The findings of one experiment on one data set."""

    rows: list[Row]
    curves: list[Row]

    def __post_init__(self) -> None:
        names = dict.fromkeys(map(family, self.rows))
        self.untrained = next((name for name in names if name in UNTRAINED), None)
        self.methods = sorted((m for m in names if m not in UNTRAINED), key=lambda m: m != "BBYOL")
        self.has_folds = "folds" in self.rows[0]

    def scores(self, method: str, *metrics: str) -> Iterator[tuple[str, Score]]:
        """The names and keys of a method's scores, for each share of the labels."""
        for metric in metrics:
            rows = select(self.rows, method=method, metric=metric)
            rows = select(rows, members=max(distinct(rows, "members"), default=0))
            for (labels,), found in grouped(rows, "labels").items():
                how = "fine-tuned" if labels and metric != "probe_accuracy" else "probed"
                name = f"{method} {how}, {share_of(labels, found) if labels else 'all'} labels"
                keys = "method", "metric", "labels", "members"
                yield name, {k: found[0].get(k) for k in keys}


def pretraining(s: Section) -> Iterator[Line | str]:
    for method in s.methods if s.untrained else ():
        is_first = method == s.methods[0]
        metrics = ("probe_accuracy", "linear_accuracy", "accuracy")
        for name, score in s.scores(method, *(metrics if is_first else metrics[1:2])):
            how = "fine-tuned" if score["metric"] == "accuracy" else "frozen"
            topic = f"{method}, {how}" if is_first else ""
            yield Line(topic, name, score, score | {"method": s.untrained})
    start = "the untrained encoder" if s.untrained == "Random" else "the start"
    yield f"Baseline: {s.untrained}, {start}."


def sampling(s: Section) -> Iterator[Line | str]:
    for method in (method for method in SAME_STEPS if method in s.methods):
        for end in "", " ENS":
            for name, score in s.scores(method + end, "linear_accuracy", "accuracy"):
                yield Line(method, name, score, score | {"method": SAME_STEPS[method] + end})
        yield f"Baseline: {SAME_STEPS[method]}, which takes {method}'s steps but adds no noise."
        traces = select(s.curves, kind="training", method=method)
        if (noise := max((trace.get("noise", 1) for trace in traces), default=1)) < 0.5:
            yield Verdict(
                f"But this run has only {in_words(noise)} of the paper's noise, too little to "
                "judge sampling by. The experiment scale-model has all of it."
            )


def averaging(s: Section) -> Iterator[Line | str]:
    for method in s.methods:
        for name, score in s.scores(f"{method} ENS", "accuracy"):
            topic = method if method == s.methods[0] else ""
            yield Line(topic, name, score, score | {"method": method, "members": 1})
            control, topic = score | {"method": f"{method} reseeded"}, topic and "Beyond reseeding"
            yield Line(topic, f"  the same, against {method} reseeded", score, control)
    yield "ENS averages the last few encoders of a run. Baseline: the last, which trained longest."
    if any(method.endswith(" reseeded") for method in s.methods):
        yield "Reseeded averages several fine-tunings of that last one, and needs no sampling."


def foreign(s: Section) -> Iterator[Line | str]:
    rows = [row for row in select(s.rows, metric="auroc") if family(row) == s.methods[0]]
    rows = rows and most_labels(rows)
    size = max(distinct(rows, "members"), default=0)
    for method, labels, ood in grouped(select(rows, members=size), "method", "labels", "ood"):
        entropy = {"metric": "auroc", "method": method, "labels": labels, "ood": ood}
        entropy |= {"members": size}
        far, name = entropy | {"metric": "auroc_distance"}, f"{method} on {ood}"
        yield Line("", f"{name}, distance", far, None)
        if s.untrained:
            untrained = far | {"method": s.untrained, "members": 1}
            yield Line("", f"  the same, against {s.untrained}'s distance", far, untrained)
        yield Line("", f"{name}, entropy", entropy, None)
        if shares := [*caught(s.curves, far, MARKED), *caught(s.curves, entropy, MARKED)]:
            best = max(shares)
            word = "Most are" if best > 2 / 3 else "Some are" if best > 1 / 3 else "Few are"
            word = word if best > 2 * MARKED else "No"
            yield Verdict(
                f"{word}: at {MARKED:.0%} false alarms, distance catches {shares[0]:.0%} of {ood}, "
                f"and entropy {shares[-1]:.0%}."
            )
    yield "The table has AUROCs, where 50 is guessing, and not the shares caught."
    yield "After a short training from scratch, expect most photos of other things to be missed."


def crossing(s: Section) -> Iterator[Line | str]:
    for method in (method for method in s.methods if method != "ParaSiam"):
        for name, score in s.scores(method, "linear_accuracy") if s.has_folds else ():
            yield Line(method, name, score, score | {"method": "ParaSiam"})
    yield "Baseline: ParaSiam, whose networks train apart."


def leaking(s: Section) -> Iterator[Line | str]:
    for method in (method for method in s.methods if method != "ParaSiam"):
        for _, score in s.scores(method, "membership_val"):
            name = f"{method}, validation fold against unseen"
            yield Line(method, name, score, score | {"method": "ParaSiam"})
    yield "Can a network tell its held-out images from new ones? An AUROC of 50 is chance."
    for curve in select(s.curves, kind="membership")[:1]:
        n = curve.get("n") or len(curve["train"] + curve["val"])
        yield f"The networks shared {n:,} images."
    yield "Baseline: ParaSiam, which cannot leak."


QUESTIONS: dict[str, Callable[[Section], Iterator[Line | str]]] = {
    "Does pre-training help?": pretraining,
    "Does sampling beat SGD with the same steps?": sampling,
    "Does averaging help?": averaging,
    "Are foreign images noticed?": foreign,
    "Does CrossSiam help?": crossing,
    "Does CrossSiam leak?": leaking,
}


class Answer(NamedTuple):
    question: str
    verdict: str
    table: Table
    overs: list[str]  # what its intervals are over


def in_a_word(words: dict[int, str], *found: Difference) -> str:
    return words[found[0].sign] + ", narrowly" * all(d.is_narrow for d in found)


def verdict(found: list[Difference], words: dict[int, str]) -> str:
    if len({*(signs := [d.sign for d in found])}) == 1:
        return in_a_word(words, *found)
    counts = (f"{WORDS[sign]} in {signs.count(sign)}" for sign in WORDS if sign in signs)
    return f"{', '.join(counts)} of {len(signs)} comparisons"


def answer(question: str, s: Section) -> Answer | None:
    said = [*QUESTIONS[question](s)]
    lines = [line for line in said if isinstance(line, Line)]
    pairs = ((x, difference(s.rows, s.curves, x.score, x.baseline)) for x in lines)
    found: list[tuple[Line, Difference]] = [(line, gap) for line, gap in pairs if gap]
    topics: dict[str, list[Difference]] = {}
    is_leak = QUESTIONS[question] is leaking
    cells = [["", "score", "baseline", "difference", "verdict"]]
    overs = [*dict.fromkeys(d.over for _, d in found)]
    for line, d in found:
        topics.setdefault(line.topic, []).append(d)
        score, baseline, margin = 100 * d.score, 100 * d.baseline, 100 * d.margin
        gap, word = score - baseline, in_a_word(LEAKS if is_leak else WORDS, d)
        numbers = f"{score:.1f}", f"{baseline:.1f}", f"{gap:+.1f} ± {margin:.1f}"
        cells.append(
            [line.name + (f" (over {d.over})" if d.over != overs[0] else ""), *numbers, word]
        )
    words = LEAKS | {1: "yes"} if is_leak else VERDICTS
    verdicts = [f"{topic}: {verdict(topics[topic], words)}." for topic in topics if topic]
    if not found or not (verdicts := verdicts + [x for x in said if isinstance(x, Verdict)]):
        return None
    first = s.rows[0]
    where = f"{first['experiment']} on {first['data']}"
    where += f", k = {first['folds']}" if s.has_folds else ""
    note = " ".join(text for text in said if type(text) is str)
    note += f" (± over {overs[0]}; {where})"
    return Answer(question, " ".join(verdicts), Table(cells, note), overs)


def answers(sections: list[tuple[list[Row], list[Row]]]) -> Iterator[Answer]:
    """For each question, from every section that adds a line to the earlier ones."""
    parts = [
        Section(select(rows, folds=k), select(curves, folds=k))
        for rows, curves in sections
        for k in distinct(rows, "folds")
    ]
    for question in QUESTIONS:
        told: set[tuple] = set()
        for s in (s for s in parts if s.methods):
            is_extra = QUESTIONS[question] is foreign and s.has_folds and told  # P1's question
            if not is_extra and (found := answer(question, s)):
                where = s.rows[0]["data"], s.rows[0].get("folds")
                lines = {(*where, line[0]) for line in found.table.cells}
                yield from [found] if lines - told else []
                told |= lines
