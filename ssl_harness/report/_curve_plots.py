"""The figures of what happens step by step or image by image."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..work._findings import INFORMATION_RANGE, Row
from .figures import UNTRAINED, colour, family, legend, most_labels, panels
from .tables import _grouped, by_seed, distinct, one_line, select, show
from .words import score

SCORES = {  # a kind of curve -> the metric that ranks images by it, and what it is
    "entropy": ("auroc", "predictive entropy"),
    "information": ("auroc_mutual_information", "mutual information"),
}


def training(figure: Figure, rows: list[Row], curves: list[Row]) -> None:
    curves = [curve for curve in select(curves, kind="training") if curve["loss"]]
    objectives = distinct(curves, "objective")
    *axes, rates = panels(figure, len(objectives) + 1)
    for curve, *_ in _grouped(curves, "method").values():  # each method's first seed
        style: Any = {"color": colour(curve, rows), "linewidth": 1}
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


def ensembles(curves: list[Row], kind: str) -> dict[str, list[Row]]:
    """The curves of each single model and each full ensemble, over all seeds and folds."""
    curves, groups = most_labels(select(curves, kind=kind)), {}
    for (method, folds), mine in _grouped(curves, "method", "folds").items():
        sizes = distinct(mine, "members")
        for size in (size for size in sizes if size + 1 not in sizes):
            title = method + (f" ({size})" if size > 1 else "")
            groups[title + (f", k = {folds}" if folds else "")] = select(mine, members=size)
    return groups


def entropy(figure: Figure, rows: list[Row], curves: list[Row]) -> None:
    """The first trained method alone; then the main one's ensemble, by both kinds of doubt."""
    curves = most_labels([curve for curve in curves if curve["kind"] in SCORES])
    curves = select(curves, folds=curves[0].get("folds"))
    families = sorted(dict.fromkeys(map(family, curves)), key=lambda name: name in UNTRAINED)
    main = next((name for name in ("BBYOL", "BCrossSiam") if name in families), families[0])
    mains = [curve for curve in curves if family(curve) == main]
    largest = max(distinct(mains, "members"))
    groups = [select(curves, kind="entropy", method=families[0], members=1)] * (largest > 1)
    groups += [select(mains, kind=kind, members=largest) for kind in SCORES]
    groups = [group for group in groups if group]
    for ax, group in zip(panels(figure, len(groups)), groups, strict=True):
        first = group[0]
        metric, meaning = SCORES[first["kind"]]
        which = {name: first.get(name) for name in ("method", "members", "labels", "folds")}
        scores = select(rows, metric=metric, **which)
        for name in first["counts"]:
            counts = np.sum([c["counts"][name] for c in group if name in c["counts"]], axis=0)
            edges = np.logspace(*INFORMATION_RANGE, len(counts) + 1)
            if first["kind"] == "entropy":
                edges = np.linspace(0, first["top"], len(counts) + 1)
            ax.stairs(counts / counts.sum(), edges, fill=True, alpha=0.5, label=one_line(name))
        aurocs = [by_seed(select(scores, ood=name)).values() for name in distinct(scores, "ood")]
        title = first["method"] + (f" ({first['members']})" if first["members"] > 1 else "")
        ax.set_title(title + "".join(f"\nAUROC {show(metric, values)}" for values in aurocs))
        ax.set(xlabel=f"{meaning} (nats)", xscale="linear" if "top" in first else "log")
        ax.xaxis.set_major_formatter("{x:g}")
    figure.supylabel("share of the images", fontsize=9)
    legend(figure, ax)


def reliability(figure: Figure, rows: list[Row], curves: list[Row]) -> None:
    groups = ensembles(curves, "reliability")
    axes = panels(figure, len(groups), sharex=True, sharey=True)
    for ax, (title, (curve, *_)) in zip(axes, groups.items(), strict=True):
        ax.plot([0, 1], [0, 1], color="0.7", linewidth=1)
        ax.scatter(curve["x"], curve["y"], [4 + 500 * share for share in curve["share"]], alpha=0.8)
        ax.set_title(title)
    figure.supxlabel("confidence (first seed; a dot's area is its share of the images)")
    figure.supylabel("accuracy")


def leakage(figure: Figure, rows: list[Row], curves: list[Row]) -> None:
    groups = _grouped(select(curves, kind="membership"), "method", "folds")
    axes = panels(figure, len(groups), across=2, sharey=True)
    sets = {"train": "training images", "val": "validation fold", "unseen": "unseen images"}
    for ax, ((method, folds), mine) in zip(axes, groups.items(), strict=True):
        mine = select(mine, seed=mine[0]["seed"])
        for height, (name, paint) in enumerate(zip(sets, ("C3", "C1", "0.5"), strict=True)):
            values = np.concatenate([curve[name] for curve in mine])
            jitter = np.random.default_rng(0).uniform(-0.25, 0.25, len(values))
            ax.scatter(values, height + jitter, s=6, color=paint, alpha=0.5, linewidth=0)
            ax.vlines(np.median(values), height - 0.35, height + 0.35, color="black")
            if auroc := score(rows, f"membership_{name}", method, folds=folds):
                ax.text(0.01, height - 0.33, f"AUROC {auroc}", transform=ax.get_yaxis_transform())
        ax.axvline(np.median(values), color="0.5", linewidth=0.8, linestyle="--")
        ax.set(title=f"{method}, k = {folds}", ylim=(2.5, -0.6))
        ax.set_yticks(range(3), sets.values())
    figure.supxlabel("agreement between an image's views (first seed; bars: medians)", fontsize=9)
