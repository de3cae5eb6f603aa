"""--jobs: the same numbers from several processes, none of which outlives the command."""

import json
import multiprocessing
import os
import signal
import subprocess
import sys
from functools import partial

import pytest
import torch
from helpers import ROOT, steps_taken, values

import byol
from ssl_harness.commands import _workers
from ssl_harness.errors import UserError
from ssl_harness.options.cli import parse

LINE = "p1 p2 --methods Random BBYOL SnapBYOL CrossSiam"
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it forks, or reads /proc")
SPAWNING = """
import multiprocessing, sys
sys.path.insert(0, {root!r})
import byol
from evaluate import main
if __name__ == "__main__":
    multiprocessing.set_start_method("spawn")
    if "double" in sys.argv:
        sys.argv.remove("double")
        loss = byol.regression_loss
        byol.regression_loss = lambda p, z: 2 * loss(p, z)
    main()
"""


def double_the_loss(monkeypatch):
    loss = byol.regression_loss
    monkeypatch.setattr(byol, "regression_loss", lambda p, z: 2 * loss(p, z))


@on_linux
def test_workers_give_the_files_of_one_process(run, tmp_path):
    assert run(f"{LINE} --jobs 2") == run(f"{LINE} --jobs 1", out=tmp_path / "alone")
    for name in "predictions.csv", "encoder.pt", "model.pt", "report.md":
        assert (run.out / name).read_bytes() == (tmp_path / "alone" / name).read_bytes()


@on_linux
def test_each_line_of_a_worker_names_its_job(run):
    run(f"{LINE} --jobs 2")
    cycles = [line for line in run.printed.splitlines() if "cycle 1/2" in line]
    assert sorted(line.split(",")[0].strip() for line in cycles) == ["BBYOL", "SnapBYOL"]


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

    monkeypatch.setattr(byol, "regression_loss", fail)
    message = run.fails("p1 --methods BBYOL BSimCLR --jobs 2")
    assert ("no luck" if how == "raises" else "BBYOL, seed 0 has died") in message
    assert not multiprocessing.active_children()


@on_linux
def test_an_error_that_cannot_be_sent_still_shows_its_cause(run, monkeypatch):
    class Local(Exception):
        pass

    def fail(*_):
        raise Local("my own mistake")

    monkeypatch.setattr(byol, "regression_loss", fail)
    with pytest.raises(Exception, match="my own mistake"):
        run("p1 --methods BBYOL BSimCLR --jobs 2")


@pytest.mark.parametrize(
    "flags, program, cores, gigabytes, count",
    [
        ("--quick", "evaluate.py", 4, 16, 4),
        ("--quick", "bayesiam", 64, 64, 10),
        ("--quick", "evaluate.py", 8, 4, 2),
        ("--quick --jobs 1", "evaluate.py", 4, 16, 1),
        ("--quick", "mine.py", 4, 16, 0),
        ("--preset paper", "evaluate.py", 4, 16, 0),
    ],
)
def test_a_quick_run_counts_cores_and_memory(monkeypatch, flags, program, cores, gigabytes, count):
    monkeypatch.setattr(sys, "argv", [program])
    monkeypatch.setattr(torch, "get_num_threads", lambda: cores)
    monkeypatch.setattr(_workers, "memory_limit", lambda: gigabytes * 10**9 * 3 // 4)
    assert _workers.count_for(parse([*flags.split(), "--device", "cpu"]), 10) == count


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, change", [("evaluate", ""), ("evaluate", "double"), ("my", "double")]
)
def test_spawned_workers_give_the_same_numbers(run, tmp_path, monkeypatch, name, change):
    (tmp_path / "bin").mkdir()
    (script := tmp_path / "bin" / f"{name}.py").write_text(SPAWNING.format(root=str(ROOT)))
    line = "p1 --methods Random BBYOL"
    command = [sys.executable, script, *run.arguments(f"{line} --jobs 2 {change}")]
    printed = subprocess.check_output(command, text=True)
    assert ("BBYOL, seed 0: cycle 1/2" in printed) == (not change)  # said by a worker
    if change:
        double_the_loss(monkeypatch)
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
        next(said for said in process.stdout if "cycle 2/10" in said)
        (os.killpg if stop == "SIGINT" else os.kill)(process.pid, getattr(signal, stop))
        rest = process.stdout.read()  # it ends once every process has closed it
    assert process.returncode == status
    assert "Traceback" not in rest and not [*run.out.glob("work/results-*/*.json")]
    steps = steps_taken(monkeypatch)
    resumed, taken = run(line), len(steps)
    assert resumed == run(line, out=tmp_path / "alone")
    assert taken <= len(steps) - taken - 7 * 3  # at least seven epochs of three steps were kept
