"""--jobs: the same numbers from several processes, none of which outlives the command."""

import json
import os
import pickle
import signal
import subprocess
import sys
import time
from functools import partial

import pytest
import torch
from helpers import ROOT, make_job, parse, steps_taken

from ssl_harness.commands import workers
from ssl_harness.options.experiments import BBYOL

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it sends signals")
# The command, in which a worker meets a fault. The command's own process waits until one has.
SCRIPT = """
import os, pathlib, sys, time
sys.path.insert(0, {root!r})
import byol, simclr
from evaluate import main
from ssl_harness.errors import UserError

begun = pathlib.Path(__file__).with_name("begun")
def wait(model):
    while not begun.exists():
        time.sleep(0.1)
def fail(*_):
    begun.touch()
    {fault}
if {fault!r} != "pass":
    byol.BYOL.after_step, simclr.nt_xent = wait, fail
if __name__ == "__main__":
    main()
"""


def command(run, line, name="evaluate", fault="pass"):
    (script := run.out.with_name("bin") / f"{name}.py").parent.mkdir()
    text = SCRIPT.format(root=str(ROOT), fault=fault)
    script.write_text(text, "utf-8")
    words = [sys.executable, script, *run.arguments(f"{line} --jobs 2")]
    return subprocess.run(words, capture_output=True, text=True, timeout=200)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["evaluate", "my"])
def test_only_the_command_has_workers_and_they_give_the_same_files(run, tmp_path, name):
    line = "p1 p2 --seeds 0 1 2" if name == "evaluate" else "p1 --methods Random BBYOL"
    assert ("2 jobs at once" in command(run, line, name).stdout) == (name == "evaluate")
    rows = json.loads((run.out / "results.json").read_bytes())["rows"]
    assert rows == run(line, out=tmp_path / "alone")
    for file in "predictions.csv", "encoder.pt":
        assert (run.out / file).read_bytes() == (tmp_path / "alone" / file).read_bytes()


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
def test_a_failed_worker_ends_the_command_with_its_cause(run, fault, said):
    done = command(run, "p1 --methods BBYOL BSimCLR", fault=fault)
    assert done.returncode and said in done.stderr


@pytest.mark.parametrize(
    "flags, program, cores, gigabytes, count",
    [
        ("--quick", "evaluate.py", 4, 16, 4),
        ("--quick", "bayesiam", 64, 64, 10),
        ("--quick", "evaluate.py", 8, 4, 2),
        ("--quick --jobs 1", "evaluate.py", 4, 16, 1),
        ("--quick", "mine.py", 4, 16, 1),
        ("--preset paper", "evaluate.py", 4, 16, 1),
    ],
)
def test_a_quick_run_counts_cores_and_memory(monkeypatch, flags, program, cores, gigabytes, count):
    monkeypatch.setattr(sys, "argv", [program])
    monkeypatch.setattr(torch, "get_num_threads", lambda: cores)
    monkeypatch.setattr(workers, "memory_limit", lambda: gigabytes * 10**9 * 3 // 4)
    assert workers.count_for(parse([*flags.split(), "--device", "cpu"]), 10) == count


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
        while not (watched.exists() and watched.read_bytes().count(b"SnapBYOL") > 4):
            assert process.poll() is None
            time.sleep(0.01)
        (os.killpg if stop == "SIGINT" else os.kill)(process.pid, getattr(signal, stop))
        rest = process.stdout.read()  # it ends once every process has closed it
    assert process.returncode == status
    assert "Traceback" not in rest and run.saved("*.checkpoint.pt")
    steps = steps_taken(monkeypatch)
    resumed, taken = run(line), len(steps)
    assert resumed == run(line, out=tmp_path / "alone")
    assert taken <= len(steps) - taken - 19 * 3  # the worker has kept its epochs, of three steps


def test_a_job_can_be_sent_to_a_worker():
    job = make_job(BBYOL)
    assert pickle.loads(pickle.dumps(job)).runs == job.runs
