"""The files under --out: pre-trainings with their encoders, and checkpoints of unfinished work."""

import copy
import io
import json
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import torch
from torch import Tensor, nn

from ..errors import UserError, blamed_on
from ..files import DELETE_IT, as_bytes, locked, read_tensors, write_atomically
from ..networks import copy_to
from .specs import Pretraining, Snapshot, describe, key

FORMAT = 1  # of each file
CHECKPOINT_SECONDS = 120.0  # between two writes of a checkpoint
LONG_EPOCH_SECONDS = 60.0  # a longer epoch is saved in parts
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


def read_pt(path: Path) -> Payload:
    return _read(path, read_tensors, FORMAT)


def write_pt(path: Path, content: Payload) -> None:
    write_atomically(path, as_bytes({"format": FORMAT} | content))


def read_export(path: Path) -> Payload:
    """A zip of an exported job's `files`. All else that is known of it lies there as JSON."""

    def load(path: Path) -> Payload:
        with ZipFile(path) as archive:
            files = {name: archive.read(name) for name in archive.namelist()}
        return json.loads(files.pop("about.json")) | {"files": files}

    return _read(path, load, FORMAT)


def write_export(path: Path, export: Payload) -> None:
    with ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr("about.json", json.dumps(export | {"format": FORMAT, "files": None}))
        for name, data in export["files"].items():
            archive.writestr(name, data)
    write_atomically(path, content.getvalue())


def all_of(environments: Iterable[Payload]) -> Payload:
    """Several environments as one, which lists every device and every version among them."""
    values: dict[str, set[str]] = {}
    for each in environments:
        for name, text in each.items():
            values.setdefault(name, set()).update(text.split("; "))
    return {name: "; ".join(sorted(found)) for name, found in values.items()}


class Checkpoint:
    """A training's last whole epoch. It is held in memory, and written now and then."""

    def __init__(self, path: Path) -> None:
        self.path, self.is_written = path, True
        self.state: Payload = read_pt(path)["content"] if path.exists() else {}
        self.held_at = self.written_at = time.monotonic()

    def is_due(self) -> bool:
        return time.monotonic() - self.held_at >= LONG_EPOCH_SECONDS

    def hold(self, state: Payload) -> None:
        self.state, self.is_written = copy.deepcopy(state), False
        self.held_at = time.monotonic()
        if self.held_at - self.written_at >= CHECKPOINT_SECONDS:
            self.write()

    def write(self) -> None:
        if not self.is_written:
            write_pt(self.path, {"content": self.state})
            self.written_at, self.is_written = time.monotonic(), True


@contextmanager
def checkpoints(pattern: Path) -> Iterator[Callable[[], Checkpoint]]:
    """Gives a function that opens the next checkpoint. Its number fills a {} in the file's name.

    Whatever stops the block, its last epoch is saved. If it ends well, they are all deleted.
    """
    paths: list[Path] = []
    current = None

    def open_next() -> Checkpoint:
        nonlocal current
        if current:
            current.write()
        paths.append(pattern.with_name(pattern.name.format(len(paths))))
        current = Checkpoint(paths[-1])
        return current

    try:
        yield open_next
    except BaseException:
        with suppress(Exception):  # the first error is the one to report
            if current:
                current.write()
        raise
    for path in paths:
        path.unlink(missing_ok=True)


class Store:
    """`work/` has a file for each pre-training, and `encoders/` a folder."""

    def __init__(self, root: Path) -> None:
        self.root, self.work = root, root / "work"

    def path(self, run: Pretraining) -> Path:
        return self.work / f"pretraining-{key(run)}.pt"

    def checkpoint_path(self, run: Pretraining) -> Path:
        return self.path(run).with_suffix(".checkpoint.pt")

    def encoder_paths(self, run: Pretraining) -> list[Path]:
        return [self.root / snapshot.file for snapshot in run.snapshots()]

    def tags_path(self, run: Pretraining) -> Path:
        return self.work / f"versions/pretraining-{key(replace(run, code=''))}.json"

    def read_tags(self, run: Pretraining) -> Payload:
        """The tags that its spec has `used`, the latest last. `ours` is the released code's.

        There is no file as long as only the released code has run it, whose tag is empty.
        """
        path = self.tags_path(run)
        return read_json(path) if path.exists() else {"ours": "", "used": [""]}

    def maker_path(self, tag: str) -> Path:
        return self.work / f"versions/maker-{key(tag)}.json"

    def read_maker(self, tag: str) -> Payload:
        """Who has made an edit's work, and at which settings. A release's work has no such file."""
        return read_json(self.maker_path(tag)) if self.maker_path(tag).exists() else {}

    def is_finished(self, run: Pretraining) -> bool:
        return all(file.exists() for file in (self.path(run), *self.encoder_paths(run)))

    def has_lost_a_file(self, run: Pretraining) -> bool:
        """Did it come to its end once, and is no longer whole?"""
        has_ended = self.path(run).exists() or self.encoder_paths(run)[0].exists()
        return has_ended and not self.is_finished(run) and not self.checkpoint_path(run).exists()

    def pretraining(
        self, run: Pretraining, train: Callable[[Checkpoint], Payload], environment: Payload
    ) -> Payload:
        """Its file: stored already, or awaited from another process, or trained now."""
        with locked(self.path(run)):
            if not self.is_finished(run):
                with checkpoints(self.checkpoint_path(run)) as open_checkpoint:
                    header = {"spec": describe(run), "environment": environment}
                    write_pt(self.path(run), header | {"content": train(open_checkpoint())})
        return read_pt(self.path(run))

    def save_encoder(self, snapshot: Snapshot, state: dict[str, Tensor]) -> None:
        """A plain state dict, for others to load. Its format and spec are in the file beside it."""
        path = self.root / snapshot.file
        write_json(path.with_name("run.json"), {"spec": describe(snapshot.run)})
        write_atomically(path, as_bytes({name: v.cpu().contiguous() for name, v in state.items()}))

    def load_encoder(self, snapshot: Snapshot, like: nn.Module) -> nn.Module:
        encoder = copy_to(like, torch.device("cpu")).eval()
        encoder.load_state_dict(read_tensors(self.root / snapshot.file))
        return encoder
