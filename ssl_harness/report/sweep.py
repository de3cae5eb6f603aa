"""The plot of `compare`: a panel for each metric, with the swept setting along the axis."""

import math
from collections.abc import Sequence
from typing import Any

from matplotlib.figure import Figure
from matplotlib.transforms import ScaledTranslation

from . import figures, tables
from .tables import Row, by_seed, mean_and_error, one_line, select

Line = tuple[dict[str, Any], list[Row]]  # its cells by column, and its rows of results


def differs(lines: list[Line], name: str, among: Sequence[str]) -> bool:
    """Do any two lines that agree in the columns `among` differ in this one?"""
    groups = tables.grouped((cells for cells, _ in lines), *among).values()
    return any(len({cells.get(name) for cells in group} - {None}) > 1 for group in groups)


def text(value: Any) -> str:
    values = (value or ["none"]) if isinstance(value, tuple) else ["" if value is None else value]
    return " ".join(f"{v:g}" if isinstance(v, float) else str(v) for v in values)


def in_order(cells: dict[str, Any], names: Sequence[str]) -> list[tuple]:
    """A key that sorts numbers as numbers."""
    values = [cells.get(name) for name in names]
    return [(v, "") if isinstance(v, int | float) else (0, text(v).rjust(4)) for v in values]


def joined(cells: dict[str, Any], names: Sequence[str]) -> str:
    found = ((name, text(cells.get(name))) for name in names)
    return one_line(", ".join(f"{n[2:]} {v}" if n[:2] == "--" else v for n, v in found if v))


def swept(lines: list[Line], settings: list[str]) -> str:
    """What goes along the axis: the setting with the most values, or else whatever varies."""

    def count(name: str) -> int:
        return len({cells.get(name) for cells, _ in lines} - {None, ""})

    flags = sorted((name for name in settings if name.startswith("--")), key=count, reverse=True)
    return next((name for name in (*flags, *settings, "labels", "k") if count(name) > 1), "method")


def points_of(lines: list[Line], across: str, metric: str, ood: str | None) -> list[tuple]:
    """For each line with this metric: its x, its mean, and half of its 95% interval."""
    factor, points = tables.about(metric)[1][0], []
    for cells, rows in lines:
        if values := by_seed(select(rows, metric=metric, ood=ood)).values():
            mean, error = mean_and_error(values)
            half = error * tables.t_95(len(values) - 1) if error else 0
            points.append((cells.get(across), factor * mean, factor * half))
    return points


def measured_on(lines: list[Line], metric: str) -> str:
    """A panel's title: which classifier the metric is of."""
    rows = select((row for _, rows in lines for row in rows), metric=metric)
    share, *others = tables.distinct(rows, "labels")
    if metric == "linear_accuracy":
        return "frozen, with a linear probe"
    how = "probed" if metric == "probe_accuracy" else "fine-tuned"
    return f"{how} on {tables.share_of(share, rows)} of the labels" if share and not others else ""


def style_of(cells: dict[str, Any], lines: list[Line], number: int | None) -> dict[str, Any]:
    """An ensemble is dashed, in its method's colour. With a `number`, each curve has its own."""
    is_ensemble = cells["method"] != figures.family(cells)
    colour = figures.colour(cells, [other for other, _ in lines])
    return {"color": colour if number is None else f"C{number}", "ls": "--" if is_ensemble else "-"}


def plot(figure: Figure, lines: list[Line], across: str, names: list[str], columns: list) -> None:
    """A panel for each metric. What has only one value along the axis is a horizontal line."""
    apart: list[str] = []  # what the legend needs, to tell the curves apart
    for name in ("method", *names):
        apart += [name] * (name != across and differs(lines, name, apart))
    curves: dict[str, list[Line]] = {joined(cells, apart): [] for cells, _ in lines}
    for line in (ordered := sorted(lines, key=lambda line: in_order(line[0], [across]))):
        curves[joined(line[0], apart)].append(line)
    values = [*dict.fromkeys(c[across] for c, _ in ordered if c.get(across) is not None)]
    is_number = all(type(value) in (int, float) for value in values)
    place = {value: value if is_number else i for i, value in enumerate(values)}
    axes = figures.panels(figure, len(columns), across=2)
    figure.set_size_inches(9, 0.8 + 2.8 * math.ceil(len(columns) / 2))
    shown: dict[str, Any] = {}
    for ax, (metric, ood) in zip(axes, columns, strict=True):
        if is_number and 0 < 10 * values[0] <= values[-1]:
            ax.set_xscale("log")
        for number, (name, curve) in enumerate(curves.items()):
            style = style_of(curve[0][0], lines, None if apart == ["method"] else number)
            points = points_of(curve, across, metric, ood)
            aside = ScaledTranslation((number - len(curves) / 2) / 25, 0, figure.dpi_scale_trans)
            is_level = len(curve) == 1 and across != "method" and len(curves) < len(lines)
            for _, y, half in (p for p in points if is_level or p[0] is None):
                shown[name] = ax.axhline(y, lw=1, **style)
                at = ax.get_yaxis_transform() + aside  # its interval stands at the left edge
                ax.vlines(0.06, y - half, y + half, style["color"], lw=1, transform=at)
                ax.update_datalim([(1, y - half), (1, y + half)], updatex=False)
            if points := [(place[p[0]], *p[1:]) for p in points if not is_level and p[0] in place]:
                xs, means, halves = zip(*points, strict=True)
                style |= {"marker": "o", "ms": 4} | ({} if is_number else {"ls": ""})
                shown[name] = bars = ax.errorbar(xs, means, halves, elinewidth=1, **style)
                for part in bars.get_children():  # side by side, so that none is hidden
                    part.set_transform(ax.transData + aside)
        ticks = [one_line(text(value))[-30:] for value in values]
        ax.set_xticks([*place.values()], ticks, rotation=30 * (sum(map(len, ticks)) > 40))
        ax.set_xticks([], minor=True)
        ax.set(xlabel=across.removeprefix("--"), xmargin=0.2, ymargin=0.05)
        ax.set_title(measured_on(lines, metric))
        ax.set_ylabel(one_line(tables.heading(metric, ood, columns)))
    if apart:
        figure.legend(shown.values(), [f" {name}" for name in shown], loc="outside right center")


def title_of(lines: list[Line], across: str) -> str:
    where = ", ".join(
        dict.fromkeys(f"{cells['experiment']} on {cells['data']}" for cells, _ in lines)
    )
    counts = sorted({len(by_seed(rows)) for _, rows in lines})
    seeds = f"means of {' or '.join(map(str, counts))} seeds, with 95% intervals"
    return f"By {across.removeprefix('--')}: {where} ({seeds if counts != [1] else 'one seed'})"
