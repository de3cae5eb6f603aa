"""Cyclical SGHMC: SGD with momentum, turned into a sampler of the weights.

An optimiser seeks the minimum of U(θ), the negative log posterior. Add the right amount of
noise to its momentum, and θ wanders instead, visiting each point in proportion to
exp(−U(θ) / T). The step size falls and restarts in cycles. A cycle first explores, with large
steps and no noise, which can carry θ to another mode. Then it samples, with small steps and
noise, and its last θ is kept.

P1 (Bayesian self-supervised learning), Eq. 4 and 7, and lines 9-19 of Algorithm 1. With n
images and the prior N(0, I):

    U(θ) = n · (mean loss) + ½ ‖θ‖²
    m ← β m − (ℓ / 2) ∇U + √(T (1 − β) ℓ) ε,   ε ~ N(0, I)
    θ ← θ + m

The target is exp(−U / T) in the limit of small steps. BYOL's loss is no normalised likelihood
and its target network moves, so there the draws come from a tempered, loss-based posterior,
and only approximately.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import Optimizer, ParamsT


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
    return steps_done > 0 and steps_done % cycle_steps == 0  # lines 18-19


class CSGHMC(Optimizer):
    """Algorithm 1's update. Use it as you would use SGD, with no scheduler or weight decay.

    lr           the rate at a cycle's start, on the scale of the mean loss: n ℓ₀
    n            the number of examples in the data set, not in a batch
    cycle_steps  K. With K = 1 the rate is constant.
    beta         β, the momentum; 1 − β is the friction
    temperature  T: 1 is the posterior, less sharpens it, 0 removes the noise
    explore      the share of each cycle that has no noise. A very short cycle may never reach
                 its noise, so plain SGHMC is K = 1 with explore = 0.

    Each parameter group holds these six and "step", the number of steps done, so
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
    ) -> None:
        if not (lr > 0 and n >= 1 and cycle_steps >= 1 and temperature >= 0):
            raise ValueError("cSGHMC needs lr > 0, n >= 1, cycle_steps >= 1 and temperature >= 0")
        if not (0 <= beta < 1 and 0 <= explore <= 1):
            raise ValueError("cSGHMC needs 0 <= beta < 1 and 0 <= explore <= 1")
        schedule = {"lr": lr, "cycle_steps": cycle_steps, "explore": explore, "step": 0}
        super().__init__(params, schedule | {"n": n, "beta": beta, "temperature": temperature})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Lines 9-16. Each `.grad` holds the gradient of the MEAN loss; the prior is added here.

        The momentum starts at 0 and lives in `self.state`. A parameter with no gradient stays
        put. A `closure`, as in any torch optimiser, is called first, and its loss is returned.
        """
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            k, K = group["step"], group["cycle_steps"]
            n, beta, T = group["n"], group["beta"], group["temperature"]
            # The paper's ℓ₀ = 0.2 must be n ℓ₀: as printed, it is a step of 10,000.
            ell = cyclical_lr(k, K, group["lr"]) / n  # line 9
            for theta in group["params"]:
                if theta.grad is None:
                    continue
                if not self.state[theta]:
                    self.state[theta]["momentum"] = torch.zeros_like(theta)
                m = self.state[theta]["momentum"]
                # Printed: ∇ log lᵢ, and −(ℓ/2) ∇ log p(θ), which would push θ away from 0. Eq. 7
                # has the loss itself and the negative log prior: ∇U = n · grad + θ.
                grad_U = theta.add(theta.grad, alpha=n)
                m.mul_(beta).sub_(grad_U, alpha=ell / 2)  # line 14, and line 12 up to its noise
                if T > 0 and is_noisy(k, K, group["explore"]):  # line 10
                    # Not randn_like, which is five times slower on channels-last CPU weights.
                    epsilon = torch.randn(m.shape, dtype=m.dtype, device=m.device)  # line 11
                    # ℓ is printed outside the root. Only inside, as in Eq. 4, does it give T.
                    m.add_(epsilon, alpha=math.sqrt(T * (1 - beta) * ell))  # line 12
                theta.add_(m)  # line 16
            group["step"] += 1
        return loss


def demo() -> None:
    """Twenty chains of each kind look for the modes of a mixture of 25 Gaussians."""
    import matplotlib.pyplot as plt

    torch.manual_seed(0)
    modes = torch.cartesian_prod(*2 * [torch.arange(-4.0, 5, 2)])  # [25, 2]
    _, axes = plt.subplots(1, 2, figsize=(8, 4))
    for ax, name, lr, K in zip(axes, ("cyclical", "constant"), (0.2, 0.002), (100, 1), strict=True):
        theta, kept = torch.zeros(20, 1, 2, requires_grad=True), []
        sampler = CSGHMC([theta], lr, n=1, cycle_steps=K, beta=0.5, temperature=1, explore=0)
        for step in range(1, 8001):
            log_density = (-(theta - modes).square().sum(-1) / (2 * 0.03)).logsumexp(-1)
            sampler.zero_grad()
            (-log_density.sum() - theta.square().sum() / 2).backward()  # less the built-in prior
            sampler.step()
            if is_sample(step, 100):
                kept.append(theta.detach().clone())
        samples = torch.cat(kept, dim=1)  # [20 chains, 80 samples, 2]
        found = (torch.cdist(samples, modes) < 0.5).any(dim=1).sum(dim=1).float().mean()
        print(f"{name} step: a chain finds {found:.1f} of the 25 modes, on average")
        ax.scatter(*modes.T, s=400, color="0.9")
        ax.scatter(*samples[0].T, s=8)
        ax.set_title(f"{name} step: one chain's samples")
    plt.savefig("csghmc_demo.png")
    print("Each restart throws the chain out of its mode. See csghmc_demo.png.")


if __name__ == "__main__":
    demo()
