"""The command line: help, mistakes, presets and the dry run."""

import io
import re
import sys
from dataclasses import fields

import pytest
from helpers import make_job, parse, write_npz

import evaluate
from ssl_harness.options import cli
from ssl_harness.options.experiments import BBYOL, EXPERIMENTS
from ssl_harness.options.presets import PRESETS, resolve_settings, table_2_lr
from ssl_harness.options.settings import Settings, flag


def test_no_arguments_print_the_help(capsys):
    with pytest.raises(SystemExit) as stop:
        evaluate.main([])
    assert stop.value.code == 0
    entries = re.findall(r"^  ([\w-]+)", capsys.readouterr().out, re.MULTILINE)
    assert set(entries) >= {*EXPERIMENTS, *(flag(entry.name) for entry in fields(Settings))}


def test_the_first_line_names_the_device_the_preset_and_the_data(run):
    run("p1 --methods Random")
    assert all(word in run.printed.splitlines()[0] for word in ("cpu", "quick-cpu", "toy.npz"))


@pytest.mark.parametrize(
    "mistake, answer",
    [
        ("crossiam", "Did you mean 'crosssiam'?"),
        ("--epoch 3", "Did you mean '--epochs'?"),
        ("--data cifar-1O", "Did you mean 'cifar10'?"),
        ("--methods bbyol", "Did you mean 'BBYOL'?"),
        ("--encoder resnet", "Did you mean 'resnet18'?"),
        ("--device gpu", "Known: cuda, mps, cpu"),
        ("--preset paper", "either --quick or --preset"),
        ("--ood nowhere/photos", "does not exist"),
        ("--weights nowhere.pt", "does not exist"),
        ("--tau 1.5", "--tau must lie in [0, 1]"),
        ("--temperature 0.01 0.1", "--temperature takes one value"),
        ("--encoder=small pooled", "--encoder takes one value"),
        ("--tau 0.5 crossiam", "Did you mean 'crosssiam'?"),
        ("--finetune-lr 1e39", "--finetune-lr must lie in"),
        ("--fold-weight-decay 1e39", "--fold-weight-decay must lie in"),
        ("--lr nan", "--lr must lie in"),
        ("--labels 10", "--labels must lie in (0, 1]"),
        ("--batch-size 1", "--batch-size must lie in"),
        ("--epochs many", "invalid int value"),
        ("--samples 3", "need --epochs 3 or more"),
        ("--epochs 5 --cycle-epochs 2", "would end inside a cycle"),
        ("--folds 30", "too few for 30 folds"),
    ],
)
def test_a_mistake_gets_one_message_before_anything_is_written(run, mistake, answer):
    assert answer in run.fails(mistake)
    assert not run.out.exists()


def test_an_unwritable_out_is_refused(run):
    assert "cannot write to --out" in run.fails(out=run.data / "inside-a-file")


def test_output_survives_a_cp1252_console(run, tmp_path, monkeypatch):
    console = io.TextIOWrapper(io.BytesIO(), "cp1252")
    monkeypatch.setattr(sys, "stdout", console)
    run("p1 --methods Random --data", write_npz(tmp_path / "猫.npz"))
    assert b"p1 on \\u732b" in console.buffer.getvalue()


@pytest.mark.parametrize("preset", PRESETS)
def test_every_preset_names_its_origins(preset):
    for experiment in EXPERIMENTS.values():
        settings, origins = resolve_settings(PRESETS[preset], experiment, {"samples": 2})
        assert (settings.samples, origins.pop("samples")) == (2, "the command line")
        assert all(origin.startswith(("P1", "P2", "us", "the code")) for origin in origins.values())


def test_the_paper_preset_has_the_papers_values():
    run = make_job(BBYOL, preset="paper").runs[0]
    assert (run.epochs, run.cycles, run.samples, run.batch_size) == (1000, 20, 4, 256)
    assert (run.lr, run.temperature, run.momentum, run.explore) == (0.2, 0.1, 0.9, 0.8)
    rates = [table_2_lr("stl10", "cifar100", share) for share in (1.0, 0.5, 0.25, 0.1)]
    assert rates == [5e-4, 3e-4, 4e-4, 5e-4]


def test_quick_follows_the_device():
    assert parse(["--quick", "--device", "cpu"]).preset == "quick-cpu"


@pytest.mark.slow
def test_a_dry_run_at_paper_scale_downloads_and_writes_nothing(tmp_path, capsys):
    folders = ["--out", str(tmp_path / "out"), "--data-dir", str(tmp_path / "cache")]
    assert evaluate.main(["ood", "--preset", "paper", "--dry-run", *folders]) == 0
    printed = capsys.readouterr().out
    assert printed.count("390,000 steps") == 9  # 3 methods, 3 seeds
    assert "stl10_binary.tar.gz (2640 MB): to download" in printed
    assert not list(tmp_path.iterdir())


def test_a_dry_run_counts_local_images_and_finished_work(run):
    run("p1 --methods BBYOL")
    run("p1 --methods BYOL BBYOL --dry-run")
    assert "48 train images, 12 test images, 3 classes" in run.printed
    assert re.findall(r"(\w+), seed 0 .* 6 steps(.*)", run.printed) == [
        ("BYOL", ""),
        ("BBYOL", ", stored"),
    ]


def test_hints_do_not_depend_on_the_colours_of_the_help(run, monkeypatch):
    monkeypatch.setattr(cli.Parser, "format_help", lambda _: "\x1b[36m--epochs\x1b[0m")
    assert "Did you mean '--epochs'?" in run.fails("--epoch 2")
