"""Lines 2-4 of Algorithm 1: batches of images, and two random views of each image.

A view is a random crop, resized. Half of the views are flipped, 80% get other colours, and 20% turn
gray. augment.py does that arithmetic, and a `transform` of your own may follow it.
`ssl_harness.two_views` is the class below.
"""

from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from .augment import Augmenter, Transform, check_range, draw
from .device import DeviceImages
from .inputs import as_labels, as_pixels, require
from .randomness import batches, epoch_shape, generator_for, seeded


def view_size(size: int, view_scale: float) -> int:
    """Never under seven pixels, which the pooled encoder's first block needs."""
    return min(max(round(size * view_scale), 7), size)


def epoch_of(smallest: int, k: int, batch_size: int, min_steps: int) -> tuple[int, int]:
    """The steps in an epoch, and a step's images from each of k folds. BatchNorm needs two."""
    return epoch_shape(smallest, max(batch_size // max(k - 1, 1), 2), min_steps)


@dataclass(eq=False)
class TwoViews:
    """Iterate over it to get each step's (x1, x2), two normalised batches [B, 3, S, S].

    With k `folds`, each is [k, b, 3, S, S]: a batch from each fold, which P2's networks keep apart.
    `len(views)` is the number of steps, `views.epoch_steps` the number in an epoch, and `views.n`
    the number of images that a network trains on. One seed always gives the same views.
    """

    x: Any  # the images
    epochs: int = 1
    _: KW_ONLY
    batch_size: int = 128  # for each network
    folds: Any = None  # each image's fold, for P2
    min_crop: float = 0.3  # a crop's least share of the area
    max_crop: float = 1.0  # and its largest
    view_scale: float = 1.0  # a view's side over the image's. Half costs a quarter as much.
    jitter: float = 0.5  # the strength of the colour changes; P1 uses 1
    transform: Transform | None = None  # of views [B, 3, S, S] from 0 to 1
    min_steps: int = 1  # few images repeat until an epoch has this many steps
    seed: int = 0
    stream: int = 0  # another number gives other views under the same seed
    device: torch.device | str | None = None  # where the views are made; by default where x is
    layout: torch.memory_format = torch.contiguous_format

    def __post_init__(self) -> None:
        self.pixels = as_pixels(self.x)
        n = len(self.pixels)
        require(self.epochs >= 1 and self.batch_size >= 2, "epochs >= 1 and batch_size >= 2")
        require(0 < self.min_crop <= self.max_crop <= 1, "0 < min_crop <= max_crop <= 1")
        require(0 < self.view_scale <= 1, "0 < view_scale <= 1")
        require(0 <= self.jitter <= 1.25, "0 <= jitter <= 1.25")
        folds = as_labels(torch.zeros(n) if self.folds is None else self.folds, n, "folds")
        self.n_folds = int(folds.max()) + 1
        self.groups = [(folds == i).nonzero()[:, 0] for i in range(self.n_folds)]
        smallest = min(map(len, self.groups))
        require(smallest >= 2, "at least two images, and with folds two in each")
        k = self.n_folds
        self.epoch_steps, self.share = epoch_of(smallest, k, self.batch_size, self.min_steps)
        self.n = n * max(k - 1, 1) // k
        if self.transform:
            self.try_out(self.transform)

    def try_out(self, transform: Transform) -> None:
        """On one batch, before any training. The caller's random numbers stay as they are."""
        pixels = self.pixels[: self.share].to(self.images.device)
        choices = draw(len(pixels), self.min_crop, self.jitter, generator_for("trial"))
        (views,) = self.augment(pixels, choices[None].to(pixels.device))
        with seeded(pixels.device, "trial"):
            check_range(transform, self.augment.as_shares(views).contiguous())

    def __len__(self) -> int:
        return self.epochs * self.epoch_steps

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        for epoch in range(self.epochs):
            yield from self.epoch(epoch)

    @cached_property
    def images(self) -> DeviceImages:
        return DeviceImages(self.pixels, torch.device(self.device or self.pixels.device))

    @cached_property
    def augment(self) -> Augmenter:
        size = self.pixels.shape[1]
        return Augmenter(size, self.images.device, self.layout, view_size(size, self.view_scale))

    def epoch(self, epoch: int) -> Iterator[tuple[Tensor, Tensor]]:
        """One epoch's views. Each epoch has its own seed, so a run can resume at any of them."""
        images, steps = self.images, self.epoch_steps
        random = generator_for("views", self.seed, self.stream, epoch)
        drawn = [group[batches(len(group), steps, self.share, random)] for group in self.groups]
        order = torch.cat(drawn, dim=1)  # [steps, folds × share]
        # A row for each view says where its crop lies, and how its colours change.
        choices = draw(2 * order.numel(), self.min_crop, self.jitter, random, self.max_crop)
        choices = choices.view(steps, 2, order.shape[1], -1).to(images.device)
        for step, index in enumerate(order.to(images.home)):
            views = self.augment(images[index], choices[step])  # lines 2 and 4
            if self.n_folds > 1:
                views = [view.unflatten(0, (self.n_folds, self.share)) for view in views]
            x1, x2 = self.transformed(views, epoch, step)
            yield x1, x2

    def pairs(self, x: Any, count: int = 16) -> Iterator[tuple[Tensor, Tensor]]:
        """`count` pairs of such views for any images x of this size. Row i always shows x[i]."""
        pixels = as_pixels(x).to(self.images.device)
        random = generator_for("pairs", self.seed, self.stream)
        require(pixels.shape[1:] == self.pixels.shape[1:], "images of the size that is trained on")
        for number in range(count):
            choices = draw(2 * len(pixels), self.min_crop, self.jitter, random, self.max_crop)
            views = self.augment(pixels, choices.view(2, len(pixels), -1).to(pixels.device))
            x1, x2 = self.transformed(views, "pairs", number)
            yield x1, x2

    def transformed(self, views: list[Tensor], *when: str | int) -> list[Tensor]:
        """Each step seeds torch anew for it, so a transform draws the same when a run resumes."""
        if self.transform is None:
            return views
        with seeded(self.images.device, "transform", self.seed, self.stream, *when):
            return [self.through(self.transform, view) for view in views]

    def through(self, transform: Transform, view: Tensor) -> Tensor:
        """It sees one fold at a time, so that even one that mixes images cannot mix the folds."""
        if view.dim() == 4:
            return self.augment.through(transform, view)
        folds = [self.augment.through(transform, fold) for fold in view]
        return torch.cat(folds).unflatten(0, view.shape[:2])  # unlike stack, it keeps the layout
