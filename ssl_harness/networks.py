"""The encoders, the heads, and the classifier that joins an encoder to a linear head."""

import copy
import inspect
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from itertools import chain, pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import csghmc

from .device import device_of, memory_format
from .errors import Refused, unknown
from .randomness import seeded

SMALL_WIDTHS = (32, 64, 128, 256)
WIDEST, LARGEST_IMAGE = 8192, 512  # for the flags, and for what a stored model may ask


class Pool(nn.Module):
    """The mean over the map: [N, C, H, W] -> [N, C].

    Taken with the channels last, so that its gradient has the layout of the layers before it.
    `AdaptiveAvgPool2d` hands back the other layout, and the last ReLU and BatchNorm then crawl.
    """

    def forward(self, x: Tensor) -> Tensor:
        if memory_format(x.device) != torch.channels_last:
            return x.mean(dim=(2, 3))
        return x.permute(0, 2, 3, 1).mean(dim=(1, 2))


class Mixed(nn.Sequential):
    """Layers that compute in `precision` while they train.

    Mixed precision begins and ends here. The outputs, the losses and all weights stay in float32,
    so the idea files need know nothing of it.
    """

    precision = torch.float32

    def forward(self, input: Tensor) -> Tensor:
        if self.precision == torch.float32 or not self.training or not self.is_safe_for(input):
            return super().forward(input)
        with torch.autocast(input.device.type, self.precision):
            return super().forward(input).float()

    def is_safe_for(self, input: Tensor) -> bool:
        """Does its precision give right gradients for an input of this size? It looks once."""
        if self.precision != torch.bfloat16 or input.device.type != "cpu" or input.dim() != 4:
            return True
        if input.shape[2:] not in self.safe_sizes:
            self.safe_sizes[input.shape[2:]] = not _shrinks_to_a_stride(self, input[:2])
        return self.safe_sizes[input.shape[2:]]

    @cached_property
    def safe_sizes(self) -> dict[torch.Size, bool]:
        return {}


class Encoder(Mixed):
    """Normalised images [N, 3, S, S] -> float32 features [N, width]."""

    layout = torch.preserve_format  # that of its weights, once it is placed

    def __init__(self, layers: "OrderedDict[str, nn.Module]", width: int) -> None:
        super().__init__(layers | {"pool": Pool()})
        self.width = width

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.to(memory_format=self.layout))  # type: ignore[call-overload]

    def place(self, device: torch.device) -> "Encoder":
        self.layout = memory_format(device)
        return self.to(device, memory_format=self.layout)  # type: ignore[call-overload]

    def _apply(self, *arguments: Any, **named: Any) -> "Encoder":
        """Every `.to` comes here. Channels-last must not follow it onto an Apple GPU."""
        super()._apply(*arguments, **named)
        device = device_of(self)
        if self.layout == torch.channels_last and memory_format(device) != torch.channels_last:
            return self.place(device)
        return self

    def __getitem__(self, index: Any) -> Any:
        """A slice is an ordinary Sequential: `encoder[:-1]` gives the maps before pooling."""
        layers = nn.Sequential(OrderedDict(self._modules))  # type: ignore[arg-type]
        return layers[index]


class Adapter(Encoder):
    """Any module, as an Encoder. Its state dict has that module's own keys."""

    layout = torch.contiguous_format  # many networks call .view, which channels-last would break

    def __init__(self, net: nn.Module, size: int) -> None:
        nn.Sequential.__init__(self, OrderedDict(net=net))
        self.width = feature_width(net, size)

    def forward(self, input: Tensor) -> Tensor:
        return as_rows(super().forward(input), len(input))

    def place(self, device: torch.device) -> "Encoder":
        return self.to(device)

    def state_dict(self, *arguments: Any, **named: Any) -> Any:
        return self.get_submodule("net").state_dict(*arguments, **named)

    def _load_from_state_dict(self, state: Any, prefix: str, *rest: Any) -> None:
        own = {name: state.pop(name) for name in list(state) if name.startswith(prefix)}
        state.update({f"{prefix}net.{name[len(prefix) :]}": value for name, value in own.items()})


def small_encoder(widths: tuple[int, ...], most_halvings: int | None = None) -> Encoder:
    """Convolution, BatchNorm and ReLU for each width, shaped for a CPU.

    The first layer cuts the image into 4×4 patches, since large feature maps cost the most time.
    The middle ones halve the map. The last is 1×1: a wide output helps a linear probe cheaply.
    """
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    halving = range(1, len(widths) - 1)[:most_halvings]
    for i, (before, after) in enumerate(pairwise((3, *widths))):
        kernel, stride, pad = (4, 4, 0) if i == 0 else (3, 2, 1) if i in halving else (1, 1, 0)
        layers[f"conv{i}"] = nn.Conv2d(before, after, kernel, stride, pad, bias=False)
        layers[f"bn{i}"] = nn.BatchNorm2d(after)
        layers[f"relu{i}"] = nn.ReLU(inplace=True)
    return Encoder(layers, widths[-1])


def pooled_encoder(widths: tuple[int, ...]) -> Encoder:
    """The small encoder, with a first block that suits whitening: overlapping patches, averaged.

    The average tells how strong each pattern is nearby, wherever exactly it lies. Only one later
    layer halves the map, so that a small view still leaves more than one position.
    """
    rest = OrderedDict(small_encoder(widths, most_halvings=1)[3:-1].named_children())
    for layer in rest.values():
        if isinstance(layer, nn.Conv2d):
            layer.weight.data /= 2  # before a BatchNorm, smaller weights learn sooner
    first: OrderedDict[str, nn.Module] = OrderedDict(
        conv0=nn.Conv2d(3, widths[0], 5, 2, bias=False),
        relu0=nn.ReLU(inplace=True),
        pool0=nn.AvgPool2d(2),
    )
    return Encoder(first | rest, widths[-1])


class _MatmulConv(nn.Conv2d):
    """A convolution, which a CPU computes as one product of all the patches with the filters.

    On maps of a few positions, that is up to six times as fast as torch's own.
    """

    def forward(self, input: Tensor) -> Tensor:
        if input.device.type != "cpu":
            return super().forward(input)
        side, stride, x = self.kernel_size[0], self.stride[0], input.permute(0, 2, 3, 1)
        if side > 1:
            x = F.pad(x, (0, 0, *[side // 2] * 4)).unfold(1, side, stride).unfold(2, side, stride)
            x = x.permute(0, 1, 2, 4, 5, 3).flatten(3)  # [N, H, W, side² C]
        return F.linear(x, self.weight.permute(0, 2, 3, 1).flatten(1)).permute(0, 3, 1, 2)


def _fast_pooled_encoder(widths: tuple[int, ...]) -> Encoder:
    """The same network as the pooled encoder. Only its rounding differs."""
    encoder = pooled_encoder(widths)
    for name, old in [*encoder.named_children()][1:]:
        if isinstance(old, nn.Conv2d):
            setattr(encoder, name, _recast(old, _MatmulConv))
    return encoder


def resnet18(cifar_stem: bool) -> Encoder:
    """It keeps torchvision's layer names, so its state dict loads into torchvision's own."""
    import torchvision  # here, since that takes most of a second

    layers = OrderedDict(list(torchvision.models.resnet18().named_children())[:-2])
    if cifar_stem:
        # P2's Table 4 prints a 7×7 stride-2 stem, but a 32×32 output, which needs this one.
        layers["conv1"] = nn.Conv2d(3, 64, 3, 1, 1, bias=False)
        del layers["maxpool"]
    return Encoder(layers, 512)


@torch.no_grad()
def start_shallow(resnet: Any) -> Any:
    """Set a new ResNet-18 up for a short run on small images. This is in neither paper.

    A deep network learns little in a few thousand steps. So this one starts like the pooled
    encoder, with one layer that learns fast, and then averages over the positions. Only its
    starting values are special: its state dict gives the same features in torchvision's network.
    """
    fast, slow = 0.4, 3.0  # before a BatchNorm, a filter c times as long learns 1 / c² as fast
    for block in chain(resnet.layer1, resnet.layer2, resnet.layer3, resnet.layer4):
        if block.downsample is None:
            block.bn2.weight.fill_(0.1)  # the shortcut carries the features
        else:
            block.downsample[1].weight.zero_()  # this shortcut would skip three positions of four
            nn.init.dirac_(block.conv2.weight).mul_(slow * 2**0.5)  # random filters are √2 long
            block.bn2.bias.fill_(1)  # so that the ReLU lets most values through

    resnet.layer2[0].conv1.weight.mul_(fast)
    for block in resnet.layer3[0], resnet.layer4[0]:
        centre = block.conv1.weight[:, :, 1:2, 1:2]
        block.conv1.weight.copy_(slow * centre)  # nine equal taps average the neighbours
        block.bn1.bias.fill_(1)

    for block in resnet.layer4:
        block.conv1, block.conv2 = _recast(block.conv1, LastConv), _recast(block.conv2, LastConv)
    return resnet


def _recast(conv: Any, kind: Any) -> Any:
    """The same convolution as another class. On the meta device it draws no weights of its own."""
    shape = conv.in_channels, conv.out_channels, conv.kernel_size, conv.stride, conv.padding
    new = kind(*shape, bias=False, device="meta")
    new.weight = conv.weight
    return new


class LastConv(nn.Conv2d):
    """A 3×3 convolution with a padding of 1, which skips the taps that meet only that padding.

    In the last stage, a 32-pixel image is down to one position, so eight taps of nine multiply
    zeros. A CPU would spend half of a training step on them.
    """

    def forward(self, input: Tensor) -> Tensor:
        height, width = input.shape[-2:]
        if max(height, width) > self.stride[0]:  # the output has several positions
            return super().forward(input)
        taps = self.weight[:, :, 1 : 1 + height, 1 : 1 + width]
        weight = taps.flatten(1).contiguous()  # strided ones have gone wrong on Apple GPUs
        return F.linear(input.flatten(-3), weight)[..., None, None]


# Each row builds a module from images to features. If it has a parameter `widths`, it gets them.
ENCODERS: dict[str, Callable[..., nn.Module]] = {
    "resnet18": lambda: resnet18(cifar_stem=False),
    "resnet18-cifar": lambda: resnet18(cifar_stem=True),
    "resnet18-shallow": lambda: start_shallow(resnet18(cifar_stem=False)),
    "small": small_encoder,
    "pooled": pooled_encoder,
    "pooled-fast": _fast_pooled_encoder,
}


def takes_widths(name: str) -> bool:
    if name not in ENCODERS:
        raise unknown("encoder", name, ENCODERS)
    return "widths" in inspect.signature(ENCODERS[name]).parameters


def build_encoder(name: str, widths: tuple[int, ...] = (), size: int = 32) -> Encoder:
    """A new encoder from the table, for images of `size` pixels. `.width` counts its features."""
    given = {"widths": widths or SMALL_WIDTHS} if takes_widths(name) else {}
    net = ENCODERS[name](**given)
    return net if isinstance(net, Encoder) else Adapter(net, size)


def mlp(before: int, hidden: int, after: int) -> Mixed:
    """A projector or a predictor."""
    return Mixed(
        nn.Linear(before, hidden, bias=False),
        nn.BatchNorm1d(hidden),
        nn.ReLU(inplace=True),
        nn.Linear(hidden, after),
    )


class _Classifier(nn.Sequential):
    """An encoder and a linear head."""

    image_size: int | None = None  # of the images that it was trained on, which `predict` checks


def new_classifier(
    encoder: nn.Module,
    size: int,
    classes: int,
    device: torch.device,
    seed: int = 0,
    precision: torch.dtype = torch.float32,
) -> nn.Sequential:
    """A float32 copy of the encoder, and then a new linear head."""
    original, encoder = encoder, copy_to(encoder, device).float()
    with evaluating(encoder):
        csghmc.check_copy(encoder, original, torch.zeros(2, 3, size, size, device=device))
    encoder = encoder if isinstance(encoder, Encoder) else Adapter(encoder, size)
    encoder.precision = precision
    width = feature_width(encoder, size)
    with seeded(torch.device("cpu"), "head", seed):
        head = nn.Linear(width, classes)  # any module will do here
    classifier = _Classifier(encoder, head.to(device))
    classifier.image_size = size
    return classifier


def with_linear_head(classifier: nn.Sequential, state: dict[str, Tensor]) -> nn.Sequential:
    """The classifier with this linear layer for its head, whatever `new_classifier` gave it."""
    classes, width = state["weight"].shape
    classifier[1] = nn.utils.skip_init(nn.Linear, width, classes, device=device_of(classifier))
    classifier[1].load_state_dict(state)
    return classifier.eval()


def each_encoder(encoder: Any) -> list[nn.Module]:
    """A model with folds has a list of encoders."""
    return list(encoder) if isinstance(encoder, nn.ModuleList) else [encoder]


def copy_to(module: nn.Module, device: torch.device) -> Any:
    module = copy.deepcopy(module).to(device)
    for part in module.modules():
        if isinstance(part, Encoder):
            part.place(device)
    return module


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Eval mode inside the block. Afterwards, each layer is back in the mode that it had."""
    modes = {layer: layer.training for layer in module.modules()}
    module.eval()
    try:
        yield
    finally:
        for layer, training in modes.items():
            layer.training = training


@torch.no_grad()
def feature_width(encoder: nn.Module, size: int) -> int:
    if any(hasattr(part, "after_step") for part in encoder.modules()):
        raise Refused("this is a whole model: pass its .encoder, or one that was sampled")
    with evaluating(encoder):
        images = torch.zeros(2, 3, size, size, device=device_of(encoder))
        return as_rows(encoder(images), 2).shape[1]


@torch.no_grad()
def _shrinks_to_a_stride(encoder: nn.Module, images: Tensor) -> bool:
    """Does some convolution's input shrink to about its stride?

    In bfloat16 on a CPU, torch 2.14 then returns garbage as the gradient of that convolution's
    weights. Only a side of 2 at a stride of 2 is known to be safe.
    """
    shapes = []  # each convolution's side and stride

    def note(conv: Any, inputs: tuple[Tensor, ...]) -> None:
        shapes.append((min(inputs[0].shape[-2:]), max(conv.stride)))

    with ExitStack() as hooks, evaluating(encoder):
        for conv in (layer for layer in encoder.modules() if isinstance(layer, nn.Conv2d)):
            hooks.enter_context(conv.register_forward_pre_hook(note))
        encoder.forward(images)
    return any(side < stride or side == stride > 2 for side, stride in shapes)


def as_rows(outputs: Any, n: int) -> Tensor:
    """[n, D] or [n, D, 1, 1] -> float32 [n, D]."""
    shape = list(outputs.shape) if isinstance(outputs, Tensor) else type(outputs).__name__
    if n == 1 and isinstance(outputs, Tensor) and outputs.dim() == 1:  # it ends with .squeeze()
        outputs = outputs[None]
    if not isinstance(outputs, Tensor) or outputs.shape[0] != n or set(outputs.shape[2:]) - {1}:
        raise Refused(
            f"a network must give one row [N, D] for each image, not {shape}. Wrap it in a module "
            "that picks a token, or that ends with nn.AdaptiveAvgPool2d(1) and nn.Flatten()."
        )
    return outputs.reshape(n, -1).float()
