"""Jobs in several processes of one thread each. They share nothing but the store.

A worker is spawned, which is the one way that works on every system and with a GPU. It imports
evaluate.py anew, but does not run its `main`. So what a program has patched would not reach it, and
nor would what you add to `main`, or below `if __name__ == "__main__"`. Such code gets no workers.
"""

import _thread
import concurrent.futures
import multiprocessing
import os
import pickle
import signal
import sys
import threading
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from multiprocessing.connection import wait
from typing import Any

import torch

from ..data.images import memory_limit
from ..device import prepare
from ..errors import KEPT, UserError
from ..options.cli import Request
from ..work.edits import SHIPPED, Code, hash_of_start

WORKER_BYTES = 1_200_000_000  # one takes up to 1.0 GB in a quick run
_worker: dict[str, Any] = {}
_busy = threading.Lock()


def count_for(request: Request, code: Code, jobs: int) -> int:
    """How many jobs run at once."""
    if code.is_program or hash_of_start(code.script) != SHIPPED["start"]:
        if request.jobs > 1:
            print("note: the jobs run one at a time, since a worker would miss your code's start.")
        return 1
    if request.jobs:
        return request.jobs
    if not request.row.in_parallel or request.device.type != "cpu":
        return 1
    return max(min(torch.get_num_threads(), memory_limit() // WORKER_BYTES, jobs), 1)


def share_out(task: Callable, total: int, count: int, device: torch.device, code: Code) -> None:
    """Call `task` with 0 to total − 1, in `count` processes. This one takes 0.

    However this process stops, even by `kill -9`, that closes its pipe, and the others stop too.
    """
    if count == 1 or total < 2:
        for i in range(total):
            task(i)
        return
    print(f"Running {count} jobs at once, with one thread each. --jobs 1 keeps to one process.")
    context: Any = multiprocessing.get_context("spawn")
    their_pipe, our_pipe = context.Pipe(duplex=False)
    next_job = context.Value("i", 1)
    threads, workers = torch.get_num_threads(), min(count, total) - 1
    torch.set_num_threads(1)  # so that all numbers are one thread's
    given = pickle.dumps(task), next_job, device, their_pipe
    pool = ProcessPoolExecutor(workers, context, _start, given)
    try:
        futures = {pool.submit(_work, total, code) for _ in range(workers)}
        i = 0
        while i < total and not any(future.done() and future.exception() for future in futures):
            task(i)
            i = _take(next_job)
        while futures:  # on Windows, Ctrl-C cannot end a wait that has no timeout
            done, futures = concurrent.futures.wait(futures, 0.2)
            for future in done:
                future.result()
    except BrokenExecutor:
        message = f"a job's process has died. If memory ran out, lower --jobs. {KEPT}"
        raise UserError(message) from None
    finally:
        our_pipe.close()
        pool.shutdown()
        torch.set_num_threads(threads)


def _take(next_job: Any) -> int:
    with next_job.get_lock():
        next_job.value += 1
        return next_job.value - 1


def _start(task: bytes, next_job: Any, device: torch.device, pipe: Any) -> None:
    def stop(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # or a second one cuts the checkpoint short
        if _busy.locked():
            raise KeyboardInterrupt

    def stop_with_the_command() -> None:
        wait([pipe])
        _thread.interrupt_main(signal.SIGTERM)
        with _busy:
            os._exit(0)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # what Ctrl-C does is up to the command
    signal.signal(signal.SIGTERM, stop)
    threading.Thread(target=stop_with_the_command, daemon=True).start()
    sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)  # type: ignore[union-attr]
    torch.set_num_threads(1)
    prepare(str(device))
    _worker.update(task=pickle.loads(task), next_job=next_job)


def _work(total: int, code: Code) -> None:
    if code.changed_since_start():  # so this process may have read other code
        return
    with _busy:
        try:
            while (i := _take(_worker["next_job"])) < total:
                _worker["task"](i)
        except KeyboardInterrupt:
            os._exit(0)
