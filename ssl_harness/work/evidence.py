"""Each image's part in a score. With these, even one seed gives a difference an interval.

They are kept among a job's curves, as text with one byte an image. report/answers.py reads them.
"""

import base64

import torch
from torch import Tensor


def of_accuracy(metric: str, logits: Tensor, y: Tensor) -> dict:
    return {"metric": metric, "sets": {"test": to_text(logits.argmax(dim=1) == y)}}


def of_nll(metric: str, log_probs: Tensor, y: Tensor) -> dict:
    losses = -log_probs[torch.arange(len(y)), y]
    unit = max(losses.max().item(), 1e-9)
    return {"metric": metric, "sets": {"test": to_text(losses / unit)}, "unit": unit}


def of_auroc(metric: str, inside: Tensor, outside: Tensor, name: str = "foreign") -> dict:
    """An image's part is the share of the other set that it is rightly ranked against (DeLong)."""
    sets = {"test": 1 - _outscored(inside, outside), name: _outscored(outside, inside)}
    return {"metric": metric, "sets": {name: to_text(shares) for name, shares in sets.items()}}


def _outscored(scores: Tensor, others: Tensor) -> Tensor:
    """For each score, the share of the others that lie below it. A tie counts half."""
    ranked, scores = others.cpu().sort().values, scores.cpu().contiguous()
    below = torch.searchsorted(ranked, scores, side="left")
    below_or_tied = torch.searchsorted(ranked, scores, side="right")
    return (below + below_or_tied) / (2 * len(ranked))


def to_text(shares: Tensor) -> str:
    return base64.b64encode((255.0 * shares).round().byte().numpy().tobytes()).decode()


def from_text(text: str) -> Tensor:
    return torch.tensor([*base64.b64decode(text)], dtype=torch.float64) / 255
