"""What a state dict misses: plain attributes, such as the count of steps in a schedule for τ.

A checkpoint may hold only tensors, numbers, text and Python's own containers. Anything else
is packed into those. What cannot be, such as a function, stays as your code has built it.
"""

import sys
from collections import deque
from enum import Enum
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .edits import is_library

TORCHS_OWN = {*vars(nn.Module()), "defaults", "state", "param_groups"}
AS_BUILT = {"packed": "as built"}


def pack_attributes(owner: Any, inside: tuple = ()) -> dict[str, Any]:
    """Of a layer, an optimiser or an object of yours. `inside` lists those that hold it."""
    names = [name for name in vars(owner) if name not in TORCHS_OWN and not name.endswith("_hooks")]
    return {name: pack(vars(owner)[name], (*inside, id(owner))) for name in names}


def pack(value: Any, inside: tuple = ()) -> Any:
    """An ordinary state dict comes back as it was."""
    if isinstance(value, np.generic):
        return value.item()
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Tensor):
        is_a_weight = value.requires_grad and value.is_leaf
        return AS_BUILT if is_a_weight else value.detach()
    if isinstance(value, dict):
        is_plain = all(isinstance(name, int | float | str) for name in value)
        return {pack(k): pack(item, inside) for k, item in value.items()} if is_plain else AS_BUILT
    if type(value) in (list, tuple, set):
        return type(value)(pack(item, inside) for item in value)
    if isinstance(value, deque):
        return {"packed": "deque", "items": pack([*value], inside), "most": value.maxlen}
    if isinstance(value, np.ndarray):
        return {"packed": "array", "items": torch.tensor(value)}
    if isinstance(value, torch.Generator):
        return {"packed": "generator", "items": value.get_state()}
    if isinstance(value, np.random.Generator):
        return {"packed": "NumPy's generator", "items": pack(value.bit_generator.state)}
    if _holds_your_state(value) and id(value) not in inside:
        return {"packed": "object", "items": pack_attributes(value, inside)}
    return AS_BUILT


def _holds_your_state(value: Any) -> bool:
    """A library's object, such as a logger, is left alone. Layers are saved by themselves."""
    if isinstance(value, SimpleNamespace | torch.optim.lr_scheduler.LRScheduler):
        return True
    module = type(value).__module__
    file = getattr(sys.modules.get(module), "__file__", None)
    is_yours = module == "__main__" or (file and not is_library(Path(file)))
    is_plain = hasattr(value, "__dict__") and not isinstance(value, nn.Module | Optimizer | Enum)
    return bool(is_yours) and is_plain and not module.startswith("ssl_harness")


def unpack_attributes(owner: Any, saved: dict[str, Any], device: torch.device) -> None:
    for name, value in saved.items():
        if not (isinstance(value, dict) and value.get("packed") == "as built"):
            vars(owner)[name] = unpack(value, vars(owner).get(name), device)


def unpack(saved: Any, built: Any, device: torch.device) -> Any:
    """`built` is what stands in its place now, if anything does."""
    match saved:
        case Tensor():
            return saved.to(built.device if isinstance(built, Tensor) else device)
        case {"packed": "deque", "items": items, "most": most}:
            return deque(unpack(items, None, device), most)
        case {"packed": "array", "items": items}:
            return items.numpy()
        case {"packed": "generator", "items": items}:
            built.set_state(items)
        case {"packed": "NumPy's generator", "items": items}:
            built.bit_generator.state = unpack(items, None, device)
        case {"packed": "object", "items": items} if built is not None:
            unpack_attributes(built, items, device)
        case {"packed": _}:
            pass
        case dict():
            now = built if isinstance(built, dict) else {}
            items = {name: unpack(item, now.get(name), device) for name, item in saved.items()}
            now.clear()
            now.update(items)
            return now
        case list() | tuple() | set():
            is_alike = isinstance(built, list | tuple) and len(built) == len(saved)
            pairs = zip(saved, built if is_alike else [None] * len(saved), strict=True)
            return type(saved)(unpack(item, old, device) for item, old in pairs)
        case _:
            return saved
    return built
