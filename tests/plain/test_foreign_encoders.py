"""Other people's encoders, loaders and labels get the right answer, or a message."""

import copy
from functools import partial
from types import MethodType

import numpy as np
import pytest
import torch
from helpers import flat, pictures
from torch import nn

import byol
import crosssiam
import csghmc
import frechet
import ood
import simclr
from ssl_harness import (
    build_encoder,
    embed,
    finetune,
    load_encoder,
    mlp,
    predict,
    probe,
    two_views,
    whiten,
)
from ssl_harness.errors import UserError

X, Y = map(torch.from_numpy, pictures(48))
both = pytest.mark.parametrize("fit", [finetune, probe])
objectives = pytest.mark.parametrize("objective", ["BYOL", "SimCLR"])


def network(*last):
    layers = nn.Conv2d(3, 6, 3), nn.BatchNorm2d(6), nn.ReLU(), nn.AdaptiveAvgPool2d(1)
    return nn.Sequential(*layers, nn.Flatten(), *last)


def model_of(encoder, objective="BYOL"):
    if objective == "SimCLR":
        return simclr.SimCLR(encoder, mlp(6, 8, 4), 0.1)
    return byol.BYOL(encoder, mlp(6, 8, 4), mlp(4, 8, 4))


def samples(model, views=None):
    sampler = csghmc.CSGHMC(model.parameters(), 0.1, 48, 2, explore=0)
    return [*csghmc.sample(model, sampler, views or two_views(X, 4))]


class Then(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@objectives
@pytest.mark.parametrize("part", ["", "0"])
@pytest.mark.parametrize(
    "wrap", [lambda f: lambda x: f(x).relu(), partial(torch.compile, backend="eager")]
)
def test_a_forward_that_still_runs_the_live_weights_is_refused(objective, part, wrap):
    encoder = network()
    layer = encoder.get_submodule(part)
    layer.forward = wrap(layer.forward)
    with pytest.raises(ValueError, match="runs the live weights"):
        samples(model_of(encoder, objective))
    for fit in finetune, probe:
        with pytest.raises(ValueError, match="runs the live weights"):
            fit(encoder, X, Y)


def test_a_replaced_forward_that_copies_well_is_taken():
    encoder = network(nn.Linear(6, 2))
    encoder[-1].forward = lambda x: x
    encoder[0].forward = MethodType(lambda self, x: nn.Conv2d.forward(self, x).relu(), encoder[0])
    first, last = samples(model_of(encoder))
    assert not embed(first, X).allclose(embed(last, X))
    assert predict(probe(last, X, Y, epochs=1), X).shape == (48, 3)


@pytest.mark.parametrize("mode", ["eval", "train"])
def test_a_frozen_batchnorm_keeps_the_mode_that_it_was_given(mode):
    encoder = network()
    encoder[1].requires_grad_(False).train(mode == "train")
    before = copy.deepcopy(encoder[1].state_dict())
    tuned = finetune(encoder, X, Y, epochs=1)[0].net
    for trained in tuned, samples(model_of(encoder))[-1]:
        assert trained[1].running_mean.equal(before["running_mean"]) == (mode == "eval")
        assert trained[1].weight.equal(before["weight"])


def test_a_wholly_frozen_encoder_keeps_its_features_and_sampling_it_warns():
    encoder = network().requires_grad_(False).eval()
    assert embed(finetune(encoder, X, Y, epochs=1)[0], X).equal(embed(encoder, X))
    with pytest.warns(UserWarning, match="every sample has the same weights"):
        samples(model_of(encoder))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_training_does_not_depend_on_the_callers_gradient_mode(mode):
    def results(model, x, y):
        torch.manual_seed(0)
        encoder = samples(model, two_views(x, 2))[-1]
        return [predict(fit(encoder, x, y, epochs=1), x) for fit in (finetune, probe)]

    model = model_of(network())
    expected = results(copy.deepcopy(model), X, Y)
    with mode():
        found = results(model, X.clone(), Y.clone())
        assert not torch.is_grad_enabled()
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("output", [lambda z: z[:, None].repeat(1, 5, 1), lambda z: {"pooled": z}])
def test_tokens_and_output_objects_are_refused_by_their_form(output):
    encoder = network(Then(output))
    for call in (
        lambda: finetune(encoder, X, Y),
        lambda: embed(encoder, X),
    ):
        with pytest.raises(ValueError, match=r"\[N, D\].* Wrap"):
            call()


def test_features_are_not_scored_as_logits():
    with pytest.raises(ValueError, match="expected a classifier"):
        predict(build_encoder("small", (4, 8)), X)


def test_whitening_refuses_a_stride_that_would_skip_pixels():
    with pytest.raises(ValueError, match="skip pixels"):
        whiten(nn.Conv2d(3, 16, 8, 8), X)
    whiten(conv := nn.Conv2d(3, 16, 4, 4), X)
    assert conv.weight.abs().sum(dim=(0, 1)).all()


@both
def test_numpys_integers_are_seeds_too(fit):
    encoder = network()
    found = [predict(fit(encoder, X, Y, epochs=1, seed=s), X) for s in (1, np.int64(1), 2)]
    assert found[0].equal(found[1]) and not found[0].equal(found[2])
    assert next(iter(two_views(X, seed=np.int64(1))))[0].equal(next(iter(two_views(X, seed=1)))[0])


@pytest.mark.parametrize("metric", [ood.accuracy, ood.nll, ood.ece])
@pytest.mark.parametrize("shift", [1, -1])
def test_every_metric_refuses_labels_outside_the_classes(metric, shift):
    with pytest.raises(ValueError, match="between 0 and 2"):
        metric((9 * torch.eye(3)[Y]).log_softmax(dim=1), Y + shift)


@pytest.mark.parametrize("index", [range(100, 148), range(47, -1, -1)])
def test_pandas_is_read_in_the_order_of_its_rows(index):
    pd = pytest.importorskip("pandas")
    log_probs, encoder = torch.randn(48, 3).log_softmax(dim=1), network()

    def results(y, score, table):
        torch.manual_seed(0)
        yield from (ood.accuracy(table, y), ood.nll(table, y), ood.auroc(score[:9], score[9:]))
        yield round(frechet.frechet_distance(table[:9], table[9:]), 9)
        yield crosssiam.stratified_folds(y, 2).tolist()
        yield predict(probe(encoder, X, y, epochs=1), X).tolist()

    table = pd.DataFrame(log_probs.numpy(), index)
    found = results(pd.Series(Y.numpy(), index), table[0], table)
    assert [*found] == [*results(Y, log_probs[:, 0], log_probs)]


def test_a_numbered_resnet_loads_without_a_max_pool_and_the_stem_is_named(tmp_path, capsys):
    resnet, path = build_encoder("resnet18-cifar").eval(), tmp_path / "resnet.pt"
    torch.save(nn.Sequential(*resnet).state_dict(), path)
    assert embed(load_encoder(path), X).allclose(embed(resnet, X), atol=1e-5)
    assert "a 3x3 stem of stride 1, with no max-pool" in capsys.readouterr().out
    resnet.conv1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False)
    torch.save(nn.Sequential(*resnet).state_dict(), path)
    with pytest.raises(UserError, match="7x7 stem with no max-pool"):
        load_encoder(path)


@pytest.mark.filterwarnings("ignore:.*jit")
@pytest.mark.parametrize(
    "build",
    [
        lambda: torch.jit.script(network()),
        lambda: nn.Sequential(nn.LazyConv2d(3, 1), network()),
        lambda: nn.Sequential(Then(lambda x: x.clone().requires_grad_()), network()),
    ],
)
def test_unusual_encoders_that_copy_well_pass_the_checks(build):
    assert len(samples(model_of(build(), "SimCLR"))) == 2
    assert predict(probe(build(), X, Y, epochs=1), X).shape == (48, 3)


class Fresh(nn.Linear):
    """Autocast caches the weights that need a gradient, and so not the detached ones."""

    def forward(self, x):
        found = super().forward(x)
        assert found.equal(nn.functional.linear(x, self.weight.detach(), self.bias.detach()))
        return found


def test_training_in_the_callers_autocast_does_not_reuse_its_first_weights():
    encoder, heads = network(Fresh(6, 6)), []
    for cache_enabled in True, False:
        with torch.autocast("cpu", torch.bfloat16, cache_enabled=cache_enabled):
            samples(model_of(copy.deepcopy(encoder)))
            finetune(encoder, X, Y, epochs=2)
            heads.append(flat(probe(encoder, X, Y, epochs=2)))
    assert torch.equal(*heads)


@pytest.mark.parametrize("head", ["projector", "predictor"])
@pytest.mark.parametrize("folds", [None, torch.arange(48) % 2])
def test_a_frozen_head_keeps_its_statistics(head, folds):
    model = model_of(network())
    norm = getattr(model, head).requires_grad_(False).eval()[1]
    whole = model if folds is None else crosssiam.CrossSiam([model, copy.deepcopy(model)])
    samples(whole, two_views(X, 4, folds=folds))
    assert not norm.running_mean.any()
    assert model.encoder[1].running_mean.any() and model.target[0][1].running_mean.any()


@pytest.mark.parametrize("metric", [ood.accuracy, ood.nll, ood.ece])
def test_every_metric_takes_unsigned_labels_and_refuses_nan(metric):
    log_probs = torch.randn(48, 3).log_softmax(dim=1)
    assert metric(log_probs, Y.numpy().astype("u2")) == metric(log_probs, Y)
    log_probs[5] = torch.nan
    with pytest.raises(ValueError):
        metric(log_probs, Y)


def test_folds_are_not_dealt_to_the_columns_of_a_table():
    pd = pytest.importorskip("pandas")
    with pytest.raises(ValueError, match=r"not \[48, 3\]"):
        crosssiam.stratified_folds(pd.get_dummies(Y.numpy()), 2)
    assert len(crosssiam.stratified_folds(pd.Series(Y.numpy(), dtype=object), 2)) == 48


def test_the_target_of_a_frozen_backbone_stays_that_backbone():
    model = model_of(nn.Sequential(network().requires_grad_(False).eval(), nn.Linear(6, 6)))
    samples(model.eval())
    assert embed(model.target[0][0], X).equal(embed(model.encoder[0], X))
    assert model.target[1][1].running_mean.any()


def test_an_encoder_with_normalised_weights_trains():
    encoder = network()
    nn.utils.parametrizations.spectral_norm(encoder[0])
    assert predict(finetune(samples(model_of(encoder))[-1], X, Y, epochs=1), X).shape == (48, 3)


def test_a_model_that_keeps_its_target_in_eval_mode_is_heeded():
    model = model_of(network())
    model.target.eval().train = lambda mode: None
    samples(model)
    assert not model.target[0][1].running_mean.any()


def test_a_backbone_that_is_loaded_and_frozen_later_reaches_the_target():
    model, trained = model_of(nn.Sequential(network(), nn.Linear(6, 6))), network()
    trained(torch.randn(8, 3, 8, 8))
    model.encoder[0].load_state_dict(trained.state_dict())
    model.encoder[0].requires_grad_(False).eval()
    samples(model)
    assert embed(model.target[0][0], X).equal(embed(trained, X))


def test_a_batchnorm_that_is_left_training_in_a_frozen_trunk_goes_on():
    encoder = nn.Sequential(network().requires_grad_(False).eval(), nn.Linear(6, 6))
    encoder[0][1].train()
    for trained in finetune(encoder, X, Y, epochs=1)[0].net, samples(model_of(encoder))[-1]:
        assert trained[0][1].running_mean.any()


def test_networks_that_share_their_storage_are_refused():
    first, second = model_of(network()), model_of(network())
    second.load_state_dict(first.state_dict(), assign=True)
    with pytest.raises(ValueError, match="share weights"):
        samples(crosssiam.ParaSiam([first, second]), two_views(X, 4, folds=Y % 2))


def test_a_batchnorm_without_weights_stays_frozen_with_its_trunk():
    trunk = network(nn.BatchNorm1d(6, affine=False).eval()).requires_grad_(False)
    encoder = nn.Sequential(trunk, nn.Linear(6, 6))
    for trained in finetune(encoder, X, Y, epochs=1)[0].net, samples(model_of(encoder))[-1]:
        assert not trained[0][-1].running_mean.any()


def test_evaluation_is_never_rounded_to_tf32():
    seen, before = [], torch.backends.cudnn.conv.fp32_precision
    embed(network(Then(lambda z: seen.append(torch.backends.cudnn.conv.fp32_precision) or z)), X)
    assert seen == ["ieee"] and torch.backends.cudnn.conv.fp32_precision == before
