"""Finished and half-finished work under --out, filed by the key of its spec."""

import copy
import json
import secrets
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from ..device import environment
from ..errors import UserError, blamed_on
from ..files import DELETE_IT, as_bytes, locked, read_tensors, write_atomically
from ..networks import copy_to
from .edits import Code
from .specs import Member, describe, key

FORMAT, LAYOUT = 1, 2  # of each file; of the whole store, which work/store.json states
CHECKPOINT_SECONDS, LONG_EPOCH_SECONDS = 120.0, 60.0  # a long epoch is saved in parts
TRAINED = "pretraining", "rate", "finetuning", "probe"
Payload = dict[str, Any]
_RUNNING: ContextVar[Any] = ContextVar("job")
_ORIGINS: WeakKeyDictionary[nn.Module, tuple[Any, str]] = WeakKeyDictionary()


class NotStored(Exception):
    """Another command's job would have to train."""


def running(job: Any = None) -> Any:
    """The job in hand, after making it so if one is given."""
    if job:
        _RUNNING.set(job)
    return _RUNNING.get()


def mark(network: Any, spec: Any) -> Any:
    _ORIGINS[network] = spec, Code(network).contents
    return network


def origin(network: nn.Module) -> Any:
    """The spec of a stored network. One that the caller has made or changed has its contents."""
    (spec, then), now = _ORIGINS.get(network, (None, "")), Code(network).contents
    return spec if now == then else {"contents": now}


def _checked(path: Path, read: Callable[[Path], Any], newest: int = FORMAT) -> Payload:
    with blamed_on(path, DELETE_IT):
        if (content := read(path))["format"] > newest:
            raise UserError(f"{path} has format {content['format']}. Upgrade Bayesiam to read it.")
    return content


def read_json(path: Path, newest: int = FORMAT) -> Payload:
    return _checked(path, lambda path: json.loads(path.read_bytes()), newest)


def write_json(path: Path, content: Payload) -> None:
    text = json.dumps({"format": FORMAT} | content, indent=1, allow_nan=False)
    write_atomically(path, text.encode())


def read_stage(path: Path) -> Payload:
    return _checked(path, read_tensors)


class Checkpoint:
    """A training's last whole epoch. It is held in memory, and written now and then."""

    def __init__(self, path: Path, header: Payload) -> None:
        self.path, self.header, self.written = path, header, time.monotonic()
        self.state: Payload = read_stage(path)["content"] if path.exists() else {}
        self.held = self.written

    def is_due(self) -> bool:
        return time.monotonic() - self.held >= LONG_EPOCH_SECONDS

    def hold(self, state: Payload) -> None:
        self.state, self.held = copy.deepcopy(state), time.monotonic()
        if self.held - self.written >= CHECKPOINT_SECONDS:
            self.write()

    def write(self) -> None:
        write_atomically(self.path, as_bytes(self.header | {"content": self.state}))
        self.written = time.monotonic()


class Store:
    """`work/` holds a file for each stage, and `encoders/` a folder for each pre-training."""

    def __init__(self, root: Path, group: str = "", adopt: bool = False) -> None:
        self.root, self.work, self.group, self.adopt = root, root / "work", group, adopt
        self.token, self.retrain = "", False  # see `begin`
        self.is_replaying = False  # for another command's job: nothing is trained
        self.versions: dict[str, str] = {}
        self.yours: dict[str, Code] = {}
        self.has_noted = False

    def begin(self, command: str, retrain: bool) -> Path:
        """Give the command a token of its own, or the one that it had when it was stopped.

        Returns the file that holds the token. Deleting that ends the command.
        """
        with locked(marker := self.work / f"unfinished/{command}.json"):
            if retrain or not marker.exists():
                write_json(marker, {"token": secrets.token_hex(3), "retrain": retrain})
            else:
                print("note: this command was stopped, and goes on. --retrain would start afresh.")
            begun = read_json(marker)
        self.token, self.retrain = begun["token"], begun["retrain"]
        self.adopt &= not self.retrain
        return marker

    def note(self, cause: str) -> None:
        """Say once what will be run again, and how to avoid that."""
        if not (self.has_noted or self.adopt or self.is_replaying):
            print(f"note: {cause}, so that and what follows runs every time. --adopt reuses it.")
        self.has_noted = True

    def __getstate__(self) -> Payload:
        return vars(self) | {"yours": {}}  # a worker finds its own

    def version(self, code: Code, *context: Any) -> str:
        """Empty for our code. For yours, a hash of it and of what else it may depend on."""
        if not code.yours:
            return ""
        self.yours[code.statements] = code
        return key([self.versions.setdefault(code.contents, code.contents), repr(context)])[:8]

    def first_version(self, code: Code) -> str:
        """A hash of your code as the command found it, whatever values it has changed since."""
        return self.versions.setdefault(code.statements, code.contents)[:8] if code.yours else ""

    @contextmanager
    def unedited(self) -> Iterator[None]:
        """Your code may keep a counter. What it does to itself in this block is no edit."""
        before = {code: code.as_it_is_now().contents for code in self.yours.values()}
        yield
        for code, then in before.items():
            self.versions[code.as_it_is_now().contents] = self.versions.get(then, then)

    def labelled(self, kind: str, spec: Payload, version: str) -> Payload:
        """The spec with its `code`, which tells apart results that are alike in all else.

        Our code has none, or the token of the last --retrain. Yours has its version and the
        command's token, so no other command finds its work, except by --adopt. A file in
        work/versions/ lists the labels that a spec has had.
        """

        def under(label: str) -> Payload:
            return spec | {"code": label} if label else spec

        def is_begun(label: str) -> bool:
            return any(self.work.glob(f"{kind}-{key(under(label))}.*pt"))

        with locked(path := self.record_path(kind, spec)):
            before: Payload = read_json(path) if path.exists() else {"ours": "", "used": [""]}
            ours, used = before["ours"], before["used"]
            if self.retrain and kind == "pretraining" and not (version or self.is_replaying):
                ours = f"+{self.token}"
            label = f"{version}-{self.group[:4]}-{self.token}" if version else ours
            if (self.adopt or self.is_replaying) and not is_begun(label):
                own, label = label, self.adopted(version, [*filter(is_begun, used)], label)
                if label != own and not label.startswith(f"{version}-"):
                    running().about["adopted"] = True  # other code has made it
            after = {"ours": ours, "used": [*(old for old in used if old != label), label]}
            if not self.is_replaying and after["used"] != used:
                write_json(path, after)
        return under(label)

    def adopted(self, version: str, labels: list[str], otherwise: str) -> str:
        """The same code's work is preferred, then that with the same settings, then the latest."""
        if self.is_replaying:
            labels = [label for label in labels if label.startswith(f"{version}-")]
        elif not version:  # our code takes only an earlier release's, which may be its own
            labels = [label for label in labels if "-" not in label]

        def merit(label: str) -> tuple[bool, bool]:
            is_for_these_settings = "-" not in label or f"-{self.group[:4]}-" in label
            return label.startswith(f"{version}-"), is_for_these_settings

        return max(reversed(labels), key=merit, default=otherwise)

    def path(self, kind: str, spec: Any) -> Path:
        return self.work / f"{kind}-{key(spec)}.pt"

    def record_path(self, kind: str, spec: Any) -> Path:
        return self.work / f"versions/{kind}-{key(spec)}.json"

    def once(
        self,
        kind: str,
        spec: Payload,
        compute: Callable[[Checkpoint], Payload],
        more: Iterable = (),
    ) -> Payload:
        """A stage's result: stored, or awaited from another process, or computed and stored.

        `more` are further files that it writes. Whatever stops it, its last epoch is saved.
        """
        path, job = self.path(kind, spec), running()
        header = {"format": FORMAT, "spec": spec, "environment": environment(job.device)}
        with locked(path):
            if not all(file.exists() for file in (path, *more)):
                if self.is_replaying and kind in TRAINED:
                    raise NotStored
                checkpoint = Checkpoint(path.with_suffix(".checkpoint.pt"), header)
                try:
                    with self.unedited():
                        write_atomically(path, as_bytes(header | {"content": compute(checkpoint)}))
                except BaseException:
                    if checkpoint.state:
                        with suppress(Exception):  # the first error is the one to report
                            checkpoint.write()
                    raise
            path.with_suffix(".checkpoint.pt").unlink(missing_ok=True)
        stored = read_stage(path)
        where = stored.get("environment") or read_json(self.work / "store.json", LAYOUT)["earlier"]
        job.environments += [where] * (where not in job.environments)
        return stored["content"]

    def save_encoder(self, member: Member, state: dict[str, Tensor]) -> None:
        """A plain state dict, for others to load. Its format and spec are in the file beside it."""
        path = self.root / member.file
        write_json(path.with_name("run.json"), {"spec": describe(member.run)})
        write_atomically(path, as_bytes({name: v.cpu().contiguous() for name, v in state.items()}))

    def load_encoder(self, member: Member, like: nn.Module) -> nn.Module:
        encoder = copy_to(like, torch.device("cpu")).eval()
        encoder.load_state_dict(read_tensors(self.root / member.file))
        return encoder
