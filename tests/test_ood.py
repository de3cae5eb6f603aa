import math

import numpy as np
import pytest
import scipy.optimize
import torch
from scipy import stats

import ood

TWO_MEMBERS = torch.tensor([[[0.9, 0.1]], [[0.5, 0.5]]]).log()


def test_marginalize_averages_probabilities_and_not_logits():
    shifted = TWO_MEMBERS + torch.tensor([3.0, -8]).view(2, 1, 1)
    assert ood.marginalize(shifted).exp()[0].tolist() == pytest.approx([0.7, 0.3], abs=1e-5)


@pytest.mark.parametrize("sharpness", [0.2, 1, 5])
def test_calibrated_nll_undoes_any_temperature(sharpness):
    truth = (2 * torch.randn(4000, 5)).log_softmax(dim=1)
    y = torch.multinomial(truth.exp(), 1)[:, 0]
    found = ood.calibrated_nll((sharpness * truth).log_softmax(dim=1), y)
    assert found == pytest.approx(ood.nll(truth, y), abs=0.003)


@pytest.mark.parametrize("errors", [0, 1, 2, 20])
def test_calibrated_nll_is_scipys_best_and_never_above_the_nll(errors):
    y = torch.arange(40) % 2
    logits = 9 * torch.eye(3)[y] + torch.randn(40, 3)
    logits[:errors] *= -1
    log_probs = logits.log_softmax(dim=1)

    def nll(b):
        return ood.nll((b * log_probs).log_softmax(dim=1), y)

    best = scipy.optimize.minimize_scalar(nll, bounds=(1 / 20, 20)).fun
    assert ood.calibrated_nll(log_probs, y) == pytest.approx(best, abs=1e-4)
    assert ood.calibrated_nll(log_probs, y) <= ood.nll(log_probs, y)


def test_marginalize_keeps_a_tiny_probability():
    assert ood.marginalize(torch.tensor([[[0.0, -200]]]))[0].tolist() == pytest.approx([0, -200])


def test_marginalize_gives_distributions_in_any_order_of_members():
    logits = 10 * torch.randn(5, 30, 7)
    log_probs = ood.marginalize(logits)
    assert torch.allclose(log_probs.exp().sum(dim=1), torch.ones(30).to(log_probs), atol=1e-5)
    assert torch.allclose(log_probs, ood.marginalize(logits.flip(0)), atol=1e-5)


def test_nll_is_the_mean_over_images_and_stays_finite():
    log_probs = torch.tensor([[math.log(0.7), math.log(0.3)], [0, -200]])
    assert ood.nll(log_probs[:1], torch.tensor([0])) == pytest.approx(0.356675, abs=1e-5)
    assert ood.nll(log_probs, torch.tensor([0, 1])) == pytest.approx(200.356675 / 2)


def test_reliability_puts_confidence_1_in_the_last_bin():
    log_probs = torch.tensor([[0.92, 0.08], [1, 0], [0.45, 0.55]]).log()
    share, confidence, accuracy = ood.reliability(log_probs, torch.tensor([0, 1, 1]), bins=10)
    assert share.tolist() == pytest.approx([1 / 3, 2 / 3])
    assert confidence.tolist() == pytest.approx([0.55, 0.96])
    assert accuracy.tolist() == pytest.approx([1, 0.5])


def test_ece_weights_each_bin_by_its_share():
    log_probs, y = torch.tensor([[0.92, 0.08], [1, 0], [0.45, 0.55]]).log(), torch.tensor([0, 1, 1])
    assert ood.ece(log_probs[:2], y[:2], bins=10) == pytest.approx(0.46, abs=1e-5)
    assert ood.ece(log_probs, y, bins=10) == pytest.approx((2 * 0.46 + 0.45) / 3, abs=1e-5)


def test_entropy_is_in_nats_and_takes_0_log_0_as_0():
    log_probs = torch.tensor([[0.7, 0.3], [1, 0], [0.5, 0.5]]).log()
    assert ood.entropy(log_probs).tolist() == pytest.approx([0.610864, 0, math.log(2)], abs=1e-5)


def test_entropy_keeps_leading_dimensions():
    assert ood.entropy(torch.randn(2, 3, 4).log_softmax(dim=-1)).shape == (2, 3)


def test_mutual_information_of_two_members():
    assert ood.mutual_information(TWO_MEMBERS + 2).tolist() == pytest.approx([0.101749], abs=1e-5)


def test_mutual_information_lies_between_0_and_the_entropy():
    logits = 5 * torch.randn(4, 50, 6)
    information = ood.mutual_information(logits)
    assert (information >= -1e-6).all()
    assert (information <= ood.entropy(ood.marginalize(logits)) + 1e-5).all()
    assert ood.mutual_information(logits[:1].expand(3, -1, -1)).abs().max() < 1e-5


def test_auroc_ranks_large_scores_and_counts_ties_half():
    inside, outside = torch.tensor([20.0, 21, 23]), torch.tensor([22.0, 24, 25])
    assert ood.auroc(inside, outside) == pytest.approx(8 / 9)
    assert ood.auroc(torch.ones(3), torch.ones(5)) == pytest.approx(0.5)
    assert ood.auroc(torch.tensor([1.0, 2]), torch.tensor([2.0])) == pytest.approx(0.75)


def test_auroc_of_an_empty_side_is_an_error():
    for sides in ((torch.ones(0), torch.ones(2)), (torch.ones(2), torch.ones(0))):
        with pytest.raises(ValueError):
            ood.auroc(*sides)


def test_accuracy_agreement_and_distance_from_uniform():
    votes = torch.eye(2)[torch.tensor([[0, 0], [0, 1], [0, 1]])]  # three members, two images
    assert ood.agreement(votes) == pytest.approx((1 + 1 / 3) / 2)
    assert ood.accuracy(votes[1], torch.tensor([0, 0])) == 0.5
    assert ood.kl_from_uniform(TWO_MEMBERS[1]) == pytest.approx(0, abs=1e-6)
    assert ood.kl_from_uniform(TWO_MEMBERS[0]) == pytest.approx(0.510826, abs=1e-5)


@pytest.mark.parametrize("power", [0, 0.5, 1])
def test_the_distance_is_that_of_a_literal_search(power):
    features, known = torch.randn(7, 4), torch.randn(30, 4)

    def u(z):
        return z / z.norm() ** power

    expected = [sorted((u(z) - u(other)).norm().item() for other in known)[2] for z in features]
    found = ood.knn_distance(features, known, k=3, power=power)
    assert found.tolist() == pytest.approx(expected, rel=1e-4)


def test_the_distance_takes_few_known_images_and_features_that_are_all_zero():
    known = torch.tensor([[1.0, 0], [0, 4]])
    assert ood.knn_distance(torch.zeros(1, 2), known).tolist() == [2]


def test_auroc_against_counting_pairs():
    for _ in range(10):
        inside, outside = torch.randint(6, (13,)).float(), torch.randint(8, (7,)).float()
        wins = [float(b > a) + 0.5 * float(b == a) for a in inside for b in outside]
        assert ood.auroc(inside, outside) == pytest.approx(np.mean(wins))


LABELLED = ood.accuracy, ood.nll, ood.ece


def predictions(n=50):
    return (2 * torch.randn(n, 4)).log_softmax(dim=1), torch.randint(4, (n,))


@pytest.mark.parametrize("metric", LABELLED)
def test_labels_in_any_ordinary_form(metric):
    log_probs, y = predictions()
    for form in (y[:, None], y.byte(), y.int(), y.float(), y.numpy(), y.tolist()):
        assert metric(log_probs, form) == metric(log_probs.numpy(), y) == metric(log_probs, y)


@pytest.mark.parametrize("metric", LABELLED)
def test_labels_that_do_not_fit_are_refused(metric):
    log_probs, y = predictions(4)
    for form in (y[:1], y[:3], y[None], torch.eye(4)[y], y + 0.5):
        with pytest.raises(ValueError, match="whole labels"):
            metric(log_probs, form)
    with pytest.raises(ValueError):
        metric(log_probs.expand(4, -1, -1), y)  # members that were never averaged


@pytest.mark.parametrize("label", [-1, 4])
def test_nll_refuses_a_label_that_is_not_a_class(label):
    with pytest.raises(ValueError, match="between 0 and 3"):
        ood.nll(predictions(1)[0], torch.tensor([label]))


def test_logits_and_probabilities_do_not_pass_for_log_probabilities():
    log_probs, y = predictions()
    for wrong in (log_probs + 3, log_probs.exp()):
        assert ood.accuracy(wrong, y) == ood.accuracy(log_probs, y)
        for metric, *more in (ood.nll, y), (ood.ece, y), (ood.entropy,), (ood.kl_from_uniform,):
            with pytest.raises(ValueError, match="log-probabilities"):
                metric(wrong, *more)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_many_half_precision_rows_give_the_float32_value(dtype):
    log_probs, y = torch.tensor([0.9, 0.1]).log().expand(100_000, 2), torch.arange(100_000) % 2
    assert ood.ece(log_probs.to(dtype), y) == pytest.approx(0.4, abs=0.002)
    assert ood.nll(log_probs.to(dtype), y) == ood.nll(log_probs.to(dtype).float(), y)


def test_marginalize_takes_a_list_of_members_but_not_their_probabilities():
    logits = torch.randn(3, 5, 4)
    assert ood.marginalize(list(logits)).equal(ood.marginalize(logits))
    for function in (ood.marginalize, ood.mutual_information):
        with pytest.raises(ValueError, match="take their log"):
            function(logits.softmax(dim=2))


@pytest.mark.parametrize("n", [2, 3, 8, 50, 5000])
def test_mean_and_margin_is_students_95_percent_interval(n):
    values = torch.randn(n).tolist()
    low, high = stats.ttest_1samp(values, 0).confidence_interval()
    expected = (low + high) / 2, (high - low) / 2
    assert ood.mean_and_margin(values) == pytest.approx(expected, rel=1e-3)
    assert ood.mean_and_margin([0.5]) == (0.5, math.inf)


def test_logits_that_look_like_probabilities_are_refused_with_a_way_to_pass_them():
    logits = torch.tensor([[[0.2, 0.3, 0.5]], [[1, 0, 0]]])
    with pytest.raises(ValueError, match="add 1 to them all"):
        ood.marginalize(logits)
    assert ood.marginalize(logits + 1).exp().allclose(logits.softmax(dim=2).mean(dim=0))
