"""The plot of `compare`: a panel for each metric, with the swept setting along the axis."""

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.transforms import ScaledTranslation

from . import figures, tables
from .tables import Column, Row, by_seed, one_line, select


class Line(NamedTuple):
    """One line of the comparison's table."""

    cells: dict[str, Any]  # what it is of, and its settings, by their columns
    rows: list[Row]
    curves: Sequence[Row] = ()  # each image's part in the rows, for the intervals


def rows_of(lines: list[Line]) -> list[Row]:
    return [row for line in lines for row in line.rows]


def differs(lines: list[Line], name: str, among: Sequence[str]) -> bool:
    """Do any two lines that agree in the columns `among` differ in this one?"""
    groups = tables.grouped((line.cells for line in lines), *among).values()
    return any(len({cells.get(name) for cells in group} - {None}) > 1 for group in groups)


def text(value: Any) -> str:
    if isinstance(value, tuple):
        return " ".join(map(text, value)) or "none"
    if isinstance(value, float):
        return f"{value:g}"
    return "" if value is None else str(value)


def in_order(line: Line, names: Sequence[str]) -> list[tuple]:
    """A key that sorts numbers as numbers."""
    values = [line.cells.get(name) for name in names]
    texts = [re.sub(r"\d+", lambda number: number[0].zfill(9), text(value)) for value in values]
    return [
        (v, "") if isinstance(v, int | float) else (0, t)
        for v, t in zip(values, texts, strict=True)
    ]


def name_of(line: Line, names: Sequence[str]) -> str:
    """Its cells in these columns, as in "BBYOL, lr 0.2"."""
    parts = []
    for name in names:
        if value := text(line.cells.get(name)):
            parts.append(f"{name[2:]} {value}" if name.startswith("--") else value)
    return one_line(", ".join(parts))


def swept(lines: list[Line], settings: list[str]) -> str:
    """What goes along the axis: the setting with the most values, or else whatever varies."""

    def count(name: str) -> int:
        return len({line.cells.get(name) for line in lines} - {None, ""})

    flags = sorted((name for name in settings if name.startswith("--")), key=count, reverse=True)
    return next((name for name in (*flags, *settings, "labels", "k") if count(name) > 1), "method")


def plot(figure: Figure, lines: list[Line], across: str, names: list[str], columns: list) -> None:
    """`across` is the column along the axis. Lines that differ only in that make one curve."""
    in_legend: list[str] = []  # the columns that tell the curves apart
    for name in "method", *names:
        if name != across and differs(lines, name, in_legend):
            in_legend.append(name)
    ordered = sorted(lines, key=lambda line: in_order(line, [across]))
    curves: dict[str, list[Line]] = {name_of(line, in_legend): [] for line in lines}
    for line in ordered:
        curves[name_of(line, in_legend)].append(line)
    levels = [  # these have run at one value only, and are drawn across the whole plot
        curve[0]
        for curve in curves.values()
        if len(curve) == 1 and across != "method" and len(curves) < len(lines)
    ]
    varying = (line.cells for line in ordered if line not in levels)
    values = [value for value in tables.distinct(varying, across) if value is not None]
    is_number = all(type(value) in (int, float) for value in values)
    places = {value: value if is_number else i for i, value in enumerate(values)}

    axes = figures.panels(figure, len(columns), across=2)
    figure.set_size_inches(9, 0.8 + 2.8 * math.ceil(len(columns) / 2))
    handles = {}
    for ax, column in zip(axes, columns, strict=True):
        if is_number and values and 0 < 10 * values[0] <= values[-1]:
            ax.set_xscale("log")
        for number, (name, curve) in enumerate(curves.items()):
            style = _style_of(curve[0], lines, None if in_legend == ["method"] else number)
            # The curves lie side by side, so that none is hidden.
            shift = ScaledTranslation((number - len(curves) / 2) / 25, 0, figure.dpi_scale_trans)
            points = []
            for value, mean, margin in _points_of(curve, across, column):
                if curve[0] in levels or value is None:
                    handles[name] = _draw_level(ax, mean, margin, style, shift)
                else:
                    points.append((places[value], mean, margin))
            if points:
                style |= {} if is_number else {"ls": ""}
                handles[name] = _draw_points(ax, points, style, shift)
        _label_axes(ax, across, places)
        ax.set_title(_measured_on(lines, column[0]))
        ax.set_ylabel(one_line(tables.heading(column, columns)))
    if in_legend:
        labels = [f" {name}" for name in handles]
        figure.legend(handles.values(), labels, loc="outside right center")


def _style_of(line: Line, lines: list[Line], number: int | None) -> dict[str, Any]:
    """An ensemble is dashed, in its method's colour. With a `number`, each curve has its own."""
    is_ensemble = line.cells["method"] != figures.family(line.cells)
    (coloured,) = figures.with_colours([line.cells], [other.cells for other in lines])
    colour = coloured["colour"]
    return {"color": colour if number is None else f"C{number}", "ls": "--" if is_ensemble else "-"}


def _points_of(curve: list[Line], across: str, column: Column) -> list[tuple]:
    """For each line that has this metric: its x, its mean, and half of its 95% interval."""
    factor, points = tables.style_of(column[0]).factor, []
    for cells, rows, _ in curve:
        if own := tables.in_column(rows, column):
            (mean,), (margin,) = figures.means_and_bars([own])
            points.append((cells.get(across), factor * mean, factor * margin))
    return points


def _draw_level(ax: Axes, mean: float, margin: float, style: dict, shift: Any) -> Any:
    """A horizontal line, for what does not vary along the axis. Its interval is at the left."""
    line = ax.axhline(mean, lw=1, **style)
    low, high = mean - margin, mean + margin
    ax.vlines(0.06, low, high, style["color"], lw=1, transform=ax.get_yaxis_transform() + shift)
    ax.update_datalim([(1, low), (1, high)], updatex=False)
    return line


def _draw_points(ax: Axes, points: list[tuple], style: dict, shift: Any) -> Any:
    xs, means, margins = zip(*points, strict=True)
    bars = ax.errorbar(xs, means, margins, elinewidth=1, marker="o", ms=4, **style)
    for part in bars.get_children():
        part.set_transform(ax.transData + shift)
    return bars


def _label_axes(ax: Axes, across: str, places: dict[Any, float]) -> None:
    ticks = [one_line(text(value))[-30:] for value in places]
    ax.set_xticks([*places.values()], ticks, rotation=30 if sum(map(len, ticks)) > 40 else 0)
    ax.set_xticks([], minor=True)
    ax.set(xlabel=across.removeprefix("--"), xmargin=0.2, ymargin=0.05)


def _measured_on(lines: list[Line], metric: str) -> str:
    """A panel's title: which classifier the metric is of."""
    if metric == "linear_accuracy":
        return "frozen, with a linear probe"
    rows = select(rows_of(lines), metric=metric)
    share, *others = tables.distinct(rows, "labels")
    how = "probed" if metric == "probe_accuracy" else "fine-tuned"
    return f"{how} on {tables.share_of(share, rows)} of the labels" if share and not others else ""


def title_of(lines: list[Line], across: str) -> str:
    places = dict.fromkeys(f"{cells['experiment']} on {cells['data']}" for cells, *_ in lines)
    counts = sorted({len(by_seed(line.rows)) for line in lines})
    seeds = f"means of {' or '.join(map(str, counts))} seeds, with 95% intervals"
    about = "one seed" if counts == [1] else seeds
    return f"By {across.removeprefix('--')}: {', '.join(places)} ({about})"
