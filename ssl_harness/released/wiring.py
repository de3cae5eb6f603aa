"""The `build` of each shipped row of OBJECTIVES and RULES, for programs that call or wrap it.

The command does not use these: evaluate.py builds the same things by name.
"""

from collections.abc import Callable
from typing import Any

import torch

import byol
import crosssiam
import csghmc
import simclr


def byols(networks: Any, run: Any) -> list[byol.BYOL]:
    return [byol.BYOL(net.encoder, net.projector, net.predictor, run.tau) for net in networks]


def sgd_options(run: Any, n: int) -> dict[str, Any]:
    decay = 1 / n if run.prior else run.weight_decay  # 1 / n is the prior N(0, I) of Eq. 7
    return {"lr": run.lr, "momentum": run.momentum, "weight_decay": decay}


BUILD: dict[str, Callable[..., Any]] = {
    "BYOL": lambda nets, run: byols(nets, run)[0],
    "SimCLR": lambda nets, run: simclr.SimCLR(
        nets[0].encoder, nets[0].projector, run.simclr_temperature
    ),
    "ParaSiam": lambda nets, run: crosssiam.ParaSiam(byols(nets, run)),
    "CrossSiam": lambda nets, run: crosssiam.CrossSiam(byols(nets, run)),
    "sgd": lambda theta, run, n, K: torch.optim.SGD(theta, **sgd_options(run, n)),
    "cyclic": lambda theta, run, n, K: csghmc.CyclicSGD(
        theta, cycle_steps=K, **sgd_options(run, n)
    ),
    "csghmc": lambda theta, run, n, K: csghmc.CSGHMC(
        theta, run.lr, n, K, run.momentum, run.temperature, run.explore
    ),
}
