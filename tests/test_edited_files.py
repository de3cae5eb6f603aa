"""Edits in our own files, as a reader makes them: each in a copy, with a copy of a finished run."""

import json
import shutil
import subprocess
import sys

import pytest
from helpers import ROOT, values
from sabotage import EDITS as SABOTAGE

import evaluate

COMMAND = "p1 p2 --methods BBYOL CrossSiam"
TOP_2 = """top = inside.topk(2).indices
        work.report({"top2": (top == y[:, None]).any(1).float().mean().item()}, **row)
        # Section 5.3"""
HARMLESS = [  # the file, what it says, and what it says instead
    ("byol.py", "# line 5", "# the fifth line\n\n"),
    ("csghmc.py", '"""', '"""My notes. '),
    ("ssl_harness/finetuning.py", "steps: int) -> float", "steps: float) -> float"),
    ("evaluate.py", "# Section 5.3", TOP_2),
    ("evaluate.py", 'case "SimCLR":', 'case "Mine":\n            pass\n        case "SimCLR":'),
    ("ssl_harness/options/methods.py", "RULES = {", 'RULES = {"mine": Rule(lambda *_: None),'),
    ("ssl_harness/options/experiments.py", "(RANDOM, BYOL, SNAP, BB", "(RANDOM, SIMCLR, SNAP, BB"),
    ("ood.py", "def demo(", "def unused():\n    pass\n\n\ndef demo("),
]
NO_EMA = "csghmc.py", "        model.after_step()", "        # model.after_step()"
FOLD_SEED = "ssl_harness/work/lab.py", "0 if run.same_start else fold", "fold"
GELU = "ssl_harness/networks.py", "nn.ReLU(inplace=True)", "nn.GELU()"


def edited_copy(run, *edits):
    copy = run.out.with_name("copy")
    shutil.copytree(ROOT / "ssl_harness", copy / "ssl_harness")
    for path in ROOT.glob("*.py"):
        shutil.copy(path, copy)
    for file, old, new in edits:
        text = (copy / file).read_text("utf-8")
        assert old in text
        (copy / file).write_text(text.replace(old, new, 1), "utf-8")
    (copy / "plot.py").write_text("raise SystemExit('nothing imports this')", "utf-8")

    def command(*words):
        script = "import evaluate, ssl_harness.report.figures as f; f.render = lambda *_: b''"
        words = [sys.executable, "-c", f"{script}; evaluate.main()", *map(str, words)]
        return subprocess.run(words, cwd=copy, capture_output=True, encoding="utf-8")

    return command


def rows_in(out):
    return json.loads((out / "results.json").read_bytes())["rows"]


@pytest.mark.slow
def test_comments_metrics_and_additions_train_nothing_and_nothing_is_said(run):
    original, stored = run(COMMAND, "--seeds", 0, 1), run.saved()
    done = edited_copy(run, *HARMLESS)(*run.arguments(COMMAND))
    assert done.returncode == 0 and "note:" not in done.stdout and run.saved() == stored
    rows = rows_in(run.out)
    assert [row for row in rows if row["metric"] != "top2"] == original
    assert values(rows, metric="top2", seed=1)  # this command was for seed 0 alone


@pytest.mark.slow
@pytest.mark.parametrize("edit", [NO_EMA, FOLD_SEED])
def test_a_changed_statement_trains_again_and_its_file_is_named(run, edit, tmp_path):
    original = run("p2 --methods CrossSiam")
    done = edited_copy(run, edit)(*run.arguments("p2 --methods CrossSiam"))
    assert f"note: {edit[0]} changed" in done.stdout and rows_in(run.out) != original
    evaluate.main(["compare", str(run.out), "--out", str(tmp_path)])
    table = (tmp_path / "comparison.csv").read_text("utf-8")
    assert f",{edit[0]}," in table and ",original," in table


@pytest.mark.slow
def test_a_model_is_refused_by_code_that_would_answer_differently(run):
    run("p1 --methods BBYOL")
    done = edited_copy(run, GELU)("predict", run.data, "--model", run.out)
    assert done.returncode == 2 and "has changed since this model was trained" in done.stderr


def test_every_sabotage_still_finds_its_line():
    for name, (file, old, _) in SABOTAGE.items():
        assert old in (ROOT / file).read_text("utf-8"), name
