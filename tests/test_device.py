"""What can be proved of the GPU path without a GPU, and the comparison for those who have one."""

import pytest
import torch
from helpers import CPU, flat, make_job, make_loop, train_epoch

from csghmc import CSGHMC
from ssl_harness import device as devices
from ssl_harness.device import Shelf, Stepper, autocast_dtype, memory_format, pick_device
from ssl_harness.networks import build_encoder
from ssl_harness.options.experiments import BBYOL, EXPERIMENTS
from ssl_harness.work.downstream import Finetuner, apply
from ssl_harness.work.pretrain import Loop

META = torch.device("meta")
KINDS = {
    f"{method.objective}-{method.rule}": method
    for experiment in EXPERIMENTS.values()
    for method in experiment.methods
    if method.rule != "none"
}
every_kind = pytest.mark.parametrize("method", KINDS.values(), ids=KINDS)


def steady_loop(method, precision, device=CPU):
    """Wide enough, and slow enough, that rounding errors stay small."""
    sizes = {"widths": (16, 32), "hidden": 64, "output": 32, "fold_width": 64}
    rates = {"lr": 0.02, "simclr_lr": 0.001, "fold_lr": 0.005}
    batch = {"batch_size": 48, "fold_batch_size": 48}
    return make_loop(
        make_job(method, size=16, precision=precision, **sizes | rates | batch), device
    )


@every_kind
def test_a_pre_training_step_never_needs_the_host(method):
    """`meta` has no values, so .item(), a boolean index or a stray CPU tensor would raise."""
    loop = make_loop(make_job(method, explore=0.0), META)
    assert loop.step(0, *next(loop.views(0))).device == META


def test_fine_tuning_and_prediction_never_need_the_host():
    job = make_job(BBYOL)
    encoder, train = build_encoder("small", (4, 8)).place(META), job.inputs.train
    tuner = Finetuner(job.finetuning(job.members[0], 1.0), encoder, train, META)
    assert tuner.epoch(0).device == META
    assert apply(tuner.model, train.pixels, META).shape == (48, 3)


def test_images_too_large_for_the_card_stay_on_the_host(monkeypatch):
    monkeypatch.setattr(Shelf, "fits", lambda self, size: False)
    loop = make_loop(make_job(BBYOL), META)
    assert loop.shelf.pixels.device == CPU and loop.shelf.pixels.dtype == torch.uint8
    assert loop.step(0, *next(loop.views(0))).device == META


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
@pytest.mark.parametrize("kind", ["BYOL-csghmc", "SimCLR-sgd", "CrossSiam-cyclic"])
def test_mixed_precision_tracks_float32(kind, precision):
    full, half = steady_loop(KINDS[kind], "float32"), steady_loop(KINDS[kind], precision)
    start, seen = flat(full.parts[0].encoder), set()
    half.parts[0].encoder.conv0.register_forward_hook(lambda _, x, y: seen.add(y.dtype))
    torch.testing.assert_close(train_epoch(half), train_epoch(full), atol=0.05, rtol=0.02)
    moved, expected = (flat(loop.parts[0].encoder) - start for loop in (half, full))
    assert seen == {getattr(torch, precision)} and moved.dtype == torch.float32
    assert (moved - expected).norm() < 0.3 * expected.norm()
    assert half.stepper.scaler.is_enabled() == (precision == "float16")


def test_an_overflow_counts_as_a_step_with_no_gradient():
    def chain(dtype, slopes):
        theta = torch.ones(2, requires_grad=True)
        sampler = CSGHMC([theta], 0.1, n=10, cycle_steps=4, temperature=0)
        stepper = Stepper(sampler, CPU, dtype)
        for slope in slopes:
            stepper((theta * torch.tensor(slope)).sum())
        assert sampler.param_groups[0]["step"] == 3
        return [theta, sampler.state[theta]["momentum"]], stepper.scaler.get_scale()

    scaled, scale = chain(torch.float16, [(1.0, 2.0), (torch.inf, 1.0), (3.0, 1.0)])
    plain, _ = chain(torch.float32, [(1.0, 2.0), (0.0, 0.0), (3.0, 1.0)])
    torch.testing.assert_close(scaled, plain)
    assert scale == 2**11


@pytest.mark.parametrize("cuda, mps, best", [(1, 1, "cuda"), (0, 1, "mps"), (0, 0, "cpu")])
def test_the_best_device_is_picked(monkeypatch, cuda, mps, best):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: cuda)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: cuda)
    monkeypatch.setattr(torch.cuda, "set_device", lambda index: None)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
    with torch.backends.cudnn.flags(benchmark=False):
        assert pick_device(None).type == best and torch.backends.cudnn.benchmark == bool(cuda)
    assert (memory_format(torch.device(best)) == torch.channels_last) == (best != "mps")


@pytest.mark.parametrize("capability, dtype", [((7, 5), torch.float16), ((8, 6), torch.bfloat16)])
def test_bfloat16_is_used_only_where_it_is_native(monkeypatch, capability, dtype):
    monkeypatch.setattr(devices.torch.cuda, "get_device_capability", lambda device: capability)
    assert autocast_dtype(torch.device("cuda"), "auto") == dtype


def test_absent_cuda_explains_the_install(run, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "On Windows" in run.fails("--device cuda")


def test_running_out_of_memory_names_the_setting_to_lower(run, monkeypatch):
    def step(*_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    monkeypatch.setattr(Loop, "step", step)
    assert "Lower --batch-size" in run.fails("p1")


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["float32", "auto", "float16"])
@every_kind
def test_a_gpu_step_matches_the_cpus(method, precision):
    loops = steady_loop(method, "float32"), steady_loop(method, precision, pick_device("cuda"))
    start = flat(loops[0].parts[0].encoder)
    expected, loss = (loop.step(0, *next(loop.views(0))).item() for loop in loops)
    assert loss == pytest.approx(expected, abs=0.05, rel=0.02)
    expected, moved = (flat(loop.parts[0].encoder) - start for loop in loops)
    assert (moved - expected).norm() < 0.3 * expected.norm()


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["auto", "float16"])
@every_kind
def test_a_gpu_step_does_not_synchronise(method, precision):
    loop = make_loop(make_job(method, precision=precision, explore=0.0), pick_device("cuda"))
    views = loop.views(0)
    loop.step(0, *next(views))  # autotuning, and the epoch's draws
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = loop.step(1, *next(views))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()


@pytest.mark.cuda
def test_the_tour_runs_on_a_gpu(run):
    assert len(run("--device cuda")) == len(run("", out=run.out.with_name("cpu")))
