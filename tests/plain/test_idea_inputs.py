"""What all the idea files share: an odd input gives the right value, or is refused."""

import copy
import sys

import pytest
import torch
from helpers import normed_byol
from torch import nn

import byol
import crosssiam
import frechet
import ood
import simclr

OBJECTIVES = {
    "BYOL": normed_byol,
    "SimCLR": lambda: simclr.SimCLR(nn.Linear(4, 6), nn.Linear(6, 3)),
    "CrossSiam": lambda: crosssiam.CrossSiam([normed_byol(), normed_byol()]),
}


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


@pytest.mark.skipif(sys.platform != "linux", reason="it names Linux's loopback interface")
@pytest.mark.parametrize("name", OBJECTIVES)
def test_an_objective_trains_inside_distributed_data_parallel(name, tmp_path, monkeypatch):
    model, x, synced = OBJECTIVES[name](), torch.randn(2, 8, 4), []
    x = x.view(2, 2, 4, 4) if name == "CrossSiam" else x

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
