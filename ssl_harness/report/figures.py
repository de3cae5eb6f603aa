"""The figures that an experiment can ask for, drawn from its saved rows and curves."""

import io
import math
import textwrap
import warnings
from collections.abc import Callable, Iterable
from itertools import cycle
from statistics import fmean
from typing import Any

import matplotlib
import numpy as np
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

import ood

from ..work.extras import RANGES
from ..work.jobs import GIVEN_WEIGHTS
from .tables import (
    METRICS,
    Row,
    by_seed,
    distinct,
    grouped,
    one_line,
    select,
    share_of,
    show,
    style_of,
)

CJK_FONTS = ("Noto Sans CJK JP", "Microsoft YaHei", "Malgun Gothic", "Arial Unicode MS")
UNTRAINED = ("Random", GIVEN_WEIGHTS)
TEN, TWENTY = (matplotlib.color_sequences[name] for name in ("tab10", "tab20b"))
PALETTE = [*TEN[:7], *TEN[8:], *TWENTY[::2], *TWENTY[1::2]]  # without gray
SCORES = {  # a kind of curve -> the metric that ranks images by it, and what it is
    "entropy": ("auroc", "predictive entropy (nats)"),
    "information": ("auroc_mutual_information", "mutual information (nats)"),
    "distance": ("auroc_distance", "distance (a test image: 1)"),
}


def render(plot: Callable[[Figure], None], title: str) -> dict[str, bytes]:
    """A figure as "png" and "pdf". Names from users are drawn as text, never as mathematics."""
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
        "pdf.fonttype": 42,  # journals refuse the default, Type 3
    }
    with matplotlib.rc_context(style), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure, png, pdf = Figure(layout="constrained", dpi=110), io.BytesIO(), io.BytesIO()
        plot(figure)
        figure.suptitle(textwrap.fill(one_line(title), 100))
        FigureCanvasAgg(figure).print_png(png)
        figure.set_layout_engine(None)  # it is laid out now, and that takes most of the time
        figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
    return {"png": png.getvalue(), "pdf": pdf.getvalue()}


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


def with_colours(rows: list[Row], everything: list[Row]) -> list[Row]:
    """Each gets its method's colour, which is the same in all figures of `everything`.

    A method and its ensemble share one. The untrained encoder is gray.
    """
    names = [name for name in dict.fromkeys(map(family, everything)) if name not in UNTRAINED]
    colours = dict(zip(names, cycle(PALETTE)))
    return [row | {"colour": colours.get(family(row), "0.5")} for row in rows]


def most_labels(rows: list[Row]) -> list[Row]:
    """The rows of the largest share that was fine-tuned on."""
    rows = [row for row in rows if row.get("metric") != "probe_accuracy"]
    return select(rows, labels=max(distinct(rows, "labels"), key=lambda share: share or 0))


def means_and_bars(groups: Iterable[list[Row]]) -> np.ndarray:
    """Each group's mean over its seeds, and the ± of that, which is 0 for one seed: [2, groups]."""
    points = [ood.mean_and_margin([*by_seed(rows).values()]) for rows in groups]
    return np.nan_to_num(points, posinf=0).T


def plot_means(ax: Axes, rows: list[Row], across: str, **style: Any) -> None:
    """The mean over the seeds, with its 95% interval, for each value of `across`."""
    xs, factor = sorted(distinct(rows, across)), style_of(rows[0]["metric"]).factor
    means, errors = factor * means_and_bars(select(rows, **{across: x}) for x in xs)
    style = {"marker": "o", "markersize": 4, **style}
    ax.errorbar(xs, means, errors if errors.any() else None, **style)


def ensemble_size(figure: Figure, rows: list[Row], curves: list[Row]) -> None:
    axes, shown = panels(figure, 2), most_labels(rows)
    for ax, metric in zip(axes, ("accuracy", "nll"), strict=True):
        for name in dict.fromkeys(map(family, shown)):
            line = [row for row in select(shown, metric=metric) if family(row) == name]
            plot_means(ax, line, "members", label=name, color=line[0]["colour"])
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
            plot_means(ax, line, "labels", label=method, color=line[0]["colour"], ls=dashed)
        shares = sorted(filter(None, distinct(select(rows, metric=metric), "labels")))
        ax.set_xticks(shares, [share_of(x, select(rows, labels=x)).split()[0] for x in shares])
        ax.set(xlabel="share of the labels", ylabel=METRICS[metric][0])
    legend(figure, axes[0])


def probes(figure: Figure, rows: list[Row], curves: list[Row]) -> None:
    """Each method's last encoder, frozen and fine-tuned, and the ensemble of its samples."""
    counts = dict(select(curves, kind="labels")[0]["numbers"])  # of the labels, by their share
    frozen, tuned = panels(figure, 2, sharey=True)
    figure.set_size_inches(9, 4)
    against_labels(frozen, rows, ["probe_accuracy", "linear_accuracy"], counts)
    against_labels(tuned, rows, ["accuracy"], counts)
    frozen.set_title("frozen, with a linear probe")
    tuned.set_title("fine-tuned")
    frozen.set_ylabel(accuracy_axis(rows))
    if any(row["members"] > 1 for row in select(rows, metric="accuracy")):
        tuned.plot([], [], "*", color="black", markersize=8, label="an ensemble")
    legend(figure, tuned)


def fold_probes(figure: Figure, rows: list[Row], curves: list[Row]) -> None:
    """A network's probe, as a mean over the folds. It has a panel for each k."""
    singles = [row for row in select(rows, members=1) if "fold" in row]
    counts = {curve["folds"]: dict(curve["numbers"]) for curve in select(curves, kind="labels")}
    axes = panels(figure, len(counts), sharey=True)
    figure.set_size_inches(9, 4)
    for ax, k in zip(axes, counts, strict=True):
        against_labels(
            ax, select(singles, folds=k), ["probe_accuracy", "linear_accuracy"], counts[k]
        )
        ax.set(title=f"k = {k}", xlabel="labelled images, from a network's training folds")
    axes[0].set_ylabel(accuracy_axis(rows))
    legend(figure, axes[0])


def accuracy_axis(rows: list[Row]) -> str:
    seeds = len(distinct(rows, "seed"))
    spread = f"{seeds} seeds, with 95% intervals" if seeds > 1 else "one seed"
    return f"test accuracy %, {spread}"


def against_labels(ax: Axes, rows: list[Row], metrics: list[str], counts: dict) -> None:
    shown = [row | {"n": counts[row.get("labels", 1)]} for row in rows if row["metric"] in metrics]
    methods = [name for name in dict.fromkeys(map(family, shown)) if not name.endswith("reseeded")]
    ticks = sorted(distinct(shown, "n"))
    apart = 1.04 if len(ticks) > 1 else 1.25  # side by side, so that none is hidden
    for i, method in enumerate(methods):
        shift = apart ** (i - (len(methods) - 1) / 2)
        own = [row | {"n": row["n"] * shift} for row in shown if family(row) == method]
        name, dashes = (f"{method}: no pre-training", "--") if method == "Random" else (method, "-")
        style = {"color": own[0]["colour"], "zorder": 3 if method in UNTRAINED else 2}
        single, most = select(own, members=1), max(distinct(own, "members"))
        if single:
            plot_means(ax, single, "n", label=name, ls=dashes, **style)
        if most > 1:
            style |= {"marker": "*", "markersize": 9, "ls": "", "label": None if single else name}
            plot_means(ax, select(own, members=most), "n", **style)
    margin = max(1.5, apart ** (len(methods) / 2))
    ax.set(xscale="log", xlim=(ticks[0] / margin, ticks[-1] * margin), xlabel="labelled images")
    ax.set_xticks(ticks, [f"{n:,}\n{100 * n / counts[1]:.3g}%" for n in ticks])
    ax.minorticks_off()
    ax.grid(axis="y", color="0.9")


def distances(figure: Figure, rows: list[Row], curves: list[Row]) -> None:
    pairs = ("train_test", "train_val", "val_test")
    bars = (-0.2, "", "measured", "C0"), (0.2, "floor_", "noise floor", "0.7")
    groups = grouped(select(rows, metric="fd_train_test"), "method", "folds")
    axes = panels(figure, len(groups), sharey=True)
    for ax, (method, folds) in zip(axes, groups, strict=True):
        mine = select(rows, method=method, folds=folds)
        for shift, prefix, name, paint in bars:
            means, errors = means_and_bars(select(mine, metric=f"{prefix}fd_{p}") for p in pairs)
            ax.bar(np.arange(3) + shift, means, 0.4, yerr=errors, label=name, color=paint)
        ax.set_xticks(range(3), [pair.replace("_", "-") for pair in pairs])
        ax.set_title(f"{method}, k = {folds}")
    axes[0].set_ylabel("Fréchet distance")
    legend(figure, axes[0])


def diversity(figure: Figure, rows: list[Row], curves: list[Row]) -> None:
    shown = most_labels(select(rows, metric="member_accuracy"))
    axes = panels(figure, 2, sharey=True)
    figure.set_size_inches(9, 3.8)
    for (method,), (row, *_) in grouped(shown, "method").items():
        mine = select(rows, method=method, labels=row["labels"], members=row["members"])
        scores = grouped(mine, "metric").items()
        mean = {metric: fmean(by_seed(found).values()) for (metric,), found in scores}
        name = family(row) + (" (independent runs)" if method == family(row) else "")
        heights, paint = [100 * mean["member_accuracy"], 100 * mean["accuracy"]], row["colour"]
        for ax, x in zip(axes, (1 - mean["cka"], 100 - 100 * mean["agreement"]), strict=True):
            ax.plot([x, x], heights, "o-", color=paint, markerfacecolor="white")
            ax.plot(x, heights[1], "o", color=paint, label=name)
    axes[0].set(xlabel="features differ: 1 − CKA", ylabel="accuracy %: ○ members, ● ensemble")
    axes[1].set(xlabel="predictions differ: % of images")
    legend(figure, axes[0])


def training(figure: Figure, rows: list[Row], curves: list[Row]) -> None:
    curves = [curve for curve in select(curves, kind="training") if curve["loss"]]
    objectives = distinct(curves, "objective")
    *axes, rates = panels(figure, len(objectives) + 1)
    for curve, *_ in grouped(curves, "method").values():  # each method's first seed
        style: Any = {"color": curve["colour"], "linewidth": 1}
        lines = (axes[objectives.index(curve["objective"])], "loss"), (rates, "step_size")
        for ax, name in lines:
            dashed = "--" if "matched" in curve["method"] else "-"
            ax.plot(curve["step"], curve[name], dashed, label=curve["method"], **style)
            marks = np.interp(curve["samples"], curve["step"], curve[name])
            ax.plot(curve["samples"], marks, "o", markersize=4, **style)
    for ax, objective in zip(axes, objectives, strict=True):
        ax.set(xlabel="step (dots: samples)", ylabel=f"{objective} loss")
        shade_noise(ax, select(curves, objective=objective))
    shade_noise(rates, curves)
    rates.set(xlabel="step (dots: samples)", ylabel="step size on the mean loss")
    legend(figure, rates)


def shade_noise(ax: Axes, curves: list[Row]) -> None:
    spans: list = next((curve["noisy"] for curve in curves if curve.get("noisy")), [])
    for i, span in enumerate(spans):
        ax.axvspan(*span, color="gold", alpha=0.3, lw=0, label=None if i else "samplers add noise")


def thermometers(figure: Figure, rows: list[Row], curves: list[Row]) -> None:
    """Each sampler's last cycle, at its first seed."""
    groups = grouped(select(curves, kind="thermometers"), "method").values()
    for ax, (curve, *_) in zip(panels(figure, len(groups), sharey=True), groups, strict=True):
        names = ["the momentum", "the weights"]
        ax.set_yscale("symlog", linthresh=curve["T"] / 100)  # one reading may be negative
        ax.yaxis.set_major_formatter("{x:g}")
        ax.plot(curve["share"], curve["readings"], ".-", label=names)
        ax.axhline(curve["T"], color="black", linestyle="--", linewidth=1, label="T")
        ax.axvspan(curve["explore"], 1, color="gold", alpha=0.3, lw=0, label="it adds noise")
        ax.set(title=curve["method"], xlabel="share of the last cycle", ylabel="temperature")
    legend(figure, ax)


def entropy(figure: Figure, rows: list[Row], curves: list[Row]) -> None:
    """The first trained method alone; then the main one's ensemble, by each score."""
    curves = most_labels([curve for curve in curves if curve["kind"] in SCORES])
    curves = select(curves, folds=curves[0].get("folds"))
    families = sorted(dict.fromkeys(map(family, curves)), key=lambda name: name in UNTRAINED)
    main = next((name for name in ("BBYOL", "BCrossSiam") if name in families), families[0])
    of_main = [curve for curve in curves if family(curve) == main]
    largest = max(distinct(of_main, "members"))
    groups = [select(of_main, kind=kind, members=largest) for kind in SCORES]
    if largest > 1:
        groups.insert(0, select(curves, kind="entropy", method=families[0], members=1))
    groups = [group for group in groups if group]
    for ax, group in zip(panels(figure, len(groups), sharey=True), groups, strict=True):
        histograms(ax, group, rows)
    figure.set_figheight(1.8 + 0.6 * len(curves[0]["counts"]))


def histograms(ax: Axes, curves: list[Row], rows: list[Row]) -> None:
    """One score of one ensemble, with a row for each set of images, summed over the seeds."""
    first = curves[0]
    kind, members = first["kind"], first["members"]
    metric, meaning = SCORES[kind]
    ensemble = {name: first.get(name) for name in ("method", "members", "labels", "folds")}
    for place, name in enumerate(first["counts"]):
        counts = np.sum([c["counts"][name] for c in curves if name in c["counts"]], axis=0)
        if kind == "entropy":
            edges = np.linspace(0, first["top"], len(counts) + 1)
        else:
            edges = np.logspace(*RANGES[kind], len(counts) + 1)
        heights, paint = 0.7 * counts / counts.max(), "wheat" if place else "0.7"
        ax.stairs(heights - place, edges, baseline=-place, fill=True, color=paint)
        if aurocs := select(rows, metric=metric, ood=name.removeprefix("OOD: "), **ensemble):
            text = f"AUROC {show(metric, by_seed(aurocs).values())}"
            ax.text(0.02, 0.72 - place, text, fontsize=8, transform=ax.get_yaxis_transform())
    names = [one_line(name)[:30] for name in first["counts"]]
    ax.set_yticks(0.3 - np.arange(len(names)), names)
    title = f"{first['method']} ({members})" if members > 1 else first["method"]
    ax.set(title=title, xlabel=meaning, xscale="linear" if kind == "entropy" else "log")
    ax.xaxis.set_major_formatter("{x:g}")
    ax.minorticks_off()
    if kind == "distance":
        ax.set_xticks([0.5, 1, 2])


def reliability(figure: Figure, rows: list[Row], curves: list[Row]) -> None:
    """Each single model and each full ensemble."""
    curves, shown = most_labels(select(curves, kind="reliability")), {}
    for (method, k, size), (curve, *_) in grouped(curves, "method", "folds", "members").items():
        if not select(curves, method=method, folds=k, members=size + 1):
            title = f"{method} ({size})" if size > 1 else method
            shown[f"{title}, k = {k}" if k else title] = curve
    axes = panels(figure, len(shown), sharex=True, sharey=True)
    for ax, (title, curve) in zip(axes, shown.items(), strict=True):
        ax.plot([0, 1], [0, 1], color="0.7", linewidth=1)
        ax.scatter(curve["x"], curve["y"], [4 + 500 * share for share in curve["share"]], alpha=0.8)
        ax.set_title(title)
    figure.supxlabel("confidence (first seed; a dot's area is its share of the images)")
    figure.supylabel("accuracy")


def leakage(figure: Figure, rows: list[Row], curves: list[Row]) -> None:
    groups = grouped(select(curves, kind="membership"), "method", "folds")
    axes = panels(figure, len(groups), across=3, sharey=True)
    sets = {"train": "training images", "val": "validation fold", "unseen": "unseen images"}
    for ax, ((method, folds), mine) in zip(axes, groups.items(), strict=True):
        mine = select(mine, seed=mine[0]["seed"])
        for height, (name, paint) in enumerate(zip(sets, ("C3", "C1", "0.5"), strict=True)):
            values = np.concatenate([curve[name] for curve in mine])
            jitter = np.random.default_rng(0).uniform(-0.25, 0.25, len(values))
            ax.scatter(values, height + jitter, s=6, color=paint, alpha=0.5, linewidth=0)
            ax.vlines(np.median(values), height - 0.35, height + 0.35, color="black")
            if found := select(rows, metric=f"membership_{name}", method=method, folds=folds):
                auroc = show(found[0]["metric"], by_seed(found).values())
                ax.text(0.01, height - 0.33, f"AUROC {auroc}", transform=ax.get_yaxis_transform())
        ax.axvline(np.median(values), color="0.5", linewidth=0.8, linestyle="--")
        ax.set(title=f"{method}, k = {folds}", ylim=(2.5, -0.6))
        ax.set_yticks(range(3), sets.values())
    figure.supxlabel("agreement between an image's views (first seed; bars: medians)", fontsize=9)


FIGURES = {  # how to draw it, and its title
    "training": (training, "Loss and step size"),
    "thermometers": (thermometers, "The chain's two temperatures"),
    "ensemble-size": (ensemble_size, "Accuracy and NLL against ensemble size"),
    "probes": (probes, "Accuracy against the number of labels"),
    "folds": (fold_probes, "Accuracy of a linear probe on each network"),
    "labels": (labels, "Accuracy and NLL against the share of labels"),
    "entropy": (entropy, "Test images and foreign ones"),
    "reliability": (reliability, "Reliability"),
    "distances": (distances, "Fréchet distances against their noise floor"),
    "diversity": (diversity, "Diversity against accuracy"),
    "leakage": (leakage, "The membership test"),
}


def has_data(kind: str, rows: list[Row], curves: list[Row]) -> bool:
    """Random has no training curve, and a single sample has no others to differ from."""
    needs = {
        "probes": select(rows, metric="probe_accuracy", folds=None)
        and select(curves, kind="labels"),
        "folds": select(curves, kind="labels"),
        "training": any(curve.get("loss") for curve in curves),
        "thermometers": select(curves, kind="thermometers"),
        "diversity": select(rows, metric="cka"),
    }
    return bool(needs.get(kind, kind in FIGURES))
