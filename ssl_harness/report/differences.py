"""Tables of differences: an experiment's contrasts, and those of `compare --baseline`."""

from collections.abc import Iterable
from itertools import product

from . import tables
from .answers import rival_of
from .intervals import cells_of, difference
from .sweep import Line, name_of, text
from .tables import Column, Row, Table, heading, in_column, without_empty_columns

CONTRASTED = (
    *("accuracy", "nll", "calibrated_nll", "auroc", "auroc_distance"),
    *("membership_train", "membership_val", "linear_accuracy"),
)
ALIKE = "experiment", "data", "k", "labels", "inputs"  # two lines are compared if these agree
NUMBERS = "score", "baseline", "difference", "±", "verdict"


def contrast_table(
    pairs: Iterable[tuple[str, str]], rows: list[Row], curves: list[Row], samples: int
) -> Table:
    """Differences within each seed, which cancel the start and the labels that methods share."""
    columns = tables.columns_of(rows, [*CONTRASTED, *tables.own_metrics(rows)])
    cells = [[*tables.first_line("difference", columns), "code"]]
    lines = tables.lines_of(rows, samples) if len(tables.distinct(rows, "seed")) > 1 else {}
    for (method, rival), (index, line) in product(pairs, lines.items()):
        wanted = rival, index.folds, index.labels
        rivals = [lines[i] for i in lines if (i.method, i.folds, i.labels) == wanted]
        if index.method == method and rivals:
            own_curves = tables.select(curves, folds=index.folds)
            found = [_compared(line, rivals[0], own_curves, column) for column in columns]
            codes = tables.distinct(line + rivals[0], "code")
            if any(found):
                label = tables.label(index._replace(method=f"{method} - {rival}"), line)
                gaps = [each[2] if each else "" for each in found]
                cells.append([*label, *gaps, " - ".join(codes) if len(codes) > 1 else ""])
    return Table(without_empty_columns(cells), "Each difference is taken within a seed.")


def table_of(lines: list[Line], baseline: str, names: list[str], columns: list) -> list[list[str]]:
    """A row for each line and metric. `names` are the columns that tell the lines apart."""
    table = [[*(name.removeprefix("--") for name in names), "against", "metric", *NUMBERS]]
    for line in lines:
        own = [text(line.cells.get(name)) for name in names]
        rivals = _rivals_of(line, lines, baseline, names)
        for rival in rivals:
            differing = [name for name in names if rival.cells.get(name) != line.cells.get(name)]
            against = name_of(rival, differing if len(rivals) > 1 else ["method"])
            for column in columns:
                if found := _compared(line.rows, rival.rows, [*line.curves, *rival.curves], column):
                    score, baseline_score, gap, verdict = found
                    gap, _, margin = gap.partition(" ± ")
                    numbers = score, baseline_score, gap, margin or "inf", verdict
                    table.append([*own, against, heading(column, columns), *numbers])
    return without_empty_columns(table)


def _rivals_of(line: Line, lines: list[Line], baseline: str, names: list[str]) -> list[Line]:
    """If the baseline has run at several settings, those lines that are most like this one."""
    if line.cells["method"] == baseline:
        return []
    alike = [other for other in lines if _differences(line, other, ALIKE) == 0]
    method = rival_of(line.cells["method"], baseline, [other.cells["method"] for other in alike])
    rivals = [other for other in alike if other.cells["method"] == method]
    fewest = min((_differences(line, rival, names) for rival in rivals), default=0)
    return [rival for rival in rivals if _differences(line, rival, names) == fewest]


def _differences(a: Line, b: Line, names: list[str] | tuple[str, ...]) -> int:
    return sum(a.cells.get(name) != b.cells.get(name) for name in names)


def _compared(line: list[Row], rival: list[Row], curves: list[Row], column: Column) -> list[str]:
    """The cells of their difference, if both have this metric at one seed."""
    scores = []
    for side in line, rival:
        if not (rows := in_column(side, column)):
            return []
        keys = "method", "metric", "labels", "members", "ood"
        scores.append({name: rows[0].get(name) for name in keys})
    found = difference(line + rival, curves, *scores)
    return cells_of(column[0], found) if found else []
