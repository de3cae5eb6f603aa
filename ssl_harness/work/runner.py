"""Works through a plan: checks what is stored, runs each job, saves what it finds, reports."""

import time
from collections.abc import Callable, Iterable
from pathlib import Path

from tqdm import tqdm

from ..report.pieces import gather, save_findings
from ..report.results import Findings
from ..report.writer import write_report
from .forecast import Forecast
from .jobs import Job
from .lab import Lab
from .plan import Plan
from .store import Store


def stored_work(job: Job) -> Iterable[object]:
    yield from job.runs
    for spec in job.classifiers():
        yield spec
        yield from (job.logits(spec, images.key) for images in (job.inputs.test, *job.inputs.ood))
    yield from map(job.distances, job.members[: job.folds])


def run_plan(
    plan: Plan, experiment: Callable[[Lab, Job], Findings], idea_files: Iterable[Path] = ()
) -> None:
    store = Store(plan.request.out)
    store.open(idea_files)
    for spec in dict.fromkeys(spec for job in plan.jobs for spec in stored_work(job)):
        store.verify(spec)
    gather(store, plan)  # so that a damaged file of results shows now as well

    # The job whose predictions and encoder are exported. No score takes part in the choice.
    lead_job = min(
        plan.jobs, key=lambda job: (job.method.name != "BBYOL", job.method.rule == "none")
    )
    lab, start = Lab(store, plan.request.device, plan.weights, watched=True), time.monotonic()
    store.on_epoch = Forecast(store, plan.jobs).hear
    for number, job in enumerate(plan.jobs, 1):
        elapsed = tqdm.format_interval(time.monotonic() - start)
        where = f"{job.experiment} on {job.inputs.train.name}"
        print(f"[{number}/{len(plan.jobs)}, {elapsed}] {where}: {job.name}")
        found = experiment(lab, job)
        save_findings(store, plan, found)
        if job is lead_job:
            lead = found
    write_report(store, plan, lead)
