"""The two pictures that are drawn from the exported job's networks."""

from collections.abc import Sequence
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import nn

from ..comparing import nearest
from ..data.images import Images
from ..prediction import embed
from ..randomness import generator_for
from ..report.galleries import gallery
from ..report.tables import one_line
from ..work.extras import varied
from ..work.jobs import Job

QUERIES, NEIGHBOURS, SEARCHED = 30, 5, 5000
MATCH = torch.tensor([0, 200, 60], dtype=torch.uint8)  # green


def labels_of(images: Images) -> list[str]:
    if images.labels is None:
        return [""] * len(images)
    return [images.classes[label] for label in images.labels.tolist()]


def caption(log_probs: torch.Tensor, classes: Sequence[str], label: str) -> str:
    top, guess = log_probs.max(dim=0)
    text = f"{one_line(classes[int(guess)])[:14]} {top.exp():.0%}"
    return text + (f"\n(is {one_line(label)[:14]})" if label else "")


def certainty(figure: Figure, job: Job, verdicts: list) -> None:
    strips = {}
    names = ["test", *(f"OOD: {one_line(images.name)[:16]}" for images in job.ood)]
    sets = zip(names, (job.test, *job.ood), verdicts, strict=True)
    for name, images, verdict in sets:
        order, labels = verdict.entropy.argsort(stable=True).tolist(), labels_of(images)
        for end, chosen in ("most certain", order[:8]), ("least certain", order[::-1][:8]):
            strips[f"{name}\n{end}"] = [
                (images.x[i], caption(verdict.log_probs[i], job.train.classes, labels[i]))
                for i in chosen
            ]
    gallery(figure, strips, 1.45)


def mosaic(pixels: torch.Tensor, framed: torch.Tensor) -> Any:
    """[down, across, S, S, 3] as one picture. The images that `framed` marks get a green frame."""
    down, across, size = pixels.shape[:3]
    edge = max(size // 8, 1)
    tiles = torch.full((down, across, size + 3 * edge, size + 3 * edge, 3), 255, dtype=torch.uint8)
    tiles[framed, :-edge, :-edge] = MATCH
    tiles[:, :, edge : edge + size, edge : edge + size] = pixels
    return tiles.transpose(1, 2).flatten(2, 3).flatten(0, 1).numpy()


def neighbours(figure: Figure, job: Job, encoders: list[nn.Module]) -> None:
    """Test images, with the training images that lie nearest before and after pre-training.

    With only a few, chance would often show the reverse of what holds for all.
    """
    train, test = job.train, job.test
    queries = varied(test)
    shown = queries[:QUERIES]
    bank = torch.randperm(len(train), generator=generator_for("figure"))[:SEARCHED]
    figure.set_size_inches(12, 6.4)
    bare = {"xticks": [], "yticks": [], "frame_on": False}
    top, *axes = figure.subplots(3, height_ratios=[1, NEIGHBOURS, NEIGHBOURS], subplot_kw=bare)
    unframed = torch.zeros(1, len(shown), dtype=torch.bool)
    top.imshow(mosaic(test.x[shown][None], unframed), extent=(0, len(shown), 0, 1))
    classes = [one_line(test.classes[int(label)])[:11] for label in test.y[shown]]
    top.set_xticks(torch.arange(len(shown)) + 0.45, classes, rotation=90, fontsize=7)
    top.tick_params(labeltop=True, labelbottom=False, length=0)

    names = "before pre-training", f"after {one_line(job.method.name)}"
    for ax, name, encoder in zip(axes, names, encoders, strict=True):
        z, z_bank = (embed(encoder, x, job.device) for x in (test.x[queries], train.x[bank]))
        found = bank[nearest(z, z_bank, NEIGHBOURS)].T  # [neighbours, queries]
        same = train.y[found] == test.y[queries]
        ax.imshow(mosaic(train.x[found[:, :QUERIES]], same[:, :QUERIES]))
        here, overall = same[:, :QUERIES].float().mean(), same.float().mean()
        ax.set_title(f"{name}: {here:.0%} match here, and {overall:.0%} over {len(queries)} images")
