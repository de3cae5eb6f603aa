"""What several commands leave in one --out: its report, its exports, and a user's own files."""

import os
import random
import shutil

import numpy as np
import pytest
import torch
from helpers import plan_of, steps_taken, values, write_folder, write_npz

from ssl_harness import build_encoder
from ssl_harness.data.downloads import IMAGENET_10
from ssl_harness.report import writer

FILES = "report.md", "report.html", "results.json", "predictions.csv", "encoder.pt", "model.pt"
METHODS = {"p1": ["Random", "BYOL", "BBYOL"], "p2": ["CrossSiam"], "scale-model": ["BBYOL"]}


def photos(root):
    write_folder(root, [f"{c}/{i}.png" for i in range(12) for c in "abc"])
    return root


def left_in(out):
    return {name: (out / name).read_bytes() for name in FILES}


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.slow
def test_the_report_and_the_exports_depend_on_neither_order_nor_place(run, tmp_path, seed):
    r = random.Random(seed)
    jobs = [(name, m, s) for name, methods in METHODS.items() for m in methods for s in (0, 1)]
    jobs = r.sample(jobs, 4)
    found = []
    for number, order in enumerate((jobs, jobs[::-1] if seed % 2 else r.sample(jobs, 4))):
        for place, (name, method, job_seed) in enumerate(order):
            data = photos(tmp_path / f"{number}/{place}/photos")  # written anew, somewhere else
            if r.random() < 0.5 and place < 3:
                data = data.rename(data.with_name("renamed"))
            line = f"{name} --methods {method} --seeds {job_seed}"
            run(line, "--data", data, out=tmp_path / f"out{number}")
        found.append(left_in(tmp_path / f"out{number}"))
        assert {(row["experiment"], row["seed"]) for row in run.results["rows"]} == {
            (name, job_seed) for name, _, job_seed in jobs
        }
    for name in FILES:
        assert found[0][name] == found[1][name], name


@pytest.mark.slow
def test_separate_commands_leave_what_one_command_would_and_train_nothing_for_it(run, monkeypatch):
    run("p1 --methods BBYOL Random --seeds 0 1", out=run.out.with_name("one"))
    run("p1 --methods BBYOL --seeds 0 1 --retrain")
    steps = steps_taken(monkeypatch)
    run("p1 --methods Random --seeds 0 1")
    assert len(steps) == 2 * (3 * 6 + 3)  # its probes and fine-tunings
    for name in "predictions.csv", "encoder.pt", "model.pt", "results.json":
        assert left_in(run.out)[name] == left_in(run.out.with_name("one"))[name], name
    shutil.rmtree(run.out / "encoders")
    run("p1 --methods Random")
    assert len(steps) == 63 and "those of BBYOL" in (run.out / "report.md").read_text("utf-8")


def test_a_touched_or_zipped_folder_joins_its_seeds_and_a_changed_image_does_not(run, tmp_path):
    data = photos(tmp_path / "photos")
    run("p1 --methods Random --seeds 0 --data", data)
    os.utime(data / "a/0.png", (1e9, 1e9))
    run("p1 --methods Random --seeds 1 --data", data)
    run("p1 --methods Random --seeds 2 --data", shutil.make_archive(data, "zip", data))
    assert run.results["settings"]["seeds"] == [0, 1, 2]
    shutil.copy(data / "a/0.png", data / "b/0.png")
    run("p1 --methods Random --seeds 3 --data", data)
    assert run.results["settings"]["seeds"] == [3]


def test_two_copies_of_imagenet_are_not_averaged_as_seeds(run, tmp_path):
    names = [f"{s}/{c}/{i}.png" for s in ("train", "val") for c in IMAGENET_10 for i in range(2)]
    for seed, order in enumerate((names, names[::-1], names[::-1])):
        write_folder(tmp_path / str(seed), order)
        line = f"p1 --methods Random --seeds {seed} --data imagenet10 --imagenet"
        run(line, tmp_path / str(seed))
    assert run.results["settings"]["seeds"] == [1, 2]
    assert "because they had other images: Random at seed 0" in run.printed


def test_given_weights_are_recorded_and_named_truly(run, tmp_path):
    path = tmp_path / "start.pt"
    for seed in (0, 1):
        torch.save(build_encoder("pooled", (4, 8)).state_dict(), path)
        rows = run(f"p1 --methods Random --seeds {seed} --weights", path)
    assert {(row["method"], row["seed"]) for row in rows} == {("Given weights", 1)}
    assert run.results["settings"]["weights"].startswith("start.pt (SHA-256 ")
    report = (run.out / "report.md").read_text("utf-8")
    assert "| --weights | start.pt" in report and "Random" not in report + run.printed


@pytest.mark.parametrize(
    "data, is_theirs", [("cifar10", True), ("cifar100", False), ("./cifar10.npz", False)]
)
def test_published_numbers_stand_only_beside_the_papers_own_data(
    tmp_path, monkeypatch, data, is_theirs
):
    monkeypatch.chdir(tmp_path)
    write_npz(tmp_path / "cifar10.npz")
    plan = plan_of(f"p2 --preset paper --dry-run --device cpu --data {data}".split())
    name = plan.jobs[0].train.name
    who = {"experiment": "p2", "method": "CrossSiam", "data": name, "seed": 0, "folds": 2}
    row = who | {"members": 1, "fold": 0, "metric": "linear_accuracy", "value": 0.5}
    result = who | {"rows": [row], "curves": [], "pretrain_data": name, "settings": {"samples": 4}}
    report = writer.Report(plan, [result | {"label": "ours"}])
    report.write_section(report.sections[0])
    report.page.bullets(report.caveats())
    text = str(report.page.blocks)
    assert ("published" in text, "no reproduction" in text) == (is_theirs, not is_theirs)


def test_the_real_share_of_the_labels_is_shown(run):
    write_npz(run.data, y_train=np.arange(48) // 4, y_test=np.arange(12))
    rows = run("p1 --methods Random --labels 0.1 0.5")
    used = {row["labels"]: row.get("labels_used") for row in rows if "labels" in row}
    assert used == {0.01: 0.25, 0.1: 0.25, 0.5: None}
    assert "25% (asked: 10%)" in (run.out / "report.md").read_text("utf-8")
    assert "gives 12 of the 48 labels" in run.printed


def test_too_few_images_choose_no_epoch_unless_asked_and_then_with_a_warning(run):
    for preset in "quick-cpu", "quick-gpu", "speedrun", "study":
        line = f"p1 --preset {preset} --device cpu --data shapes --train-limit 50 --dry-run"
        assert plan_of(line.split()).jobs[0].settings.holdout == 0
    run("p1 --methods Random")
    assert "held-out" not in run.printed
    run("p1 --methods Random --holdout 0.25")
    assert "only 12 held-out images pick the best epoch" in run.printed


def test_a_cycle_that_is_too_short_for_noise_gets_a_warning_in_the_report(run):
    for flags, is_warned in ("", True), ("--min-steps 5", False), ("--temperature 0", False):
        run(f"p1 --methods BBYOL {flags}")
        assert ("has no noise" in (run.out / "report.md").read_text("utf-8")) == is_warned


@pytest.mark.slow
def test_the_advice_on_a_damaged_marker_works(run, monkeypatch):
    expected, marker = run("p1 --methods BBYOL"), run.out / "work/store.json"
    marker.write_bytes(b"{")
    assert f"cannot read {marker}" in run.fails("p1 --methods BBYOL")
    marker.unlink()
    steps = steps_taken(monkeypatch)
    assert values(run("p1 --methods BBYOL")) == values(expected) and not steps


def test_whatever_would_be_replaced_first_moves_to_reports(run):
    replaced = "figures/pairs.png", "report.md", "report.html", "model.pt"
    for name in (*replaced, *(kept := ("reports/0001/notes.txt", "figures/a.png"))):
        (run.out / name).parent.mkdir(parents=True, exist_ok=True)
        (run.out / name).write_bytes(b"mine")
    run("p1 --methods BBYOL"), run("p1 --methods BBYOL")  # the second replaces nothing
    first = left_in(run.out)
    run("p2 --methods CrossSiam --tau 0.5")
    for name in (*kept, *(f"reports/0002/{name}" for name in replaced)):
        assert (run.out / name).read_bytes() == b"mine"
    assert left_in(run.out / "reports/0003") == first and not (run.out / "reports/0004").exists()
    assert [*run.out.rglob("p1-entropy*")] == [run.out / "reports/0003/figures/p1-entropy-toy.png"]


def test_a_file_that_is_named_like_an_unfinished_download_is_kept(run):
    run.out.mkdir()
    (mine := run.out / "model.pt.part").write_bytes(b"mine")
    run("p1 --methods BBYOL")
    assert mine.read_bytes() == b"mine"
