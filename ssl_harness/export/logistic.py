"""Logistic regression with a prior, for the model that is exported. It is in neither paper.

The papers' probe is trained by SGD with no prior. On a few images it fits them all, and is then
sure of its mistakes too. A Gaussian prior on the weights keeps its doubt honest.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

import crosssiam

from ..randomness import generator_for, keep_together, seeded

# For features of length 1. Good encoders have done best near the last, and weak ones at the first.
VARIANCES = 10.0, 30.0, 100.0, 300.0
FOLDS = 4  # to choose among them
IMAGES_TO_JUDGE = 2000  # once this many have been held out, the other folds are skipped

STEPS = 50  # of the search for the minimum
MAIN_AXES = 64  # of the features, along which that search is rescaled
IMAGES_FOR_AXES = 2000  # the most that are used to find those axes


def fit(features: Tensor, y: Tensor, classes: int, variance: float) -> dict[str, Tensor]:
    """The most probable linear head under the prior N(0, variance), as a state dict on the CPU.

    The features are centred and scaled to a typical length of 1, in place, since they may fill most
    of a card. That is folded into the head.
    """
    n, y = len(features), y.to(features.device)
    mean, length = features.mean(dim=0), features.var(dim=0, correction=0).sum().sqrt() + 1e-12
    x, targets = features.sub_(mean).div_(length), F.one_hot(y, classes)
    rescale = _preconditioner(x, classes, variance)
    raw_weight, bias = x.new_zeros(classes, x.shape[1]), x.new_zeros(classes)

    def loss_and_gradients() -> Tensor:
        weight = rescale(raw_weight)
        log_probs = F.linear(x, weight, bias).log_softmax(dim=1)
        errors = log_probs.exp() - targets
        raw_weight.grad = rescale(errors.T @ x + weight / variance) / n
        bias.grad = (errors.sum(dim=0) + bias / variance) / n
        prior = (weight.square().sum() + bias.square().sum()) / (2 * variance)
        return F.nll_loss(log_probs, y) + prior / n

    optimizer = torch.optim.LBFGS(
        [raw_weight, bias], max_iter=STEPS, history_size=10, line_search_fn="strong_wolfe"
    )
    optimizer.step(loss_and_gradients)
    folded = rescale(raw_weight) / length
    return {"weight": folded.cpu(), "bias": (bias - folded @ mean).cpu()}


def _preconditioner(x: Tensor, classes: int, variance: float) -> Callable[[Tensor], Tensor]:
    """A linear map of the weights, after which the loss is about equally steep in all directions.

    An encoder's features vary far more along a few axes than along the rest. The loss is then a
    narrow valley, which would take many hundreds of steps to follow. The map changes only the way
    to the minimum. It is symmetric, so the chain rule applies the same map to a gradient.
    """
    some = x[:: 1 + len(x) // IMAGES_FOR_AXES].cpu()
    with seeded(some.device, "axes"):  # it finds the main axes by trying random ones
        _, lengths, axes = torch.svd_lowrank(some, q=min(MAIN_AXES, *some.shape), niter=1)

    # The loss's curvature along each axis has two parts. The first is only a rough guess.
    from_images = lengths.square() / len(some) / (2 * classes)
    from_prior = 1 / (variance * len(x))
    scales = (from_images + from_prior).rsqrt().to(x.device)
    axes = axes.to(x.device)

    def rescale(weight: Tensor) -> Tensor:
        along = weight @ axes
        across = weight - along @ axes.T  # these directions are scaled like the last axis
        return (along * scales) @ axes.T + across * scales[-1]

    return rescale


def losses(head: dict[str, Tensor], features: Tensor, y: Tensor) -> Tensor:
    """Each image's NLL."""
    logits = F.linear(features, head["weight"].to(features), head["bias"].to(features))
    return F.cross_entropy(logits.cpu(), y, reduction="none")


def choose_variance(features: Tensor, y: Tensor, classes: int, twins: Tensor | None) -> float:
    """The one with the lowest NLL in a cross-validation. With many images, one fold is enough."""
    folds = keep_together(crosssiam.stratified_folds(y, FOLDS, generator_for("prior")), y, twins)

    nll = dict.fromkeys(VARIANCES, 0.0)
    for fold in folds.unique():
        held = folds == fold
        for variance in VARIANCES:
            head = fit(features[~held], y[~held], classes, variance)
            nll[variance] += losses(head, features[held], y[held]).sum().item()
        held_so_far = (folds <= fold).sum()
        if held_so_far >= IMAGES_TO_JUDGE:
            break
    return min(VARIANCES, key=lambda variance: nll[variance])
