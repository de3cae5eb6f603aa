"""The samples that come with the package."""

import io

import numpy as np
import torch
from release.samples import packed

from ssl_harness import build_encoder, embed, load_images, load_samples
from ssl_harness.comparing import weight_cosine
from ssl_harness.data import weights


def test_four_samples_of_one_chain_load_in_order_and_leave_the_seed_alone():
    before, samples = torch.get_rng_state(), load_samples()
    assert torch.get_rng_state().equal(before) and weights.SAMPLES.stat().st_size < 3e6
    first, second, third = (weight_cosine(sample, samples[3]) for sample in samples[:3])
    assert 0.5 < first < second < third < 0.9999
    steps = [sample.bn1.num_batches_tracked.item() for sample in samples]
    assert steps == [2 * 390 * epochs for epochs in (25, 30, 35, 40)]  # two views a step
    assert not samples[0].training and not samples[0].conv0.weight.requires_grad
    assert embed(samples[0], load_images("shapes", limit=10)[0].x).shape == (10, 2048)


def test_packing_keeps_the_weights_to_half_a_percent(monkeypatch):
    states, file = (
        [build_encoder("pooled", (4, 8, 16)).state_dict() for _ in range(4)],
        io.BytesIO(),
    )
    np.savez_compressed(file, **packed(states))
    file.seek(0)
    monkeypatch.setattr(weights, "SAMPLES", file)
    for sample, state in zip(load_samples(), states, strict=True):
        for name, value in sample.state_dict().items():
            assert (value - state[name]).float().norm() <= 0.005 * state[name].float().norm()
