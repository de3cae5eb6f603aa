"""In the command: an augmentation, the choice of a baseline, and the order of the jobs."""

import re

import pytest
import torch
from helpers import edited, pictures, steps_taken, values, write_npz
from pretend_gpu import PretendGpu

import evaluate
from ssl_harness.report import galleries


@pytest.fixture
def run(run):
    x, y = pictures(30, seed=2)  # enough test images for an interval
    write_npz(run.data, x_test=x, y_test=y)
    return run


def test_an_augmentation_changes_only_the_views(run, monkeypatch):
    monkeypatch.setitem(evaluate.AUGMENTATIONS, "same", lambda views, run: views)
    rows = run("p1 p2 --methods BBYOL BBYOL+same BYOL+csghmc+blur CrossSiam CrossSiam+blur")
    names = "BBYOL", "BBYOL+same", "BYOL+csghmc+blur", "CrossSiam", "CrossSiam+blur"
    plain, same, blurred, *crossed = (values(rows, method=name, metric="nll") for name in names)
    assert same == pytest.approx(plain, abs=1e-4) and blurred != pytest.approx(plain, abs=1e-4)
    assert crossed[0] != crossed[1] != []


def test_a_mistaken_name_is_refused(run):
    assert "Did you mean 'blur'?" in run.fails("--methods BBYOL+blurr")
    assert "two augmentations" in run.fails("--methods BBYOL+blur+blur")
    assert "lack 'CrossSiam+blur'" in run.fails("p1 --methods CrossSiam+blur")


@pytest.mark.parametrize("card", [None, "apple"])
def test_a_run_that_is_stopped_inside_an_epoch_goes_on_with_the_same_views(run, monkeypatch, card):
    monkeypatch.setattr("ssl_harness.work.store.LONG_EPOCH_SECONDS", 0)
    line = "p1 --methods BBYOL+blur --explore 0" + (" --device mps" if card else "")
    with PretendGpu(card, monkeypatch) if card else torch.enable_grad():
        expected = run(line, out=run.out.with_name("whole"))
        with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit, match="130"):
            steps_taken(patch, 4 if not card else 8)  # the pretend GPU tells of each step twice
            run(line)
        assert run(line) == expected


def test_the_picture_of_pairs_shows_each_methods_own_views(run, monkeypatch):
    shown = {}
    monkeypatch.setitem(evaluate.AUGMENTATIONS, "white", lambda views, run: views * 0.01 + 0.99)
    monkeypatch.setattr(galleries, "gallery", lambda _, strips, __: shown.update(strips))
    run("p1 --methods BBYOL+white")  # another command's job is shown too
    run("p1 --methods BBYOL", draw=True)
    darkest = {name: min(picture.min() for picture, _ in shown[name]) for name in shown}
    assert darkest["BBYOL+white\nview 2"] > 0.98 and darkest["BBYOL\nview 2"] < 0.5


def compared(run):
    return re.findall(r"^  (.* vs .*?) {2,}.* ± ", run.printed.split("with the baseline?")[1], re.M)


def test_the_baseline_is_chosen_without_training(run):
    line = "p1 --methods BYOL BBYOL BBYOL+blur"
    run(line)
    assert compared(run) == [
        *(f"BBYOL+blur vs BBYOL, {score}" for score in ("frozen", "fine-tuned", "NLL")),
        *(f"BBYOL+blur ENS vs BBYOL ENS, {score}" for score in ("fine-tuned", "NLL")),
    ]
    saved, nll = run.saved(), values(run(f"{line} --baseline BYOL"), metric="nll", members=1)
    assert compared(run)[0] == "BBYOL+blur vs BYOL, frozen" and run.saved() == saved
    assert re.search(rf"blur vs BYOL, NLL +{nll[2]:.3f} +{nll[0]:.3f}", run.printed)
    run(f"{line} --baseline BYOLL")
    assert "no baseline 'BYOLL', only BYOL, " in run.printed


def test_a_sweep_points_to_compare_which_lists_a_retrained_baseline_once(run, tmp_path, capsys):
    with edited():
        run("p1 --methods BBYOL+blur --snap-lr 0.3")
        assert "--baseline NAME`" in run.printed and "with the baseline?" not in run.printed
        run("p1 --methods BBYOL --snap-lr 0.1"), run("p1 --methods BBYOL --snap-lr 0.2")
    words = ["compare", run.out, "--metrics", "linear_accuracy", "--out", tmp_path / "c"]
    evaluate.main([*map(str, words), "--baseline", "BBYOL"])
    assert len(re.findall("^p1 .* BBYOL  ", capsys.readouterr().out, re.M)) == 2  # one a table


def test_with_no_method_of_ones_own_a_baseline_is_set_against_all_of_ours(run):
    run("p1 --methods Random BYOL BSimCLR")
    assert "with the baseline?" not in run.printed
    run("p1 --methods Random BYOL BSimCLR --baseline BSimCLR")
    assert {"Random vs BSimCLR, frozen", "BYOL vs BSimCLR, NLL"} <= {*compared(run)}


def test_compare_gives_the_interval_of_the_last_screen(run, tmp_path, capsys):
    run("p1 --methods BBYOL BBYOL+blur --seeds 0 1")
    cells = re.search(r"blur vs BBYOL, NLL +(.*)", run.printed)[1].split()
    words = ["compare", run.out, "--metrics", "nll", "--out", tmp_path / "c", "--baseline"]
    evaluate.main([*map(str, words), "BBYOL"])
    found = re.search(r"BBYOL\+blur .* 1 +BBYOL +NLL +(.*)", capsys.readouterr().out)
    assert found[1].split() == [cell for cell in cells if cell != "±"] != cells
    with pytest.raises(SystemExit, match="2"):
        evaluate.main([*map(str, words), "BYOL"])


def test_a_method_of_ones_own_runs_before_the_baselines(run, monkeypatch):
    monkeypatch.setitem(evaluate.RULES, "faulty", evaluate.Rule(lambda *_: 1 / 0))
    with edited(), pytest.raises(ZeroDivisionError):
        run("p1 --methods Random BBYOL BYOL+faulty")
    assert not [*run.out.glob("**/*.pt")]
