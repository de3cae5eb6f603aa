import math

import pytest
import torch
from helpers import assert_same_value_and_gradient, cos
from torch import nn

import simclr


@pytest.mark.parametrize("n, expected", [(3, 0.432653), (2, 0.239545), (1, 0)])
def test_nt_xent_of_orthogonal_images_at_any_batch_size(n, expected):
    loss = simclr.nt_xent(torch.eye(n), torch.eye(n), 0.5)
    assert loss.item() == pytest.approx(expected, abs=1e-5)


def test_nt_xent_does_not_overflow_at_a_low_temperature():
    loss = simclr.nt_xent(torch.ones(2, 4), torch.ones(2, 4), 0.01)
    assert loss.item() == pytest.approx(math.log(3), abs=1e-4)


def test_nt_xent_of_a_half_precision_row_of_zeros_is_finite():
    z = torch.tensor([[0.0, 0], [1, 2]]).half()
    assert simclr.nt_xent(z, z, 0.1).isfinite()


def test_nt_xent_ignores_lengths_and_which_view_comes_first():
    z1, z2 = torch.randn(2, 6, 4)
    swapped = simclr.nt_xent(3 * z2, z1 * (1 + torch.rand(6, 1)), 0.2)
    assert swapped.item() == pytest.approx(simclr.nt_xent(z1, z2, 0.2).item(), rel=1e-4)


def test_nt_xent_has_the_gradient_of_its_value_for_both_views():
    z1, z2 = (torch.randn(3, 4, requires_grad=True) for _ in range(2))
    simclr.nt_xent(z1, z2, 0.5).backward()
    d1, d2 = 0.005 * torch.randn(2, 3, 4)
    change = simclr.nt_xent(z1 + d1, z2 + d2, 0.5) - simclr.nt_xent(z1 - d1, z2 - d2, 0.5)
    assert z1.grad is not None and z2.grad is not None, "both views need a gradient"
    predicted = 2 * (z1.grad * d1 + z2.grad * d2).sum()
    assert predicted.item() == pytest.approx(change.item(), rel=0.01)


def test_simclr_loss_projects_both_views_and_uses_its_temperature():
    model = simclr.SimCLR(nn.ReLU(), nn.ConstantPad1d((0, -1), 0), temperature=0.5)
    x1 = torch.tensor([[1.0, -1, 5], [-2, 1, 3]], requires_grad=True)
    x2 = torch.tensor([[2.0, -3, 1], [-1, 4, 9]], requires_grad=True)
    loss = model.loss(x1, x2)  # both project to the axes, as in the 2×2 case above
    assert loss.item() == pytest.approx(0.239545, abs=1e-5)
    loss.backward()
    assert x1.grad is not None and x2.grad is not None, "both views need a gradient"


@pytest.mark.parametrize("n, t", [(2, 0.1), (5, 0.5)])
def test_nt_xent_against_a_loop_over_anchors(n, t):
    z, total = torch.randn(2 * n, 4, requires_grad=True), 0
    for i in range(2 * n):
        others = sum((cos(z[i], z[k]) / t).exp() for k in range(2 * n) if k != i)
        total -= ((cos(z[i], z[(i + n) % (2 * n)]) / t).exp() / others).log()
    assert_same_value_and_gradient(simclr.nt_xent(z[:n], z[n:], t), total / (2 * n), [z])


def test_nt_xent_is_the_same_inside_autocast():
    z = torch.randn(2, 8, 4)
    expected = simclr.nt_xent(*z, 0.01)
    with torch.autocast("cpu", torch.bfloat16):
        assert simclr.nt_xent(*z, 0.01).equal(expected)
