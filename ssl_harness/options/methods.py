"""A method crosses an objective with an update rule. It may add an augmentation of its own.

The tables of all three are in evaluate.py.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ..errors import UserError, unknown


@dataclass(frozen=True)
class Objective:
    # (each network's (encoder, projector, predictor), the run's settings) -> the model
    build: Callable[[Any, Any], torch.nn.Module]
    settings: tuple[str, ...] = ("tau", "simclr_temperature")  # which of these two are in its key
    cross_validated: bool = False  # it trains k networks on k folds, as in P2
    per_cycle: int = 3  # the snapshots that a sampler keeps from each cycle, for P1's Table 1


@dataclass(frozen=True)
class Rule:
    # (θ, the run's settings, the number of images n, the steps in a cycle K) -> the optimiser
    build: Callable[[Any, Any, int, int], torch.optim.Optimizer]
    sampler: bool = True  # it reads `temperature` and `explore`, and keeps its cycles in P2 too
    cyclical: bool = True  # for the figure of step sizes: the rate follows the cosine ...
    step: float = 1.0  # ... and a step is this many times the rate


@dataclass(frozen=True)
class Method:
    name: str
    objective: str  # a row of OBJECTIVES, or "Random" for the untrained encoder
    rule: str  # a row of RULES
    lr: str = ""  # the setting that holds its rate, if not `lr` (with folds, `fold_lr`) ...
    scale: float = 1.0  # ... and a factor on that
    temperature: float | None = None  # if not the setting's
    loses_momentum: bool = False  # as the sampler does in the code of P1's authors
    restarts: bool = False  # members come from independent runs, which share the budget
    dense: bool = False  # all the snapshots of each cycle are evaluated as well
    keeps_cycles: bool = False  # with folds, it has a sampler's cycles and snapshots, even as SGD
    reseeded: bool = False  # its last encoder also makes an ensemble, by fine-tuning's seeds alone
    augmentation: str = ""  # a row of AUGMENTATIONS


@dataclass(frozen=True)
class Wiring:
    """What evaluate.py hands to the command: its tables."""

    objectives: dict[str, Objective]
    rules: dict[str, Rule]
    augmentations: dict[str, Callable] = field(default_factory=dict)

    def has_folds(self, *methods: Method) -> bool:
        """Are these P2's? The untrained encoder takes its folds from the methods beside it."""
        return any(map(self._is_cross_validated, methods))

    def _is_cross_validated(self, method: Method) -> bool:
        if method.objective == "Random":
            return False
        if method.objective not in self.objectives:
            raise unknown("objective", method.objective, self.objectives)
        if method.rule not in self.rules:
            raise unknown("update rule", method.rule, self.rules)
        return self.objectives[method.objective].cross_validated

    def chosen(self, methods: Sequence[Method], names: Sequence[str]) -> list[Method]:
        """All of an experiment's methods. With `names`, those among them that suit it."""
        listed = [method for method in methods if not names or method.name in names]
        named = (self.named(name, methods) for name in dict.fromkeys(names))
        return listed + [method for method in named if method and method not in listed]

    def named(self, name: str, methods: Sequence[Method]) -> Method | None:
        """One of an experiment's `methods`, or an OBJECTIVE+RULE, or either +AUGMENTATION."""
        for method in methods:
            if method.name == name:
                return method
        first, _, last = name.rpartition("+")
        if not first:
            return None
        if last in self.rules:
            crossed = Method(name, first, last)
            return crossed if self.has_folds(crossed) == self.has_folds(*methods) else None
        if last not in self.augmentations:
            raise unknown("update rule or augmentation", last, [*self.rules, *self.augmentations])
        plain = self.named(first, methods)
        if plain and plain.augmentation:
            raise UserError(f"'{name}' has two augmentations. Write one function that does both.")
        return plain and replace(plain, name=name, augmentation=last, reseeded=False)
