"""An edit never returns old numbers, and what computes the same costs no finished work.

Most edits here replace a function in this process. `python tests/sabotage.py` makes many more
in the files themselves.
"""

import json
import shutil
import subprocess
import sys
from dataclasses import replace

import other_solution
import pytest
import torch
from helpers import ROOT, steps_taken, values

import byol
import crosssiam
import csghmc
import evaluate
import frechet
import ood
from ssl_harness import augment, finetuning, networks, probing, views, whitening
from ssl_harness.options import experiments
from ssl_harness.options.cli import parse
from ssl_harness.randomness import generator_for
from ssl_harness.released import versions
from ssl_harness.work.plan import make_plan
from ssl_harness.work.specs import Code
from ssl_harness.work.stored import Work

pytestmark = pytest.mark.slow
BBYOL, CROSSSIAM = "p1 --methods BBYOL", "p2 --methods CrossSiam"


@pytest.fixture(autouse=True)
def with_trials(run):
    run.trials = True


def scaled(module, name, factor):
    function = getattr(module, name)
    return module, name, lambda *given, **named: factor * function(*given, **named)


def kinds(files):
    """Which kinds of work these files hold."""
    return {path.name.split("-")[0] for path, _ in files if path.parent.name == "work"}


def fresh(run, command):
    run.count = getattr(run, "count", 0) + 1
    run.trials = False
    rows = run(command, out=run.out.with_name(f"fresh{run.count}"))
    run.trials = True
    return rows


ALL = {"pretraining", "probe", "finetuning", "logits"}
EDITS = {  # the command; the edit; and the work that must be done again, which is no more
    "a loss": (BBYOL, scaled(byol, "regression_loss", 1.001), ALL),
    "when noise begins": (BBYOL, (csghmc, "is_noisy", lambda k, K, _: k % K >= 0.6 * K), ALL),
    "an augmentation": (BBYOL, (augment, "LUMA", (0.3, 0.587, 0.114)), ALL),
    "the encoder": (BBYOL, (networks.Pool, "forward", lambda _, x: x.amax(dim=(2, 3)) ** 2), ALL),
    "the whitening": (BBYOL, (whitening, "LARGEST_PATCH", 4), ALL),
    "a view's size": (BBYOL, (views, "view_size", lambda size, _: size), ALL),
    "fine-tuning": (BBYOL, scaled(finetuning, "cosine", 0.99), {"finetuning", "logits"}),
    "the probe": (CROSSSIAM, scaled(probing, "cosine", 0.99), {"probe", "logits"}),
    "the folds": (
        CROSSSIAM,
        (crosssiam, "stratified_folds", lambda y, k, _: torch.arange(len(y)) % k),
        {"pretraining", "probe", "logits", "distances"},
    ),
    "a distance": (CROSSSIAM, scaled(frechet, "frechet_distance", 2), {"distances"}),
    "a metric": (BBYOL, (ood.ece, "__defaults__", (1,)), set()),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_redoes_what_depends_on_it_and_reverting_it_costs_nothing(run, edit):
    command, change, redone = EDITS[edit]
    original, before = run(command), run.saved()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(*change)
        edited = run(command)
        assert "computes differently" in run.printed
        assert edited == fresh(run, command) != original
    after = run.saved()
    assert kinds(after.items() - before.items()) == redone
    assert run(command) == original and run.saved() == after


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


def test_an_edit_does_not_go_on_from_the_old_codes_checkpoint(run, monkeypatch):
    with pytest.MonkeyPatch.context() as patch:
        steps_taken(patch, stop_at=4)
        with pytest.raises(SystemExit, match="130"):
            run(BBYOL)
    assert run.saved("*.checkpoint.pt")
    monkeypatch.setattr(*scaled(byol, "regression_loss", 2))
    assert run(BBYOL) == fresh(run, BBYOL)


def test_other_formulas_for_the_same_values_cost_nothing(run, monkeypatch):
    command = "p1 p2 --methods BBYOL BSimCLR CrossSiam"
    run(command)
    before = run.saved()
    for module, names in (
        (byol, "ema_update"),
        (csghmc, "cyclical_lr is_sample"),
        (crosssiam, "four_pair_loss"),
        (ood, "marginalize nll entropy mutual_information auroc"),
        (frechet, "frechet_distance"),
    ):
        for name in names.split():
            monkeypatch.setattr(module, name, getattr(other_solution, name))
    run(command, "--seeds", 1)
    assert len(run.saved()) == 2 * len(before) and run.results["settings"]["seeds"] == [0, 1]
    steps = steps_taken(monkeypatch)
    run(command)
    assert not steps


def test_a_new_metric_leaves_the_other_seeds_in_the_report(run, monkeypatch):
    run(BBYOL)
    assess = evaluate.assess

    def with_another(found, *rest, **keys):
        assess(found, *rest, **keys)
        found.add({"mine": 1.0}, members=len(rest[0][0]), **keys)

    monkeypatch.setattr(evaluate, "assess", with_another)
    run(BBYOL, "--seeds", 1)
    assert run.results["settings"]["seeds"] == [0, 1]


def pretend_an_edit(patch, **files):
    source = versions.read_source(evaluate.experiment)
    patch.setattr(versions, "read_source", lambda _: source | files)


def test_an_edit_that_the_trial_misses_gets_a_note_and_retrain_sets_it_apart(run):
    original = run(BBYOL, "--seeds", 0, 1)
    with pytest.MonkeyPatch.context() as patch:
        draw = views.draw  # this edit bites only at the real run's number of views
        patch.setattr(views, "draw", lambda n, *rest: draw(n, *rest).flip([0] if n == 96 else []))
        pretend_an_edit(patch, **{"csghmc.py": "edited"})
        assert run(BBYOL) == original
        assert run(BBYOL) == original and "--retrain" in run.printed
        assert "other versions of csghmc.py" in (run.out / "report.md").read_text("utf-8")
        edited = run(f"{BBYOL} --retrain")
        assert edited == fresh(run, BBYOL) and values(edited) != values(original, seed=0)
        assert run(BBYOL) == edited
    assert run(BBYOL) == original
    with pytest.MonkeyPatch.context() as patch:
        pretend_an_edit(patch, **{"ood.py": "edited"})
        assert run(BBYOL) == original


def test_after_a_missed_edit_is_reverted_retrain_leaves_out_its_seeds(run):
    first = run(BBYOL)
    with pytest.MonkeyPatch.context() as patch:
        pretend_an_edit(patch, **{"csghmc.py": "edited"})
        run(BBYOL, "--seeds", 1)
    assert run(BBYOL) != first and "other versions of csghmc.py" in run.printed
    assert run(f"{BBYOL} --retrain") == first and "other versions" not in run.printed


def freezing(chosen):
    def networks(*given, build=Work.networks):
        built = build(*given)
        for name, weight in built[0].encoder.named_parameters():
            weight.requires_grad_(not name.startswith(chosen))
        return built

    return Work, "networks", networks


@pytest.mark.parametrize(
    "command, change",
    [
        (f"{BBYOL} --widths 4 4 4 4", freezing("conv3")),
        (f"{BBYOL} --encoder resnet18", freezing("layer4")),
        (CROSSSIAM, (evaluate, "generator_for", lambda purpose, _: generator_for(purpose, 0))),
    ],
)
def test_edits_of_deep_layers_and_of_seeds_are_told_from_the_release(run, command, change):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(*change)
        plan = run.match_code(make_plan(parse(run.arguments(command))), evaluate.experiment)
    assert plan.jobs[0].code.pretraining
    plan = run.match_code(make_plan(parse(run.arguments(command))), evaluate.experiment)
    assert plan.jobs[0].code == Code()


def test_retrain_does_all_again_and_leaves_other_jobs_alone(run, monkeypatch):
    steps = steps_taken(monkeypatch)
    rows = run(BBYOL, "--seeds", 0, 1)
    each, steps[:] = len(steps) // 2, []
    for times in (1, 2):
        assert run(f"{BBYOL} --retrain") == rows and len(steps) == times * each
    assert run(BBYOL, "--seeds", 0, 1) == rows and len(steps) == 2 * each


def test_code_that_fails_in_the_trial_is_known_by_its_source(run, monkeypatch):
    original, loss = run(BBYOL), byol.regression_loss
    results = []
    for factor in (2, 3, 2):
        with pytest.MonkeyPatch.context() as patch:  # only the real heads are four wide
            patch.setattr(
                byol, "regression_loss", lambda p, z, f=factor: f * loss(p.view(16, 4), z)
            )
            pretend_an_edit(patch, **{"byol.py": str(factor)})
            steps = steps_taken(patch)
            results.append(run(BBYOL))
    assert original != results[0] != results[1] and results[2] == results[0] and not steps


def test_a_dry_run_knows_of_an_edit_and_records_nothing(run, monkeypatch):
    run(BBYOL)
    book = (run.out / "work/versions.json").read_bytes()
    monkeypatch.setattr(*scaled(finetuning, "cosine", 0.5))
    run(f"{BBYOL} --dry-run")
    assert "pre-trainings: 1 in all, 1 already done" in run.printed
    assert "fine-tunings: 2 in all, 0 already done" in run.printed
    assert (run.out / "work/versions.json").read_bytes() == book


def test_losing_the_record_does_not_pass_edited_work_off_as_the_originals(run):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(*scaled(byol, "regression_loss", 2))
        run(BBYOL)
    (run.out / "work/versions.json").unlink()
    assert run(BBYOL) == fresh(run, BBYOL)


WIRINGS = {  # what a reader might hand to `work.finetune` in place of (encoder, x, y)
    "other labels": lambda encoder, x, y: (encoder, x, y.roll(1)),
    "fewer images": lambda encoder, x, y: (encoder, x[:30], y[:30]),
    "a frozen layer": lambda encoder, x, y: (encoder.conv1.requires_grad_(False) and encoder, x, y),
    "a new module": lambda encoder, x, y: (torch.nn.Sequential(encoder, torch.nn.Tanh()), x, y),
}


@pytest.mark.parametrize("wiring", WIRINGS)
def test_work_is_filed_under_what_it_was_really_given(run, monkeypatch, wiring):
    """Even with no trial to notice the edit."""
    run.trials, finetune = False, Work.finetune
    original = run(BBYOL)
    with pytest.MonkeyPatch.context() as patch:
        change = WIRINGS[wiring]
        patch.setattr(Work, "finetune", lambda w, e, x, y, s: finetune(w, *change(e, x, y), s))
        assert original != run(BBYOL) == run(BBYOL, out=run.out.with_name("fresh"))
    assert run(BBYOL) == original


def test_edits_in_the_files_themselves(run, tmp_path):
    """One process for each edit, all at once, on copies of one finished run."""
    original = run(BBYOL)
    edits = {
        "comment": ("byol.py", "# line 5", "# the fifth line"),
        "loop": ("csghmc.py", "        model.after_step()", "        # model.after_step()"),
    }
    script = "import evaluate, ssl_harness.report.figures as f; f.render = lambda *_: b''"
    processes = {}
    for name, (file, old, new) in edits.items():
        shutil.copytree(ROOT / "ssl_harness", (copy := tmp_path / name) / "ssl_harness")
        shutil.copytree(run.out, copy / "out")
        for path in ROOT.glob("*.py"):
            text = path.read_text("utf-8")
            assert path.name != file or old in text
            (copy / path.name).write_text(text.replace(old, new), "utf-8")
        command = [sys.executable, "-c", f"{script}; evaluate.main()"]
        command += run.arguments(BBYOL, "--out", "out")
        processes[name] = subprocess.Popen(command, cwd=copy, stdout=subprocess.PIPE)
    for name, process in processes.items():
        assert (b"note:" in process.communicate()[0]) == (name == "loop")
        assert process.returncode == 0
        rows = json.loads((tmp_path / name / "out/results.json").read_bytes())["rows"]
        encoders = list((tmp_path / name / "out/encoders").iterdir())
        assert (rows == original, len(encoders)) == ((True, 1) if name == "comment" else (False, 2))
