"""Rows of results as tables: means and standard errors over seeds, as text and as Markdown."""

import statistics
import unicodedata
from collections.abc import Iterable
from typing import Any, NamedTuple

from scipy.special import stdtrit

Row = dict[str, Any]
PERCENT, PLAIN, SMALL = (100, ".1f"), (1, ".3f"), (1, ".2e")
METRICS = {  # heading, (factor, format)
    "accuracy": ("accuracy %", PERCENT),
    "linear_accuracy": ("linear %", PERCENT),
    "probe_accuracy": ("probe %", PERCENT),
    "finetune_lr": ("rate", (1, ".2g")),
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
    "ratio_train_val": ("train-val ratio", (1, ".2f")),
    "ratio_val_test": ("val-test ratio", (1, ".2f")),
    "weight_cosine": ("weights' cosine", PLAIN),
    "cka": ("CKA", PLAIN),
    "member_accuracy": ("a member's %", PERCENT),
    "membership_train": ("training AUROC %", PERCENT),
    "membership_val": ("validation AUROC %", PERCENT),
}
OOD = ("auroc", "auroc_max_prob", "auroc_mutual_information", "ood_entropy", "kl_from_uniform")
SCORES = "Scores are of the fine-tuned network; lower NLL and ECE are better."
LINEAR = "'linear' probes the frozen encoder with all the labels."
AGREEMENT = "Agreement is how often two members predict the same class."
_AUROCS, _NLLS = ("auroc", "auroc_distance"), ("nll", "calibrated_nll")
_FOOTNOTES = {  # each for the tables that have this column, or this row
    "calibrated_nll": "'calibrated' is the NLL at the best softmax temperature.",
    "agreement": AGREEMENT,
    "BBYOL reseeded": "'reseeded' fine-tunes the last encoder several times, with different seeds.",
    "auroc": "AUROC is how well entropy finds OOD images; 50 is guessing.",
    "auroc_distance": "'by distance' uses their distance from the training images instead.",
    "auroc_mutual_information": "MI is mutual information.",
    "linear_accuracy": LINEAR,
    "  noise floor": "The noise floor is what sets of the same sizes give when dealt at random.",
    "EnsembleBYOL": "EnsembleBYOL's members are independent runs.",
    "Step-matched SGD": "Step-matched SGD has BBYOL's step, but no noise and no prior.",
    "Step-matched CrossSiam": "Step-matched CrossSiam is BCrossSiam with no noise and no prior.",
}
TABLES = {  # the metrics, and how to read them
    "overview": (
        ("accuracy", *_NLLS, "ece", "agreement", *_AUROCS, OOD[2], "linear_accuracy"),
        SCORES,
    ),
    "accuracy": (("accuracy", *_NLLS, "ece", "linear_accuracy"), SCORES),
    "members": (
        ("accuracy", *_NLLS, "ece"),
        f"{SCORES} Members are added from the last backwards.",
    ),
    "ood": (
        (*_AUROCS, *OOD[1:], "entropy"),
        "KL is from the uniform prediction on OOD images; lower is humbler.",
    ),
    "linear": (
        ("linear_accuracy",),
        "Test accuracy of a linear probe on each frozen network, averaged over the k networks.",
    ),
    "distances": (
        tuple(name for name in METRICS if name.startswith(("fd_", "ratio_"))),
        "Only a distance well above its floor means anything. Ratios divide by FD train-test.",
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
        "An AUROC is how well the agreement of an image's views tells a network's training images, "
        "or its validation fold, from unseen images; 50 is guessing.",
    ),
}
CONTRASTED = ("accuracy", *_NLLS, *_AUROCS, "membership_train", "membership_val", "linear_accuracy")
INDEX = ("method", "folds", "labels", "members")


# The papers' own figures, which stand beside ours at paper settings. None is a result of ours.
DATA = ("cifar10", "cifar100", "imagenet10", "stl10")
TABLES_3_AND_4 = {  # P1: accuracy in percent, then NLL, for each of DATA
    ("imagenet-init", "BYOL"): ((93.3, 73.6, 90.2, 93.0), (0.19, 0.89, 0.32, 0.21)),
    ("imagenet-init", "SnapBYOL"): ((93.8, 74.4, 91.9, 93.6), (0.18, 0.87, 0.25, 0.19)),
    ("imagenet-init", "BBYOL"): ((93.6, 76.8, 94.9, 93.6), (0.18, 0.77, 0.14, 0.19)),
    ("imagenet-init", "BYOL ENS"): ((94.1, 77.0, 91.6, 93.5), (0.16, 0.76, 0.26, 0.19)),
    ("imagenet-init", "SnapBYOL ENS"): ((94.2, 77.5, 92.6, 93.9), (0.16, 0.75, 0.22, 0.18)),
    ("imagenet-init", "BBYOL ENS"): ((94.3, 79.5, 95.9, 94.4), (0.16, 0.67, 0.11, 0.17)),
    ("simclr", "SimCLR"): ((88.9, 67.5, 84.8, 86.7), (0.31, 1.09, 0.50, 0.39)),
    ("simclr", "SnapSimCLR"): ((89.6, 69.4, 85.7, 86.7), (0.28, 1.04, 0.46, 0.38)),
    ("simclr", "BSimCLR"): ((93.7, 75.5, 93.5, 92.8), (0.19, 0.81, 0.20, 0.21)),
    ("simclr", "SimCLR ENS"): ((89.3, 69.1, 85.5, 86.5), (0.29, 1.03, 0.47, 0.39)),
    ("simclr", "SnapSimCLR ENS"): ((89.9, 70.8, 86.3, 86.3), (0.27, 0.98, 0.44, 0.38)),
    ("simclr", "BSimCLR ENS"): ((94.0, 78.4, 94.3, 93.3), (0.17, 0.71, 0.17, 0.20)),
}
P1_TABLE_1 = {  # AUROC in percent, for SVHN and for CIFAR-10
    ("BYOL", 1): (84.1, 84.3),
    ("SnapBYOL", 1): (91.6, 90.8),
    ("BBYOL", 1): (95.3, 94.8),
    ("BYOL ENS", 4): (93.6, 93.6),
    ("SnapBYOL ENS", 4): (96.8, 96.5),
    ("BBYOL ENS", 4): (98.4, 98.2),
    ("BBYOL ENS", 12): (99.0, 99.0),
}
P2_METRICS = (
    *("linear_accuracy", "fd_train_test", "fd_train_val", "fd_val_test"),
    *("ratio_train_val", "ratio_val_test"),
)
P2_TABLES_1_TO_3 = {
    ("ParaSiam", 2): (0.8799, 0.00529, 0.00497, 0.00035, 0.939, 0.066),
    ("CrossSiam", 2): (0.9122, 0.00110, 0.00032, 0.00071, 0.289, 0.642),
    ("ParaSiam", 5): (0.9141, 0.00196, 0.00186, 0.00064, 0.948, 0.323),
    ("CrossSiam", 5): (0.9160, 0.00078, 0.00044, 0.00079, 0.564, 1.008),
}


def published(row: Row) -> float | None:
    """The published counterpart of a row of results, in the row's units, if there is one."""
    experiment, method, data, metric = (row[k] for k in ("experiment", "method", "data", "metric"))
    if (experiment, method) in TABLES_3_AND_4 and data in DATA and row.get("members") in (1, 4):
        accuracy, nll = (values[DATA.index(data)] for values in TABLES_3_AND_4[experiment, method])
        return {"accuracy": accuracy / 100, "nll": nll}.get(metric)
    if (experiment, data, metric) == ("ood", "cifar100", "auroc"):
        aurocs = [percent / 100 for percent in P1_TABLE_1.get((method, row["members"]), ())]
        return dict(zip(("svhn", "cifar10"), aurocs, strict=False)).get(row["ood"])
    if experiment in ("crosssiam", "p2") and data == "cifar10":
        values = P2_TABLES_1_TO_3.get((method, row["folds"]), ())
        return dict(zip(P2_METRICS, values, strict=False)).get(metric)
    return None


class Table(NamedTuple):
    cells: list[list[str]]  # the first line is the heading
    note: str


def one_line(text: str) -> str:
    return "".join(" " if unicodedata.category(c) in ("Cc", "Cs", "Zl", "Zp") else c for c in text)


def align(cells: list[list[str]], text_columns: int = 1) -> list[str]:
    """Columns that line up in a terminal."""
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    forms = [f"{{:{'<' if i < text_columns else '>'}{width}}}" for i, width in enumerate(widths)]
    return [one_line("  ".join(forms).format(*line).rstrip()) for line in cells]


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


def mean_and_error(values: Iterable[float]) -> tuple[float, float | None]:
    values = list(values)
    error = statistics.stdev(values) / len(values) ** 0.5 if len(values) > 1 else None
    return statistics.fmean(values), error


def t_95(freedom: int) -> float:
    """Half of a 95% interval, in standard errors."""
    return float(stdtrit(freedom, 0.975))


def about(metric: str) -> tuple[str, tuple[int, str]]:
    """A metric of your own goes by its name, and is shown as it is."""
    return METRICS.get(metric, (metric, (1, "#.4g")))


def show(metric: str, values: Iterable[float], sign: str = "") -> str:
    (mean, error), (factor, form) = mean_and_error(values), about(metric)[1]
    spread = (
        ""
        if error is None
        else f" ± {factor * error:{form.replace('2e', '0e').replace('4g', '2g')}}"
    )
    return f"{factor * mean:{sign}{form}}{spread}"


def columns_of(rows: list[Row], metrics: Iterable[str]) -> list[tuple[str, str | None]]:
    return [(name, ood) for name in metrics for ood in distinct(select(rows, metric=name), "ood")]


def heading(metric: str, ood: str | None, columns: list[tuple[str, str | None]]) -> str:
    several = len({name for _, name in columns} - {None}) > 1
    return about(metric)[0] + (f" ({ood})" if ood and (several or metric == "auroc") else "")


def lines_of(rows: list[Row], samples: int | None) -> dict[tuple, list[Row]]:
    """The rows of each line of a table, without the ensembles of fewer than `samples` members."""
    kept = [row for row in rows if "folds" in row or not 1 < row.get("members", 1) < (samples or 0)]
    lines = grouped(kept, *INDEX)
    for index in [index for index in lines if index[1:3] == (None, None)]:
        probe = lines.pop(index)  # it uses all the labels, and joins the line with the most
        same = [i for i in lines if (i[0], i[3]) == (index[0], index[3])]
        most = max(
            same, key=lambda i: (bool(select(lines[i], metric="accuracy")), i), default=index
        )
        lines[most] = lines.get(most, []) + probe
    return dict(sorted(lines.items(), key=lambda line: line[0][2] or 0))


def share_of(labels: float, rows: Iterable[Row] = ()) -> str:
    """The share of the labels that these rows really used."""
    used = next((row["labels_used"] for row in rows if "labels_used" in row), None)
    return f"{100 * used:.3g}% (asked: {100 * labels:g}%)" if used else f"{100 * labels:g}%"


def label(index: tuple, rows: Iterable[Row] = ()) -> list[str]:
    method, folds, labels, members = index
    return [method, str(folds or ""), share_of(labels, rows) if labels else "", str(members or "")]


def without_empty_columns(cells: list[list[str]]) -> list[list[str]]:
    used = [any(column[1:]) for column in zip(*cells, strict=True)]
    return [[cell for cell, keep in zip(line, used, strict=True) if keep] for line in cells]


def cell(rows: list[Row], column: tuple[str, str | None]) -> str:
    return show(column[0], by_seed(rows).values()) if rows else ""


def own_metrics(rows: list[Row]) -> list[str]:
    return [name for name in distinct(rows, "metric") if name.removeprefix("floor_") not in METRICS]


def own_table(rows: list[Row], samples: int) -> Table:
    columns = columns_of(rows, own_metrics(rows))
    cells = [["method", "k", "labels", "members", *(heading(*c, columns) for c in columns)]]
    for index, line in lines_of(rows, samples).items():
        if any(found := [select(line, metric=metric, ood=ood) for metric, ood in columns]):
            cells.append([*label(index, line), *map(cell, found, columns)])
    return Table(
        without_empty_columns(cells),
        "These metrics are your own: means over the seeds, ± standard errors.",
    )


def build_table(kind: str, rows: list[Row], samples: int, beside_published: bool) -> Table:
    """One table for the rows of one experiment on one data set."""
    metrics, note = TABLES[kind]
    columns = columns_of(rows, metrics)
    cells = [["method", "k", "labels", "members", *(heading(*c, columns) for c in columns)]]
    for index, line in lines_of(rows, None if kind == "members" else samples).items():
        found = [select(line, metric=metric, ood=ood) for metric, ood in columns]
        if not select(line, metric=metrics[0]) or (kind == "linear" and index[3] > 1):
            continue
        members = None if kind in ("linear", "distances", "membership") else index[3]
        cells.append([*label((*index[:3], members), line), *map(cell, found, columns)])
        if any(floors := [select(line, metric=f"floor_{metric}") for metric, _ in columns]):
            cells.append(["  noise floor", "", "", "", *map(cell, floors, columns)])
        theirs = [published(f[0]) if f and beside_published else None for f in found]
        if any(theirs):
            shown = [show(m, [v]) if v else "" for (m, _), v in zip(columns, theirs, strict=True)]
            cells.append(["  published", "", "", "", *shown])
    if kind == "ood" and any(line[0] == "  published" for line in cells):
        note += " The published AUROC is no target: see docs/departures.md."
    present = {metric for metric, _ in columns} | {line[0] for line in cells}
    notes = [text for name, text in _FOOTNOTES.items() if name in present]
    return Table(without_empty_columns(cells), " ".join([note, *notes]))


def probe_table(rows: list[Row]) -> Table:
    few = select(rows, metric="probe_accuracy")
    shares = sorted(distinct(few, "labels"))
    cells = [["method", "k", *(f"probe %, {share_of(s, select(few, labels=s))}" for s in shares)]]
    for (method, folds), line in grouped(few, "method", "folds").items():
        found = (cell(select(line, labels=share), ("probe_accuracy", None)) for share in shares)
        cells.append([method, str(folds or ""), *found])
    return Table(without_empty_columns(cells), "Each probe has that share of the labels.")


def contrast_table(pairs: Iterable[tuple[str, str]], rows: list[Row], samples: int) -> Table | None:
    """Differences within each seed, which cancel the start and the labels that methods share."""
    columns = columns_of(rows, [*CONTRASTED, *own_metrics(rows)])
    cells = [["difference", "k", "labels", "members", *(heading(*c, columns) for c in columns)]]
    lines = lines_of(rows, samples)
    for first, second in pairs:
        for index in (index for index in lines if index[0] == first):
            rivals = [other for other in lines if other[:3] == (second, *index[1:3])]
            shown = []
            for metric, ood in columns if rivals else []:
                a = by_seed(select(lines[index], metric=metric, ood=ood))
                b = by_seed(select(lines[rivals[0]], metric=metric, ood=ood))
                differences = [a[seed] - b[seed] for seed in a if seed in b]
                shown.append(show(metric, differences, "+") if len(differences) > 1 else "")
            if any(shown):
                cells.append([*label((f"{first} - {second}", *index[1:]), lines[index]), *shown])
    seeds = max(len(distinct(rows, "seed")), 2)
    note = f"Differences within each seed. With {seeds} seeds, 95% confidence needs "
    note += f"{t_95(seeds - 1):.1f} standard errors."
    return Table(without_empty_columns(cells), note) if len(cells) > 1 else None
