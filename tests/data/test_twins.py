"""Test images are new images: copies and frames of one video stay on one side of our split."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import load, plan_of

from ssl_harness.data import twins
from ssl_harness.randomness import generator_for, split_by_class


def scenes(n):
    """Smooth random pictures, as floats: [n, 48, 48, 3]."""
    x = F.interpolate(torch.rand(n, 3, 5, 5), 48, mode="bicubic")
    return 40 + 170 * x.permute(0, 2, 3, 1).clamp(0, 1)


VARIANTS = {  # of a scene, at time t
    "copies": lambda x, t: x[:, :32, :32],
    "noisy and brighter": lambda x, t: x[:, :32, :32] + 3 * t + 5 * torch.randn(len(x), 32, 32, 3),
    "a pan": lambda x, t: x[:, :32, t : t + 32],
    "mirrored": lambda x, t: x[:, :32, :32].flip([2] * (t % 2)),
}


def split_of(tmp_path, x, y):
    np.savez(tmp_path / "a.npz", images=x.clamp(0, 255).byte().numpy(), labels=y.numpy())
    return (torch.tensor([int(f[7:-1]) for f in s.files]) for s in load(tmp_path / "a.npz", 32)[:2])


@pytest.mark.parametrize("cell", [500, 60])
@pytest.mark.parametrize("frames", [2, 6])
@pytest.mark.parametrize("kind", VARIANTS)
def test_no_scene_lies_on_both_sides(tmp_path, monkeypatch, kind, frames, cell):
    monkeypatch.setattr(twins, "CELL", cell)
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
