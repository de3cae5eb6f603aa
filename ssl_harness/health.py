"""The two ways in which training fails without an error: divergence and collapse."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .errors import UserError

WEIGHT_LIMIT = 1e4  # BatchNorm keeps the loss finite long after the weights have run away
COLLAPSED = 0.02  # of a healthy spread


def check_health(name: str, losses: Tensor, model: nn.Module, steps_before: int) -> None:
    """Stop a run that has diverged. It waits for the device, so it is called once an epoch."""
    bad = (~losses.isfinite()).nonzero()
    largest = torch.stack([p.detach().abs().max() for p in model.parameters()]).max()
    if len(bad) or not largest < WEIGHT_LIMIT:
        step = steps_before + (int(bad[0]) + 1 if len(bad) else len(losses))
        raise UserError(f"{name} diverged by step {step}. Lower its learning rate.")


def spread(features: Tensor) -> float:
    """√d times the deviation of a coordinate of the unit vectors: at most 1, and 0 if collapsed."""
    return F.normalize(features, dim=1).std(dim=0).norm().item()


def effective_rank(features: Tensor) -> float:
    """How many directions the features use: [N, D] -> 1 to D.

    It is exp(H), where H is the entropy of the principal axes' shares of the variance.
    """
    variances = torch.linalg.eigvalsh(features.double().T.cov()).clamp(min=0)
    shares = variances / variances.sum()
    return torch.special.entr(shares).sum().exp().item()
