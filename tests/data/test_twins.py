"""Copies and frames of one video are found, nothing else is, and no split parts them."""

import re
import subprocess
import sys
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from helpers import ROOT, load, plan_of, scenes, steps_taken, values
from PIL import Image, ImageDraw

import evaluate
from ssl_harness import finetuning
from ssl_harness.data import twins
from ssl_harness.data.sources import load_images
from ssl_harness.errors import UserError
from ssl_harness.randomness import generator_for, keep_together, split_by_class

VARIANTS = {  # of a scene, at time t
    "copies": lambda x, t: x[:, :32, :32],
    "noisy and brighter": lambda x, t: x[:, :32, :32] + 3 * t + 5 * torch.randn(len(x), 32, 32, 3),
    "a pan": lambda x, t: x[:, :32, t : t + 32],
    "upside down": lambda x, t: x[:, :32, :32].flip([1] * (t % 2)),
    "turned": lambda x, t: x[:, :32, :32].rot90(t, (1, 2)),
    "mirrored": lambda x, t: x[:, :32, :32].flip([2] * (t % 2)),
}


def split_of(tmp_path, x, y):
    np.savez(tmp_path / "a.npz", images=x.clamp(0, 255).byte().numpy(), labels=y.numpy())
    return (torch.tensor([int(f[7:-1]) for f in s.files]) for s in load(tmp_path / "a.npz", 32)[:2])


@pytest.mark.parametrize("frames", [2, 6])
@pytest.mark.parametrize("kind", VARIANTS)
def test_no_scene_lies_on_both_sides(tmp_path, kind, frames):
    x, scene = scenes(60), torch.arange(60).repeat(frames)
    images = torch.cat([VARIANTS[kind](x, t) for t in range(frames)])
    train, test = split_of(tmp_path, images, scene % 2)
    assert not torch.isin(scene[test], scene[train]).any() and len(train) + len(test) == len(scene)
    assert (scene[test] % 2).bincount().tolist() == pytest.approx([6 * frames] * 2, abs=frames)


@pytest.mark.parametrize("is_one_pattern", [False, True])
def test_a_source_without_twins_keeps_its_split(tmp_path, is_one_pattern):
    y = torch.arange(200) % 4
    x = scenes(4)[y] + 30 * torch.randn(200, 48, 48, 3) if is_one_pattern else scenes(200)
    expected = split_by_class(y, 0.8, generator_for("split"))
    assert all(map(torch.equal, split_of(tmp_path, x, y), expected))


def test_as_found_gives_the_split_of_earlier_versions(run):
    y = torch.arange(120) % 2
    np.savez(run.data, images=scenes(60).repeat(2, 1, 1, 1).byte().numpy(), labels=y.numpy())
    expected = [f"images[{i}]" for i in split_by_class(y, 0.8, generator_for("split"))[1]]
    for flag in "", "--as-found":
        assert (plan_of(run.arguments(f"p1 {flag}")).jobs[0].test.files == expected) == bool(flag)


@pytest.mark.parametrize("each", [20, 50])
def test_different_products_on_white_keep_the_plain_split(tmp_path, each):
    images, y = [], torch.arange(3 * each) % 3
    for label in y:
        left, top, right, bottom = (torch.rand(4) * 20 + torch.tensor([20, 20, 88, 88])).tolist()
        draw = ImageDraw.Draw(image := Image.new("RGB", (128, 128), "white"))
        shape = [draw.ellipse, draw.rectangle, partial(draw.rounded_rectangle, radius=20)][label]
        shape([left, top, right, bottom], fill=tuple(torch.randint(200, (3,)).tolist()))
        images.append(np.array(image.resize((32, 32))))
    found = split_of(tmp_path, torch.tensor(np.array(images)), y)
    assert all(map(torch.equal, found, split_by_class(y, 0.8, generator_for("split"))))


def test_a_given_test_split_loses_its_noisy_copies_and_the_training_images_stay(tmp_path):
    x, y = scenes(90, 32), torch.arange(90) % 3
    copies = x[:12] + 6 * torch.randn(12, 32, 32, 3)
    test = {"x_test": torch.cat([x[60:], copies]).byte(), "y_test": torch.cat([y[60:], y[:12]])}
    np.savez(tmp_path / "a.npz", x_train=x[:60].byte(), y_train=y[:60], **test)
    train, test = load_images(tmp_path / "a.npz")
    assert train.x.equal(x[:60].byte()) and test.x.equal(x[60:].byte()) and train.twins is None


def test_pre_training_loses_its_noisy_and_flipped_copies_of_test_images(run):
    x, y = scenes(60, 32).byte(), torch.arange(60) % 3
    np.savez(run.data, x_train=x[:40], y_train=y[:40], x_test=x[40:], y_test=y[40:])
    np.savez(run.ood, x=(x[30:].flip(1) + 4 * torch.randn(30, 32, 32, 3)).byte())
    plan = plan_of(run.arguments("p1 --image-size 32 --pretrain-data", run.ood))
    assert plan.jobs[0].unlabelled.files == [f"x[{i}]" for i in range(10)]


@pytest.mark.parametrize("kind", ["still", "a pan"])
def test_a_class_that_is_one_video_is_refused(tmp_path, kind):
    scene = scenes(1, 128)[0]
    frames = [scene[:64, t : t + 64] if kind == "a pan" else scene[:64, :64] for t in range(40)]
    x = torch.cat([torch.stack(frames) + torch.randn(40, 64, 64, 3), scenes(40, 64)])
    with pytest.raises(UserError, match="'0' are twins.*--as-found"):
        list(split_of(tmp_path, x, torch.arange(80) // 40))


def test_any_split_is_mended_with_its_sizes_and_without_twins_it_stays():
    for _ in range(100):
        k, classes = int(torch.randint(2, 6, ())), int(torch.randint(1, 4, ()))
        groups = torch.randint(60, (200,))
        parts, labels = torch.randint(k, (200,)), groups % classes
        mended = keep_together(parts, labels, groups)
        assert all(len(mended[groups == group].unique()) == 1 for group in groups.unique())
        for label in range(classes):
            before, after = (p[labels == label].bincount(minlength=k) for p in (parts, mended))
            assert (before - after).abs().max() <= groups.bincount().max() and after.min() > 0
        assert keep_together(parts, labels, torch.arange(200)).equal(parts)


@pytest.fixture
def clips(run):
    """80 scenes of four frames. An image's first pixel tells its scene."""
    x = scenes(80, 16).repeat(4, 1, 1, 1) + torch.randn(320, 16, 16, 3)
    x[:, 0, 0, 0] = torch.arange(320) % 80
    np.savez(run.data, images=x.byte(), labels=torch.arange(320) % 2)
    return lambda images: {*images[:, 0, 0, 0].tolist()}


def test_folds_and_the_membership_test_keep_twins_together(run, clips):
    line = "crosssiam p2-leakage --methods ParaSiam --image-size 16 --folds 3"
    whole, few = plan_of(run.arguments(line)).jobs
    for job in whole, few:
        folds = [clips(job.train.x[evaluate.deal(job) == i]) for i in range(3)]
        assert sum(map(len, folds)) == len(clips(job.train.x))
    assert clips(few.unseen.x) and not clips(few.unseen.x) & clips(few.train.x)
    as_found = plan_of(run.arguments(f"{line} --as-found")).jobs[0]
    assert whole.runs[0].twins and not as_found.runs[0].twins


def test_held_out_labels_and_the_choice_of_a_rate_keep_twins_together(run, clips, monkeypatch):
    fitted, overlaps = [], []
    train_epoch, predict = finetuning.train_epoch, finetuning.predict

    def note_the_fitted(model, optimizer, scaler, images, *rest):
        fitted[:] = clips(images.pixels)
        return train_epoch(model, optimizer, scaler, images, *rest)

    def note_the_held(model, x):
        overlaps.append(clips(x) & {*fitted})
        return predict(model, x)

    monkeypatch.setattr(finetuning, "train_epoch", note_the_fitted)
    monkeypatch.setattr(finetuning, "predict", note_the_held)
    run("p1 --methods Random --image-size 16 --labels 1 --holdout 0.2 --finetune-rates 0.01 0.1")
    assert len(overlaps) >= 3 and not any(overlaps)


def test_the_folds_of_the_python_page_part_no_twins(run, clips):
    page = (ROOT / "docs/python.md").read_text("utf-8")
    train, _ = load_images(run.data)
    exec(re.search("^folds = .*", page, re.MULTILINE)[0], names := {"train": train})
    first, second = (clips(train.x[names["folds"] == i]) for i in range(2))
    assert len(first) == len(second) == 32 and not first & second


def write_bursts(path, count, frames):
    x = scenes(count, 16).repeat_interleave(frames, 0) + torch.randn(count * frames, 16, 16, 3)
    np.savez(path, images=x.byte(), labels=torch.arange(count * frames) // frames % 2)


def test_three_bursts_a_class_give_a_report(run):
    write_bursts(run.data, 6, 8)
    rows = run("p2 p2-leakage --image-size 16 --seeds 0 1 2")
    assert len(values(rows, method="CrossSiam", metric="membership_val")) == 6


def test_too_few_groups_for_the_folds_are_refused_before_any_training(run, monkeypatch):
    write_bursts(run.data, 6, 8)
    steps = steps_taken(monkeypatch)
    images = replace(load_images(run.data)[0], twins=torch.tensor([0] * 31 + [31]))
    with pytest.raises(UserError, match="only 2 of these images are different"):
        images.folds(2)
    write_bursts(run.data, 10, 8)
    assert "too few for 4 folds" in run.fails(
        "p1 p2-leakage --image-size 16 --folds 4 --pretrain-limit 16"
    )
    assert not steps


def test_a_burst_is_one_piece_of_evidence_for_a_leak(run):
    write_bursts(run.data, 45, 20)
    run("p2-leakage --image-size 16 --methods ParaSiam CrossSiam")
    assert re.search("leak AUROC .* too few images to say", run.printed)
    run("p2-leakage --image-size 16 --methods ParaSiam CrossSiam --as-found")
    assert re.search("leak AUROC .* ± ", run.printed)


def test_a_large_class_compares_far_fewer_pairs_and_finds_the_same_twins(monkeypatch):
    x = scenes(700, 16)
    x = torch.cat([x, x[:100].flip(2) + 3 * torch.randn(100, 16, 16, 3)]).clamp(0, 255).byte()
    pairs, distances = [], twins._distances
    monkeypatch.setattr(
        twins, "_distances", lambda a, b: pairs.append(len(a) * len(b)) or distances(a, b)
    )
    monkeypatch.setattr(twins, "LARGEST_FULL_SEARCH", 100)
    monkeypatch.setattr(twins, "CELL", 10)
    groups = twins.find_twins([x[:500], x[500:]], torch.zeros(800))
    assert groups[:100].equal(groups[700:]) and len(groups.unique()) > 680
    assert sum(pairs) < 800**2 / 2
    assert twins.has_near_copy(x[690:], x[:690]).tolist() == [False] * 10 + [True] * 100


def test_a_split_that_is_mended_for_twins_copies_no_images(run, clips):
    train, test = load_images(run.data)
    assert train.x.untyped_storage().data_ptr() == test.x.untyped_storage().data_ptr()
    stored = torch.from_numpy(np.load(run.data)["images"])
    for images in train, test:
        index = torch.tensor([int(name[7:-1]) for name in images.files])
        assert images.x.equal(stored[index]) and images.y.equal(index % 2)
    assert not clips(train.x) & clips(test.x)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the peak is read in Linux's units")
def test_the_search_needs_far_less_memory_than_the_images():
    program = """
import resource, scipy.sparse.csgraph, torch
from ssl_harness.data.twins import find_twins
x, y = torch.full((20_000, 64, 64, 3), 9, dtype=torch.uint8), torch.arange(20_000) % 100
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
find_twins([x], y)
print(1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / x.numel())
"""
    assert float(subprocess.check_output([sys.executable, "-c", program], cwd=ROOT)) < 0.7
