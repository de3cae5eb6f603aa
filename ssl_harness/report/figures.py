"""The figures. Each is drawn from saved findings, or from the images of the lead job."""

import io
import math
import warnings
from collections.abc import Callable
from typing import Any

import matplotlib
import numpy as np
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .results import Row
from .tables import METRICS, by_seed, distinct, mean_and_error, one_line, select

CJK_FONTS = ("Noto Sans CJK JP", "Microsoft YaHei", "Malgun Gothic", "Arial Unicode MS")


def render(plot: Callable[[Figure], None], title: str) -> bytes:
    """A figure as PNG. Names from users are drawn as they are, never as mathematics."""
    installed = {font.name for font in font_manager.fontManager.ttflist}
    style: Any = {
        "text.parse_math": False,
        "font.family": ["DejaVu Sans", *(name for name in CJK_FONTS if name in installed)],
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
    families = list(dict.fromkeys(family(r) for r in rows if r["method"] != "Random"))
    return f"C{families.index(family(row))}" if family(row) in families else "0.5"


def most_labels(rows: list[Row]) -> list[Row]:
    return select(rows, labels=max(distinct(rows, "labels"), key=lambda share: share or 0))


def plot_means(ax: Axes, rows: list[Row], across: str, **style: Any) -> None:
    xs, factor = sorted(distinct(rows, across)), METRICS[rows[0]["metric"]][1][0]
    points = [mean_and_error(by_seed(select(rows, **{across: x})).values()) for x in xs]
    means, errors = factor * np.array([(mean, error or 0) for mean, error in points]).T
    ax.errorbar(xs, means, errors, marker="o", markersize=4, **style)


def training(figure: Figure, rows: list[Row], curves: list[Row]) -> None:
    curves = [curve for curve in select(curves, kind="training") if curve["loss"]]
    first = {curve["method"]: curve for curve in reversed(curves)}  # each method's first seed
    objectives = distinct(curves, "objective")
    *axes, rates = panels(figure, len(objectives) + 1)
    for curve in (first[method] for method in distinct(curves, "method")):
        style: Any = {"color": colour(curve, rows), "linewidth": 1}
        lines = (axes[objectives.index(curve["objective"])], "loss"), (rates, "step_size")
        for ax, name in lines:
            dashed = "--" if "matched" in curve["method"] else "-"
            ax.plot(curve["step"], curve[name], dashed, label=curve["method"], **style)
            marks = np.interp(curve["samples"], curve["step"], curve[name])
            ax.plot(curve["samples"], marks, "o", markersize=4, **style)
    for ax, objective in zip(axes, objectives, strict=True):
        ax.set(xlabel="step (dots: samples)", ylabel=f"{objective} loss")
    rates.set(xlabel="step (dots: samples)", ylabel="step size on the mean loss")
    legend(figure, rates)


def ensemble_size(figure: Figure, rows: list[Row], curves: list[Row]) -> None:
    axes, shown = panels(figure, 2), most_labels(rows)
    for ax, metric in zip(axes, ("accuracy", "nll"), strict=True):
        for name in dict.fromkeys(map(family, shown)):
            line = [row for row in select(shown, metric=metric) if family(row) == name]
            plot_means(ax, line, "members", label=name, color=colour(line[0], rows))
        ax.set(
            xlabel="ensemble members", ylabel=METRICS[metric][0], xticks=distinct(shown, "members")
        )
    legend(figure, axes[0])


def labels(figure: Figure, rows: list[Row], curves: list[Row]) -> None:
    axes = panels(figure, 2)
    for ax, metric in zip(axes, ("accuracy", "nll"), strict=True):
        for method in distinct(rows, "method"):
            line = select(rows, metric=metric, method=method)
            line = select(line, members=max(distinct(line, "members")))
            dashed = "-" if line[0]["members"] > 1 else "--"
            plot_means(ax, line, "labels", label=method, color=colour(line[0], rows), ls=dashed)
        shares = sorted(filter(None, distinct(rows, "labels")))
        ax.set_xticks(shares, [f"{100 * share:g}%" for share in shares])
        ax.set(xlabel="share of the labels", ylabel=METRICS[metric][0])
    legend(figure, axes[0])


def ensembles(curves: list[Row], kind: str) -> dict[str, list[Row]]:
    """The curves of each single model and each full ensemble, over all seeds and folds."""
    curves, groups = most_labels(select(curves, kind=kind)), {}
    for method, folds in dict.fromkeys((c["method"], c.get("folds")) for c in curves):
        mine = select(curves, method=method, folds=folds)
        sizes = distinct(mine, "members")
        for size in (size for size in sizes if size + 1 not in sizes):
            title = (
                method + (f" ({size})" if size > 1 else "") + (f", k = {folds}" if folds else "")
            )
            groups[title] = select(mine, members=size)
    return groups


def entropy(figure: Figure, rows: list[Row], curves: list[Row]) -> None:
    groups = ensembles(curves, "entropy")
    axes = panels(figure, len(groups), sharey=True)
    for ax, (title, group) in zip(axes, groups.items(), strict=True):
        for name in group[0]["counts"]:
            counts = np.sum([c["counts"][name] for c in group if name in c["counts"]], axis=0)
            edges = np.linspace(0, group[0]["top"], len(counts) + 1)
            ax.stairs(counts / counts.sum(), edges, fill=True, alpha=0.5, label=one_line(name))
        ax.set_title(title)
    figure.supxlabel("predictive entropy (nats)")
    figure.supylabel("share of the images")
    legend(figure, axes[0])


def reliability(figure: Figure, rows: list[Row], curves: list[Row]) -> None:
    groups = ensembles(curves, "reliability")
    axes = panels(figure, len(groups), sharex=True, sharey=True)
    for ax, (title, (curve, *_)) in zip(axes, groups.items(), strict=True):
        ax.plot([0, 1], [0, 1], color="0.7", linewidth=1)
        ax.scatter(curve["x"], curve["y"], [4 + 500 * share for share in curve["share"]], alpha=0.8)
        ax.set_title(title)
    figure.supxlabel("confidence (first seed; a dot's area is its share of the images)")
    figure.supylabel("accuracy")


def distances(figure: Figure, rows: list[Row], curves: list[Row]) -> None:
    pairs = ("train_test", "train_val", "val_test")
    measured = select(rows, metric="fd_train_test")
    groups = list(dict.fromkeys((row["method"], row["folds"]) for row in measured))
    axes = panels(figure, len(groups), sharey=True)
    for ax, (method, folds) in zip(axes, groups, strict=True):
        mine = select(rows, method=method, folds=folds)
        for shift, prefix, name, paint in (
            (-0.2, "", "measured", "C0"),
            (0.2, "floor_", "noise floor", "0.7"),
        ):
            values = [by_seed(select(mine, metric=f"{prefix}fd_{pair}")).values() for pair in pairs]
            means, errors = np.array([(m, e or 0) for m, e in map(mean_and_error, values)]).T
            ax.bar(np.arange(3) + shift, means, 0.4, yerr=errors, label=name, color=paint)
        ax.set_xticks(range(3), [pair.replace("_", "-") for pair in pairs])
        ax.set_title(f"{method}, k = {folds}")
    axes[0].set_ylabel("Fréchet distance")
    legend(figure, axes[0])


FIGURES = {  # how to draw it, and its title
    "training": (training, "Loss and step size"),
    "ensemble-size": (ensemble_size, "Accuracy and NLL against ensemble size"),
    "labels": (labels, "Accuracy and NLL against the share of labels"),
    "entropy": (entropy, "Entropy in and out of distribution"),
    "reliability": (reliability, "Reliability"),
    "distances": (distances, "Fréchet distances against their noise floor"),
}
