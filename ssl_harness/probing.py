"""P2, section 4.1: linear evaluation, which trains only a linear head on a frozen encoder."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .device import device_of
from .errors import UserError
from .finetuning import State, labelled_subset
from .inputs import as_labels, as_pixels, count_classes, require
from .networks import new_classifier, with_linear_head
from .prediction import embed_on
from .progress import progress
from .randomness import batches, epoch_shape, generator_for


@torch.inference_mode(False)  # and so with gradients, whatever the caller's mode
def probe(
    encoder: nn.Module,
    x: Any,
    y: Any,
    *,
    epochs: int = 20,
    lr: float = 0.05,
    batch_size: int = 256,
    min_steps: int = 10,
    standardise: bool = True,
    classes: int | None = None,
    seed: int = 0,
    device: torch.device | str | None = None,
    state: State | None = None,
    save: Callable[[State], None] | None = None,
    labels: float = 1.0,
) -> nn.Sequential:
    """A copy of the encoder, untouched, with a linear head that is fitted to its features.

    `labels` is the share of each class's images to use: those that `finetune` takes at this seed.
    `save` is given the fitted head. Pass that back as `state` to get
    the same classifier without fitting it again.
    """
    pixels = as_pixels(x)
    y = as_labels(y, len(pixels))
    require(epochs >= 1 and lr > 0 and batch_size >= 1, "epochs, lr and batch_size above 0")
    require(0 < labels <= 1, "0 < labels <= 1")
    classes = count_classes(y, classes)
    if labels < 1:
        chosen, _ = labelled_subset(y, labels, 0, seed)
        pixels, y = pixels[chosen], y[chosen]
    device = torch.device(device or device_of(encoder))
    model = new_classifier(encoder, pixels.shape[1], classes, device)
    if state is None:
        features = embed_on(device, model[0], pixels)
        settings = lr, epochs, batch_size, min_steps, standardise, seed
        state = {"head": fit_head(features, y, classes, *settings)}
        if save:
            save(state)
    return with_linear_head(model, state["head"])


def fit_head(
    x: Tensor,
    y: Tensor,
    classes: int,
    lr: float,
    epochs: int,
    batch_size: int,
    min_steps: int,
    standardise: bool,
    seed: int,
) -> dict[str, Tensor]:
    """Logistic regression by SGD with momentum and a cosine decay: P2, Table 8.

    It runs where the features lie. They are standardised in place, and that is folded into the
    result, which is on the CPU.
    """
    y, mean, scale = y.to(x.device), x.new_zeros(x.shape[1]), x.new_ones(x.shape[1])
    if standardise:
        correction = 1 if len(x) > 1 else 0  # or a single image would give NaN
        mean, scale = x.mean(dim=0), x.std(dim=0, correction=correction)
        scale = scale + 0.01 * scale.mean() + 1e-8  # or a nearly dead feature would be blown up
        x = x.sub_(mean).div_(scale)
    weight = x.new_zeros(classes, x.shape[1], requires_grad=True)
    bias = x.new_zeros(classes, requires_grad=True)
    optimizer = torch.optim.SGD([weight, bias], lr, momentum=0.9)
    steps, size = epoch_shape(len(x), batch_size, min_steps)
    rates = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * steps)
    random = generator_for("probe", seed)
    for epoch in progress(range(epochs), "linear probe", epochs):
        order = batches(len(x), steps, size, random).to(x.device)
        for index in order:
            torch.clear_autocast_cache()  # as in fine-tuning
            loss = F.cross_entropy(F.linear(x[index], weight, bias), y[index])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            rates.step()
        if not weight.isfinite().all():
            raise UserError(f"a linear probe diverged in epoch {epoch + 1}. Lower the probe's lr.")
    folded = weight.detach() / scale
    return {"weight": folded.cpu(), "bias": (bias.detach() - folded @ mean).cpu()}
