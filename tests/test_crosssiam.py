import copy
import itertools

import pytest
import torch
from helpers import assert_same_value_and_gradient, cos, linear_byol
from torch import nn

import crosssiam
from byol import BYOL


def networks(k):
    def encoder():
        return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.ReLU())

    return [BYOL(encoder(), nn.Linear(6, 3), nn.Linear(3, 3)) for _ in range(k)]


def test_stratified_folds_balance_every_class_and_the_total():
    for k in (2, 3, 5, 7) * 5:
        n = int(torch.randint(k, 60, ()))
        labels = 3 * torch.randint(6, (n,))  # with gaps and rare classes
        folds = crosssiam.stratified_folds(labels, k)
        assert folds.shape == labels.shape and folds.min() >= 0 and folds.max() < k
        for chosen in (folds, *(folds[labels == label] for label in labels.unique())):
            sizes = chosen.bincount(minlength=k)
            assert sizes.max() - sizes.min() <= 1, f"uneven folds: {sizes.tolist()}"


def test_stratified_folds_are_random_and_follow_the_generator():
    a, b, c = (
        crosssiam.stratified_folds(torch.arange(60) % 3, 2, torch.Generator().manual_seed(seed))
        for seed in (1, 1, 2)
    )
    assert torch.equal(a, b), "one seed gave two answers"
    assert not torch.equal(a, c), "two seeds gave one answer"


def test_four_pair_loss_runs_from_minus_4_to_4_and_counts_every_pair():
    x, y = torch.tensor([[2.0, 0], [0, 3]]), torch.tensor([[0.0, 1], [1, 0]])
    for arguments, expected in (
        ((x, x, x, x), -4),
        ((x, x, -x, -x), 4),
        ((x, y, x, y), -2),
        ((x, y, y, x), -2),
        ((x, x, x, y), -2),
        ((x, y, x, x), -2),
    ):
        assert crosssiam.four_pair_loss(*arguments).item() == pytest.approx(expected, abs=1e-5)


def test_four_pair_loss_sends_no_gradient_to_the_targets():
    p1, p2, z1, z2 = (torch.randn(3, 4, requires_grad=True) for _ in range(4))
    crosssiam.four_pair_loss(p1, p2, z1, z2).backward()
    assert p1.grad.any() and p2.grad.any()
    assert all(z.grad is None or not z.grad.any() for z in (z1, z2)), "a gradient reached z"


@pytest.mark.parametrize("k", [2, 3, 5])
def test_parasiam_loss_is_summed_over_the_networks(k):
    model = crosssiam.ParaSiam([BYOL(nn.Identity(), nn.Identity(), nn.Identity())] * k)
    x = torch.randn(k, 3, 4)
    assert model.loss(x, x).item() == pytest.approx(-4 * k, abs=1e-4)


@pytest.mark.parametrize("method, expected", [("ParaSiam", -1), ("CrossSiam", 1)])
def test_parasiam_loss_uses_both_views_and_the_targets_of_its_class(method, expected):
    pair = [BYOL(nn.Identity(), nn.Identity(), nn.Identity()) for _ in range(2)]
    mirror = nn.Linear(2, 2, bias=False).requires_grad_(False)
    mirror.weight.copy_(-torch.eye(2))
    pair[1].target.append(mirror)  # target 0 agrees with each prediction, and target 1 opposes it
    x1, x2 = torch.tensor([[1.0, 0], [1, 0]]), torch.tensor([[0.0, 1], [0.5, 0.75**0.5]])
    x1, x2 = x1.chunk(2), x2.chunk(2)
    assert getattr(crosssiam, method)(pair).loss(x1, x2).item() == pytest.approx(expected, abs=1e-5)


def what_each_network_learns(model, x1, x2):
    model = copy.deepcopy(model)
    model.loss(x1, x2).backward()
    parts = [
        [p.grad for p in n.encoder.parameters()] + [*n.encoder.buffers()] for n in model.networks
    ]
    return [torch.cat([tensor.flatten().float() for tensor in part]) for part in parts]


@pytest.mark.parametrize("method", ["ParaSiam", "CrossSiam"])
@pytest.mark.parametrize("k", [2, 3])
def test_parasiam_loss_never_exposes_a_network_to_its_own_fold(method, k):
    model, x = getattr(crosssiam, method)(networks(k)), torch.randn(2, k, 4, 4)
    before = what_each_network_learns(model, *x)
    for i in range(k):
        changed = x.clone()
        changed[:, i] = torch.randn(2, 4, 4)
        after = what_each_network_learns(model, *changed)
        same = [torch.equal(a, b) for a, b in zip(before, after, strict=True)]
        assert same == [j == i for j in range(k)], f"fold {i} must reach all networks but {i}"


@pytest.mark.parametrize("shape", [(8, 4), (2, 4), (8, 3, 4), (3, 4, 4)])
def test_a_batch_whose_folds_are_not_held_apart_is_refused(shape):
    model, folds = crosssiam.ParaSiam(networks(2)), torch.randn(2, 4, 4)
    for views in (torch.randn(shape), folds), (folds, torch.randn(shape)):
        with pytest.raises(ValueError, match="a batch from each fold"):
            model.loss(*views)


def test_folds_may_be_a_list_and_differ_in_size():
    model, x = crosssiam.CrossSiam(networks(2)), torch.randn(2, 2, 4, 4)
    assert model.loss([*x[0]], [*x[1]]) == model.loss(*x)
    assert model.loss([x[0, 0], x[0, 1, :3]], [x[1, 0], x[1, 1, :3]]).isfinite()


def test_crosssiam_targets_come_from_the_network_that_holds_the_fold_out():
    signed = [BYOL(nn.Identity(), nn.Identity(), nn.Identity()) for _ in range(3)]
    for i, network in enumerate(signed):
        network.target.append(nn.ConstantPad1d((0, 1), i))  # appends the teacher's number
    folds = torch.tensor([[10.0], [11], [12]]).chunk(3)
    assert [z.tolist() for z in crosssiam.CrossSiam(signed).targets(folds)] == [
        [[11, 1], [12, 2]],
        [[10, 0], [12, 2]],
        [[10, 0], [11, 1]],
    ]


def test_crosssiam_targets_of_one_fold_do_not_depend_on_another():
    model, x = crosssiam.CrossSiam(networks(2)), torch.randn(3, 4, 4)
    first, second = model.targets([x[0], x[1]]), model.targets([x[2], x[1]])
    assert torch.equal(first[0], second[0]), "fold 0 leaked into network 0's targets"


@pytest.mark.parametrize("k", [1, 5])
def test_impossible_numbers_of_folds_are_refused(k):
    with pytest.raises(ValueError):
        crosssiam.stratified_folds(torch.zeros(4), k)


def test_membership_score_is_the_mean_cosine_and_leaves_the_network_alone():
    network = nn.BatchNorm1d(2)  # in eval mode it is the identity, and in train mode it is not
    x1 = torch.tensor([[1.0, 0], [2, 0], [0, 3]])
    x2 = torch.tensor([[5.0, 0], [0, 1], [0, -1]])
    scores = crosssiam.membership_score(network, iter([(x1, x2), (x1, x1)]))
    assert scores.tolist() == pytest.approx([1, 0.5, 0]) and not scores.requires_grad
    assert network.training and network.num_batches_tracked == 0


def test_the_printed_sign_would_train_the_same_encoder():
    ours = BYOL(nn.Linear(4, 6), nn.Linear(6, 3), nn.Linear(3, 3))
    printed, x = copy.deepcopy(ours), torch.randn(2, 5, 4)
    for weight in printed.predictor.parameters():
        weight.data *= -1
    for network, sign in (ours, 1), (printed, -1):
        sgd = torch.optim.SGD(network.parameters(), 0.1)
        for _ in range(5):
            sgd.zero_grad()
            p, z = [*map(network.predict, x)], [*map(network.target, x)]
            (sign * crosssiam.four_pair_loss(*p, *z)).backward()
            sgd.step()
    assert torch.allclose(ours.encoder.weight, printed.encoder.weight)
    assert not torch.allclose(ours.encoder.weight, ours.target[0].weight)


@pytest.mark.parametrize("method", ["ParaSiam", "CrossSiam"])
@pytest.mark.parametrize("k", [2, 3])
def test_parasiam_loss_against_a_loop_over_images(method, k):
    nets, x, total = [linear_byol() for _ in range(k)], torch.randn(2, 2 * k, 4), 0
    for i, image, a, b in itertools.product(range(k), range(2 * k), (0, 1), (0, 1)):
        if (fold := image // 2) != i:
            teacher = nets[fold if method == "CrossSiam" else i]
            total -= cos(nets[i].predict(x[a, image]), teacher.target(x[b, image])) / (2 * k - 2)
    fast = getattr(crosssiam, method)(nets).loss(*x.view(2, k, 2, 4))
    assert_same_value_and_gradient(fast, total, [net.encoder.weight for net in nets])


def test_validation_loss_is_the_online_networks_own_whatever_the_batches_and_the_target():
    (network,), (x1, x2) = networks(1), torch.randn(2, 10, 4)
    nn.init.normal_(network.target[1].weight)
    before = copy.deepcopy(network).eval()
    z = [before.projector(before.encoder(x)) for x in (x1, x2)]
    cosines = [cos(before.predictor(a[i]), b[i]) for a in z for b in z for i in range(10)]
    found = crosssiam.validation_loss(network, [(x1[:3], x2[:3]), (x1[3:], x2[3:])])
    assert found == pytest.approx(-sum(cosines).item() / 10, abs=1e-5)
    assert network.training and network.encoder[1].num_batches_tracked == 0


def test_validation_loss_can_take_another_networks_answers():
    (pupil, teacher), x = networks(2), torch.randn(300, 4)
    p, z = pupil.eval().predict(x), teacher.projector(teacher.eval().encoder(x))
    expected = crosssiam.four_pair_loss(p, p, z, z).item()
    assert crosssiam.validation_loss(pupil, [(x, x)], teacher) == pytest.approx(expected, abs=1e-5)
