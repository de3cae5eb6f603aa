"""Work done by our unedited code is reused. A stage that runs yours is run every time."""

import importlib
import json
import shutil
import subprocess
import sys
from dataclasses import replace
from functools import partial

import other_solution
import pytest
import torch
from helpers import ROOT, steps_taken, values
from release.shipped import PATH, definitions
from sabotage import EDITS as SABOTAGE

import byol
import crosssiam
import csghmc
import evaluate
import frechet
import ood
from ssl_harness import augment, finetuning, networks, probing, whitening
from ssl_harness.options import experiments
from ssl_harness.randomness import generator_for
from ssl_harness.work import plan

slow = pytest.mark.slow
BBYOL, CROSSSIAM = "p1 --methods BBYOL", "p2 --methods CrossSiam"
NOTE = "runs every time"


def scaled(module, name, factor):
    function = getattr(module, name)
    return module, name, lambda *given, **named: factor * function(*given, **named)


def kinds(files):
    return {path.name.split("-")[0] for path, _ in files if path.parent.name == "work"}


def fresh(run, command):
    run.count = getattr(run, "count", 0) + 1
    return run(command, out=run.out.with_name(f"fresh{run.count}"))


def first_images(images, count, seed):
    return images.part(torch.arange(count), f"{count} at seed {seed}"), images


P2 = {"pretraining", "probe", "logits", "neighbours"}
P1 = P2 | {"finetuning"}
EDITS = {  # the command; the edit; and the work that must be done again, which is no more
    "a loss": (BBYOL, scaled(byol, "regression_loss", 1.001), P1),
    "when noise begins": (BBYOL, (csghmc, "is_noisy", lambda k, K, _: k % K >= 0.6 * K), P1),
    "a constant": (BBYOL, (augment, "LUMA", (0.3, 0.587, 0.114)), P1),
    "the encoder": (BBYOL, (networks.Pool, "forward", lambda _, x: x.amax(dim=(2, 3)) ** 2), P1),
    "the whitening": (BBYOL, (whitening, "LARGEST_PATCH", 4), P1),
    "a function of torch": (f"{BBYOL} --explore 0", scaled(torch, "randn", 2), P1),
    "one of torch's for another": ("p1 --methods BYOL", (evaluate, "SGD", torch.optim.RMSprop), P1),
    "a class of torch": (BBYOL, (torch.nn, "ReLU", torch.nn.SiLU), P1),
    "a partial": (BBYOL, (torch.nn, "BatchNorm1d", partial(torch.nn.BatchNorm1d, eps=0.5)), P1),
    "fine-tuning": (
        BBYOL,
        (finetuning, "learning_rates", lambda lr, _, n: [lr] * n),
        P1 - {"pretraining", "probe"},
    ),
    "the probe": (CROSSSIAM, scaled(probing, "cosine", 0.99), P2 - {"pretraining"}),
    "the folds": (
        CROSSSIAM,
        (crosssiam, "stratified_folds", lambda y, *_: torch.arange(48) % 2),
        P2,
    ),
    "their seed": (CROSSSIAM, (evaluate, "generator_for", lambda *x: generator_for(*x, 1)), P2),
    "a distance": (CROSSSIAM, scaled(frechet, "frechet_distance", 2), set()),
    "the kNN distance": (BBYOL, scaled(ood, "knn_distance", -1), {"neighbours"}),
    "a metric's default": (BBYOL, (ood.ece, "__defaults__", (1,)), set()),
}


@slow
@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_redoes_its_stages_every_time_and_undoing_it_costs_nothing(run, edit):
    command, change, redone = EDITS[edit]
    original = run(command)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(*change)
        for _ in range(2):
            before, edited = run.saved(), run(command)
            assert kinds(run.saved().items() - before.items()) == redone
            assert run.printed.count(NOTE) == ("logits" in redone)
        assert edited == fresh(run, command) != original
    after = run.saved()
    assert run(command) == original and run.saved() == after and "note" not in run.printed


def test_the_list_of_our_own_code_is_up_to_date():
    assert definitions() == {*PATH.read_text("utf-8").split()}, "run tests/release/shipped.py"


def test_every_sabotage_still_finds_its_line():
    for name, (file, old, _) in SABOTAGE.items():
        assert old in (ROOT / file).read_text("utf-8"), name


@slow
def test_an_edit_to_one_method_leaves_the_others_alone(run, monkeypatch):
    run(command := "p1 p2 --methods Random BYOL ParaSiam")
    before = run.saved()
    monkeypatch.setattr(csghmc.CSGHMC, "step", None)
    monkeypatch.setattr(crosssiam.CrossSiam, "targets", None)
    monkeypatch.setitem(networks.ENCODERS, "resnet18", None)
    run(command)
    assert run.saved() == before


MODULES = {  # each has a `loss` that depends on what the test writes in place of WEIGHT
    "the environment": "import os\nweight = lambda: float(os.getenv('W'))",
    "a file": "def weight():\n    return float(open(__file__).read().split()[-1])",
    "a decorator": "@(lambda f, w=WEIGHT: lambda: w)\ndef weight():\n    pass",
    "TorchScript": "import torch\n@torch.jit.script\ndef weight():\n    return WEIGHT",
    "no source": "exec('weight = lambda: WEIGHT')",
}
LOSS = "\nloss = lambda p, z: -weight() * p.cos().mul(z.detach()).sum(1)\n# WEIGHT"


@slow
@pytest.mark.filterwarnings("ignore:.*jit")
@pytest.mark.parametrize("kind", MODULES)
def test_your_code_gives_a_fresh_runs_numbers_whatever_it_reads(run, tmp_path, monkeypatch, kind):
    monkeypatch.syspath_prepend(tmp_path)
    found = []
    for weight in "1.0", "20.0":  # the module is named like one of Python's
        (tmp_path / "sched.py").write_text(
            (MODULES[kind] + LOSS).replace("WEIGHT", weight), "utf-8"
        )
        monkeypatch.setenv("W", weight)
        monkeypatch.setitem(sys.modules, "sched", None)
        del sys.modules["sched"]
        monkeypatch.setattr(byol, "regression_loss", importlib.import_module("sched").loss)
        found.append(run(BBYOL))
    assert "sched.py" in run.printed and found[0] != found[1] == fresh(run, BBYOL)


def noisy_labels(job, paper=evaluate.sample_and_average):
    job.train.y[::2] = 0
    return paper(job)


def another_model(job, paper=evaluate.sample_and_average):
    with pytest.MonkeyPatch.context() as patch:  # only while the job runs
        patch.setattr(*scaled(byol, "regression_loss", 2))
        return paper(job)


def darker_images(job, paper=evaluate.sample_and_average):
    return paper(replace(job, unlabelled=replace(job.unlabelled, x=job.unlabelled.x // 4)))


def given(change):
    return lambda encoder, x, y, f=evaluate.finetune, **named: f(*change(encoder, x, y), **named)


@slow
@pytest.mark.parametrize(
    "change, flag",
    [
        ((evaluate, "sample_and_average", noisy_labels), "--adopt"),
        ((evaluate, "sample_and_average", another_model), ""),
        ((evaluate, "sample_and_average", darker_images), "--adopt"),
        ((plan, "few_images", first_images), "--adopt"),
        ((evaluate, "finetune", given(lambda e, x, y: (e, x[:15], y[:15]))), "--adopt"),
        ((evaluate, "finetune", given(lambda e, x, y: (e.requires_grad_(False), x, y))), "--adopt"),
        ((evaluate, "finetune", given(lambda e, x, y: (e.append(torch.nn.Tanh()), x, y))), ""),
    ],
)
@pytest.mark.parametrize("edit_first", [True, False])
def test_work_is_filed_under_what_it_was_really_given(run, change, flag, edit_first):
    command = f"{BBYOL} Random --pretrain-limit 20"
    original = fresh(run, command) if edit_first else run(command)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(*change)
        assert original != run(f"{command} {flag}") == fresh(run, command)
    assert run(command) == original


@slow
def test_one_command_never_computes_a_stage_twice(run, monkeypatch):
    calls = []  # a counter must not look like a further edit
    monkeypatch.setattr(byol, "ema_update", lambda *x: calls.append(other_solution.ema_update(*x)))
    run("p1 ensemble-size controls --methods BBYOL BYOL")
    assert len(run.saved("pretraining-*")) == 2 and len(run.saved("finetuning-*")) == 5


@slow
@pytest.mark.parametrize("stop_at", [4, 10])  # in pre-training, and in the second fine-tuning
def test_a_stopped_command_of_yours_goes_on_and_the_next_starts_afresh(run, monkeypatch, stop_at):
    monkeypatch.setattr(*scaled(byol, "regression_loss", 2))
    monkeypatch.setattr(
        evaluate, "finetune", given(lambda e, x, y: (e.append(torch.nn.Tanh()), x, y))
    )
    steps = steps_taken(monkeypatch, stop_at)
    with pytest.raises(SystemExit, match="130"):
        run(BBYOL)
    resumed, taken = run(BBYOL), len(steps)
    assert "goes on" in run.printed
    assert run(BBYOL) == resumed and taken == len(steps) - taken + 2  # the epoch in hand


@slow
def test_a_further_edit_does_not_go_on_from_the_earlier_ones_checkpoint(run, monkeypatch):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setattr(*scaled(byol, "regression_loss", 3))
        steps_taken(patch, stop_at=4)
        run(BBYOL)
    assert run.saved("*.checkpoint.pt")
    monkeypatch.setattr(*scaled(byol, "regression_loss", 2))
    assert run(BBYOL) == fresh(run, BBYOL)


@slow
def test_adopt_takes_the_same_codes_work_or_else_the_last_used(run, monkeypatch):
    def edited(factor, flag=""):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(*scaled(byol, "regression_loss", factor))
            return run(f"{BBYOL} {flag}")

    original, doubled, _, _ = run(BBYOL), edited(2), edited(3), run(BBYOL)
    stored = run.saved()
    assert edited(1, "--adopt") == original and edited(2, "--adopt") == doubled
    assert run(f"{BBYOL} --adopt") == original and run.saved() == stored
    assert edited(5, "--adopt --retrain") == edited(5) != doubled


@slow
def test_adopt_never_gives_our_code_the_work_of_yours(run):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(*scaled(byol, "regression_loss", 2))
        run(BBYOL)
    assert run(f"{BBYOL} --adopt") == fresh(run, BBYOL)


@slow
def test_seeds_of_different_code_are_never_averaged_and_those_of_the_same_are(run):
    first = run("p1 --methods Random BBYOL --seeds 0")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(*scaled(byol, "regression_loss", 2))
        run(f"{BBYOL} --seeds 2")
        rows = run("p1 --methods Random BBYOL --seeds 1")
    assert {row["seed"] for row in rows if row["method"] == "BBYOL"} == {1, 2}
    assert {row["seed"] for row in rows if row["method"] == "Random"} == {0, 1}
    assert "other code computed them: BBYOL at seed 0" in run.printed
    assert values(run("p1 --methods Random"), method="BBYOL") == values(first, method="BBYOL")


@slow
def test_an_edited_row_of_a_table_is_not_averaged_with_the_old_one(run, monkeypatch):
    p1 = experiments.EXPERIMENTS["p1"]
    run(f"{BBYOL} --seeds 0")
    for seed, row in (
        (1, replace(p1, methods=(replace(experiments.BBYOL, scale=0.5),))),
        (2, replace(p1, changes={"probe_batch_size": (7, "us")})),
    ):
        monkeypatch.setitem(experiments.EXPERIMENTS, "p1", row)
        assert {row["seed"] for row in run(f"{BBYOL} --seeds {seed}")} == {seed}


@slow
def test_retrain_does_all_again_and_leaves_other_jobs_alone(run, monkeypatch):
    steps = steps_taken(monkeypatch)
    rows = run(BBYOL, "--seeds", 0, 1)
    each, steps[:] = len(steps) // 2, []
    for times in (1, 2):
        assert run(f"{BBYOL} --retrain") == rows and len(steps) == times * each
    assert run(BBYOL, "--seeds", 0, 1) == rows and len(steps) == 2 * each
    with pytest.MonkeyPatch.context() as patch:  # only --retrain can tell of this
        patch.setattr(torch.optim.SGD, "step", lambda *_: None)
        changed = run(f"{BBYOL} --retrain")
    assert run(BBYOL) == changed != rows


def test_an_edited_sampler_is_noted_in_a_dry_run_and_its_noise_is_not_stated(run, monkeypatch):
    stated = "the variance of a cycle's noise"
    run(BBYOL)
    assert stated in (run.out / "report.md").read_text("utf-8")
    monkeypatch.setattr(*scaled(torch, "randn", 2))
    run(f"{BBYOL} --dry-run")
    assert NOTE in run.printed and "stored" not in run.printed
    run(BBYOL)
    assert stated not in (run.out / "report.md").read_text("utf-8")


def edited_copy(run, *edits):
    """A command, in a copy of our files with these (file, old, new)."""
    copy = run.out.with_name("copy")
    shutil.copytree(ROOT / "ssl_harness", copy / "ssl_harness")
    for path in ROOT.glob("*.py"):
        shutil.copy(path, copy)
    for file, old, new in edits:
        text = (copy / file).read_text("utf-8")
        assert old in text
        (copy / file).write_text(text.replace(old, new, 1), "utf-8")

    def command(*words):
        script = "import evaluate, ssl_harness.report.figures as f; f.render = lambda *_: b''"
        words = [sys.executable, "-c", f"{script}; evaluate.main()", *map(str, words)]
        command.done = subprocess.run(words, cwd=copy, capture_output=True, encoding="utf-8")
        return json.loads((run.out / "results.json").read_bytes())["rows"]

    return command


TOP_2 = """top = inside.topk(2).indices
        job.report({"top2": (top == y[:, None]).any(1).float().mean()}, **row)
        # Section 5.3: is"""
HARMLESS = [
    ("byol.py", "# line 5", "# the fifth line\n\n"),
    ("csghmc.py", '"""', '"""My notes. '),
    ("ssl_harness/finetuning.py", "steps: int) -> float", "steps: float) -> float"),
    ("evaluate.py", "# Section 5.3: is", TOP_2),
    ("evaluate.py", '    "sgd": Rule(', '    "mine": Rule(lambda *_: None),\n    "sgd": Rule('),
    ("ssl_harness/options/experiments.py", "(RANDOM, BYOL, SNAP, RE", "(RANDOM, SIMCLR, SNAP, RE"),
    ("ood.py", "def demo(", "def unused():\n    pass\n\n\ndef demo("),
]


@slow
def test_comments_metrics_and_additions_train_nothing_and_nothing_is_said(run):
    line = "p1 p2 --methods BBYOL CrossSiam"
    original, stored = run(line, "--seeds", 0, 1), run.saved()
    rows = (command := edited_copy(run, *HARMLESS))(*run.arguments(line))
    assert "note:" not in command.done.stdout and run.saved() == stored
    assert [row for row in rows if row["metric"] != "top2"] == original
    assert values(rows, metric="top2", seed=1)  # this command was for seed 0 alone


@slow
def test_a_new_flag_can_be_swept_and_compare_names_the_edited_file(run, tmp_path):
    original = run(BBYOL)
    command = edited_copy(
        run,
        ("ssl_harness/options/settings.py", "    # Data", '    lam: float = setting(1.0, US, "")'),
        ("evaluate.py", "run, views.n, K)", "run, views.n * job.settings.lam, K)"),
    )
    assert command(*run.arguments(BBYOL)) == original
    assert "your code in evaluate.py is used in pre-training" in command.done.stdout
    assert command(*run.arguments(f"{BBYOL} --lam 9")) != original
    assert command(*run.arguments(f"{BBYOL} --adopt")) == original
    evaluate.main(["compare", str(run.out), "--out", str(tmp_path)])
    table = (tmp_path / "comparison.csv").read_text("utf-8")
    assert ",9,evaluate.py," in table and ",original," in table


@slow
def test_a_model_is_refused_by_code_that_would_answer_differently(run):
    run(BBYOL)
    command = edited_copy(run, ("ssl_harness/networks.py", "nn.ReLU(inplace=True)", "nn.GELU()"))
    command("predict", run.data, "--model", run.out)
    assert "has changed since this model was trained" in command.done.stderr


@slow
def test_jobs_share_no_training_that_your_code_tells_apart(run):
    named = "(RANDOM, BYOL, SNAP, RE", '(RANDOM, replace(BBYOL, name="NoEMA"), SNAP, RE'
    own = '    model.tau = 0 if job.method.name == "NoEMA" else model.tau\n    K = len'
    edits = ("ssl_harness/options/experiments.py", *named), ("evaluate.py", "    K = len", own)
    rows = edited_copy(run, *edits)(*run.arguments(f"{BBYOL} NoEMA"))
    assert values(rows, method="NoEMA") != values(rows, method="BBYOL")


@slow
def test_a_sweep_inside_one_command_trains_for_each_value(run, monkeypatch):
    factor, found = {"now": 1}, []
    monkeypatch.setattr(finetuning, "cosine", lambda *_: factor["now"])

    def sweep(job, paper=evaluate.sample_and_average):
        for factor["now"] in 1, 0.1, 1:
            found.append(paper(job)[0][1].weight.sum().item())

    monkeypatch.setattr(evaluate, "sample_and_average", sweep)
    run(BBYOL)
    assert found[0] == found[2] != found[1]


@slow
def test_adopted_work_joins_only_the_report_of_a_command_that_adopts(run, monkeypatch):
    run(BBYOL)
    monkeypatch.setattr(*scaled(byol, "regression_loss", 3))
    run(f"{BBYOL} --adopt")
    assert {row["seed"] for row in run(f"{BBYOL} --seeds 1")} == {1}
    assert {row["seed"] for row in run(f"{BBYOL} --seeds 1 --adopt")} == {0, 1}


@slow
def test_a_traceback_ends_a_command_and_is_no_stop(run, monkeypatch):
    monkeypatch.setattr(*scaled(byol, "regression_loss", 3))
    with pytest.MonkeyPatch.context() as patch, pytest.raises(TypeError):
        patch.setattr(ood, "nll", None)
        run(BBYOL)
    run(BBYOL)
    assert len(run.saved("pretraining-*")) == 2


@slow
def test_another_head_is_fine_tuned_and_exported_and_the_probe_stays_linear(run):
    original = run(BBYOL)
    deeper = "nn.Sequential(nn.Linear(width, 5), nn.ReLU(), nn.Linear(5, classes))  #"
    command = edited_copy(run, ("ssl_harness/networks.py", "nn.Linear(width, classes)  #", deeper))
    rows = command(*run.arguments(BBYOL))
    assert values(rows, metric="nll") != values(original, metric="nll")
    assert values(rows, metric="linear_accuracy") == values(original, metric="linear_accuracy")
    assert "0.weight" in torch.load(run.out / "model.pt")["members"][0]["head"]
