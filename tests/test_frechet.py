import numpy as np
import pytest
import scipy.linalg
import torch

import frechet


@pytest.mark.parametrize("rank", [6, 2])
def test_sqrtm_psd_is_the_symmetric_root_even_of_a_singular_matrix(rank):
    factor = torch.randn(6, rank, dtype=torch.float64)
    a = factor @ factor.T
    root = frechet.sqrtm_psd(a)
    assert torch.allclose(root @ root, a, atol=1e-6), "the root, squared, is not the matrix"
    assert torch.allclose(root, root.T, atol=1e-6), "the root is not symmetric"
    assert torch.linalg.eigvalsh(root).min() > -1e-6, "the root is not positive semi-definite"


def test_frechet_distance_with_singular_covariances():
    x, y = torch.tensor([[-1.0, 0, 0], [1, 0, 0]]), torch.tensor([[3.0, -2, 0], [3, 2, 0]])
    assert frechet.frechet_distance(x, y) == pytest.approx(19, abs=1e-4)


def test_frechet_distance_takes_rows_as_samples_with_the_unbiased_covariance():
    x = torch.tensor([[1.0, 1], [1, -1], [-1, 1], [-1, -1]])
    assert frechet.frechet_distance(x, 2 * x + torch.tensor([3, 0])) == pytest.approx(35 / 3)


def test_frechet_distance_when_the_covariances_do_not_commute():
    x = torch.tensor([[1.0, 0], [-1, 0]])  # spread along one line, and y along its diagonal
    assert frechet.frechet_distance(x, torch.tensor([[1.0, 1], [-1, -1]])) == pytest.approx(
        2, abs=0.01
    )


def test_frechet_distance_of_a_set_from_itself_is_0_and_never_negative():
    for rows, width in ((2, 3), (5, 20), (50, 8), (9, 2)) * 3:
        x = torch.randn(rows, width)
        assert 0 <= frechet.frechet_distance(x, x) < 1e-4


def test_frechet_distance_is_symmetric_and_survives_a_rotation():
    x, y = torch.randn(40, 5) @ torch.randn(5, 5), torch.randn(30, 5) @ torch.randn(5, 5) + 1
    turn = torch.linalg.qr(torch.randn(5, 5)).Q
    turned = frechet.frechet_distance(y @ turn, x @ turn)
    assert turned == pytest.approx(frechet.frechet_distance(x, y), rel=1e-4)


def test_noise_floor_matches_the_distance_between_samples_of_one_distribution():
    pairs = [(torch.randn(40, 8), torch.randn(400, 8)) for _ in range(40)]
    chance = sum(frechet.frechet_distance(x, y) for x, y in pairs) / len(pairs)
    assert frechet.noise_floor(*pairs[0], draws=40) == pytest.approx(chance, rel=0.25)


def test_noise_floor_mixes_the_sets_and_follows_the_generator():
    x, y = torch.randn(300, 3), torch.randn(300, 3) + 2
    a, b = (frechet.noise_floor(x, y, generator=torch.Generator().manual_seed(1)) for _ in range(2))
    assert a == b, "one seed gave two answers"
    assert 0 < a < 0.05 * frechet.frechet_distance(x, y)


def test_one_column_works_and_one_row_is_refused():
    x = torch.tensor([[0.0], [2]])
    assert frechet.frechet_distance(x, x + 3) == pytest.approx(9)
    with pytest.raises(ValueError):
        frechet.frechet_distance(x[:1], x)


def test_frechet_distance_against_scipy():
    for width in (2, 5, 12):
        x, y = (torch.randn(n, width) @ torch.randn(width, width) + n / 50 for n in (40, 70))
        sx, sy = np.cov(x.numpy().T), np.cov(y.numpy().T)
        traces = np.trace(sx + sy - 2 * scipy.linalg.sqrtm(sx @ sy).real)
        expected = (x.mean(0) - y.mean(0)).square().sum().item() + traces
        assert frechet.frechet_distance(x, y) == pytest.approx(expected, rel=1e-4)
