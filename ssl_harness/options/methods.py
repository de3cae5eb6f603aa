"""The objectives, the update rules, and the methods that cross one with the other.

To add an objective or a rule, add a row to its table: see docs/extending.md.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

import byol
import crosssiam
import csghmc
import simclr

from ..errors import unknown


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


def byols(networks: Any, run: Any) -> list[byol.BYOL]:
    return [byol.BYOL(net.encoder, net.projector, net.predictor, run.tau) for net in networks]


def sgd_options(run: Any, n: int) -> dict[str, Any]:
    decay = 1 / n if run.prior else run.weight_decay  # 1 / n is the prior N(0, I) of Eq. 7
    return {"lr": run.lr, "momentum": run.momentum, "weight_decay": decay}


OBJECTIVES = {
    "BYOL": Objective(lambda nets, run: byols(nets, run)[0], settings=("tau",)),
    "SimCLR": Objective(
        lambda nets, run: simclr.SimCLR(nets[0].encoder, nets[0].projector, run.simclr_temperature),
        settings=("simclr_temperature",),
        per_cycle=1,
    ),
    "ParaSiam": Objective(
        lambda nets, run: crosssiam.ParaSiam(byols(nets, run)), ("tau",), cross_validated=True
    ),
    "CrossSiam": Objective(
        lambda nets, run: crosssiam.CrossSiam(byols(nets, run)), ("tau",), cross_validated=True
    ),
}

RULES = {
    "sgd": Rule(
        lambda theta, run, n, K: torch.optim.SGD(theta, **sgd_options(run, n)),
        sampler=False,
        cyclical=False,
    ),
    "cyclic": Rule(
        lambda theta, run, n, K: csghmc.CyclicSGD(theta, cycle_steps=K, **sgd_options(run, n)),
        sampler=False,
    ),
    "csghmc": Rule(
        lambda theta, run, n, K: csghmc.CSGHMC(
            theta, run.lr, n, K, run.momentum, run.temperature, run.explore
        ),
        step=0.5,
    ),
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


RANDOM = Method("Random", "Random", "none")
BYOL = Method("BYOL", "BYOL", "sgd", "sgd_lr")
SNAP = Method("SnapBYOL", "BYOL", "cyclic", "snap_lr")
BBYOL = Method("BBYOL", "BYOL", "csghmc", "lr")
ENSEMBLE = Method("EnsembleBYOL", "BYOL", "sgd", "sgd_lr", restarts=True)
MATCHED = Method("Step-matched SGD", "BYOL", "cyclic", "lr", 0.5)  # cSGHMC moves by lr / 2
SIMCLR = Method("SimCLR", "SimCLR", "sgd", "simclr_lr")
SNAP_SIMCLR = Method("SnapSimCLR", "SimCLR", "cyclic", "simclr_lr")
BSIMCLR = Method("BSimCLR", "SimCLR", "csghmc", "simclr_lr")
PARASIAM = Method("ParaSiam", "ParaSiam", "cyclic", "fold_lr")
CROSSSIAM = Method("CrossSiam", "CrossSiam", "cyclic", "fold_lr")
BCROSSSIAM = Method("BCrossSiam", "CrossSiam", "csghmc", "fold_lr", 2.0)  # CrossSiam's own step
MATCHED_CROSSSIAM = replace(CROSSSIAM, name="Step-matched CrossSiam", keeps_cycles=True)
RESTARTS = [replace(BBYOL, name=f"BBYOL lr x{scale}", scale=scale) for scale in (0.5, 1.5)]
TEMPERATURES = [replace(BBYOL, name=f"BBYOL T={t:g}", temperature=t) for t in (0.0, 0.01, 1.0)]
