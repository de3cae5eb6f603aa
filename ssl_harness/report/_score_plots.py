"""The figures of a few scores for each method, with their errors over the seeds."""

from statistics import fmean
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..work._findings import Row
from .figures import UNTRAINED, colour, family, legend, most_labels, panels
from .tables import METRICS, _grouped, by_seed, distinct, mean_and_error, select, share_of


def plot_means(ax: Axes, rows: list[Row], across: str, **style: Any) -> None:
    xs, factor = sorted(distinct(rows, across)), METRICS[rows[0]["metric"]][1][0]
    points = [mean_and_error(by_seed(select(rows, **{across: x})).values()) for x in xs]
    means, errors = factor * np.array([(mean, error or 0) for mean, error in points]).T
    ax.errorbar(xs, means, errors if errors.any() else None, marker="o", markersize=4, **style)


def ensemble_size(figure: Figure, rows: list[Row], curves: list[Row]) -> None:
    axes, shown = panels(figure, 2), most_labels(rows)
    for ax, metric in zip(axes, ("accuracy", "nll"), strict=True):
        for name in dict.fromkeys(map(family, shown)):
            line = [row for row in select(shown, metric=metric) if family(row) == name]
            plot_means(ax, line, "members", label=name, color=colour(line[0], rows))
        sizes = distinct(shown, "members")
        ax.set(xlabel="ensemble members", ylabel=METRICS[metric][0], xticks=sizes)
    legend(figure, axes[0])


def labels(figure: Figure, rows: list[Row], curves: list[Row]) -> None:
    axes = panels(figure, 2)
    for ax, metric in zip(axes, ("accuracy", "nll"), strict=True):
        for method in distinct(rows, "method"):
            line = select(rows, metric=metric, method=method)
            line = select(line, members=max(distinct(line, "members")))
            dashed = "-" if line[0]["members"] > 1 else "--"
            plot_means(ax, line, "labels", label=method, color=colour(line[0], rows), ls=dashed)
        shares = sorted(filter(None, distinct(select(rows, metric=metric), "labels")))
        ax.set_xticks(shares, [share_of(x, select(rows, labels=x)).split()[0] for x in shares])
        ax.set(xlabel="share of the labels", ylabel=METRICS[metric][0])
    legend(figure, axes[0])


def probes(figure: Figure, rows: list[Row], curves: list[Row]) -> None:
    """Each method's last encoder, frozen and fine-tuned."""
    counts = dict(select(curves, kind="labels")[0]["numbers"])
    axes = panels(figure, 2, sharey=True)
    figure.set_size_inches(9, 4)
    rows = select(rows, members=1)
    methods = distinct(rows, "method")
    for ax, title, metrics in (
        (axes[0], "frozen, with a linear probe", ("probe_accuracy", "linear_accuracy")),
        (axes[1], "fine-tuned", ("accuracy",)),
    ):
        shown = [r | {"n": counts[r.get("labels", 1)]} for r in rows if r["metric"] in metrics]
        for i, method in enumerate(methods):
            shift = 1.04 ** (i - (len(methods) - 1) / 2)  # side by side, so that none is hidden
            line = [row | {"n": row["n"] * shift} for row in select(shown, method=method)]
            is_random = method == "Random"
            name, style = (f"{method}: no pre-training", "--") if is_random else (method, "-")
            paint, above = colour(line[0], rows), 2 + (method in UNTRAINED)
            plot_means(ax, line, "n", label=name, color=paint, ls=style, zorder=above)
        ticks = sorted(distinct(shown, "n"))
        ax.set(xscale="log", xlim=(min(counts.values()) / 1.5, counts[1] * 1.5), title=title)
        ax.set_xticks(ticks, [f"{n:,}\n{100 * n / counts[1]:.3g}%" for n in ticks])
        ax.minorticks_off()
        ax.grid(axis="y", color="0.9")
        ax.set_xlabel("labelled images")
    seeds = len(distinct(rows, "seed"))
    spread = f"mean ± standard error of {seeds} seeds" if seeds > 1 else "one seed"
    axes[0].set_ylabel(f"test accuracy %, {spread}")
    legend(figure, axes[0])


def distances(figure: Figure, rows: list[Row], curves: list[Row]) -> None:
    pairs = ("train_test", "train_val", "val_test")
    bars = (-0.2, "", "measured", "C0"), (0.2, "floor_", "noise floor", "0.7")
    groups = _grouped(select(rows, metric="fd_train_test"), "method", "folds")
    axes = panels(figure, len(groups), sharey=True)
    for ax, (method, folds) in zip(axes, groups, strict=True):
        mine = select(rows, method=method, folds=folds)
        for shift, prefix, name, paint in bars:
            values = [by_seed(select(mine, metric=f"{prefix}fd_{pair}")).values() for pair in pairs]
            means, errors = np.array([(m, e or 0) for m, e in map(mean_and_error, values)]).T
            ax.bar(np.arange(3) + shift, means, 0.4, yerr=errors, label=name, color=paint)
        ax.set_xticks(range(3), [pair.replace("_", "-") for pair in pairs])
        ax.set_title(f"{method}, k = {folds}")
    axes[0].set_ylabel("Fréchet distance")
    legend(figure, axes[0])


def diversity(figure: Figure, rows: list[Row], curves: list[Row]) -> None:
    shown = most_labels(select(rows, metric="member_accuracy"))
    axes = panels(figure, 2, sharey=True)
    figure.set_size_inches(9, 3.8)
    for (method,), (row, *_) in _grouped(shown, "method").items():
        mine = select(rows, method=method, labels=row["labels"], members=row["members"])
        scores = _grouped(mine, "metric").items()
        mean = {metric: fmean(by_seed(found).values()) for (metric,), found in scores}
        name = family(row) + (" (independent runs)" if method == family(row) else "")
        heights, paint = [100 * mean["member_accuracy"], 100 * mean["accuracy"]], colour(row, rows)
        for ax, x in zip(axes, (1 - mean["cka"], 100 - 100 * mean["agreement"]), strict=True):
            ax.plot([x, x], heights, "o-", color=paint, markerfacecolor="white")
            ax.plot(x, heights[1], "o", color=paint, label=name)
    axes[0].set(xlabel="features differ: 1 − CKA", ylabel="accuracy %: ○ members, ● ensemble")
    axes[1].set(xlabel="predictions differ: % of images")
    legend(figure, axes[0])
