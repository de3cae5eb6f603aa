"""The checks of byol.py, simclr.py and crosssiam.py. Each is given the module, and an exam."""

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .exam import Exam, _image_network, network, weights_of

SHAPES = (5, 3), (2, 7), (1, 4)


def regression_loss(byol: Any, exam: Exam) -> None:
    exam.hint = "Eq. 6: each row gives 2 - 2 cos(p, z), and no gradient reaches z."
    for (n, d), scale in zip(SHAPES, (1, 0.2, 1e3), strict=True):
        p, z = (exam.randn(n, d, scale=scale).requires_grad_() for _ in range(2))
        what = f"random p and z of shape [{n}, {d}] and scale {scale:g}"
        exam.same(what, losses := exam.call(byol.regression_loss, p, z))
        exam.same_gradients("the losses", scale * losses @ exam.randn(n), {"p": p, "z": z}.items())
    exam.same(
        "equal and opposite rows",
        byol.regression_loss(torch.eye(2), torch.tensor([[3.0, 0], [0, -2]])),
    )
    exam._edge_cases("Compare half-precision rows in float32, and never divide by a length of 0.")
    for dtype in torch.float16, torch.bfloat16:
        p, z = exam.randn(2, 4, 6, scale=300).to(dtype)
        exam.same(f"{dtype} rows", byol.regression_loss(p, z))
    for dtype in torch.float16, torch.float32:
        rows = torch.tensor([[0, 0, 0], [1, 2, 3]], dtype=dtype)
        exam.finite("a row of zeros", byol.regression_loss(rows, rows.flip(0)))
    exam._on_a_gpu(byol.regression_loss, *exam.randn(2, 4, 3))


def ema_update(byol: Any, exam: Exam) -> None:
    pairs = []
    for tau, is_frozen in (0.9, True), (0.996, False), (0.3, True), (0.0, True), (1.0, False):
        exam.hint = "Line 17: xi <- tau xi + (1 - tau) theta, in place, for every parameter."
        target, online = (
            exam.scrambled(nn.Sequential(network(3, 4, batch_norm=True), nn.Linear(4, 2)))
            for _ in range(2)
        )
        target.requires_grad_(not is_frozen)
        online[1].requires_grad_(not is_frozen)
        online(exam.randn(5, 3))  # so that the two differ in their BatchNorm statistics
        held = nn.ParameterList(target.parameters())
        for count in "one update", "two updates":
            before = weights_of(held)
            byol.ema_update(target, online, tau)
            if tau < 1 and count == "one update":
                exam.has_moved("the target's weights", before, weights_of(held))
            exam.same(f"the target's weights after {count} at tau = {tau}", weights_of(held), 1e-5)
        exam.same("the online weights, which must not move", weights_of(online))
        exam.scrambled(online)
        exam.same("the target's weights, after only the online ones changed", weights_of(target))
        pairs.append((target, online))
    exam._edge_cases("Running statistics are not parameters: each network gathers its own.")
    for pair in pairs:
        for name, module in zip(("target", "online"), pair, strict=True):
            statistics = torch.cat([*map(torch.flatten, module.buffers())])
            exam.same(f"the {name} network's BatchNorm statistics", statistics)
    exam.hint = "At tau = 0 the target becomes a copy."
    byol.ema_update(target, online, 0.0)
    exam.same("the target's weights after an update at tau = 0", weights_of(target))
    exam._on_a_gpu(byol.ema_update, *pairs[0], 0.9)


def small_byol(exam: Exam, byol: Any, batch_norm: bool = False) -> Any:
    parts = network(4, 6, batch_norm=batch_norm), network(6, 3), nn.Linear(3, 3)
    return exam.scrambled(byol.BYOL(*parts, 0.9))


def _image_byol(exam: Exam, byol: Any) -> Any:
    return exam.scrambled(byol.BYOL(_image_network(6), network(6, 3), nn.Linear(3, 3), 0.9))


def _check_elsewhere(exam: Exam, model: Any, *batch: int) -> None:
    """The loss of a model whose encoders take images, on the CPU and on a GPU."""
    x1, x2 = exam.randn(2, *batch, 2, 3, 3)
    exam._on_images("the loss", lambda: model.loss(x1, x2))
    exam._on_a_gpu(type(model).loss, model, x1, x2)


def check_loss(exam: Exam, model: Any, what: str, *batch: int) -> None:
    """The value and the gradients of a model's loss, which must change nothing else."""
    x1, x2 = exam.randn(2, *batch, 4)
    exam.same(what, loss := exam.call(model.loss, x1, x2))
    exam.same_gradients("the loss", loss, model.named_parameters())
    exam.same("the weights, which computing a loss must not move", weights_of(model))
    modes = [part.training for part in model.modules()]
    exam.expect(all(modes), "the model to stay in training mode", "a part is in eval mode")


def byol_loss(byol: Any, exam: Exam) -> None:
    exam.hint = (
        "Eq. 6 and lines 5-7: each view's prediction meets the target's output for the other "
        "view. Add the two directions, and average over the batch."
    )
    for n in 5, 2, 1:
        check_loss(exam, small_byol(exam, byol), f"the loss of a batch of {n}", n)
    check_batch_norm(exam, small_byol(exam, byol, batch_norm=True), 6)
    exam._edge_cases()
    _check_elsewhere(exam, _image_byol(exam, byol), 4)


def check_batch_norm(exam: Exam, model: Any, *batch: int) -> None:
    model.loss(*exam.randn(2, *batch, 4))
    for name, layer in model.named_modules():
        if isinstance(layer, nn.BatchNorm1d):
            expected = f"{name} to run in training mode, and gather statistics"
            exam.expect(layer.num_batches_tracked, expected, "it gathered none")


def nt_xent(simclr: Any, exam: Exam) -> None:
    exam.hint = (
        "Print your scores and each anchor's loss for two images, and compare them by hand with "
        "-log(exp(s_ij / t) / sum of exp(s_ik / t) over k != i)."
    )
    views = torch.arange(24.0).view(2, 4, 3).sin()
    losses = (simclr.nt_xent(*z, 0.5) for z in (views, views[:, [1, 2, 0, 3]]))
    as_given, shuffled = (torch.as_tensor(0.0 if loss is None else loss).sum() for loss in losses)
    if abs(as_given - shuffled) > 1e-3:
        exam.hint = (
            "Your loss also changes when the images are shuffled, so some anchors get the wrong "
            "partner. With both views stacked, in which rows do the two views of image 0 lie?"
        )
    for (n, d), t, scale in zip(
        [*SHAPES, (9, 2)], (0.5, 0.1, 0.3, 4), (1, 0.2, 1, 1e3), strict=True
    ):
        z1, z2 = (exam.randn(n, d, scale=scale).requires_grad_() for _ in range(2))
        what = f"random views of shape [{n}, {d}] and scale {scale:g}, at t = {t}"
        exam.same(what, loss := exam.call(simclr.nt_xent, z1, z2, t))
        exam.same_gradients("the loss", scale * loss, {"z1": z1, "z2": z2}.items())
    exam.same("the default temperature", simclr.nt_xent(*exam.randn(2, 4, 3)))
    exam.same("a batch of equal images", simclr.nt_xent(torch.ones(3, 4), torch.ones(3, 4), 0.5))
    exam._edge_cases("exp(s / t) overflows at a low t: stay in logs, and leave k = i out entirely.")
    for t in 0.01, 0.002:
        exam.same(f"t = {t}", simclr.nt_xent(*exam.randn(2, 4, 3), t), 1e-3)
        exam.same(
            f"opposite views at t = {t}",
            simclr.nt_xent(torch.eye(3)[:1], -torch.eye(3)[:1], t),
            1e-3,
        )
    exam.hint = "Compare half-precision rows in float32, and never divide by a length of 0."
    for dtype in torch.float16, torch.bfloat16:
        exam.same(f"{dtype} rows", simclr.nt_xent(*exam.randn(2, 4, 6, scale=300).to(dtype), 0.1))
    for dtype in torch.float16, torch.float32:
        rows = torch.tensor([[0, 0, 0], [1, 2, 3]], dtype=dtype)
        exam.finite("a row of zeros", simclr.nt_xent(rows, rows, 0.1))
    exam._on_a_gpu(simclr.nt_xent, *exam.randn(2, 4, 3))


def simclr_loss(simclr: Any, exam: Exam) -> None:
    exam.hint = "Both views pass through the encoder and the projector, at the model's own t."
    for n, t in (5, 0.5), (2, 0.07):
        model = exam.scrambled(simclr.SimCLR(network(4, 6), network(6, 3), t))
        check_loss(exam, model, f"the loss of a batch of {n} at t = {t}", n)
    exam._edge_cases()
    _check_elsewhere(exam, exam.scrambled(simclr.SimCLR(_image_network(6), network(6, 3), 0.5)), 4)


def _check_even(exam: Exam, labels: Tensor, folds: Tensor, k: int) -> None:
    """These faults depend on the student's own shuffle, so they are told apart here."""
    shown = f"The labels {labels.tolist()} got the folds {folds.tolist()}."
    for label in labels.unique().tolist():
        sizes = folds[labels == label].bincount(minlength=k)
        exam.hint = f"{shown} Are a class's images dealt one after another, like cards?"
        is_even = sizes.max() - sizes.min() <= 1
        exam.expect(is_even, f"even folds of class {label}", f"their sizes are {sizes.tolist()}")
    sizes = folds.bincount(minlength=k)
    exam.hint = (
        f"{shown} Each class is even, but their spare images pile up in one fold. That happens if "
        "every class starts dealing afresh. At which fold should the next class start?"
    )
    exam.expect(sizes.max() - sizes.min() <= 1, "even folds", f"their sizes are {sizes.tolist()}")


def stratified_folds(crosssiam: Any, exam: Exam) -> None:
    def deal(labels: Tensor, k: int, seed: int) -> Tensor:
        generator = torch.Generator().manual_seed(seed)
        return exam.call(crosssiam.stratified_folds, labels, k, generator)

    exam.hint = "Give each image the number of its fold, in the order in which the labels came."
    labels = torch.tensor([0, 0, 0, 1, 1, 1, 2, 2, 2, 3, 3, 3])  # few enough to follow by eye
    cases = [(2, labels)]
    for k, n in [(k, exam.random.randrange(k, 50)) for k in (2, 3, 5, 7) * 6] + [(4, 4), (2, 2)]:
        cases.append((k, 3 * exam.randint(exam.random.randint(1, 7), n)))  # with gaps, rare classes
    for k, labels in cases:
        n = len(labels)
        folds = deal(labels, k, n)
        is_folds = (
            isinstance(folds, Tensor) and folds.shape == (n,) and not folds.is_floating_point()
        )
        exam.expect(is_folds, f"a tensor of {n} whole numbers", f"got {folds!r}")
        in_range = {*folds.tolist()} <= {*range(k)}
        exam.expect(in_range, f"only the folds 0 to {k - 1}", f"got {folds.tolist()}")
        _check_even(exam, labels, folds.long(), k)

    exam.hint = "Shuffle the images within each class, with the generator that you are given."
    for labels in torch.arange(18) % 3, torch.arange(18) // 6:
        deals = torch.stack([deal(labels, 3, seed) for seed in range(100)])
        exam.expect(
            deal(labels, 3, 0).equal(deals[0]), "one seed to give one answer", "it gave two"
        )
        together = (deals[:, :, None] == deals[:, None]).float().mean(dim=0) - torch.eye(18) / 2
        i, j = divmod(int((together - 0.5).abs().argmax()), 18)
        came = f"images {i} and {j} share one in {together[i, j]:.0%} of 100 deals"
        exam.expect(0 < together[i, j] < 0.9, "any two images to share a fold now and then", came)
    unseeded = {tuple(crosssiam.stratified_folds(labels, 3).tolist()) for _ in range(3)}
    exam.expect(len(unseeded) > 1, "a new deal each time without a generator", "got the same")
    exam._edge_cases("Its docstring says which values of k are refused.")
    sizes = deal(labels, 18, 0).long().bincount()
    exam.expect(sizes.tolist() == [1] * 18, "one image a fold at k = n", f"got {sizes.tolist()}")
    for k in 1, 0, 19:
        exam.refuses(f"k = {k} with 18 images", crosssiam.stratified_folds, labels, k)
    exam._on_a_gpu(lambda y: crosssiam.stratified_folds(y, 3).tolist(), labels)


def four_pair_loss(crosssiam: Any, exam: Exam) -> None:
    exam.hint = (
        "Section 3.1: minus the sum of all four cos(p_a, z_b), each along a row, averaged over "
        "the batch. No gradient reaches a z."
    )
    for (n, d), scale in zip(SHAPES, (1, 0.2, 1e3), strict=True):
        given = {
            x: exam.randn(n, d, scale=scale).requires_grad_() for x in ("p1", "p2", "z1", "z2")
        }
        loss = exam.call(crosssiam.four_pair_loss, *given.values())
        exam.same(f"random inputs of shape [{n}, {d}] and scale {scale:g}", loss, floor=1)
        exam.same_gradients("the loss", scale * loss, given.items())
    exam._edge_cases("Never divide by a length of 0.")
    rows = exam.randn(4, 3, 5) * torch.tensor([[0], [1], [1]])
    exam.same("a row of zeros", crosssiam.four_pair_loss(*rows), floor=1)
    exam._on_a_gpu(crosssiam.four_pair_loss, *rows)


def parasiam_loss(crosssiam: Any, exam: Exam) -> None:
    class OtherTeachers(crosssiam.ParaSiam):
        def targets(self, folds: Any) -> list[Tensor]:
            return [z.roll(1, dims=1) for z in super().targets(folds)]

    for method, k, b in (
        (crosssiam.ParaSiam, 2, 5),
        (crosssiam.ParaSiam, 3, 2),
        (OtherTeachers, 4, 3),
    ):
        exam.hint = (
            "Section 3.1: network i predicts both views of all folds but i, against what "
            "self.targets gives for each view. Sum the four-pair loss over the k networks."
        )
        what = f"{k} folds of {b} images" + (", in a subclass" if method is OtherTeachers else "")
        check_loss(exam, method([small_byol(exam, crosssiam) for _ in range(k)]), what, k, b)

        exam.hint = "Does fold i go through the network? BatchNorm mixes all the rows of a batch."
        model = method([small_byol(exam, crosssiam, batch_norm=True) for _ in range(k)])
        x = exam.randn(2, k, b, 4)
        for i in range(k):
            other = x.clone()
            other[:, i] = exam.randn(2, b, 4)
            is_same = not exam.counts or what_it_learns(model, i, x).allclose(
                what_it_learns(model, i, other)
            )
            came = "its gradients or its statistics changed with that fold's images"
            exam.expect(is_same, f"network {i} to learn nothing from fold {i}", came)
        check_batch_norm(exam, model, k, b)
    exam._edge_cases()
    _check_elsewhere(
        exam, crosssiam.ParaSiam([_image_byol(exam, crosssiam) for _ in range(3)]), 3, 2
    )


def what_it_learns(model: Any, i: int, views: Tensor) -> Tensor:
    model = copy.deepcopy(model)
    model.loss(*views).backward()
    encoder = model.networks[i].encoder
    learned = [*(weight.grad for weight in encoder.parameters()), *encoder.buffers()]
    return torch.cat([tensor.flatten().float() for tensor in learned])


def _note_a_wrong_fold(exam: Exam, folds: Any, target: int, _: Any, inputs: Any) -> None:
    given = [number for number, fold in enumerate(folds) if torch.isin(fold, inputs[0]).all()]
    if target in given and len(given) > 1:
        exam.hint = (
            f"Target network {target} was given other folds together with its own. Dropping their "
            "rows afterwards is too late, since BatchNorm mixes all the rows of a batch."
        )
    elif given and target not in given:
        exam.hint = f"Target network {target} was given fold {given[0]}. Whose fold is that?"


def crosssiam_targets(crosssiam: Any, exam: Exam) -> None:
    exam.hint = (
        "Section 3.2: target network l encodes fold l alone. Network i gets those outputs for all "
        "folds but i, in the order of the folds."
    )
    for k, b, batch_norm in (2, 5, False), (3, 2, False), (4, 5, True):
        model = crosssiam.CrossSiam([small_byol(exam, crosssiam, batch_norm) for _ in range(k)])
        folds = exam.randn(k * b, 4).chunk(k)
        for number, net in enumerate(model.networks):
            net.target.register_forward_pre_hook(partial(_note_a_wrong_fold, exam, folds, number))
        targets = model.targets(folds)
        exam.expect(len(targets) == k, f"targets for {k} networks", f"got {len(targets)}")
        for i, z in enumerate(targets):
            exam.same(f"network {i}'s targets, with {k} folds of {b} images", z, floor=1)
    exam._edge_cases()
    model = crosssiam.CrossSiam([_image_byol(exam, crosssiam) for _ in range(3)])
    x = exam.randn(6, 2, 3, 3)
    exam._on_images("the targets", lambda: torch.stack([*model.targets(x.chunk(3))]))
    exam._on_a_gpu(lambda model, x: [*model.targets(x.chunk(3))], model, x)
