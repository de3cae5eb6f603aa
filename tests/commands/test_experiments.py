"""Every experiment, end to end at a tiny scale."""

import csv
import math
import re

import pytest
import torch
from helpers import fine_tunings, flat, plan_of, values, write_npz

from crosssiam import stratified_folds
from ssl_harness import probing
from ssl_harness.networks import build_encoder
from ssl_harness.options.experiments import EXPERIMENTS
from ssl_harness.options.presets import PRESETS
from ssl_harness.randomness import generator_for


def with_ensembles(*names):
    return {name + ending for name in names for ending in ("", " ENS")}


RESEEDED = "BBYOL reseeded"
FIG_2 = with_ensembles("BYOL", "SnapBYOL", "BBYOL") | {"Random", "EnsembleBYOL"}
EXPECTED = {  # its methods; and a key of its rows, with the values that it takes
    "p1": (
        with_ensembles("BYOL", "SnapBYOL", "BBYOL", "Step-matched SGD", "BSimCLR")
        | {"Random", RESEEDED},
        ("ood", {"odd"}),
    ),
    "p2": (with_ensembles("Random", "ParaSiam", "CrossSiam"), ("folds", {2})),
    "semi-supervised": (FIG_2, ("labels", {0.1, 0.25, 0.5, 1.0})),
    "ensemble-size": (with_ensembles("BBYOL"), ("members", {1, 2})),
    "restart-lr": (with_ensembles("BBYOL", "BBYOL lr x0.5", "BBYOL lr x1.5"), ("members", {1, 2})),
    "ood": (with_ensembles("BYOL", "SnapBYOL", "BBYOL"), ("members", {1, 2, 6})),
    "tiny-imagenet": (FIG_2, ("labels", {0.1, 0.25, 0.5, 1.0})),
    "imagenet-init": (
        with_ensembles("BYOL", "SnapBYOL", "BBYOL", "BBYOL as coded", "Small-step BYOL")
        | {"Given weights", RESEEDED},
        ("members", {1, 2}),
    ),
    "reseeding": (
        with_ensembles("Step-matched SGD", "BBYOL") | {"Random", "Random reseeded", RESEEDED},
        ("members", {1, 2}),
    ),
    "simclr": (
        with_ensembles("SimCLR", "SnapSimCLR", "BSimCLR", "BSimCLR as coded", "Small-step SimCLR")
        | {"Given weights"},
        ("members", {1, 2}),
    ),
    "crosssiam": (with_ensembles("Random", "ParaSiam", "CrossSiam"), ("fold", {0, 1, 2, 3, 4})),
    "controls": (
        with_ensembles("Step-matched SGD", "BBYOL", "BBYOL T=0", "BBYOL T=0.01", "BBYOL T=1"),
        ("members", {1, 2}),
    ),
    "bayesian-crosssiam": (
        with_ensembles("Random", "ParaSiam", "CrossSiam", "Step-matched CrossSiam", "BCrossSiam"),
        ("members", {1, 2, 4, 5, 10}),
    ),
    "scale-model": (FIG_2 | with_ensembles("Step-matched SGD", "BBYOL T=0"), ("members", {1, 2})),
    "leakage": (with_ensembles("Random", "ParaSiam", "CrossSiam"), ("folds", {2})),
    "full-leakage": (with_ensembles("Random", "ParaSiam", "CrossSiam"), ("folds", {2})),
    "p2-leakage": (with_ensembles("Random", "ParaSiam", "CrossSiam"), ("folds", {2})),
}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(n, marks=() if n in PRESETS["quick-cpu"].experiments else pytest.mark.slow)
        for n in EXPERIMENTS
    ],
)
def test_each_experiment(run, tmp_path, name):
    more = ["--pretrain-data", run.ood] if name == "tiny-imagenet" else []
    if EXPERIMENTS[name].imagenet_weights:
        torch.save(build_encoder("small", (4, 8)).state_dict(), tmp_path / "start.pt")
        more = ["--encoder", "small", "--weights", tmp_path / "start.pt"]
    rows = run(name, *more)
    methods, (key, taken) = EXPECTED[name]
    assert {row["method"] for row in rows} == methods
    assert {row[key] for row in rows if key in row and row["metric"] != "probe_accuracy"} == taken
    assert len({str({**row, "value": 0}) for row in rows}) == len(rows)
    for row in rows:
        assert (row["experiment"], row["data"], row["seed"]) == (name, "toy", 0)
        share = re.search("accuracy|auroc|ece|agreement|membership|cka", row["metric"])
        low = -1 if row["metric"] == "weight_cosine" else -1e-9
        assert low <= row["value"] <= (1 if share else math.inf) and math.isfinite(row["value"])
    tables = run.printed.partition("== Test accuracy")[0]  # what precedes the last screen
    if name in PRESETS["quick-cpu"].experiments:  # these leave their tables to the report
        tables = (run.out / "report.md").read_text("utf-8").split("Tables</summary>")[1]
        tables = re.sub(r"^\| | \|", " ", tables.split("</details>")[0], flags=re.MULTILINE)
        tables = re.sub(r"^ (?=\S)", "", tables, flags=re.MULTILINE)
    lines_with_numbers = re.findall(r"^(?!method)(\S.*?)  .*\d\.\d", tables, re.MULTILINE)
    assert set(lines_with_numbers) == methods - {f"{m} ENS" for m in methods if "leakage" in name}
    assert "no reproduction" in run.printed


def test_given_weights_are_where_training_starts(run, tmp_path):
    state = build_encoder("small", (4, 8)).state_dict()
    torch.save(state, tmp_path / "start.pt")
    run("p1 --methods BYOL --sgd-lr 1e-9 --weights", tmp_path / "start.pt")
    torch.testing.assert_close(
        torch.load(run.out / "encoder.pt")["conv0.weight"], state["conv0.weight"]
    )


def test_predictions_agree_with_the_scores(run):
    run("p1 --methods BYOL BBYOL --probe-epochs 1")
    with open(run.out / "predictions.csv", encoding="utf-8-sig", newline="") as file:
        lines = list(csv.DictReader(file))
    assert [line["set"] for line in lines] == ["test"] * 12 + ["ood: odd"] * 12
    assert (lines[4]["file"], lines[4]["label"], lines[12]["label"]) == ("x_test[4]", "1", "")
    accuracy = sum(line["label"] == line["prediction"] for line in lines[:12]) / 12
    assert f"frozen, on all 48 labels. Test accuracy {accuracy:.1%}" in run.printed
    assert all(0 <= float(x["mutual_information"]) <= float(x["entropy"]) for x in lines)


def test_ratios_divide_by_the_train_test_distance(run):
    rows = run("p2 --methods CrossSiam")
    found = {row["metric"]: row["value"] for row in rows if row.get("fold") == 1}
    for prefix in ("", "floor_"):
        for pair in ("train_val", "val_test"):
            expected = found[f"{prefix}fd_{pair}"] / found[f"{prefix}fd_train_test"]
            assert found[f"{prefix}ratio_{pair}"] == pytest.approx(expected)


def test_a_folds_probe_sees_only_its_training_folds(run, monkeypatch):
    seen, fit = [], probing.fit_head
    monkeypatch.setattr(probing, "fit_head", lambda *given: seen.append(given[1]) or fit(*given))
    run("p2 --methods CrossSiam --folds 4")
    y = torch.arange(48) % 3
    folds = stratified_folds(y, 4, generator_for("folds", 0))
    assert [labels.tolist() for labels in seen[:4]] == [y[folds != i].tolist() for i in range(4)]
    assert [len(labels) for labels in seen[4:]] == [3] * 8  # 1% and 10%: a label for each class


def test_a_seed_fixes_the_numbers_and_another_changes_them(run):
    rows = run("p1 --methods BBYOL --seeds 0 1")
    again = run("p1 --methods BBYOL --seeds 1", out=run.out.with_name("again"))
    assert values(again) == values(rows, seed=1) != values(rows, seed=0)


def test_test_labels_choose_nothing(run, monkeypatch):
    members = fine_tunings(monkeypatch)
    run("p1 --methods BBYOL --finetune-epochs 3 --holdout 0.25")
    write_npz(run.data, y_test=[0] * 12)
    run("p1 --methods BBYOL --finetune-epochs 3 --holdout 0.25")
    assert len(members) == 4 and all(flat(members[i]).equal(flat(members[i + 2])) for i in (0, 1))


def test_collapse_gets_a_warning(run, monkeypatch):
    run("p2 --methods CrossSiam")
    assert "collapsed" not in run.printed
    monkeypatch.setattr("ssl_harness.work.extras.embed", lambda _, x, __: torch.ones(len(x), 8))
    run("p2 --methods ParaSiam")
    assert "warning: ParaSiam, k = 2, seed 0 has collapsed" in run.printed
    assert "has collapsed" in (run.out / "report.md").read_text("utf-8")


def test_the_test_images_given_as_ood_score_one_half(run, tmp_path):
    copy = write_npz(tmp_path / "copy.npz")
    rows = run("p1 --methods BBYOL --image-size 12", "--ood", copy)
    assert [row["value"] for row in rows if row["metric"].startswith("auroc")] == [0.5] * 11
    assert values(rows, metric="entropy") == values(rows, metric="ood_entropy")


def test_the_logits_of_a_large_set_are_never_all_in_float64(run, monkeypatch):
    """With 1,000 classes and 10,000 images, that took a gigabyte."""
    sizes, logsumexp = [], torch.Tensor.logsumexp

    def spy(logits, dim):
        sizes.extend([logits.shape[1]] if dim == 0 else [])
        return logsumexp(logits, dim)

    monkeypatch.setattr(torch.Tensor, "logsumexp", spy)
    run("p1 --methods BBYOL", "--ood", "shapes")
    assert max(sizes) == 1024


def test_fine_tuning_that_loses_to_a_probe_is_noted_in_the_report_and_is_no_warning(run):
    line = "p1 --methods Random --labels 1 --probe-epochs 30 --finetune-epochs 10 --finetune-lr"
    run(f"{line} 1e-9")
    assert "below a probe's 100.0%" in (run.out / "report.md").read_text("utf-8")
    assert "warning" not in run.printed
    run(f"{line} 0.1")
    assert "below a probe's" not in (run.out / "report.md").read_text("utf-8")


def test_p2_has_the_untrained_baseline_but_not_for_a_command_that_asks_only_for_p1s(run):
    rows = run("p2 --methods Random ParaSiam CrossSiam", draw=True)
    assert len(values(rows, method="Random", metric="linear_accuracy")) == 2  # one for each fold
    assert (run.out / "figures/p2-folds-toy.png").stat().st_size > 10_000
    jobs = plan_of(run.arguments("--methods Random BBYOL")).jobs
    assert [(job.experiment, job.name) for job in jobs] == [
        ("p1", "Random, seed 0"),
        ("p1", "BBYOL, seed 0"),
    ]
