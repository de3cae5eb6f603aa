"""How alike two encoders are, and which images one encoder finds alike. It is in neither paper.

An encoder's features mean the same after any rotation, shift or change of scale, since the next
linear layer can undo it. So the features of two encoders cannot be compared number by number.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .inputs import as_labels

FEWEST_TO_JUDGE = 20  # on fewer different images, nothing is compared and no verdict is given
MARKED = 0.05  # the share of ordinary images that an alarm for foreign ones may mark


def weight_cosine(a: nn.Module, b: nn.Module) -> float:
    """The cosine between two networks' trained weight matrices, as one long vector each.

    BatchNorm's gains are left out: they start at 1, and would make any two networks look alike.
    """
    weights = zip(a.parameters(), b.parameters(), strict=True)
    pairs = [(v, w) for v, w in weights if v.requires_grad and v.dim() > 1]
    if not pairs:  # all of it is frozen
        return 1.0
    v, w = torch.cat([torch.stack(pair).detach().cpu().reshape(2, -1) for pair in pairs], dim=1)
    return F.cosine_similarity(v.double(), w.double(), dim=0).item()


def cka(x: Tensor, y: Tensor) -> float:
    """Linear centred kernel alignment of two encoders' features: [N, D₁], [N, D₂] -> 0 to 1.

    It is the cosine between their two N × N tables of how alike each pair of images is. So it is
    1 if one set of features is the other rotated, shifted or scaled (Kornblith et al., 2019).
    """
    x, y = centred(x), centred(y)
    x, y = unit(x), unit(y)  # the same cosine, from D × D tables in place of N × N
    return (
        (x.T @ y).square().sum() / ((x.T @ x).norm() * (y.T @ y).norm()).clamp(min=1e-30)
    ).item()


def nearest(queries: Tensor, bank: Tensor, k: int) -> Tensor:
    """Each query's k nearest rows of the bank, by angle about its mean: [N, D], [M, D] -> [N, k]"""
    queries, bank = torch.as_tensor(queries), torch.as_tensor(bank)
    mean = bank.mean(dim=0)
    similarity = F.normalize(queries - mean, dim=1) @ F.normalize(bank - mean, dim=1).T
    return similarity.topk(min(k, len(bank)), dim=1).indices


def knn_accuracy(queries: Tensor, y: Tensor, bank: Tensor, y_bank: Tensor, k: int = 10) -> float:
    """How often the commonest label among a query's k neighbours is its own. Ties go by rank."""
    y, y_bank = as_labels(y, len(queries)), as_labels(y_bank, len(bank))
    labels = y_bank[nearest(queries, bank, k).cpu()]  # [N, k], the nearest first
    votes = (labels[:, :, None] == labels[:, None, :]).sum(dim=2)  # for each neighbour's label
    guess = labels.gather(1, votes.argmax(dim=1, keepdim=True))[:, 0]
    return (guess == y).sum().item() / len(y)


def centred(x: Tensor) -> Tensor:
    x = torch.as_tensor(x).detach().cpu().double()
    return x - x.mean(dim=0)


def unit(x: Tensor) -> Tensor:
    """At a length of 1, as one long vector. The features of a collapsed encoder stay 0."""
    return x / x.norm().clamp(min=1e-30)
