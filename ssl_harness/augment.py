"""BYOL's augmentations for a whole batch at once, with an independent draw for each image.

Crop, resize and flip are linear along each axis of an image, and the colour changes are affine
across its channels. So a view is three batched matrix products, one an axis, on the device
that holds the images. docs/performance.md says where this differs from torchvision.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from .device import memory_format
from .errors import Refused

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # ImageNet's, so that its weights fit
LUMA = (0.2989, 0.587, 0.114)
FURTHEST_STRAY = 0.25  # beyond 0 and 1, on average. Noise of deviation 0.5 stays below it.
Transform = Callable[[Tensor], Tensor]


def colour_matrix(gain: Tensor, saturation: Tensor, hue: Tensor) -> Tensor:
    """Scale, then blend with gray, then turn by `hue` of a circle: three of [N] -> [N, 3, 3].

    The turn is a rotation of the RGB cube about its gray diagonal.
    """
    eye, gray = torch.eye(3), torch.tensor(LUMA).expand(3, 3)
    cross = (eye.roll(1, 0) - eye.roll(-1, 0)) / math.sqrt(3)
    angle = 2 * math.pi * hue[:, None, None]
    turn = angle.cos() * (eye - 1 / 3) + angle.sin() * cross + 1 / 3
    return gain[:, None, None] * turn @ (gray + saturation[:, None, None] * (eye - gray))


def encode(box: Tensor, flip: Tensor, jitter: Tensor, gray: Tensor) -> Tensor:
    """Pack the choices for N views into the [N, 14] rows that `Augmenter` applies.

    `box` holds top, left, height and width as shares of the side. `jitter` holds torchvision's
    factors for brightness, contrast, saturation and hue. `flip` and `gray` are booleans.
    """
    top, left, height, width = box.T
    brightness, contrast, saturation, hue = jitter.T
    left, width = left + flip * width, torch.where(flip, -width, width)  # read right to left
    matrix = colour_matrix(brightness * contrast, saturation, hue)
    matrix = torch.where(gray[:, None, None], torch.tensor(LUMA).expand(3, 3) @ matrix, matrix)
    pull = brightness * (1 - contrast)  # low contrast adds this much of the view's mean gray
    return torch.cat([torch.stack([top, left, height, width, pull], 1), matrix.flatten(1)], 1)


def draw(
    n: int, min_crop: float, strength: float, generator: torch.Generator, max_crop: float = 1.0
) -> Tensor:
    """Random choices for n views: [n, 14], on the CPU, so that every device gets the same views.

    A crop keeps `min_crop` to `max_crop` of the area, at an aspect of 3/4 to 4/3. Half are flipped,
    80% jittered (0.8, 0.8, 0.8 and 0.2 at `strength` 1), and 20% turned gray.
    """
    u = torch.rand(11, n, generator=generator)
    area, aspect = min_crop + (max_crop - min_crop) * u[0], (4 / 3) ** (2 * u[1] - 1)
    size = torch.stack([area / aspect, area * aspect]).sqrt().clamp(max=1)
    box = torch.cat([u[2:4] * (1 - size), size]).T
    spread = strength * torch.tensor([0.8, 0.8, 0.8, 0.2]) * (u[4, :, None] < 0.8)
    jitter = torch.tensor([1.0, 1.0, 1.0, 0.0]) + spread * (2 * u[5:9].T - 1)
    return encode(box, u[9] < 0.5, jitter, u[10] < 0.2)


def viewable(images: Tensor) -> Tensor:
    """uint8 images [N, S, S, 3], or normalised views [N, 3, S, S] -> [N, S, S, 3] from 0 to 1."""
    if not images.is_floating_point():
        return images / 255
    return (images.permute(0, 2, 3, 1) * torch.tensor(STD) + torch.tensor(MEAN)).clamp(0, 1)


def _checked(transform: Transform, pixels: Tensor) -> Tensor:
    changed = transform(pixels)
    is_images = isinstance(changed, Tensor) and changed.is_floating_point()
    if not is_images or changed.shape[:-2] != pixels.shape[:-2]:
        found = f"{changed.dtype} {[*changed.shape]}" if torch.is_tensor(changed) else changed
        raise Refused(
            f"an augmentation must return floats like the views that it is given, "
            f"{[*pixels.shape]}, and not {found!s:.60}"
        )
    changed = changed.float()
    if not changed.sum().isfinite():
        raise Refused("your augmentation has returned NaN or infinity. Does it divide by 0?")
    return changed


def check_range(transform: Transform, pixels: Tensor) -> None:
    """Refuse a transform that leaves the scale from 0 to 1, as `Normalize` does.

    It is tried on a dark and on a bright copy of some views, so that the images do not decide.
    """
    for trial in 0.1 * pixels, 0.9 + 0.1 * pixels:
        changed = torch.cat([_checked(transform, trial.clone()).flatten() for _ in range(8)])
        if (changed - changed.clamp(0, 1)).abs().mean() > FURTHEST_STRAY:
            raise Refused(
                f"your augmentation must return pixels from 0 to 1, and gave {changed.min():.3g} "
                f"to {changed.max():.3g}. If it ends in Normalize, leave that out: we normalise."
            )


class Augmenter:
    """Turns square uint8 images [N, S, S, 3] into normalised float inputs [N, 3, S, S].

    Views may have a smaller side, `view_size`. Its constants are put on the device once, so that a
    training step copies nothing there.
    """

    def __init__(
        self,
        size: int,
        device: torch.device,
        layout: torch.memory_format | None = None,
        view_size: int | None = None,
    ) -> None:
        self.pixel = torch.arange(size, dtype=torch.float32, device=device)
        self.view_size = view_size or size
        self.centres = (self.pixel[: self.view_size] + 0.5) * (size / self.view_size)
        self.luma = torch.tensor(LUMA, device=device)
        mean, std = torch.tensor([MEAN, STD], device=device)[:, :, None]
        self.gain, self.black = 1 / (255 * std), -mean / std
        self.layout = memory_format(device) if layout is None else layout

    def plain(self, pixels: Tensor) -> Tensor:
        """No augmentation: the one path of all labelled, test and OOD images."""
        x = pixels.permute(0, 3, 1, 2).contiguous().float()
        x = x.mul_(self.gain[..., None]).add_(self.black[..., None])
        return x.contiguous(memory_format=self.layout)

    def as_shares(self, views: Tensor) -> Tensor:
        """Normalised views -> pixels from 0 to 1."""
        return ((views - self.black[..., None]) / (255 * self.gain[..., None])).clamp(0, 1)

    def through(self, transform: Transform, views: Tensor) -> Tensor:
        """Normalised views after a transform, which takes and gives pixels from 0 to 1."""
        changed = _checked(transform, self.as_shares(views).contiguous())
        normalised = changed * (255 * self.gain[..., None]) + self.black[..., None]
        return normalised.contiguous(memory_format=self.layout)

    def resampling(self, start: Tensor, length: Tensor) -> Tensor:
        """Bilinear weights that stretch part of an axis over a view: [...] -> [..., S, view]."""
        start, length, size = start[..., None], length[..., None], len(self.pixel)
        source = start * size + length * self.centres - 0.5  # where each output pixel lies
        first = torch.minimum(start, start + length) * size
        source = source.clamp(first, first + length.abs() * size - 1).clamp(0, size - 1)
        distance = (source[..., None, :] - self.pixel[:, None]).abs_()  # [..., input, output]
        return distance.neg_().add_(1).relu_()

    def __call__(self, pixels: Tensor, choices: Tensor) -> list[Tensor]:
        """One batch of views for each [N, 14] block of `choices`, which is [views, N, 14]."""
        images, by_choice = pixels.float(), choices.mT.contiguous()  # [views, 14, N]
        weights = self.resampling(by_choice[:, :2], by_choice[:, 2:4])  # [views, 2, N, S, view]
        colour = self.gain * choices[..., 5:].unflatten(2, (3, 3))
        views = zip(weights, colour, by_choice[:, 4], strict=True)
        return [self.view(images, *view) for view in views]

    def view(self, images: Tensor, weights: Tensor, colour: Tensor, pull: Tensor) -> Tensor:
        """Each resampling consumes the leading axis, and puts its new form last."""
        n, size = images.shape[:2]
        x = images.view(n, size, -1).mT @ weights[0]  # [N, W, 3, rows]
        x = (x.view(n, size, -1).mT @ weights[1]).view(n, 3, -1)  # [N, 3, rows × columns]
        gray = pull * (x.mean(dim=2) @ self.luma)
        x = torch.baddbmm(self.gain * gray[:, None, None] + self.black, colour, x)
        for channel, (mean, std) in enumerate(zip(MEAN, STD, strict=True)):
            x[:, channel].clamp_(-mean / std, (1 - mean) / std)
        return x.view(n, 3, self.view_size, -1).contiguous(memory_format=self.layout)
