"""Files that stay whole through a crash, a full disk or a second job, and are safe to open."""

import csv
import filecmp
import hashlib
import io
import itertools
import os
import shutil
import sys
import time
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from .errors import UserError, blamed_on

RENAME_SECONDS = 3.0
DELETE_IT = "Delete that file, and its work is done again."


def rename(source: Path, target: Path) -> None:
    """Windows refuses while a file is open. A virus scanner soon lets go, so keep trying."""
    deadline = time.monotonic() + RENAME_SECONDS
    while time.monotonic() < deadline:
        with suppress(PermissionError):
            source.replace(target)
            return
        time.sleep(0.1)
    raise UserError(
        f"cannot move {source} to {target}: another program may have it open. Close that, and "
        "run the same command again. Finished work is kept."
    )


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


def publish(out: Path, files: dict[str, bytes | Path], outdated: Iterable[str] = ()) -> None:
    """Put files into `out`. Whatever they replace or outdate first moves to out/reports/NNNN.

    A file may be given as a path, from which it is then moved.
    """
    if out.is_file():
        raise UserError(f"--out {out} is a file. Name a folder.")
    with locked(out / "reports"), scratch_folder(out / "._new") as scratch:
        for name, content in files.items():  # all are whole before any old one moves
            if isinstance(content, Path):
                rename(content, Path(scratch, name))
            else:
                write_atomically(Path(scratch, name), content)
        old = [name for name in {*files, *outdated} if (out / name).exists()]
        same, _, _ = filecmp.cmpfiles(out, scratch, old, shallow=False)
        if len(same) < len(old):  # an old report stays whole, but large files need no second copy
            same = [name for name in same if name.endswith((".pt", ".npy"))]
            folders = (out / f"reports/{number:04}" for number in itertools.count(1))
            archive = next(folder for folder in folders if not folder.exists())
            for name in sorted({*old} - {*same}):
                (archive / name).parent.mkdir(parents=True, exist_ok=True)
                rename(out / name, archive / name)
        for name in (name for name in files if name not in same):
            (out / name).parent.mkdir(exist_ok=True)
            rename(Path(scratch, name), out / name)


@contextmanager
def scratch_folder(path: Path) -> Iterator[Path]:
    """Not tempfile's, whose files stay private to their owner on Windows when they are moved."""
    with locked(path):
        shutil.rmtree(path, ignore_errors=True)  # a killed command may have left it
        path.mkdir()
        try:
            yield path
        finally:
            shutil.rmtree(path, ignore_errors=True)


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


def read_tensors(path: Path, advice: str = DELETE_IT) -> Any:
    """Load with `weights_only`, after the checksums, which torch writes but never verifies."""
    content = io.BytesIO(path.read_bytes())
    with blamed_on(path, advice):
        if zipfile.ZipFile(content).testzip():
            raise ValueError("it is damaged")
        content.seek(0)
        return torch.load(content, map_location="cpu", weights_only=True)


def as_bytes(content: Any) -> bytes:
    buffer = io.BytesIO()
    torch.save(content, buffer)
    return buffer.getvalue()


def as_csv(lines: Iterable[Iterable[Any]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows(lines)
    content = text.getvalue()  # Excel reads UTF-8 only after a byte-order mark
    return content.encode("ascii" if content.isascii() else "utf-8-sig", "backslashreplace")


def as_text(name: str) -> str:
    """A leading apostrophe keeps a spreadsheet from running a name as a formula."""
    risky = name.startswith(("\t", "\r")) or name.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{name}" if risky else name
