"""The checks of csghmc.py. Each is given the module, and an exam."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from .exam import Exam, Wrong, network, weights_of

UPDATE = "Lines 9-16: ell = C(k) lr / n;  m <- beta m - (ell / 2)(n g + theta);  theta += m."
NOISE = "Eq. 4: in a noisy step, m gains sqrt(T (1 - beta) ell) times a new standard normal."


def cyclical_lr(csghmc: Any, exam: Exam) -> None:
    exam.hint = "Line 9: lr0 (1 + cos(pi (step mod K) / K)) / 2, where step counts from 0."
    for K, lr0 in (4, 0.2), (7, 3.0), (1, 0.5), (1000, 1e-4):
        for step in 0, 1, K // 2, K - 1, K, K + 1, 3 * K - 1, exam.random.randrange(10**6):
            rate = csghmc.cyclical_lr(step, K, lr0)
            exam.same(f"cyclical_lr({step}, {K}, {lr0})", rate, floor=1e-4 * lr0)


def is_noisy(csghmc: Any, exam: Exam) -> None:
    exam.hint = "Line 10: a step is noisy once (step mod K) / K has reached `explore`."
    for K, explore in (
        (10, 0.8),
        (4, 0.5),
        (7, 0.3),
        (9, 0.75),
        (3, 0.0),
        (3, 1.0),
        (1, 0.0),
        (1, 0.8),
    ):
        for step in range(3 * K):
            exam.same_truth(f"is_noisy({step}, {K}, {explore})", csghmc.is_noisy(step, K, explore))


def is_sample(csghmc: Any, exam: Exam) -> None:
    exam.hint = "Line 18: a sample is taken whenever a whole cycle has just been completed."
    for K in 4, 1, 7, 2:
        for done in range(3 * K + 2):
            exam.same_truth(f"is_sample({done}, {K})", csghmc.is_sample(done, K))


def take_step(sampler: Any, gradients: dict[Tensor, Tensor | None]) -> None:
    for theta, gradient in gradients.items():
        theta.grad = None if gradient is None else gradient.clone()
    sampler.step()


def step_update(csghmc: Any, exam: Exam) -> None:
    exam.hint = UPDATE
    theta = torch.ones(3, requires_grad=True)
    sampler = csghmc.CSGHMC([theta], 0.1, n=5, cycle_steps=5)
    for _ in range(2):
        take_step(sampler, {theta: torch.ones(3)})
    exam.has_moved("the weights", torch.ones(3), theta)
    for lr, n, K, beta in (
        (0.1, 1, 1, 0.9),
        (0.3, 7, 4, 0.5),
        (0.2, 1000, 3, 0.0),
        (1.5, 2, 5, 0.95),
    ):
        thetas = [exam.randn(2, 3).requires_grad_(), exam.randn(4).requires_grad_()]
        sampler = csghmc.CSGHMC(thetas, lr, n, K, beta, temperature=0, explore=0.5)
        for count in range(1, 2 * K + 3):
            take_step(sampler, {theta: exam.randn(*theta.shape) for theta in thetas})
            what = f"theta after step {count}, at lr = {lr}, n = {n}, K = {K}, beta = {beta}, T = 0"
            exam.same(what, torch.cat([theta.flatten() for theta in thetas]), 2e-5, floor=1)


def noise_of(csghmc: Any, steps: int, seed: int, **settings: Any) -> Tensor:
    """How far the noise has moved each weight after each step: [steps, 2 layers, weights]."""
    torch.manual_seed(seed)
    thetas = [torch.zeros(200, 300, requires_grad=True) for _ in range(2)]
    sampler, path = csghmc.CSGHMC(thetas, **settings), []
    for _ in range(steps):
        take_step(sampler, {theta: torch.zeros_like(theta) for theta in thetas})
        path.append(torch.stack(thetas).detach().flatten(1))
    return torch.stack(path)


def step_noise(csghmc: Any, exam: Exam) -> None:
    noise = noise_of(csghmc, 1, 1, lr=0.2, n=1, cycle_steps=1, explore=0)
    exam.hint = "Draw noise of each tensor's own shape, so that every weight gets its own number."
    exam.expect(not noise.any() or len(noise.unique()) > 2, "varied noise", "it is all the same")
    exam.hint = NOISE
    for lr, n, K, beta, T, explore in (
        (0.2, 1000, 5, 0.9, 0.1, 0.8),
        (1.0, 300, 4, 0.5, 3.0, 0.25),
        (0.05, 50, 1, 0.0, 1.0, 0.0),
        (0.2, 1000, 2, 0.7, 0.5, 1.0),
    ):
        settings = dict(lr=lr, n=n, cycle_steps=K, beta=beta, temperature=T, explore=explore)
        path = noise_of(csghmc, 2 * K + 1, 1, **settings)
        for count, weights in enumerate(path, 1):
            what = f"the variance of weights that start at 0, after step {count} with {settings}"
            exam.same(what, weights.square().mean(), 0.015, floor=1e-20)

    exam.hint = "Each weight needs a new normal number in each step. `torch.rand` is not normal."
    settings = dict(lr=0.2, n=10**6, cycle_steps=1, beta=0, temperature=1, explore=0)
    path = noise_of(csghmc, 2, 1, **settings)
    first, second = path[0] / path[0].std(), (path[1] - path[0]) / path[0].std()
    grid = first[0].view(200, 300)
    for what, value, wanted in (
        ("mean", first.mean(), 0),
        ("fourth moment over three", first.pow(4).mean() / 3, 1),
        ("correlation between two layers", (first[0] * first[1]).mean(), 0),
        ("correlation between two steps", (first * second).mean(), 0),
        ("correlation along a row", (grid * grid.roll(1, dims=1)).mean(), 0),
        ("correlation along a column", (grid * grid.roll(1, dims=0)).mean(), 0),
    ):
        exam.expect(
            abs(value - wanted) < 0.05, f"the noise's {what} to be {wanted}", f"got {value:.2f}"
        )
    again, other = (noise_of(csghmc, 2, seed, **settings) for seed in (1, 2))
    is_seeded = again.equal(path) and not other.equal(path)
    exam.expect(is_seeded, "the noise to follow torch.manual_seed", "it does not")

    def step(theta: Tensor) -> None:
        take_step(csghmc.CSGHMC([theta.requires_grad_()], **settings), {theta: theta.detach()})

    exam._edge_cases()
    exam._on_a_gpu(step, torch.ones(3))


def step_state(csghmc: Any, exam: Exam) -> None:
    """This holds of any update, so a slip in the formula does not cost this part too."""
    exam.hint = 'Do you read each setting, and count "step", in the group that the weight is in?'
    settings = [
        dict(lr=0.1, n=3, cycle_steps=4, beta=0.9, temperature=0, explore=0),
        dict(lr=0.4, n=9, cycle_steps=3, beta=0.5, temperature=2, explore=1),
    ]
    a, b, idle, a_alone, b_alone = (torch.ones(3, requires_grad=True) for _ in range(5))
    groups = [{"params": [idle, a]} | settings[0], {"params": [b]} | settings[1]]
    sampler = csghmc.CSGHMC(groups, lr=7.0, n=1, cycle_steps=9, beta=0.2, temperature=5, explore=0)
    alone = [csghmc.CSGHMC([w], **own) for w, own in zip((a_alone, b_alone), settings, strict=True)]
    for count in range(1, 7):
        g, before = exam.randn(3), idle.detach().clone()
        take_step(sampler, {a: g, b: g, idle: g if count == 2 else None})
        for single, theta in zip(alone, (a_alone, b_alone), strict=True):
            take_step(single, {theta: g})
        exam.expect(
            count == 2 or idle.equal(before), "a weight with no gradient to stay put", "it moved"
        )
        is_same = a.allclose(a_alone) and b.allclose(b_alone) and not a.equal(torch.ones(3))
        exam.expect(
            is_same, "each group to move as it would in a sampler of its own", "one did not"
        )
        counts = [group["step"] for group in sampler.param_groups]
        exam.expect(counts == [count] * 2, f'"step" to be {count} in both groups', f"got {counts}")
    take_step(sampler, {a: None, b: None, idle: None})
    came = f"got {sampler.param_groups[0]['step']}"
    exam.expect(sampler.param_groups[0]["step"] == 7, "a step with no gradients to count too", came)

    exam.hint = "Only what lies in self.state and in the groups is saved. Is the momentum there?"
    kept = [*sampler.state[a]]
    exam.expect("momentum" in kept, 'the key "momentum" in self.state[weight]', f"found {kept}")
    other = a_alone.detach().clone().requires_grad_()
    resumed = csghmc.CSGHMC([other], **settings[0])
    resumed.load_state_dict(copy.deepcopy(alone[0].state_dict()))
    take_step(alone[0], {a_alone: g})
    take_step(resumed, {other: g})
    exam.expect(other.allclose(a_alone), "state_dict() to resume the chain", "it went another way")


def step_closure(csghmc: Any, exam: Exam) -> None:
    exam.hint = (
        "A closure is called once, before the update and with gradients on. Return its loss."
    )
    theta, other = (torch.ones(2, requires_grad=True) for _ in range(2))
    calls = []

    def closure() -> Tensor:
        calls.append(torch.is_grad_enabled())
        if not calls[-1]:
            hint = "`step` runs under `no_grad`. The lesson shows how to switch them on again."
            raise Wrong("Expected gradients to be on in the closure, but they were off", hint)
        (loss := theta.square().sum()).backward()
        return loss

    loss = csghmc.CSGHMC([theta], 0.1, n=5, cycle_steps=5).step(closure)
    exam.expect(len(calls) == 1, "one call of the closure", f"got {len(calls)}")
    exam.expect(loss is not None and loss == 2, "its loss of 2 to be returned", f"got {loss}")
    take_step(csghmc.CSGHMC([other], 0.1, n=5, cycle_steps=5), {other: torch.full((2,), 2.0)})
    exam.expect(theta.allclose(other), "the update to use the closure's gradient", "it did not")


class Toy(nn.Module):
    """Its loss depends on the views' order, on its mode, and on when `after_step` was called."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder, self.target = network(3, 2, batch_norm=True), 1.0

    def loss(self, x1: Tensor, x2: Tensor) -> Tensor:
        return (self.encoder(x1) - self.target * x2[:, :2]).square().mean()

    def after_step(self) -> None:
        self.target = weights_of(self).sum().cos().item()


def sample(csghmc: Any, exam: Exam) -> None:
    """It is given SGD, so a slip in CSGHMC costs nothing here."""

    def check(what: str, group: dict[str, int], **given: Any) -> list[nn.Module]:
        model = exam.scrambled(Toy()).eval()
        sgd = torch.optim.SGD([{"params": model.parameters()} | group], 0.3)
        views = [(exam.randn(6, 3), exam.randn(6, 3)) for _ in range(8)]
        before, steps = weights_of(model), []
        sgd.register_step_pre_hook(lambda *_: steps.append(True))
        samples = [*csghmc.sample(model, sgd, iter(views), **given)]
        if exam.counts and before.equal(weights_of(model)):
            hint = "The sampler's `step` was never called."
            if steps:
                hint = "No `step` found a gradient. When do you call `backward` and `zero_grad`?"
            raise Wrong("Expected the model to train, but its weights did not move at all", hint)
        weights = {next(each.parameters()).data_ptr() for each in (*samples, model)}
        if exam.counts and len(weights) <= len(samples):
            hint = "Later steps then overwrite each sample. See the lesson on copies of a module."
            seen = "all the samples are one object, or share the weights of the model that trains"
            raise Wrong(f"Expected copies of the encoder, but {seen}", hint)
        exam.same(f"the number of samples in 8 steps, {what}", len(samples))
        exam.same(f"the samples' weights, {what}", torch.cat([*map(weights_of, samples)]), 1e-3)
        return samples

    exam.hint = "Does each step, in training mode, clear the gradients, step, and call after_step?"
    check("with cycle_steps=3", {"step": 0, "cycle_steps": 3}, cycle_steps=3)
    exam._edge_cases("See the docstring on its arguments, and on what it yields.")
    losses: list[Tensor] = []
    check("with the sampler's own K = 4 and step = 1", {"step": 1, "cycle_steps": 4})
    samples = check("with steps_done=2", {}, cycle_steps=5, steps_done=2, watch=losses.append)
    exam.same("the losses that `watch` is shown", [loss.item() for loss in losses], 1e-3)
    exam.hint = "Switch the copy to eval mode, and leave the model in training mode."
    exam.expect(not samples[0].training, "a sample in eval mode", "it is in training mode")
