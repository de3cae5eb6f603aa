"""A built-in data set that needs no download: ten shapes, and five others as its OOD set.

Each is bright, on a dark and nearly gray ground, at a random place, size, tilt and colour. With
a colourful ground BYOL learns the colours instead. A mirror image keeps its class.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ..inputs import array_reader
from ..randomness import generator_for
from .images import Split, Splits

SIDE = 32
Shape = Callable[[Tensor, Tensor], Tensor]  # is the point (x, y) inside? x is never negative


def box(x: Tensor, y: Tensor, width: float, height: float) -> Tensor:
    return (x.abs() < width) & (y.abs() < height)


SEEN: dict[str, Shape] = {
    "disc": lambda x, y: x.hypot(y) < 0.95,
    "ring": lambda x, y: (x.hypot(y) - 0.8).abs() < 0.2,
    "square": lambda x, y: box(x, y, 0.85, 0.85),
    "frame": lambda x, y: box(x, y, 0.9, 0.9) & ~box(x, y, 0.55, 0.55),
    "triangle": lambda x, y: (y < 0.8) & (1.8 * x < y + 1),
    "plus": lambda x, y: box(x, y, 1, 0.22) | box(x, y, 0.22, 1),
    "cross": lambda x, y: ((x - y.abs()).abs() < 0.3) & (x.hypot(y) < 1.15),
    "rails": lambda x, y: box(x, y.abs() - 0.55, 1, 0.2),
    "posts": lambda x, y: box(x - 0.55, y, 0.2, 1),
    "dots": lambda x, y: (x - 0.6).hypot(y.abs() - 0.6) < 0.34,
}
UNSEEN: dict[str, Shape] = {
    "star": lambda x, y: x.hypot(y) < 0.7 + 0.35 * (5 * x.atan2(-y)).cos(),
    "crescent": lambda x, y: (x.hypot(y) < 1) & (x.hypot(y + 0.5) > 0.85),
    "tee": lambda x, y: box(x, y + 0.75, 1, 0.22) | box(x, y, 0.22, 1),
    "hourglass": lambda x, y: (x < y.abs() + 0.1) & (y.abs() < 0.9),
    "wave": lambda x, y: (x < 1.1) & ((y - 0.5 * (5 * x).cos()).abs() < 0.35),
}


def paint(shape: Shape, n: int, generator: torch.Generator) -> Tensor:
    """n pictures of one shape: uint8 [n, 32, 32, 3]."""

    def uniform(low: float, high: float, *more: int) -> Tensor:
        return low + (high - low) * torch.rand(n, 1, 1, *more, generator=generator)

    line = torch.linspace(-1, 1, SIDE)
    radius, tilt = uniform(0.45, 0.75), uniform(-0.3, 0.3)
    x, y = (line - uniform(-0.25, 0.25)) / radius, (line[:, None] - uniform(-0.25, 0.25)) / radius
    inside = shape((x * tilt.cos() + y * tilt.sin()).abs(), y * tilt.cos() - x * tilt.sin())
    ground = uniform(0.05, 0.3, 1) + uniform(-0.03, 0.03, 3)
    image = torch.where(inside[..., None], uniform(0.55, 1, 3), ground)
    image += 0.12 * torch.randn(image.shape, generator=generator)
    return (255 * image.clamp(0, 1)).round().byte()


def open_split(shapes: dict[str, Shape], split: str, n: int, labelled: bool) -> Split:
    each = n // len(shapes)

    def read(index: Tensor, size: int) -> Tensor:
        painted = [paint(shapes[name], each, generator_for(name, split)) for name in shapes]
        return array_reader(torch.cat(painted).numpy(), 255, index, size)

    files = [f"{split}/{name}/{i}" for name in shapes for i in range(each)]
    return Split(files, lambda: SIDE, read, torch.arange(n) // each, list(shapes))


BUILT_IN: dict[str, Splits] = {
    "shapes": {s: partial(open_split, SEEN, s, n) for s, n in (("train", 10_000), ("test", 2_000))},
    "unseen-shapes": {"test": partial(open_split, UNSEEN, "test", 2_000)},
}
