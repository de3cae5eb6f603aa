"""If you change a statement that a stage depends on, the stage is done again, and no other is.

The edits here replace a function in this process, or change a module of the user's.
test_edited_files.py edits our own files.
"""

import importlib
import sys
from dataclasses import replace
from functools import cache

import other_solution
import pytest
import torch
from helpers import steps_taken, values

import byol
import crosssiam
import csghmc
import evaluate
import frechet
import ood
import simclr
from ssl_harness import augment, finetuning, networks, probing, views, whitening
from ssl_harness.options import experiments, methods
from ssl_harness.randomness import generator_for
from ssl_harness.work import plan
from ssl_harness.work.stored import Work

pytestmark = pytest.mark.slow
BBYOL, CROSSSIAM = "p1 --methods BBYOL", "p2 --methods CrossSiam"
NOTE = "changed after work was stored here"


def scaled(module, name, factor):
    function = getattr(module, name)
    return module, name, lambda *given, **named: factor * function(*given, **named)


def kinds(files):
    """Which kinds of work these files hold."""
    return {path.name.split("-")[0] for path, _ in files if path.parent.name == "work"} - {
        "neighbours"
    }


def fresh(run, command):
    run.count = getattr(run, "count", 0) + 1
    return run(command, out=run.out.with_name(f"fresh{run.count}"))


def late_drop(lr, schedule, steps, original=finetuning.learning_rates):
    rates = original(lr, schedule, steps)
    return [rate / 10 if step >= 15 else rate for step, rate in enumerate(rates)]


def first_images(job):
    few = job.inputs.unlabelled.part(torch.arange(20), f"20 at seed {job.seed}")
    return replace(job, inputs=replace(job.inputs, unlabelled=few))


def freeze_a_deep_layer(*given, build=Work.networks):
    built = build(*given)
    built[0].encoder.conv3.requires_grad_(False)
    return built


P1 = {"pretraining", "probe", "finetuning", "logits"}
P2 = {"pretraining", "probe", "logits", "distances"}
EDITS = {  # the command; the edit; and the work that must be done again, which is no more
    "a loss": (BBYOL, scaled(byol, "regression_loss", 1.001), P1),
    "when noise begins": (BBYOL, (csghmc, "is_noisy", lambda k, K, _: k % K >= 0.6 * K), P1),
    "a constant": (BBYOL, (augment, "LUMA", (0.3, 0.587, 0.114)), P1),
    "the encoder": (BBYOL, (networks.Pool, "forward", lambda _, x: x.amax(dim=(2, 3)) ** 2), P1),
    "a deep layer": (f"{BBYOL} --widths 4 4 4 4", (Work, "networks", freeze_a_deep_layer), P1),
    "the whitening": (BBYOL, (whitening, "LARGEST_PATCH", 4), P1),
    "a view's size": (BBYOL, (views, "view_size", lambda size, _: size), P1),
    "which few images": (
        f"{BBYOL} --pretrain-limit 20",
        (plan, "with_few_images", first_images),
        P1,
    ),
    "a function of torch": (f"{BBYOL} --explore 0", scaled(torch, "randn", 2), P1),
    "a late rate": (
        f"{BBYOL} --finetune-epochs 6",
        (finetuning, "learning_rates", late_drop),
        {"finetuning", "logits"},
    ),
    "the probe": (CROSSSIAM, scaled(probing, "cosine", 0.99), {"probe", "logits"}),
    "the folds": (
        CROSSSIAM,
        (crosssiam, "stratified_folds", lambda y, k, _: torch.arange(len(y)) % k),
        P2,
    ),
    "the folds' seed": (
        CROSSSIAM,
        (evaluate, "generator_for", lambda purpose, seed: generator_for(purpose, seed + 1)),
        P2,
    ),
    "a distance": (CROSSSIAM, scaled(frechet, "frechet_distance", 2), {"distances"}),
    "a metric's default": (BBYOL, (ood.ece, "__defaults__", (1,)), set()),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_redoes_what_depends_on_it_and_reverting_it_costs_nothing(run, edit):
    command, change, redone = EDITS[edit]
    original, before = run(command), run.saved()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(*change)
        edited = run(command)
        assert (NOTE in run.printed) == bool(redone - {"distances"})
        assert edited == fresh(run, command) != original
    after = run.saved()
    assert kinds(after.items() - before.items()) == redone
    assert run(command) == original and run.saved() == after and NOTE not in run.printed


def test_an_edit_to_one_method_leaves_the_others_alone(run, monkeypatch):
    run("p1 p2 --methods Random BYOL BBYOL BSimCLR ParaSiam")
    before = run.saved("*-*.pt")
    monkeypatch.setattr(csghmc.CSGHMC, "step", csghmc.CyclicSGD.step)
    monkeypatch.setattr(crosssiam.CrossSiam, "targets", None)
    run("p1 p2 --methods Random BYOL ParaSiam")
    assert run.saved("*-*.pt") == before


@pytest.fixture
def mine(tmp_path, monkeypatch):
    """Writes the user's package `mine`, and imports it as a new process would."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "mine").mkdir()

    def forget():
        for name in [name for name in sys.modules if name.partition(".")[0] == "mine"]:
            del sys.modules[name]

    def write(**files):
        forget()
        for name, text in files.items():
            (tmp_path / f"mine/{name}.py").write_text(text, "utf-8")
        importlib.invalidate_caches()
        return importlib.import_module("mine.hook")

    yield write
    forget()


BLUR = '''
import torch.nn.functional as F
from torchvision.transforms.functional import gaussian_blur

SIGMA = {}


def blur(x):
    """{}"""
    return gaussian_blur(F.pad(x, [12] * 4), 23, SIGMA)[..., 12:-12, 12:-12]
'''
HOOK = """
{}
def view(self, *given, plain=__import__("test_editing").PLAIN_VIEW):
    {}
    return blur(plain(self, *given))
"""
IMPORT, PLAIN_VIEW = "from mine.blur import blur", augment.Augmenter.view


@pytest.mark.parametrize(
    "hook", [HOOK.format(IMPORT, ""), HOOK.format("", IMPORT)], ids=["", "late"]
)
def test_a_module_of_the_users_counts_wherever_it_lies(run, mine, monkeypatch, hook):
    def with_blur(*parts):
        monkeypatch.setattr(
            augment.Augmenter, "view", mine(hook=hook, blur=BLUR.format(*parts)).view
        )

    with_blur(0.5, "Soft.")
    first, stored = run(BBYOL), run.saved()
    with_blur(0.5, "Another docstring,\n    on two lines.")
    assert run(BBYOL) == first and run.saved() == stored
    with_blur(2.0, "Soft.")
    second = run(BBYOL)
    assert f"blur.py {NOTE}" in run.printed
    assert second == fresh(run, BBYOL) != first
    with_blur(1.0, "Soft.")
    assert {row["seed"] for row in run(f"{BBYOL} --seeds 1")} == {1}


RAMP = """
from other_solution import ema_update as plain

STEP = 0

def ema_update(target, online, tau):
    global STEP
    STEP += 1
    plain(target, online, tau * min(STEP / 20, 1))
"""


def test_a_counter_counts_only_real_steps_and_does_not_look_like_an_edit(run, mine, monkeypatch):
    for seed in 0, 1:
        monkeypatch.setattr(byol, "ema_update", (hook := mine(hook=RAMP)).ema_update)
        run(BBYOL, "--seeds", seed)
        assert hook.STEP == 6
    assert run.results["settings"]["seeds"] == [0, 1]


def test_a_cached_helper_is_called_by_training_alone(run, monkeypatch):
    @cache
    def mixing(width):
        return torch.eye(width).roll(1, 0)

    loss = byol.regression_loss
    monkeypatch.setattr(byol, "regression_loss", lambda p, z: loss(p @ mixing(p.shape[1]), z))
    rows, stored = run(BBYOL), run.saved()
    assert mixing.cache_info().currsize == 1
    assert run(BBYOL) == rows and run.saved() == stored


def test_seeds_of_different_code_are_never_averaged(run):
    first = run("p1 --methods Random BBYOL --seeds 0")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(*scaled(byol, "regression_loss", 2))
        rows = run("p1 --methods Random BBYOL --seeds 1")
    assert {row["seed"] for row in rows if row["method"] == "BBYOL"} == {1}
    assert {row["seed"] for row in rows if row["method"] == "Random"} == {0, 1}
    assert "other code computed them: BBYOL at seed 0" in run.printed
    rows = run("p1 --methods Random --seeds 0")  # it does not even run BBYOL
    assert values(rows, method="BBYOL") == values(first, method="BBYOL")


def test_an_edited_row_of_a_table_is_not_averaged_with_the_old_one(run, monkeypatch):
    p1 = experiments.EXPERIMENTS["p1"]
    run(f"{BBYOL} --seeds 0")
    for seed, row in (
        (1, replace(p1, methods=(replace(experiments.BBYOL, scale=0.5),))),
        (2, replace(p1, changes={"probe_batch_size": (7, "us")})),
    ):
        monkeypatch.setitem(experiments.EXPERIMENTS, "p1", row)
        assert {row["seed"] for row in run(f"{BBYOL} --seeds {seed}")} == {seed}


@pytest.mark.parametrize("table, name", [(methods.OBJECTIVES, "BYOL"), (methods.RULES, "csghmc")])
def test_a_row_that_replaces_ours_wins(run, monkeypatch, table, name):
    original, row = run(BBYOL), table[name]

    def build(first, spec, *rest):
        return row.build(first, replace(spec, tau=0.5, lr=0.01), *rest)

    monkeypatch.setitem(table, name, replace(row, build=build))
    assert original != run(BBYOL) == fresh(run, BBYOL)


def test_a_row_that_calls_for_another_depends_on_it(run, monkeypatch):
    row = methods.Objective(lambda *given: methods.OBJECTIVES["SimCLR"].build(*given))
    monkeypatch.setitem(methods.OBJECTIVES, "Mine", row)
    original = run(command := "p1 --methods Mine+sgd")
    monkeypatch.setattr(*scaled(simclr, "nt_xent", 2))
    assert original != run(command) == fresh(run, command)


def test_a_flag_of_p1_leaves_p2_alone(run, monkeypatch):
    monkeypatch.setitem(networks.ENCODERS, "lenet", lambda: networks.small_encoder((4, 4)))
    original, stored = run(CROSSSIAM), run.saved()
    assert run(f"{CROSSSIAM} --encoder lenet") == original and run.saved() == stored


def test_our_rows_build_what_evaluate_builds(run, monkeypatch):
    command = "p1 p2 --methods BYOL SnapBYOL BSimCLR ParaSiam CrossSiam"
    original = run(command)
    for table in methods.OBJECTIVES, methods.RULES:
        for name, row in table.items():
            monkeypatch.setitem(table, name, replace(row, build=lambda *x, f=row.build: f(*x)))
    monkeypatch.setattr(evaluate, "objective", None)
    monkeypatch.setattr(evaluate, "update_rule", None)
    assert fresh(run, command) == original


def test_an_edit_does_not_go_on_from_the_old_codes_checkpoint(run, monkeypatch):
    with pytest.MonkeyPatch.context() as patch:
        steps_taken(patch, stop_at=4)
        with pytest.raises(SystemExit, match="130"):
            run(BBYOL)
    assert run.saved("*.checkpoint.pt")
    monkeypatch.setattr(*scaled(byol, "regression_loss", 2))
    assert run(BBYOL) == fresh(run, BBYOL)


def test_adopt_reuses_the_work_after_a_harmless_edit_and_is_remembered(run, monkeypatch):
    original, stored = run(BBYOL, "--seeds", 0, 1), run.saved()
    monkeypatch.setattr(byol, "ema_update", other_solution.ema_update)
    run(f"{BBYOL} --dry-run")
    assert "0 already done" in run.printed and "--adopt" in run.printed
    for flag in "--adopt", "":
        assert run(f"{BBYOL} {flag}") == original and run.saved() == stored
        assert NOTE not in run.printed
    monkeypatch.setattr(*scaled(byol, "regression_loss", 2))  # the next edit is not adopted too
    assert run(BBYOL) == fresh(run, BBYOL)


def test_retrain_takes_back_an_adoption(run, monkeypatch):
    original = run(BBYOL)
    monkeypatch.setattr(*scaled(byol, "regression_loss", 2))
    assert run(f"{BBYOL} --adopt") == original
    assert run(f"{BBYOL} --retrain") == run(BBYOL) == fresh(run, BBYOL) != original


def test_a_changed_metric_is_worked_out_for_the_other_seeds_too(run, monkeypatch):
    first = run(BBYOL)
    monkeypatch.setattr(*scaled(ood, "nll", 2))
    rows = run(BBYOL, "--seeds", 1)
    assert values(rows, metric="nll", seed=0) == [2 * x for x in values(first, metric="nll")]
    assert "note:" not in run.printed


def test_retrain_does_all_again_and_leaves_other_jobs_alone(run, monkeypatch):
    steps = steps_taken(monkeypatch)
    rows = run(BBYOL, "--seeds", 0, 1)
    each, steps[:] = len(steps) // 2, []
    for times in (1, 2):
        assert run(f"{BBYOL} --retrain") == rows and len(steps) == times * each
    assert run(BBYOL, "--seeds", 0, 1) == rows and len(steps) == 2 * each


def test_a_dry_run_knows_of_an_edit_and_records_nothing(run, monkeypatch):
    run(BBYOL)
    record = (run.out / "work/versions.json").read_bytes()
    monkeypatch.setattr(*scaled(finetuning, "learning_rates", 1))
    run(f"{BBYOL} --dry-run")
    assert "pre-trainings: 1 in all, 1 already done" in run.printed
    assert "fine-tunings: 2 in all, 0 already done" in run.printed
    assert (run.out / "work/versions.json").read_bytes() == record


@pytest.mark.parametrize("followed", [True, False])
def test_losing_the_record_never_brings_back_other_codes_numbers(run, monkeypatch, followed):
    original, backward = run(BBYOL), torch.Tensor.backward
    with pytest.MonkeyPatch.context() as patch:
        if followed:
            patch.setattr(*scaled(byol, "regression_loss", 2))
        else:  # only --retrain can tell of this
            patch.setattr(torch.Tensor, "backward", lambda loss: backward(2 * loss))
        edited = run(f"{BBYOL} --retrain")
        (run.out / "work/versions.json").unlink()
        assert run(BBYOL) == edited != original
    assert not followed or run(BBYOL) == original


def test_the_noise_of_an_edited_sampler_is_not_stated(run, monkeypatch):
    stated = "the variance of a cycle's noise"
    run(BBYOL)
    assert stated in (run.out / "report.md").read_text("utf-8")
    monkeypatch.setattr(*scaled(torch, "randn", 2))
    run(BBYOL)
    assert stated not in (run.out / "report.md").read_text("utf-8")


WIRINGS = {  # what a reader might hand to `work.finetune` in place of (encoder, x, y)
    "other labels": lambda encoder, x, y: (encoder, x, y.roll(1)),
    "fewer images": lambda encoder, x, y: (encoder, x[:30], y[:30]),
    "a frozen layer": lambda encoder, x, y: (encoder.conv1.requires_grad_(False) and encoder, x, y),
    "a new module": lambda encoder, x, y: (torch.nn.Sequential(encoder, torch.nn.Tanh()), x, y),
}


@pytest.mark.parametrize("wiring", WIRINGS)
def test_work_is_filed_under_what_it_was_really_given(run, wiring):
    """Even if the edit is passed off as harmless."""
    original, finetune = run(BBYOL), Work.finetune
    with pytest.MonkeyPatch.context() as patch:
        change = WIRINGS[wiring]
        patch.setattr(Work, "finetune", lambda w, e, x, y, s: finetune(w, *change(e, x, y), s))
        assert original != run(f"{BBYOL} --adopt") == fresh(run, BBYOL)
    assert run(BBYOL) == original


def test_an_edit_to_the_distance_redoes_only_the_distances(run, monkeypatch):
    rows, before, distance = run("p1 --methods BBYOL"), run.saved(), ood.knn_distance
    monkeypatch.setattr(ood, "knn_distance", lambda *given: -distance(*given))
    edited = run("p1 --methods BBYOL")
    assert {file.name.split("-")[0] for file in run.saved().keys() - before} == {"neighbours"}
    flipped = [1 - value for value in values(rows, metric="auroc_distance")]
    assert values(edited, metric="auroc_distance") == pytest.approx(flipped)
