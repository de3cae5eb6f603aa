"""Files that stay whole through a crash, a full disk or a second job, and are safe to open."""

import hashlib
import io
import os
import sys
import time
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from .errors import UserError, raise_if_out_of_memory

RENAME_SECONDS = 3.0


class InUse(UserError):
    """Windows cannot replace a file that another program has open."""


def rename(source: Path, target: Path) -> None:
    """Try for a moment, since a virus scanner soon lets go of a new file."""
    deadline = time.monotonic() + RENAME_SECONDS
    while True:
        with suppress(PermissionError):
            source.replace(target)
            return
        if time.monotonic() >= deadline:
            raise InUse(
                f"cannot replace {target}: another program may have it open. Close that, and "
                "run the same command again. Finished work is kept."
            )
        time.sleep(0.1)


def write_atomically(path: Path, content: bytes) -> None:
    """The file ends up whole, or as it was. Hold a lock: the temporary name is always the same."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.part")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        rename(partial, path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        with suppress(PermissionError):
            partial.unlink(missing_ok=True)


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """One process at a time works on `path`. The system frees the lock of one that dies."""
    lock = FileLock(path.parent / ".locks" / path.name)
    try:
        held = lock.acquire(timeout=1)
    except Timeout:
        print(f"  waiting for another job to finish {path.name}", file=sys.stderr)
        held = lock.acquire(poll_interval=0.2)
    with held:
        yield


def digest_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def damaged(path: Path) -> UserError:
    return UserError(f"{path} is damaged. Delete that file, and its work is done again.")


def _fits(value: Any, shape: Any) -> bool:
    """A shape is a type, a range, a tuple of choices, or a list or dictionary of shapes.

    A key that ends with "?" may be absent.
    """
    if isinstance(shape, dict) and isinstance(value, dict):
        needed = {key: key.rstrip("?") for key in shape if key[-1] != "?" or key[:-1] in value}
        return all(name in value and _fits(value[name], shape[key]) for key, name in needed.items())
    if isinstance(shape, list):
        return isinstance(value, list | tuple) and all(_fits(item, shape[0]) for item in value)
    if isinstance(shape, tuple):
        return any(_fits(value, each) for each in shape)
    if isinstance(shape, range):
        return isinstance(value, int) and value in shape
    return not isinstance(shape, dict) and isinstance(value, shape)


def read_tensors(path: Path) -> Any:
    """Load with `weights_only`, after the checksums, which torch writes but never verifies."""
    content = io.BytesIO(path.read_bytes())
    try:
        if zipfile.ZipFile(content).testzip() is None:
            content.seek(0)
            return torch.load(content, map_location="cpu", weights_only=True)
    except Exception as error:  # a broken archive raises errors of many kinds
        raise_if_out_of_memory(error)
    raise damaged(path)


def as_bytes(content: Any) -> bytes:
    buffer = io.BytesIO()
    torch.save(content, buffer)
    return buffer.getvalue()


def as_text(name: str) -> str:
    """A leading apostrophe keeps a spreadsheet from running a name as a formula."""
    risky = name.startswith(("\t", "\r")) or name.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{name}" if risky else name
