"""The exported model is the best kind that the run has, uses all labels, and knows its doubt."""

import numpy as np
import pytest
import scipy.optimize
import torch
import torch.nn.functional as F
from helpers import pictures, write_npz

from ssl_harness import build_encoder, load_model
from ssl_harness.export import logistic


def test_the_regression_finds_the_minimum_that_scipy_finds():
    x, y = 5 * torch.randn(30, 4) + 9, torch.arange(30) % 3
    scaled = F.pad((x - x.mean(dim=0)) / x.var(dim=0, correction=0).sum().sqrt(), (0, 1), value=1)

    def energy(flat):
        w = torch.tensor(flat).view(3, 5)
        loss = F.cross_entropy(scaled.double() @ w.T, y, reduction="sum")
        return float(loss + w.square().sum() / 60)

    best = torch.tensor(scipy.optimize.minimize(energy, np.zeros(15)).x).view(3, 5).float()
    found = F.linear(x, **logistic.fit(x.clone(), y, 3, 30))
    torch.testing.assert_close(found.softmax(1), (scaled @ best.T).softmax(1), atol=2e-3, rtol=0)


def test_the_regression_reaches_its_minimum_where_a_few_axes_hold_most_of_the_variance():
    """As with a real encoder. At the minimum, the prior's pull cancels that of the images."""
    hidden = torch.randn(6000, 100)
    y = (hidden @ torch.randn(100, 5) / 4 + torch.randn(6000, 5)).argmax(dim=1)
    x = hidden / torch.arange(1, 101) ** 1.2 @ torch.linalg.qr(torch.randn(100, 100)).Q
    x = (x - x.mean(dim=0)) / x.var(dim=0).sum().sqrt()
    head = logistic.fit(x.clone(), y, 5, 300)
    errors = F.linear(x, **head).softmax(dim=1) - F.one_hot(y)
    assert (300 * errors.T @ x + head["weight"]).norm() < 0.05 * head["weight"].norm()


def test_the_prior_is_chosen_for_as_many_images_as_there_are(monkeypatch):
    """One that suits a part of them is too strong for them all."""
    sizes, fit = [], logistic.fit
    monkeypatch.setattr(logistic, "fit", lambda x, *rest: sizes.append(len(x)) or fit(x, *rest))
    for n, folds in (400, 4), (12_000, 1):
        sizes.clear()
        logistic.choose_variance(torch.randn(n, 4), torch.arange(n) % 2, 2, None)
        assert sizes == [n * 3 // 4] * folds * len(logistic.VARIANCES)


@pytest.mark.parametrize("signal, variance", [(0.1, 10), (1, 300)])
def test_a_weak_signal_gets_a_strong_prior_and_no_error_is_made_with_certainty(signal, variance):
    y = torch.arange(1000) % 5
    x = signal * torch.randn(5, 100)[y] + torch.randn(1000, 100)
    assert logistic.choose_variance(x[:20], y[:20], 5, None) == variance
    p = F.linear(x[20:], **logistic.fit(x[:20], y[:20], 5, variance)).softmax(dim=1)
    assert not ((p.amax(dim=1) > 0.99) & (p.argmax(dim=1) != y[20:])).any()


def test_a_model_learns_from_all_labels_whatever_share_was_fine_tuned_on(run):
    models = []
    for share in 0.1, 0.5:
        run(f"p1 --methods BBYOL --labels {share}")
        models.append((run.out / "model.pt").read_bytes())
    assert models[0] == models[1] and "BBYOL ENS, frozen, on all 48 labels" in run.printed
    x, y = pictures(60, seed=7)
    assert load_model(run.out).predict(x).prediction == [*map(str, y)]


@pytest.mark.parametrize("has_weights", [False, True])
@pytest.mark.parametrize("winner", ["frozen", "fine-tuned"])
def test_the_kind_is_chosen_on_held_out_training_images(run, monkeypatch, winner, has_weights):
    torch.save(build_encoder("small", (4, 8)).state_dict(), path := run.out.with_name("start.pt"))
    if winner == "fine-tuned":
        monkeypatch.setattr(logistic, "VARIANCES", [1e-3])  # so the regression learns nothing
    line = f"p1 --methods BBYOL --finetune-lr {1e-9 if winner == 'frozen' else 0.1}"
    line += " --finetune-epochs 10 --lr 1e-9 --temperature 0" + f" --weights {path}" * has_weights
    write_npz(run.data, n=120)
    run(line)
    exported = load_model(run.out).method
    assert exported.endswith(winner) and f"Exported: {exported}, on all 120" in run.printed
    assert "On 30 held-out training images" in (run.out / "report.md").read_text("utf-8")

    write_npz(run.data, n=120, y_test=[0] * 12)
    run(line)
    assert load_model(run.out).method == exported


def test_given_weights_are_exported_as_they_are_where_images_are_too_few_to_choose(run):
    torch.save(state := build_encoder("small", (4, 8)).state_dict(), run.out.with_name("start.pt"))
    run("p1 --methods BBYOL --weights", run.out.with_name("start.pt"))
    (member,) = torch.load(run.out / "model.pt")["members"]
    assert member["encoder"]["conv0.weight"].equal(state["conv0.weight"])
