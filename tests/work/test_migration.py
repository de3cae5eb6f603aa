"""What each release stored opens and goes on. release/record_*.py made the stores."""

import ast
import csv
import json
import re
import shutil
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, TINY, WIRING, edited, make_job, parse, plan_of, scaled, steps_taken
from matplotlib.figure import Figure
from release import record_2_0, record_2_1

import evaluate
import simclr
from ssl_harness import load_model, prediction
from ssl_harness.data.images import fingerprint
from ssl_harness.export import logistic
from ssl_harness.options.experiments import BBYOL, EXPERIMENTS, ours
from ssl_harness.options.presets import PRESETS
from ssl_harness.report import figures
from ssl_harness.work.chain import Chain
from ssl_harness.work.specs import describe, key

ALL = "1.0", "1.2", "1.3", "2.0", "2.1"
FINISHED = "p1 p2 --methods Random BYOL ParaSiam"


@pytest.fixture
def released(release, tmp_path, monkeypatch):
    """Runs a command on the store that the release wrote, and returns the rows of its report."""
    shutil.unpack_archive(ROOT / f"tests/release/store-{release}.zip", tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(figures, "render", lambda *_: {})
    script = ROOT / f"tests/release/record_{release.replace('1.2', '1.0').replace('.', '_')}.py"
    nodes = (node for node in ast.parse(script.read_bytes()).body if isinstance(node, ast.Assign))
    flags = next(node.value.value for node in nodes if ast.unparse(node).startswith("FLAGS"))

    def run(line, flags=flags):
        evaluate.main(f"{line} {flags}".split())
        return read("out/results.json")["rows"]

    run.steps, run.pretraining_steps, note = steps_taken(monkeypatch), [], Chain.note
    monkeypatch.setattr(Chain, "note", lambda *given: run.pretraining_steps.append(note(*given)))
    return run


def read(name):
    return json.loads(Path(name).read_bytes())


def assert_same(rows, expected):
    """Another CPU rounds differently, which can swap a pair of images in a rank."""
    found = {frozenset((row | {"value": 0}).items()): row["value"] for row in rows}
    assert expected
    for row in (row for row in expected if row["metric"] != "calibrated_nll"):  # 2.1 changed that
        slack = 0.02 if row["metric"].startswith(("auroc", "membership")) else 1e-4
        value = found[frozenset((row | {"value": 0}).items())]
        assert value == pytest.approx(row["value"], rel=1e-3, abs=slack), row


def assert_released_numbers(rows, *methods):
    whole = read("whole.json")
    whole = whole["rows"] if isinstance(whole, dict) else whole
    ran = {(row["experiment"], row["method"]) for row in rows}
    assert {*methods} - {"p1", "p2", "--methods"} <= {method for _, method in ran}
    whole = [row for row in whole if (row["experiment"], row["method"]) in ran]
    assert_same(rows, [row for row in whole if row["method"].removesuffix(" ENS") in methods])


@pytest.mark.parametrize("release", ALL)
def test_a_finished_run_is_not_pre_trained_again_and_nothing_of_it_is_lost(
    released, release, capsys
):
    before = {path: path.read_bytes() for path in Path("out").glob("*/**/[!.]*.*")}
    report = Path("out/results.json").read_bytes()
    assert_released_numbers(released(FINISHED), *FINISHED.split())
    assert not released.pretraining_steps and len(before) > 20
    # The other releases' jobs are scored again. For 2.1, only P2's untrained baseline is new.
    assert ("3 of 4 jobs have their results" in capsys.readouterr().out) == (release == "2.1")
    changed = {
        path.parent.name
        for path in before
        if not path.exists() or path.read_bytes() != before[path]
    }
    assert changed <= {"work", "versions", "figures"} and not any(
        p.suffix == ".pt" and p.read_bytes() != before[p] for p in before
    )
    assert report in [path.read_bytes() for path in Path("out/reports").glob("*/results.json")]


@pytest.mark.parametrize("release", ["2.1"])
def test_a_finished_job_of_2_1_trains_nothing_and_keeps_its_model(released, monkeypatch):
    monkeypatch.setattr(logistic, "fit", None)
    monkeypatch.setattr(prediction, "apply", None)
    models = [Path(f, "model.pt").read_bytes() for f in ("out", "tuned/reports/0001")]
    assert_released_numbers(released("p1 --methods Random"), "Random", "BYOL", "ParaSiam")
    released("p1 --methods BBYOL", f"{record_2_1.FLAGS} {record_2_1.TUNED}")
    assert [Path(f, "model.pt").read_bytes() for f in ("out", "tuned")] == models
    assert not released.steps and Path("tuned/figures/neighbours.pdf").exists()
    assert "Exported: BBYOL ENS, fine-tuned" in Path("tuned/report.md").read_text("utf-8")


@pytest.mark.parametrize("release", ALL[1:])
def test_the_rows_of_jobs_that_a_command_does_not_name_stay_in_the_report(released, monkeypatch):
    monkeypatch.setattr(figures, "render", lambda plot, _: plot(Figure()) or {})
    assert_released_numbers(released("p1 --methods Random"), *FINISHED.split())


@pytest.mark.parametrize(
    "release, line, steps_left",  # of its pre-training
    [
        *((r, "p1 --methods BBYOL", 5) for r in ALL[:3]),
        *((r, "p1 --methods SnapBYOL", 10) for r in ALL[:2]),
        *((r, "p2 --methods CrossSiam", 5) for r in ALL[:3]),
        *((r, "p1 --methods BSimCLR", 0) for r in ALL[:2]),
        *((r, "p1 --methods BYOL+cyclic", 0) for r in ALL[2:]),
        *((r, "p1 --methods BBYOL", 6) for r in ALL[3:]),
        *((r, "p2 --methods CrossSiam", 6) for r in ALL[3:]),
        *((r, "p1 --retrain --methods BSimCLR", 12) for r in ALL[3:]),
    ],
)
@pytest.mark.slow
def test_a_run_that_was_cut_short_goes_on(released, line, steps_left):
    assert_released_numbers(released(line), line.split()[-1])
    assert len(released.pretraining_steps) == steps_left


@pytest.mark.parametrize("release", ["1.2"])
@pytest.mark.parametrize("method", ["SimCLR+sgd", "BYOL"])  # BYOL was retrained
def test_work_under_the_labels_of_1_2_is_not_trained_again(released, method):
    before = [row for row in read("out/results.json")["rows"] if row["method"] == method]
    assert_same(released(f"p1 --methods {method}"), before)
    assert not released.pretraining_steps and (
        "BYOL" not in method or "+1" in encoders_used()[method]
    )


def encoders_used():
    results = map(read, Path("out/work").glob("results-*/*.json"))
    results = sorted(results, key=lambda result: result.get("time", 0))
    folders = {result["method"]: Path("out", result["encoder"]).parent for result in results}
    return {method: read(f / "run.json")["spec"].get("code", "") for method, f in folders.items()}


@pytest.mark.parametrize("release", ["1.3"])
@pytest.mark.parametrize("method", ["SnapBYOL", "SimCLR+sgd"])
def test_a_retrain_and_an_adoption_of_1_3_still_hold(released, method):
    assert_released_numbers(released(f"p1 p2-leakage --methods {method} ParaSiam"), method)
    assert not released.pretraining_steps


@pytest.mark.parametrize("release", ["1.3"])
@pytest.mark.parametrize("is_edited", [True, False])
def test_work_of_edited_code_is_reached_by_adopt_alone(released, is_edited):
    with edited(*scaled(simclr, "nt_xent", 2)) if is_edited else nullcontext():
        assert_released_numbers(released("p1 --methods BSimCLR --adopt"), "BSimCLR")
        assert not released.pretraining_steps
        released("p1 --methods BSimCLR")
        assert released.pretraining_steps


@pytest.mark.parametrize("release", ["2.0", "2.1"])
def test_a_retrain_of_2_0_or_2_1_still_holds(released):
    assert_released_numbers(released("p1 --methods SnapBYOL"), "SnapBYOL")
    assert not released.pretraining_steps and "+" in encoders_used()["SnapBYOL"]


@pytest.mark.parametrize("release", ["2.0", "2.1"])
@pytest.mark.slow
def test_an_edit_under_2_0_or_2_1_is_adopted_at_its_own_settings_alone(released, clone):
    def run(line, status=0):
        return clone(*f"{line} --adopt {record_2_0.FLAGS}".split(), cwd=Path.cwd(), status=status)

    for edit in record_2_0.EDIT:
        clone.insert_below(*edit)
    before = {*Path("out/work").glob("pretraining-*.pt")}
    assert "from an edit of an earlier release" in run(record_2_0.EDITED)
    assert_released_numbers(read("out/results.json")["rows"], "Warm+sgd")
    assert {*Path("out/work").glob("pretraining-*.pt")} == before
    assert "finds no version" in run("p1 --methods Warm+sgd --warmth 0.6", status=2)
    assert "stopped now goes on" in run(record_2_0.EDITED_AND_CUT_SHORT)
    assert_released_numbers(read("out/results.json")["rows"], "Warm+cyclic")
    assert {*Path("out/work").glob("pretraining-*.pt")} > before


@pytest.mark.parametrize("release", ["1.0"])
@pytest.mark.parametrize("flag", ["", "--adopt"])
def test_work_of_an_edited_1_0_is_reused_only_on_request(released, capsys, flag):
    (marker := read("out/work/store.json"))["code"]["byol.py"] = "the hash of an edited file"
    Path("out/work/store.json").write_text(json.dumps(marker), "utf-8")
    released(f"p1 --methods BYOL {flag}")
    assert "an edited byol.py" in capsys.readouterr().out
    assert len(released.pretraining_steps) == (0 if flag else 15)


@pytest.mark.parametrize("release", ALL)
@pytest.mark.slow
def test_compare_reads_what_the_release_stored(released):
    tables = []
    for _ in "before", "after":
        evaluate.main(["compare", "out", "--methods", "BYOL", "--metrics", "accuracy", "nll"])
        tables.append(Path("runs/comparison/comparison.csv").read_bytes())
        released(FINISHED)
    assert b"BYOL" in tables[0] and tables[0] == tables[1]


@pytest.mark.parametrize("release", ["1.2"])
def test_a_model_of_format_1_predicts_as_before_and_marks_by_entropy(released):
    with open("out/predictions.csv", encoding="utf-8", newline="") as file:
        expected = [float(x["entropy"]) for x in csv.DictReader(file) if x["set"] == "test"]
    model = load_model("out/model.pt")
    model.unfamiliar["threshold"] = sorted(expected)[10] + 1e-5
    found = model.predict(np.load("toy.npz")["x_test"])
    assert found.entropy.tolist() == pytest.approx(expected, abs=1e-5)
    assert found.unfamiliar.sum() == 9 and found.distance.isnan().all()


@pytest.mark.parametrize(
    "release, images", [("1.3", "photos"), ("2.0", "toy.npz"), ("2.1", "toy.npz")]
)
def test_a_model_of_format_2_or_3_predicts_as_before(released, images):
    found = load_model("out/model.pt").predict(images)
    for name, expected in read("answers.json").items():
        np.testing.assert_allclose(getattr(found, name), expected, atol=1e-4)


@pytest.mark.parametrize("release", ["2.0"])
@pytest.mark.parametrize("name", EXPERIMENTS)
@pytest.mark.slow
def test_each_experiment_gives_the_recorded_rows(released, name):
    flags = f"{TINY} --data toy.npz --ood odd.npz --out out --fold-lr 0.02 --lr 0.05"
    shutil.rmtree("out")
    rows = released(name, flags + " --weights weights.pt" * EXPERIMENTS[name].imagenet_weights)
    assert_same(rows, expected := read("rows.json")[name])
    rows = [row for row in rows if not was_added_in_2_2(name, row["method"])]
    assert len(rows) == len(expected)


def was_added_in_2_2(experiment, method):
    is_control = re.search("as coded|Small-step|Random|Given weights", method)
    row = EXPERIMENTS[experiment]
    return (row.imagenet_weights or WIRING.has_folds(*row.methods)) and is_control


def finetuning_spec(job, snapshot, share):
    """As 1.3 filed it. Its keys were recorded in one hash with those of the pre-trainings."""
    spec = {"member": describe(snapshot), "images": job.train.key} | job.finetune_options(share)
    if any(job.settings.finetune_rates):
        spec |= {"lr": 0.0, "rates": job.settings.finetune_rates}
    return {name: spec[name] for name in spec.keys() - {"seed", "device", "name", "twins"}}


@pytest.mark.parametrize("release", ["1.3"])
@pytest.mark.slow
def test_every_preset_and_experiment_has_the_keys_of_1_3(released, monkeypatch):
    """A preset that has changed is given the changelog's flags."""
    changelog = (ROOT / "CHANGELOG.md").read_text("utf-8")
    for preset, flags in re.findall(r"\| 1\.3[^|]*\| `([\w-]+)` \| `(.*)`", changelog):
        old, row = parse(["--quick", *flags.split()]).overrides, PRESETS[preset]
        monkeypatch.setitem(PRESETS, preset, replace(row, changes=row.changes | ours("", **old)))
    for line, expected in read("keys.json").items():
        plan = plan_of(f"--preset {line} --device cpu --dry-run".split())
        found = [plan.group]
        for job in plan.jobs:
            if was_added_in_2_2(job.experiment, job.method.name):
                continue
            job.train = replace(job.train, labels=torch.zeros(100))  # a dry run has none
            members = [m for r in job.runs for m in r.snapshots() if job.method.dense or not m.back]
            shares = job.settings.labels if job.folds == 1 else ()
            tuned = [finetuning_spec(job, member, share) for share in shares for member in members]
            found += map(key, [*job.runs, *members, *tuned])
        assert key(found) == expected, line


def test_keys_stay_as_released():
    """A changed key would orphan everyone's stored work."""
    job, pixels = make_job(BBYOL, preset="paper"), torch.arange(48).byte().view(1, 4, 4, 3)
    assert fingerprint(pixels, torch.tensor([1])) == "4b8990eb1713d234e8f9f3af"
    assert key(job.runs[0]) == "9367c7787e76c6e0"
    assert key(finetuning_spec(job, job.runs[0].snapshots()[0], 1.0)) == "8299498a57ef5598"
