"""Pre-training as evaluate.py sets it up, and the snapshots that are kept of it."""

import math

import pytest
import torch
from helpers import Chain, flat, make_job, values

import evaluate
from ssl_harness.options import experiments
from ssl_harness.options.experiments import BBYOL, BYOL, CROSSSIAM, ENSEMBLE, MATCHED, RANDOM, SNAP
from ssl_harness.randomness import batches
from ssl_harness.work.chain import due_after, new_networks
from ssl_harness.work.specs import key


def test_snapshots_are_saved_at_the_ends_of_the_last_cycles_and_differ(run):
    run("p1 --methods BBYOL --epochs 6 --cycle-epochs 2")
    (history,) = (torch.load(path)["content"] for path in run.saved("pretraining-*"))
    assert history["samples"] == [12, 18]
    assert history["rate"][::6] == [0.2] * 3 and history["rate"][11] == min(history["rate"])
    states = [*map(torch.load, sorted(run.saved("cycle*")))]  # each cycle's back1, back2 and end
    assert len(torch.stack([state["conv1.weight"] for state in states]).unique(dim=0)) == 6
    assert [int(s["bn1.num_batches_tracked"]) // 2 for s in states] == [11, 10, 12, 17, 16, 18]
    torch.testing.assert_close(torch.load(run.out / "encoder.pt"), states[-1])


def test_the_twelve_members_of_the_paper_preset_are_epoch_ends():
    job = make_job(BBYOL, n=1024, preset="paper", encoder="small")
    chain = Chain(job)
    ends = range(chain.K, len(chain.views) + 1, chain.K)
    steps = sorted(due_after(member, ends, chain.K) for member in job.runs[0].snapshots())
    epochs = [step / chain.views.epoch_steps for step in steps]
    assert epochs == [end - back for end in (850, 900, 950, 1000) for back in (2, 1, 0)]


def test_step_matched_sgd_takes_the_samplers_first_step_but_for_the_prior():
    sampler, control = (Chain(make_job(method, whiten=False)) for method in (BBYOL, MATCHED))
    start = flat(sampler.encoder)
    for chain in (sampler, control):
        chain.train()
    torch.testing.assert_close(flat(sampler.encoder), flat(control.encoder) - 0.2 / 2 * start / 48)


@pytest.mark.parametrize(
    "method, has_noise_and_prior",
    [
        (experiments.BBYOL_AS_CODED, True),
        (experiments.BSIMCLR_AS_CODED, True),
        (experiments.SMALL_STEP_BYOL, False),
        (experiments.SMALL_STEP_SIMCLR, False),
    ],
)
def test_the_sampler_as_coded_takes_the_steps_of_the_authors_code(method, has_noise_and_prior):
    """Theirs keeps β √(lr / n) of its momentum, and adds the noise to θ. The loss is ½ ‖θ − 2‖²."""
    run, n, K = make_job(method, lr=0.1, simclr_lr=0.1).runs[0], 100_000, 10
    theta, theirs, m = torch.ones(50, requires_grad=True), torch.ones(50), 0
    sampler = evaluate.RULES[run.rule].build([theta], run, n, K)
    for step in range(2 * K):
        torch.manual_seed(step)
        theta.grad = theta.detach() - 2
        sampler.step()
        torch.manual_seed(step)
        lr = 0.1 * (1 + math.cos(math.pi * (step % K) / K)) / 2
        m = 0.9 * (lr / n) ** 0.5 * m - lr / 2 * (theirs - 2 + has_noise_and_prior * theirs / n)
        is_noisy = has_noise_and_prior and step % K >= 8
        theirs = theirs + m + is_noisy * (0.1 * lr * (1 - 0.9) / n) ** 0.5 * torch.randn(50)
    assert theta.mean().item() == pytest.approx(theirs.mean().item(), abs=3e-4)
    noise = theta.detach() - theta[0].item(), theirs - theirs[0]
    torch.testing.assert_close(*noise, atol=1e-6, rtol=0)


def test_the_priors_scale_reaches_the_methods_that_have_a_prior_and_only_their_keys():
    start = flat(Chain(make_job(BBYOL, whiten=False)).encoder)
    for method, step in (BBYOL, 0.2 / 2), (ENSEMBLE, 0.003), (BYOL, 0):
        jobs = [make_job(method, whiten=False, prior_scale=scale) for scale in (1.0, 0.1)]
        wide, narrow = map(Chain, jobs)
        wide.train(), narrow.train()
        pull = flat(wide.encoder) - flat(narrow.encoder)
        torch.testing.assert_close(pull, step * (100 - 1) * start / 48)
        assert (key(jobs[0].runs[0]) != key(jobs[1].runs[0])) == bool(step)


def test_methods_share_their_start_their_views_and_their_budget():
    chains = [Chain(make_job(method)) for method in (BYOL, SNAP, BBYOL)]
    job = make_job(RANDOM)
    untrained = flat(new_networks(job, job.runs[0], job.train.x, None)[0][0])
    first, second = (next(chains[0].views.epoch(epoch))[0] for epoch in (0, 1))
    for chain in chains:
        assert flat(chain.encoder).equal(untrained) and len(chain.views) == 6
        assert next(chain.views.epoch(1))[0].equal(second)
    assert not first.equal(second)
    assert [run.epochs for run in make_job(ENSEMBLE).runs] == [1, 1]


@pytest.mark.parametrize("k", [2, 3, 5])
def test_the_loop_shows_a_network_nothing_of_its_own_fold(k):
    def network_0_after_a_step(replaced):
        job = make_job(CROSSSIAM, folds=k, whiten=False)  # or its teachers start from that fold
        if replaced is not None:
            job.train.x[replaced::k] //= 2
        chain = Chain(job)
        chain.train()
        return torch.cat([value.flatten() for value in chain.encoder.state_dict().values()])

    assert network_0_after_a_step(0).equal(network_0_after_a_step(None))
    assert not network_0_after_a_step(1).equal(network_0_after_a_step(None))


def test_every_k_gets_the_same_steps_and_the_same_batch_for_each_network():
    views = [Chain(make_job(CROSSSIAM, n=320, folds=k, fold_epochs=4)).views for k in (2, 5)]
    assert [(len(each), each.share) for each in views] == [(80, 16), (80, 4)]


@pytest.mark.parametrize("n, batch_size", [(9, 4), (3, 256), (2, 2)])
def test_few_images_still_train(n, batch_size):
    chain = Chain(make_job(BBYOL, n=n, batch_size=batch_size))
    losses = chain.train(chain.views.epoch(0))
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
        ("--finetune-lr", "fine-tuning BBYOL, seed 0"),
    ],
)
def test_divergence_names_the_run_and_the_step(run, flag, named):
    assert f"{named} diverged by step " in run.fails(f"p1 --methods BBYOL {flag} 1e12")
    assert not (run.out / "results.json").exists()


@pytest.mark.slow
def test_pre_training_learns_the_shapes(run):
    """Not a ranking of methods: a trained encoder against the same one untrained."""
    rows = run(
        "p1 --methods Random BBYOL --data shapes --image-size 32 --train-limit 3000 --samples 1 "
        "--widths 32 32 128 --hidden 128 --output 32 --batch-size 64 --epochs 8 --cycle-epochs 8 "
        "--probe-epochs 20 --labels 0.01"
    )
    untrained, trained = values(rows, metric="linear_accuracy")
    assert trained > untrained + 0.1
