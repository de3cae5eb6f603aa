"""Progress and time left: a bar in a terminal, and a plain line now and then in a log."""

import sys
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")
LOG_SECONDS = 20.0


def progress(items: Iterable[T], label: str, total: int, done: int = 0) -> Iterator[T]:
    """Yield `items`, which are what remains of `total` after `done`."""
    if sys.stderr.isatty():
        yield from tqdm(items, f"  {label}", total, initial=done, leave=False, delay=0.5)
        return
    start = shown = time.monotonic()
    pause = LOG_SECONDS
    for count, item in enumerate(items, 1):
        yield item
        if (now := time.monotonic()) - shown >= pause:
            left = tqdm.format_interval((now - start) / count * (total - done - count))
            print(f"  {label}: {(done + count) / total:.0%}, {left} left", file=sys.stderr)
            shown, pause = now, max(LOG_SECONDS, (now - start) / 4)  # a day's work: some 40 lines
