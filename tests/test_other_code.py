"""The idea files, used from other code: an odd input gives the right value, or is refused."""

import copy
import sys

import pytest
import torch
from torch import nn

import byol
import crosssiam
import csghmc
import frechet
import ood
import simclr

LABELLED = ood.accuracy, ood.nll, ood.ece


def predictions(n=50):
    return (2 * torch.randn(n, 4)).log_softmax(dim=1), torch.randint(4, (n,))


def network():
    encoder = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6))
    return byol.BYOL(encoder, nn.Linear(6, 3), nn.Linear(3, 3), tau=0.5)


OBJECTIVES = {
    "BYOL": network,
    "SimCLR": lambda: simclr.SimCLR(nn.Linear(4, 6), nn.Linear(6, 3)),
    "CrossSiam": lambda: crosssiam.CrossSiam([network(), network()]),
}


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


def test_arrays_stand_in_for_tensors():
    logits, (x, y) = torch.randn(3, 9, 4), torch.randn(2, 20, 3)
    for function, *tensors in (
        *((function, logits) for function in (ood.marginalize, ood.mutual_information)),
        (ood.agreement, logits),
        (ood.entropy, logits.log_softmax(dim=2)),
        (ood.auroc, x[:, 0], y[:, :1]),
        (frechet.frechet_distance, x, y),
        (frechet.noise_floor, x, y),
        (frechet.sqrtm_psd, x.T @ x),
        (lambda labels: crosssiam.stratified_folds(labels, 2), torch.arange(9) % 3),
    ):
        torch.manual_seed(0)
        expected = function(*tensors)
        torch.manual_seed(0)
        torch.testing.assert_close(function(*(tensor.numpy() for tensor in tensors)), expected)


def test_other_shapes_that_would_give_a_wrong_number_are_refused():
    for function, *arguments in (
        (ood.auroc, torch.rand(5, 3), torch.rand(5, 3)),
        (ood.agreement, torch.rand(5, 3)),
        (crosssiam.stratified_folds, torch.eye(4), 2),
        (simclr.nt_xent, torch.rand(4, 3), torch.rand(2, 3)),
        (byol.regression_loss, torch.rand(4, 1, 3), torch.rand(4, 3)),
        (frechet.sqrtm_psd, torch.tensor([[2, 0], [0, 2]])),
    ):
        with pytest.raises(ValueError):
            function(*arguments)


@pytest.mark.parametrize("shape", [(4, 3, 1), (4, 3, 1, 1), (4, 3, 2, 2)])
def test_feature_maps_are_refused(shape):
    x = torch.randn(shape)
    for loss, count in (
        (byol.regression_loss, 2),
        (simclr.nt_xent, 2),
        (crosssiam.four_pair_loss, 4),
    ):
        with pytest.raises(ValueError, match=r"\[N, D\]"):
            loss(*[x] * count)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_weights_are_refused(dtype):
    model = network().to(dtype)
    model.loss(*torch.randn(2, 8, 4).to(dtype)).backward()
    for step in (model.after_step, csghmc.CSGHMC(model.parameters(), 0.1, 8, 4).step):
        with pytest.raises(ValueError, match="float32"):
            step()


@pytest.mark.parametrize("rule", ["sampler", "sgd"])
def test_a_group_that_is_added_in_mid_cycle_joins_that_cycle(rule):
    first, late = (torch.zeros(1, requires_grad=True) for _ in range(2))
    if rule == "sampler":
        optimizer = csghmc.CSGHMC([first], 0.4, 10**9, 4, beta=0, temperature=0)
    else:
        optimizer = csghmc.CyclicSGD([first], 0.2, 4)
    for k in range(5):
        if k == 3:
            optimizer.add_param_group({"params": [late], "lr": 2 * optimizer.defaults["lr"]})
        first.grad, late.grad = -torch.ones(1), -torch.ones(1)
        optimizer.step()
    assert first.item() == pytest.approx(0.2 + 0.17071 + 0.1 + 0.02929 + 0.2, abs=1e-4)
    assert late.item() == pytest.approx(2 * (0.02929 + 0.2), abs=1e-4)


@pytest.mark.skipif(sys.platform != "linux", reason="it names Linux's loopback interface")
@pytest.mark.parametrize("name", OBJECTIVES)
def test_an_objective_trains_inside_distributed_data_parallel(name, tmp_path, monkeypatch):
    model, x, synced = OBJECTIVES[name](), torch.randn(2, 8, 4), []

    def note_the_sync(_, bucket):
        synced.append(bucket.buffer().numel())
        (done := torch.futures.Future()).set_result(bucket.buffer())
        return done

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = torch.distributed.FileStore(str(tmp_path / "group"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        wrapped = nn.parallel.DistributedDataParallel(copy.deepcopy(model))
        wrapped.register_comm_hook(None, note_the_sync)
        (loss := wrapped(*x)).backward()
    finally:
        torch.distributed.destroy_process_group()
    assert loss == model.loss(*x)
    assert sum(synced) == sum(p.numel() for p in model.parameters() if p.requires_grad)


def test_folds_are_not_split_between_gpus():
    model = OBJECTIVES["CrossSiam"]()
    replica = model._replicate_for_data_parallel()
    replica.network0 = model.network0._replicate_for_data_parallel()
    with pytest.raises(ValueError, match="mix up the folds"):
        replica(*torch.randn(2, 8, 4))


def test_sample_yields_a_copy_at_each_cycles_end_and_can_go_on_later():
    model, views = network().eval(), torch.randn(9, 2, 8, 4)
    twin, losses = copy.deepcopy(model), []
    whole, parts = (csghmc.CSGHMC(m.parameters(), 0.1, 8, 4, temperature=0) for m in (model, twin))
    samples = []
    for encoder in csghmc.sample(model, whole, views, watch=losses.append):
        samples.append(encoder)
        model.eval()  # as a caller who evaluates it would
    assert [int(encoder[1].num_batches_tracked) for encoder in samples] == [8, 16]
    assert len(losses) == 9 and not samples[0].training
    again = [*csghmc.sample(twin, parts, views[:3]), *csghmc.sample(twin, parts, views[3:])]
    torch.testing.assert_close(*([e.state_dict() for e in found] for found in (samples, again)))


def test_sample_takes_any_optimiser_but_only_the_models_own():
    model, views = network(), torch.randn(4, 2, 8, 4)
    adam = torch.optim.Adam(model.parameters())
    assert len(list(csghmc.sample(model, adam, views, cycle_steps=2))) == 2
    with pytest.raises(ValueError, match="pass cycle_steps"):
        next(csghmc.sample(model, adam, views))
    with pytest.raises(ValueError, match="would never train"):
        next(csghmc.sample(network(), adam, views, cycle_steps=2))


def test_sample_speaks_up_when_it_would_not_sample():
    model, views = network(), torch.randn(8, 2, 8, 4)
    for K, said in (4, "before its noise begins"), (9, "less than a cycle"):
        with pytest.warns(UserWarning, match=said):
            list(csghmc.sample(model, csghmc.CSGHMC(model.parameters(), 0.1, 8, K), views))
    with pytest.raises(ValueError, match="whole number"):
        next(csghmc.sample(model, csghmc.CSGHMC(model.parameters(), 0.1, 8, 2.5), views))
    with pytest.raises(ValueError, match="share weights"):
        crosssiam.CrossSiam([model, model])


def test_marginalize_takes_a_list_of_members_but_not_their_probabilities():
    logits = torch.randn(3, 5, 4)
    assert ood.marginalize(list(logits)).equal(ood.marginalize(logits))
    for function in (ood.marginalize, ood.mutual_information):
        with pytest.raises(ValueError, match="take their log"):
            function(logits.softmax(dim=2))


def test_weights_that_would_not_train_and_a_diverged_chain_are_told():
    model, views = network(), torch.randn(5, 2, 8, 4)
    with pytest.raises(ValueError, match="would never train"):
        next(csghmc.sample(model, csghmc.CSGHMC(model.encoder.parameters(), 0.1, 8, 5), views))
    with pytest.raises(ValueError, match="diverged"):
        next(csghmc.sample(model, csghmc.CSGHMC(model.parameters(), 1e38, 8, 5), views))
    (model := network()).encoder.register_forward_hook(lambda _, x, z: z.detach())
    with pytest.warns(UserWarning, match="no gradient"):
        next(csghmc.sample(model, csghmc.CSGHMC(model.parameters(), 0.1, 8, 5), views))


def test_an_option_that_would_be_ignored_is_refused():
    sgd = csghmc.CyclicSGD(network().parameters(), 0.1, 8)
    torch.optim.lr_scheduler.LinearLR(sgd, 0.1)
    with pytest.raises(ValueError, match="no scheduler"):
        sgd.step()
    with pytest.raises(ValueError, match="weight decay"):
        csghmc.CSGHMC([{"params": network().parameters(), "weight_decay": 0.1}], 0.1, 8, 4)


def test_one_logit_and_a_product_of_covariances_are_refused():
    a, b = (torch.randn(9, 3).T.cov() for _ in range(2))
    for function, argument in (
        (ood.marginalize, torch.randn(2, 5, 1)),
        (ood.entropy, torch.zeros(5, 1)),
        (frechet.sqrtm_psd, a @ b),
        (frechet.sqrtm_psd, -a),
    ):
        with pytest.raises(ValueError):
            function(argument)


def test_nt_xent_is_the_same_inside_autocast():
    z = torch.randn(2, 8, 4)
    expected = simclr.nt_xent(*z, 0.01)
    with torch.autocast("cpu", torch.bfloat16):
        assert simclr.nt_xent(*z, 0.01).equal(expected)
