"""Logistic regression with a prior, for the model that is exported. It is in neither paper.

The papers' probe is trained by SGD with no prior. On a few images it fits them all, and is then
sure of its mistakes too. A Gaussian prior on the weights keeps its doubt honest.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from .randomness import generator_for, keep_together

# For features of length 1. Good encoders have done best near the last, and weak ones at the first.
VARIANCES = 10.0, 30.0, 100.0, 300.0
MOST_IMAGES, FOLDS = 2000, 4  # to choose among them


def fit(features: Tensor, y: Tensor, classes: int, variance: float) -> dict[str, Tensor]:
    """The most probable linear head under the prior N(0, variance), as a state dict on the CPU.

    The features are centred and scaled to a typical length of 1, in place, since they may fill most
    of a card. That is folded into the head.
    """
    n, y = len(features), y.to(features.device)
    mean, length = features.mean(dim=0), features.var(dim=0, correction=0).sum().sqrt() + 1e-12
    x, targets = features.sub_(mean).div_(length), F.one_hot(y, classes)
    weight, bias = x.new_zeros(classes, x.shape[1]), x.new_zeros(classes)

    def loss_and_gradients() -> Tensor:
        log_probs = F.linear(x, weight, bias).log_softmax(dim=1)
        errors = log_probs.exp() - targets
        weight.grad = (errors.T @ x + weight / variance) / n
        bias.grad = (errors.sum(dim=0) + bias / variance) / n
        prior = (weight.square().sum() + bias.square().sum()) / (2 * variance)
        return F.nll_loss(log_probs, y) + prior / n

    optimizer = torch.optim.LBFGS(
        [weight, bias], max_iter=100, history_size=10, line_search_fn="strong_wolfe"
    )
    optimizer.step(loss_and_gradients)
    folded = weight / length
    return {"weight": folded.cpu(), "bias": (bias - folded @ mean).cpu()}


def losses(head: dict[str, Tensor], features: Tensor, y: Tensor) -> Tensor:
    """Each image's NLL."""
    logits = F.linear(features, head["weight"].to(features), head["bias"].to(features))
    return F.cross_entropy(logits.cpu(), y, reduction="none")


def choose_variance(features: Tensor, y: Tensor, classes: int, twins: Tensor | None) -> float:
    """The one with the lowest NLL in a cross-validation."""
    some = torch.randperm(len(y), generator=generator_for("prior"))[:MOST_IMAGES]
    some = some[y[some].argsort(stable=True)]
    features, y = features[some], y[some]
    folds = keep_together(torch.arange(len(y)) % FOLDS, y, None if twins is None else twins[some])

    def nll(variance: float) -> float:
        total = 0.0
        for fold in folds.unique():
            held = folds == fold
            head = fit(features[~held], y[~held], classes, variance)
            total += losses(head, features[held], y[held]).sum().item()
        return total

    return min(VARIANCES, key=nll)
