"""P1, appendix C.2: train an encoder and a new linear head together, on labelled images."""

import copy
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim.lr_scheduler import ConstantLR, CosineAnnealingLR, LRScheduler

import csghmc

from .augment import Augmenter
from .device import DeviceImages, device_of
from .errors import UserError
from .health import check_health
from .inputs import as_labels, as_pixels, count_classes, require
from .networks import new_classifier
from .precision import LossScaler, autocast_dtype, without_tf32
from .prediction import predict
from .progress import progress
from .randomness import (
    batches,
    epoch_shape,
    generator_for,
    keep_together,
    seed_for,
    seeded,
    split_by_class,
)

State = dict[str, Any]


@torch.inference_mode(False)  # and so with gradients, whatever the caller's mode
def finetune(
    encoder: nn.Module,
    x: Any,
    y: Any,
    *,
    labels: float = 1.0,
    holdout: float = 0.1,
    twins: Tensor | None = None,
    epochs: int = 8,
    lr: float = 0.02,
    schedule: str = "cosine",
    batch_size: int = 80,
    min_steps: int = 10,
    classes: int | None = None,
    seed: int = 0,
    member: int = 0,
    precision: str = "float32",
    device: torch.device | str | None = None,
    name: str = "fine-tuning",
    state: State | None = None,
    save: Callable[[State], None] | None = None,
) -> nn.Sequential:
    """A copy of the encoder with a linear head, trained as a whole by SGD, with no augmentation.

    labels   the share of each class's images to use
    holdout  the share of those that picks the best epoch. With 0, as in --quick, the last is kept.
    twins    the images' `twins`, if they have any, so that no held-out image has one in training
    seed     fixes the labelled images, the new head and the batches. With one seed, the members
             of an ensemble differ through their encoders alone.
    member   its number in an ensemble. Each has its own head and batches, of the same images.
    save     is given the state after each epoch. Pass that back as `state` to go on from there.
    """
    pixels = as_pixels(x)
    y = as_labels(y, len(pixels))
    require(0 < labels <= 1 and 0 <= holdout < 1, "0 < labels <= 1 and 0 <= holdout < 1")
    require(epochs >= 1 and lr > 0 and batch_size >= 1, "epochs, lr and batch_size above 0")
    require(schedule in ("cosine", "constant"), "the schedule 'cosine' or 'constant'")
    device = torch.device(device or device_of(encoder))
    dtype = autocast_dtype(device, precision)
    fit, held = labelled_subset(y, labels, holdout, seed, twins)
    seed = seed_for("member", seed, member) if member else seed
    images = DeviceImages(pixels[fit], device)
    steps, size = epoch_shape(len(fit), batch_size, min_steps)

    model = new_classifier(encoder, pixels.shape[1], count_classes(y, classes), device, seed, dtype)
    optimizer = torch.optim.SGD(model.parameters(), lr, momentum=0.9, nesterov=True)
    scaler = LossScaler(optimizer, device, dtype)  # only float16 needs it
    is_cosine = schedule == "cosine"
    rates = CosineAnnealingLR(optimizer, epochs * steps) if is_cosine else ConstantLR(optimizer, 1)
    parts: State = {"model": model, "optimizer": optimizer, "scaler": scaler, "rates": rates}
    done, best = restore(parts, state)

    for epoch in progress(range(done, epochs), name, epochs, done):
        order = batches(len(fit), steps, size, generator_for("fit", seed, epoch))
        with seeded(device, "dropout", seed, epoch):
            losses = train_epoch(model, optimizer, scaler, images, y[fit], order, rates)
        scaler.check(name, finished=epoch + 1 == epochs)
        check_health(name, losses.cpu(), model, epoch * steps)
        loss = F.cross_entropy(predict(model, pixels[held]), y[held]).item() if len(held) else 0.0
        if loss <= best["loss"]:
            best = {"loss": loss, "epoch": epoch, "model": copy.deepcopy(model.state_dict())}
        if save:
            states = {part: parts[part].state_dict() for part in parts}
            save(copy.deepcopy(states) | {"best": best, "epochs": epoch + 1})

    model.load_state_dict(best["model"])
    return copy.deepcopy(model).eval()  # a copy has no gradients, and no loss scaler's hooks


@without_tf32()
def train_epoch(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    scaler: LossScaler,
    images: DeviceImages,
    y: Tensor,
    order: Tensor,
    rates: LRScheduler,
) -> Tensor:
    """One step for each row of `order`, which holds a batch's indices. Returns their losses."""
    normalise = Augmenter(images.pixels.shape[1], images.device, torch.contiguous_format).plain
    losses = []
    csghmc.train_mode(model)
    for index, labels in zip(order.to(images.home), y[order].to(images.device), strict=True):
        loss = F.cross_entropy(model(normalise(images[index])), labels)
        scaler.attach(loss)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        rates.step()
        torch.clear_autocast_cache()  # or a caller's autocast would go on with the old weights
        losses.append(loss.detach())
    return torch.stack(losses)


def restore(parts: State, state: State | None) -> tuple[int, State]:
    """Load a saved state into the parts. Returns the epochs that are done, and the best of them."""
    state = state or {"epochs": 0, "best": {"loss": math.inf}}
    for part in parts.keys() & state.keys():
        parts[part].load_state_dict(copy.deepcopy(state[part]))
    return state["epochs"], state["best"]


def choose_rate(
    encoder: nn.Module,
    x: Any,
    y: Any,
    rates: Iterable[float],
    *,
    labels: float = 1.0,
    **options: Any,
) -> float:
    """The rate for `finetune` that suits this encoder best. It uses only that share of the labels.

    Each rate trains on three quarters of them, and gets the Brier score on the rest: the squared
    error of the probabilities. Unlike the NLL it is bounded, so no one image can decide.
    """
    pixels = as_pixels(x)
    y = as_labels(y, len(pixels))
    fit, held = labelled_subset(y, labels, 0.25, options.get("seed", 0), options.pop("twins", None))
    held = held if len(held) else fit  # with one or two labels a class, none can be spared
    options.pop("lr", None)
    options |= {"holdout": 0, "classes": count_classes(y, options.get("classes"))}

    def brier(lr: float) -> float:
        try:
            model = finetune(encoder, pixels[fit], y[fit], lr=lr, **options)
            return brier_scores(model, pixels[held], y[held]).mean().item()
        except UserError:  # it diverged
            return math.inf

    return min(sorted(rates), key=brier)


def brier_scores(classifier: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    p = predict(classifier, x).softmax(dim=1)
    return (p - F.one_hot(y, p.shape[1])).square().sum(dim=1)


def labelled_subset(
    y: Tensor, labels: float, holdout: float, seed: int, twins: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Which images train, and which validate. It does not depend on the encoder."""
    require(twins is None or len(twins) == len(y), "twins with one entry for each image")
    chosen, _ = split_by_class(y, labels, generator_for("labels", seed))
    _, held = split_by_class(y[chosen], 1 - holdout, generator_for("holdout", seed))
    is_held = torch.isin(torch.arange(len(chosen)), held)
    is_held = keep_together(is_held, y[chosen], None if twins is None else twins[chosen], seed)
    return chosen[~is_held], chosen[is_held]
