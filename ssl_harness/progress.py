"""Progress and time left: a bar in a terminal, and a line now and then in a log."""

import multiprocessing
import sys
import threading
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


def progress(items: Iterable, label: str, total: int | None = None, done: int = 0) -> Any:
    """`items` are what remains of `total` after `done`. Workers keep quiet."""
    pause, is_worker = 0.5 if sys.stderr.isatty() else 60, bool(multiprocessing.parent_process())
    if is_worker:  # tqdm's own lock is a semaphore, which a worker would leave behind
        tqdm.set_lock(threading.RLock())
    timing = {"delay": pause, "mininterval": pause, "maxinterval": 10 * pause}
    return tqdm(items, f"  {label}", total, initial=done, leave=False, disable=is_worker, **timing)


def say(text: str) -> None:
    """Print a line above the bar."""
    (tqdm.write if sys.stderr.isatty() else print)(text)
