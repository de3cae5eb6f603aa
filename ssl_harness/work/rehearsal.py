"""A few steps of each method, before any of them trains. A typo in edited code then shows at once.

A rehearsal runs a copy of the job, with a very short cycle. `stored.sample` takes that one cycle,
and ends the rehearsal. Nothing of it is kept.
"""

import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from . import reuse
from .jobs import Job, set_current_job
from .plan import Plan
from .results import heading_of, path_of_result
from .specs import describe
from .stored import NotStored

CYCLE_STEPS = 5  # the fewest that reach a sampler's noise


def rehearse(plan: Plan, jobs: list[Job], run_paper: Callable) -> None:
    """`jobs` are in the order in which they will run. The first needs no rehearsal."""
    seen = {_parts_of(jobs[0])}
    for job in jobs[1:]:
        if _parts_of(job) not in seen and _will_train(job):
            seen.add(_parts_of(job))
            print(f"Trying a few steps of {job.method.name}, to find any mistake early")
            trial = _shortened(plan, job)
            set_current_job(trial)
            with suppress(NotStored), warnings.catch_warnings(action="ignore"):  # of its shortness
                run_paper(trial)


def _parts_of(job: Job) -> tuple[str, ...]:
    run = job.runs[0]
    return run.objective, run.rule, run.augmentation, run.encoder


def _will_train(job: Job) -> bool:
    spec = reuse.find(job, "pretraining", describe(job.runs[0]))
    is_stored = job.store.is_finished("pretraining", spec) or path_of_result(job).exists()
    return job.runs[0].epochs > 0 and not is_stored


def _shortened(plan: Plan, job: Job) -> Job:
    """A new job like this one. Its run is one epoch, which is cut into short cycles."""
    alike = plan.jobs_of(job.experiment, [job.method], [job.seed])
    trial = next(each for each in alike if heading_of(each) == heading_of(job))
    run = replace(job.runs[0], epochs=1, min_steps=max(job.runs[0].min_steps, CYCLE_STEPS))
    trial.runs, trial.is_rehearsal, trial.may_train = [run], True, False
    trial.runs = [replace(run, cycles=trial.steps // CYCLE_STEPS)]
    return trial
