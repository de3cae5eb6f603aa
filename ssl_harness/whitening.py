"""A first layer that is computed from the images instead of learned. It is in neither paper.

Neighbouring pixels are nearly alike, so a few smooth patterns hold almost all of a patch's
variance, and a new network is slow to notice the edges and textures in the rest. Whitening gives
every pattern the same variance. With the patches' second moments Σ = V Λ Vᵀ, the filters are

    wᵢ = ± vᵢ / √(λᵢ + ε)

for the largest λᵢ. Both signs are there, so that the ReLU that follows loses nothing.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from .augment import Augmenter
from .errors import Refused
from .inputs import as_pixels

EPSILON = 0.005  # so that the faintest patterns, which are mostly noise, stay faint
LARGEST_PATCH = 5  # a larger kernel gets a border of zeros, or all its filters would be smooth
ENOUGH_PIXELS = 2_000_000


@torch.no_grad()
def whiten(encoder: nn.Module, x: Any) -> None:
    """Fit the encoder's first convolution to the images x, and freeze it.

    This learns from x, so pass only images that the encoder may train on. Call it before you
    build the model, whose target is a copy of the encoder.
    """
    conv = first_convolution(encoder)
    if conv is None:
        raise Refused("whitening needs an encoder that opens with a square Conv2d on RGB")
    pixels, side = as_pixels(x), min(conv.kernel_size[0], LARGEST_PATCH)
    if side < min(max(conv.stride), conv.kernel_size[0]):
        raise Refused(f"whitening has filters of {side} pixels, so this stride would skip pixels")
    pixels = pixels[:: 1 + pixels[..., 0].numel() // ENOUGH_PIXELS].cpu()
    images = Augmenter(pixels.shape[1], pixels.device).plain(pixels)
    patches = F.unfold(images, side, stride=side).mT.flatten(0, 1).double()  # [n, 3 side²]

    values, vectors = torch.linalg.eigh(patches.T @ patches / len(patches))  # the smallest first
    vectors *= (torch.arange(len(vectors)).double().cos() @ vectors).sign()  # alike on any machine
    filters = (vectors / (values + EPSILON).sqrt()).T.flip(0).view(-1, 3, side, side)
    filters = torch.stack([filters, -filters], dim=1).flatten(0, 1)
    filters = filters[torch.arange(conv.out_channels) % len(filters)]  # if too few, they repeat

    border = conv.kernel_size[0] - side
    conv.weight.copy_(F.pad(filters, (border // 2, border - border // 2) * 2))
    if conv.bias is not None:
        conv.bias.zero_()
    conv.requires_grad_(False)


def first_convolution(encoder: nn.Module) -> nn.Conv2d | None:
    """The first layer with weights, if it is a square convolution of the three colours."""
    conv = next((part for part in encoder.modules() if [*part.parameters(recurse=False)]), None)
    if not isinstance(conv, nn.Conv2d):
        return None
    side = conv.kernel_size[0]
    return conv if conv.weight.shape[1:] == (3, side, side) else None


def is_whitening(weight: torch.Tensor) -> bool:
    """The pairs of opposite filters show it."""
    return bool(weight.any()) and weight[:1].equal(-weight[1:2])


def freeze_if_whitened(encoder: nn.Module) -> None:
    """A state dict does not say what was frozen."""
    if (conv := first_convolution(encoder)) and is_whitening(conv.weight):
        conv.requires_grad_(False)
