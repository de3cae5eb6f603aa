"""What can be proved of the GPU path without a GPU, and the comparison for those who have one."""

import pytest
import torch
from helpers import CPU, Chain, flat, make_job, pictures
from torch import nn

import frechet
from csghmc import CSGHMC, CyclicSGD
from ssl_harness import build_encoder, embed, finetune, predict, probe
from ssl_harness.device import DeviceImages, choose_device
from ssl_harness.finetuning import train_epoch
from ssl_harness.networks import copy_to, new_classifier
from ssl_harness.options.experiments import BBYOL, EXPERIMENTS
from ssl_harness.precision import GROWTH_STEPS, LossScaler
from ssl_harness.randomness import random_state, set_random_state

META, GPUS = torch.device("meta"), ("cuda", "mps")
KINDS = {
    f"{method.objective}-{method.rule}": method
    for experiment in EXPERIMENTS.values()
    for method in experiment.methods
    if method.rule != "none"
}
every_kind = pytest.mark.parametrize("method", KINDS.values(), ids=KINDS)


def steady_chain(method, precision, device=CPU):
    """Wide enough, and slow enough, that rounding errors stay small."""
    sizes = {"widths": (16, 32), "hidden": 64, "output": 32, "fold_width": 64}
    rates = {"lr": 0.02, "simclr_lr": 0.001, "fold_lr": 0.005}
    batch = {"batch_size": 48, "fold_batch_size": 48}
    return Chain(make_job(method, size=16, precision=precision, **sizes | rates | batch), device)


@every_kind
def test_a_pre_training_step_never_needs_the_host(method):
    """`meta` has no values, so .item(), a boolean index or a stray CPU tensor would raise."""
    assert Chain(make_job(method, explore=0.0), META).train().device == META


def test_fine_tuning_and_loss_scaling_never_need_the_host():
    x, y = map(torch.from_numpy, pictures(48))
    model = new_classifier(build_encoder("small", (4, 8)), 8, 3, META)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scaler, order = LossScaler(optimizer, META, torch.float16), torch.arange(48).view(2, 24)
    rates = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 2)
    losses = train_epoch(model, optimizer, scaler, DeviceImages(x, META), y, order, rates)
    assert losses.device == META


def test_images_too_large_for_the_card_stay_on_the_host(monkeypatch):
    monkeypatch.setattr(DeviceImages, "fits", lambda self, size: False)
    chain = Chain(make_job(BBYOL), META)
    assert chain.train().device == META
    assert (chain.views.images.pixels.device, chain.views.images.pixels.dtype) == (CPU, torch.uint8)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
@pytest.mark.parametrize("kind", ["BYOL-csghmc", "SimCLR-sgd", "CrossSiam-cyclic"])
def test_mixed_precision_tracks_float32(kind, precision):
    full, half = steady_chain(KINDS[kind], "float32"), steady_chain(KINDS[kind], precision)
    start, seen = flat(full.encoder), set()
    for layer in (m for m in half.model.modules() if isinstance(m, nn.Conv2d | nn.Linear)):
        layer.register_forward_hook(lambda m, x, y: seen.update([y.dtype] * m.training))
    losses = [chain.train(chain.views.epoch(0)) for chain in (half, full)]
    torch.testing.assert_close(*losses, atol=0.05, rtol=0.02)
    moved, expected = (flat(chain.encoder) - start for chain in (half, full))
    assert seen == {getattr(torch, precision)} and moved.dtype == torch.float32
    assert (moved - expected).norm() < 0.3 * expected.norm()
    assert half.scaler.enabled == (precision == "float16")


def descend(rule, dtype, slopes, sound_steps=0):
    """Returns the gradients that the loop saw, and the loss scale."""
    theta, seen = torch.ones(2, requires_grad=True), []
    optimizer = CSGHMC([theta], 0.1, 10, 4, 0.9, 0) if rule else CyclicSGD([theta], 0.1, 4)
    scaler = LossScaler(optimizer, CPU, dtype)
    scaler.load_state_dict({"scale": 2.0**12, "_growth_tracker": sound_steps})
    for slope in slopes:
        loss = theta.half().float() @ torch.tensor([slope, 1.0]) * 2**-30
        scaler.attach(loss)
        optimizer.zero_grad()
        loss.backward()
        seen.append(theta.grad[0].item() * 2**30)
        optimizer.step()
    return seen, scaler.scale


@pytest.mark.parametrize("sampler", [True, False])
def test_loss_scaling_saves_small_gradients_and_the_loop_sees_true_ones(sampler):
    torch.optim.SGD([torch.ones(1)])  # from now on, torch runs a subclass's hooks twice
    assert descend(sampler, torch.float32, [1, 3])[0] == [0, 0]
    assert descend(sampler, torch.float16, [1, 3], GROWTH_STEPS - 3) == ([1, 3], 2**12)
    assert descend(sampler, torch.float16, [1, 3], GROWTH_STEPS - 1) == ([1, 3], 2**13)


def test_an_overflow_counts_as_a_step_with_no_gradient():
    def chain(dtype, slopes):
        theta = torch.ones(2, requires_grad=True)
        sampler = CSGHMC([theta], 0.1, n=10, cycle_steps=4, temperature=0)
        scaler = LossScaler(sampler, CPU, dtype)
        for slope in slopes:
            scaler.attach(loss := theta @ torch.tensor(slope))
            sampler.zero_grad()
            loss.backward()
            sampler.step()
        assert sampler.param_groups[0]["step"] == 3
        return [theta, sampler.state[theta]["momentum"]], scaler.scale

    scaled, scale = chain(torch.float16, [(1.0, 2.0), (torch.inf, 1.0), (3.0, 1.0)])
    plain, _ = chain(torch.float32, [(1.0, 2.0), (0.0, 0.0), (3.0, 1.0)])
    torch.testing.assert_close(scaled, plain)
    assert scale == 2**11


@pytest.fixture(params=[pytest.param(kind, marks=getattr(pytest.mark, kind)) for kind in GPUS])
def gpu(request):
    return choose_device(request.param)[0]


@pytest.mark.parametrize("precision", ["float32", "auto", "float16"])
@every_kind
def test_a_gpu_step_matches_the_cpus(gpu, method, precision):
    chains = steady_chain(method, "float32"), steady_chain(method, precision, gpu)
    start = flat(chains[0].encoder)
    expected, loss = (chain.train().item() for chain in chains)
    assert loss == pytest.approx(expected, abs=0.05, rel=0.02)
    expected, moved = (flat(chain.encoder) - start for chain in chains)
    assert (moved - expected).norm() < 0.3 * expected.norm()


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["auto", "float16"])
@every_kind
def test_a_gpu_step_does_not_synchronise(method, precision):
    chain = Chain(make_job(method, precision=precision, explore=0.0), choose_device("cuda")[0])
    views = chain.views.epoch(0)
    chain.train([next(views)])  # autotuning, and the epoch's draws
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = chain.train([next(views)])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()


@pytest.mark.parametrize("name", ["resnet18", "resnet18-shallow"])
@pytest.mark.parametrize("size", [32, 96])
def test_a_resnets_gradients_on_a_gpu_match_the_cpus(gpu, size, name):
    """At 96 pixels the last map is 3 × 3, so that its layout matters."""
    encoder, x, gradients = build_encoder(name), torch.randn(16, 3, size, size), []
    for device in (CPU, gpu):
        placed = copy_to(encoder, device)
        placed(x.to(device)).cos().mean().backward()
        gradients.append(torch.cat([p.grad.cpu().flatten() for p in placed.parameters()]))
    assert (gradients[1] - gradients[0]).norm() < 0.3 * gradients[0].norm()


def test_the_tour_runs_on_a_gpu(gpu, run):
    assert len(run(f"--device {gpu}")) == len(run("", out=run.out.with_name("cpu")))


def test_distances_on_a_gpu_match_the_cpus(gpu):
    x, y = torch.randn(200, 8), torch.randn(100, 8) + 1
    for distance in frechet.frechet_distance, frechet.noise_floor:
        found = []
        for pair in (x, y), (x.to(gpu), y), (x, y.to(gpu)):
            torch.manual_seed(0)
            found.append(distance(*pair))
        assert found == pytest.approx([found[0]] * 3, rel=1e-9)


def test_a_gpus_noise_goes_on_from_a_saved_state(gpu):
    state, expected = random_state(gpu), torch.randn(5, device=gpu)
    set_random_state(gpu, state)
    assert torch.randn(5, device=gpu).equal(expected)


@pytest.mark.parametrize("fit", [finetune, probe])
def test_the_plain_functions_take_images_and_networks_from_any_device(gpu, fit):
    x, y = map(torch.from_numpy, pictures(48))
    encoder = build_encoder("small", (4, 8))
    expected = predict(fit(encoder, x, y, epochs=1), x)
    for found in (
        predict(fit(encoder, x, y, epochs=1, device=gpu), x.to(gpu), "cpu"),
        predict(fit(encoder.to(gpu), x.to(gpu), y.to(gpu), epochs=1), x),
    ):
        torch.testing.assert_close(found, expected, atol=0.05, rtol=0.05)
    assert embed(encoder, x).device == CPU
