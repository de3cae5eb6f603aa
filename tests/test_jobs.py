"""--jobs: the same numbers from several processes, none of which outlives the command."""

import json
import multiprocessing
import os
import signal
import subprocess
import sys
import traceback
from functools import partial

import pytest
import torch
from helpers import ROOT, parse, steps_taken, values

import byol
import simclr
from ssl_harness.commands import workers
from ssl_harness.errors import UserError

LINE = "p1 p2 --methods Random BBYOL SnapBYOL CrossSiam"
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it forks, or reads /proc")
SPAWNING = """
import sys
sys.path.insert(0, {root!r})
from evaluate import main
from ssl_harness.commands import workers
if __name__ == "__main__":
    workers.can_fork = lambda device: False
    main()
"""


def double_the_loss(monkeypatch):
    loss = byol.regression_loss
    monkeypatch.setattr(byol, "regression_loss", lambda p, z: 2 * loss(p, z))


def in_a_worker(monkeypatch, loss):
    """The command's own job, BBYOL, waits until a worker has begun SimCLR."""
    begun, after_step = multiprocessing.Event(), byol.BYOL.after_step
    monkeypatch.setattr(byol.BYOL, "after_step", lambda model: begun.wait(30) and after_step(model))
    monkeypatch.setattr(simclr, "nt_xent", lambda *_: begun.set() or loss())


@on_linux
def test_workers_give_the_files_of_one_process(run, tmp_path):
    assert run(f"{LINE} --jobs 2") == run(f"{LINE} --jobs 1", out=tmp_path / "alone")
    for name in "predictions.csv", "encoder.pt", "model.pt", "report.md":
        assert (run.out / name).read_bytes() == (tmp_path / "alone" / name).read_bytes()


@on_linux
def test_a_change_in_memory_reaches_the_workers(run, tmp_path, monkeypatch):
    before = run(f"{LINE} --jobs 2")
    double_the_loss(monkeypatch)
    after = run(f"{LINE} --jobs 2")
    assert after == run(f"{LINE} --jobs 1", out=tmp_path / "alone")
    assert values(after, method="BBYOL") != values(before, method="BBYOL")


@on_linux
@pytest.mark.parametrize("how", ["raises", "dies"])
def test_a_failed_worker_ends_the_command_and_its_other_workers(run, monkeypatch, how):
    def fail(*_):
        if how == "dies":
            os.kill(os.getpid(), signal.SIGKILL)
        raise UserError("no luck.")

    in_a_worker(monkeypatch, fail)
    message = run.fails("p1 --methods BBYOL BSimCLR --jobs 2")
    assert ("no luck" if how == "raises" else "has died") in message
    assert not multiprocessing.active_children()


@on_linux
def test_an_error_that_cannot_be_sent_still_shows_its_cause(run, monkeypatch):
    class Local(Exception):
        pass

    def fail(*_):
        raise Local("my own mistake")

    in_a_worker(monkeypatch, fail)
    with pytest.raises(Exception) as caught:
        run("p1 --methods BBYOL BSimCLR --jobs 2")
    assert "my own mistake" in "".join(traceback.format_exception(caught.value))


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


@pytest.mark.slow
@pytest.mark.parametrize("name", ["evaluate", "my"])
def test_only_the_command_spawns_workers_and_they_give_the_same_numbers(run, tmp_path, name):
    (tmp_path / "bin").mkdir()
    (script := tmp_path / "bin" / f"{name}.py").write_text(SPAWNING.format(root=str(ROOT)))
    line = "p1 p2 --seeds 0 1 2"
    command = [sys.executable, script, *run.arguments(f"{line} --jobs 2")]
    assert ("2 jobs at once" in subprocess.check_output(command, text=True)) == (name == "evaluate")
    rows = json.loads((run.out / "results.json").read_bytes())["rows"]
    assert rows == run(line, out=tmp_path / "alone")


@on_linux
@pytest.mark.slow
@pytest.mark.parametrize("stop, status", [("SIGINT", 130), ("SIGTERM", 143), ("SIGKILL", -9)])
def test_a_stopped_command_leaves_no_process_and_loses_nothing(
    run, tmp_path, monkeypatch, stop, status
):
    line = "p1 --methods BBYOL SnapBYOL --epochs 40 --cycle-epochs 4"
    command = [sys.executable, ROOT / "evaluate.py", *run.arguments(f"{line} --jobs 2")]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a background shell ignores it
    with subprocess.Popen(command, **pipes, start_new_session=True, preexec_fn=heed) as process:
        for _ in "BBYOL", "SnapBYOL":
            next(said for said in process.stdout if "cycle 2/10" in said)
        (os.killpg if stop == "SIGINT" else os.kill)(process.pid, getattr(signal, stop))
        rest = process.stdout.read()  # it ends once every process has closed it
    assert process.returncode == status
    assert "Traceback" not in rest and not [*run.out.glob("work/results-*/*.json")]
    steps = steps_taken(monkeypatch)
    resumed, taken = run(line), len(steps)
    assert resumed == run(line, out=tmp_path / "alone")
    assert taken <= len(steps) - taken - 2 * 7 * 3  # each has kept seven epochs of three steps
