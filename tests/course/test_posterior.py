"""The toy posterior: our sampler against the exact answer on a grid."""

import math

import matplotlib
import pytest
import torch
from helpers import ROOT, imports

from course import few_images, posterior
from course.posterior import GRID, draw_points, draw_views, energy, sample


@pytest.fixture
def views():
    return draw_views(draw_points(8)[0])


def test_the_energy_is_n_times_the_loss_of_each_anchor_plus_the_prior(views):
    w = torch.tensor([0.7, -0.4])
    angles, total = (views.flatten(0, 1) @ w).tolist(), 0
    for i, anchor in enumerate(angles):
        odds = [math.exp(math.cos(anchor - other) / 0.5) for other in angles]
        total -= math.log(odds[(i + 8) % 16] / (sum(odds) - odds[i])) / 16
    assert energy(w[None], views).item() == pytest.approx(8 * total + 0.65 / 2, rel=1e-5)


def levels(views, w, T=1):
    """Each sample's place in the exact distribution of U. For true samples it is uniform."""
    U = energy(GRID, views)
    return (energy(w, views)[:, None] > U).float() @ (-U / T).softmax(dim=0)


def test_the_chains_sample_the_exact_posterior_and_both_of_its_mirror_images(views):
    (w,) = sample(views[None], 600, cycles=2)
    quartiles = levels(views, w).quantile(torch.tensor([0.25, 0.5, 0.75]))
    # They are a little warm, since the step is finite. At 2 T, the median would be near 0.8.
    assert quartiles.tolist() == pytest.approx([0.25, 0.5, 0.75], abs=0.12)
    exact = (-energy(GRID, views)).softmax(dim=0)
    mean = (exact @ GRID[:, 0].abs()).item()
    assert w[:, 0].abs().mean().item() == pytest.approx(mean, rel=0.06)
    assert (w[:, 0] > 0).float().mean().item() == pytest.approx(0.5, abs=0.06)


def test_too_small_a_step_leaves_the_samples_too_cold(views):
    (w,) = sample(views[None], 200, lr=0.02, cycles=2)
    assert levels(views, w).median() < 0.3


def test_the_script_needs_only_the_idea_files_and_draws_its_figure(tmp_path, monkeypatch, capsys):
    allowed = {"torch", "matplotlib", "csghmc", "ood", "simclr"}
    assert imports(ROOT / "course/posterior.py") <= allowed
    matplotlib.use("agg", force=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(posterior, "SIZES", (8,))
    monkeypatch.setattr(posterior, "CHAINS", 4)
    posterior.main()
    assert capsys.readouterr().out.count("+-") == 4
    assert (tmp_path / "posterior_demo.png").stat().st_size > 30_000


@pytest.mark.slow
def test_the_study_on_few_images_has_all_its_controls(run, monkeypatch):
    sizes = {"IMAGES": 8, "LABELS": 30, "SAMPLES": 2, "BURN_IN": 0, "CYCLE_STEPS": 4, "SEEDS": 2}
    for name, value in sizes.items():
        monkeypatch.setattr(few_images, name, value)
    few_images.main(str(run.data))
    gaps = run.capsys.readouterr().out.split("within each seed:")[1]
    assert gaps.count("+-") == 4 * 3 and "the prior" in gaps and "separate runs" in gaps
