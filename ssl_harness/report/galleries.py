"""The figures that show images. They are drawn from the lead job."""

from typing import Any

import torch
from matplotlib.figure import Figure

from ..augment import MEAN, STD, Augmenter, draw
from ..randomness import generator_for
from ..views import view_size
from .results import Findings
from .tables import one_line


def gallery(figure: Figure, strips: dict[str, list[tuple[Any, str]]], height: float) -> None:
    """A labelled strip of (picture, caption) for each entry."""
    across = max(map(len, strips.values()))
    figure.set_size_inches(max(1.15 * across + 0.6, 7), height * len(strips) + 0.4)
    grid = figure.subplots(len(strips), across, squeeze=False)
    for axes, (name, strip) in zip(grid, strips.items(), strict=True):
        for ax in axes:
            ax.set(xticks=[], yticks=[], frame_on=False)
        for ax, (picture, caption) in zip(axes, strip, strict=False):
            ax.imshow(picture.numpy())
            ax.set_title(caption, fontsize=7)
        axes[0].set_ylabel(name, fontsize=8)


def pairs(figure: Figure, lead: Findings) -> None:
    pixels, run = lead.job.inputs.unlabelled.pixels, lead.job.runs[0]
    random = generator_for("figure")
    pixels = pixels[torch.randperm(len(pixels), generator=random)[:8]]
    choices = draw(2 * len(pixels), run.min_crop, run.jitter, random, run.max_crop)
    size, strips = pixels.shape[1], {"image": [(image, "") for image in pixels]}
    augment = Augmenter(size, pixels.device, view_size=view_size(size, run.view_scale))
    for i, view in enumerate(augment(pixels, choices.view(2, len(pixels), -1)), 1):
        shown = (view.permute(0, 2, 3, 1) * torch.tensor(STD) + torch.tensor(MEAN)).clamp(0, 1)
        strips[f"view {i}"] = [(image, "") for image in shown]
    gallery(figure, strips, 1.15)


def certainty(figure: Figure, lead: Findings) -> None:
    inputs, strips = lead.job.inputs, {}
    names = ["test", *(f"OOD: {one_line(images.name)[:16]}" for images in inputs.ood)]
    sets = zip(names, (inputs.test, *inputs.ood), lead.verdicts, strict=True)
    for name, images, verdict in sets:
        order = verdict.entropy.argsort(stable=True)
        for end, chosen in ("most certain", order[:8]), ("least certain", order.flip(0)[:8]):
            strip = []
            for i in chosen.tolist():
                top, guess = verdict.log_probs[i].max(dim=0)
                caption = f"{one_line(inputs.train.classes[int(guess)])[:14]} {top.exp():.0%}"
                if images.labels is not None:
                    caption += f"\n(is {one_line(images.classes[int(images.labels[i])])[:14]})"
                strip.append((images.pixels[i], caption))
            strips[f"{name}\n{end}"] = strip
    gallery(figure, strips, 1.45)
