"""The answers at the end of a run: their numbers, their intervals and their words."""

import re
from statistics import fmean

import pytest
import torch
from helpers import pictures, values, write_npz
from scipy import stats

import ood
from ssl_harness import load_encoder, load_images, predict, probe, probing
from ssl_harness.report.answers import answers, findings_of
from ssl_harness.report.intervals import difference
from ssl_harness.report.tables import show
from ssl_harness.work.evidence import of_accuracy, of_auroc, of_nll

A, B = ({"method": name, "metric": "linear_accuracy"} for name in ("BBYOL", "Random"))


def answers_to(sections):
    return answers(findings_of(sections, None))


def rows_of(score, by_seed):
    where = {"experiment": "p1", "data": "toy", "members": 1} | score
    return [where | {"seed": seed, "value": value} for seed, value in enumerate(by_seed)]


def one_seed(score, value, evidence, **keys):
    (row,) = rows_of(score | keys, [value])
    return [row], [evidence | row | {"kind": "images"}]


def joined(*found):
    return [[item for pair in found for item in pair[part]] for part in (0, 1)]


def right(score, correct, **keys):
    evidence = of_accuracy("", torch.eye(2)[correct.long()], torch.ones(len(correct)))
    return one_seed(score, correct.double().mean().item(), evidence, **keys)


def test_several_seeds_give_students_paired_interval_over_those_that_both_have():
    a, b = [0.41, 0.62, 0.86], [0.4, 0.6, 0.8]
    found = difference(rows_of(A, [*a, 0.1]) + rows_of(B, b), [], A, B)
    low, high = stats.ttest_rel(a, b).confidence_interval()
    gap = found.score - found.baseline
    assert (gap - found.margin, gap + found.margin) == pytest.approx((low, high), rel=1e-3)
    assert (found.over, found.sign) == ("3 seeds", 0)


def test_one_seed_gives_the_paired_interval_over_the_images_with_the_folds_averaged():
    a0, a1, b = torch.rand(3, 300) < torch.tensor([[0.7], [0.6], [0.5]])
    found = difference(*joined(right(A, a0, fold=0), right(A, a1, fold=1), right(B, b)), A, B)
    low, high = stats.ttest_rel((a0.double() + a1) / 2, b.double()).confidence_interval()
    assert found.margin == pytest.approx((high - low) / 2, rel=1e-3)
    assert (found.over, found.sign) == ("300 images", 1)


def test_the_interval_of_an_auroc_is_as_wide_as_its_spread_over_new_images():
    gaps, margins = [], []
    for _ in range(400):
        inside, outside = torch.randn(60), torch.randn(120) + 1
        pairs = (inside, outside), (inside + torch.randn(60), outside + torch.randn(120))
        both = (
            one_seed(score, ood.auroc(*pair), of_auroc("", *pair))
            for score, pair in zip((A, B), pairs, strict=True)
        )
        found = difference(*joined(*both), A, B)
        gaps.append(found.score - found.baseline)
        margins.append(found.margin)
    assert sum(margins) / 400 == pytest.approx(2 * torch.tensor(gaps).std().item(), rel=0.1)


@pytest.mark.parametrize(
    "scores, verdict",
    [
        ([0.6, 0.61, 0.62], "better"),
        ([0.4, 0.39, 0.38], "worse"),
        ([0.52, 0.53, 0.54], "better, narrowly"),
        ([0.6, 0.45, 0.7], "no clear difference"),
        ([0.5, 0.5, 0.5], "no clear difference"),
    ],
)
def test_the_verdict_follows_the_interval(scores, verdict):
    (answer,) = answers_to([(rows_of(A, scores) + rows_of(B, [0.5] * 3), [])])
    assert (answer.question, [x[-1] for x in answer.cells]) == (
        "Does pre-training help?",
        [verdict],
    )


def test_an_nll_has_the_paired_interval_over_the_images_and_lower_is_better():
    y, found = torch.zeros(500, dtype=torch.long), []
    logits = torch.randn(500, 3) + torch.tensor([[[1.0, 0, 0]], [[0, 0, 0]]])
    log_probs = (logits + torch.randn(2, 500, 3) / 2).log_softmax(dim=2)
    for method, each in zip(("BBYOL ENS", "BBYOL"), log_probs, strict=True):
        score = {"method": method, "metric": "calibrated_nll"}
        found.append(one_seed(score, ood.nll(each, y), of_nll("", each, y)))
    (answer,) = answers_to([joined(*found)])
    ((*_, gap, verdict),) = answer.cells
    low, high = stats.ttest_rel(*-log_probs[:, :, 0]).confidence_interval()
    expected = [(low + high) / 2, (high - low) / 2]
    assert [*map(float, gap.split("±"))] == pytest.approx(expected, abs=0.001)
    assert verdict == "better"


def test_the_tour_ends_on_one_screen_that_answers_every_question_from_its_rows(run):
    papers = "Random BYOL BBYOL ParaSiam CrossSiam"
    rows = run(f"--methods {papers} SimCLR+sgd", "Step-matched SGD")
    screen = run.printed[run.printed.index("== Test accuracy") :]
    top = (run.out / "report.md").read_text("utf-8").split("![")[0]
    assert screen.count("?") == top.count("?") == 7
    assert len(screen.splitlines()) <= 44 and "members" not in run.printed
    for name, metric, *pair in (
        ("untrained, frozen", "linear_accuracy", "BBYOL", "Random"),
        ("BYOL, fine-tuned", "accuracy", "BBYOL", "BYOL"),
        ("Step-matched SGD, frozen", "linear_accuracy", "BBYOL", "Step-matched SGD"),
        ("Step-matched SGD, fine-tuned", "accuracy", "BBYOL", "Step-matched SGD"),
        ("vs one fine-tuned", "accuracy", "BBYOL ENS", "BBYOL reseeded"),
        (", calibrated", "calibrated_nll", "BBYOL ENS", "BBYOL"),
        ("by entropy", "auroc", "BBYOL ENS", "Random"),
        ("by distance", "auroc_distance", "BBYOL ENS", "Random"),
        ("leak AUROC", "membership_val", "CrossSiam", "ParaSiam"),
        ("SimCLR+sgd vs", "linear_accuracy", "SimCLR+sgd", "BBYOL"),
    ):
        where = {"metric": metric, "experiment": "p2-leakage" if "leak" in name else "p1"}
        means = [fmean(values(rows, method=method, **where)) for method in pair]
        expected = [f"{mean:.3f}" if "nll" in metric else f"{100 * mean:.1f}" for mean in means]
        found = re.search(re.escape(name) + r".*?  ([\d.]+) +([\d.]+)", screen)
        assert [*found.groups()] == expected, name
    assert "which one seed leaves too narrow" in " ".join(screen.split())


def test_the_screen_opens_with_the_scores_of_every_method_that_ran(run):
    x, y = pictures(300, seed=2)
    write_npz(run.data, x_test=x, y_test=(y + (torch.rand(300) < 0.3).numpy()) % 3)
    rows = run("--methods Random BBYOL BSimCLR CrossSiam --probe-lr 0.0001 --finetune-lr 0.01")
    heading, *table = run.printed[run.printed.index("== Test accuracy") :].splitlines()[:6]
    assert heading.split()[-3:] == ["frozen", "fine-tuned", "averaged"]
    lines = [("p1", name) for name in ("Random", "BBYOL", "BSimCLR")]
    lines += [("p2", "Random"), ("p2", "CrossSiam")]
    for line, (experiment, name) in zip(table, lines, strict=True):
        averaged = "accuracy" if experiment == "p1" else "linear_accuracy"
        columns = (name, "linear_accuracy"), (name, "accuracy"), (f"{name} ENS", averaged)
        found = [values(rows, experiment=experiment, method=a, metric=b) for a, b in columns]
        assert line.startswith(name)
        assert re.findall(r"\d+\.\d", line) == [f"{100 * fmean(v):.1f}" for v in found if v]


def test_p2s_probes_are_said_to_have_the_labels_of_their_training_folds(run):
    run("p2")
    assert "on its training folds' labels" in run.printed
    assert "all labels" not in run.printed.split("Exported")[0]


def test_a_tables_margin_is_the_95_percent_interval_too():
    low, high = stats.ttest_1samp([40, 42, 47], 0).confidence_interval()
    assert show("accuracy", [0.4, 0.42, 0.47]) == f"43.0 ± {(high - low) / 2:.1f}"


def test_two_seeds_give_intervals_over_seeds(run):
    run("p1 --methods Random BBYOL --seeds 0 1")
    assert "interval over 2 seeds." in " ".join(run.printed.split())


def test_a_probe_with_few_labels_is_the_plain_probe_of_those_images(run):
    heads, fit_head = [], probing.fit_head
    run.monkeypatch.setattr(probing, "fit_head", lambda *a: heads.append(fit_head(*a)) or heads[-1])
    rows = run("p1 --methods BBYOL --probe-labels 0.25")
    (train, test), encoder = load_images(run.data, 8), load_encoder(run.out / "encoder.pt")
    model = probe(encoder, train.x, train.y, labels=0.25, epochs=2, min_steps=3)
    assert [head["weight"].allclose(model[1].weight, atol=1e-4) for head in heads[:2]] == [0, 1]
    accuracy = ood.accuracy(predict(model, test.x), test.y)
    assert values(rows, metric="probe_accuracy", labels=0.25) == [accuracy]


def test_seeds_that_happen_to_agree_give_no_narrower_interval_than_the_images():
    a, b = torch.arange(100) < 52, torch.arange(100) >= 50
    rows, curves = joined(right(A, a), right(B, b))
    twice = [[item | {"seed": seed} for item in part for seed in (0, 1)] for part in (rows, curves)]
    found = difference(*twice, A, B)
    assert found.margin == pytest.approx(difference(rows, curves, A, B).margin) and not found.sign


def test_the_test_images_as_foreign_ones_are_not_noticed_and_the_commonest_class_is_stated(run):
    write_npz(run.data, x_test=pictures(200, seed=2)[0], y_test=[0] * 190 + [1] * 10)
    run("p1 --methods Random BBYOL --ood", run.data)
    printed = " ".join(run.printed.split())
    assert re.search("by entropy vs untrained 50.0 50.0 .0.0 ± \\S+ no clear difference", printed)
    assert "commonest class is 95.0%" in printed


def test_a_membership_test_on_few_images_never_stands_for_the_whole_set():
    sections = []
    for accuracy, kind in (0.2, "membership"), (0.7, "training"):
        scores = [
            {"method": name, "metric": "linear_accuracy"} for name in ("ParaSiam", "CrossSiam")
        ]
        rows = [row | {"folds": 2} for score in scores for row in rows_of(score, [accuracy] * 2)]
        sections.append((rows, [{"kind": kind, "folds": 2, "seed": 0, "n": 100}]))
    (answer,) = answers_to(sections)
    assert answer.cells[0][1] == "70.0"


def test_a_videos_frames_count_as_one_image_in_an_interval():
    a, b = torch.rand(2, 50) < 0.6
    expected = difference(*joined(right(A, a), right(B, b)), A, B)
    rows, curves = joined(right(A, a.repeat(10)), right(B, b.repeat(10)))
    curves.append({"kind": "twins", "seed": 0, "test": [*range(50)] * 10})
    found = difference(rows, curves, A, B)
    assert found.margin == pytest.approx(expected.margin) and found.over == "50 images"
