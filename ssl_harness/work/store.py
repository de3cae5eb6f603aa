"""The files under --out: finished and half-finished work, each filed by the key of its spec."""

import copy
import json
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import UserError, blamed_on
from ..files import DELETE_IT, as_bytes, locked, read_tensors, write_atomically
from ..networks import copy_to
from .specs import Pretraining, Snapshot, describe, key

FORMAT = 1  # of each file
CHECKPOINT_SECONDS = 120.0  # between two writes of a checkpoint
LONG_EPOCH_SECONDS = 60.0  # a longer epoch is saved in parts
TRAINING = "pretraining", "rate", "finetuning", "probe", "choice", "head"  # the stages that train
Payload = dict[str, Any]


def _read(path: Path, load: Callable[[Path], Any], newest_format: int) -> Payload:
    with blamed_on(path, DELETE_IT):
        content = load(path)
        if content["format"] > newest_format:
            raise UserError(f"{path} has format {content['format']}. Upgrade Bayesiam to read it.")
    return content


def read_json(path: Path, newest_format: int = FORMAT) -> Payload:
    return _read(path, lambda path: json.loads(path.read_bytes()), newest_format)


def write_json(path: Path, content: Payload) -> None:
    text = json.dumps({"format": FORMAT} | content, indent=1, allow_nan=False)
    write_atomically(path, text.encode())


def read_stage(path: Path) -> Payload:
    """It holds the `format`, the `spec`, the `environment` that computed it, and the `content`."""
    return _read(path, read_tensors, FORMAT)


class Checkpoint:
    """A training's last whole epoch. It is held in memory, and written now and then."""

    def __init__(self, path: Path, header: Payload) -> None:
        self.path, self.header = path, header
        self.state: Payload = read_stage(path)["content"] if path.exists() else {}
        self.held_at = self.written_at = time.monotonic()

    def is_due(self) -> bool:
        return time.monotonic() - self.held_at >= LONG_EPOCH_SECONDS

    def hold(self, state: Payload) -> None:
        self.state = copy.deepcopy(state)
        self.held_at = time.monotonic()
        if self.held_at - self.written_at >= CHECKPOINT_SECONDS:
            self.write()

    def write(self) -> None:
        write_atomically(self.path, as_bytes(self.header | {"content": self.state}))
        self.written_at = time.monotonic()


class Store:
    """`work/` holds a file for each stage, and `encoders/` a folder for each pre-training.

    A stage is one pre-training, fine-tuning or probe, or one classifier's outputs for some images.
    """

    def __init__(self, root: Path) -> None:
        self.root, self.work = root, root / "work"

    def path(self, kind: str, spec: Payload) -> Path:
        return self.work / f"{kind}-{key(spec)}.pt"

    def checkpoint_path(self, kind: str, spec: Payload) -> Path:
        return self.path(kind, spec).with_suffix(".checkpoint.pt")

    def encoder_paths(self, kind: str, spec: Payload) -> list[Path]:
        snapshots = Pretraining(**spec).snapshots() if kind == "pretraining" else []
        return [self.root / snapshot.file for snapshot in snapshots]

    def versions_path(self, kind: str, spec: Payload) -> Path:
        """A fine-tuning's further draws share the file of its first."""
        shared = {name: value for name, value in spec.items() if name != "draw"}
        return self.work / f"versions/{kind}-{key(shared)}.json"

    def read_versions(self, kind: str, spec: Payload) -> Payload:
        """The tags that the spec has `used`, the latest last. `ours` is the released code's.

        There is no file as long as only the released code has run it, whose tag is empty.
        """
        path = self.versions_path(kind, spec)
        return read_json(path) if path.exists() else {"ours": "", "used": [""]}

    def is_finished(self, kind: str, spec: Payload) -> bool:
        files = [self.path(kind, spec), *self.encoder_paths(kind, spec)]
        return all(file.exists() for file in files)

    def once(
        self, kind: str, spec: Payload, compute: Callable[[Checkpoint], Payload], environment: Any
    ) -> Payload:
        """A stage's file: stored already, or awaited from another process, or computed now."""
        path = self.path(kind, spec)
        header = {"format": FORMAT, "spec": spec, "environment": environment}
        with locked(path):
            if not self.is_finished(kind, spec):
                checkpoint = Checkpoint(self.checkpoint_path(kind, spec), header)
                try:
                    write_atomically(path, as_bytes(header | {"content": compute(checkpoint)}))
                except BaseException:  # whatever stops it, its last epoch is saved
                    if checkpoint.state:
                        with suppress(Exception):  # the first error is the one to report
                            checkpoint.write()
                    raise
            self.checkpoint_path(kind, spec).unlink(missing_ok=True)
        return read_stage(path)

    def copy_unfinished(self, kind: str, spec: Payload, new_spec: Payload) -> None:
        """Its checkpoint and its encoders so far, so that it can go on under another tag."""
        if spec == new_spec:
            return
        pairs = zip(self.encoder_paths(kind, spec), self.encoder_paths(kind, new_spec), strict=True)
        checkpoints = self.checkpoint_path(kind, spec), self.checkpoint_path(kind, new_spec)
        for source, target in *pairs, checkpoints:
            if source.exists():
                write_atomically(target, source.read_bytes())

    def save_encoder(self, snapshot: Snapshot, state: dict[str, Tensor]) -> None:
        """A plain state dict, for others to load. Its format and spec are in the file beside it."""
        path = self.root / snapshot.file
        write_json(path.with_name("run.json"), {"spec": describe(snapshot.run)})
        write_atomically(path, as_bytes({name: v.cpu().contiguous() for name, v in state.items()}))

    def load_encoder(self, snapshot: Snapshot, like: nn.Module) -> nn.Module:
        encoder = copy_to(like, torch.device("cpu")).eval()
        encoder.load_state_dict(read_tensors(self.root / snapshot.file))
        return encoder
