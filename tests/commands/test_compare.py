"""The `compare` command."""

import csv
import shutil

import pytest
from helpers import edited, scaled, values, write_npz
from matplotlib.figure import Figure
from PIL import Image

import byol
import evaluate
from ssl_harness.report import figures
from ssl_harness.work import edits


@pytest.fixture
def compare(run, tmp_path):
    """Returns the lines of the table, and keeps the figure."""

    def command(*words):
        def keep(plot, title):
            plot(figure := Figure())
            command.figure, command.title = figure, title
            return run.render(plot, title) if "--metrics" in words else {"png": b"", "pdf": b""}

        run.monkeypatch.setattr(figures, "render", keep)
        evaluate.main(["compare", *map(str, words), "--out", str(tmp_path / "compared")])
        command.printed = run.capsys.readouterr().out
        with open(tmp_path / "compared/comparison.csv", encoding="utf-8-sig", newline="") as file:
            return list(csv.DictReader(file))

    return command


def settings_in(lines):
    columns = [*lines[0]]
    return columns[columns.index("members") + 1 : columns.index("seeds")]


def test_a_sweep_within_one_folder_and_across_two(run, compare, tmp_path):
    nll = {}
    for lr, out in (0.05, run.out), (10e-3, tmp_path / "other"), (0.2, run.out):
        rows = run(f"p1 --methods BBYOL --lr {lr} --seeds 0 1", out=out)
        nll[lr] = sum(values(rows, method="BBYOL ENS", metric="nll")) / 2
    lines = compare(run.out, tmp_path / "other", "--metrics", "nll", "accuracy")
    assert settings_in(lines) == ["lr"] and {line["seeds"] for line in lines} == {"2"}
    ensembles = [line for line in lines if line["method"] == "BBYOL ENS"]
    assert [(x["lr"], x["NLL"][:5]) for x in ensembles] == [
        (str(lr), f"{nll[lr]:.3f}") for lr in sorted(nll)
    ]
    assert all(line["NLL"] in compare.printed for line in lines)
    ax = compare.figure.axes[0]
    assert [tick.get_text() for tick in ax.get_xticklabels()] == ["0.01", "0.05", "0.2"]
    assert [*ax.containers[1][0].get_ydata()] == pytest.approx([nll[lr] for lr in sorted(nll)])
    with Image.open(tmp_path / "compared/comparison.png") as image:
        assert image.convert("L").entropy() > 0.2
    assert len(compare(run.out)) == 6


def test_baselines_are_level_lines_and_the_bars_are_95_percent_intervals(run, compare):
    for lr in 0.01, 0.2:
        rows = run(f"p1 --methods Random BBYOL --samples 1 --lr {lr} --seeds 0 1")
    compare(run.out, "--metrics", "nll")
    (ax,), (a, b) = compare.figure.axes, values(rows, method="BBYOL", metric="nll")
    (level,) = (line for line in ax.lines if line.get_color() == "0.5")
    untrained = values(rows, method="Random", metric="nll")
    assert level.get_ydata()[0] == pytest.approx(sum(untrained) / 2)
    (x, low), (_, high) = ax.containers[0][2][0].get_segments()[-1]
    assert (x, high - low) == pytest.approx((0.2, 12.706 * abs(a - b)), rel=1e-3)
    assert (ax.get_xlabel(), ax.get_xscale()) == ("lr", "log")
    assert ax.get_title() == "fine-tuned on 100% of the labels"
    assert compare.title == "By lr: p1 on toy (means of 2 seeds, with 95% intervals)"


def test_an_experiments_own_settings_are_no_difference_and_each_of_the_users_is(run, compare):
    run("p1 p2 leakage --methods Random CrossSiam")
    assert settings_in(compare(run.out)) == []
    run("p2 --methods CrossSiam --no-same-start --widths 4 6")
    lines = compare(run.out, "--methods", "CrossSiam")
    assert settings_in(lines) == ["widths", "same-start"]
    assert {line["widths"] for line in lines} == {
        "4 8",
        "4 6",
    } and "Random" not in compare.printed


@pytest.mark.slow
def test_runs_are_never_merged_over_other_images_or_other_code(run, compare, tmp_path):
    run("p1 --methods BYOL --samples 1")
    shutil.copytree(run.out, tmp_path / "copy")
    assert settings_in(compare(run.out, tmp_path / "copy")) == ["run"]
    assert [tick.get_text() for tick in compare.figure.axes[0].get_xticklabels()][0].endswith(
        "copy"
    )
    with edited(*scaled(byol, "regression_loss", 2)):
        run("p1 --methods BYOL --samples 1 --seeds 1")
    lines = compare(run.out)
    assert settings_in(lines) == ["code"] and [line["seeds"] for line in lines] == ["1", "1"]
    write_npz(run.data, seed=3)
    run("p1 --methods BYOL --samples 1 --seeds 2", out=tmp_path / "copy")
    assert settings_in(lines := compare(tmp_path / "copy")) == ["inputs"] and len(lines) == 2


def test_mistakes_get_one_message(run, compare, tmp_path):
    run("p2 --methods CrossSiam")
    for words, cause in (
        ([tmp_path], "is not the --out of a run"),
        ([run.out, "--methods", "Crosssiam"], "Did you mean 'CrossSiam'?"),
        ([run.out, "--metrics", "nl"], "Did you mean 'nll'?"),
        ([run.out, "--metrics", "cka"], "none of the metrics cka"),
    ):
        with pytest.raises(SystemExit, match="2"):
            compare(*words)
        assert cause in run.capsys.readouterr().err
    assert "must be the first word" in run.fails("compare")


def test_renamed_data_keeps_its_seeds_and_weights_count_only_where_they_are_used(run, compare):
    run("p1 --methods Random")
    run("p2 --methods CrossSiam")
    run("p1 --methods Random --seeds 1 --data", shutil.copy(run.data, run.data.with_stem("copy")))
    assert [
        line["seeds"] for line in compare(run.out, run.out / "../out", "--methods", "Random")
    ] == ["2"]
    weights = shutil.copy(run.out / "encoder.pt", run.out.with_name("start.pt"))
    run("p2 --methods CrossSiam --weights", weights)
    assert "--weights is for P1" in run.printed and "weights" not in run.results["settings"]
    assert settings_in(compare(run.out)) == []
    assert "replace its own --weights" in run.fails("p1 --weights", run.out / "encoder.pt")
    run("p1 --methods Random --weights", weights)
    assert settings_in(compare(run.out)) == [
        "finetune-rates",  # given weights bring the rule for the rate with them
        "weights",
    ]


def test_a_programs_sweep_is_one_curve_and_its_calls_are_never_averaged(run, compare, monkeypatch):
    monkeypatch.setattr(edits, "is_program", lambda *_: True)
    for lr in 0.01, 0.2:
        run(f"p1 --methods BBYOL --samples 1 --lr {lr}")
    assert settings_in(compare(run.out)) == ["lr"]
    run("p1 --methods BBYOL --samples 1 --lr 0.2 --seeds 1")
    lines = compare(run.out)
    assert [line["code"] for line in lines] == [
        *["version 1"] * 2,
        "version 1, run 2",
    ]
