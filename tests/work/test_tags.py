"""A command runs what it names, earlier results stay in the report, and no versions are mixed."""

import re
import subprocess
from dataclasses import fields

import pytest
import torch
from helpers import edited, make_job, pictures, scaled, steps_taken, values, write_npz

import byol
import evaluate
import ood
from ssl_harness.options import experiments
from ssl_harness.options.settings import Settings
from ssl_harness.work import edits

slow = pytest.mark.slow
BBYOL = "p1 --methods BBYOL --no-reseed"
SETTINGS = "ssl_harness/options/settings.py"


def loss_times(factor, name=None):
    """With a `name`, all factors have the same statements, as if one read it from a file."""
    return edited(*scaled(byol, "regression_loss", factor), name=name or f"times {factor}")


def fresh(run, command):
    run.count = getattr(run, "count", 0) + 1
    return run(command, out=run.out.with_name(f"fresh{run.count}"))


def stop(run, command, at):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit, match="130"):
        steps_taken(patch, at)
        run(command)
    run.capsys.readouterr()


def seeds(rows, method="BBYOL"):
    return {row["seed"] for row in rows if row["method"] == method}


def compared(run, *words):
    evaluate.main(
        ["compare", str(run.out), "--out", str(run.out / "c"), "--metrics", "nll", *words]
    )
    return run.capsys.readouterr().out


def test_edited_code_trains_each_time_overwrites_nothing_and_undoing_it_costs_nothing(run):
    original = run(BBYOL)
    assert "note" not in run.printed
    with loss_times(2, "reads a file"):
        doubled, stored = run(BBYOL), run.saved()
        assert run.printed.index("this is version 1 of the code") < run.printed.index("[1/1")
    with loss_times(3, "reads a file"):
        assert run(BBYOL) == fresh(run, BBYOL) != doubled != original
    assert len(run.saved("pretraining-*")) == 3 and run.saved().items() > stored.items()
    steps = steps_taken(run.monkeypatch)
    assert run(BBYOL) == original and not steps
    table = re.findall(r"BBYOL +100% +1 +(\w.*?)  ", compared(run))
    assert table == ["the unedited code", "version 1", "version 1, run 2"]


def test_resume_reuses_the_work_of_the_same_statements_and_flags_alone(run):
    with loss_times(2):
        rows, steps = run(BBYOL), steps_taken(run.monkeypatch)
        assert run(f"{BBYOL} --resume") == rows and not steps
        run(f"{BBYOL} --resume --seeds 1 0")
        assert len(run.saved("pretraining-*")) == 2
        run(f"{BBYOL} --resume --fold-tau 0.5")
    with loss_times(3):
        run(f"{BBYOL} --resume")
    assert len(run.saved("pretraining-*")) == 4
    assert "not allowed with" in run.fails(f"{BBYOL} --resume --retrain")


@pytest.mark.parametrize("stop_at", [4, 10])  # in pre-training, and in the first fine-tuning
def test_a_stopped_edit_asks_whether_to_go_on(run, monkeypatch, stop_at):
    command = f"{BBYOL} --finetune-epochs 2"
    with loss_times(2):
        steps = steps_taken(monkeypatch)
        expected, total = fresh(run, command), len(steps)
        for flag, left in ("--resume", total - stop_at + 1), ("--retrain", total):
            stop(run, command, stop_at)
            assert "--resume to go on with it, or --retrain" in run.fails(command)
            steps.clear()
            assert run(f"{command} {flag}") == expected and len(steps) == left


def test_an_edit_that_failed_before_it_kept_anything_asks_nothing(run):
    with edited():
        stop(run, BBYOL, 1)
        assert run(BBYOL)


@pytest.mark.parametrize("method", ["RANDOM", "BYOL", "BSIMCLR", "CROSSSIAM"])
def test_a_run_gives_the_real_value_of_a_setting_that_its_method_does_not_read(method):
    job = make_job(getattr(experiments, method), temperature=0.3, simclr_temperature=0.7, tau=0.5)
    (run,) = job.runs
    assert (run.temperature, run.simclr_temperature, run.explore) == (0.3, 0.7, 0.8)
    assert run.tau == (0.9 if job.folds > 1 else 0.5) and run.probe_epochs == 2
    assert all(hasattr(run, entry.name) for entry in fields(Settings))
    with pytest.raises(AttributeError, match="line of settings.py"):
        _ = run.barlow_lambda


def test_seeds_of_one_version_are_joined_and_those_of_two_never(run):
    run(BBYOL)
    with loss_times(2):
        run(f"{BBYOL} --seeds 2")
        assert seeds(run(f"{BBYOL} --seeds 1")) == {1, 2}
    assert "left out, because they are from the unedited code: BBYOL at seed 0" in run.printed
    assert seeds(run("p1 --methods Random --no-reseed")) == {0}


def test_a_seed_that_now_gives_other_numbers_ends_the_earlier_run(run):
    with loss_times(2, "reads a file"):
        run(f"{BBYOL} --seeds 0 1")
        assert "several commands" not in run.printed
        assert seeds(run(BBYOL)) == {0, 1} and "seeds are from several commands" in run.printed
    with loss_times(3, "reads a file"):
        assert seeds(run(BBYOL)) == {0}
        assert run(f"{BBYOL} --seeds 0 1 --resume") == fresh(run, f"{BBYOL} --seeds 0 1")
        assert seeds(run(f"{BBYOL} --seeds 2 --retrain")) == {2}


def test_baselines_run_once_and_every_comparison_across_versions_says_so(run):
    x, y = pictures(30, seed=2)  # enough test images for an interval
    write_npz(run.data, x_test=x, y_test=y)
    original = run(BBYOL)
    with loss_times(2):
        run(BBYOL)
    run(BBYOL)  # that edit was given up
    with edited():
        rows = run("p1 --methods BBYOL+blur --no-reseed")
    assert values(rows, method="BBYOL") == values(original, method="BBYOL")
    assert re.search("BBYOL.blur vs BBYOL, NLL .*, across versions", run.printed)
    assert not re.search("samples vs one, .*across", run.printed)
    for text in run.printed, (run.out / "report.html").read_text("utf-8"):
        assert "BBYOL: from the unedited code" in text and "blur: from version 2 (byol.py)" in text
    assert [each["version"] for each in run.results["code"]] == ["the unedited code", "version 2"]
    assert torch.load(run.out / "model.pt")["method"].startswith("BBYOL+blur")
    differences = compared(run, "--baseline", "BBYOL").split("against")[1]
    assert re.search(r"BBYOL\+blur .* across versions", differences)


def test_adopt_pre_trains_nothing_scores_again_and_says_whose_encoders_it_took(run):
    original, stored = run(f"{BBYOL} --seeds 0 1"), run.saved()
    with edited(*scaled(ood, "nll", 2)):
        rows = run(f"{BBYOL} --seeds 0 1 --adopt")
        assert re.search("seed 1 is not pre-trained: it adopts .*from the unedited", run.printed)
        assert "from version 1 on the encoders of the unedited code" in run.printed
        assert values(rows, metric="nll") == [2 * x for x in values(original, metric="nll")]
        other_rate = f"{BBYOL} --finetune-lr 0.03"
        assert run(f"{other_rate} --adopt") == fresh(run, other_rate)
        assert "finds no version" in run.fails(f"{BBYOL} --adopt --tau 0.5")
        assert "Did you mean 'BBYOL'?" in run.fails(f"{BBYOL} --adopt bbyol")
    assert run.saved() == stored


def test_adopt_takes_all_seeds_from_the_last_version_that_has_them(run):
    original = run(f"{BBYOL} --seeds 0 1")
    with loss_times(2):
        doubled = run(BBYOL)
        run(f"{BBYOL} --seeds 2")
    with edited(name="a metric"):
        assert run(f"{BBYOL} --adopt --seeds 0 1") == original
        assert run(f"{BBYOL} --adopt") == doubled
        assert "from version 1. That code differs from this in byol.py." in run.printed
        assert "seed 1: the unedited code; seed 2: version 1" in run.fails(
            f"{BBYOL} --adopt --seeds 1 2"
        )
        assert values(run(f"{BBYOL} --adopt --seeds 1")) == values(original)
        assert run(f"{BBYOL} --adopt --finetune-lr 0.03 --seeds 2")


def test_adopt_names_its_methods_and_takes_a_pre_training_whose_job_failed(run):
    with loss_times(2):
        stop(run, "p1 --methods BYOL", 8)
        expected = fresh(run, "p1 --methods BYOL")
    with edited(name="mended"):
        rows = run("--methods BYOL SnapBYOL --adopt BYOL p1")
    assert values(rows, method="BYOL") == values(expected, method="BYOL")
    assert values(rows, method="SnapBYOL")


@slow
def test_a_program_trains_afresh_and_two_of_its_calls_are_joined_only_by_resume(run):
    original = run(BBYOL)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(edits, "is_program", lambda *_: True)
        patch.setattr(*scaled(byol, "regression_loss", 2))
        assert run(BBYOL) != original and "(a program)" in run.printed
        assert seeds(run(f"{BBYOL} --seeds 1")) == {1}
        assert seeds(run(f"{BBYOL} --seeds 2 --resume")) == {1, 2}
    assert run(BBYOL) == original


@slow
def test_a_retrain_does_all_again_and_goes_on_if_it_is_stopped(run, monkeypatch):
    command = f"{BBYOL} --seeds 0 1 2"
    steps = steps_taken(monkeypatch)
    rows, each, stored = run(command), len(steps) // 3, run.saved()
    run(f"{command} --retrain --dry-run")
    assert ", stored" not in run.printed
    stop(run, f"{command} --retrain", 2 * each)
    steps.clear()
    assert run(f"{command} --retrain") == rows and len(steps) == each
    with pytest.MonkeyPatch.context() as patch:  # only --retrain can tell of this
        patch.setattr(torch.optim.SGD, "step", lambda *_: None)
        changed = run(f"{BBYOL} --retrain")
    assert run(command) == changed and values(changed, seed=0) != values(rows, seed=0)
    assert values(changed, seed=1) == values(rows, seed=1) and run.saved().items() > stored.items()


def test_a_dry_run_writes_nothing_and_an_edited_samplers_noise_is_not_stated(run):
    stated = "the noise that a cycle adds"
    run(BBYOL)
    with edited(*scaled(torch, "randn", 2)):
        for flag, is_stored in ("--adopt", True), ("", False):
            files = [*run.out.rglob("*")]
            run(f"{BBYOL} --dry-run {flag}")
            assert (", stored" in run.printed) == is_stored and [*run.out.rglob("*")] == files
            run(f"{BBYOL} {flag}")
            assert (stated in (run.out / "report.md").read_text("utf-8")) == is_stored


def test_a_sweep_inside_one_job_trains_for_each_value(run):
    encoders, original = [], evaluate.sample_and_average

    def sweep(job):
        for factor in 1, 5:
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(*scaled(byol, "regression_loss", factor))
                encoders.append(evaluate.pretrain(job, job.runs[0])[0])
        return original(job)

    with edited(evaluate, "sample_and_average", sweep):
        run(BBYOL)
    assert not encoders[0].conv1.weight.equal(encoders[1].conv1.weight)


# The rest edit real files, and start real processes.


@slow
def test_comments_and_the_report_are_free(run, clone):
    original, stored = run(BBYOL), run.saved()
    for backup in "augment_old.py", "._augment.py":
        clone.append(f"ssl_harness/{backup}", "LUMA = 1")
    clone.replace("byol.py", "# line 5", "# the fifth line\n\n")
    clone.replace("ssl_harness/report/figures.py", '"Reliability"', '"My title"')
    assert run.in_a_copy(clone, BBYOL) == original
    assert "version" not in run.printed and run.saved() == stored


@slow
@pytest.mark.parametrize("has_git", [True, False])
def test_versions_are_numbered_as_they_ran_each_with_its_diff(run, clone, has_git):
    if has_git:
        for words in "init -q", "add byol.py", "-c user.name=a -c user.email=a commit -qm first":
            subprocess.run(["git", *words.split()], cwd=clone.folder, check=True)
    else:
        run(BBYOL)
    for number, (old, new) in enumerate([(2, 9), (9, 3)], 1):
        clone.replace("byol.py", f"return 2 - {old} *", f"return 2 - {new} *")
        run.in_a_copy(clone, BBYOL)
        diff = (run.out / f"code/version-{number}.diff").read_text("utf-8")
        assert re.findall(r"^[-+] .*2 - (\d) ", diff, re.M) == ["2", str(new)]
        assert len(diff.splitlines()) < 15
    assert re.findall(r"BBYOL .* 1 +version (\d)", compared(run)) == ["1", "2"]


@slow
def test_a_file_that_your_code_reads_and_a_log_that_it_writes_need_no_care(run, clone):
    tau = "(open('losses.csv', 'a').write('1'), float(open('tau.txt').read()))[1]"
    clone.replace("evaluate.py", "g, f, run.tau)\n", f"g, f, {tau})\n")
    for value in "0.1", "0.99":
        (clone.folder / "tau.txt").write_text(value, "utf-8")
        assert run.in_a_copy(clone, BBYOL) == fresh(run, f"{BBYOL} --tau {value}")


@slow
def test_adopt_forgives_other_code_and_never_other_settings(run, clone):
    original = run(BBYOL)
    clone.insert_below(SETTINGS, "# Yours go here", '    labels_lam: float = setting(1.0, US, "")')
    clone.replace("evaluate.py", "run, views.n, K)", "run, views.n * run.labels_lam, K)")
    assert run.in_a_copy(clone, f"{BBYOL} --adopt") == original
    at_9 = run.in_a_copy(clone, f"{BBYOL} --labels-lam 9")
    clone.append("ood.py", "UNUSED = 1")
    assert "finds no version" in clone(*run.arguments(f"{BBYOL} --labels-lam 5 --adopt"), status=2)
    assert run.in_a_copy(clone, f"{BBYOL} --labels-lam 9 --adopt") == at_9 != original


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
    rows = run.in_a_copy(clone, f"{BBYOL} --methods BBYOL NoEMA")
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
    clone.replace(
        "ssl_harness/export/logistic.py", "10.0, 30.0, 100.0, 300.0", "[1e-3]"
    )  # so it loses
    deeper = "nn.Sequential(nn.Linear(width, 5), nn.ReLU(), nn.Linear(5, classes))  #"
    clone.replace("ssl_harness/networks.py", "nn.Linear(width, classes)  #", deeper)
    rows = run.in_a_copy(clone, line)
    assert values(rows, metric="nll") != values(original, metric="nll")
    assert values(rows, metric="linear_accuracy") == values(original, metric="linear_accuracy")
    assert "0.weight" in torch.load(run.out / "model.pt")["members"][0]["head"]
