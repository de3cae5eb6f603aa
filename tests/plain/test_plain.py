"""The plain interface: any module, any ordinary form of images, and never a quiet wrong answer."""

import copy

import numpy as np
import pytest
import torch
from helpers import CPU, pictures, values, write_folder, write_npz
from torch import nn

import byol
import crosssiam
import csghmc
import ood
from ssl_harness import (
    build_encoder,
    embed,
    finetune,
    finetuning,
    load_encoder,
    load_images,
    load_unlabelled,
    mlp,
    predict,
    probe,
    two_views,
)
from ssl_harness.errors import UserError
from ssl_harness.health import spread
from ssl_harness.inputs import as_pixels

X, Y = map(torch.from_numpy, pictures(48))
QUICKLY = {"epochs": 2, "min_steps": 2}
both = pytest.mark.parametrize("fit", [finetune, probe])


class Homemade(nn.Module):
    """As people write them: dropout, and a .view that needs the plain layout."""

    def __init__(self):
        super().__init__()
        self.conv, self.bn, self.drop = nn.Conv2d(3, 4, 3, 2), nn.BatchNorm2d(4), nn.Dropout(0.1)

    def forward(self, x):
        return self.drop(self.bn(self.conv(x)).relu()).view(len(x), -1)


def pooled(*last):
    return nn.Sequential(nn.Conv2d(3, 6, 3), nn.BatchNorm2d(6), nn.AdaptiveAvgPool2d(1), *last)


ENCODERS = {
    "ours": lambda: build_encoder("small", (4, 8)),
    "homemade": Homemade,
    "not flattened": pooled,
    "float64": lambda: pooled().double(),
    "bfloat16": lambda: pooled().bfloat16(),
    "no weights": nn.Flatten,
}


@both
@pytest.mark.parametrize("kind", ENCODERS)
def test_any_encoder_learns_and_is_left_as_it_was(fit, kind, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    encoder = ENCODERS[kind]()
    before, random = copy.deepcopy(encoder.state_dict()), torch.get_rng_state()
    classifier = fit(encoder, X, Y, lr=0.1 if kind == "ours" else 0.02)
    assert ood.accuracy(predict(classifier, X), Y) > 0.9
    assert embed(encoder, X).dtype == torch.float32
    torch.testing.assert_close(encoder.state_dict(), before, rtol=0, atol=0)
    assert encoder.training and torch.get_rng_state().equal(random)
    assert not list(tmp_path.iterdir())


def test_a_probe_moves_no_weight_or_statistic_and_fine_tuning_moves_them():
    encoder = Homemade()
    features = embed(encoder, X)
    assert embed(probe(encoder, X, Y, **QUICKLY)[0], X).equal(features)
    assert not embed(finetune(encoder, X, Y, **QUICKLY)[0], X).allclose(features)


def test_encoding_ignores_the_batch_and_returns_every_row():
    encoder = Homemade()
    alone = torch.cat([embed(encoder, image[None]) for image in X[:8]])
    torch.testing.assert_close(embed(encoder, X[:8]), alone)
    assert len(embed(encoder, X.repeat(86, 1, 1, 1)[:4097])) == 4097


def test_images_in_any_ordinary_form():
    first = X.permute(0, 3, 1, 2)
    forms = X.numpy(), list(X.numpy()), first, X / 255, first.numpy() / 255, X.float(), X.long()
    for form in (*forms, (X / 255).half(), X.flip(0).numpy()[::-1]):
        assert as_pixels(form).equal(X)
    with pytest.warns(UserWarning, match="are black"):  # as floats that were cast carelessly
        as_pixels((X / 150).byte())
    gray = X[..., :1].expand(-1, -1, -1, 3)
    for form in (X[..., 0], X[..., :1], first[:, :1]):
        assert as_pixels(form).equal(gray)


@pytest.mark.parametrize(
    "images, cause",
    [
        ((X / 255 - 0.5) / 0.25, "before any normalising"),
        (X / 127.5 - 1, "before any normalising"),
        (X / 100, "before any normalising"),
        (X.int() * 257, "from 0 to 255"),
        (X * torch.nan, "nan"),
        (X[0], "For one image"),
        (X[0].permute(2, 0, 1), "For one image"),
        (X[:, :6], "square"),
        (X.flatten(1), "N x H x W"),
        (X[:0], "batch"),
        (["a.png", "b.png"], "array of numbers"),
    ],
)
def test_other_images_are_refused_everywhere(images, cause):
    encoder = pooled()
    for call in (two_views, lambda x: embed(encoder, x), lambda x: predict(encoder, x)):
        with pytest.raises(ValueError, match=cause):
            call(images)
    for fit in (finetune, probe):
        with pytest.raises(ValueError, match=cause):
            fit(encoder, images, Y)


@both
def test_labels_are_converted_or_refused(fit):
    encoder = Homemade()
    expected = predict(fit(encoder, X, Y, **QUICKLY), X)
    for form in (Y.numpy(), Y[:, None], Y.byte(), Y.float(), Y.tolist(), torch.eye(3)[Y]):
        assert predict(fit(encoder, X.numpy() / 255, form, **QUICKLY), X).equal(expected)
    for form in (Y[1:], Y - 1, Y / 2, torch.ones(48, 3), 0 * Y, np.array(list("abc"))[Y]):
        with pytest.raises(ValueError, match="label"):
            fit(encoder, X, form)
    with pytest.raises(ValueError, match="largest label"):
        fit(encoder, X, Y, classes=2)


@pytest.mark.parametrize(
    "bad", [{"labels": 10}, {"schedule": "cos"}, {"epochs": 0}, {"precision": "half"}]
)
def test_settings_out_of_range_are_refused(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        finetune(pooled(), X, Y, **bad)


@both
def test_feature_maps_and_images_of_another_size_are_refused(fit):
    with pytest.raises(ValueError, match="one row"):
        fit(nn.Conv2d(3, 4, 3), X, Y)
    with pytest.raises(ValueError, match="pass its .encoder"):
        fit(byol.BYOL(pooled(), nn.Flatten(), nn.Identity()), X, Y)
    with pytest.raises(ValueError, match="8 pixels a side, not 12"):
        predict(fit(pooled(), X, Y, **QUICKLY), pictures(4, 12)[0])


def test_a_diverged_network_gives_no_predictions():
    encoder = pooled()
    nn.init.constant_(encoder[0].weight, torch.nan)
    with pytest.raises(UserError, match="diverged"):
        embed(encoder, X)


def test_fine_tuning_keeps_the_epoch_with_the_best_held_out_loss(monkeypatch):
    margins, states = iter([1, 2, 5, 3, 1, 4]), []
    right = torch.eye(3)[Y[finetuning.labelled_subset(Y, 1, 0.1, 0)[1]]]
    monkeypatch.setattr(finetuning, "predict", lambda *_: right * next(margins))
    classifier = finetune(Homemade(), X, Y, epochs=6, save=states.append)
    assert [classifier[1].weight.equal(s["model"]["1.weight"]) for s in states].index(True) == 2


def test_fine_tuning_goes_on_from_a_saved_state_with_the_same_dropout():
    encoder, states = Homemade(), []
    whole = finetune(encoder, X, Y, epochs=3, holdout=0, save=states.append)
    resumed = finetune(encoder, X, Y, epochs=3, holdout=0, state=states[0])
    assert predict(resumed, X).equal(predict(whole, X))


def test_labelled_subsets_are_nested_and_miss_no_class():
    y = torch.tensor([0] * 200 + [1] * 40 + [2])[torch.randperm(241)]
    fit, held = (part.tolist() for part in finetuning.labelled_subset(y, 0.1, 0.1, 0))
    assert not set(fit) & set(held)
    assert y[fit + held].bincount().tolist() == [20, 4, 1] and set(y[fit].tolist()) == {0, 1, 2}
    assert set(fit + held) < set(torch.cat(finetuning.labelled_subset(y, 0.25, 0.1, 0)).tolist())


def test_spread_is_1_for_healthy_vectors_and_0_for_constant_ones():
    assert spread(torch.randn(2000, 64)) == pytest.approx(1, abs=0.01)
    assert spread(torch.ones(2000, 64)) < 1e-5


def test_a_model_with_folds_refuses_views_without_them():
    model = crosssiam.CrossSiam([byol.BYOL(Homemade(), mlp(36, 8, 4), mlp(4, 8, 4)) for _ in "ab"])
    optimizer = csghmc.CyclicSGD(model.parameters(), 0.01, 1)
    for folds in (None, Y):
        with pytest.raises(ValueError, match="views of 2 folds"):
            next(csghmc.sample(model, optimizer, [*two_views(X, folds=folds)]))
    assert len(next(csghmc.sample(model, optimizer, two_views(X, folds=Y % 2)))) == 2
    with pytest.raises(ValueError, match="two in each"):
        two_views(X, folds=Y + 1)


def test_the_plain_functions_give_the_commands_numbers(run):
    rows = run("p1 --methods BBYOL --finetune-lr 0.1 --probe-lr 0.05")
    train, test = load_images(run.data)
    encoder = load_encoder(run.out / "encoder.pt").place(CPU)
    settings = {"epochs": 1, "lr": 0.1, "min_steps": 3, "batch_size": 40, "holdout": 0}
    classifier = finetune(encoder, train.x, train.y, **settings)
    log_probs = ood.marginalize(predict(classifier, test.x).double()[None])
    assert [ood.nll(log_probs, test.y)] == values(rows, method="BBYOL", metric="nll")


def test_images_load_with_and_without_labels(tmp_path):
    train, test = load_images(write_npz(tmp_path / "toy.npz"), size=12)
    assert (train.x.shape, test.y.tolist()) == ((48, 12, 12, 3), [0, 1, 2] * 4)
    assert load_unlabelled(tmp_path / "toy.npz", 12, ood=True).x.equal(test.x)
    write_folder(tmp_path / "flat", ["a.png", "b.png"])
    assert len(load_unlabelled(tmp_path / "flat").x) == 2
    with pytest.raises(UserError, match="has no labels"):
        load_images(tmp_path / "flat")


def test_a_saved_encoder_can_be_sliced(tmp_path):
    torch.save(build_encoder("small", (4, 8)).state_dict(), tmp_path / "encoder.pt")
    encoder, x = load_encoder(tmp_path / "encoder.pt"), torch.randn(2, 3, 8, 8)
    assert encoder[:-1](x).shape == (2, 8, 2, 2) and encoder[0] is encoder.conv0
    assert encoder[2:](encoder[:2](x)).equal(encoder(x))


def test_messages_name_arguments_and_not_flags(tmp_path, capsys):
    load_images(write_npz(tmp_path / "toy.npz"), limit=12)
    write_folder(tmp_path / "flat", ["a.png", "b.png"])
    said = capsys.readouterr().out
    for source, size in (tmp_path / "flat", 0), (tmp_path / "toy.npz", 10**6), ("imagenet10", 0):
        with pytest.raises(UserError) as refusal:
            load_images(source, size)
        said += str(refusal.value)
    assert "limit=0 uses all" in said and "load_unlabelled" in said and "--" not in said
