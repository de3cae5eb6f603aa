"""For `compare --baseline`: each line's difference from the baseline, with a paired interval."""

from collections.abc import Iterator

from .answers import Comparison, cells_of, difference, rival_of
from .sweep import Line, name_of, text
from .tables import Column, heading, in_column, without_empty_columns

ALIKE = "experiment", "data", "k", "labels", "inputs"  # two lines are compared if these agree
NUMBERS = "score", "baseline", "difference", "±", "verdict"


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
                for cells in _compared(line, rival, column):
                    table.append([*own, against, heading(column, columns), *cells])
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


def _compared(line: Line, rival: Line, column: Column) -> Iterator[list[str]]:
    """The cells of their difference, if both have this metric at one seed."""
    scores = []
    for side in line, rival:
        if not (rows := in_column(side.rows, column)):
            return
        keys = "method", "metric", "labels", "members", "ood"
        scores.append({name: rows[0].get(name) for name in keys})
    found = difference([*line.rows, *rival.rows], [*line.curves, *rival.curves], *scores)
    if found:
        _, score, baseline, gap, verdict = cells_of(Comparison("", *scores), found)
        gap, _, margin = gap.partition(" ± ")
        yield [score, baseline, gap, margin or "inf", verdict]
