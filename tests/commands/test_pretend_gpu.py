"""Whole commands on a pretend T4, RTX and Apple GPU. The docs say what that cannot show."""

import csv

import pytest
import torch
from helpers import steps_taken
from pretend_gpu import CARDS, PretendGpu

import csghmc
import evaluate
from ssl_harness import build_encoder, load_encoder, load_model
from ssl_harness.networks import copy_to

PRECISIONS = {"t4": {torch.float16}, "rtx": {torch.bfloat16}, "apple": set()}


@pytest.fixture(params=CARDS)
def gpu(request, monkeypatch):
    if torch.cuda.is_available() or torch.backends.mps.is_available():
        pytest.skip("test_device.py uses the real GPU")
    pretend = PretendGpu(request.param, monkeypatch)
    pretend.card, pretend.flags = request.param, f"--device {pretend.device.type}"
    return pretend


def test_it_raises_where_a_real_one_would(gpu):
    with gpu:
        here, there = torch.ones(2), torch.ones(2, device=gpu.device)
        assert (there * torch.tensor(2.0))[here.long()].device == gpu.device
        assert (there[1:].cpu() + here).numpy().tolist() == [2, 2]
        assert here[there.long()[0]].is_cpu and not here.type_as(there).view_as(here).is_cpu
        there[:1] = here[:1]
        for mistake in (
            lambda: there + here,
            lambda: there[:1].numpy(),
            lambda: here[there.long()],
            lambda: torch.stack([there.sum(), here.sum()]),
            lambda: here.sum().add_(there.sum()),
            lambda: torch.nn.Linear(2, 2)(there),
            lambda: torch.rand(2, device=gpu.device, generator=torch.Generator()),
            *[there.double] * (gpu.card == "apple"),
        ):
            with pytest.raises((RuntimeError, TypeError)):
                mistake()


def test_a_stray_cpu_tensor_fails_a_run(gpu, run, monkeypatch):
    monkeypatch.setattr(csghmc.CSGHMC, "momentum_of", lambda _, weight: torch.zeros(weight.shape))
    with gpu, pytest.raises(RuntimeError, match="mixes devices"):
        run(f"p1 --methods BBYOL {gpu.flags}")


def test_the_shallow_resnet_hands_it_no_strided_weight(gpu):
    with gpu:
        encoder = copy_to(build_encoder("resnet18-shallow"), gpu.device)
        assert encoder(torch.ones(2, 3, 32, 32, device=gpu.device)).shape == (2, 512)
    assert "linear" in gpu.calls


@pytest.mark.slow
def test_the_tour_its_export_and_predict(gpu, run, tmp_path):
    small = "--jobs 1"
    with gpu:
        rows = run(f"{gpu.flags} {small}", draw=gpu.card == "apple")
        words = "predict", run.data, "--model", run.out, "--out", tmp_path / "new", "--embeddings"
        assert evaluate.main([*map(str, words)]) == 0
    assert {row["experiment"] for row in rows} == {"p1", "p2", "p2-leakage"}
    preset = "quick-small-gpu" if gpu.card == "apple" else "quick-gpu"
    assert run.results["settings"]["preset"] == preset
    assert {"conv2d", "add_"} <= gpu.calls and gpu.dtypes == PRECISIONS[gpu.card]
    assert load_encoder(run.out / "encoder.pt").width == 8
    with open(tmp_path / "new/predictions.csv", encoding="utf-8", newline="") as file:
        entropy = [float(line["entropy"]) for line in csv.DictReader(file)]
    assert entropy == pytest.approx(load_model(run.out).predict(run.data).entropy, abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("stop_at", [14, 34])  # in pre-training, and in fine-tuning
def test_a_stopped_run_goes_on_to_the_same_numbers(gpu, run, monkeypatch, stop_at):
    line = f"p1 --methods BBYOL --finetune-epochs 3 --epochs 4 {gpu.flags}"
    with gpu:
        whole = steps_taken(monkeypatch)  # here it hears of each step twice
        expected, count = run(line, out=run.out.with_name("whole")), len(whole)
        with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit, match="130"):
            steps_taken(patch, stop_at)
            run(line)
        whole.clear()
        assert run(line) == expected and 0 < len(whole) <= count - stop_at + 6
