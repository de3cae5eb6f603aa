"""What a user sees of a pre-training while it runs."""

import csv
import re
from pathlib import Path

import pytest
import torch
from helpers import steps_taken, write_npz
from torch import nn

import csghmc
from ssl_harness import networks
from ssl_harness.work import chain, watch

BBYOL = "p1 --methods BBYOL --epochs 4 --cycle-epochs 2 --explore 0.5"


def lines_of(run):
    with open(run.out / "watch.csv", encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_each_cycle_is_written_as_it_ends(run, monkeypatch):
    early = []
    steps_taken(monkeypatch, stop_at=7, stop=lambda: early.extend(lines_of(run)))
    run(BBYOL, "--data", write_npz(run.out.with_name("=猫.npz")))
    lines = lines_of(run)
    assert [(x["step"], x["cycle"]) for x in lines] == [("6", "1"), ("12", "2")]
    assert early == lines[:1] and {(x["format"], x["data"]) for x in lines} == {("2", "'=猫")}
    assert list(run.out.glob(f"encoders/*{lines[0]['run']}"))
    assert float(lines[1]["knn_accuracy"]) > 0.6 and 0.02 < float(lines[1]["spread"]) < 1


def test_the_temperatures_are_those_of_the_noisy_steps_and_join_a_file_of_format_1(
    run, monkeypatch
):
    old = dict.fromkeys(watch.COLUMNS[:-2], "1")
    run.out.mkdir()
    (run.out / "watch.csv").write_text(f"{','.join(old)}\n{','.join(old.values())}", "utf-8-sig")

    def step_and_its_negative(sampler):
        return sampler.param_groups[0]["step"] * torch.tensor([1.0, -1])

    monkeypatch.setattr(csghmc.CSGHMC, "temperatures", step_and_its_negative)
    run(BBYOL, "--methods", "BBYOL", "BYOL")
    lines = lines_of(run)
    found = [[line[name] for name in watch.COLUMNS[-2:]] for line in lines]
    assert found == [*[["", ""]] * 3, ["5", "-5"], ["11", "-11"]]
    assert old.items() < lines[0].items()


def test_a_run_of_one_cycle_is_seen_before_its_end_and_asked_about_its_validation_fold(
    run, monkeypatch
):
    seen, look = [], watch.Watch.look
    monkeypatch.setattr(watch.Watch, "look", lambda w, *rest: seen.append(w) or look(w, *rest))
    monkeypatch.setattr(watch, "FEWEST_IMAGES", 48)
    run("p2 --methods CrossSiam --folds 4 --fold-epochs 3")
    assert [line["step"] for line in lines_of(run)] == ["3", "6", "9", "12"]
    assert int(seen[0].held.sum()) == 12


def test_watching_changes_no_number_even_with_a_layer_that_is_always_random(run, monkeypatch):
    class Noisy(nn.Module):
        def forward(self, x):
            return x + 0.1 * torch.randn_like(x)

    def noisy():
        return nn.Sequential(nn.Flatten(), nn.Linear(192, 6), nn.BatchNorm1d(6), Noisy())

    monkeypatch.setitem(networks.ENCODERS, "noisy", noisy)
    command = "p2 --methods CrossSiam --fold-encoder noisy --min-steps 8"  # it looks in mid-epoch
    run(command)
    monkeypatch.setattr(watch.Watch, "is_due", lambda *_: False)
    run(command, out=run.out.with_name("unwatched"))
    both = [torch.load(out / "encoder.pt") for out in (run.out, run.out.with_name("unwatched"))]
    torch.testing.assert_close(*both, atol=0, rtol=0)


def test_a_run_that_goes_on_writes_no_line_twice(run, monkeypatch):
    command = "p2 --methods CrossSiam --min-steps 8"
    steps_taken(monkeypatch, stop_at=5)
    with pytest.raises(SystemExit, match="130"):
        run(command)
    run(command)
    assert [line["step"] for line in lines_of(run)] == ["4", "8", "12", "16"]


def test_a_collapse_of_the_features_or_of_the_projections_shows_at_once(run, monkeypatch):
    run(BBYOL)
    assert "collapsed" not in run.printed
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(watch, "apply", lambda encoder, x, *_: torch.ones(len(x), 8))
        run(BBYOL, "--seeds", 1)
    assert re.search(r"step 6: spread 0.00, .* \(collapsed\)", run.printed)
    monkeypatch.setattr(
        chain, "mlp", lambda *widths: networks.mlp(*widths).append(nn.Threshold(9, 1))
    )
    run(BBYOL, "--seeds", 2)
    assert re.search(r"step 6: spread 0.[1-9].* projections 0.00 \(collapsed\)", run.printed)


def test_a_file_that_is_held_open_or_is_not_ours_costs_only_its_lines(run, monkeypatch):
    run("p1 --methods Random")
    (run.out / "watch.csv").write_bytes(b"my,notes\n")
    run(BBYOL)
    assert (run.out / "watch.csv").read_bytes() == b"my,notes\n" and "left as it is" in run.printed

    def refuse(path, *given, opener=Path.open, **named):
        if path.name == "watch.csv" and "encoding" in named:
            raise PermissionError(13, "Access is denied")
        return opener(path, *given, **named)

    monkeypatch.setattr(Path, "open", refuse)
    assert run(BBYOL, "--seeds", 1) and "this line is missing" in run.printed


def test_a_watch_file_without_its_last_newline_gets_a_row_of_its_own(tmp_path):
    watch.append(path := tmp_path / "watch.csv", ["1"] * 14)
    path.write_bytes(path.read_bytes().rstrip())
    watch.append(path, ["2"] * 14)
    assert path.read_text("utf-8-sig").split()[1:] == [",".join(n * 14) for n in "12"]
