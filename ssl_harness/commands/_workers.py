"""Jobs in processes of one thread each. They share nothing but the store.

On Linux a worker is a fork, so it has every change that a program has made in memory. Elsewhere,
and with a GPU, it is spawned and reads the files anew. If it then finds other code than the
command's, it hands its job back.
"""

import _thread
import io
import multiprocessing
import pickle
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import torch

from ..data.images import memory_limit
from ..errors import KEPT, UserError
from ..options.cli import Request
from ..options.hardware import prepare
from ..work._dependencies import Dependencies
from ..work._findings import Findings
from ..work.jobs import Job
from ..work.lab import Lab
from ..work.store import Store
from ..work.stored import Work

WORKER_BYTES = 1_200_000_000  # one takes up to 1.0 GB in a quick run, much of it shared
RETURNED = "rows", "curves", "warnings", "last_encoder"  # of a job's findings
Experiment = Callable[[Lab, Job], Findings]


def is_the_command() -> bool:
    """Did a user start evaluate.py, and not a program of their own that calls it?"""
    return Path(sys.argv[0]).stem in ("evaluate", "bayesiam")


def count_for(request: Request, jobs: int) -> int:
    if request.jobs or not (request._record.in_parallel and is_the_command()):
        return request.jobs
    cores = torch.get_num_threads() if request.device.type == "cpu" else 1
    return min(cores, memory_limit() // WORKER_BYTES, jobs)


def code_of(experiment: Experiment, job: Job) -> str:
    run = job.runs[0]
    return Dependencies((run.objective, run.rule, run.encoder), Work).add(experiment, Work).label


def in_workers(
    experiment: Experiment, lab: Lab, jobs: Iterator[Job], count: int
) -> Generator[tuple[Job, Findings | None], None, None]:
    """Each job as it ends, with its rows and curves, or None if the caller must run it itself.

    However the caller stops, even by `kill -9`, that closes `alive`, and the workers stop too.
    """
    method = multiprocessing.get_start_method(allow_none=True)
    is_fork = sys.platform == "linux" and lab.device.type == "cpu" and method in (None, "fork")
    if not (is_fork or is_the_command()):  # a spawned process would start that program again
        print("note: here a program's jobs run one at a time, so that its own changes count.")
        yield from ((job, None) for job in jobs)
    context: Any = multiprocessing.get_context("fork" if is_fork else "spawn")
    (watched, alive), running = context.Pipe(duplex=False), dict[Any, Any]()
    try:
        while True:
            while len(running) < count and (job := next(jobs, None)):
                task: Any = experiment, job, (lab.store.root, lab.device, lab.weights)
                task = task if is_fork else pickle.dumps((code_of(experiment, job), *task))
                ours, theirs = context.Pipe(duplex=False)
                process = context.Process(target=work, args=(task, theirs, watched, [alive, ours]))
                process.start()
                running[ours] = job, process
                theirs.close()
            if not running:
                return
            pipe: Any = wait([*running])[0]
            job, process = running[pipe]
            try:
                message = pipe.recv()
            except (EOFError, OSError):
                advice = "If memory ran out, lower --jobs."
                raise UserError(f"the process of {job.name} has died. {advice} {KEPT}") from None
            if isinstance(message, Exception):
                raise message
            if isinstance(message, str):
                print(message if job.name in message else f"  {job.name}: {message.strip()}")
            elif isinstance(message, tuple):
                lab.store.on_epoch(*message)
            else:
                running.pop(pipe)[1].join()
                yield job, message and Findings(job, **message)
    finally:
        for pipe in alive, *running:
            pipe.close()
        for _, process in running.values():
            process.join()


class Lines(io.TextIOBase):
    """A worker's output, which goes to the command a whole line at a time."""

    def __init__(self, pipe: Any) -> None:
        self.pipe, self.begun = pipe, ""

    def write(self, text: str) -> int:
        *lines, self.begun = (self.begun + text).split("\n")
        for line in lines:
            self.pipe.send(line)
        return len(text)


def work(task: Any, pipe: Any, watched: Any, unused: list[Any]) -> None:
    def stop(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # or a second one cuts the checkpoint short
        raise KeyboardInterrupt

    def stop_with_the_command() -> None:
        wait([watched])
        _thread.interrupt_main(signal.SIGTERM)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # what Ctrl-C does is up to the command
    signal.signal(signal.SIGTERM, stop)
    for end in unused:
        end.close()
    torch.set_num_threads(1)
    sys.stdout = sys.stderr = Lines(pipe)  # type: ignore[assignment]
    with suppress(KeyboardInterrupt, BrokenPipeError):
        threading.Thread(target=stop_with_the_command, daemon=True).start()
        try:
            if isinstance(task, bytes):
                code, *task = pickle.loads(task)
                if code != code_of(*task[:2]):
                    return pipe.send(None)
            experiment, job, (out, device, weights) = task
            lab = Lab(Store(out), prepare(str(device)), weights, watched=True)
            lab.store.on_epoch = lambda *heard: pipe.send(heard)
            found = experiment(lab, job)
            pipe.send({name: getattr(found, name) for name in RETURNED})
        except Exception as error:
            error.add_note(traceback.format_exc())
            try:
                pipe.send(pickle.loads(pickle.dumps(error)))
            except Exception:  # a user's own kind of error may not survive the trip
                pipe.send(RuntimeError(error.__notes__[-1]))
