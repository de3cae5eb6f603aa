"""Work is filed under the code and the settings that made it, and --adopt forgives other code."""

import copy
from contextlib import nullcontext
from dataclasses import fields, replace

import pytest
import torch
from helpers import ROOT, edited, make_job, parse, scaled, steps_taken, values, write_npz

import byol
import evaluate
import ood
from ssl_harness.options import experiments
from ssl_harness.options.settings import Settings
from ssl_harness.work import edits, plan
from ssl_harness.work.store import TRAINING

slow = pytest.mark.slow
BBYOL, NOTE = "p1 --methods BBYOL", "note: you have edited"
SETTINGS = "ssl_harness/options/settings.py"


def loss_times(factor):
    return edited(*scaled(byol, "regression_loss", factor), name=f"times {factor}")


def trained(run):
    """The files of all that has been trained so far."""
    files = run.saved("*-*.pt")
    return {path: time for path, time in files.items() if path.name.startswith(TRAINING)}


def fresh(run, command):
    run.count = getattr(run, "count", 0) + 1
    return run(command, out=run.out.with_name(f"fresh{run.count}"))


def stop(run, command, at):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit, match="130"):
        steps_taken(patch, at)
        run(command)


def test_an_edit_trains_afresh_once_and_undoing_it_costs_nothing(run):
    original = run(BBYOL)
    assert "note" not in run.printed
    with loss_times(2):
        rows, stored = run(BBYOL), run.saved()
        assert run.printed.count(NOTE) == 1 and run.printed.index(NOTE) < run.printed.index("[1/1")
        assert run(BBYOL) == rows == fresh(run, BBYOL) != original
    assert run(BBYOL) == original and run.saved() == stored


def test_edited_code_has_every_setting_in_its_keys_but_the_list_of_seeds(run):
    with edited():
        for flags, pretrainings in ("", 1), ("--seeds 1 0", 2), ("--fold-tau 0.5", 3):
            run(f"p1 --methods Random {flags}")
            assert len(run.saved("pretraining-*")) == pretrainings


@pytest.mark.parametrize("method", ["RANDOM", "BYOL", "BSIMCLR", "CROSSSIAM"])
def test_a_run_gives_the_real_value_of_a_setting_that_its_method_does_not_read(method):
    job = make_job(getattr(experiments, method), temperature=0.3, simclr_temperature=0.7, tau=0.5)
    (run,) = job.runs
    assert (run.temperature, run.simclr_temperature, run.explore) == (0.3, 0.7, 0.8)
    assert run.tau == (0.9 if job.folds > 1 else 0.5) and run.probe_epochs == 2
    assert all(hasattr(run, entry.name) for entry in fields(Settings))
    with pytest.raises(AttributeError, match="line of settings.py"):
        _ = run.barlow_lambda


def test_seeds_of_different_code_are_never_averaged_and_those_of_the_same_are(run):
    first = run(BBYOL)
    with loss_times(2):
        run(f"{BBYOL} --seeds 2")
        assert {row["seed"] for row in run(f"{BBYOL} --seeds 1")} == {1, 2}
    assert "other code computed them: BBYOL at seed 0" in run.printed
    assert values(run("p1 --methods Random"), method="BBYOL") == values(first, method="BBYOL")


def test_what_was_adopted_is_named_on_the_console_and_in_the_report(run):
    original = run(BBYOL)
    with loss_times(2):
        rows = run(f"{BBYOL} --seeds 0 1 --adopt")
        assert values(rows, seed=0) == values(original)
        for text in run.printed, (run.out / "report.html").read_text("utf-8"):
            assert "adopted from the unedited code: BBYOL at seed 0" in text
            assert "BBYOL at seed 1" not in text
        assert {row["seed"] for row in run(f"{BBYOL} --seeds 1")} == {1}


@slow
def test_adopt_keeps_the_methods_that_it_names_and_brings_them_into_the_report(run):
    original = run("p1 --methods Random BYOL BBYOL")
    with loss_times(2):
        rows = run("--methods BBYOL --adopt Random BYOL p1")
        assert values(rows, method="BBYOL") == values(fresh(run, BBYOL), method="BBYOL")
        run(f"{BBYOL} --adopt BBYOL --tau 0.5")
        assert "no work was adopted for BBYOL" in run.printed
        assert "Did you mean 'BBYOL'?" in run.fails(f"{BBYOL} --adopt bbyol")
    for method, is_kept in ("Random", True), ("BYOL", True), ("BBYOL", False):
        assert (values(rows, method=method) == values(original, method=method)) == is_kept


@slow
def test_adopt_takes_the_codes_own_work_or_else_the_last_used_of_the_nearest_codes(run):
    def by(factor, flag=""):
        with loss_times(factor):
            return run(f"{BBYOL} {flag}")

    original, doubled, tripled = run(BBYOL), by(2), by(3)
    stored = trained(run)
    assert by(4, "--adopt") == tripled and by(2, "--adopt") == doubled
    assert run(f"{BBYOL} --adopt") == original == by(5, "--adopt") and trained(run) == stored
    by(3)
    with edited(file="evaluate.py"):  # the edit of the loss has been undone
        assert run(f"{BBYOL} --adopt") == original
    assert by(5, "--adopt --retrain") == by(5) != original


@slow
@pytest.mark.parametrize("metric, name", [("nll", "nll"), ("auroc_distance", "knn_distance")])
def test_a_new_metric_is_worked_out_for_all_seeds_with_no_training(run, metric, name):
    original, stored = run(f"{BBYOL} --seeds 0 1"), trained(run)
    with edited(*scaled(ood, name, -1)):
        rows = run(f"{BBYOL} --adopt")
    assert trained(run) == stored and len(rows) == len(original)
    assert values(rows, metric=metric, seed=1) != values(original, metric=metric, seed=1)


@slow
@pytest.mark.parametrize("stop_at", [4, 10])  # in pre-training, and in the second fine-tuning
def test_stopped_work_goes_on_under_its_own_code_and_is_never_finished_by_another(
    run, monkeypatch, stop_at
):
    command = f"{BBYOL} --finetune-epochs 2"
    whole = steps_taken(monkeypatch)
    expected, total = fresh(run, command), len(whole)
    stop(run, command, stop_at)
    with loss_times(2):
        whole.clear()
        run(f"{command} --adopt")
        assert len(whole) == total - stop_at + 1 and "adopted from" in run.printed
        run(f"{command} --adopt")
        assert "the unedited code, continued by an edit of byol.py" in run.printed
        assert run(command) == fresh(run, command)
    whole.clear()
    assert run(command) == expected and len(whole) == total - stop_at + 1


@slow
def test_adopt_prefers_finished_baselines_to_a_start_that_was_stopped(run):
    original = run(BBYOL)
    with loss_times(2):
        stop(run, BBYOL, 4)
        assert run(f"{BBYOL} --adopt BBYOL") == original


@slow
def test_a_deleted_encoder_is_not_replaced_by_another_codes(run):
    original = run(BBYOL)
    min(run.saved("cycle2.pt")).unlink()
    with loss_times(2):
        assert run(f"{BBYOL} --adopt") != original
    assert run(BBYOL) == original


@slow
def test_a_program_reuses_nothing_unless_it_adopts_and_the_command_takes_nothing_of_its(run):
    original = run(BBYOL)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(edits, "is_program", lambda *_: True)
        patch.setattr(*scaled(byol, "regression_loss", 2))
        doubled = run(BBYOL)
        assert "reuses nothing without --adopt" in run.printed
        patch.setattr(*scaled(byol, "regression_loss", 2))
        again, stored = run(BBYOL), trained(run)
        assert original != doubled != again == run(f"{BBYOL} --adopt") and trained(run) == stored
    assert run(BBYOL) == original


@slow
@pytest.mark.parametrize("is_edited", [False, True])
def test_a_retrain_does_all_again_and_goes_on_if_it_is_stopped(run, monkeypatch, is_edited):
    command = f"{BBYOL} --seeds 0 1 2"
    with loss_times(2) if is_edited else nullcontext():
        steps = steps_taken(monkeypatch)
        rows, each = run(command), len(steps) // 3
        stop(run, f"{command} --retrain", 2 * each)
        steps.clear()
        run(f"{command} --dry-run")
        assert ", stored" not in run.printed
        assert run(f"{command} --retrain") == rows and len(steps) == each
        assert run(f"{command} --retrain --adopt BBYOL") == rows and len(steps) == each
        with pytest.MonkeyPatch.context() as patch:  # only --retrain can tell of this
            patch.setattr(torch.optim.SGD, "step", lambda *_: None)
            changed = run(f"{BBYOL} --retrain")
        assert run(command) == changed and values(changed, seed=0) != values(rows, seed=0)
        assert values(changed, seed=1) == values(rows, seed=1)


def test_an_edit_is_noted_in_a_dry_run_and_the_samplers_noise_is_no_longer_stated(run):
    stated = "the noise that a cycle adds"
    run(BBYOL)
    with edited(*scaled(torch, "randn", 2)):
        for flag, is_stored in ("--adopt", True), ("", False):
            run(f"{BBYOL} --dry-run {flag}")
            assert NOTE in run.printed and (", stored" in run.printed) == is_stored
            run(f"{BBYOL} {flag}")
            assert (stated in (run.out / "report.md").read_text("utf-8")) == is_stored


def noisy_labels(job, paper=evaluate.sample_and_average):
    job.train.y[::2] = 0
    return paper(job)


def darker_images(job, paper=evaluate.sample_and_average):
    return paper(replace(job, unlabelled=replace(job.unlabelled, x=job.unlabelled.x // 4)))


def given(change):
    def finetune(encoder, x, y, original=evaluate.finetune, **named):
        return original(*change(encoder, x, y), **named)

    return evaluate, "finetune", finetune


def with_a_hook(encoder, factor):
    encoder.register_forward_hook(lambda _, x, z: factor * z)
    return encoder


@slow
@pytest.mark.parametrize(
    "change",
    [
        (evaluate, "sample_and_average", noisy_labels),
        (evaluate, "sample_and_average", darker_images),
        given(lambda e, x, y: (e, x[:15], y[:15])),
        given(lambda e, x, y: (e.requires_grad_(False), x, y)),
        given(lambda e, x, y: (e.append(torch.nn.Tanh()), x, y)),
        given(lambda e, x, y: (with_a_hook(e, 2), x, y)),
        given(lambda e, x, y: (e.append(torch.nn.Linear(8, 8)), x, y)),  # it draws new weights
    ],
)
def test_images_and_networks_are_known_by_their_contents_even_with_adopt(run, change):
    command = "p1 --methods Random --pretrain-limit 20"
    original = run(command)
    with edited(*change):
        rows, stored = run(f"{command} --adopt"), run.saved()
        assert original != rows == fresh(run, command) == run(f"{command} --adopt")
        assert run.saved() == stored
    assert run(command) == original


@slow
def test_a_sweep_inside_one_job_trains_for_each_value(run):
    encoders, classifiers = [], []

    def sweep(job):
        for factor in 1, 5:
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(*scaled(byol, "regression_loss", factor))
                encoders.append(evaluate.pretrain(job, job.runs[0])[0])
        for factor in 1, 5:
            encoder = with_a_hook(copy.deepcopy(encoders[0]), factor)
            classifiers.append(evaluate.finetune(encoder, job.train.x, job.train.y, epochs=1))
        return original(job)

    original = evaluate.sample_and_average
    with edited(evaluate, "sample_and_average", sweep):
        run(BBYOL)
    assert not encoders[0].conv1.weight.equal(encoders[1].conv1.weight)
    assert not classifiers[0][1].weight.equal(classifiers[1][1].weight)


def test_with_an_edited_loader_a_name_no_longer_stands_for_the_images(run):
    found = []
    for file in "byol.py", "ssl_harness/data/sources.py":
        request = parse(run.arguments("p1 --pretrain-limit 20"))
        job = plan.Plan(request, edits.Code(ROOT, "edit", {file: "edit"})).jobs[0]
        found.append(job.key_of(job.unlabelled.x) == job.unlabelled.key)
    assert found == [True, False]


# The rest edit real files, and start real processes.


@slow
def test_comments_and_the_report_are_free_and_a_method_of_ones_own_trains_once(run, clone):
    original, stored = run(BBYOL), run.saved()
    for backup in "augment_old.py", "._augment.py":
        clone.append(f"ssl_harness/{backup}", "LUMA = 1")
    clone.replace("byol.py", "# line 5", "# the fifth line\n\n")
    clone.replace("ssl_harness/report/figures.py", '"Reliability"', '"My title"')
    assert run.in_a_copy(clone, BBYOL) == original
    assert "note:" not in run.printed and run.saved() == stored

    clone.append(
        "mine.py", "import simclr\nbuild = lambda n, run: simclr.SimCLR(*n[0][:2], run.tau)"
    )
    clone.insert_below("evaluate.py", "import byol", "import mine")
    clone.insert_below("evaluate.py", "OBJECTIVES = {", '"Mine": Objective(mine.build, ()),')
    rows, stored = run.in_a_copy(clone, "p1 --methods Mine+sgd --tau 0.3"), run.saved()
    assert f"{NOTE} evaluate.py, mine.py." in run.printed
    assert run.in_a_copy(clone, "p1 --methods Mine+sgd --tau 0.3") == rows and run.saved() == stored
    assert values(rows) == values(fresh(run, "p1 --methods SimCLR+sgd --simclr-temperature 0.3"))


@slow
@pytest.mark.parametrize(
    "edit",
    [
        (SETTINGS, 'lr: float = setting(0.2, "P1', 'lr: float = setting(0.02, "P1'),
        ("ssl_harness/work/specs.py", "weight_decay: float = 0.0", "weight_decay: float = 0.5"),
        (
            "ssl_harness/data/sources.py",
            "        files = [split",
            "        labels is None or labels[::2].zero_()\n        files = [split",
        ),
    ],
)
def test_an_edit_anywhere_gives_a_fresh_runs_numbers_and_undoing_it_the_old_ones(run, clone, edit):
    command = "p1 --methods BYOL BBYOL --no-reseed"
    original = run(f"{command} --seeds 0 1")
    clone.replace(*edit)
    rows = run.in_a_copy(clone, f"{command} --seeds 1")
    assert {row["seed"] for row in rows} == {1} and values(rows) != values(original, seed=1)
    assert run(command) == original


@slow
def test_adopt_forgives_other_code_and_never_other_settings(run, clone, tmp_path):
    original = run(BBYOL)
    clone.insert_below(SETTINGS, "# Yours go here", '    labels_lam: float = setting(1.0, US, "")')
    clone.replace("evaluate.py", "run, views.n, K)", "run, views.n * run.labels_lam, K)")
    stored = trained(run)
    assert run.in_a_copy(clone, f"{BBYOL} --adopt") == original and trained(run) == stored
    at_9 = run.in_a_copy(clone, f"{BBYOL} --labels-lam 9 --adopt")
    clone.append("ood.py", "UNUSED = 1")
    assert original != at_9 != run.in_a_copy(clone, f"{BBYOL} --labels-lam 5 --adopt")
    assert "adopted" not in run.printed
    assert run.in_a_copy(clone, f"{BBYOL} --labels-lam 9 --adopt") == at_9
    assert "adopted from an edit of evaluate.py, ssl_harness/options/settings.py" in run.printed

    evaluate.main(["compare", str(run.out), "--out", str(tmp_path)])
    table = (tmp_path / "comparison.csv").read_text("utf-8")
    assert ',9,"evaluate.py, settings.py",' in table and ",original," in table
    assert run(f"{BBYOL} --adopt --seeds 0") == original


@slow
def test_a_file_that_your_code_reads_is_a_setting_and_may_not_change_during_a_run(run, clone):
    clone.replace("evaluate.py", "g, f, run.tau)\n", "g, f, float(open('tau.txt').read()))\n")
    tau, found = clone.folder / "tau.txt", []
    for value, flag in ("0.1", ""), ("0.99", "--adopt"):
        tau.write_text(value, "utf-8")
        found.append(run.in_a_copy(clone, f"{BBYOL} {flag}"))
    assert found[0] != found[1] and "adopted" not in run.printed
    clone.insert_below("evaluate.py", "extras.study(", "    open('tau' + '.txt', 'w').write('0.1')")
    printed = clone(*run.arguments(f"{BBYOL} --seeds 0 1"), status=2)
    assert "tau.txt has changed since this command began" in printed


@slow
def test_a_program_that_patches_gets_its_own_numbers(run, clone):
    original = run(BBYOL)
    program = "import byol, evaluate\nbyol.ema_update = lambda *_: None\nevaluate.main()"
    clone.append("mine.py", program)
    assert run.in_a_copy(clone, BBYOL, script="mine.py") != original == run(BBYOL)


@slow
def test_jobs_share_no_training_that_your_code_tells_apart(run, clone):
    table = "ssl_harness/options/experiments.py"
    clone.replace(table, "(RANDOM, BYOL, SNAP, RE", '(replace(BBYOL, name="NoEMA"), SNAP, RE')
    own = '    model.tau = 0 if job.method.name == "NoEMA" else model.tau\n    K = len'
    clone.replace("evaluate.py", "    K = len", own)
    rows = run.in_a_copy(clone, f"{BBYOL} NoEMA")
    assert values(rows, method="NoEMA") != values(rows, method="BBYOL")


@slow
def test_a_model_is_refused_by_code_that_would_answer_differently(run, clone):
    run(BBYOL)
    clone.replace("ssl_harness/networks.py", "nn.ReLU(inplace=True)", "nn.GELU()")
    printed = clone("predict", run.data, "--model", run.out, status=2)
    assert "has changed since this model was trained" in printed


@slow
def test_another_head_is_fine_tuned_and_exported_and_the_probe_stays_linear(run, clone):
    write_npz(run.data, n=120)  # enough to choose a kind by
    line = f"{BBYOL} --labels 1 --finetune-epochs 10"
    original = run(line)
    clone.replace("ssl_harness/logistic.py", "10.0, 30.0, 100.0, 300.0", "[1e-3]")  # so it loses
    deeper = "nn.Sequential(nn.Linear(width, 5), nn.ReLU(), nn.Linear(5, classes))  #"
    clone.replace("ssl_harness/networks.py", "nn.Linear(width, classes)  #", deeper)
    rows = run.in_a_copy(clone, line)
    assert values(rows, metric="nll") != values(original, metric="nll")
    assert values(rows, metric="linear_accuracy") == values(original, metric="linear_accuracy")
    assert "0.weight" in torch.load(run.out / "model.pt")["members"][0]["head"]
