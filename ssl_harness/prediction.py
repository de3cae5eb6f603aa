"""A network's outputs for a set of images: an encoder's features, or a classifier's logits."""

from typing import Any

import torch
from torch import Tensor, nn

from .augment import Augmenter
from .device import device_of
from .errors import UserError
from .inputs import as_pixels, require
from .networks import Encoder, as_rows, copy_to, evaluating
from .precision import without_tf32
from .progress import progress


def embed(encoder: nn.Module, x: Any, device: torch.device | str | None = None) -> Tensor:
    """The encoder's features for the images x, on the CPU: [N, D].

    It runs in eval mode, on `device` or else where it lies, and is left as it was.
    """
    return _embed(torch.device("cpu"), encoder, x, torch.device(device or device_of(encoder)))


def embed_on(device: torch.device, encoder: nn.Module, x: Any) -> Tensor:
    """The same, but the features stay on the device, for more work there."""
    return _embed(device, encoder, x, device)


def _embed(home: torch.device, encoder: nn.Module, x: Any, device: torch.device) -> Tensor:
    if device != device_of(encoder):
        encoder = copy_to(encoder, device)
    outputs = apply(encoder, as_pixels(x), device, home)
    if not outputs.sum().isfinite():  # one sum needs no memory, and any NaN or infinity spoils it
        raise UserError("a network has diverged: its outputs are not finite. Lower its rates.")
    return outputs


def predict(classifier: nn.Module, x: Any, device: torch.device | str | None = None) -> Tensor:
    """The logits of what `finetune` or `probe` returned, for the images x, on the CPU: [N, C]."""
    require(not isinstance(classifier, Encoder), "a classifier: pass an encoder to embed or probe")
    pixels = as_pixels(x)
    size, trained_at = pixels.shape[1], getattr(classifier, "image_size", None)
    if trained_at not in (None, size):  # the size alone would make images look foreign
        raise ValueError(f"this classifier takes images of {trained_at} pixels a side, not {size}")
    return embed(classifier, pixels, device)


def apply(model: nn.Module, pixels: Tensor, device: torch.device, home: torch.device) -> Tensor:
    """The model's outputs in eval mode, one row an image. They are gathered on `home`."""
    dtype = next((p.dtype for p in model.parameters() if p.is_floating_point()), torch.float32)
    torch.clear_autocast_cache()  # a caller's autocast may hold the weights of an earlier step
    prepare = Augmenter(pixels.shape[1], device, torch.contiguous_format)
    done = 0
    with evaluating(model), torch.no_grad(), without_tf32():
        for chunk in progress(chunks(pixels), "encoding images"):
            rows = as_rows(model(prepare.plain(chunk.to(device)).to(dtype)), len(chunk))
            if not done:
                outputs = rows.new_empty(len(pixels), rows.shape[1], device=home)
            outputs[done : done + len(rows)].copy_(rows)
            done += len(rows)
    return outputs


def chunks(pixels: Tensor) -> tuple[Tensor, ...]:
    return pixels.split(max(1, 256 * 32**2 // pixels.shape[1] ** 2))
