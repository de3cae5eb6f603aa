"""The checks of week 2's own views. They carry no marks, but the experiment needs them right."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

N = 400  # images, which are enough for every window to occur


def faults_of_views(module: Any) -> Iterator[str]:
    """A sentence for each of the two functions that is wrong."""
    for name, check in ("crop", _crop), ("recolour", _recolour):
        try:
            fault = check(getattr(module, name))
        except NotImplementedError:
            fault = "it is not written yet"
        if fault:
            yield f"{name}: {fault}."


def _call(function: Callable, x: Tensor, side: int) -> tuple[Tensor, str]:
    given = x.clone()
    result = function(given)
    if not isinstance(result, Tensor):
        return x, f"it gave a {type(result).__name__}, and not one tensor. See torch.stack"
    if result.shape != (len(x), 3, side, side):
        return x, f"it gave the shape {[*result.shape]}, and not {[len(x), 3, side, side]}"
    return result, "" if given.equal(x) else "it changed its argument in place"


def _crop(crop: Callable) -> str:
    """Each pixel of the trial images tells its own row, its column and its image."""
    places = torch.arange(32.0)
    grids = torch.meshgrid(torch.arange(N) / N, places / 32, places / 32, indexing="ij")
    x = torch.stack(grids, dim=1)
    windows, fault = _call(crop, x, 20)
    if fault:
        return fault
    tops, lefts = (32 * windows[:, 1:, 0, 0]).round().long().T
    for image, window, top, left in zip(x, windows, tops, lefts, strict=True):
        if not window.equal(image[:, top : top + 20, left : left + 20]):
            return "one is no window of its own image. An image has channels, rows and columns"
    if len(tops.unique()) == len(lefts.unique()) == 1:
        return "all the images of a batch got the same window. Draw one for each image"
    if tops.equal(lefts):
        return "every window lies on the diagonal. Draw its row and its column separately"
    if {*tops.tolist()} & {*lefts.tolist()} != {*range(13)}:
        seen = f"{min(tops.min(), lefts.min())} to {min(tops.max(), lefts.max())}"
        return f"windows began at {seen}, but can at 0 to 12. torch.randint leaves out its top end"
    return ""


def _recolour(recolour: Callable) -> str:
    gray, fault = _call(recolour, torch.full((N, 3, 20, 20), 0.5), 20)
    if fault:
        return fault
    factors = gray[:, :, 0, 0] / 0.5
    if not gray.allclose(gray[:, :, :1, :1].expand_as(gray)):
        return "the pixels of one channel got different factors, which is noise, and not a tint"
    if factors.allclose(factors[:1]):
        return "all the images of a batch got the same factors. Draw them for each image"
    if factors.allclose(factors[:, :1]):
        return "an image's three channels got one factor, which changes only its brightness"
    if abs(factors.min() - 0.5) > 0.02 or abs(factors.max() - 1.5) > 0.02:
        return f"its factors ran from {factors.min():.2f} to {factors.max():.2f}, not 0.5 to 1.5"
    if recolour(torch.ones(N, 3, 32, 32)).max() > 1:
        return "a white image came out brighter than 1. Clip the result"
    return ""
