"""How much sampling a run contains, as a share of the paper's.

Step k adds noise of variance T (1 − β) ℓₖ to the momentum, which carries a weight 1 / (1 − β) times
as far before it decays. So a cycle's noisy steps add a variance of T Σ ℓₖ / (1 − β) to each weight,
of which the gradient takes some back. With ℓₖ = C(k) lr / n, that is

    T lr (K / n) A / (1 − β),   where A = 0.00645 is the area under C in its last fifth.

K / n is cycle_epochs / batch_size, so the number of images drops out.
"""

import math

import csghmc

from ..options.settings import Settings
from .specs import Pretraining

P1 = Settings()
AREA = (1 - P1.explore) / 2 - math.sin(math.pi * P1.explore) / (2 * math.pi)
PAPERS_VARIANCE = (
    P1.temperature * P1.lr * (P1.cycle_epochs / P1.batch_size) * AREA / (1 - P1.momentum)
)


def noisy_steps(run: Pretraining, K: int) -> list[int]:
    return [k for k in range(K) if run.temperature and csghmc.is_noisy(k, K, run.explore)]


def cycle_variance(run: Pretraining, n: int, K: int) -> float:
    """What the noise of one cycle of K steps adds to the variance of each weight."""
    ells = [csghmc.cyclical_lr(k, K, run.lr) / n for k in noisy_steps(run, K)]
    return run.temperature * sum(ells) / (1 - run.momentum)


def noisy_spans(run: Pretraining, K: int) -> list[list[int]]:
    """For each cycle, the steps done when its noise begins and when it ends."""
    noisy = noisy_steps(run, K)
    return [[c * K + noisy[0], c * K + noisy[-1] + 1] for c in range(run.cycles) if noisy]


def in_words(share: float) -> str:
    if not share:
        return "0"
    return f"1/{1 / share:.0f}" if share < 0.2 else f"{share:.0%}" if share < 2 else f"{share:.0f}x"
