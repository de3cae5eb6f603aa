"""What each preset asks for, and how it gives way to a user's flags and files."""

import pytest
import torch
import torchvision
from benchmark import Counter
from helpers import Chain, make_job, plan_of
from torch import nn

from ssl_harness import build_encoder, load_encoder, networks
from ssl_harness.options.experiments import BBYOL, CROSSSIAM, EXPERIMENTS, ours
from ssl_harness.options.presets import PRESETS, Preset, resolve_settings
from ssl_harness.randomness import epoch_shape


def plan(line, *paths):
    return plan_of([*f"--device cpu --dry-run {line}".split(), *map(str, paths)])


@pytest.mark.parametrize("preset", [name for name in PRESETS if name != "paper"])
def test_the_first_half_of_a_chain_is_discarded(preset):
    members = make_job(BBYOL, preset=preset).runs[0].snapshots()
    assert min(member.cycle for member in members) > members[0].run.cycles / 2


def test_a_new_row_of_presets_runs_every_experiment(monkeypatch):
    monkeypatch.setitem(
        PRESETS, "mine", Preset(PRESETS["quick-cpu"].changes | ours("a test", train_limit=50))
    )
    for name in EXPERIMENTS:
        assert plan(f"{name} --preset mine --data shapes").jobs
    (run,) = plan("imagenet-init --preset mine --data shapes --methods BBYOL").jobs[0].runs
    assert (run.encoder, run.whiten) == ("resnet18", False)


def test_a_preset_is_one_record(monkeypatch):
    monkeypatch.setitem(
        PRESETS, "mine", Preset(PRESETS["quick-cpu"].changes, ("p2",), ("CrossSiam",))
    )
    (job,) = plan("--preset mine --data shapes --train-limit 50").jobs
    assert (job.experiment, job.method) == ("p2", CROSSSIAM)


@pytest.mark.parametrize(
    "line, flag",
    [("p2 --methods CrossSiam", "--encoder"), ("p1 --methods BBYOL", "--fold-encoder")],
)
def test_one_papers_encoder_leaves_the_other_paper_alone(monkeypatch, line, flag):
    monkeypatch.setitem(networks.ENCODERS, "mine", nn.Flatten)
    line += " --quick --data shapes --train-limit 50"
    (before,), (after,) = (plan(f"{line} {more}").jobs[0].runs for more in ("", f"{flag} mine"))
    assert before == after and after.whiten


def test_speedrun_is_bbyol_and_its_baseline_unless_others_are_asked_for():
    for more, expected in ("", ["Random", "BBYOL"]), ("--methods BYOL", ["BYOL"]):
        jobs = plan(f"--preset speedrun --data shapes --train-limit 50 {more}").jobs
        assert [job.method.name for job in jobs] == expected


@pytest.mark.parametrize(
    "flags, share",
    [("", 0.01), ("--train-limit 500", 0.2), ("--labels 0.3", 0.3)],
)
def test_a_quick_run_on_shapes_has_a_hundred_labels(flags, share):
    assert plan(f"p1 --quick --data shapes {flags}").jobs[0].settings.labels == (share,)


def test_a_least_crop_above_the_presets_largest_lifts_that(run):
    settings, _ = resolve_settings(PRESETS["quick-cpu"], None, {"min_crop": 0.9})
    assert (settings.min_crop, settings.max_crop) == (0.9, 1)
    assert "above --max-crop" in run.fails("--min-crop 0.9 --max-crop 0.5")


def test_an_encoder_of_ones_own_takes_shortcuts_only_on_request(run, monkeypatch):
    def dense():
        return nn.Sequential(nn.Flatten(), nn.Linear(3 * 8 * 8, 6))

    monkeypatch.setitem(networks.ENCODERS, "dense", dense)
    run("p1 --methods BBYOL --encoder dense")
    assert [run.results["settings"][name] for name in ("whiten", "view_scale")] == [False, 1]
    assert "opens with a square Conv2d" in run.fails("p1 --methods BBYOL --encoder dense --whiten")


@pytest.mark.parametrize("name", ["small", "pooled"])
def test_weights_of_either_small_encoder_need_no_other_flag(tmp_path, name):
    state = build_encoder(name, (6, 10, 12)).state_dict()
    torch.save(state, tmp_path / "encoder.pt")
    found = plan("p1 --quick --data shapes --train-limit 50 --weights", tmp_path / "encoder.pt")
    assert (found.jobs[0].runs[0].encoder, found.jobs[0].runs[0].widths) == (name, (6, 10, 12))
    torch.testing.assert_close(load_encoder(tmp_path / "encoder.pt").state_dict(), state)


@pytest.mark.parametrize("widths", ["5", "3 4", "4 4 4 4 4"])
@pytest.mark.slow
def test_the_pooled_encoder_takes_any_widths(run, widths):
    run(f"--methods BBYOL CrossSiam --widths {widths}")
    assert load_encoder(run.out / "encoder.pt").width == int(widths[-1])


def test_quick_gpu_keeps_p2_narrow_unless_the_widths_are_given(tmp_path):
    def widths(*more):
        line = "--preset quick-gpu --data shapes --train-limit 50 --methods BBYOL CrossSiam"
        return [job.runs[0].widths[-1] for job in plan(line, *more).jobs]

    state = build_encoder("pooled-fast", (64, 128, 4096)).state_dict()
    torch.save(state, tmp_path / "encoder.pt")
    assert widths() == widths("--weights", tmp_path / "encoder.pt") == [4096, 512, 512]
    assert widths("--widths", 4, 8) == [8, 8, 8]


@pytest.mark.parametrize("output_norm", [False, True])
def test_output_norm_standardises_the_projections_and_adds_no_weight(output_norm):
    model = Chain(make_job(BBYOL, output_norm=output_norm)).model
    y = model.projector(torch.randn(500, 8))
    assert y.std(dim=0).allclose(torch.ones(4), atol=0.01) == output_norm
    assert len([*model.projector.parameters()]) == 5


def test_a_quick_gpu_tour_keeps_to_its_budget_of_steps():
    """On CIFAR-10, which a dry run knows without its images."""
    jobs, total = plan("--preset quick-gpu").jobs, 0
    for job in jobs:
        s, k, n = job.settings, job.folds, len(job.train) // job.folds
        tuned, _ = epoch_shape(round(s.labels[0] * n), s.finetune_batch_size, s.min_steps)
        reseeds = s.samples - 1 if job.method.reseeded else 0
        members = len(job.ensemble_sizes) + reseeds if k == 1 else 0
        shares = (1, *s.probe_labels)
        probed = sum(
            epoch_shape(1 + int(p * n), s.probe_batch_size, s.min_steps)[0] for p in shares
        )
        total += job.steps + members * tuned * s.finetune_epochs + k * probed * s.probe_epochs
    assert max(job.steps for job in jobs) <= 2500 and 15_000 < total <= 21_500


def test_a_quick_gpu_step_takes_few_operations():
    chain = Chain(make_job(BBYOL, n=4, size=32, preset="quick-gpu"))
    views = chain.views.epoch(0)
    chain.train([next(views)])
    with Counter() as counter:
        chain.train([next(views)])
    assert 100 < counter.count <= 450


def test_a_trained_shallow_resnet_is_still_torchvisions():
    chain = Chain(make_job(BBYOL, n=4, size=32, preset="quick-gpu", encoder="resnet18-shallow"))
    chain.train()
    theirs, x = torchvision.models.resnet18().eval(), torch.randn(2, 3, 32, 32)
    theirs.fc = nn.Identity()
    theirs.load_state_dict(chain.encoder.state_dict())
    torch.testing.assert_close(theirs(x), chain.encoder.eval()(x), atol=1e-4, rtol=1e-3)
