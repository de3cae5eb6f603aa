"""The encoders, and the projection and prediction heads of both papers."""

from collections import OrderedDict
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import torch
import torchvision
from torch import Tensor, nn

from .data.weights import check_weights, read_weights
from .device import autocast_dtype, memory_format
from .work.specs import Pretraining, seed_for


class Pool(nn.Module):
    """The mean over the map: [N, C, H, W] -> [N, C].

    Taken with the channels last, so that its gradient has the layout of the layers before it.
    `AdaptiveAvgPool2d` hands back the other layout, and the last ReLU and BatchNorm then crawl.
    """

    def forward(self, x: Tensor) -> Tensor:
        return x.permute(0, 2, 3, 1).mean(dim=(1, 2))


class Encoder(nn.Sequential):
    """Normalised images [N, 3, S, S] -> float32 features [N, width].

    Mixed precision begins and ends here, and only in training. The heads, the losses and all
    weights stay in float32, so the idea files need know nothing of it.
    """

    def __init__(self, layers: "OrderedDict[str, nn.Module]", width: int) -> None:
        super().__init__(layers | {"pool": Pool()})
        self.width, self.precision = width, torch.float32

    def forward(self, input: Tensor) -> Tensor:
        if self.precision == torch.float32 or not self.training:
            return super().forward(input)
        with torch.autocast(input.device.type, self.precision):
            return super().forward(input).float()

    def place(self, device: torch.device) -> "Encoder":
        return self.to(device, memory_format=memory_format(device))  # type: ignore[call-overload]


def small_encoder(widths: tuple[int, ...]) -> Encoder:
    """Convolution, BatchNorm and ReLU for each width, shaped for a CPU.

    The first layer cuts the image into 4×4 patches, since large feature maps cost the most time.
    The middle ones halve the map. The last is 1×1: a wide output helps a linear probe cheaply.
    """
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    for i, (before, after) in enumerate(pairwise((3, *widths))):
        kernel, stride, pad = (
            (4, 4, 0) if i == 0 else (3, 2, 1) if i < len(widths) - 1 else (1, 1, 0)
        )
        layers[f"conv{i}"] = nn.Conv2d(before, after, kernel, stride, pad, bias=False)
        layers[f"bn{i}"] = nn.BatchNorm2d(after)
        layers[f"relu{i}"] = nn.ReLU(inplace=True)
    return Encoder(layers, widths[-1])


def build_encoder(name: str, widths: tuple[int, ...] = ()) -> Encoder:
    """The ResNets keep torchvision's layer names, so their state dicts load into its own."""
    if name == "small":
        return small_encoder(widths)
    layers = OrderedDict(list(torchvision.models.resnet18().named_children())[:-2])
    if name == "resnet18-cifar":
        # P2's Table 4 prints a 7×7 stride-2 stem, but a 32×32 output, which needs this one.
        layers["conv1"] = nn.Conv2d(3, 64, 3, 1, 1, bias=False)
        del layers["maxpool"]
    return Encoder(layers, 512)


def load_encoder(path: str | Path) -> Encoder:
    """A saved encoder of any of our kinds, on the CPU and in eval mode."""
    state = read_weights(Path(path))
    if "conv0.weight" in state:
        count = sum(name.startswith("conv") for name in state)
        encoder = small_encoder(tuple(len(state.get(f"conv{i}.weight", [0])) for i in range(count)))
    else:
        small_stem = "conv1.weight" in state and state["conv1.weight"].shape[-1] == 3
        encoder = build_encoder("resnet18-cifar" if small_stem else "resnet18")
    encoder.load_state_dict(check_weights(state, encoder, str(path)))
    return encoder.eval()


def mlp(before: int, hidden: int, after: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(before, hidden, bias=False),
        nn.BatchNorm1d(hidden),
        nn.ReLU(inplace=True),
        nn.Linear(hidden, after),
    )


class Parts(NamedTuple):
    encoder: Encoder
    projector: nn.Module
    predictor: nn.Module


def build_parts(
    run: Pretraining, fold: int, device: torch.device, weights: dict[str, Tensor] | None = None
) -> Parts:
    """One network. With one seed, every method starts from the encoder that Random keeps."""
    torch.manual_seed(seed_for("weights", run.seed, run.restart, 0 if run.same_start else fold))
    encoder = build_encoder(run.encoder, run.widths)
    if run.weights:
        assert weights is not None
        encoder.load_state_dict(weights)
    encoder.precision = autocast_dtype(device, run.precision)
    heads = nn.Sequential(), nn.Sequential()
    if run.folds > 1:  # P2, Tables 5 and 6
        projector = mlp(encoder.width, run.output, run.output).append(nn.BatchNorm1d(run.output))
        heads = projector, mlp(run.output, run.hidden, run.output)
    elif run.epochs:
        heads = mlp(encoder.width, run.hidden, run.output), mlp(run.output, run.hidden, run.output)
    return Parts(encoder.place(device), heads[0].to(device), heads[1].to(device))
