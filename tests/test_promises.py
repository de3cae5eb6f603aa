"""What a release offered still works, and what it stored still opens. See release/record.py."""

import csv
import inspect
import json
import pkgutil
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, steps_taken, values
from release.record import CUT_SHORT, FINISHED, FLAGS, RELABELLED, parameters
from release.trials import disagreements

import byol
import evaluate
import ood
from ssl_harness import figures, load_model
from ssl_harness.cli import build_parser, parse
from ssl_harness.plan import make_plan
from ssl_harness.released.versions import RELEASED
from ssl_harness.work.specs import Code

RELEASES = "1.0", "1.2"
only = partial(pytest.mark.parametrize, "release")


@pytest.fixture(params=RELEASES)
def release(request):
    return request.param


def of_1_2(rows):
    return [row for row in rows if row["metric"] not in ("auroc_distance", "probe_accuracy")]


def offered(release):
    """The lines of its names, and then its flags."""
    return (ROOT / f"tests/release/names-{release}.txt").read_text("utf-8").splitlines()


def test_every_released_name_takes_its_released_arguments(release):
    for name, *released in map(str.split, offered(release)[:-1]):
        value = pkgutil.resolve_name(name)
        if released:
            now = list(parameters(value))
            for old, new in zip(released, now, strict=False):
                assert old in (new, new.partition("=")[0]), name
            assert len(now) >= len(released), name
            added = list(inspect.signature(value).parameters.values())[len(released) :]
            assert all(parameter.default is not parameter.empty for parameter in added), name


def test_a_star_import_brings_every_released_name(release):
    for line in offered(release)[:-1]:
        module, name = line.split()[0].split(":")
        exec(f"from {module} import *", found := {})
        assert name.partition(".")[0] in found or name.startswith("_"), line


def test_every_released_flag_exists(release):
    assert set(offered(release)[-1].split()) <= set(build_parser()._option_string_actions)


def test_a_program_that_replaces_a_function_of_1_2s_evaluate_is_heeded(run, monkeypatch):
    original, assess = run("p1 --methods BBYOL"), evaluate.assess
    called = []

    def counted(*given, **named):
        called.append(1)
        return assess(*given, **named)

    monkeypatch.setitem(vars(evaluate), "assess", counted)
    assert run("p1 --methods BBYOL") == of_1_2(original) and called


def test_our_own_code_is_on_record_as_unedited():
    """After changing the code, run tests/release/shipped.py."""
    script = "import shipped; print(*sorted(shipped.definitions()))"
    found = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT / "tests/release")
    assert found.split() == (ROOT / "ssl_harness/released/shipped.txt").read_bytes().split()


def test_a_program_written_against_the_release(run):
    """It does by hand what the command does, and must get the command's numbers."""
    import ssl_harness.store
    from crosssiam import stratified_folds
    from evaluate import assemble, distances, experiment, judge, score
    from ssl_harness.downstream import finetune, predict, probe
    from ssl_harness.pretrain import Loop, pretrain, train
    from ssl_harness.report import write_report
    from ssl_harness.results import Findings, save_findings
    from ssl_harness.runner import run_plan
    from ssl_harness.training import Lab, generator_for

    line = "p1 p2 --methods BBYOL CrossSiam --batch-size 8"
    rows, plan = of_1_2(run(line)), make_plan(parse(run.arguments(line)))
    p1, p2 = plan.jobs
    images, test = p1.inputs.train, p1.inputs.test
    lab = Lab(ssl_harness.store.Store(run.out.with_name("by-hand")), torch.device("cpu"))

    found = Findings(p1)
    found.trace(pretrain(lab, p1.runs[0], "BBYOL", images.pixels, assemble))
    members = [p1.finetuning(member, 1.0) for member in p1.members]
    for member in members:
        finetune(lab, member, "a member", images)
    score(lab, found, members, "accuracy", labels=1.0)
    assert found.rows == [row for row in rows if row["method"] == "BBYOL ENS"]
    logits = torch.stack([predict(lab, member, test) for member in members])
    assert judge(logits).entropy.equal(found.verdicts[0].entropy)
    save_findings(lab.store, plan, found)
    write_report(lab.store, plan, found)
    assert json.loads((lab.store.root / "results.json").read_bytes())["rows"] == found.rows

    folds, member = stratified_folds(images.y, 2, generator_for("folds", 0)), p2.members[1]
    train(lab, Loop(lab, p2.runs[0], images.pixels, assemble, folds), "CrossSiam")
    probe(lab, p2.probe(member), images, allowed=folds != 1)
    found = Findings(p2)
    score(lab, found, [p2.probe(member)], "linear_accuracy", fold=1)
    found.add(distances(lab, p2, member, folds), members=1, fold=1)
    assert found.rows == [row for row in rows if row.get("fold") == 1]

    stored, called = run.saved(), []
    run_plan(plan, lambda lab, job: called.append(job) or experiment(lab, job), [])
    assert called == plan.jobs and run.saved() == stored
    command = ssl_harness.store.Store(run.out)
    assert all(command.done(spec) for job in plan.jobs for spec in job.classifiers())


@pytest.fixture
def released(release, tmp_path, monkeypatch):
    """Runs a command on the store that the release wrote, and returns the rows of its report."""
    shutil.unpack_archive(ROOT / f"tests/release/store-{release}.zip", tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(figures, "render", lambda *_: b"")
    if release == "1.0":
        (findings,) = Path("out/work").glob("results-*")  # its name depends on where toy.npz lay
        findings.rename(f"out/work/results-{make_plan(parse(FLAGS.split())).released_group()}")

    def run(line):
        evaluate.main(f"{line} {FLAGS}".split())
        return json.loads(Path("out/results.json").read_bytes())["rows"]

    return run


def assert_released_numbers(rows, methods):
    """Another CPU rounds differently, which can swap a pair of images in a rank."""
    whole = json.loads(Path("whole.json").read_bytes())["rows"]
    expected = [row for row in whole if row["method"].removesuffix(" ENS") in methods]
    rows = [row for row in of_1_2(rows) if not row["method"].startswith("SimCLR+sgd")]
    assert rows == [row | {"value": pytest.approx(row["value"], rel=1e-3)} for row in expected]


def test_a_finished_run_of_the_release_is_not_trained_again(released, monkeypatch):
    before = {path: path.read_bytes() for path in Path("out").glob("*/**/*.pt")}
    steps = steps_taken(monkeypatch)
    assert_released_numbers(released(FINISHED), FINISHED.split())
    assert not steps
    after = (path for path in Path("out").glob("*/**/*.pt") if "neighbours" not in path.name)
    assert {path: path.read_bytes() for path in after} == before
    with open("out/predictions.csv", encoding="utf-8", newline="") as file:
        expected = [float(x["entropy"]) for x in csv.DictReader(file) if x["set"] == "test"]
    found = load_model("out/model.pt").predict(np.load("toy.npz")["x_test"])
    assert found.entropy.tolist() == pytest.approx(expected, abs=1e-5)


@pytest.mark.slow
def test_compare_reads_what_the_release_stored(released):
    evaluate.main(["compare", "out"])
    before = Path("runs/comparison/comparison.csv").read_bytes()
    released(FINISHED)
    evaluate.main(["compare", "out"])
    assert b"BYOL" in before and Path("runs/comparison/comparison.csv").read_bytes() == before


@pytest.mark.parametrize(
    "method, steps_left",  # of pre-training, of the probes, and of each member's fine-tuning
    [
        ("BBYOL", [5, 6, 9, 9]),
        ("SnapBYOL", [10, 6, 9, 9]),
        ("CrossSiam", [5, 12]),
        ("BSimCLR", [0, 0, 6, 9]),
    ],
)
@pytest.mark.slow
def test_a_run_of_the_release_that_was_cut_short_goes_on(released, monkeypatch, method, steps_left):
    steps = steps_taken(monkeypatch)
    rows = released(f"{CUT_SHORT[method][0]} --methods {method}")
    assert_released_numbers(rows, [*FINISHED.split(), method])  # its report joins the release's
    assert len(steps) == sum(steps_left)


@pytest.mark.parametrize("module, name", [(byol, "regression_loss"), (ood, "nll")])
@pytest.mark.slow
def test_an_edit_after_the_upgrade_is_told_from_the_release(released, monkeypatch, module, name):
    function, steps = getattr(module, name), steps_taken(monkeypatch)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module, name, lambda *given: 2 * function(*given))
        edited = released("p1 --methods BYOL")
    assert bool(steps) == (module is byol)
    steps.clear()
    rows = released("p1 --methods BYOL")
    assert_released_numbers(rows, FINISHED.split())
    assert not steps and values(edited, method="BYOL") != values(rows, method="BYOL")


@only(["1.2"])
@pytest.mark.parametrize("line", RELABELLED)
def test_work_under_the_labels_of_1_2_is_not_trained_again(released, monkeypatch, line):
    before = json.loads(Path("out/results.json").read_bytes())["rows"]
    steps, which = steps_taken(monkeypatch), {"method": line.split()[2], "metric": "nll"}
    rows = released(line.removesuffix(" --retrain"))
    assert not steps and values(rows, **which) == pytest.approx(values(before, **which))


@only(["1.0"])
@pytest.mark.parametrize("flag", ["", "--adopt"])
@pytest.mark.slow
def test_work_of_an_edited_release_is_reused_only_on_request(released, monkeypatch, capsys, flag):
    marker = json.loads(Path("out/work/store.json").read_bytes())
    marker["code"]["byol.py"] = "the hash of an edited file"
    Path("out/work/store.json").write_text(json.dumps(marker), "utf-8")
    released("p1 --methods BYOL --dry-run")
    assert "an edited byol.py" in capsys.readouterr().out
    steps = steps_taken(monkeypatch)
    released(f"p1 --methods BYOL {flag}")
    released("p1 --methods BYOL")
    assert len(steps) == (0 if flag else 15 + 6 + 9 + 9)


@only(["1.2"])
def test_a_model_of_format_1_still_marks_by_entropy(released):
    model, x = load_model("out/model.pt"), np.load("toy.npz")["x_train"]
    model.unfamiliar["threshold"] = model.predict(x).entropy.median().item()
    found = model.predict(x)
    assert model.unfamiliar["score"] == "entropy" and found.distance.isnan().all()
    assert found.unfamiliar.equal(found.entropy > model.unfamiliar["threshold"])
    assert 0 < found.unfamiliar.sum() < len(found.files)


def test_a_quick_run_in_a_folder_of_the_release_names_its_preset(release, released, capsys):
    for preset, is_named in ("quick-cpu", True), (f"quick-cpu-{release}", False):
        evaluate.main(f"p1 {FLAGS} --preset {preset} --methods Random --dry-run".split())
        assert (f"pass --preset quick-cpu-{release}" in capsys.readouterr().out) == is_named


@pytest.mark.slow
def test_the_trials_of_every_released_method_and_encoder_are_as_on_record():
    """Stored work is reused across upgrades, so our own code must go on computing the same."""
    assert disagreements() == []
    record = json.loads(RELEASED.read_bytes())
    tuned = record["methods"]["BBYOL"]["finetuning"]
    assert tuned["best"] != tuned["last"], "the trial cannot see which epoch is kept"


def test_reports_are_grouped_as_released():
    request = parse(["p2", "--preset", "paper", "--data", "shapes", "--dry-run", "--tau", "0.5"])
    assert make_plan(request).group == "fb248c16b54d42c6"


def test_an_ensemble_of_one_keeps_its_released_keys(run):
    request = parse(run.arguments("semi-supervised --methods EnsembleBYOL --samples 1"))
    assert evaluate.match_code(make_plan(request), evaluate.experiment).jobs[0].code == Code()
