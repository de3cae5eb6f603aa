"""The whitening first layer: what it computes, that it stays frozen, and which images it sees."""

import numpy as np
import pytest
import torch
from helpers import Chain, make_job, pictures
from literal import normalised
from torch import nn

from ssl_harness import build_encoder, finetune, load_encoder, whiten
from ssl_harness.options.experiments import BBYOL, BSIMCLR, CROSSSIAM, PARASIAM, RANDOM
from ssl_harness.whitening import EPSILON, first_convolution
from ssl_harness.work.chain import new_networks


@pytest.fixture
def x():
    return torch.from_numpy(pictures(200, 12)[0])


def test_the_outputs_are_the_leading_patterns_uncorrelated_and_of_unit_size(x):
    whiten(conv := nn.Conv2d(3, 20, 4, 4), x)
    images = normalised(x).double()
    corners = [(i, j) for i in (0, 4, 8) for j in (0, 4, 8)]
    patches = np.concatenate([images[..., i : i + 4, j : j + 4].flatten(1) for i, j in corners])
    leading = np.linalg.svd(patches, compute_uv=False)[:10] ** 2 / len(patches)

    outputs = conv(images.float()).detach().movedim(1, -1).flatten(0, 2).double()
    positive, negative = outputs[:, 0::2], outputs[:, 1::2]
    expected = np.diag(leading / (leading + EPSILON))
    np.testing.assert_allclose(positive.T @ positive / len(positive), expected, atol=1e-4)
    torch.testing.assert_close(negative, -positive)
    assert not any(weight.requires_grad for weight in conv.parameters())


def test_the_filters_do_not_depend_on_the_signs_that_lapack_picks(x, monkeypatch):
    first, second, eigh = nn.Conv2d(3, 8, 2), nn.Conv2d(3, 8, 2), torch.linalg.eigh
    whiten(first, x)
    monkeypatch.setattr(torch.linalg, "eigh", lambda a: (eigh(a)[0], -eigh(a)[1]))
    whiten(second, x)
    assert first.weight.equal(second.weight)


def test_a_large_kernel_gets_a_border_and_spare_channels_repeat(x):
    whiten(large := nn.Conv2d(3, 8, 7), x)
    whiten(small := nn.Conv2d(3, 8, 5), x)
    assert large.weight.equal(nn.functional.pad(small.weight, (1, 1, 1, 1)))
    whiten(wide := nn.Conv2d(3, 9, 1), x)
    assert wide.weight[6:].equal(wide.weight[:3])


def test_blank_images_give_finite_filters_and_other_first_layers_are_refused(x):
    whiten(conv := nn.Conv2d(3, 8, 4), torch.zeros_like(x))
    assert conv.weight.isfinite().all()
    for first in nn.Linear(4, 4), nn.Conv2d(3, 6, 3, groups=3), nn.Conv2d(3, 4, (1, 3)):
        with pytest.raises(ValueError, match="opens with a square Conv2d"):
            whiten(nn.Sequential(first, conv), x)


@pytest.mark.parametrize("method", [BBYOL, BSIMCLR, CROSSSIAM], ids=lambda method: method.name)
def test_neither_the_sampler_nor_fine_tuning_moves_it(method):
    job = make_job(method, whiten=True, explore=0.0)
    chain, train = Chain(job), job.train
    before = [weight.clone() for weight in chain.encoder.parameters()]
    chain.train(chain.views.epoch(0))
    for trained in chain.encoder, finetune(chain.encoder, train.x, train.y, epochs=1)[0]:
        same = [a.equal(b) for a, b in zip(before, trained.parameters(), strict=True)]
        assert same[0] and not any(same[1:])


def test_a_networks_whitening_never_sees_its_validation_fold():
    job, folds = make_job(PARASIAM, folds=3, whiten=True), torch.arange(48) // 16
    x = job.train.x
    other = torch.where((folds == 1).view(-1, 1, 1, 1), x // 2, x)
    both = [new_networks(job, job.runs[0], images, folds) for images in (x, other)]
    same = [a[0][0].weight.equal(b[0][0].weight) for a, b in zip(*both, strict=True)]
    assert same == [False, True, False]


def test_random_is_the_whitened_start_of_every_method_and_is_filed_under_its_images():
    jobs = [make_job(method, whiten=True) for method in (RANDOM, BBYOL)]
    x = jobs[0].train.x
    untrained, start = (new_networks(job, job.runs[0], x, None)[0] for job in jobs)
    torch.testing.assert_close(untrained[0].state_dict(), start[0].state_dict())
    assert jobs[0].runs[0].images == "toy" and not make_job(RANDOM, whiten=False).runs[0].images


@pytest.mark.parametrize("name", ["small", "resnet18"])
@pytest.mark.parametrize("whitened", [True, False])
def test_a_saved_whitening_comes_back_frozen(x, tmp_path, name, whitened):
    encoder = build_encoder(name)
    if whitened:
        whiten(encoder, x)
    torch.save(encoder.state_dict(), tmp_path / "encoder.pt")
    loaded = load_encoder(tmp_path / "encoder.pt")
    assert first_convolution(loaded).weight.requires_grad != whitened


def test_given_weights_keep_their_first_layer(run):
    torch.save(state := build_encoder("small", (4, 8)).state_dict(), run.out.with_name("start.pt"))
    run("p1 --methods Random --whiten --encoder small --weights", run.out.with_name("start.pt"))
    torch.testing.assert_close(torch.load(run.out / "encoder.pt"), state)
