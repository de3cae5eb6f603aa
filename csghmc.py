"""Cyclical SGHMC: SGD with momentum, turned into a sampler of the weights.

An optimiser seeks the minimum of U(θ), the negative log posterior. Add the right amount of
noise to its momentum, and θ wanders instead, visiting each point in proportion to
exp(−U(θ) / T). The step size falls and restarts in cycles. A cycle first explores, with large
steps and no noise, which can carry θ to another mode. Then it samples, with small steps and
noise, and its last θ is kept.

P1 (Bayesian self-supervised learning), Eq. 4 and 7. `sample` is the whole of Algorithm 1,
whose lines the comments cite, and `CSGHMC.step` is its update. With n images, the step size ℓ, the
momentum m, its decay β, and the prior N(0, σ² I), where the paper has σ = 1:

    U(θ) = n · (mean loss) + ½ ‖θ‖² / σ²
    m ← β m − (ℓ / 2) ∇U + √(T (1 − β) ℓ) ε,   ε ~ N(0, I)
    θ ← θ + m

In the limit of small steps, this samples exp(−U / T). course/posterior.py checks that against an
exact posterior. It needs a fixed loss, such as SimCLR's. BYOL's target network moves, so BYOL has
no fixed U, and no posterior in the strict sense.
"""

import copy
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, ParamsT


@torch.inference_mode(False)  # gradients are on in here, whatever the caller's mode
def sample(
    model: Any,
    sampler: Optimizer,
    views: Iterable[tuple[Tensor, Tensor]],
    cycle_steps: int | None = None,
    steps_done: int | None = None,
    watch: Callable[[Tensor], Any] | None = None,
) -> Iterator[nn.Module]:
    """Algorithm 1: train the model, and yield a copy of its encoder at the end of each cycle.

    model        BYOL, or any module with an `encoder`, a `loss(x1, x2)` and an `after_step()`
    sampler      CSGHMC. With SGD in its place, this loop trains P1's baselines, and all of P2.
    views        for each step, two random views of one batch of images
    cycle_steps  K, the steps in a cycle; by default the sampler's own
    steps_done   where the chain stands; by default the sampler's own count
    watch        is shown each step's loss, to log it for example

    The model trains in training mode, and a copy is in eval mode. `after_step` follows each step of
    the sampler. The sampler's own K and count are the "cycle_steps" and "step" of its first
    parameter group; without a count, it is 0.
    """
    K = cycle_steps or sampler.param_groups[0].get("cycle_steps", 0)
    done = sampler.param_groups[0].get("step", 0) if steps_done is None else steps_done
    watch = watch or (lambda loss: None)
    views = guarded(views, model, sampler, K, done)  # the same views: see the end of this file

    for k, (x1, x2) in enumerate(views, done + 1):  # lines 1-4: a batch, and two views of it
        loss = model.loss(x1, x2)  # lines 5-8: the mean of lᵢ(θ)
        watch(loss)
        sampler.zero_grad()
        loss.backward()  # the gradient that lines 12 and 14 need
        sampler.step()  # lines 9-16: ℓ ← C(k) ℓ₀;  m ← β m − (ℓ / 2) ∇U + noise;  θ ← θ + m
        model.after_step()  # line 17: ξ ← τ ξ + (1 − τ) θ
        torch.clear_autocast_cache()  # or a caller's autocast would go on with the old θ
        if is_sample(k, K):  # line 18: k mod K = 0
            yield copy_of(model.encoder, x1)  # line 19; only the encoder is used later


def cyclical_lr(step: int, cycle_steps: int, lr0: float) -> float:
    """Half a cosine from lr0 towards 0, restarted every cycle. `step` counts from 0.

    The paper leaves C(k) undefined. We take ½ (1 + cos(π (step mod K) / K)), so that a
    cycle's last step, the one that gives the sample, is its smallest, and is not 0.
    """
    return lr0 * (1 + math.cos(math.pi * (step % cycle_steps) / cycle_steps)) / 2


def is_noisy(step: int, cycle_steps: int, explore: float) -> bool:
    """Has the cycle left its first, noise-free share `explore`? `step` counts from 0."""
    return (step % cycle_steps) / cycle_steps >= explore


def is_sample(steps_done: int, cycle_steps: int) -> bool:
    """Is θ a sample after this many steps? Yes if they have just completed a cycle; not at 0."""
    return steps_done > 0 and steps_done % cycle_steps == 0  # line 18


class CSGHMC(Optimizer):
    """Algorithm 1's update. Use it as you would use SGD, with no scheduler or weight decay.

    lr           the rate at a cycle's start, on the scale of the mean loss: n ℓ₀
    n            the number of examples in the data set, not in a batch
    cycle_steps  K. With K = 1 the rate is constant.
    beta         β, the momentum; 1 − β is the friction
    temperature  T: 1 is the posterior, less sharpens it, 0 removes the noise
    explore      the share of each cycle that has no noise. A very short cycle may never reach
                 its noise, so plain SGHMC is K = 1 with explore = 0.
    prior_scale  σ, of the prior N(0, σ² I). The paper's is 1, and `math.inf` is no prior.

    Each parameter group holds these seven and "step", the number of steps done, so
    `state_dict()` resumes the chain. The noise comes from torch's global generator.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float,
        n: int,
        cycle_steps: int,
        beta: float = 0.9,
        temperature: float = 0.1,
        explore: float = 0.8,
        prior_scale: float = 1.0,
    ) -> None:
        _require(lr > 0 and n >= 1 and cycle_steps >= 1, "need lr > 0, n >= 1, cycle_steps >= 1")
        _require(0 <= beta < 1 and temperature >= 0, "need 0 <= beta < 1 and temperature >= 0")
        _require(0 <= explore <= 1, "need 0 <= explore <= 1")
        _require(prior_scale > 0, "need prior_scale > 0")
        schedule = {"lr": lr, "cycle_steps": cycle_steps, "explore": explore, "step": 0}
        posterior = {"n": n, "temperature": temperature, "prior_scale": prior_scale}
        super().__init__(params, schedule | posterior | {"beta": beta})

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A saved chain that names no scale for its prior has the paper's."""
        super().__setstate__(state)
        for group in self.param_groups:
            group.setdefault("prior_scale", 1.0)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Parameters that are added later join the cycle where it stands."""
        strangers = param_group.keys() - {*self.defaults, "params", "param_names", "name"}
        hint = "Its momentum is `beta`, and its weight decay is the prior"
        _require(not strangers, f"the sampler has no option {', '.join(strangers)}. {hint}")
        first = self.param_groups[0] if self.param_groups else self.defaults
        cycle = {"step": first["step"], "cycle_steps": first["cycle_steps"]}
        super().add_param_group(cycle | param_group if first["step"] else param_group)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Lines 9-16. Each `.grad` holds the gradient of the MEAN loss; the prior is added here.

        The momentum starts at 0, and lives in `self.state[weight]["momentum"]`. A parameter with no
        gradient stays put. A `closure`, as in any torch optimiser, is called first, with gradients
        switched on again, and its loss is returned.
        """
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            k, K = group["step"], group["cycle_steps"]  # this k counts from 0, the paper's from 1
            n, beta, T = group["n"], group["beta"], group["temperature"]
            sigma = group["prior_scale"]
            # `lr` is n ℓ₀. Read as ℓ₀ itself, the paper's rate of 0.2 would be n times too large.
            ell = cyclical_lr(k, K, group["lr"]) / n  # line 9
            for theta in group["params"]:
                if theta.grad is None:
                    continue
                m = self.momentum_of(theta)
                # Algorithm 1 misprints this as ∇ log lᵢ and ∇ log p(θ), which would push θ away
                # from 0. Eq. 7 has the loss itself and the negative log prior.
                grad_U = n * theta.grad + theta / sigma**2
                if T > 0 and is_noisy(k, K, group["explore"]):  # line 10
                    epsilon = torch.randn(m.shape, dtype=m.dtype, device=m.device)  # line 11
                    # The paper misprints ℓ outside the root. Only inside does it give T: see Eq. 4.
                    noise = math.sqrt(T * (1 - beta) * ell) * epsilon
                    m = beta * m - ell / 2 * grad_U + noise  # line 12
                else:  # line 13
                    m = beta * m - ell / 2 * grad_U  # line 14
                theta += m  # line 16
                self.state[theta]["momentum"] = m  # for the next step
            group["step"] += 1
        return loss

    @torch.no_grad()
    def temperatures(self) -> Tensor:
        """Two thermometers, to read after a step. In equilibrium, both read T on average.

            kinetic          (1 + β) ‖m‖² / (ℓ d),   since m's variance settles at T ℓ / (1 + β)
            configurational  ⟨θ, ∇U⟩ / d,            by parts, from the density exp(−U / T)

        There are d weights. The momentum remembers its last steps, so where ℓ shrinks, ℓ stands
        for their weighted mean, (1 − β²) Σⱼ β²ʲ ℓₖ₋ⱼ. The momentum settles in some tens of steps,
        and θ far more slowly. From Wenzel et al., "How Good is the Bayes Posterior in Deep Neural
        Networks Really?" (2020).

        The second says little about weights that feed a BatchNorm. It then reads only their
        length, which changes no prediction.
        """
        readings, d = [], 0
        for group in self.param_groups:
            k, K, beta = group["step"], group["cycle_steps"], group["beta"]
            recent = [cyclical_lr(k - 1 - j, K, group["lr"]) for j in range(min(k, 300))]
            weighted = sum(beta ** (2 * j) * lr for j, lr in enumerate(recent))
            ell = (1 - beta**2) * weighted / group["n"]
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                m = self.momentum_of(weight)
                theta, d = weight - m, d + weight.numel()  # θ as it was when it got this gradient
                kinetic = (1 + beta) * m.square().sum() / ell
                grad_U = group["n"] * weight.grad + theta / group["prior_scale"] ** 2
                readings += [kinetic, (theta * grad_U).sum()]
        _require(d, "read the temperatures after a step, and before zero_grad")
        return torch.stack(readings).view(-1, 2).sum(dim=0) / d

    def momentum_of(self, weight: Tensor) -> Tensor:
        """This weight's part of m, which starts at 0."""
        _require(weight.element_size() >= 4, "half precision rounds the noise away: use float32")
        if not self.state[weight]:
            self.state[weight]["momentum"] = torch.zeros_like(weight)
        return self.state[weight]["momentum"]


class CyclicSGD(torch.optim.SGD):
    """SGD under the same schedule, with no noise and no prior.

    With several cycles it trains P1's SnapBYOL. With one long cycle it is P2's cosine decay.
    """

    def __init__(self, params: ParamsT, lr: float, cycle_steps: int, **sgd_options: Any) -> None:
        super().__init__(params, lr, **sgd_options)
        self.param_groups[0] |= {"cycle_steps": cycle_steps, "step": 0}  # all groups follow it
        for group in self.param_groups:
            group["lr0"] = group["lr"]

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Set this step's rate, and take an ordinary step of SGD."""
        cycle = self.param_groups[0]
        for group in self.param_groups:
            lr0 = group.setdefault("lr0", group["lr"])
            ours = [cyclical_lr(cycle["step"] - back, cycle["cycle_steps"], lr0) for back in (0, 1)]
            _require(group["lr"] in (lr0, *ours), "CyclicSGD sets its own rate: use no scheduler")
            group["lr"] = ours[0]
        cycle["step"] += 1
        return super().step(closure)


def run_chains(modes: Tensor, lr: float, K: int, readings: list | None = None) -> Tensor:
    """Sample a mixture of narrow Gaussians: [modes, 2] -> [20 chains, 80 samples, 2]."""
    theta = torch.zeros(20, 1, 2, requires_grad=True)
    sampler = CSGHMC([theta], lr, n=1, cycle_steps=K, beta=0.5, temperature=1, explore=0)
    samples = []
    for k in range(1, 8001):
        squared_distance = (theta - modes).square().sum(dim=-1)  # [chains, modes]
        log_density = (-squared_distance / (2 * 0.03)).logsumexp(dim=-1)
        prior = theta.square().sum() / 2  # the sampler adds this, and here it is not wanted
        loss = -log_density.sum() - prior
        sampler.zero_grad()
        loss.backward()
        sampler.step()
        if readings is not None and 50 < k % 100 <= 80:  # late in a cycle, but before its end
            readings.append(sampler.temperatures())
        if is_sample(k, 100):
            samples.append(theta.detach().clone())
    return torch.cat(samples, dim=1)


def demo() -> None:
    """Chains look for 25 modes. The controls hold the cycle's peak, its mean, and a small step."""
    import matplotlib.pyplot as plt

    torch.manual_seed(0)
    line = torch.arange(-4.0, 5, 2)
    modes = torch.cartesian_prod(line, line)  # [25, 2]
    _, axes = plt.subplots(1, 4, figsize=(14, 3.6), sharex=True, sharey=True)
    for ax, (lr, K) in zip(axes, [(0.2, 100), (0.2, 1), (0.1, 1), (0.002, 1)], strict=True):
        name, readings = f"{'cyclical' if K > 1 else 'constant'} {lr}", list[Tensor]()
        samples = run_chains(modes, lr, K, readings)
        distances = torch.cdist(samples, modes)  # [chains, samples, modes]
        found = (distances < 0.5).any(dim=1).sum() / len(samples)
        variance = distances.amin(dim=2).square().mean() / 2
        print(f"{name:>14}: a chain finds {found:4.1f} modes, with variance {variance:.3f} in each")
        kinetic, configurational = torch.stack(readings).mean(dim=0)
        print(f"{'':16}its momentum is at T = {kinetic:.1f}, its position at {configurational:.1f}")
        ax.scatter(*modes.T, s=400, color="0.9")
        ax.scatter(*samples[0].T, s=8)
        ax.set_title(f"{name}: one chain")
    plt.savefig("csghmc_demo.png")
    print("The true variance is 0.03, at T = 1. Large steps explore, and small ones are accurate.")
    print("A cycle has both. See csghmc_demo.png.")


# A reader of the paper can stop here. The rest guards against mistakes.


def guarded(views: Iterable, model: Any, sampler: Optimizer, K: int, done: int) -> Iterator:
    """The views, with the checks that belong before a step and after it."""
    check_cycle(sampler, views, K)
    train_mode(model)
    for k, pair in enumerate(views, done + 1):
        yield pair  # and `sample` takes its step
        if k == done + 1:
            check_gradients(model, sampler)
        if is_sample(k, K):
            _require(all(w.isfinite().all() for w in model.parameters()), "the chain has diverged")
            train_mode(model)  # in case the caller has evaluated it meanwhile


def train_mode(model: nn.Module) -> None:
    """`model.train()`, except that the parts with frozen weights keep the modes that they have."""
    pairs = (pair for m in model.modules() for pair in getattr(m, "paired_layers", ()))
    online_of = dict(pairs)  # for each layer of a target: see byol.py
    parts = [m for m in model.modules() if m not in online_of]
    frozen = [m for m in parts if {p.requires_grad for p in m.parameters()} == {False}]
    modes = {m: m.training for part in frozen for m in part.modules()}
    for target, online in online_of.items():
        if online in modes:  # the target stays a copy of a frozen layer
            target.load_state_dict(online.state_dict())
            modes[target] = modes[online]
    model.train()
    for part, mode in modes.items():
        part.training = mode


def copy_of(encoder: nn.Module, x: Tensor) -> nn.Module:
    """A deep copy in eval mode, which is tried out on the images x."""
    _require(all(w.isfinite().all() for w in encoder.parameters()), "the chain has diverged")
    copied = copy.deepcopy(encoder).eval()
    pairs = zip(copied, x, strict=False) if isinstance(copied, nn.ModuleList) else [(copied, x)]
    for each, images in pairs:  # P2 has k encoders, and k folds
        check_copy(each, encoder, images)
    return copied


def check_copy(copied: nn.Module, original: nn.Module, x: Tensor) -> None:
    """A `forward` that was replaced, as by torch.compile, may go on running the original's weights.

    It does if the copy's output has a gradient with respect to them.
    """
    live = [weight for weight in original.parameters() if weight.requires_grad]
    if live and any("forward" in vars(layer) for layer in copied.modules()):
        with torch.enable_grad():
            gradients = torch.autograd.grad(copied(x).sum(), live, allow_unused=True)
        is_its_own = all(gradient is None for gradient in gradients)
        _require(is_its_own, "a copy of this network runs the live weights: use a subclass")


def check_gradients(model: Any, sampler: Optimizer) -> None:
    """One look at the first step shows whether the right weights will train."""
    moved = {theta for group in sampler.param_groups for theta in group["params"]}
    lost = [
        w for w in model.parameters() if w.requires_grad and w.grad is not None and w not in moved
    ]
    _require(not lost, "some weights would never train: give the sampler model.parameters()")
    if all(theta.grad is None for theta in model.encoder.parameters()):
        warnings.warn(
            "the encoder has no gradient: every sample has the same weights", stacklevel=5
        )


def check_cycle(sampler: Optimizer, views: Any, K: int) -> None:
    _require(K and int(K) == K, f"a cycle is a whole number of steps, not {K}: pass cycle_steps")
    if isinstance(views, Sized) and len(views) < K:
        warnings.warn(f"{len(views)} steps are less than a cycle of {K}", stacklevel=5)
    group = sampler.param_groups[0]
    if group.get("temperature") and (K - 1) / K < group.get("explore", 0) < 1:
        warnings.warn(f"a cycle of {K} steps ends before its noise begins", stacklevel=5)


def _require(condition: Any, otherwise: str) -> None:
    if not condition:
        raise ValueError(otherwise)


if __name__ == "__main__":
    demo()
