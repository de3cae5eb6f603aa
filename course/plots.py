"""One figure for each experiment. experiments.py calls these, and in week 5 you call `ratios`."""

import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import ood
from course.tables import Table
from ssl_harness.augment import viewable

Strips = dict[str, torch.Tensor]  # a name -> a few images, or a few views
DOTS = "Each faint line is one seed. The large marks are the means, with their 95% intervals."


def mean_and_bar(values: list[float]) -> tuple[float, float]:
    """With a single seed, there is no interval to draw."""
    mean, margin = ood.mean_and_margin(values)
    return mean, margin if len(values) > 1 else 0


def rows_side_by_side(table: Table, panels: dict[str, list[str]], strips: Strips) -> Figure:
    """The images, and under them a panel for each title, with those columns of the table."""
    figure = Figure(
        figsize=(max(3.2 * len(panels), 9), 4 + 0.7 * len(strips)), layout="constrained"
    )
    top, bottom = figure.subfigures(2, height_ratios=[0.7 * len(strips), 4])  # type: ignore[misc]
    _draw_strips(top, strips)
    for ax, (title, metrics) in zip(bottom.subplots(1, len(panels)), panels.items(), strict=True):
        names = [name for name, row in table.items() if metrics[0] in row]
        for number, metric in enumerate(metrics):
            _draw_column(ax, table, names, metric, f"C{number}")
        ax.set_xticks(range(len(names)), names, fontsize=8, rotation=25, ha="right")
        ax.set(xmargin=0.15, ylabel="AUROC %" if "AUROC" in metrics[0] else metrics[0])
        ax.set_title(title, fontsize=10)
        if len(metrics) > 1:
            ax.legend(fontsize=8)
    bottom.supxlabel(DOTS, fontsize=9)
    return figure


def _draw_strips(figure: Any, strips: Strips) -> None:
    for ax, (name, images) in zip(figure.subplots(len(strips)), strips.items(), strict=True):
        for i, image in enumerate(viewable(images)):
            ax.imshow(image.numpy(), extent=(1.05 * i, 1.05 * i + 1, 0, 1))
        ax.set(xlim=(0, 1.05 * len(images)), xticks=[], yticks=[], frame_on=False)
        ax.set_ylabel(name, rotation=0, ha="right", va="center")


def _draw_column(ax: Axes, table: Table, names: list[str], metric: str, colour: str) -> None:
    """A line joins the values of one seed, since differences are taken within a seed."""
    places = [place for place, name in enumerate(names) if metric in table[name]]
    values = [table[names[place]][metric] for place in places]
    ax.plot(places, values, ".-", color=colour, alpha=0.25, linewidth=0.7)
    means, errors = zip(*map(mean_and_bar, values), strict=True)
    ax.errorbar(places, means, errors, fmt="o", color=colour, capsize=3, label=metric, zorder=3)


def mixing(table: Table, temperatures: Sequence[float], weights: Sequence[float]) -> Figure:
    """Accuracy against disagreement, and each chain's two thermometers."""
    figure = Figure(figsize=(12, 4.6), layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=[3, 2])
    chains = {f"T = {T}": [f"T = {T}, weight {w}" for w in weights] for T in temperatures}
    groups = chains | {"independent runs": ["independent runs"]}
    for number, (label, names) in enumerate(groups.items()):
        colour = f"C{number}"
        x = [statistics.fmean(table[name]["disagreement %"]) for name in names]
        for metric, style, fill in ("ensemble %", "o-", colour), ("member %", "o:", "white"):
            y, error = zip(*(mean_and_bar(table[name][metric]) for name in names), strict=True)
            shown = f"{label}: {metric.removesuffix(' %')}"
            left.errorbar(x, y, error, fmt=style, color=colour, mfc=fill, capsize=3, label=shown)
        if label not in chains:
            continue
        for weight, place, name in zip(weights, x, names, strict=True):
            top = place, statistics.fmean(table[name]["ensemble %"])
            left.annotate(f"{weight}", top, (4, 5), textcoords="offset points", color=colour)
        for metric, style in ("m's T", "s-"), ("weights' T", "^:"):
            readings = [statistics.fmean(table[name][metric]) for name in names]
            right.plot(readings, style, color=colour, label=f"{label}: {metric}")

    left.axhline(statistics.fmean(table["untrained"]["member %"]), color="0.5", label="untrained")
    left.set_title("The weight on the data stands beside each point")
    left.set_xlabel("% of the test images on which two members disagree")
    left.set_ylabel("test accuracy %, with 95% intervals")
    left.margins(0.1)
    right.axhline(max(temperatures), color="black", linestyle="--", linewidth=1, label="T")
    right.set_xticks(range(len(weights)), [*map(str, weights)])
    right.set(title="The thermometers", xlabel="weight on the data", ylabel="temperature")
    for ax in left, right:
        ax.legend(loc="upper center", bbox_to_anchor=(0.5, -0.15), ncols=3, fontsize=8)
    return figure


def folds(table: Table) -> Figure:
    """Each method's accuracy, as the folds grow. A row is named like "ParaSiam, 250"."""
    figure = Figure(figsize=(7, 4), layout="constrained")
    ax = figure.subplots()
    rows = [name.split(", ") for name in table if name != "untrained"]
    for method in dict.fromkeys(method for method, _ in rows):
        sizes = [int(size) for name, size in rows if name == method]
        scores = (mean_and_bar(table[f"{method}, {size}"]["linear %"]) for size in sizes)
        means, errors = zip(*scores, strict=True)
        ax.errorbar(sizes, means, errors, fmt="o-", capsize=3, label=method)
    ax.axhline(statistics.fmean(table["untrained"]["linear %"]), color="0.5", label="untrained")
    ax.set(xscale="log", xlabel="images in each fold", ylabel="linear accuracy %, 95% intervals")
    ax.set_xticks(sizes, [*map(str, sizes)])
    ax.minorticks_off()
    ax.legend()
    return figure


def ratios(
    found: dict[str, tuple[float, list[float]]], path: str | Path = "ratios_demo.png"
) -> None:
    """Week 5. `found` gives each ratio's name with your prediction, and the values of your draws.

    The band is the 95% interval of their mean.
    """
    figure = Figure(figsize=(7, 4), layout="constrained")
    ax = figure.subplots()
    for place, (predicted, draws) in enumerate(found.values()):
        mean, margin = mean_and_bar([*map(float, draws)])
        band = ax.bar(place, 2 * margin, 0.5, mean - margin, color="C0", alpha=0.3)
        (dots,) = ax.plot([place] * len(draws), draws, ".", color="C0")
        line = ax.hlines(predicted, place - 0.35, place + 0.35, color="C3")
    ax.set_xticks(range(len(found)), [*found])
    ax.set_ylabel("ratio to FD(train, test)")
    ax.use_sticky_edges = False
    ax.legend([dots, band, line], ["one draw", "their mean's 95% interval", "predicted"])
    figure.savefig(path, dpi=110)
