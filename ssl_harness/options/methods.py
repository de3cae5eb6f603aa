"""The objectives and the update rules. A method crosses one with the other.

To add an objective or a rule, add a row to its table: see docs/extending.md.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ..errors import unknown
from ..released.wiring import BUILD as _OURS


@dataclass(frozen=True)
class Objective:
    # (each network's (encoder, projector, predictor), the run's settings) -> the model
    build: Callable[[Any, Any], torch.nn.Module]
    settings: tuple[str, ...] = ("tau", "simclr_temperature")  # which of these two it reads
    cross_validated: bool = False  # it trains k networks on k folds, as in P2
    per_cycle: int = 3  # the snapshots that a sampler keeps from each cycle, for P1's Table 1


@dataclass(frozen=True)
class Rule:
    # (θ, the run's settings, the number of images n, the steps in a cycle K) -> the optimiser
    build: Callable[[Any, Any, int, int], torch.optim.Optimizer]
    sampler: bool = True  # it reads `temperature` and `explore`, and keeps its cycles in P2 too
    cyclical: bool = True  # for the figure of step sizes: the rate follows the cosine ...
    step: float = 1.0  # ... and a step is this many times the rate


# Ours are built in evaluate.py, so `_OURS[name]` only marks a row as one of those.
OBJECTIVES = {
    "BYOL": Objective(_OURS["BYOL"], settings=("tau",)),
    "SimCLR": Objective(_OURS["SimCLR"], settings=("simclr_temperature",), per_cycle=1),
    "ParaSiam": Objective(_OURS["ParaSiam"], settings=("tau",), cross_validated=True),
    "CrossSiam": Objective(_OURS["CrossSiam"], settings=("tau",), cross_validated=True),
}

RULES = {
    "sgd": Rule(_OURS["sgd"], sampler=False, cyclical=False),
    "cyclic": Rule(_OURS["cyclic"], sampler=False),
    "csghmc": Rule(_OURS["csghmc"], step=0.5),
}


@dataclass(frozen=True)
class Method:
    name: str
    objective: str  # a row of OBJECTIVES
    rule: str  # a row of RULES, or "none" for the untrained encoder
    lr: str = ""  # the setting that holds its rate, if not `lr` (with folds, `fold_lr`) ...
    scale: float = 1.0  # ... and a factor on that
    temperature: float | None = None  # if not the setting's
    restarts: bool = False  # members come from independent runs, which share the budget
    dense: bool = False  # all the snapshots of each cycle are evaluated as well
    keeps_cycles: bool = False  # with folds, it has a sampler's cycles and snapshots, even as SGD

    @property
    def cross_validated(self) -> bool:
        return self.objective in OBJECTIVES and OBJECTIVES[self.objective].cross_validated

    @property
    def sampled(self) -> bool:
        return self.rule in RULES and RULES[self.rule].sampler

    def check(self) -> "Method":
        if (self.objective, self.rule) != ("Random", "none"):
            if self.objective not in OBJECTIVES:
                raise unknown("objective", self.objective, OBJECTIVES)
            if self.rule not in RULES:
                raise unknown("update rule", self.rule, RULES)
        return self


def crossed(name: str) -> Method:
    """A method that is in no table, from a name such as 'SimCLR+csghmc'."""
    objective, _, rule = name.rpartition("+")
    return Method(name, objective, rule).check()
