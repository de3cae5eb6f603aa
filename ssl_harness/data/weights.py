"""Reads saved encoders without running anything in them, and checks them key by key."""

import json
import pickle
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from ..errors import UserError, blamed_on
from ..networks import Encoder, build_encoder
from ..whitening import freeze_if_whitened
from .images import Note

SAMPLES = Path(__file__).with_name("samples.npz")  # format 1; it records how they were made
SAVE_IT = (
    "If you trust the file, open it with torch.load(FILE, weights_only=False), and torch.save only "
    "the tensors of the encoder that you want."
)
COUNTER = "num_batches_tracked"
State = dict[str, Tensor]
FIRST_LAYERS = ("conv0.weight",), ("conv1.weight", "layer1.0.conv1.weight")  # small; a ResNet
# What the prefix of a moving average has in it.
A_TARGET = r"target|momentum|teacher|(^|[._])(ema|k|key)([._]|$)"


def tensors_in(content: Any, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    """Every tensor of a checkpoint, however deep, under a name with dots."""
    if isinstance(content, Tensor):
        yield prefix[:-1], content
    content = dict(enumerate(content)) if isinstance(content, list | tuple) else content
    for name, inner in content.items() if isinstance(content, dict) else ():
        yield from tensors_in(inner, f"{prefix}{name}.")


def read_weights(path: Path) -> State:
    if not path.is_file():
        raise UserError(f"the weights file {path} does not exist.")
    with blamed_on(path, "It is damaged, or is not a plain state dict of tensors."):
        try:
            is_safe = path.suffix.lower() == ".safetensors"
            content = load_file(path) if is_safe else torch.load(path, "cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            if not (pickled := re.search(r"GLOBAL ([\w.]+)", str(error))):
                raise ValueError("no torch file") from None
            raise UserError(
                f"{path} is not a plain state dict: it holds the object {pickled[1]}, and loading "
                f"that could run code. {SAVE_IT}"
            ) from None
    return dict(tensors_in(content))


def under(prefix: str, state: State) -> State:
    return {name[len(prefix) :]: value for name, value in state.items() if name.startswith(prefix)}


def holding(state: State, keys: Sequence[str]) -> dict[str, State]:
    """Each prefix under which all these keys are found, with all that lies under it."""
    prefixes = [name[: -len(keys[0])] for name in state if f".{name}".endswith(f".{keys[0]}")]
    return {p: under(p, state) for p in prefixes if all(p + key in state for key in keys)}


def signature(state: State) -> tuple[float, ...]:
    """Enough of an encoder to tell it from another."""
    layers = [value for name, value in state.items() if "conv" in name] or state.values()
    return tuple(value.double().sum().item() for value in layers)


def _named(state: State, name: str) -> State:
    """A ResNet that was saved as a numbered nn.Sequential, under torchvision's names."""
    stages = sorted(holding(state, ["0.conv1.weight"]), key=lambda prefix: prefix.zfill(4))
    if stages[:1] == ["3."] and state["0.weight"].shape[-1] == 7:
        raise UserError(f"{name} has a 7x7 stem with no max-pool, which no encoder of ours has.")
    layers = {"0.": "conv1", "1.": "bn1"} | {p: f"layer{i}" for i, p in enumerate(stages, 1)}
    named = {f"{layers[p]}.{key}": value for p in layers for key, value in under(p, state).items()}
    return named if stages else {}


def find_encoder(state: State, name: str, own: nn.Module | None = None) -> tuple[State, str]:
    """The part of a checkpoint that is the encoder `own` or one of ours, and its prefix."""
    wanted = [key for key in own.state_dict() if not key.endswith(COUNTER)] if own else []
    found = holding(state, wanted) if wanted else {}
    for keys in () if found else FIRST_LAYERS:
        found |= holding(state, keys)
    if not found:
        stems = holding(state, ["0.weight", "1.running_mean"]).items()
        found = {prefix: named for prefix, part in stems if (named := _named(part, name))}
    online = [prefix for prefix in found if not re.search(A_TARGET, prefix.lower())] or [*found]
    if len({signature(found[prefix]) for prefix in online}) > 1:  # not one under two names
        listed = ", ".join(map(repr, online))
        raise UserError(f"{name} holds several encoders, under {listed}. {SAVE_IT}")
    return (found[online[0]], online[0]) if online else (state, "")


def check_weights(state: State, encoder: nn.Module, name: str) -> State:
    """Exactly the encoder's keys. Step counters may be absent.

    Heads such as `fc` are dropped. Layers that are named like the encoder's own are not.
    """

    def kind(key: str) -> str:
        return key.partition(".")[0].rstrip("0123456789")

    wanted = encoder.state_dict()
    kinds = set(map(kind, wanted))
    counters = {key: value for key, value in wanted.items() if key.endswith(COUNTER)}
    own = {key: value for key, value in state.items() if kind(key) in kinds}
    is_whole = wanted.keys() <= (counters | own).keys()  # if not, the others may be misspelt
    state = counters | (own if is_whole else state)
    missing = [key for key in wanted if key not in state]
    extra = [key for key in state if key not in wanted]
    misshapen = [key for key in wanted if key in state and state[key].shape != wanted[key].shape]
    problems = {"lacks": missing, "has the unknown": extra, "has another shape for": misshapen}
    found = [f"{verb} {', '.join(map(repr, keys[:2]))}" for verb, keys in problems.items() if keys]
    if found:
        raise UserError(f"{name} does not fit the encoder: it {'; it '.join(found)}.")
    if broken := [key for key, value in state.items() if not value.isfinite().all()]:
        raise UserError(f"{name} has values that are not finite, in '{broken[0]}'.")
    return state


def kind_of(state: State) -> tuple[str, tuple[int, ...]]:
    """The name and the widths of the encoder of ours that these weights are most like."""
    if "conv0.weight" not in state:
        small_stem = "conv1.weight" in state and state["conv1.weight"].shape[-1] == 3
        return "resnet18-cifar" if small_stem else "resnet18", ()
    count = sum(bool(re.fullmatch(r"conv\d+\.weight", name)) for name in state)
    widths = tuple(len(state.get(f"conv{i}.weight", [0])) for i in range(count))
    return "small" if "bn0.weight" in state else "pooled", widths


def weights_for(path: Path, encoder: nn.Module, note: Note) -> State:
    """The encoder's state dict, from wherever in the file it lies."""
    state, prefix = find_encoder(read_weights(path), str(path), encoder)
    if prefix:
        note(f"{path.name}: took the encoder under '{prefix}'")
    if kind_of(state)[0] == "resnet18-cifar":  # a state dict holds no strides and no pooling
        note(f"{path.name}: we assume a 3x3 stem of stride 1, with no max-pool")
    try:
        return check_weights(state, encoder, str(path))
    except UserError as error:
        if kind_of(state) == kind_of(encoder.state_dict()):
            raise
        raise UserError(f"{error} Without --encoder and --widths, the file decides.") from None


def load_encoder(path: str | Path) -> Encoder:
    """A saved encoder of any of our kinds, on the CPU and in eval mode."""
    encoder = build_encoder(*kind_of(find_encoder(read_weights(Path(path)), str(path))[0]))
    encoder.load_state_dict(weights_for(Path(path), encoder, lambda text: print(f"note: {text}")))
    freeze_if_whitened(encoder)
    return encoder.eval()


def load_samples() -> list[Encoder]:
    """Encoders of 32-pixel images, pre-trained on CIFAR-10 (Krizhevsky, 2009) without its labels.

    They are the ends of the last four cycles of `--preset long` at seed 0, the earliest first.
    """
    with np.load(SAMPLES) as file, torch.random.fork_rng([]):
        about = json.loads(str(file["about"]))
        encoders = [build_encoder(about["encoder"], tuple(about["widths"])) for _ in range(4)]
        for name in encoders[0].state_dict():
            values = file[name]  # [samples, ...]
            if f"{name}.unit" in file:  # whole units: the first sample, and then each one's change
                values = values.cumsum(axis=0) * file[f"{name}.unit"]
            for encoder, value in zip(encoders, torch.tensor(values), strict=True):
                encoder.state_dict()[name].copy_(value)
    for encoder in encoders:
        freeze_if_whitened(encoder.place(torch.device("cpu")).eval())
    return encoders
