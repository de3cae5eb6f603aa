"""BYOL shows each view to two networks, whose whitening blocks are frozen and so give the same.

On a CPU that block is a large part of a step. So the first network leaves its output with the
view, and the second takes it from there. The numbers are exactly the same.
"""

import torch
from torch import Tensor, nn


def once_for_both(block: list, view: Tensor) -> Tensor:
    """The view after the layers of the block: a convolution, a ReLU and an average."""
    if not _may_share(block, view):
        return nn.Sequential(*block)(view)

    weight = block[0].weight
    if left := vars(view).pop("first_block", None):
        their_weight, output, conditions = left
        if their_weight.equal(weight) and conditions == _conditions(block, view, output):
            return output
    output = nn.Sequential(*block)(view)
    vars(view)["first_block"] = weight.clone(), output, _conditions(block, view, output)
    return output


def _may_share(block: list, view: Tensor) -> bool:
    """Only in training on a CPU, and only if the block is frozen, and is as we built it."""
    if not (view.is_cpu and torch.is_grad_enabled()) or view.requires_grad or view.is_inference():
        return False
    is_ours = [*map(type, block)] == [nn.Conv2d, nn.ReLU, nn.AvgPool2d] and block[0].bias is None
    return is_ours and not block[0].weight.requires_grad


def _conditions(block: list, view: Tensor, output: Tensor) -> tuple:
    """All else that the output depends on. A tensor's version counts its changes in place."""
    layers = [layer.extra_repr() for layer in block]  # their strides and sizes
    return layers, view._version, output._version, torch.is_autocast_enabled("cpu")
