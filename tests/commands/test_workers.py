"""--jobs: the same numbers from several processes, none of which outlives the command."""

import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial

import pytest
import torch
from helpers import ROOT, edited, make_job, parse, steps_taken

import byol
from ssl_harness.commands import workers
from ssl_harness.files import locked
from ssl_harness.options.experiments import BBYOL
from ssl_harness.work.edits import Code, read_code

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it sends signals")
# An edit with which a worker meets a fault. The command's own process waits until one has.
FAULT = """
import multiprocessing, os, pathlib, time
from ssl_harness.errors import UserError

begun = pathlib.Path(__file__).with_name("begun.%d" % 1)
def wait(model):
    deadline = time.monotonic() + 60
    while not begun.exists():
        assert time.monotonic() < deadline, "no worker has met the fault"
        time.sleep(0.1)
def fail(*_):
    begun.touch()
    {fault}
byol.BYOL.after_step = wait
if multiprocessing.current_process().name != "MainProcess":
    simclr.nt_xent = fail
"""


@pytest.mark.slow
def test_workers_give_the_same_files(run, clone, tmp_path):
    rows = run.in_a_copy(clone, "p1 p2 --seeds 0 1 2 --jobs 2")
    assert "2 jobs at once" in run.printed
    assert rows == run("p1 p2 --seeds 0 1 2", out=tmp_path / "alone")
    for file in "predictions.csv", "encoder.pt":
        assert (run.out / file).read_bytes() == (tmp_path / "alone" / file).read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("line", ["if __name__ ==", "def main(", "import byol"])
def test_every_seed_runs_a_patch_wherever_it_stands(run, clone, tmp_path, line):
    indent = "" if line == "import byol" else "    "
    patch = "byol.ema_update = lambda *_: None"
    clone.insert_below("evaluate.py", line, indent + patch)
    rows = run.in_a_copy(clone, "p1 --methods BBYOL --seeds 0 1 2 3 --jobs 2")
    assert ("2 jobs at once" in run.printed) == (line == "import byol")
    with edited(byol, "ema_update", lambda *_: None):
        assert rows == run("p1 --methods BBYOL --seeds 0 1 2 3", out=tmp_path / "alone")


def test_a_worker_leaves_the_jobs_alone_if_the_code_has_changed_meanwhile(monkeypatch):
    done, counter = [], multiprocessing.Value("i", 0)
    monkeypatch.setattr(workers, "_worker", {"task": done.append, "next_job": counter})
    workers._work(2, replace(read_code(ROOT / "evaluate.py"), started_at=0))
    assert done == []
    workers._work(2, read_code(ROOT / "evaluate.py"))
    assert done == [0, 1]


@on_linux
@pytest.mark.slow
@pytest.mark.parametrize(
    "fault, said",
    [
        ("raise UserError('no luck')", "error: no luck"),
        ("os.kill(os.getpid(), 9)", "error: a job's process has died"),
        ("raise type('Mine', (Exception,), {})('my own mistake')", "my own mistake"),
    ],
)
def test_a_failed_worker_ends_the_command_with_its_cause(run, clone, fault, said):
    clone.insert_below("evaluate.py", "import simclr", FAULT.format(fault=fault))
    words = run.arguments("p1 --methods BBYOL BSimCLR --jobs 2")
    assert said in clone(*words, status=2 if said.startswith("error") else 1)


@pytest.mark.parametrize(
    "flags, program, cores, gigabytes, count",
    [
        ("--quick", False, 4, 16, 4),
        ("--quick", False, 64, 64, 10),
        ("--quick", False, 8, 4, 2),
        ("--quick --jobs 1", False, 4, 16, 1),
        ("--quick", True, 4, 16, 1),
        ("--preset paper", False, 4, 16, 1),
    ],
)
def test_a_quick_run_counts_cores_and_memory(monkeypatch, flags, program, cores, gigabytes, count):
    code = Code(ROOT / "evaluate.py", "", {}, is_program=program)
    monkeypatch.setattr(torch, "get_num_threads", lambda: cores)
    monkeypatch.setattr(workers, "memory_limit", lambda: gigabytes * 10**9 * 3 // 4)
    assert workers.count_for(parse([*flags.split(), "--device", "cpu"]), code, 10) == count


@on_linux
@pytest.mark.slow
@pytest.mark.parametrize("stop, status", [("SIGINT", 130), ("SIGTERM", 143), ("SIGKILL", -9)])
def test_a_stopped_command_leaves_no_process_and_loses_nothing(
    run, tmp_path, monkeypatch, stop, status
):
    line = "p1 --methods BBYOL SnapBYOL --epochs 400 --cycle-epochs 4"
    command = [sys.executable, ROOT / "evaluate.py", *run.arguments(f"{line} --jobs 2")]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a background shell ignores it
    with subprocess.Popen(command, **pipes, start_new_session=True, preexec_fn=heed) as process:
        watched = run.out / "watch.csv"
        with locked(watched):  # so the command's own process cannot get to the worker's job first
            printed = ""
            while "SnapBYOL, seed 0" not in printed:
                assert process.poll() is None
                printed += process.stdout.readline()
        while not (watched.exists() and watched.read_bytes().count(b"SnapBYOL") > 4):
            assert process.poll() is None
            time.sleep(0.01)
        (os.killpg if stop == "SIGINT" else os.kill)(process.pid, getattr(signal, stop))
        printed += process.stdout.read()  # it ends once every process has closed it
    assert process.returncode == status
    assert "Traceback" not in printed and run.saved("*.checkpoint.pt")
    steps = steps_taken(monkeypatch)
    resumed, taken = run(line), len(steps)
    assert resumed == run(line, out=tmp_path / "alone")
    assert taken <= len(steps) - taken - 19 * 3  # the worker has kept its epochs, of three steps


def test_a_job_can_be_sent_to_a_worker():
    job = make_job(BBYOL)
    assert pickle.loads(pickle.dumps(job)).runs == job.runs
