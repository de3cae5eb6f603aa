"""Why CrossSiam works, and what it costs: python course/cross_teaching.py

Cross-validation keeps one fold of the data away from each network, so each has less to learn from.
In ParaSiam, a network's teacher is a slow copy of itself. In CrossSiam (P2), its teacher is a slow
copy of another network, which has trained on the fold that this one may not see.

This is a toy, and was built so that a network can learn its few points by heart. It shows how
CrossSiam can work, and not that it does on images. It plots cross_teaching_demo.png. That takes
two minutes on two cores, and less with more.
"""

import copy
import multiprocessing
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import matplotlib.pyplot as plt
import torch
import torch.nn.functional as F
from matplotlib.axes import Axes
from torch import Tensor, nn

sys.path.append(str(Path(__file__).resolve().parents[1]))  # where the idea files lie

import byol
import crosssiam
import csghmc
import ood

STEPS, BATCH, LOOKS, SEEDS = 1000, 64, 20, 4
SAME_FOLD, ALL_POINTS = "both on one fold", "no fold held out"
COLOURS = {"ParaSiam": "C0", SAME_FOLD: "C9", "CrossSiam": "C3", ALL_POINTS: "C2"}
SIZES = (40, 2), (120, 2), (40, 5)  # the number of points, and of folds
CASES = [(name, n, k) for n, k in SIZES for name in ("ParaSiam", "CrossSiam")]
CASES += [(ALL_POINTS, 40, 2), (ALL_POINTS, 120, 2), (SAME_FOLD, 40, 2)]


def draw_points(centres: Tensor, n: int) -> tuple[Tensor, Tensor]:
    """Points [n, 64] and their classes. Each is its class's centre, plus a quirk of its own."""
    y = torch.arange(n) % len(centres)
    x = centres[y] + 1.5 * torch.randn(n, 64)
    return x / (1 + 1.5**2) ** 0.5, y


def view(x: Tensor) -> Tensor:
    """A random 30% of each point's coordinates.

    Two views of a point share few of them. To make them agree, a network can work out the class,
    which helps with new points too. Or it can learn its own points' quirks by heart.
    """
    is_kept = torch.rand_like(x) < 0.3
    return x * is_kept / 0.3**0.5


def views_of(folds: list[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
    """For each step, two views of a batch from each fold: [k, b, 64]."""
    b = BATCH // (len(folds) - 1)  # a network gets all the folds but one
    for _ in range(STEPS):
        batch = torch.stack([fold[torch.randint(len(fold), (b,))] for fold in folds])
        yield view(batch), view(batch)


def mlp(before: int, hidden: int, after: int) -> nn.Sequential:
    first = nn.Linear(before, hidden, bias=False), nn.BatchNorm1d(hidden), nn.ReLU()
    return nn.Sequential(*first, nn.Linear(hidden, after))


def new_network() -> byol.BYOL:
    encoder = mlp(64, 256, 32).append(nn.BatchNorm1d(32))
    projector = mlp(32, 64, 32).append(nn.BatchNorm1d(32))
    return byol.BYOL(encoder, projector, predictor=mlp(32, 64, 32), tau=0.9)


@torch.no_grad()
def accuracy(encoder: nn.Module, centres: Tensor) -> float:
    """Each new point gets the class of the nearest of 50 labelled points, in the features. In %."""
    torch.manual_seed(-1)  # every encoder gets the same points
    labelled, labels = draw_points(centres, 50)
    x, y = draw_points(centres, 2000)
    encoder = copy.deepcopy(encoder).eval()
    cosines = F.normalize(encoder(x)) @ F.normalize(encoder(labelled)).T
    is_right = labels[cosines.argmax(dim=1)] == y
    return 100 * is_right.float().mean().item()


class Result(NamedTuple):
    untrained: float  # the accuracy at the start
    accuracy: float  # at the end, as a mean over the k networks
    losses: list[list[float]]  # network 0's over time, on its training, validation and new points


def run(name: str, n: int, k: int, seed: int) -> Result:
    """Train k networks on n points. With one seed, every method has the same points and start."""
    torch.manual_seed(seed)
    centres, start = torch.randn(10, 64), new_network()
    x, y = draw_points(centres, n)
    fold_of = crosssiam.stratified_folds(y, k)
    folds = [x[fold_of == i] for i in range(k)]
    method, given = {
        "ParaSiam": (crosssiam.ParaSiam, folds),
        "CrossSiam": (crosssiam.CrossSiam, folds),
        SAME_FOLD: (crosssiam.CrossSiam, [folds[1]] * k),  # the teacher knows no other points
        ALL_POINTS: (crosssiam.ParaSiam, [x] * k),  # what we would get without cross-validation
    }[name]
    model = method([copy.deepcopy(start) for _ in range(k)])

    sets = crosssiam.all_but(0, given), folds[0], draw_points(centres, 1000)[0]
    repeated = [points.repeat(1000 // len(points), 1) for points in sets]
    fixed_views = [[(view(points), view(points))] for points in repeated]
    sgd = csghmc.CyclicSGD(model.parameters(), 0.1, STEPS, momentum=0.9, weight_decay=5e-4)
    losses = []
    for _ in csghmc.sample(model, sgd, views_of(given), STEPS // LOOKS):  # it pauses LOOKS times
        losses.append([crosssiam.validation_loss(model.networks[0], v) for v in fixed_views])

    scores = [accuracy(encoder, centres) for encoder in model.encoder]
    return Result(accuracy(start.encoder, centres), sum(scores) / k, losses)


Results = dict[tuple[str, int, int], list[Result]]  # a method, n and k -> one for each seed


def run_all() -> Results:
    """Every run that the figure needs, on all the CPU's cores."""
    with multiprocessing.get_context("spawn").Pool(None, torch.set_num_threads, [1]) as pool:
        found = {c: pool.starmap_async(run, [(*c, seed) for seed in range(SEEDS)]) for c in CASES}
        return {case: seeds.get() for case, seeds in found.items()}


def gain(results: Results, name: str, n: int, k: int) -> tuple[float, float]:
    """The accuracy gained over ParaSiam, within each seed: its mean, and its 95% margin."""
    ours = results[name, n, 2 if name == ALL_POINTS else k]  # without folds, k does not matter
    pairs = zip(ours, results["ParaSiam", n, k], strict=True)
    return ood.mean_and_margin([a.accuracy - b.accuracy for a, b in pairs])


def plot_losses(ax: Axes, seeds: list[Result], title: str) -> None:
    steps = torch.arange(1, LOOKS + 1) * (STEPS // LOOKS)
    by_set = torch.tensor([result.losses for result in seeds]).permute(2, 1, 0)  # [3, looks, seeds]
    styles = {"new points": "0.3", "its validation fold": "C1", "its training fold": "C4"}
    for (name, colour), losses in zip(styles.items(), by_set.flip(0), strict=True):
        mean, margin = torch.tensor([ood.mean_and_margin(look) for look in losses]).T
        ax.plot(steps, mean, color=colour, label=name)
        ax.fill_between(steps, mean - margin, mean + margin, color=colour, alpha=0.15, linewidth=0)
        print(f"  at the end, the loss on {name} is {mean[-1]:.2f} +- {margin[-1]:.2f}")
    ax.set(title=title, xlabel="step", ylabel="network 0's loss (−4 is perfect)", ylim=(-4, -2))
    ax.legend(frameon=False, ncols=3, fontsize=8, loc="upper center")


def plot_gains(ax: Axes, results: Results) -> None:
    for shift, name in (-0.18, ALL_POINTS), (0.18, "CrossSiam"):
        means, margins = zip(*(gain(results, name, n, k) for n, k in SIZES), strict=True)
        places = torch.arange(len(SIZES)) + shift
        ax.bar(places, means, 0.36, yerr=margins, color=COLOURS[name], alpha=0.7, label=name)
        for (n, k), mean, margin in zip(SIZES, means, margins, strict=True):
            print(f"  {n:>3} points, {k} folds, {name:<16} {mean:+5.1f} +- {margin:.1f}")
    ax.axhline(0, color="black", linewidth=0.8)
    ax.set_xticks(range(len(SIZES)), [f"{n} points\n{k} folds" for n, k in SIZES])
    ax.set_ylabel("accuracy gained over ParaSiam, in points")
    ax.legend(frameon=False)


def plot_accuracies(ax: Axes, results: Results, names: list[str]) -> None:
    n, k = SIZES[0]
    untrained, _ = ood.mean_and_margin([result.untrained for result in results["ParaSiam", n, k]])
    rows = [("untrained", untrained, "", "0.6")]
    for name in names:
        mean, _ = ood.mean_and_margin([result.accuracy for result in results[name, n, k]])
        difference, margin = gain(results, name, n, k)
        gained = "" if name == "ParaSiam" else f" ({difference:+.1f} ± {margin:.1f})"
        rows.append((name, mean, gained, COLOURS[name]))
    for place, (name, mean, gained, colour) in enumerate(rows):
        ax.barh(name, mean, color=colour, alpha=0.5)
        ax.text(2, place, f"{mean:.1f}%{gained}", va="center")
        print(f"  {name:<16} {mean:.1f}%{gained}".replace("±", "+-"))
    ax.set(xlim=(0, 100), xlabel=f"accuracy % after {n} points (and the gain over ParaSiam)")
    ax.invert_yaxis()


def main() -> None:
    print(f"Training on {SEEDS} data sets. Each +- is a 95% interval over them.")
    results = run_all()
    figure, axes = plt.subplots(2, 2, figsize=(11, 8), layout="constrained")
    print("ParaSiam:")
    title = "1. The problem: ParaSiam learns its fold by heart"
    plot_losses(axes[0, 0], results["ParaSiam", *SIZES[0]], title)
    print("Accuracy gained over ParaSiam:")
    plot_gains(axes[0, 1], results)
    axes[0, 1].set_title("2. The cure: with two folds, CrossSiam wins it back")
    print("Accuracy:")
    plot_accuracies(axes[1, 0], results, [*COLOURS])
    axes[1, 0].set_title("3. The reason: the teacher knows the other fold")
    print("CrossSiam:")
    title = "4. The price: CrossSiam's validation fold leaks"
    plot_losses(axes[1, 1], results["CrossSiam", *SIZES[0]], title)
    figure.supxlabel(f"A toy that is built to be memorised. Intervals are 95%, over {SEEDS} seeds.")
    figure.savefig("cross_teaching_demo.png", dpi=90)
    print("What the other fold passes on brings the gain, and it is a leak.")
    print("See cross_teaching_demo.png.")


if __name__ == "__main__":
    main()
