"""Progress and time left: a bar in a terminal, and a plain line now and then in a log."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from tqdm import tqdm

T = TypeVar("T")
LOG_SECONDS, STATUS_SECONDS = 20.0, 0.5
WITH_STATUS = "{l_bar}{bar}| {remaining} left{postfix}"  # so that it fits a narrow terminal


def progress(
    items: Iterable[T],
    label: str,
    total: int,
    done: int = 0,
    size: Callable[[T], int] | None = None,
    status: Callable[[], str] | None = None,
) -> Iterator[T]:
    """Yield `items`, which are what remains of `total` after `done`. `size` counts their bytes.

    `status` may have to wait for a GPU, so it is asked only now and then.
    """
    start = shown = time.monotonic()
    if sys.stderr.isatty():
        style: dict[str, Any] = {"unit": "B", "unit_scale": True} if size else {}
        style |= {"bar_format": WITH_STATUS} if status else {}
        with tqdm(None, f"  {label}", total, initial=done, leave=False, delay=0.5, **style) as bar:
            for item in items:
                yield item
                if status and (now := time.monotonic()) - shown >= STATUS_SECONDS:
                    bar.set_postfix_str(status(), refresh=False)
                    shown = now
                bar.update(size(item) if size else 1)
        return
    pause, count = LOG_SECONDS, 0
    for item in items:
        yield item
        count += size(item) if size else 1
        if (now := time.monotonic()) - shown >= pause and count:
            left = tqdm.format_interval((now - start) / count * max(total - done - count, 0))
            line = f"  {label}: {(done + count) / total:.0%}, {left} left"
            print(line + (f", {status()}" if status else ""), file=sys.stderr)
            shown, pause = now, max(LOG_SECONDS, (now - start) / 4)  # a day's work: some 40 lines
