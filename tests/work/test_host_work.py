"""What the host is spared: second passes, and work that a finished command would repeat."""

from collections import Counter

import host_share
import pytest
import torch
from helpers import TINY

import frechet
from ssl_harness import prediction
from ssl_harness.export.model import summary_of


def test_a_member_sees_the_test_images_once_for_its_logits_and_its_distances(run, monkeypatch):
    passes, apply = Counter(), prediction.apply

    def counted(model, pixels, *devices):
        passes[pixels.sum().item()] += 1
        return apply(model, pixels, *devices)

    monkeypatch.setattr(prediction, "apply", counted)
    monkeypatch.setattr("ssl_harness.work.extras.study", lambda *_: None)
    monkeypatch.setattr("ssl_harness.work.watch.Watch.look", lambda *_: None)
    monkeypatch.setattr("ssl_harness.commands.run.export", lambda *_: pytest.exit("done"))
    with pytest.raises(pytest.exit.Exception):
        run("p1 --methods BBYOL --no-reseed")
    assert [*passes.values()] == [2] * 3  # two members, and training, test and foreign images


def test_a_finished_command_repeats_no_distance_and_no_summary(run, monkeypatch):
    line = "--methods BBYOL CrossSiam"
    rows, model = run(line), (run.out / "model.pt").read_bytes()
    monkeypatch.setattr(frechet, "frechet_distance", None)
    monkeypatch.setattr(torch, "svd_lowrank", None)
    monkeypatch.setattr("crosssiam.membership_score", None)
    monkeypatch.setattr(prediction, "apply", None)
    assert run(line) == rows and (run.out / "model.pt").read_bytes() == model


def test_the_summary_has_the_main_axes_of_a_full_decomposition():
    z = torch.randn(2000, 300) / torch.arange(1, 301) ** 0.5
    _, lengths, _ = torch.linalg.svd(z - z.mean(dim=0), full_matrices=False)
    variance, found = lengths.square() / len(z), summary_of(z)[0]
    torch.testing.assert_close(found["variance"], variance[:64], rtol=0.03, atol=0)
    torch.testing.assert_close(found["rest"], variance[64:].mean(), rtol=0.01, atol=0)


@pytest.mark.slow
def test_the_benchmark_of_the_host_runs_the_tour(tmp_path, monkeypatch):
    sizes = {"cifar10": {"train": 300, "test": 40}, "svhn": {"test": 40}}
    monkeypatch.setattr(host_share, "SIZES", sizes)
    flags = TINY.replace("--device cpu --quick", "--methods BBYOL CrossSiam").split()
    assert host_share.measure(tmp_path, *flags)["host_seconds"] > 0
    assert (tmp_path / "report.md").exists()
