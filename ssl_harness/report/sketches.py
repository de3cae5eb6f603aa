"""Two kinds of picture for the notebooks, so that their cells can stay with the ideas."""

from collections.abc import Sequence
from itertools import pairwise

import matplotlib.pyplot as plt
from torch import Tensor

from ..augment import viewable


def strips(rows: dict[str, Tensor], group: int = 0) -> None:
    """A named row for each set of images, with a gap after every `group` of them."""
    count = max(map(len, rows.values()))
    figure, axes = plt.subplots(len(rows), squeeze=False, figsize=(10, 11 * len(rows) / count))
    for ax, (name, images) in zip(axes.flat, rows.items(), strict=True):
        for i, image in enumerate(viewable(images)):
            left = 1.05 * i + (0.5 * (i // group) if group else 0)
            ax.imshow(image.numpy(), extent=(left, left + 1, 0, 1))
        ax.set(xlim=(0, left + 1), xticks=[], yticks=[], ylabel=name, frame_on=False)
    plt.show()


def diagram(*rows: Sequence[str], links: dict[int, str], colours: Sequence[str]) -> None:
    """Each row is a chain of boxes. `links` join each pair of rows, at some of their columns."""
    _, ax = plt.subplots(figsize=(1.7 * len(rows[0]), 1.1 * len(rows)))
    for y, (row, colour) in enumerate(zip(rows, colours, strict=True)):
        places = [x for x, name in enumerate(row) if name]
        box = {"boxstyle": "round,pad=0.5", "color": colour, "alpha": 0.3}
        for x in places:
            frame = box if 0 < x < places[-1] else None
            ax.text(x, y, row[x], ha="center", va="center", bbox=frame)
        for before, after in pairwise(places):
            ax.annotate("", (after - 0.33, y), (before + 0.33, y), arrowprops={"arrowstyle": "->"})
        for x, name in links.items() if y % 2 else ():
            style = {"arrowstyle": "<->" if x == places[-1] else "->", "linestyle": "--"}
            ax.annotate("", (x, y - 0.28), (x, y - 0.78), arrowprops=style)
            ax.text(x + 0.06, y - 0.52, name, va="center", fontsize=8)
    ax.set(xlim=(-0.4, len(rows[0]) - 0.6), ylim=(len(rows) - 0.6, -0.4))
    ax.axis("off")
    plt.show()
