"""The toy of CrossSiam, and its study on images: who gets which data, and that both run."""

import matplotlib
import pytest
import torch
from helpers import ROOT, imports

import crosssiam
from course import cross_images, cross_teaching
from course.cross_teaching import ALL_POINTS, SAME_FOLD
from ssl_harness.health import effective_rank


@pytest.fixture
def short(monkeypatch):
    monkeypatch.setattr(cross_teaching, "STEPS", 4)
    monkeypatch.setattr(cross_teaching, "LOOKS", 2)


@pytest.mark.parametrize(
    "name, method, each, in_all",
    [
        ("ParaSiam", crosssiam.ParaSiam, 20, 40),
        ("CrossSiam", crosssiam.CrossSiam, 20, 40),
        (SAME_FOLD, crosssiam.CrossSiam, 20, 20),
        (ALL_POINTS, crosssiam.ParaSiam, 40, 40),
    ],
)
def test_each_method_of_the_toy_gets_its_points(name, method, each, in_all, short, monkeypatch):
    given, kinds, views_of, loss = [], set(), cross_teaching.views_of, crosssiam.ParaSiam.loss
    monkeypatch.setattr(cross_teaching, "views_of", lambda f: given.extend(f) or views_of(f))
    monkeypatch.setattr(crosssiam.ParaSiam, "loss", lambda m, *x: kinds.add(type(m)) or loss(m, *x))
    result = cross_teaching.run(name, 40, 2, seed=0)
    assert kinds == {method} and [len(fold) for fold in given] == [each] * 2
    assert len(torch.cat(given).unique(dim=0)) == in_all
    assert result.untrained == cross_teaching.run("ParaSiam", 120, 5, seed=0).untrained


def test_the_toy_needs_only_the_idea_files_and_draws_its_figure(short, tmp_path, monkeypatch):
    allowed = {"torch", "matplotlib", "byol", "crosssiam", "csghmc", "ood"}
    assert imports(ROOT / "course/cross_teaching.py") <= allowed
    matplotlib.use("agg", force=True)
    monkeypatch.chdir(tmp_path)
    results = {c: [cross_teaching.run(*c, seed) for seed in (0, 1)] for c in cross_teaching.CASES}
    monkeypatch.setattr(cross_teaching, "run_all", lambda: results)
    cross_teaching.main()
    assert (tmp_path / "cross_teaching_demo.png").stat().st_size > 30_000


def test_the_effective_rank_counts_equal_axes():
    axes = torch.cat([torch.eye(3, 7), -torch.eye(3, 7)])
    assert effective_rank(5 * axes + 1) == pytest.approx(3)
    assert effective_rank(axes * torch.tensor([2**0.5, 1, 1, 0, 0, 0, 0])) == pytest.approx(2**1.5)


@pytest.mark.slow
def test_the_study_on_images_has_all_its_controls(run, monkeypatch):
    for name, value in {"IMAGES": 20, "LABELS": 28, "STEPS": 2, "SEEDS": 2}.items():
        monkeypatch.setattr(cross_images, name, value)
    cross_images.main(str(run.data))
    means, gaps = run.capsys.readouterr().out.split("within each seed:")
    assert all(name in means for name in ("untrained", "all images", "same fold, noisy"))
    assert "(CrossSiam, k = 5) - (ParaSiam, k = 5)" in gaps
