"""Figures that show images in strips."""

from typing import Any

import torch
from matplotlib.figure import Figure

from ..work.evidence import from_text
from .tables import Row


def gallery(figure: Figure, strips: dict[str, list[tuple[Any, str]]], height: float) -> None:
    """A labelled strip of (picture, caption) for each entry, `height` inches high.

    All lie in one set of axes, since laying out one for each picture would take seconds.
    """
    across = max(map(len, strips.values()))
    figure.set_size_inches(max(1.15 * across + 0.6, 7), height * len(strips) + 0.4)
    ax = figure.subplots(subplot_kw={"xticks": [], "yticks": [], "frame_on": False})
    for row, (name, strip) in enumerate(strips.items()):
        bottom = (row + 1) * height
        ax.text(
            -0.1, bottom - 0.5, name, fontsize=8, rotation=90, ha="right", va="center", ma="center"
        )
        for column, (picture, caption) in enumerate(strip):
            left = 1.15 * column
            ax.imshow(picture.numpy(), extent=(left, left + 1, bottom, bottom - 1))
            ax.text(left + 0.5, bottom - 1.03, caption, fontsize=7, ha="center", va="bottom")
    ax.set(xlim=(0, 1.15 * across), ylim=(height * len(strips), 0))


def pairs(figure: Figure, curves: list[Row]) -> None:
    """The views that each method of these curves has trained on."""
    examples: dict[str, list] = {}
    for curve in curves:
        stored = [from_text(strip["text"]).view(strip["shape"]) for strip in curve["strips"]]
        examples.setdefault(curve["method"], stored)

    strips, shown = {}, torch.empty(0)
    for method, (images, *both) in examples.items():
        if images.shape != shown.shape or not images.float().allclose(shown):
            strips[f"{method}\noriginal"], shown = [(image, "") for image in images], images.float()
        for number, view in enumerate(both, 1):
            strips[f"{method}\nview {number}"] = [(image, "") for image in view]
    gallery(figure, strips, 1.15)
