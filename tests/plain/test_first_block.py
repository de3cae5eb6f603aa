"""The frozen first block runs once for the online network and its target, and changes nothing."""

import copy

import pytest
import torch
from helpers import pictures
from torch import nn

import byol
from ssl_harness import build_encoder, first_block, mlp, whiten


@pytest.fixture
def encoder():
    encoder = build_encoder("pooled", (6, 8))
    whiten(encoder, pictures(20, 16)[0])
    return encoder


def test_byol_runs_it_once_for_each_view_and_gets_the_same_gradients(encoder, monkeypatch):
    model, calls, conv2d = byol.BYOL(encoder, mlp(8, 8, 4), mlp(4, 8, 4)), [], nn.functional.conv2d
    views = torch.randn(2, 4, 3, 16, 16).unbind()

    def counted(x, *rest):
        calls.append(x.shape[1])
        return conv2d(x, *rest)

    def gradients():
        calls.clear()
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        return torch.autograd.grad(model.loss(*views), weights), calls.count(3)

    monkeypatch.setattr(nn.functional, "conv2d", counted)
    shared, count = gradients()
    monkeypatch.setattr(first_block, "_may_share", lambda *_: False)
    plain, plain_count = gradients()
    assert (count, plain_count) == (2, 4)
    torch.testing.assert_close(shared, plain, atol=0, rtol=0)


@pytest.mark.parametrize(
    "change",
    [
        lambda view, other: view.mul_(2),
        lambda view, other: other.conv0.weight.mul_(2),
        lambda view, other: setattr(other, "relu0", nn.Tanh()),
        lambda view, other: setattr(other, "pool0", nn.AvgPool2d(3)),
    ],
)
def test_nothing_is_shared_after_a_change(encoder, change):
    view, other = torch.randn(4, 3, 16, 16), copy.deepcopy(encoder)
    encoder(view)
    change(view, other)
    assert other(view).equal(other(view.clone()))
