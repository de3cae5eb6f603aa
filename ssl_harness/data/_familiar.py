"""The training images that stand for what is familiar, and how far other images lie from them."""

from typing import Any

import torch
from torch import Tensor, nn

import ood

from ..prediction import embed
from ..randomness import generator_for

KNOWN = 2000  # at most


def _shuffled(n: int) -> tuple[Tensor, Tensor]:
    """Of n training images, the known ones and the others."""
    order = torch.randperm(n, generator=generator_for("known"))
    return order[:KNOWN], order[KNOWN:]


def _known_features(encoder: nn.Module, x: Tensor, device: Any) -> Tensor:
    """Two bytes a value are enough, and halve model.pt."""
    return embed(encoder, x[_shuffled(len(x))[0]], device).bfloat16()


def distance(features: Tensor, known: Tensor) -> Tensor:
    return torch.cat([ood.knn_distance(part, known) for part in features.split(1024)])


def _distances(
    encoder: nn.Module, x_train: Tensor, sets: list[Tensor], device: Any
) -> list[Tensor]:
    known = _known_features(encoder, x_train, device)
    return [distance(embed(encoder, x, device), known) for x in sets]
