"""The questions that a run answers, on its last screen. Each verdict is a paired 95% interval.

A question yields comparisons, each of which names two scores. intervals.py takes their difference.
"""

import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ..options.experiments import EXPERIMENTS
from .figures import UNTRAINED, family
from .intervals import RowKeys, cells_of, difference
from .tables import Row, distinct, select

HEADING = ["", "score", "baseline", "difference", "verdict"]
MATCHED = "Step-matched SGD"
OURS = {*UNTRAINED, *(method.name for row in EXPERIMENTS.values() for method in row.methods)}
COMPARED = {"linear_accuracy": "frozen", "accuracy": "fine-tuned", "nll": "NLL"}


def in_words(share: float) -> str:
    if not share:
        return "0"
    if share < 0.2:
        return f"1/{1 / share:.0f}"
    return f"{share:.0%}" if share < 2 else f"{share:.0f}x"


class Comparison(NamedTuple):
    name: str
    score: RowKeys
    baseline: RowKeys


class Findings:
    """Those of one experiment, on one data set, at one k."""

    def __init__(self, rows: list[Row], curves: list[Row], baseline: str | None) -> None:
        self.rows, self.curves, self.has_folds = rows, curves, "folds" in rows[0]
        self.has_few_images = bool(select(curves, kind="membership"))
        self.baseline = baseline if select(rows, method=baseline) else None  # if one is chosen
        families = dict.fromkeys(map(family, rows))
        self.names = [name for name in families if not name.endswith(" reseeded")]
        trained = [name for name in self.names if name not in UNTRAINED]
        self.untrained = next((name for name in self.names if name in UNTRAINED), "")
        self.methods = sorted(trained, key=lambda name: name != "BBYOL")
        self.main = self.methods[0] if self.methods else ""  # the method that is asked about
        self.start = "untrained" if self.untrained == "Random" else "its start"
        self.labels = max(distinct(select(rows, metric="accuracy"), "labels"), default=None)
        self.place = rows[0]["data"] + (f", k = {rows[0]['folds']}" if self.has_folds else "")

    def keys_of(self, method: str, metric: str, **keys: Any) -> RowKeys:
        """The keys of a score: with the most labels, and for an ensemble with all its members."""
        score = {"method": method, "metric": metric, "labels": self.labels} | keys
        if not select(self.rows, **score):  # a probe's row names no share, and yours may not
            score["labels"] = None
        return score | {"members": max(distinct(select(self.rows, **score), "members"), default=0)}

    def line(
        self, name: str, method: str, baseline: str, metric: str = "linear_accuracy", **keys: Any
    ) -> Comparison:
        return Comparison(name, *(self.keys_of(m, metric, **keys) for m in (method, baseline)))


# Each question is given the findings `f`. It yields comparisons, and sentences to go with them.
# A comparison whose scores are missing is left out.


def pretraining(f: Findings) -> Iterator[Comparison | str]:
    yield f.line(f"{f.main} vs {f.start}, frozen", f.main, f.untrained)
    yield f.line(f"{f.main} vs {f.start}, fine-tuned", f.main, f.untrained, "accuracy")


def sampling(f: Findings) -> Iterator[Comparison | str]:
    for rival in "BYOL", MATCHED:
        yield f.line(f"BBYOL vs {rival}, frozen", "BBYOL", rival)
        yield f.line(f"BBYOL vs {rival}, fine-tuned", "BBYOL", rival, "accuracy")
    if MATCHED in f.methods:
        yield f"{MATCHED} has BBYOL's steps, but no noise."
    traces = select(f.curves, kind="training", method="BBYOL")
    noise = max((trace.get("noise", 1) for trace in traces), default=1)
    if noise < 0.5:
        yield f"BBYOL's noise is {in_words(noise)} of the paper's."


def averaging(f: Findings) -> Iterator[Comparison | str]:
    samples, seeds = f"{f.main} ENS", f"{f.main} reseeded"
    S = f.keys_of(samples, "accuracy")["members"]
    yield f.line(f"{S} {f.main} samples vs one", samples, f.main, "accuracy")
    yield f.line(f"{S} samples vs one fine-tuned {S} times", samples, seeds, "accuracy")
    if not f.has_folds:
        yield f.line(f"{S} samples vs one, calibrated NLL", samples, f.main, "calibrated_nll")


def foreign(f: Findings) -> Iterator[Comparison | str]:
    method = f"{f.main} ENS" if select(f.rows, method=f"{f.main} ENS") else f.main
    rival = f"{f.untrained} ENS" if f.has_folds else f.untrained  # with folds, it has k networks
    for ood in distinct(select(f.rows, metric="auroc"), "ood"):
        for metric, score in ("auroc", "entropy"), ("auroc_distance", "distance"):
            yield f.line(f"{ood} by {score} vs {f.start}", method, rival, metric, ood=ood)


def crossing(f: Findings) -> Iterator[Comparison | str]:
    tests = select(f.curves, kind="membership")
    for method in f.methods:
        if method != "ParaSiam":
            yield f.line(f"{method} vs ParaSiam, frozen", method, "ParaSiam")
            if tests:
                n = tests[0].get("n") or len(tests[0]["train"] + tests[0]["val"])
                name = f"{method} vs ParaSiam, leak AUROC"
                yield f.line(name, method, "ParaSiam", "membership_val")
                yield f"The leak: trained on {n:,} images, can a network spot its held-out fold?"


def against_baseline(f: Findings) -> Iterator[Comparison | str]:
    """Every name of the user's own. If there is none, --baseline compares all of ours."""
    if f.has_folds and not f.baseline:  # `crossing` has set them against ParaSiam
        return
    baseline = f.baseline or f.main
    names = [name for name in distinct(f.rows, "method") if name != baseline]
    compared = [name for name in names if not is_ours(name)]
    if f.baseline:
        compared = compared or names
    else:  # `averaging` has the baseline's own ensembles
        compared = [name for name in compared if name.removesuffix(" ENS") != baseline]
    for name in compared:
        rival = rival_of(name, baseline, names)
        for metric, words in COMPARED.items():
            yield f.line(f"{name} vs {rival}, {words}", name, rival, metric)
    if not f.baseline:
        yield "--baseline NAME chooses another row of this report to compare with."


def is_ours(name: str) -> bool:
    return re.sub(" (ENS|reseeded)$", "", name) in OURS


def rival_of(name: str, baseline: str, names: list[str]) -> str:
    """Another method's ensemble is set against the baseline's ensemble, if that has one."""
    ensemble = f"{baseline} ENS"
    return (
        ensemble if name.endswith(" ENS") and name != ensemble and ensemble in names else baseline
    )


QUESTIONS: dict[str, Callable[[Findings], Iterator[Comparison | str]]] = {
    "Does pre-training help?": pretraining,
    "Does the paper's sampler (BBYOL) beat ordinary training?": sampling,
    "Does averaging samples help? (NLL judges the probabilities: lower is better)": averaging,
    "Are foreign images noticed? (AUROC: 50 is guessing, and 100 is perfect)": foreign,
    "Do networks that teach each other (CrossSiam) beat separate ones (ParaSiam)?": crossing,
    "How do your methods compare with the baseline?": against_baseline,
}


class Answer(NamedTuple):
    question: str
    cells: list[list[str]]  # a line for each comparison, as in HEADING
    notes: list[str]
    intervals_over: list[str]


def findings_of(
    sections: list[tuple[list[Row], list[Row]]], baseline: str | None
) -> list[Findings]:
    """`sections` are the rows and the curves of each experiment on each data set."""
    findings = [
        Findings(select(rows, folds=k), select(curves, folds=k), baseline)
        for rows, curves in sections
        for k in distinct(rows, "folds")
    ]
    return sorted(findings, key=lambda each: each.has_few_images)  # those never stand for the rest


def answers(findings: list[Findings]) -> Iterator[Answer]:
    has_several_sets = len({each.rows[0]["data"] for each in findings}) > 1
    for question, ask in QUESTIONS.items():
        by_place: dict[str, Answer] = {}
        for each in findings:
            is_answered_by_p1 = ask in (pretraining, foreign) and each.has_folds and by_place
            if each.main and not is_answered_by_p1:
                add_lines(by_place, question, each, [*ask(each)])
        for place, answer in by_place.items():
            is_ambiguous = has_several_sets or len(by_place) > 1
            yield answer._replace(question=f"{question} [{place}]") if is_ambiguous else answer


def add_lines(by_place: dict[str, Answer], question: str, f: Findings, said: list) -> None:
    """Each line comes from the first experiment that has both of its scores."""
    notes = [text for text in said if isinstance(text, str)]
    for line in (line for line in said if isinstance(line, Comparison)):
        found = difference(f.rows, f.curves, line.score, line.baseline)
        if found:
            answer = by_place.setdefault(f.place, Answer(question, [], [], []))
            cells = [f"  {line.name}", *cells_of(line.score["metric"], found)]
            if all(cells[0] != earlier[0] for earlier in answer.cells):
                answer.cells.append(cells)
                answer.intervals_over.append(found.over)
                answer.notes.extend([text for text in notes if text not in answer.notes])
