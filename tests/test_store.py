"""Long runs are safe: reuse, resuming, damage, and jobs that share a folder."""

import errno
import json
import os
import re
import signal
import subprocess
import sys
from dataclasses import fields, replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from filelock import FileLock, Timeout
from helpers import ROOT, make_job, steps_taken, write_npz

from ssl_harness import files
from ssl_harness.data.sources import fingerprint
from ssl_harness.options.experiments import BBYOL, EXPERIMENTS
from ssl_harness.options.settings import Settings
from ssl_harness.work import forecast, journal, store
from ssl_harness.work.specs import key
from ssl_harness.work.store import Store

BBYOL_ONLY = "p1 --methods BBYOL --epochs 3 --finetune-epochs 2 --explore 0.5"  # so it samples
# The command in a process of its own, which is killed outright at its nth write to the disk.
KILLED = """
import os, sys, torch, evaluate
from ssl_harness.report import figures
from ssl_harness.work import store
torch.set_num_threads(1)
store.CHECKPOINT_SECONDS = 0
figures.render = lambda *_: b""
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
    monkeypatch.setattr(journal, "LONG_EPOCH_SECONDS", 0)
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


@pytest.fixture
def clock(monkeypatch):
    """Time on which each step of training takes ten seconds, and nothing else takes any."""
    steps = steps_taken(monkeypatch)
    for module in (store, forecast):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: 10.0 * len(steps)))
    return steps


def test_checkpoints_are_written_by_the_clock(run, monkeypatch, clock):
    written, checkpoint = [], Store.checkpoint
    monkeypatch.setattr(
        Store, "checkpoint", lambda *a: written.append(len(clock)) or checkpoint(*a)
    )
    run("p1 --methods BBYOL --epochs 10")
    assert written == [12, 24]


@pytest.mark.slow
def test_the_time_of_the_whole_is_told_early_and_leaves_out_finished_work(run, clock):
    command = "p1 --epochs 100 --cycle-epochs 50 --methods BYOL"
    for more, steps in ("SnapBYOL", 600), ("SnapBYOL BBYOL", 300):
        run(f"{command} {more}")
        (minutes,) = re.findall(r"takes about (\d+) minutes", run.printed)
        assert int(minutes) == pytest.approx(steps / 6, rel=0.05)
        assert ("[2/" in run.printed.partition("takes about")[0]) == ("BBYOL" in more)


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
    assert run.results["settings"]["seeds"] == [0, 1] and " ± " in run.printed


def test_a_lock_admits_one_holder(tmp_path):
    second = FileLock(tmp_path / ".locks/a")
    with files.locked(tmp_path / "a"), pytest.raises(Timeout):
        second.acquire(timeout=0)
    with second.acquire(timeout=0):
        assert second.is_locked


def test_experiments_reuse_each_others_work(run, monkeypatch):
    run("p1 --methods BBYOL")
    before, steps = run.saved(), steps_taken(monkeypatch)
    run("ensemble-size controls --methods BBYOL")
    assert run.saved() == before and not steps
    run("ood semi-supervised --methods BBYOL")
    assert run.saved().items() > before.items() and len(run.saved("pretraining-*")) == 1


def test_new_ood_images_are_scored_without_training(run, tmp_path):
    run("p1 --methods BBYOL")
    before = run.saved()
    rows = run("p1 --methods BBYOL", "--ood", write_npz(tmp_path / "new.npz", seed=2))
    assert {file.name.split("-")[0] for file, _ in run.saved().items() - before.items()} == {
        "logits",
        "neighbours",
    }
    assert {row["ood"] for row in rows if "ood" in row} == {"new"}


def test_one_changed_pixel_is_trained_anew_and_the_old_report_is_kept(run):
    run("p1 --methods BBYOL")
    first, before = (run.out / "results.json").read_bytes(), run.saved()
    pixels = make_job(BBYOL).inputs.train.pixels.numpy()
    pixels[5, 0, 0, 0] ^= 128
    write_npz(run.data, x_train=pixels)
    run("p1 --methods BBYOL")
    assert len(run.saved()) == 2 * len(before) and run.saved().items() > before.items()
    assert (run.out / "reports/0001/results.json").read_bytes() == first
    assert (run.out / "results.json").read_bytes() != first


def test_every_setting_changes_the_key_of_some_work():
    jobs = [make_job(m, epochs=4, fold_epochs=4) for e in EXPERIMENTS.values() for m in e.methods]
    base = jobs[0].settings

    def keys(settings):
        changed = [replace(job, settings=settings) for job in jobs]
        return {key(spec) for job in changed for spec in job.classifiers()}

    before = keys(base)
    others = {"seeds", "folds", "image_size", "train_limit", "pretrain_limit"}  # jobs and images
    for entry in (entry for entry in fields(Settings) if entry.name not in others):
        value = getattr(base, entry.name)
        if isinstance(value, str):
            other = next(choice for choice in entry.metadata["allowed"] if choice != value)
        else:
            other = {bool: not value, tuple: value * 2, int: value * 2}.get(type(value))
            other = (
                (0.5,)
                if entry.name.endswith(("labels", "rates"))
                else (value / 2 or 0.1)
                if other is None
                else other
            )
        assert keys(replace(base, **{entry.name: other})) != before, entry.name


def test_keys_stay_as_released():
    """A changed key would orphan everyone's stored work."""
    job, pixels = make_job(BBYOL, preset="paper"), torch.arange(48).byte().view(1, 4, 4, 3)
    assert fingerprint(pixels, torch.tensor([1])) == "4b8990eb1713d234e8f9f3af"
    assert [key(spec) for spec in (job.runs[0], *job.classifiers()[:2])] == [
        "9367c7787e76c6e0",
        "16fa26fb751eda3c",
        "8299498a57ef5598",
    ]


@pytest.mark.parametrize("pattern", ["pretraining-*", "finetuning-*", "logits-*", "cycle2.pt"])
@pytest.mark.slow
def test_a_damaged_file_is_named_and_only_its_work_is_redone(run, pattern):
    expected = run("p1 --methods BBYOL")
    victim = min(run.saved(pattern))
    content = bytearray(victim.read_bytes())
    content[100] ^= 1
    victim.write_bytes(content)
    assert f"{victim} is damaged" in run.fails("p1 --methods BYOL BBYOL")
    assert "[1/" not in run.printed
    victim.unlink()
    assert run("p1 --methods BBYOL") == expected


@pytest.mark.slow
def test_stored_files_carry_a_format_and_a_later_one_is_refused(run):
    run("p2 --methods CrossSiam")
    for file in (run.out / "work").glob("*.pt"):
        assert torch.load(file, weights_only=True)["format"] == 1
    texts = [path for path in run.out.rglob("*.json") if path.parent.name != ".locks"]
    assert {json.loads(path.read_bytes())["format"] for path in texts} == {1}
    torch.save({"format": 2}, file)
    assert "has format 2" in run.fails("p2 --methods CrossSiam")


def test_someone_elses_report_is_not_replaced(run):
    run.out.mkdir()
    (run.out / "report.md").write_bytes(b"my thesis")
    assert "would be replaced" in run.fails()


def test_a_caller_that_keeps_no_versions_is_warned_of_an_edit(tmp_path, capsys):
    idea = tmp_path / "byol.py"
    for text, warned in (b"a", False), (b"a", False), (b"b", True):
        idea.write_bytes(text)
        Store(tmp_path / "out").open([idea])
        assert ("byol.py has changed" in capsys.readouterr().out) == warned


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
    stuck = "logits"
    assert f"cannot replace {run.out / 'work/logits-'}" in run.fails(BBYOL_ONLY)
    stuck = "nothing"
    assert run(BBYOL_ONLY) == expected and (run.out / "report.md").exists()
    assert "predictions.csv is still the old one" in run.printed
    assert (run.out / "reports/0001/predictions.csv").exists()
