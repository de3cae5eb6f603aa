"""Progress and time left: a bar in a terminal, and a plain line now and then in a log."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")
LOG_SECONDS = 20.0


def progress(
    items: Iterable[T],
    label: str,
    total: int,
    done: int = 0,
    size: Callable[[T], int] | None = None,
) -> Iterator[T]:
    """Yield `items`, which are what remains of `total` after `done`. `size` counts their bytes."""
    if sys.stderr.isatty():
        units = {"unit": "B", "unit_scale": True} if size else {}
        with tqdm(None, f"  {label}", total, initial=done, leave=False, delay=0.5, **units) as bar:
            for item in items:
                yield item
                bar.update(size(item) if size else 1)
        return
    start = shown = time.monotonic()
    pause, count = LOG_SECONDS, 0
    for item in items:
        yield item
        count += size(item) if size else 1
        if (now := time.monotonic()) - shown >= pause and count:
            left = tqdm.format_interval((now - start) / count * max(total - done - count, 0))
            print(f"  {label}: {(done + count) / total:.0%}, {left} left", file=sys.stderr)
            shown, pause = now, max(LOG_SECONDS, (now - start) / 4)  # a day's work: some 40 lines
