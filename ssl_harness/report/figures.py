"""What all figures share: their style, panels, colours and legends."""

import io
import math
import warnings
from collections.abc import Callable
from typing import Any

import matplotlib
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..work._findings import Row
from ..work.jobs import GIVEN_WEIGHTS
from .tables import distinct, one_line, select

CJK_FONTS = ("Noto Sans CJK JP", "Microsoft YaHei", "Malgun Gothic", "Arial Unicode MS")
UNTRAINED = ("Random", GIVEN_WEIGHTS)


def render(plot: Callable[[Figure], None], title: str) -> bytes:
    """A figure as PNG. Names from users are drawn as they are, never as mathematics."""
    installed = {font.name for font in font_manager.fontManager.ttflist}
    style: Any = {
        "text.parse_math": False,
        "font.family": ["DejaVu Sans", *(name for name in CJK_FONTS if name in installed)],
        "axes.formatter.useoffset": False,
        "font.size": 9,
        "axes.titlesize": 9,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "legend.frameon": False,
    }
    with matplotlib.rc_context(style), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure, buffer = Figure(layout="constrained"), io.BytesIO()
        plot(figure)
        figure.suptitle(one_line(title))
        figure.savefig(buffer, format="png", dpi=110)
    return buffer.getvalue()


def panels(figure: Figure, count: int, across: int = 4, **shared: Any) -> list[Axes]:
    across = min(count, across)
    down = math.ceil(count / across)
    figure.set_size_inches(max(2.8 * across, 9), 2.5 * down + 1)
    axes = list(figure.subplots(down, across, squeeze=False, **shared).flat)
    for spare in axes[count:]:
        spare.remove()
    return axes[:count]


def legend(figure: Figure, ax: Axes) -> None:
    figure.legend(*ax.get_legend_handles_labels(), loc="outside right center")


def family(row: Row) -> str:
    return row["method"].removesuffix(" ENS")


def colour(row: Row, rows: list[Row]) -> str:
    """A method and its ensemble share one; the untrained encoder is gray."""
    families = list(dict.fromkeys(family(r) for r in rows if r["method"] not in UNTRAINED))
    return f"C{families.index(family(row))}" if family(row) in families else "0.5"


def most_labels(rows: list[Row]) -> list[Row]:
    """The rows of the largest share that was fine-tuned on."""
    rows = [row for row in rows if row.get("metric") != "probe_accuracy"]
    return select(rows, labels=max(distinct(rows, "labels"), key=lambda share: share or 0))
