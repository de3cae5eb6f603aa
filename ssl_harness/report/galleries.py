"""The figures that show images. They are drawn from the lead job."""

from collections.abc import Sequence
from typing import Any

import torch
from matplotlib.figure import Figure

from ..augment import viewable
from ..comparing import nearest
from ..prediction import embed
from ..randomness import generator_for
from ..views import TwoViews
from ..work.chain import view_settings
from ..work.extras import varied
from ..work.jobs import Job
from .export import Verdict, labels_of
from .tables import one_line

QUERIES, NEIGHBOURS, SEARCHED = 6, 5, 5000


def gallery(figure: Figure, strips: dict[str, list[tuple[Any, str]]], height: float) -> None:
    """A labelled strip of (picture, caption) for each entry."""
    across = max(map(len, strips.values()))
    figure.set_size_inches(max(1.15 * across + 0.6, 7), height * len(strips) + 0.4)
    bare = {"xticks": [], "yticks": [], "frame_on": False}
    grid = figure.subplots(len(strips), across, squeeze=False, subplot_kw=bare)
    for axes, (name, strip) in zip(grid, strips.items(), strict=True):
        for ax, (picture, caption) in zip(axes, strip, strict=False):
            ax.imshow(picture.numpy())
            ax.set_title(caption, fontsize=7)
        axes[0].set_ylabel(name, fontsize=8)


def pairs(figure: Figure, job: Job) -> None:
    pixels = job.unlabelled.x
    pixels = pixels[torch.randperm(len(pixels), generator=generator_for("figure"))[:8]]
    views = TwoViews(
        pixels, **view_settings(job.runs[0], torch.device("cpu"), epochs=1, batch_size=2)
    )
    strips = {"image": [(image, "") for image in pixels]}
    for i, view in enumerate(next(views.pairs(pixels)), 1):
        strips[f"view {i}"] = [(image, "") for image in viewable(view)]
    gallery(figure, strips, 1.15)


def caption(log_probs: torch.Tensor, classes: Sequence[str], label: str) -> str:
    top, guess = log_probs.max(dim=0)
    text = f"{one_line(classes[int(guess)])[:14]} {top.exp():.0%}"
    return text + (f"\n(is {one_line(label)[:14]})" if label else "")


def certainty(figure: Figure, job: Job, verdicts: list[Verdict]) -> None:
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


def neighbours(figure: Figure, job: Job) -> None:
    """Test images, with the training images that lie nearest before and after pre-training."""
    train, test = job.train, job.test
    queries = varied(test)
    shown = queries[:QUERIES]
    bank = torch.randperm(len(train), generator=generator_for("figure"))[:SEARCHED]
    figure.set_size_inches(9.4, 0.8 * len(shown) + 0.8)
    widths = [1.5, NEIGHBOURS, NEIGHBOURS]
    left, *sides = figure.subfigures(1, 3, squeeze=False, width_ratios=widths, wspace=0.12).flat
    left.suptitle("test image")
    for ax, i in zip(left.subplots(len(shown), squeeze=False).flat, shown.tolist(), strict=True):
        ax.imshow(test.x[i].numpy())
        ax.set(xticks=[], yticks=[], frame_on=False)
        ax.set_ylabel(one_line(test.classes[int(test.y[i])])[:11], fontsize=7)

    names = "before pre-training", f"after {one_line(job.method.name)}"
    encoders = job.untrained, job.store.load_encoder(job.samples[0], job.untrained)
    for side, name, encoder in zip(sides, names, encoders, strict=True):
        z, z_bank = (embed(encoder, x, job.device) for x in (test.x[queries], train.x[bank]))
        found = bank[nearest(z, z_bank, NEIGHBOURS)]  # [queries, neighbours]
        same = train.y[found] == test.y[queries, None]
        side.suptitle(f"{name}: {same.float().mean():.0%} match, over {len(queries)} images")
        axes = side.subplots(len(shown), found.shape[1], squeeze=False)
        for ax, i, is_same in zip(axes.flat, found.flatten(), same.flatten(), strict=False):
            ax.imshow(train.x[i].numpy())
            ax.set(xticks=[], yticks=[], frame_on=bool(is_same))
            ax.spines[:].set(visible=True, color="#00b050", linewidth=3)
