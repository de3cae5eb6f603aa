"""Our BYOL and SimCLR beside lightly's, as accuracy against seconds. published.py runs it.

Both libraries get the same encoder, with the same starting weights, and the same recipe. The
optimiser is that of lightly's benchmark on CIFAR-10. The heads and the views are P1's: at that
strength, our colour changes differ most from torchvision's. The probes are not timed.
"""

import os
import time

import numpy as np
import peer
import torch
from matplotlib.figure import Figure
from torch import nn

import byol
import csghmc
import ood
import simclr
from ssl_harness import build_encoder, mlp, predict, probe, two_views

BATCH, HIDDEN, OUTPUT, TAU, TEMPERATURE = 128, 512, 128, 0.99, 0.5
LR, MOMENTUM, DECAY = 0.06, 0.9, 5e-4
MIN_CROP, JITTER = 0.08, 1.0


def ours(method, encoder, x, epochs, seed):
    """Yields the encoder after each epoch."""
    projector = mlp(encoder.width, HIDDEN, OUTPUT)
    if method == "BYOL":
        model = byol.BYOL(encoder, projector, mlp(OUTPUT, HIDDEN, OUTPUT), TAU)
        lr, decay = LR / 4, DECAY * 4  # P1's loss is four times lightly's, so the steps are equal
    else:
        projector.append(nn.BatchNorm1d(OUTPUT))  # as lightly's ends
        model = simclr.SimCLR(encoder, projector, TEMPERATURE)
        lr, decay = LR, DECAY
    views = two_views(x, epochs, batch_size=BATCH, min_crop=MIN_CROP, jitter=JITTER, seed=seed)
    sgd = csghmc.CyclicSGD(
        model.parameters(), lr, len(views), momentum=MOMENTUM, weight_decay=decay
    )
    yield from csghmc.sample(model, sgd, views, cycle_steps=len(views) // epochs)


def lightly(method, encoder, x, epochs, seed):
    """The same, with a process on each core to make the views."""
    if method == "BYOL":
        model = peer.BYOL(encoder, HIDDEN, OUTPUT, TAU)
    else:
        model = peer.SimCLR(encoder, HIDDEN, OUTPUT, TEMPERATURE)
    workers = min(os.cpu_count(), 16)
    loader = peer.view_loader(x, BATCH, x.shape[1], JITTER, (MIN_CROP, 1.0), workers)
    sgd = torch.optim.SGD(model.parameters(), LR, MOMENTUM, weight_decay=DECAY)
    cosine = torch.optim.lr_scheduler.CosineAnnealingLR(sgd, epochs * len(loader))
    threads = torch.get_num_threads()
    for _ in range(epochs):
        torch.set_num_threads(1)  # it is fastest if it leaves the other cores to its workers
        peer.train_epoch(model, sgd, loader, cosine)
        torch.set_num_threads(threads)
        yield encoder


def curve(library, method, train, test, epochs, seed):
    """[epochs + 1, 2]: the seconds of training so far and the accuracy in %, from the start on."""

    def accuracy(encoder):
        classifier = probe(encoder, train.x, train.y, seed=seed)
        return 100 * ood.accuracy(predict(classifier, test.x), test.y)

    torch.manual_seed(seed)
    encoder = build_encoder("small").place(torch.device("cpu"))
    points = [(0.0, accuracy(encoder))]
    seconds, start = 0.0, time.perf_counter()
    for trained in library(method, encoder, train.x, epochs, seed):
        seconds += time.perf_counter() - start
        points.append((seconds, accuracy(trained)))
        start = time.perf_counter()
    name = f"{method}, {library.__name__}, seed {seed}"
    print(f"{name}:", *(f"{score:.2f} at {seconds:.1f} s;" for seconds, score in points))
    return np.array(points)


def seconds_to_reach(accuracy, points):
    """When a curve first reaches this accuracy. Between two epochs it runs straight."""
    seconds, scores = points.T
    first = np.argmax(scores >= accuracy)
    around = slice(max(first - 1, 0), first + 1)
    return np.interp(accuracy, scores[around], seconds[around])


def summarise(method, curves):
    """`curves` holds each library's [seeds, epochs + 1, 2]."""
    means = {name: each.mean(axis=0) for name, each in curves.items()}
    goal = min(mean[-1, 1] for mean in means.values())
    print(f"{method}: the untrained encoder scores {means['ours'][0, 1]:.1f}%")
    for name, mean in means.items():
        score, margin = ood.mean_and_margin(curves[name][:, -1, 1].tolist())
        end = f"{score:.1f} +- {margin:.1f}% after {mean[-1, 0]:.0f} s"
        print(f"  {name}: {end}, and {goal:.1f}% after {seconds_to_reach(goal, mean):.0f} s")
    gap, margin = ood.mean_and_margin((curves["ours"] - curves["lightly"])[:, -1, 1].tolist())
    print(f"  ours less lightly's, within each seed: {gap:+.1f} +- {margin:.1f} points")


def draw(found, file):
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    axes = figure.subplots(1, len(found), sharey=True)
    for ax, (method, curves) in zip(axes, found.items(), strict=True):
        for colour, (name, each) in zip(("C0", "C1"), curves.items(), strict=True):
            for points in each:
                ax.plot(*points.T, color=colour, alpha=0.25, linewidth=1)
            ax.plot(*each.mean(axis=0).T, "o-", color=colour, label=name, markersize=4)
        ax.axhline(curves["ours"][:, 0, 1].mean(), color="0.5", linestyle=":", label="untrained")
        ax.set(title=method, xlabel="seconds of pre-training")
    axes[0].set_ylabel("the probe's test accuracy in %")
    axes[0].legend(title="mean; each seed is faint", loc="lower right", bbox_to_anchor=(1, 0.08))
    file.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(file, dpi=130)
    print(f"See {file}.")


def race(train, test, epochs, seeds, file):
    """The libraries take turns, so that a machine's changes of speed fall on both."""
    found = {}
    for method in "BYOL", "SimCLR":
        runs = {"ours": [], "lightly": []}
        for seed in seeds:
            for library in ours, lightly:
                runs[library.__name__].append(curve(library, method, train, test, epochs, seed))
        found[method] = {name: np.stack(each) for name, each in runs.items()}
        summarise(method, found[method])
    draw(found, file)
    return found
