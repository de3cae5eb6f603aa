"""Reads a user's weights file without running anything in it, and checks it key by key."""

import json
from pathlib import Path

import torch
from torch import Tensor, nn

from ..errors import UserError, raise_if_out_of_memory
from ..networks import Encoder, build_encoder
from ..whitening import freeze_if_whitened

DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "I64": torch.int64}


def read_safetensors(content: bytes) -> dict[str, Tensor]:
    """The format: a header's length in 8 bytes, the header in JSON, then the raw values."""
    start = 8 + int.from_bytes(content[:8], "little")
    state = {}
    for name, entry in json.loads(content[8:start]).items():
        if name != "__metadata__":
            first, last = entry["data_offsets"]
            raw = bytearray(content[start + first : start + last])
            state[name] = torch.frombuffer(raw, dtype=DTYPES[entry["dtype"]]).view(entry["shape"])
    return state


def read_weights(path: Path) -> dict[str, Tensor]:
    if not path.is_file():
        raise UserError(f"the weights file {path} does not exist.")
    try:
        if path.suffix == ".safetensors":
            state = read_safetensors(path.read_bytes())
        else:
            state = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a broken file raises errors of many kinds
        raise_if_out_of_memory(error)
        state = None
    if not isinstance(state, dict) or not all(isinstance(v, Tensor) for v in state.values()):
        raise UserError(f"{path} is damaged, or is not a plain state dict of tensors.")
    return state


def check_weights(state: dict[str, Tensor], encoder: nn.Module, name: str) -> dict[str, Tensor]:
    """Exactly the encoder's keys. A classifier (`fc`) is dropped; step counters may be absent."""
    wanted = encoder.state_dict()
    counters = {key: value for key, value in wanted.items() if key.endswith("num_batches_tracked")}
    state = counters | {k: value for k, value in state.items() if k not in ("fc.weight", "fc.bias")}
    problems = {
        "lacks": [key for key in wanted if key not in state],
        "has the unknown": [key for key in state if key not in wanted],
        "has another shape for": [
            k for k in wanted if k in state and state[k].shape != wanted[k].shape
        ],
    }
    found = [
        f"{problem} {', '.join(map(repr, keys[:2]))}" for problem, keys in problems.items() if keys
    ]
    if found:
        raise UserError(f"{name} does not fit the encoder: it {'; it '.join(found)}.")
    return state


def kind_of(state: dict[str, Tensor]) -> tuple[str, tuple[int, ...]]:
    """The name and the widths of the encoder of ours that these weights are most like."""
    if "conv0.weight" not in state:
        small_stem = "conv1.weight" in state and state["conv1.weight"].shape[-1] == 3
        return "resnet18-cifar" if small_stem else "resnet18", ()
    count = sum(name.startswith("conv") for name in state)
    widths = tuple(len(state.get(f"conv{i}.weight", [0])) for i in range(count))
    return "small" if "bn0.weight" in state else "pooled", widths


def load_encoder(path: str | Path) -> Encoder:
    """A saved encoder of any of our kinds, on the CPU and in eval mode."""
    state = read_weights(Path(path))
    encoder = build_encoder(*kind_of(state))
    encoder.load_state_dict(check_weights(state, encoder, str(path)))
    freeze_if_whitened(encoder)
    return encoder.eval()
