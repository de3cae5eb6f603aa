"""A posterior over representations that is small enough to see: python course/posterior.py

An encoder's weights decide how it represents each point. Few data leave those weights in doubt, and
the posterior says how probable each choice is. So each point has a whole cloud of embeddings.
P1 (Bayesian self-supervised learning) picks some encoders from the posterior at random, which is
called sampling, and averages their predictions.

This encoder has only two weights. So the exact posterior fits on a grid, and we can check our
sampler against it. The script takes under half a minute, and plots posterior_demo.png.
"""

import sys
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from matplotlib.axes import Axes
from torch import Tensor

sys.path.append(str(Path(__file__).resolve().parents[1]))  # where the idea files lie

import csghmc
import ood
import simclr

LINE = torch.linspace(-4, 4, 61)
GRID = torch.cartesian_prod(LINE, LINE)  # the weights at which we work out the exact posterior
SIZES, CHAINS = (2, 4, 8, 16), 32
NEW = torch.tensor([[0.0, 3.5]])  # a point that lies far from the data


def draw_points(n: int) -> tuple[Tensor, Tensor]:
    """Points [n, 2], of the classes 0, 1, 0, 1 and so on.

    The first axis tells the class. The second is a nuisance, like the lighting of a photo.
    """
    y = torch.arange(n) % 2
    x = torch.randn(n, 2) * torch.tensor([0.3, 1.0])
    x[:, 0] += 2 * y - 1
    return x, y


def draw_views(x: Tensor) -> Tensor:
    """Two noisy copies of each point, its views: [2, n, 2]. They differ most in the nuisance."""
    return x + torch.randn(2, *x.shape) * torch.tensor([0.2, 0.7])


def encode(w: Tensor, x: Tensor) -> Tensor:
    """The embeddings under each of S choices of the weights w: [S, n, 2].

    The loss compares only directions, so an embedding is a point on a circle, at the angle w · x.
    """
    angle = w @ x.T
    return torch.stack([angle.cos(), angle.sin()], dim=-1)


def mean_loss(w: Tensor, views: Tensor) -> Tensor:
    """SimCLR's loss. It pulls a point's views together and pushes other points away: [S]."""
    return torch.vmap(simclr.nt_xent)(encode(w, views[0]), encode(w, views[1]), temperature=0.5)


def energy(w: Tensor, views: Tensor) -> Tensor:
    """U, the negative log posterior. By Bayes' rule, the posterior is proportional to exp(−U)."""
    misfit = views.shape[1] * mean_loss(w, views)  # it stands for the negative log likelihood
    prior = w.square().sum(dim=1) / 2  # that of a standard normal, which prefers small weights
    return misfit + prior


def sample(
    data_sets: Tensor, chains: int, T: float = 1, lr: float = 0.2, cycles: int = 1
) -> Tensor:
    """Samples of w for each of D data sets of views: [D, 2, n, 2] -> [D, chains, 2].

    A chain is one run of P1's sampler, which is SGD with noise. The temperature T sets how much
    noise: 1 gives the posterior, and 0 an optimiser. Each chain's last w is its sample.
    """
    w = torch.randn(len(data_sets), chains, 2, requires_grad=True)  # they start from the prior
    sampler = csghmc.CSGHMC([w], lr, n=data_sets.shape[2], cycle_steps=200, temperature=T)
    for _ in range(cycles * 200):
        sampler.zero_grad()
        losses = torch.vmap(mean_loss)(w, data_sets)
        losses.sum().backward()  # so each chain gets the gradient of its own loss
        sampler.step()
    return w.detach()


def accuracy(w: Tensor, labelled: Tensor, x: Tensor, y: Tensor) -> float:
    """Each encoder compares x with four labelled points. We average their predictions."""
    cosines = encode(w, x) @ encode(w, labelled).mT  # [S, N, 4], for the classes 0, 1, 0 and 1
    logits = cosines[..., :2] + cosines[..., 2:]
    return 100 * ood.accuracy(ood.marginalize(logits), y)


def gains(n: int) -> dict[str, Tensor]:
    """For each data set of n points, the accuracy that averaging gains over the best encoder."""
    count = 320 // n  # small data sets vary most, so we draw more of them
    data_sets = torch.stack([draw_views(draw_points(n)[0]) for _ in range(count)])
    samples, optima = sample(data_sets, CHAINS), sample(data_sets, CHAINS, T=0)
    ensembles = {
        f"{CHAINS} samples": samples,
        "4 samples, as in the paper": samples[:, :4],
        f"{CHAINS} chains with no noise": optima,
        f"{CHAINS} draws from the prior": torch.randn_like(samples),
    }
    found = {name: torch.empty(count) for name in ensembles}
    for i, views in enumerate(data_sets):
        task = draw_points(4)[0], *draw_points(1000)
        best = GRID[energy(GRID, views).argmin()]  # the most probable w
        for name, w in ensembles.items():
            found[name][i] = accuracy(w[i], *task) - accuracy(best[None], *task)
    return found


def plot_points(ax: Axes, x: Tensor, views: Tensor, colours: list[str]) -> None:
    for point, (a, b), colour in zip(x, views.unbind(dim=1), colours, strict=False):
        ax.plot(*torch.stack([a, point, b]).T, ".-", color=colour, linewidth=0.6, alpha=0.6)
    points = torch.cat([x, NEW])
    ax.scatter(points[:, 0], points[:, 1], c=colours, s=60, zorder=3)
    ax.annotate("a new point", tuple(NEW[0].tolist()), (8, -3), textcoords="offset points")
    ax.set_title("1. The data: points, each with two views")
    ax.set(xlabel="this axis tells the class", ylabel="this axis is a nuisance", xlim=(-2.5, 2.5))


def plot_posterior(ax: Axes, views: Tensor, w: Tensor) -> None:
    posterior = (-energy(GRID, views)).softmax(dim=0).view(len(LINE), -1)
    ax.contourf(LINE, LINE, posterior.T, levels=30, cmap="Greys")
    ax.scatter(w[:, 0], w[:, 1], s=4, color="C3", linewidth=0)
    ax.set_title("2. The exact posterior (gray), and samples (red)")
    ax.set(xlabel="weight on the first axis", ylabel="weight on the nuisance")
    ax.set(xlim=(-2.6, 2.6), ylim=(-1.3, 1.3))


def plot_clouds(ax: Axes, x: Tensor, w: Tensor, colours: list[str]) -> None:
    w = w * w[:, :1].sign()  # −w only mirrors the circle, so we count it as w
    for point, colour in zip(torch.cat([x, NEW]), colours, strict=True):
        heights = point[1].expand(len(w))  # as in the first panel
        ax.scatter(w @ point, heights, s=12, color=colour, alpha=0.2, linewidth=0)
    ax.set_title("3. Each point's embeddings, one for each sample")
    ax.set(xlabel="the embedding's angle, w · x", ylabel="the point's nuisance")


def plot_gains(ax: Axes, found: list[dict[str, Tensor]]) -> None:
    ax.axhline(0, color="black", linewidth=0.8)
    for i, (name, colour) in enumerate(zip(found[0], ("C3", "C4", "C9", "0.5"), strict=True)):
        mean, margin = zip(*(ood.mean_and_margin(each[name]) for each in found), strict=True)
        places = torch.arange(len(SIZES)) + 0.06 * (i - 1.5)
        ax.errorbar(places, mean, margin, marker="o", color=colour, label=name)
        cells = [f"{m:+6.1f} +- {e:3.1f}" for m, e in zip(mean, margin, strict=True)]
        print(f"{name:<27}", *cells)
    ax.set_title("4. What averaging gains over the best encoder")
    ax.set(xlabel="points without labels", xticks=range(len(SIZES)), xticklabels=SIZES)
    ax.set_ylabel("gain in accuracy (with 95% intervals)")
    ax.legend(frameon=False, fontsize=8, ncols=2, loc="upper right")
    ax.margins(y=0.15)


def main() -> None:
    torch.manual_seed(0)
    x, y = draw_points(16)
    views = draw_views(x)
    (w,) = sample(views[None], 200, cycles=3)
    colours = [f"C{label}" for label in y.tolist()] + ["C2"]
    figure, axes = plt.subplots(2, 2, figsize=(10, 8), layout="constrained")
    plot_points(axes[0, 0], x, views, colours)
    plot_posterior(axes[0, 1], views, w)
    plot_clouds(axes[1, 0], x, w, colours)
    print("Points of accuracy gained over the most probable encoder, on many data sets:")
    print(f"{'points without labels':<27}", *(f"{n:>13}" for n in SIZES))
    plot_gains(axes[1, 1], [gains(n) for n in SIZES])
    figure.savefig("posterior_demo.png", dpi=90)
    print("Averaging gains most when the data are too few to decide which encoder is right.")
    print("See posterior_demo.png.")


if __name__ == "__main__":
    main()
