"""The loop, and what evaluate.py assembles for it."""

import pytest
import torch
from helpers import CPU, flat, make_job, make_loop, train_epoch, values

from evaluate import assemble
from ssl_harness.networks import build_parts
from ssl_harness.options.experiments import BBYOL, BYOL, CROSSSIAM, ENSEMBLE, MATCHED, RANDOM, SNAP
from ssl_harness.work.pretrain import pretrain
from ssl_harness.work.store import Store
from ssl_harness.work.training import Lab, batches


def test_snapshots_are_saved_at_the_ends_of_the_last_cycles_and_differ(tmp_path):
    job, lab = make_job(BBYOL, epochs=6, cycle_epochs=2), Lab(Store(tmp_path), CPU)
    history = pretrain(lab, job.runs[0], "", job.inputs.train.pixels, assemble)
    assert history["samples"] == [12, 18]
    assert history["rate"][::6] == [0.2] * 3 and history["rate"][11] == min(history["rate"])
    states = [lab.store.load_encoder(member) for member in job.runs[0].members()]
    assert len(torch.stack([state["conv0.weight"] for state in states]).unique(dim=0)) == 6
    assert [int(s["bn0.num_batches_tracked"]) // 2 for s in states] == [18, 12, 17, 11, 16, 10]


def test_the_twelve_members_of_the_paper_preset_are_epoch_ends():
    job = make_job(BBYOL, n=1024, preset="paper", encoder="small")
    loop = make_loop(job)
    epochs = sorted(loop.due(member) / loop.epoch_steps for member in job.runs[0].members())
    assert epochs == [end - back for end in (850, 900, 950, 1000) for back in (2, 1, 0)]


def test_step_matched_sgd_takes_the_samplers_first_step_but_for_the_prior():
    sampler, control = (make_loop(make_job(method)) for method in (BBYOL, MATCHED))
    start = flat(sampler.parts[0].encoder)
    for loop in (sampler, control):
        loop.step(0, *next(loop.views(0)))
    expected = flat(control.parts[0].encoder) - 0.2 / 2 * start / 48
    torch.testing.assert_close(flat(sampler.parts[0].encoder), expected)


def test_methods_share_their_start_their_views_and_their_budget():
    loops = [make_loop(make_job(method)) for method in (BYOL, SNAP, BBYOL)]
    untrained = flat(build_parts(make_job(RANDOM).runs[0], 0, CPU).encoder)
    for loop in loops:
        assert flat(loop.parts[0].encoder).equal(untrained) and loop.steps == 6
        assert next(loop.views(1))[0].equal(next(loops[0].views(1))[0])
    assert not next(loops[0].views(0))[0].equal(next(loops[0].views(1))[0])
    assert [run.epochs for run in make_job(ENSEMBLE).runs] == [1, 1]
    assert {loops[0].learner.rate(step) for step in range(6)} == {0.003}


@pytest.mark.parametrize("k", [2, 3, 5])
def test_the_loop_shows_a_network_nothing_of_its_own_fold(k):
    def network_0_after_a_step(replaced):
        job = make_job(CROSSSIAM, folds=k)
        if replaced is not None:
            job.inputs.train.pixels[replaced::k] //= 2
        loop = make_loop(job)
        loop.step(0, *next(loop.views(0)))
        return torch.cat([v.flatten() for v in loop.parts[0].encoder.state_dict().values()])

    assert network_0_after_a_step(0).equal(network_0_after_a_step(None))
    assert not network_0_after_a_step(1).equal(network_0_after_a_step(None))


def test_every_k_gets_the_same_steps_and_the_same_batch_for_each_network():
    jobs = [make_job(CROSSSIAM, n=320, folds=k, fold_epochs=4) for k in (2, 5)]
    assert [(loop.steps, loop.share) for loop in map(make_loop, jobs)] == [(80, 16), (80, 4)]


@pytest.mark.parametrize("n, batch_size", [(9, 4), (3, 256), (2, 2)])
def test_few_images_still_train(n, batch_size):
    losses = train_epoch(make_loop(make_job(BBYOL, n=n, batch_size=batch_size)))
    assert len(losses) == 3 and losses.isfinite().all()


def test_batches_repeat_no_image_before_the_shuffle_runs_out():
    for _ in range(50):
        n = int(torch.randint(2, 40, ()))
        size, steps = int(torch.randint(1, n + 1, ())), int(torch.randint(1, 20, ()))
        index = batches(n, steps, size, torch.Generator().manual_seed(n))
        assert index.shape == (steps, size) and index.max() < n
        assert all(part.unique().numel() == part.numel() for part in index.split(n // size))


@pytest.mark.parametrize(
    "flag, named",
    [
        ("--lr", "pre-training BBYOL, seed 0"),
        ("--finetune-lr", "fine-tuning BBYOL, seed 0, member 1"),
    ],
)
def test_divergence_names_the_run_and_the_step(run, flag, named):
    assert f"{named} diverged by step " in run.fails(f"p1 --methods BBYOL {flag} 1e12")
    assert not (run.out / "results.json").exists()


def test_pre_training_learns_the_shapes(run):
    """Not a ranking of methods: a trained encoder against the same one untrained."""
    rows = run(
        "p1 --methods Random BBYOL --data shapes --image-size 32 --train-limit 3000 --samples 1 "
        "--widths 16 32 64 64 --hidden 128 --output 32 --batch-size 64 --epochs 8 --cycle-epochs 8 "
        "--probe-epochs 20 --labels 0.01"
    )
    untrained, trained = values(rows, metric="linear_accuracy")
    assert trained > untrained + 0.1
