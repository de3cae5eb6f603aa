"""The assignments in the order of their weeks, with each function's checks and points."""

from collections.abc import Callable
from typing import Any

from . import losses, metrics, sampler
from .exam import Exam

Check = Callable[[Any, Exam], None]


def _split(formula: float, edge_cases: float, gradient: float = 0) -> dict[str, float]:
    """The points for each part of one check. Edge cases include images, and another device."""
    parts = {"formula": formula, "gradient": gradient, "edge cases": edge_cases}
    return {part: points for part, points in parts.items() if points}


CHECKS: dict[str, dict[str, dict[Check, Any]]] = {
    "byol": {
        "regression_loss": {losses.regression_loss: _split(1.5, 0.5, gradient=1)},
        "ema_update": {losses.ema_update: _split(2, 1)},
        "BYOL.loss": {losses.byol_loss: _split(2, 1, gradient=1)},
    },
    "simclr": {
        "nt_xent": {losses.nt_xent: _split(4, 2, gradient=2)},
        "SimCLR.loss": {losses.simclr_loss: _split(1, 0.5, gradient=0.5)},
    },
    "ood": {
        "marginalize": {metrics.marginalize: _split(1.5, 0.5)},
        "nll": {metrics.nll: _split(0.75, 0.25)},
        "reliability": {metrics.reliability: _split(1.5, 0.5)},
        "ece": {metrics.ece: _split(0.75, 0.25)},
        "entropy": {metrics.entropy: _split(0.75, 0.25)},
        "mutual_information": {metrics.mutual_information: _split(0.75, 0.25)},
        "auroc": {metrics.auroc: _split(1.5, 0.5)},
    },
    "csghmc": {
        "cyclical_lr": {sampler.cyclical_lr: 1},
        "is_noisy": {sampler.is_noisy: 0.5},
        "is_sample": {sampler.is_sample: 0.5},
        "CSGHMC.step": {
            sampler.step_update: 2,
            sampler.step_noise: 2,
            sampler.step_state: 0.5,
            sampler.step_closure: 0.5,
        },
        "sample": {sampler.sample: _split(2, 1)},
    },
    "frechet": {
        "sqrtm_psd": {metrics.sqrtm_psd: _split(2, 1)},
        "frechet_distance": {metrics.frechet_distance: _split(3.5, 1.5)},
        "noise_floor": {metrics.noise_floor: _split(1.5, 0.5)},
    },
    "crosssiam": {
        "stratified_folds": {losses.stratified_folds: _split(1.5, 0.5)},
        "four_pair_loss": {losses.four_pair_loss: _split(1, 0.5, gradient=0.5)},
        "ParaSiam.loss": {losses.parasiam_loss: _split(2, 0.5, gradient=0.5)},
        "CrossSiam.targets": {losses.crosssiam_targets: _split(2.5, 0.5)},
    },
}
CALLS = {  # a task -> the earlier ones on which it builds
    "BYOL.loss": ["regression_loss"],
    "SimCLR.loss": ["nt_xent"],
    "ece": ["reliability"],
    "mutual_information": ["marginalize", "entropy"],
    "CSGHMC.step": ["cyclical_lr", "is_noisy"],
    "sample": ["is_sample"],
    "frechet_distance": ["sqrtm_psd"],
    "noise_floor": ["frechet_distance"],
    "ParaSiam.loss": ["four_pair_loss"],
}


def _parts_of(assignment: str, task: str) -> list[tuple[Check, str, float]]:
    """Each check with a part of it, or "" for all of it, and the points for that."""
    return [
        (check, part, points)
        for check, worth in CHECKS[assignment][task].items()
        for part, points in (worth if isinstance(worth, dict) else {"": worth}).items()
    ]


def _plain(points: float) -> float:
    return int(points) if points == int(points) else points


TASKS = {  # assignment -> function -> points
    name: {task: _plain(sum(part[2] for part in _parts_of(name, task))) for task in tasks}
    for name, tasks in CHECKS.items()
}
