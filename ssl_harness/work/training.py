"""What every kind of training shares: its surroundings, its batches, and its health checks."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..device import Stepper
from ..errors import UserError
from .specs import seed_for
from .store import Store

WEIGHT_LIMIT = 1e4  # BatchNorm keeps the loss finite long after the weights have run away


@dataclass(frozen=True)
class Lab:
    """Where work runs and is kept. `weights` are those that a run may ask to start from."""

    store: Store
    device: torch.device
    weights: dict[str, Tensor] | None = None


def generator_for(*purpose: str | int) -> torch.Generator:
    return torch.Generator().manual_seed(seed_for(*purpose))


def epoch_shape(n: int, batch_size: int, min_steps: int) -> tuple[int, int]:
    """Steps in an epoch of n images, and images in a step. Neither is ever 0."""
    batch_size = min(batch_size, n)
    return max(n // batch_size, min_steps), batch_size


def batches(n: int, steps: int, size: int, generator: torch.Generator) -> Tensor:
    """[steps, size] indices: whole batches of a shuffle, and of further ones if they run out.

    The few images left over by one epoch's shuffle have their turn in another's.
    """
    per_pass = n // size
    passes = [
        torch.randperm(n, generator=generator)[: per_pass * size]
        for _ in range(math.ceil(steps / per_pass))
    ]
    return torch.cat(passes).view(-1, size)[:steps]


def check_health(name: str, losses: Tensor, model: nn.Module, steps_before: int) -> None:
    """Stop a run that has diverged. It waits for the device, so it is called once an epoch."""
    bad = (~losses.isfinite()).nonzero()
    largest = torch.stack([p.detach().abs().max() for p in model.parameters()]).max()
    if len(bad) or not largest < WEIGHT_LIMIT:
        step = steps_before + (int(bad[0]) + 1 if len(bad) else len(losses))
        raise UserError(f"{name} diverged by step {step}. Lower its learning rate.")


def training_state(model: nn.Module, stepper: Stepper) -> dict[str, Any]:
    """All that an epoch hands to the next. Random draws need no state: each epoch is seeded."""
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
