"""How much noise a run has, and how far its samples lie apart."""

import itertools

import pytest
import torch
from helpers import fine_tunings, make_job, plan_of, values

from csghmc import CSGHMC, cyclical_lr
from ssl_harness import embed, load_encoder, load_images, predict
from ssl_harness.comparing import cka
from ssl_harness.options.experiments import (
    BBYOL,
    BCROSSSIAM,
    EXPERIMENTS,
    MATCHED,
    MATCHED_CROSSSIAM,
)
from ssl_harness.options.presets import PRESETS, resolve_settings
from ssl_harness.work.extras import PAPERS_VARIANCE, trace
from ssl_harness.work.jobs import History
from ssl_harness.work.specs import describe


def traced(job, n, K):
    rate = [cyclical_lr(step, K, 0.2) for step in range(2 * K)]
    trace(job, History(job.runs[0], None, K, n, [1.0] * 2 * K, rate, [K, 2 * K], []))
    return job.curves[0]


def test_a_thinned_trace_keeps_each_restart_and_marks_the_last_fifth_as_noisy():
    curve = traced(make_job(BBYOL), 48, 1000)
    sizes = dict(zip(curve["step"], curve["step_size"], strict=True))
    assert len(sizes) < 200 and sizes[1000] < 1e-4 and sizes[1001] == pytest.approx(0.2)
    assert curve["noisy"] == [[800, 1000], [1800, 2000]]
    assert traced(make_job(MATCHED), 48, 10)["noisy"] == []


def test_a_free_weight_wanders_as_far_as_the_formula_says():
    run, n, K = (job := make_job(BBYOL, preset="paper")).runs[0], 10**6, 100
    theta = torch.zeros(200_000, requires_grad=True)
    sampler = CSGHMC([theta], run.lr, n, K, run.momentum, run.temperature, run.explore)
    theta.grad = torch.zeros_like(theta)
    for _ in range(K + 75):  # a cycle, and the time for its last momentum to be spent
        sampler.step()
    assert theta.var().item() == pytest.approx(
        traced(job, n, K)["noise"] * PAPERS_VARIANCE, rel=0.01
    )


@pytest.mark.parametrize(
    "preset, share",
    [("paper", 1), ("quick-cpu", 1 / 12.5), ("long", 1 / 5), ("quick-gpu", 1 / 50)],
)
def test_each_presets_share_of_the_papers_noise(preset, share):
    job = make_job(BBYOL, preset=preset)
    n, K = 2000 * job.settings.batch_size, 2000 * job.settings.cycle_epochs
    assert traced(job, n, K)["noise"] == pytest.approx(share, rel=0.01)


@pytest.mark.parametrize("preset", PRESETS)
def test_the_scale_model_has_the_papers_noise_and_prior_in_every_preset(preset):
    s, _ = resolve_settings(PRESETS[preset], EXPERIMENTS["scale-model"], {})
    pull = s.lr * s.cycle_epochs / s.batch_size / (0.2 * 50 / 256)
    assert pull == pytest.approx(1, rel=0.03)
    assert s.temperature == 0.1 and s.pretrain_limit // s.batch_size >= s.min_steps


def test_the_scale_model_pre_trains_on_few_images_and_fine_tunes_on_all():
    line = "scale-model --quick --data shapes --device cpu --dry-run --train-limit 1500"
    inputs = plan_of(line.split()).jobs[0]
    assert (len(inputs.unlabelled), len(inputs.train)) == (1000, 1500)


def test_the_report_states_the_share_that_the_run_really_had(run):
    """Few images repeat here, so an epoch is 10 steps, not 3: K / n is 20 / 48."""
    run("controls crosssiam --folds 2 --min-steps 10 --epochs 4 --cycle-epochs 2")
    share = sum(1 + torch.cos(torch.pi * torch.arange(16, 20) / 20)) / 2 / 48 / 0.00645 / (50 / 256)
    said = f"0 for BBYOL T=0, {share / 10:.0%} for BBYOL T=0.01, {share:.0f}x for BBYOL,"
    for text in (" ".join(run.printed.split()), (run.out / "report.html").read_text("utf-8")):
        assert said in text and "No method here adds noise" in text


def test_the_samples_distances_are_those_of_the_stored_encoders(run):
    rows = run("scale-model --methods BBYOL --epochs 3 --samples 3")
    encoders = [load_encoder(path) for path in run.out.glob("encoders/*/cycle?.pt")]
    x = load_images(str(run.data))[1].x
    found = {"cka": [], "weight_cosine": []}
    for pair in itertools.combinations(encoders, 2):
        found["cka"].append(cka(*(embed(encoder, x) for encoder in pair)))
        weights = (encoder.conv1.weight.flatten() for encoder in pair)  # conv0 is the whitening
        found["weight_cosine"].append(torch.cosine_similarity(*weights, dim=0).item())
    for metric, three in found.items():
        assert values(rows, metric=metric) == [pytest.approx(sum(three) / 3, abs=1e-6)]


def test_a_members_accuracy_is_the_mean_over_the_members(run):
    members = fine_tunings(run.monkeypatch)
    rows, test = run("scale-model --methods BBYOL"), load_images(str(run.data))[1]
    right = torch.stack([predict(member, test.x).argmax(dim=1) == test.y for member in members])
    assert len(right) == 2
    assert values(rows, metric="member_accuracy") == [pytest.approx(right.float().mean().item())]


def test_bcrosssiams_control_differs_only_in_the_noise_and_the_prior():
    sampled, control = (make_job(m).runs[0] for m in (BCROSSSIAM, MATCHED_CROSSSIAM))
    differ = {name for name, _ in describe(control).items() ^ describe(sampled).items()}
    assert differ == {"rule", "lr", "temperature", "explore"} and sampled.lr == 2 * control.lr
