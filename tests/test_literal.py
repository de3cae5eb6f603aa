"""The fast forms against slow, literal ones. These are solutions, so students' copies lack them."""

import itertools

import numpy as np
import pytest
import scipy.linalg
import torch
from torch import nn

import byol
import crosssiam
import frechet
import ood
import simclr


def setup_function():
    torch.manual_seed(0)


def cos(a, b):
    return a @ b / (a.norm() * b.norm())


def assert_same_value_and_gradient(fast, slow, inputs):
    assert fast.item() == pytest.approx(slow.item(), rel=1e-4, abs=1e-5), "the value is wrong"
    gradients = torch.autograd.grad(fast, inputs), torch.autograd.grad(slow, inputs)
    for a, b in zip(*gradients, strict=True):
        assert torch.allclose(a, b, atol=1e-4), "the gradient is wrong"


def network():
    model = byol.BYOL(nn.Linear(4, 6), nn.Linear(6, 3), nn.Linear(3, 3))
    nn.init.normal_(model.target[0].weight)
    return model


def test_byol_loss_against_equation_6():
    model, (x1, x2), total = network(), torch.randn(2, 5, 4), 0
    for a, b in [*zip(x1, x2, strict=True), *zip(x2, x1, strict=True)]:
        p, z = model.predict(a), model.target(b)
        total += (p / p.norm() - z / z.norm()).square().sum()
    assert_same_value_and_gradient(model.loss(x1, x2), total / 5, [model.encoder.weight])


@pytest.mark.parametrize("n, t", [(2, 0.1), (5, 0.5)])
def test_nt_xent_against_a_loop_over_anchors(n, t):
    z, total = torch.randn(2 * n, 4, requires_grad=True), 0
    for i in range(2 * n):
        others = sum((cos(z[i], z[k]) / t).exp() for k in range(2 * n) if k != i)
        total -= ((cos(z[i], z[(i + n) % (2 * n)]) / t).exp() / others).log()
    assert_same_value_and_gradient(simclr.nt_xent(z[:n], z[n:], t), total / (2 * n), [z])


@pytest.mark.parametrize("method", ["ParaSiam", "CrossSiam"])
@pytest.mark.parametrize("k", [2, 3])
def test_parasiam_loss_against_a_loop_over_images(method, k):
    nets, x, total = [network() for _ in range(k)], torch.randn(2, 2 * k, 4), 0
    for i, image, a, b in itertools.product(range(k), range(2 * k), (0, 1), (0, 1)):
        if (fold := image // 2) != i:
            teacher = nets[fold if method == "CrossSiam" else i]
            total -= cos(nets[i].predict(x[a, image]), teacher.target(x[b, image])) / (2 * k - 2)
    fast = getattr(crosssiam, method)(nets).loss(*x)
    assert_same_value_and_gradient(fast, total, [net.encoder.weight for net in nets])


def test_auroc_against_counting_pairs():
    for _ in range(10):
        inside, outside = torch.randint(6, (13,)).float(), torch.randint(8, (7,)).float()
        wins = [float(b > a) + 0.5 * float(b == a) for a in inside for b in outside]
        assert ood.auroc(inside, outside) == pytest.approx(np.mean(wins))


def test_frechet_distance_against_scipy():
    for width in (2, 5, 12):
        x, y = (torch.randn(n, width) @ torch.randn(width, width) + n / 50 for n in (40, 70))
        sx, sy = np.cov(x.numpy().T), np.cov(y.numpy().T)
        traces = np.trace(sx + sy - 2 * scipy.linalg.sqrtm(sx @ sy).real)
        expected = (x.mean(0) - y.mean(0)).square().sum().item() + traces
        assert frechet.frechet_distance(x, y) == pytest.approx(expected, rel=1e-4)
