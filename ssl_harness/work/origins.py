"""How a spec names a network: by the stage that made it, or by its contents if you changed it."""

import inspect
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import nn

from ..data.images import fingerprint
from .specs import key

# For each network that a stage has returned: its spec, and the hash of its contents at that time.
_RETURNED: WeakKeyDictionary[nn.Module, tuple[Any, str]] = WeakKeyDictionary()


def mark(network: nn.Module, spec: Any) -> Any:
    """Remember which stage has made the network, and return it."""
    _RETURNED[network] = spec, _hash_of(network)
    return network


def origin(network: nn.Module) -> Any:
    spec, earlier_hash = _RETURNED.get(network, (None, ""))
    current_hash = _hash_of(network)
    return spec if current_hash == earlier_hash else {"contents": current_hash}


def _hash_of(network: nn.Module) -> str:
    return key(_contents(network, inside=()))


def _contents(value: Any, inside: tuple[int, ...]) -> Any:
    """Layers, weights, attributes and hooks, as plain data. The code of a class is in the tag."""
    if value is None or isinstance(value, str | int | float):
        return value
    if id(value) in inside:  # it refers back to what holds it
        return "itself"
    contents = partial(_contents, inside=(*inside, id(value)))
    if isinstance(value, torch.Tensor | np.ndarray):
        tensor = torch.as_tensor(value)
        raw = tensor.detach().cpu().reshape(-1).view(torch.uint8)
        return [*tensor.shape, str(tensor.dtype), tensor.requires_grad, fingerprint(raw, None)]
    if isinstance(value, dict):  # torch numbers its hooks as they come, which says nothing
        return [[isinstance(name, str) and name, contents(item)] for name, item in value.items()]
    if isinstance(value, list | tuple):
        return [*map(contents, value)]
    if isinstance(value, set):
        return sorted(map(repr, value))
    if isinstance(value, partial):
        return contents([value.func, value.args, value.keywords])
    if inspect.isfunction(value):
        captured = inspect.getclosurevars(value).nonlocals
        return [value.__qualname__, contents([value.__defaults__, captured])]
    if hasattr(value, "__qualname__") or inspect.ismodule(value):  # a class, or one of torch's
        return value.__name__
    return [type(value).__name__, contents(getattr(value, "__dict__", None) or repr(value))]
