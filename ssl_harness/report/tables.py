"""Rows of results as tables. A row is one number of one job, and a cell their mean over seeds."""

import math
import statistics
import unicodedata
from collections.abc import Iterable
from typing import Any, NamedTuple

import ood

from .published import published

Row = dict[str, Any]
Column = tuple[str, str | None]  # a metric, and the foreign set that it is of, if any


class Style(NamedTuple):
    factor: int
    form: str  # of a mean
    margin_form: str


PERCENT, PLAIN, SMALL = Style(100, ".1f", ".1f"), Style(1, ".3f", ".3f"), Style(1, ".2e", ".0e")
RATIO, RATE, YOURS = Style(1, ".2f", ".2f"), Style(1, ".2g", ".2g"), Style(1, "#.4g", "#.2g")
METRICS = {  # each with its heading
    "accuracy": ("accuracy %", PERCENT),
    "linear_accuracy": ("linear %", PERCENT),
    "probe_accuracy": ("probe %", PERCENT),
    "finetune_lr": ("rate", RATE),
    "nll": ("NLL", PLAIN),
    "calibrated_nll": ("calibrated", PLAIN),
    "ece": ("ECE", PLAIN),
    "agreement": ("agreement %", PERCENT),
    "entropy": ("test entropy", PLAIN),
    "auroc": ("AUROC %", PERCENT),
    "auroc_distance": ("by distance", PERCENT),
    "auroc_max_prob": ("by max prob.", PERCENT),
    "auroc_mutual_information": ("by MI", PERCENT),
    "ood_entropy": ("OOD entropy", PLAIN),
    "kl_from_uniform": ("KL", PLAIN),
    "fd_train_test": ("FD train-test", SMALL),
    "fd_train_val": ("FD train-val", SMALL),
    "fd_val_test": ("FD val-test", SMALL),
    "ratio_train_val": ("train-val ratio", RATIO),
    "ratio_val_test": ("val-test ratio", RATIO),
    "weight_cosine": ("weights' cosine", PLAIN),
    "cka": ("CKA", PLAIN),
    "member_accuracy": ("a member's %", PERCENT),
    "membership_train": ("training AUROC %", PERCENT),
    "membership_val": ("validation AUROC %", PERCENT),
}
_BY_MI = "auroc_mutual_information"
SCORES = (
    "Scores are of the fine-tuned network, and ENS is an ensemble. NLL is the negative log "
    "likelihood, and ECE the gap between confidence and accuracy. For both, lower is better."
)
LINEAR = (
    "'linear' scores a linear classifier on the frozen encoder. It has all the labels, or with "
    "folds those of its network's training folds."
)
AGREEMENT = "Agreement is how often two members predict the same class."
_AS_CODED = (
    "'as coded' is the sampler of the authors' code, which has almost no momentum. "
    "'Small-step' has its steps, but no noise and no prior."
)
_AUROCS, _NLLS = ("auroc", "auroc_distance"), ("nll", "calibrated_nll")
_FOOTNOTES = {  # each for the tables that have this column, or this row
    "calibrated_nll": "'calibrated' is the NLL after a correction of the confidence.",
    "agreement": AGREEMENT,
    "BBYOL reseeded": "'reseeded' fine-tunes the last encoder several times, with different seeds.",
    "auroc": "The AUROC says how well the entropy finds foreign (OOD) images. 50 is guessing.",
    "auroc_distance": "'by distance' uses their distance from the training images instead.",
    "auroc_mutual_information": "'by MI' uses the members' disagreement (mutual information).",
    "linear_accuracy": LINEAR,
    "  noise floor": "The noise floor is what chance alone gives sets of these sizes.",
    "EnsembleBYOL": "EnsembleBYOL's members are independent runs.",
    "Step-matched SGD": "Step-matched SGD has BBYOL's step, but no noise and no prior.",
    "BBYOL as coded": _AS_CODED,
    "BSimCLR as coded": _AS_CODED,
    "Step-matched CrossSiam": "Step-matched CrossSiam is BCrossSiam with no noise and no prior.",
}
TABLES = {  # the metrics, and how to read them
    "overview": (
        ("accuracy", *_NLLS, "ece", "agreement", *_AUROCS, _BY_MI, "linear_accuracy"),
        SCORES,
    ),
    "accuracy": (("accuracy", *_NLLS, "ece", "linear_accuracy"), SCORES),
    "members": (
        ("accuracy", *_NLLS, "ece"),
        f"{SCORES} Members are added from the last backwards.",
    ),
    "ood": (
        (*_AUROCS, "auroc_max_prob", _BY_MI, "ood_entropy", "kl_from_uniform", "entropy"),
        "KL is how far the predictions for foreign images are from a guess. Lower is humbler.",
    ),
    "linear": (
        ("linear_accuracy",),
        "Test accuracy of a linear probe on each frozen network, averaged over the k networks.",
    ),
    "distances": (
        tuple(name for name in METRICS if name.startswith(("fd_", "ratio_"))),
        "FD is the Fréchet distance between two sets of features. It means something only if it is "
        "well above its noise floor. The ratios divide by FD train-test.",
    ),
    "fold-ensembles": (
        ("linear_accuracy", *_NLLS, "ece", "agreement"),
        "Linear probes. ENS averages the k folds' networks, and any samples of them too.",
    ),
    "diversity": (
        ("weight_cosine", "cka", "agreement", "member_accuracy", "accuracy", "nll", "auroc"),
        "The first three compare pairs of samples by their weights, their features and their "
        "predictions after fine-tuning: lower means further apart. Then come a member's mean "
        "accuracy, and the ensemble's scores.",
    ),
    "membership": (
        ("membership_train", "membership_val", "fd_train_val", "fd_val_test", "linear_accuracy"),
        "Training on an image makes its views agree. The AUROCs say how well that tells a "
        "network's training images, or its validation fold, from unseen ones. 50 is guessing.",
    ),
}


class Table(NamedTuple):
    cells: list[list[str]]  # the first line is the heading
    note: str


class Index(NamedTuple):
    """What one line of a table is of."""

    method: str
    folds: int | None
    labels: float | None
    members: int | None


def select(rows: Iterable[Row], **keys: Any) -> list[Row]:
    return [row for row in rows if all(row.get(name) == value for name, value in keys.items())]


def distinct(rows: Iterable[Row], name: str) -> list[Any]:
    return list(dict.fromkeys(row.get(name) for row in rows))


def grouped(rows: Iterable[Row], *names: str) -> dict[tuple, list[Row]]:
    """The rows by their values of `names`, in the order in which those first appear."""
    groups: dict[tuple, list[Row]] = {}
    for row in rows:
        groups.setdefault(tuple(row.get(name) for name in names), []).append(row)
    return groups


def by_seed(rows: Iterable[Row]) -> dict[int, float]:
    """The folds of one seed are no independent repeats, so they are averaged first."""
    seeds = grouped(rows, "seed").items()
    return {seed: statistics.fmean(row["value"] for row in folds) for (seed,), folds in seeds}


def style_of(metric: str) -> Style:
    return METRICS[metric][1] if metric in METRICS else YOURS


def own_metrics(rows: list[Row]) -> list[str]:
    return [name for name in distinct(rows, "metric") if name.removeprefix("floor_") not in METRICS]


def show(metric: str, values: Iterable[float]) -> str:
    """Their mean, with its 95% interval if there are several."""
    mean, margin = ood.mean_and_margin([*values])
    factor, form, margin_form = style_of(metric)
    text = f"{factor * mean:{form}}"
    return text if margin == math.inf else f"{text} ± {factor * margin:{margin_form}}"


def columns_of(rows: list[Row], metrics: Iterable[str]) -> list[Column]:
    return [(name, ood) for name in metrics for ood in distinct(select(rows, metric=name), "ood")]


def in_column(rows: list[Row], column: Column, prefix: str = "") -> list[Row]:
    metric, ood = column
    return select(rows, metric=prefix + metric, ood=ood)


def heading(column: Column, columns: list[Column]) -> str:
    metric, ood = column
    text = METRICS[metric][0] if metric in METRICS else metric
    has_several_sets = len({name for _, name in columns} - {None}) > 1
    return f"{text} ({ood})" if ood and (has_several_sets or metric == "auroc") else text


def cell(rows: list[Row], column: Column, prefix: str = "") -> str:
    seeds = by_seed(in_column(rows, column, prefix))
    return show(column[0], seeds.values()) if seeds else ""


def lines_of(rows: list[Row], samples: int) -> dict[Index, list[Row]]:
    """The rows of each line of a table, without the ensembles of fewer than `samples` members."""
    kept = [row for row in rows if "folds" in row or not 1 < row.get("members", 1) < samples]
    lines = {Index(*index): line for index, line in grouped(kept, *Index._fields).items()}

    def has_most_labels(index: Index) -> tuple:
        return bool(select(lines[index], metric="accuracy")), index

    for index in [index for index in lines if index.folds is None and index.labels is None]:
        probe = lines.pop(index)  # it uses all the labels, and joins the line with the most
        same = [i for i in lines if (i.method, i.members) == (index.method, index.members)]
        joined = max(same, key=has_most_labels, default=index)
        lines[joined] = lines.get(joined, []) + probe
    return {index: lines[index] for index in sorted(lines, key=lambda index: index.labels or 0)}


def share_of(labels: float, rows: Iterable[Row] = ()) -> str:
    """The share of the labels that these rows really used."""
    used = next((row["labels_used"] for row in rows if "labels_used" in row), None)
    return f"{100 * used:.3g}% (asked: {100 * labels:g}%)" if used else f"{100 * labels:g}%"


def label(index: Index, rows: Iterable[Row] = ()) -> list[str]:
    """A line's first four cells."""
    share = share_of(index.labels, rows) if index.labels else ""
    return [index.method, str(index.folds or ""), share, str(index.members or "")]


def first_line(corner: str, columns: list[Column]) -> list[str]:
    return [corner, "k", "labels", "members", *(heading(column, columns) for column in columns)]


def without_empty_columns(cells: list[list[str]]) -> list[list[str]]:
    used = [any(column[1:]) for column in zip(*cells, strict=True)]
    return [[cell for cell, keep in zip(line, used, strict=True) if keep] for line in cells]


def build_table(kind: str, rows: list[Row], samples: int, beside_published: bool) -> Table:
    """One of TABLES, for the rows of one experiment on one data set."""
    metrics, note = TABLES[kind]
    columns = columns_of(rows, metrics)
    cells = [first_line("method", columns)]
    for index, line in lines_of(rows, 0 if kind == "members" else samples).items():
        if not select(line, metric=metrics[0]) or (kind == "linear" and index.members != 1):
            continue
        if kind in ("linear", "distances", "membership"):  # these are of single networks
            index = index._replace(members=None)
        cells.append([*label(index, line), *(cell(line, column) for column in columns)])
        floors = [cell(line, column, prefix="floor_") for column in columns]
        if any(floors):
            cells.append(["  noise floor", "", "", "", *floors])
        theirs = [_published_cell(line, column) for column in columns]
        if beside_published and any(theirs):
            cells.append(["  published", "", "", "", *theirs])

    present = {metric for metric, _ in columns} | {line[0] for line in cells}
    if kind == "ood" and "  published" in present:
        note += " The published AUROC is no target: see docs/departures.md."
    footnotes = [text for name, text in _FOOTNOTES.items() if name in present]
    return Table(without_empty_columns(cells), " ".join([note, *footnotes]))


def _published_cell(line: list[Row], column: Column) -> str:
    rows = in_column(line, column)
    value = published(rows[0]) if rows else None
    return show(column[0], [value]) if value else ""


def own_table(rows: list[Row], samples: int) -> Table:
    columns = columns_of(rows, own_metrics(rows))
    cells = [first_line("method", columns)]
    for index, line in lines_of(rows, samples).items():
        numbers = [cell(line, column) for column in columns]
        if any(numbers):
            cells.append([*label(index, line), *numbers])
    note = "These metrics are your own."
    return Table(without_empty_columns(cells), note)


def probe_table(rows: list[Row]) -> Table:
    rows = select(rows, metric="probe_accuracy")
    shares = sorted(distinct(rows, "labels"))
    cells = [["method", "k", *(f"probe %, {share_of(s, select(rows, labels=s))}" for s in shares)]]
    for (method, folds), line in grouped(rows, "method", "folds").items():
        numbers = [cell(select(line, labels=share), ("probe_accuracy", None)) for share in shares]
        cells.append([method, str(folds or ""), *numbers])
    return Table(
        without_empty_columns(cells),
        "A probe is a linear classifier on the frozen encoder. Each has this share of the labels.",
    )


def one_line(text: str) -> str:
    return "".join(" " if unicodedata.category(c) in ("Cc", "Cs", "Zl", "Zp") else c for c in text)


def align(cells: list[list[str]], text_columns: int = 1) -> list[str]:
    """Columns that line up in a terminal: text to the left, and numbers to the right."""
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    forms = [f"{{:{'<' if i < text_columns else '>'}{width}}}" for i, width in enumerate(widths)]
    return [one_line("  ".join(forms).format(*line).rstrip()) for line in cells]
