"""Known answers for the measures that compare encoders and images."""

import pytest
import torch
from torch import nn

from ssl_harness.comparing import cka, knn_accuracy, nearest, weight_cosine


def disguised(x):
    """The same features, rotated, scaled and shifted."""
    return 3 * x @ torch.linalg.qr(torch.randn(x.shape[1], x.shape[1])).Q + torch.randn(x.shape[1])


def test_cka_of_one_feature_each_is_their_squared_correlation():
    x, y = torch.tensor([[1.0], [2], [3], [4]]), torch.tensor([[1.0], [3], [2], [4]])
    assert cka(x, y) == pytest.approx(0.8**2)


def test_cka_sees_through_a_rotation_and_not_through_a_stretch():
    x = torch.tensor([[1.0, 1], [1, -1], [-1, 1], [-1, -1]])
    assert cka(x, disguised(x)) == pytest.approx(1)
    assert cka(x, x * torch.tensor([2, 1])) == pytest.approx(5 / 34**0.5)
    assert cka(x[:, :1], x[:, 1:]) == cka(x, torch.ones(4, 3)) == pytest.approx(0, abs=1e-12)


def test_weight_cosine_leaves_out_gains_and_what_is_frozen():
    a, b = (nn.Sequential(nn.Linear(2, 1), nn.BatchNorm1d(1), nn.Linear(1, 1)) for _ in range(2))
    for network, weights in (a, [3.0, 4]), (b, [4.0, 3]):
        network[0].weight.data, network[2].weight.data = torch.tensor([weights]), 12 * torch.eye(1)
    assert weight_cosine(a, b) == pytest.approx(168 / 169)
    a[2].requires_grad_(False)
    assert weight_cosine(a, b) == pytest.approx(24 / 25)


def test_neighbours_go_by_the_angle_about_the_mean():
    bank = torch.tensor([[1.0, 0], [0, 9], [-1, 0], [0, -9]]) + 100
    assert nearest(torch.tensor([[100.1, 100.5]]), bank, 9).tolist() == [[1, 0, 2, 3]]


def test_knn_takes_the_majority_and_in_a_tie_the_nearest():
    angles = torch.tensor([0.1, 0.2, 0.3, 0.4])
    bank = torch.stack([angles.cos(), angles.sin()], dim=1)
    bank, labels = torch.cat([bank, -bank]), torch.tensor([7, 2, 2, 7, 0, 0, 0, 0])
    queries, y = torch.tensor([[1.0, 0]] * 4), torch.tensor([7, 7, 7, 2])
    accuracies = [knn_accuracy(queries, y, bank, labels, k) for k in (1, 3, 4)]
    assert accuracies == [0.75, 0.25, 0.75]
    assert knn_accuracy(queries, y[:, None], bank, labels[:, None], 1) == 0.75


def test_cka_takes_arrays_of_many_rows():
    x = torch.randn(200_000, 3).numpy()  # a table of all pairs would take 320 GB
    assert cka(x, x[:, :2]) == pytest.approx((2 / 3) ** 0.5, abs=0.01)
