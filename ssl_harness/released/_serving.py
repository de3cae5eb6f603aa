"""Joins release 1.2's functions, in _evaluate.py, to the evaluate.py of today.

Its `experiment`, `bayesian_ssl` and `cross_validation` run today's wiring. But once a program has
replaced a name that only 1.2's wiring uses, such as `evaluate.assess`, that wiring runs instead.
"""

from functools import wraps
from typing import Any
from weakref import WeakSet

from ..work.jobs import Job
from ..work.lab import Lab
from . import NAMES, _evaluate

ORIGINALS = {name: value for name, value in vars(_evaluate).items() if not name.startswith("_")}
SUCCESSORS = {"bayesian_ssl": "sample_and_average", "cross_validation": "cross_validate"}
COMMAND = {"parse", "make_plan", "match_code", "run_plan", "dry_run", "experiment"}
_served: WeakSet[Any] = WeakSet()


def replaced(namespace: dict[str, Any]) -> dict[str, Any]:
    """The former names that a program has set on the module."""
    names = (namespace.keys() - namespace["_own"]) & NAMES["evaluate"].keys() & ORIGINALS.keys()
    given = {name: namespace[name] for name in names}
    return {n: v for n, v in given.items() if v is not ORIGINALS[n] and v not in _served}


def _point_at(namespace: dict[str, Any]) -> bool:
    """Give 1.2's functions the module's present names. Is any part of their wiring replaced?"""
    shared = namespace["_own"] & {*ORIGINALS, "sample_encoders", "fold_distances"}
    names = ORIGINALS | {name: namespace[name] for name in shared}
    names["experiment"] = function(namespace, "experiment")
    vars(_evaluate).update(names | (changed := replaced(namespace)))
    return not changed.keys() <= COMMAND


def function(namespace: dict[str, Any], name: str) -> Any:
    def wiring(job: Job) -> Any:
        paper = "cross_validation" if job.method.cross_validated else "bayesian_ssl"
        today = namespace[SUCCESSORS.get(name, SUCCESSORS[paper])]
        return ORIGINALS[name] if _point_at(namespace) else today

    def run(lab: Lab, job: Job) -> Any:
        if (chosen := wiring(job)) is ORIGINALS[name]:
            return chosen(lab, job)
        return namespace["Work"](lab, job)._run(chosen)

    def call(*given: Any, **named: Any) -> Any:
        _point_at(namespace)
        return ORIGINALS[name](*given, **named)

    served: Any = wraps(ORIGINALS[name])(run if name in ("experiment", *SUCCESSORS) else call)
    served.wiring = wiring
    _served.add(served)
    return served
