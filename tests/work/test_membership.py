"""The membership test: which images it compares, and that it sees what a network has learned."""

import json

import numpy as np
import pytest
import torch
from helpers import pictures, plan_of, steps_taken, values, write_npz
from torch import nn

import crosssiam
import evaluate
import ood
from byol import BYOL
from csghmc import CyclicSGD, sample
from ssl_harness import mlp, two_views


def curves_of(run, kind):
    pieces = [json.loads(path.read_bytes()) for path in run.out.glob("work/results-*/*.json")]
    return [curve for piece in pieces for curve in piece["curves"] if curve["kind"] == kind]


def test_pairs_of_views_keep_the_order_of_the_images():
    x = torch.arange(0, 250, 50).byte().view(5, 1, 1, 1).expand(5, 8, 8, 3)
    pairs = list(two_views(x, jitter=0).pairs(x.flip(0), 3))
    brightness = torch.stack([view.mean(dim=(1, 2, 3)) for pair in pairs for view in pair])
    assert brightness.shape == (6, 5) and (brightness.diff(dim=1) < 0).all()
    noise = pictures(4)[0]
    views = [view for pair in two_views(noise).pairs(noise, 2) for view in pair]
    assert len(torch.stack(views).unique(dim=0)) == 4
    with pytest.raises(ValueError, match="size"):
        next(two_views(noise).pairs(pictures(4, size=9)[0]))


@pytest.mark.parametrize("limit, few", [(10, 10), (0, 24), (100, 24)])
def test_unseen_images_are_training_images_that_no_network_gets(run, limit, few):
    line = f"leakage --seeds 0 1 --pretrain-limit {limit}"
    _, first, rival, _, second, _ = plan_of(run.arguments(line)).jobs
    assert (len(first.train), len(first.unseen)) == (few, 48 - few)
    assert first.unlabelled is first.train is rival.train
    assert {*first.train.files, *first.unseen.files} == {f"x_train[{i}]" for i in range(48)}
    assert first.train.files != second.train.files and first.train.key != second.train.key
    index = [int(name[8:-1]) for name in first.train.files]
    assert first.train.x.equal(torch.from_numpy(np.load(run.data)["x_train"][index]))


def test_the_unseen_images_have_the_same_mix_of_classes():
    line = "p2-leakage --quick --data shapes --train-limit 2000 --device cpu --dry-run"
    inputs = plan_of(line.split()).jobs[0]
    counts = inputs.train.y.bincount()
    assert inputs.unseen.y.bincount().equal(5 * counts) and len(counts.unique()) > 1


def test_the_fewest_images_that_p2_takes_still_run(run):
    assert values(run("leakage --train-limit 6 --folds 3"), metric="membership_val")


def test_the_metrics_count_pairs_of_scores_and_come_back_from_the_store(run, monkeypatch):
    rows = run("leakage --methods CrossSiam --folds 3")
    curves = curves_of(run, "membership")
    assert len(curves) == 3
    for curve in curves:
        assert [len(curve[name]) for name in ("train", "val", "unseen")] == [16, 8, 24]
        for name in "train", "val":
            wins = [a > b for a in curve[name] for b in curve["unseen"]]
            found = values(rows, metric=f"membership_{name}", fold=curve["fold"])
            assert found == [pytest.approx(sum(wins) / len(wins))]
    steps = steps_taken(monkeypatch)
    assert run("leakage --methods CrossSiam --folds 3") == rows and not steps
    assert curves_of(run, "membership") == curves  # so the trained projectors were kept


def test_memorised_points_are_found_and_parasiams_validation_fold_is_not():
    def views(x, count):
        return [
            (x + 0.5 * torch.randn_like(x), x + 0.5 * torch.randn_like(x)) for _ in range(count)
        ]

    x, unseen = torch.randn(60, 32), torch.randn(300, 32)  # the first 30 are fold 0
    networks = [BYOL(mlp(32, 128, 32), nn.Identity(), mlp(32, 32, 32), 0.9) for _ in range(2)]
    model = crosssiam.ParaSiam(networks)
    sgd = CyclicSGD(model.parameters(), 0.3, 200, momentum=0.9)
    ((encoder, _),) = sample(model, sgd, views(x.view(2, 30, 32), 200))
    val, train, others = (
        crosssiam.membership_score(encoder, views(part, 16)) for part in (*x.chunk(2), unseen)
    )
    assert ood.auroc(others, train) > 0.8
    assert ood.auroc(others, val) == pytest.approx(0.5, abs=0.16)


def test_the_full_size_test_trains_on_every_image_and_takes_the_test_images_as_unseen(run):
    (job,) = plan_of(run.arguments("full-leakage --methods CrossSiam")).jobs
    assert len(job.train) == 48 and job.unseen is job.test


@pytest.mark.parametrize("method, has_a_path", [("ParaSiam", False), ("CrossSiam", True)])
def test_only_in_crosssiam_can_a_validation_fold_reach_its_network(run, method, has_a_path):
    x, y = (array[:48] for array in pictures(60))
    held = crosssiam.stratified_folds(y, 2, evaluate.generator_for("folds", 0)).numpy() == 0
    for pixels in x, np.where(held[:, None, None, None], 9, x):
        write_npz(run.data, x_train=pixels)
        run(f"full-leakage --methods {method}")
    first, second = (c["unseen"] for c in curves_of(run, "membership") if not c["fold"])
    assert (first != second) == has_a_path
