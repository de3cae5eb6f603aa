"""Each image's part in a score."""

import base64

import torch
from torch import Tensor


def of_accuracy(metric: str, logits: Tensor, y: Tensor) -> dict:
    """Each image's part in a score, so that even one seed gives a difference an interval."""
    return {"metric": metric, "sets": {"test": to_text(logits.argmax(dim=1) == y)}}


def of_nll(metric: str, log_probs: Tensor, y: Tensor) -> dict:
    losses = -log_probs[torch.arange(len(y)), y]
    unit = max(losses.max().item(), 1e-9)
    return {"metric": metric, "sets": {"test": to_text(losses / unit)}, "unit": unit}


def of_auroc(metric: str, inside: Tensor, outside: Tensor, name: str = "foreign") -> dict:
    """An image's part is the share of the other set that it is rightly ranked against (DeLong)."""

    def outscored(scores: Tensor, others: Tensor) -> Tensor:
        ranked, scores = others.cpu().sort().values, scores.cpu().contiguous()
        below = (torch.searchsorted(ranked, scores, side=side) for side in ("left", "right"))
        return (next(below) + next(below)) / (2 * len(ranked))

    sets = {"test": 1 - outscored(inside, outside), name: outscored(outside, inside)}
    return {"metric": metric, "sets": {name: to_text(shares) for name, shares in sets.items()}}


def to_text(shares: Tensor) -> str:
    return base64.b64encode((255.0 * shares).round().byte().numpy().tobytes()).decode()


def from_text(text: str) -> Tensor:
    return torch.tensor([*base64.b64decode(text)], dtype=torch.float64) / 255
