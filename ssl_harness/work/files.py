"""Writing files so that a crash, a full disk or a second job leaves each one whole."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from ..errors import UserError

RENAME_SECONDS = 3.0


class InUse(UserError):
    """Windows cannot replace a file that another program has open."""


def rename(source: Path, target: Path) -> None:
    """Try for a moment, since a virus scanner soon lets go of a new file."""
    deadline = time.monotonic() + RENAME_SECONDS
    while True:
        try:
            source.replace(target)
            return
        except PermissionError:
            if time.monotonic() >= deadline:
                raise InUse(
                    f"cannot replace {target}: another program may have it open. Close that, and "
                    "run the same command again. Finished work is kept."
                ) from None
            time.sleep(0.1)


def write_atomically(path: Path, content: bytes) -> None:
    """The file ends up whole, or as it was. Hold a lock: the temporary name is always the same."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(path.name + ".part")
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
    Path(lock.lock_file).parent.mkdir(parents=True, exist_ok=True)
    try:
        lock.acquire(timeout=1)
    except Timeout:
        print(f"  waiting for another job to finish {path.name}", file=sys.stderr)
        lock.acquire(poll_interval=0.2)
    try:
        yield
    finally:
        lock.release()
