"""Long runs are safe: reuse, resuming, damage, and jobs that share a folder."""

import errno
import json
import logging
import os
import signal
import subprocess
import sys
from collections import deque
from dataclasses import fields
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from filelock import FileLock, Timeout
from helpers import ROOT, make_job, scaled, steps_taken, write_npz

import byol
import evaluate
from ssl_harness import files
from ssl_harness.options.experiments import BBYOL, EXPERIMENTS
from ssl_harness.options.settings import Settings
from ssl_harness.work import attributes, store
from ssl_harness.work.specs import key

BBYOL_ONLY = "p1 --methods BBYOL --epochs 3 --finetune-epochs 2 --explore 0.5"  # so it samples
# The command in a process of its own, which is killed outright at its nth write to the disk.
KILLED = """
import os, sys, torch, evaluate
from ssl_harness.report import figures
from ssl_harness.work import edits, store
edits.is_program = lambda *_: False
torch.set_num_threads(1)
store.CHECKPOINT_SECONDS = 0
figures.render = lambda *_: {}
writes, sync = iter(range(int(sys.argv[1]))), os.fsync
os.fsync = lambda file: sync(file) if next(writes, None) is not None else os.kill(os.getpid(), 9)
evaluate.main(sys.argv[2:])
"""


def start(arguments, writes=10**6):
    command = [sys.executable, "-c", KILLED, str(writes), *arguments]
    return subprocess.Popen(command, cwd=ROOT, stdout=subprocess.DEVNULL)


@pytest.mark.parametrize(
    "command",
    [
        f"{BBYOL_ONLY} --explore 0",
        f"{BBYOL_ONLY} --explore 0 --precision float16",
        "p1 --methods SnapBYOL --epochs 3",
        "p2 --methods CrossSiam --folds 3 --fold-epochs 2",
        "bayesian-crosssiam --methods BCrossSiam --folds 3 --fold-epochs 2 --explore 0.5",
    ],
)
@pytest.mark.slow
def test_ctrl_c_costs_only_the_epoch_in_hand(run, monkeypatch, command):
    with pytest.MonkeyPatch.context() as patch:
        whole = steps_taken(patch)
        expected = run(command, out=run.out.with_name("whole"))
    steps = steps_taken(monkeypatch, stop_at=7)
    with pytest.raises(SystemExit, match="130"):
        run(command)
    assert run(command) == expected
    assert steps == whole[:8] + whole[6:]


def test_a_long_epoch_is_saved_in_parts_and_goes_on_with_the_same_noise(run, monkeypatch):
    command = f"{BBYOL_ONLY} --explore 0 --min-steps 5"
    with pytest.MonkeyPatch.context() as patch:
        whole = steps_taken(patch)
        expected = run(command, out=run.out.with_name("whole"))
    monkeypatch.setattr(store, "LONG_EPOCH_SECONDS", 0)
    steps = steps_taken(monkeypatch, stop_at=7)
    with pytest.raises(SystemExit, match="130"):
        run(command)
    assert run(command) == expected
    assert steps == whole[:8] + whole[7:]


@pytest.mark.parametrize("stop_at", [7, 16])  # in pre-training, and in fine-tuning
def test_sigterm_is_a_ctrl_c(run, monkeypatch, stop_at):
    command = f"{BBYOL_ONLY} --probe-epochs 1 --finetune-epochs 3"
    with pytest.MonkeyPatch.context() as patch:
        whole = steps_taken(patch)
        expected = run(command, out=run.out.with_name("whole"))
    steps = steps_taken(monkeypatch, stop_at, lambda: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit, match="143"):
        run(command)
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    assert run(command) == expected and steps == whole[: stop_at + 1] + whole[stop_at - 1 :]


@pytest.mark.slow
def test_kill_9_in_the_middle_of_a_write(run):
    job = start(run.arguments(BBYOL_ONLY), writes=12)
    expected = run(BBYOL_ONLY, out=run.out.with_name("whole"))
    assert job.wait() != 0 and run.saved("pretraining-*.checkpoint.pt")
    assert run(BBYOL_ONLY) == expected
    assert not run.saved("*.checkpoint.pt") and not list(run.out.rglob("*.part"))


@pytest.mark.slow
def test_a_disk_that_fills_at_any_write_loses_nothing(run, monkeypatch):
    command, writes, full_at = f"{BBYOL_ONLY} --samples 1 --epochs 2", [], []

    def sync(file):
        writes.append(file)
        if len(writes) in full_at:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(files.os, "fsync", sync)
    monkeypatch.setattr(store, "CHECKPOINT_SECONDS", 0)
    expected = run(command)
    for number in range(1, len(writes) + 1):
        out, full_at[:], writes[:] = run.out.with_name(str(number)), [number], []
        assert os.strerror(errno.ENOSPC) in run.fails(command, out=out)
        assert run(command, out=out) == expected


@pytest.mark.slow
def test_jobs_that_share_a_folder_merge_into_one_report(run):
    parts = "--seeds 0 --methods BBYOL BYOL", "--seeds 1 0 --methods BBYOL"
    jobs = [start(run.arguments(f"p1 {part}")) for part in parts]
    expected = run("p1 --seeds 0 1 --methods BYOL BBYOL", out=run.out.with_name("alone"))
    assert [job.wait() for job in jobs] == [0, 0]
    assert run("p1 --seeds 1 --methods BYOL") == expected
    assert run.results["settings"]["seeds"] == [0, 1] and "over 2 seeds" in run.printed


def test_a_lock_admits_one_holder(tmp_path):
    second = FileLock(tmp_path / ".locks/a")
    with files.locked(tmp_path / "a"), pytest.raises(Timeout):
        second.acquire(timeout=0)
    with second.acquire(timeout=0):
        assert second.is_locked


def test_experiments_share_a_pre_training_and_so_do_other_foreign_images(run, tmp_path):
    run("p1 --methods BBYOL")
    before = run.saved()
    run("ensemble-size controls ood --methods BBYOL")
    rows = run("p1 --methods BBYOL", "--ood", write_npz(tmp_path / "new.npz", seed=2))
    assert run.saved() == before and {row["ood"] for row in rows if "ood" in row} == {"new"}


def test_a_stop_costs_no_fine_tuning_that_had_finished_and_its_end_leaves_no_checkpoint(run):
    command = f"{BBYOL_ONLY} --finetune-rates 0.01 0.1"
    with pytest.MonkeyPatch.context() as patch:
        whole = steps_taken(patch)
        expected = run(command, out=run.out.with_name("whole"))
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit, match="130"):
        steps_taken(patch, stop_at=9 + 12 + 6 + 4)  # in the second member's second epoch
        run(command)
    steps = steps_taken(run.monkeypatch)
    assert run(command) == expected and steps == whole[9 + 12 + 6 + 3 :]
    assert not [*run.out.glob("work/**/*.checkpoint.pt")]


class Schedule:
    steps = 0


class Counting(byol.BYOL):
    """Each of these attributes decides its numbers, and no state dict holds any."""

    def __init__(self, *parts):
        super().__init__(*parts)
        self.steps, self.schedule, self.recent = 0, Schedule(), deque([0.0], maxlen=2)
        self.centre, self.table, self.history = torch.zeros(()), np.zeros(2), {"taus": []}
        self.random, self.dice = torch.Generator().manual_seed(0), np.random.default_rng(0)
        self.log = logging.getLogger("mine")  # which must be left alone

    def after_step(self):
        self.steps += 1
        self.schedule.steps += 1
        self.recent.append(self.recent[0] + 1)
        self.centre, self.table = self.centre + 1, self.table + 1
        self.history["taus"].append(self.tau)
        draws = torch.rand((), generator=self.random).item(), self.dice.random()
        counts = self.steps, self.schedule.steps, self.recent[0], len(self.history["taus"])
        self.tau = np.cos(sum(counts) + sum(draws) + self.centre.item() + self.table[0]) ** 2
        super().after_step()


class WithNumpy(torch.optim.SGD):
    steps = 0

    def step(self):
        self.steps += 1
        self.param_groups[0]["lr"] = 0.1 * np.cos(self.steps / 10)
        super().step()


def test_plain_attributes_and_numpys_numbers_survive_a_stop(run, monkeypatch):
    objective = evaluate.Objective(lambda nets, _: Counting(*nets[0]))
    monkeypatch.setitem(evaluate.OBJECTIVES, "Counting", objective)
    monkeypatch.setitem(evaluate.RULES, "numpy", evaluate.Rule(lambda theta, *_: WithNumpy(theta)))
    command = "p1 --methods Counting+numpy --epochs 3"
    expected = run(command, out=run.out.with_name("whole"))
    steps = steps_taken(monkeypatch, stop_at=4)
    with pytest.raises(SystemExit, match="130"):
        run(command)
    assert run(command) == expected and steps[3:5] == steps[5:7]
    assert attributes.pack(logging.getLogger("mine")) == attributes.AS_BUILT


def test_one_changed_pixel_is_trained_anew_and_the_old_report_is_kept(run):
    run("p1 --methods BBYOL")
    first, before = (run.out / "results.json").read_bytes(), run.saved()
    pixels = make_job(BBYOL).train.x.numpy()
    pixels[5, 0, 0, 0] ^= 128
    write_npz(run.data, x_train=pixels)
    run("p1 --methods BBYOL")
    assert len(run.saved()) == 2 * len(before) and run.saved().items() > before.items()
    assert (run.out / "reports/0001/results.json").read_bytes() == first
    assert (run.out / "results.json").read_bytes() != first


@pytest.mark.parametrize("pattern", ["pretraining-*", "cycle2.pt"])
def test_a_damaged_file_is_named_and_its_work_is_done_anew_beside_the_old(run, pattern):
    old = run("p1 --methods BBYOL")
    victim = min(run.saved(pattern))
    content = bytearray(victim.read_bytes())
    content[100] ^= 1
    victim.write_bytes(content)
    assert f"cannot read {victim}" in run.fails("p1 --methods BBYOL --no-reseed")
    victim.unlink()
    stored, model = run.saved(), (run.out / "model.pt").read_bytes()
    with pytest.MonkeyPatch.context() as patch:  # as on another CPU, it gives another encoder
        patch.setattr(*scaled(byol, "regression_loss", 2))
        assert run("p1 --methods BBYOL") == run("p1 --methods BBYOL", out=run.out / "new") != old
    assert (run.out / "model.pt").read_bytes() == (run.out / "new/model.pt").read_bytes() != model
    assert run.saved().items() > stored.items()


@pytest.mark.slow
def test_stored_files_carry_a_format_and_a_later_one_is_refused(run):
    run("p2 --methods CrossSiam")
    for file in (run.out / "work").glob("*.pt"):
        assert torch.load(file, weights_only=True)["format"] == 1
    texts = [path for path in run.out.rglob("*.json") if path.parent.name != ".locks"]
    formats = {path.name: json.loads(path.read_bytes())["format"] for path in texts}
    assert formats.pop("store.json") == 4 and {*formats.values()} == {1}
    torch.save({"format": 2}, file)
    assert "has format 2" in run.fails("p2 --methods CrossSiam --probe-epochs 1")


def test_a_file_that_another_program_has_open(run, monkeypatch):
    """As on Windows: a scanner lets go at the second try, and a spreadsheet never does."""
    expected, rename, tried = run(BBYOL_ONLY, out=run.out.with_name("whole")), Path.replace, set()

    def refuse(source, target):
        held = target == run.out / "predictions.csv" or target.name.startswith(stuck)
        if held or (target.suffix == ".md" and target not in tried):
            tried.add(target)
            raise PermissionError(errno.EACCES, "Access is denied")
        rename(source, target)

    monkeypatch.setattr(Path, "replace", refuse)
    monkeypatch.setattr(files, "RENAME_SECONDS", 0.2)
    stuck = "pretraining"
    assert f"to {run.out / 'work/pretraining-'}" in run.fails(BBYOL_ONLY)
    stuck = "nothing"
    assert (
        "predictions.csv: another program" in run.fails(BBYOL_ONLY) and "Wrote" not in run.printed
    )
    monkeypatch.setattr(Path, "replace", rename)
    assert run(BBYOL_ONLY) == expected


def test_checkpoints_are_written_by_the_clock(run, monkeypatch):
    steps, written, write = steps_taken(monkeypatch), [], store.Checkpoint.write
    monkeypatch.setattr(store, "time", SimpleNamespace(monotonic=lambda: 10.0 * len(steps)))
    monkeypatch.setattr(store.Checkpoint, "write", lambda c: written.append(len(steps)) or write(c))
    run("p1 --methods BBYOL --epochs 10")
    assert written[:3] == [12, 24, 33]  # the last is a fine-tuning that has ended


def test_the_report_names_what_computed_the_stored_numbers(run, monkeypatch):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "__version__", "2.99")
        run("p1 --methods BBYOL")
    run("p1 --methods BBYOL")
    assert run.results["environment"]["torch"] == "2.99"
    run("p1 --methods Random")
    assert {*run.results["environment"]["torch"].split("; ")} == {"2.99", torch.__version__}


@pytest.mark.slow
def test_every_setting_changes_the_key_of_some_work():
    def keys(**changes):
        methods = {method for row in EXPERIMENTS.values() for method in row.methods}
        jobs = [make_job(m, **{"epochs": 4, "fold_epochs": 4} | changes) for m in methods]
        return {
            str(([*map(key, job.runs)], job.finetune_options(0.5), job.probe_options()))
            for job in jobs
        }

    base, before = make_job(BBYOL, epochs=4, fold_epochs=4).settings, keys()
    others = (
        "seeds",
        "folds",
        "image_size",
        "_limit",
        "labels",
        "keep_norms",
        "reseed",
        "own_seeds",
        "finetune_rates",
    )  # jobs, images, and arguments
    for entry in (entry for entry in fields(Settings) if not entry.name.endswith(others)):
        value = getattr(base, entry.name)
        other = {bool: not value, int: value * 2, tuple: (7,)}.get(type(value))
        if isinstance(value, str | float):
            allowed = entry.metadata["allowed"] if isinstance(value, str) else [value / 2, 0.1]
            other = next(choice for choice in allowed if choice != value)
        assert keys(**{entry.name: other}) != before, entry.name
