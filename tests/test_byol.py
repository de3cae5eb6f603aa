import pytest
import torch
from helpers import assert_same_value_and_gradient, linear_byol
from torch import nn

import byol


def small_byol(tau=0.9):
    model = byol.BYOL(nn.Linear(5, 6), nn.Linear(6, 4), nn.Linear(4, 4), tau)
    with torch.no_grad():  # as after some training: the target is no longer a copy
        for parameter in model.target.parameters():
            parameter += 0.3 * torch.randn_like(parameter)
    return model


def test_regression_loss_is_0_2_and_4_for_equal_orthogonal_and_opposite_rows():
    p, z = torch.tensor([[3.0, 0]] * 3), torch.tensor([[0.5, 0], [0, 2], [-7, 0]])
    assert byol.regression_loss(p, z).tolist() == pytest.approx([0, 2, 4], abs=1e-6)


def test_regression_loss_sends_no_gradient_to_the_target():
    p = torch.tensor([[2.0, 0]], requires_grad=True)
    z = torch.tensor([[0.0, 5]], requires_grad=True)
    byol.regression_loss(p, z).sum().backward()
    assert z.grad is None or not z.grad.any(), "a gradient reached z"
    assert p.grad[0].tolist() == pytest.approx([0, -1], abs=1e-6)


def test_regression_loss_of_a_half_precision_row_of_zeros_is_finite():
    assert byol.regression_loss(torch.zeros(2, 3).half(), torch.ones(2, 3).half()).isfinite().all()


def test_ema_update_moves_the_target_a_share_of_one_minus_tau():
    target, online = nn.Linear(1, 1), nn.Linear(1, 1)
    for xi, theta in zip(target.parameters(), online.parameters(), strict=True):
        nn.init.zeros_(xi)
        nn.init.ones_(theta)
    for expected in (0.1, 0.19):
        byol.ema_update(target, online, 0.9)
        assert [xi.item() for xi in target.parameters()] == pytest.approx([expected] * 2)
    assert online.weight.item() == 1, "the online network moved"
    assert target.weight.grad is None and target.weight.grad_fn is None


def test_ema_update_leaves_batchnorm_statistics_alone():
    target, online = nn.BatchNorm1d(1), nn.BatchNorm1d(1)
    online(torch.tensor([[4.0], [6]]))
    byol.ema_update(target, online, 0.9)
    assert target.running_mean.item() == 0, "the target gathers its own statistics"


def test_byol_loss_pairs_each_view_with_the_other_and_sums_both_directions():
    model = byol.BYOL(nn.Identity(), nn.Identity(), nn.Identity())
    x1, x2 = torch.tensor([[1.0, 0], [1, 0]]), torch.tensor([[0.0, 1], [1, 0]])
    assert model.loss(x1, x2).item() == pytest.approx((4 + 0) / 2)


def test_byol_loss_is_symmetric():
    model, x1, x2 = small_byol(), torch.randn(8, 5), torch.randn(8, 5)
    losses = model.loss(x1, x2), model.loss(x2, x1)
    assert losses[0].item() == pytest.approx(losses[1].item(), abs=1e-5)
    a, b = (torch.autograd.grad(loss, model.encoder.weight)[0] for loss in losses)
    assert torch.allclose(a, b, atol=1e-5), "both directions need a gradient"


def test_byol_loss_trains_the_whole_online_network_against_the_target():
    model, x1, x2 = small_byol(), torch.randn(8, 5), torch.randn(8, 5)
    before = model.loss(x1, x2)
    before.backward()
    for part in (model.encoder, model.projector, model.predictor):
        assert part.weight.grad is not None and part.weight.grad.any(), "a part has no gradient"
    assert all(parameter.grad is None for parameter in model.target.parameters())
    nn.init.normal_(model.target[1].weight)
    assert model.loss(x1, x2).item() != pytest.approx(before.item()), "the target is not used"


def test_after_step_with_tau_0_copies_the_online_network():
    model = small_byol(tau=0.0)
    model.after_step()
    assert torch.allclose(model.target[0].weight, model.encoder.weight)
    assert torch.allclose(model.target[1].bias, model.projector.bias)


def test_byol_loss_against_equation_6():
    model, (x1, x2), total = linear_byol(), torch.randn(2, 5, 4), 0
    for a, b in [*zip(x1, x2, strict=True), *zip(x2, x1, strict=True)]:
        p, z = model.predict(a), model.target(b)
        total += (p / p.norm() - z / z.norm()).square().sum()
    assert_same_value_and_gradient(model.loss(x1, x2), total / 5, [model.encoder.weight])
