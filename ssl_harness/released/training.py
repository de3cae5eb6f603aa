"""Release 1.0's `ssl_harness.training`."""

from typing import Any

from torch import nn

from ..health import WEIGHT_LIMIT, check_health  # noqa: F401
from ..randomness import batches, epoch_shape, generator_for  # noqa: F401
from ..work.lab import Lab  # noqa: F401
from .leftovers import Stepper


def training_state(model: nn.Module, stepper: Stepper) -> dict[str, Any]:
    return {
        "model": model.state_dict(),
        "optimizer": stepper.optimizer.state_dict(),
        "scaler": stepper.scaler.state_dict(),
    }


def restore(model: nn.Module, stepper: Stepper, state: dict[str, Any]) -> None:
    model.load_state_dict(state["model"])
    stepper.optimizer.load_state_dict(state["optimizer"])
    if state["scaler"]:  # empty if it was saved on a device that needs no loss scaling
        stepper.scaler.load_state_dict(state["scaler"])
