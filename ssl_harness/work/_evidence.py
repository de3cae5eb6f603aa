"""What each image adds to a score, so that even one seed gives a difference an interval.

An accuracy is the mean of a 0 or a 1 for each test image. An AUROC is the mean, over either of its
two sets, of the share of the other set that an image is rightly ranked against (DeLong, DeLong and
Clarke-Pearson, 1988). A byte for each image is enough.
"""

import base64

import torch
from torch import Tensor

from .store import Payload


def of_accuracy(metric: str, logits: Tensor, y: Tensor) -> Payload:
    return {"metric": metric, "sets": {"test": as_text(logits.argmax(dim=1) == y)}}


def of_auroc(metric: str, inside: Tensor, outside: Tensor, name: str = "foreign") -> Payload:
    sets = {"test": 1 - outscored(inside, outside), name: outscored(outside, inside)}
    return {"metric": metric, "sets": {name: as_text(shares) for name, shares in sets.items()}}


def outscored(scores: Tensor, others: Tensor) -> Tensor:
    """The share of the others that lie below each score. A tie counts half."""
    ranked, scores = others.cpu().sort().values, scores.cpu().contiguous()
    below = (torch.searchsorted(ranked, scores, side=side) for side in ("left", "right"))
    return (next(below) + next(below)) / (2 * len(ranked))


def as_text(shares: Tensor) -> str:
    return base64.b64encode((255.0 * shares).round().byte().numpy().tobytes()).decode()


def from_text(text: str) -> Tensor:
    return torch.tensor([*base64.b64decode(text)], dtype=torch.float64) / 255
