"""Jobs in several processes of one thread each. They share nothing but the store.

A worker is spawned, which is the one way that works on every system and with a GPU. It reads the
files anew, so a program's changes in memory would not reach it: only the command has workers.
"""

import _thread
import multiprocessing
import os
import pickle
import signal
import sys
import threading
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, as_completed
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import torch

from ..data.images import memory_limit
from ..device import prepare
from ..errors import KEPT, UserError
from ..options.cli import Request

WORKER_BYTES = 1_200_000_000  # one takes up to 1.0 GB in a quick run
_worker: dict[str, Any] = {}
_busy = threading.Lock()


def count_for(request: Request, jobs: int) -> int:
    """How many jobs run at once."""
    is_the_command = Path(sys.argv[0]).stem in ("evaluate", "bayesiam")  # and no program of yours
    if request.jobs > 1 and not is_the_command:
        print("note: a program's jobs run one at a time, so that its own changes count.")
        return 1
    if request.jobs or not (request.row.in_parallel and is_the_command):
        return request.jobs or 1
    cores = torch.get_num_threads() if request.device.type == "cpu" else 1
    return max(min(cores, memory_limit() // WORKER_BYTES, jobs), 1)


def share_out(task: Callable[[int], Any], total: int, count: int, device: torch.device) -> None:
    """Call `task` with 0 to total − 1, in `count` processes. This one takes 0.

    However this process stops, even by `kill -9`, that closes `alive`, and the others stop too.
    """
    if count == 1:
        for i in range(total):
            task(i)
        return
    print(f"Running {count} jobs at once, with one thread each. --jobs 1 keeps to one process.")
    context: Any = multiprocessing.get_context("spawn")
    (watched, alive), taken = context.Pipe(duplex=False), context.Value("i", 1)
    given = pickle.dumps(task), total, taken, device, watched
    threads, others = torch.get_num_threads(), max(min(count, total) - 1, 1)
    torch.set_num_threads(1)  # so that all numbers are one thread's
    pool = ProcessPoolExecutor(others, context, _start, given)
    try:
        futures = [pool.submit(_work) for _ in range(others)]
        task(0)
        while not any(f.done() and f.exception() for f in futures) and (i := _take(taken)) < total:
            task(i)
        for future in as_completed(futures):
            future.result()
    except BrokenExecutor:
        raise UserError(
            f"a job's process has died. If memory ran out, lower --jobs. {KEPT}"
        ) from None
    finally:
        alive.close()
        pool.shutdown()
        torch.set_num_threads(threads)


def _take(taken: Any) -> int:
    with taken.get_lock():
        taken.value += 1
        return taken.value - 1


def _start(task: Any, total: int, taken: Any, device: Any, watched: Any) -> None:
    def stop(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # or a second one cuts the checkpoint short
        if _busy.locked():
            raise KeyboardInterrupt

    def stop_with_the_command() -> None:
        wait([watched])
        _thread.interrupt_main(signal.SIGTERM)
        with _busy:
            os._exit(0)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # what Ctrl-C does is up to the command
    signal.signal(signal.SIGTERM, stop)
    threading.Thread(target=stop_with_the_command, daemon=True).start()
    sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)  # type: ignore[union-attr]
    torch.set_num_threads(1)
    prepare(str(device))
    _worker.update(task=pickle.loads(task), total=total, taken=taken)


def _work() -> None:
    with _busy:
        try:
            while (i := _take(_worker["taken"])) < _worker["total"]:
                _worker["task"](i)
        except KeyboardInterrupt:
            os._exit(0)
