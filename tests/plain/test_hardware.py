"""First contact with a user's machine, acted out: its card, its wheel and its memory."""

import shutil

import numpy as np
import pytest
import torch
from helpers import CPU, parse, pictures

from course.grader._device import Pretend
from ssl_harness import build_encoder, finetune, load_samples, networks
from ssl_harness import device as hardware
from ssl_harness.errors import UserError
from ssl_harness.precision import autocast_dtype


@pytest.fixture
def card(monkeypatch):
    def plug_in(name, capability):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(torch.cuda, "set_device", lambda index: None)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: name)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)

    return plug_in


@pytest.mark.parametrize(
    "name, capability, dtype",
    [
        ("NVIDIA GeForce RTX 3050 Laptop GPU", (8, 6), "bfloat16"),
        ("NVIDIA GeForce MX570", (8, 6), "bfloat16"),
        ("Tesla T4", (7, 5), "float16"),
        ("Quadro RTX 4000", (7, 5), "float16"),
        ("Tesla V100-SXM2-16GB", (7, 0), "float16"),
        ("NVIDIA GeForce GTX 1650 with Max-Q Design", (7, 5), "float32"),
        ("NVIDIA GeForce MX450", (7, 5), "float32"),
        ("NVIDIA T400 4GB", (7, 5), "float32"),
        ("Quadro T2000", (7, 5), "float32"),
        ("Tesla P100-PCIE-16GB", (6, 0), "float32"),
    ],
)
def test_half_precision_is_used_only_with_tensor_cores(card, name, capability, dtype):
    card(name, capability)
    assert autocast_dtype(torch.device("cuda"), "auto") == getattr(torch, dtype)


@pytest.mark.parametrize(
    "instructions, kernels, dtype", [(1, 1, "bfloat16"), (0, 1, "float32"), (1, 0, "float32")]
)
def test_a_cpu_takes_bfloat16_only_if_it_is_native(monkeypatch, instructions, kernels, dtype):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: instructions)
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: kernels, False)
    assert autocast_dtype(torch.device("cpu"), "auto") == getattr(torch, dtype)
    assert autocast_dtype(torch.device("mps"), "auto") == torch.float32


@pytest.mark.parametrize("cuda, mps, best", [(1, 1, "cuda"), (0, 1, "mps"), (0, 0, "cpu")])
def test_the_best_device_is_picked(card, monkeypatch, cuda, mps, best):
    card("Tesla T4", (7, 5))
    monkeypatch.setattr(hardware, "try_a_kernel", lambda device: None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: cuda)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
    with torch.backends.cudnn.flags(benchmark=False):
        assert hardware.choose_device(None)[0].type == best
        assert torch.backends.cudnn.benchmark == bool(cuda)
    assert (networks.memory_format(torch.device(best)) == torch.channels_last) == (best != "mps")


@pytest.mark.parametrize(
    "name, capability, flags, preset",
    [
        ("NVIDIA GeForce RTX 3050", (8, 6), "--quick", "quick-gpu"),
        ("Tesla T4", (7, 5), "--quick", "quick-gpu"),
        ("NVIDIA GeForce GTX 1650", (7, 5), "--quick", "quick-small-gpu"),
        ("NVIDIA GeForce GTX 1650", (7, 5), "--preset quick-gpu", "quick-gpu"),
    ],
)
def test_a_quick_run_sizes_itself_to_the_card(card, monkeypatch, name, capability, flags, preset):
    card(name, capability)
    monkeypatch.setattr(hardware, "try_a_kernel", lambda device: None)
    with torch.backends.cudnn.flags(benchmark=False):
        request = parse(flags.split())
    assert request.preset == preset and request.out.name == "quick-gpu"
    assert ("narrower encoder" in request.headline()) == ("small" in preset)


def test_a_card_that_the_wheel_has_no_kernels_for(card, run, monkeypatch):
    def fail(device):
        raise RuntimeError("CUDA error: no kernel image is available for execution\nAdvice")

    card("NVIDIA GeForce GTX 1060", (6, 1))
    monkeypatch.setattr(hardware, "try_a_kernel", fail)
    device, note = hardware.choose_device(None)
    assert device == CPU and "GPU is idle" in note and "CUDA 12.6" in note
    assert "CUDA 12.6" in run.fails("--device cuda")


@pytest.mark.parametrize("built_for, cause", [(None, "has no CUDA"), ("13.0", "CUDA 13.0")])
def test_an_idle_card_gets_one_line(monkeypatch, built_for, cause):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", built_for)
    for driver in (None, "nvidia-smi"):
        monkeypatch.setattr(shutil, "which", lambda name, found=driver: found)
        first, *rest = hardware_lines(["--quick"])
        assert "quick-cpu" in first and [cause in line for line in rest] == [True] * bool(driver)
    assert len(hardware_lines(["--quick", "--device", "cpu"])) == 1


def hardware_lines(arguments):
    return parse(arguments).headline().splitlines()


def test_absent_cuda_explains_the_install(run, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", None)
    assert "On Windows" in run.fails("--device cuda")


SHORTAGES = [
    torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB"),
    RuntimeError("DefaultCPUAllocator: not enough memory: you tried to allocate 8 bytes."),
    RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    RuntimeError("Invalid buffer size: 9.00 GB"),
    RuntimeError("std::bad_alloc"),
    OSError(12, "Cannot allocate memory"),
    MemoryError(),
]


@pytest.mark.parametrize("error", SHORTAGES, ids=repr)
def test_running_out_of_memory_is_never_blamed_on_a_file(run, monkeypatch, error):
    def fail(*_, **__):
        raise error

    run("p1 --methods Random")
    weights = run.out / "encoder.pt"
    for owner, name, command in (
        (torch.Tensor, "backward", "p1 --methods BYOL"),
        (torch, "load", "p1 --methods Random --probe-epochs 1"),
        (torch, "load", f"p1 --weights {weights}"),
        (np, "load", "p1"),
    ):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(owner, name, fail)
            assert "In training, lower --batch-size" in run.fails(command)


@pytest.mark.parametrize("steps", [3, 20])
def test_training_in_which_every_float16_gradient_overflows_stops(run, monkeypatch, steps):
    forward = networks.Pool.forward

    def overflow(pool, x):
        if x.requires_grad:
            x.register_hook(lambda gradient: gradient * torch.inf)
        return forward(pool, x)

    monkeypatch.setattr(networks.Pool, "forward", overflow)
    message = run.fails(f"p1 --methods BBYOL --precision float16 --min-steps {steps}")
    assert "pre-training BBYOL" in message and "precision to float32" in message
    encoder = build_encoder("small", (4, 8))
    with pytest.raises(UserError, match="precision to float32"):
        finetune(encoder, *pictures(48), precision="float16", epochs=1, min_steps=steps)


def test_without_channels_last_the_pool_hands_back_a_plain_gradient(monkeypatch):
    """Apple GPUs have given wrong gradients for permuted tensors."""
    x = torch.randn(2, 3, 4, 5, requires_grad=True)
    expected = networks.Pool()(x)
    monkeypatch.setattr(networks, "memory_format", lambda device: torch.contiguous_format)
    pooled = networks.Pool()(x)
    torch.testing.assert_close(pooled, expected)
    assert torch.autograd.grad(pooled.sum(), x)[0].is_contiguous()


def test_the_c_library_is_asked_for_only_on_linux(monkeypatch):
    monkeypatch.setattr(hardware.sys, "platform", "win32")
    monkeypatch.setattr(hardware.platform, "libc_ver", lambda: open("", "rb"))  # noqa: SIM115
    assert hardware.prepare("cpu").type == "cpu"


def test_a_radeon_trains_in_float32(card, monkeypatch):
    card("AMD Radeon RX 6600", (10, 3))
    monkeypatch.setattr(torch.version, "hip", "6.4")
    assert autocast_dtype(torch.device("cuda"), "auto") == torch.float32


def test_no_convolution_of_a_run_or_a_fine_tuning_may_use_tf32(run, monkeypatch):
    allowed, forward = set(), torch.nn.Conv2d.forward

    def note(conv, x):
        if x.any():  # zeros only find out a shape
            allowed.add(torch.backends.cudnn.conv.fp32_precision)
        return forward(conv, x)

    monkeypatch.setattr(torch.nn.Conv2d, "forward", note)
    run("p1 p2-leakage --methods BBYOL CrossSiam --precision float32")
    finetune(build_encoder("small", (4, 8)), *pictures(8), epochs=1)
    assert allowed == {"ieee"} != {torch.backends.cudnn.conv.fp32_precision}


def test_bfloat16_is_judged_by_each_size_that_the_encoder_really_gets():
    encoder, types = build_encoder("resnet18"), []
    encoder.precision = torch.bfloat16
    encoder.conv1.register_forward_hook(lambda c, _, y: types.extend([y.dtype] * c.training))
    for size in (32, 32), (16, 16), (32, 16), (32, 32):
        encoder(torch.randn(2, 3, *size))
    assert types == [torch.bfloat16, torch.float32, torch.float32, torch.bfloat16]


def test_the_samples_take_an_apple_gpus_own_layout():
    encoder = load_samples()[-1]
    assert not encoder.conv1.weight.is_contiguous()
    with Pretend("mps") as gpu:
        torch.nn.Sequential(encoder).to(gpu.device)
        assert all(weight.is_contiguous() for weight in encoder.parameters())
        assert encoder.layout == torch.contiguous_format
