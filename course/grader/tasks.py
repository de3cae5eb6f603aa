"""The assignments in the order of their weeks, with each function's checks and points."""

from collections.abc import Callable
from typing import Any

from . import losses, metrics, sampler
from .exam import Exam

Check = Callable[[Any, Exam], None]
CHECKS: dict[str, dict[str, dict[Check, int]]] = {
    "byol": {
        "regression_loss": {losses.regression_loss: 3},
        "ema_update": {losses.ema_update: 3},
        "BYOL.loss": {losses.byol_loss: 4},
    },
    "simclr": {"nt_xent": {losses.nt_xent: 8}, "SimCLR.loss": {losses.simclr_loss: 2}},
    "ood": {
        "marginalize": {metrics.marginalize: 2},
        "nll": {metrics.nll: 1},
        "reliability": {metrics.reliability: 2},
        "ece": {metrics.ece: 1},
        "entropy": {metrics.entropy: 1},
        "mutual_information": {metrics.mutual_information: 1},
        "auroc": {metrics.auroc: 2},
    },
    "csghmc": {
        "cyclical_lr": {sampler.cyclical_lr: 2},
        "is_noisy": {sampler.is_noisy: 1},
        "is_sample": {sampler.is_sample: 1},
        "CSGHMC.step": {
            sampler.step_update: 2,
            sampler.step_noise: 2,
            sampler.step_state: 1,
            sampler.step_closure: 1,
        },
    },
    "frechet": {
        "sqrtm_psd": {metrics.sqrtm_psd: 3},
        "frechet_distance": {metrics.frechet_distance: 5},
        "noise_floor": {metrics.noise_floor: 2},
    },
    "crosssiam": {
        "stratified_folds": {losses.stratified_folds: 2},
        "four_pair_loss": {losses.four_pair_loss: 2},
        "ParaSiam.loss": {losses.parasiam_loss: 3},
        "CrossSiam.targets": {losses.crosssiam_targets: 3},
    },
}
TASKS = {  # assignment -> function -> points
    name: {task: sum(parts.values()) for task, parts in tasks.items()}
    for name, tasks in CHECKS.items()
}
