"""Finished and half-finished work under --out, filed by the key of its spec."""

import json
import math
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from torch import Tensor

from .. import released
from ..errors import UserError
from ..files import InUse, _fits, as_bytes, damaged, locked, read_tensors, write_atomically
from .specs import Member, Pretraining, describe, key

FORMAT = 1
CHECKPOINT_SECONDS = 120.0
WATCH_FILE = "watch.csv"
OUTPUTS = ("results.json", "report.md", "predictions.csv", "encoder.pt")
Payload = dict[str, Any]
_ROW = {"experiment": str, "method": str, "data": str, "seed": int}
_SHAPES: Payload = {  # by how a file's name begins, or its folder's: see files._fits
    "store": {"code": dict},
    "versions": (
        dict.fromkeys(("edits", "used", "adopted", "attempts"), dict),
        dict.fromkeys(("stages", "sources", "attempts"), dict),  # release 1.2's
    ),
    "results": {
        **_ROW,
        **{"rank": list, "pretrain_data": str, "encoder": str, "warnings": [str], "code?": dict},
        **{"settings": {"samples": int}, "origins": dict, "environment": {"device": str}},
        "rows": [_ROW | {"metric": str, "value": float | int}],
        "curves": [_ROW | {"kind": str}],
        "given?": [{"flag": str, "name": str, "contents": str}],
    },
}


def check_format(path: Path, content: Any, shape: Any = dict) -> Payload:
    if not _fits(content, {"format": int}):
        raise damaged(path)
    if content["format"] > FORMAT:
        raise UserError(
            f"{path} has format {content['format']}, and this version reads up to {FORMAT}. "
            "Upgrade Bayesiam, or choose another --out."
        )
    if not _fits(content, shape):
        raise damaged(path)
    return content


def write_tensors(path: Path, content: Any) -> None:
    write_atomically(path, as_bytes(content))


def read_json(path: Path) -> Payload:
    kind = "results" if path.parent.name.startswith("results-") else path.stem
    try:
        return check_format(path, json.loads(path.read_bytes()), _SHAPES.get(kind, dict))
    except ValueError:
        raise damaged(path) from None


def write_json(path: Path, content: Payload) -> None:
    text = json.dumps({"format": FORMAT} | content, indent=1, allow_nan=False)
    write_atomically(path, text.encode())


def frozen_copy(content: Any) -> Any:
    """A training state that training cannot change. It stays on its device, so nothing waits."""
    if isinstance(content, dict):
        return {name: frozen_copy(value) for name, value in content.items()}
    if isinstance(content, list):
        return [frozen_copy(value) for value in content]
    return content.detach().clone() if isinstance(content, Tensor) else content


class Store:
    """`work/` holds a file for each unit of work, `encoders/` a folder for each pre-training."""

    def __init__(self, root: Path) -> None:
        self.root, self.work = root, root / "work"
        self.held: dict[object, Payload] = {}  # the last epoch's state, while it is not on disk
        self.written: dict[object, float] = {}  # when work in hand was begun, or last saved
        self.on_epoch: Callable[[object, float], None] = lambda spec, epochs_done: None

    def open(self, idea_files: Iterable[Path] = (), versioned: bool = False) -> None:
        """Make sure that we can write here, and that doing so destroys nothing of the user's.

        A caller that does not keep versions of its work is warned if `idea_files` have changed.
        """
        marker = self.work / "store.json"
        code = released._idea_digests(marker, idea_files, versioned)
        try:
            foreign = [name for name in OUTPUTS if (self.root / name).exists()]
            if foreign and not marker.exists() and not any(self.work.glob("results-*")):
                raise UserError(
                    f"{self.root / foreign[0]} would be replaced. Choose another --out."
                )
            with locked(marker), tempfile.TemporaryFile(dir=self.root):
                if not marker.exists():
                    write_json(marker, {"code": code, "versioned": versioned})
        except OSError as error:
            raise UserError(f"cannot write to --out {self.root}: {error.strerror}.") from None
        read_json(marker)  # so that damage, or a newer format, shows now

    def path(self, spec: object) -> Path:
        return self.work / f"{type(spec).__name__.lower()}-{key(spec)}.pt"

    def checkpoint_path(self, spec: object) -> Path:
        return self.path(spec).with_suffix(".checkpoint.pt")

    def encoder_path(self, member: Member) -> Path:
        run = member.run
        folder = f"{run.objective.lower()}-{run.rule}-seed{run.seed}-{key(run)}"
        back = f"-back{member.back}" if member.back else ""
        fold = f"-fold{member.fold}" if run.folds > 1 else ""
        return self.root / "encoders" / folder / f"cycle{member.cycle}{back}{fold}.pt"

    def done(self, spec: object) -> bool:
        members = spec.members() if isinstance(spec, Pretraining) else []
        return self.path(spec).exists() and all(self.encoder_path(m).exists() for m in members)

    def verify(self, spec: object) -> None:
        """Read all that is stored for `spec`, so that damage shows before any training."""
        if self.path(spec).exists():
            self.load(self.path(spec))
        self.resume(spec)
        for member in spec.members() if isinstance(spec, Pretraining) else []:
            if self.encoder_path(member).exists():
                self.load_encoder(member)

    def load(self, path: Path) -> Payload:
        return check_format(path, read_tensors(path), {"content": dict})["content"]

    def save(self, path: Path, spec: object, content: Payload) -> None:
        write_tensors(path, {"format": FORMAT, "spec": describe(spec), "content": content})

    def once(self, spec: object, compute: Callable[[], Payload]) -> Payload:
        """The result of `spec`: stored, or awaited from another job, or computed and stored."""
        with locked(self.path(spec)):
            if not self.done(spec):
                with self.in_hand(spec):
                    self.save(self.path(spec), spec, compute())
            self.checkpoint_path(spec).unlink(missing_ok=True)
            return self.load(self.path(spec))

    @contextmanager
    def in_hand(self, spec: object) -> Iterator[None]:
        """Whatever stops the work in this block, its last whole epoch is saved if it can be."""
        self.written[spec] = time.monotonic()
        try:
            yield
        except BaseException:
            if spec in self.held:
                with suppress(Exception):  # the first error is the one to report
                    self.checkpoint(spec, self.held[spec])
            raise
        finally:
            self.held.pop(spec, None)
            del self.written[spec]

    def end_epoch(self, spec: object, content: Payload, epochs_done: float) -> None:
        """Hold a training's state in memory, and write it as a checkpoint now and then."""
        self.held[spec] = frozen_copy(content)
        if time.monotonic() - self.written.get(spec, -math.inf) >= CHECKPOINT_SECONDS:
            with suppress(InUse):  # the next epoch tries again
                self.checkpoint(spec, self.held[spec])
                del self.held[spec]
                if spec in self.written:
                    self.written[spec] = time.monotonic()
        self.on_epoch(spec, epochs_done)

    def checkpoint(self, spec: object, content: Payload) -> None:
        self.save(self.checkpoint_path(spec), spec, content)

    def resume(self, spec: object) -> Payload | None:
        try:
            return self.load(self.checkpoint_path(spec))
        except FileNotFoundError:  # none yet, or another job has just finished the work
            return None

    def save_encoder(self, member: Member, state: dict[str, Tensor]) -> None:
        """A plain state dict, for others to load. Its format and spec are in the file beside it."""
        path = self.encoder_path(member)
        write_json(path.with_name("run.json"), {"spec": describe(member.run)})
        write_tensors(path, {name: value.cpu().contiguous() for name, value in state.items()})

    def load_encoder(self, member: Member) -> dict[str, Tensor]:
        return read_tensors(self.encoder_path(member))
