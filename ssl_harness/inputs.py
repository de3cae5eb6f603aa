"""Images and labels as a caller has them, turned into our one form, or refused."""

import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor


def as_tensor(values: Any, what: str) -> Tensor:
    if isinstance(values, Tensor):
        return values.detach()
    array = np.require(values, requirements=["C", "W"])
    if array.dtype.kind not in "buif":
        raise ValueError(
            f"expected {what} as a tensor or an array of numbers, not a {type(values).__name__} "
            f"of {array.dtype}. What load_images returns has them as .x and .y."
        )
    return torch.from_numpy(array)


def as_pixels(images: Any) -> Tensor:
    """Square images -> uint8 [N, S, S, 3], on the device that they came on.

    They may be [N, S, S, C], [N, C, S, S] or [N, S, S], in colour or in gray. Whole numbers
    run from 0 to 255, and floats from 0 to 1 or to 255.
    """
    x = as_tensor(images, "images")
    shape = list(x.shape)
    if x.dim() == 3 and len(x) != 3:  # three could also be the channels of one image
        x = x[..., None]
    elif x.dim() == 4 and x.shape[1] in (1, 3):
        x = x.permute(0, 2, 3, 1)
    if x.dim() != 4 or not len(x) or x.shape[3] not in (1, 3) or x.shape[1] != x.shape[2]:
        raise ValueError(
            f"expected a batch of square images, [N, S, S, C] or [N, C, S, S] with C = 1 or 3, "
            f"not {shape}. For one image, pass image[None]; load_images crops to a square."
        )
    low, high = (float(end) for end in x.aminmax())
    is_float = x.is_floating_point()
    if x.dtype == torch.bool or (is_float and low >= -0.001 and high <= 1.001):
        x = x.float() * 255
    # Floats that reach 3 are more likely standardised than very dark.
    elif not (low >= 0 and high <= 255.001) or (is_float and high <= 32):
        raise ValueError(
            f"these {x.dtype} images run from {low:g} to {high:g}. Pass integers from 0 to 255 "
            "or floats from 0 to 1, before any normalising: that is done for you."
        )
    elif high == 1:
        warnings.warn("integer images run to 255, so these, which reach 1, are black", stacklevel=3)
    x = x.round().clamp(0, 255) if x.is_floating_point() else x
    return x.to(torch.uint8).expand(-1, -1, -1, 3).contiguous()


def as_labels(labels: Any, n: int, what: str = "labels") -> Tensor:
    """[n] or [n, 1] whole numbers from 0 up -> int64 [n], on the CPU."""
    y = as_tensor(labels, what).cpu()
    if y.shape not in ((n,), (n, 1)):
        raise ValueError(f"{n} images need {n} {what}, one each, not {list(y.shape)}")
    if (y.long() < 0).any() or (y.double() != y.long()).any():
        raise ValueError(f"{what} must be whole numbers from 0 up")
    return y.long().reshape(n)


def count_classes(y: Tensor, classes: int | None) -> int:
    found = int(y.max()) + 1
    if found > (classes or found) or (classes or len(y.unique())) < 2:
        raise ValueError(f"need two classes or more, and room for the largest label, {found - 1}")
    return classes or found


def require(condition: bool, rule: str) -> None:
    if not condition:
        raise ValueError(f"expected {rule}")
