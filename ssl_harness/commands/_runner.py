"""Works through a plan: checks what is stored, runs each job, saves what it finds, reports."""

import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from tqdm import tqdm

from ..released.findings import refile
from ..report.pieces import identity, precedence, save_findings, sort_findings
from ..report.writer import write_report
from ..work._findings import Findings
from ..work.forecast import Forecast
from ..work.jobs import Job
from ..work.lab import Lab
from ..work.plan import Plan
from ..work.specs import Distances, Logits
from ..work.store import Payload, Store


class NotStored(Exception):
    pass


class Finished(Store):
    """A store in which nothing is trained."""

    def once(self, spec: object, compute: Callable[[], Payload]) -> Payload:
        if not isinstance(spec, Logits | Distances) and not self.done(spec):
            raise NotStored
        return super().once(spec, compute)


def run_plan(
    plan: Plan, experiment: Callable[[Lab, Job], Findings], idea_files: Iterable[Path] = ()
) -> None:
    store = Store(plan.request.out)
    store.open(idea_files)
    for spec in dict.fromkeys(spec for job in plan.jobs for spec in job._units()):
        store.verify(spec)
    refile(store, plan)
    sort_findings(store, plan)  # so that a damaged file of results shows now as well

    lead_job = min(plan.jobs, key=lambda job: precedence(identity(job)))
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

    def redo(piece: Payload) -> Findings | None:
        """Another command's job, from the store alone."""
        with suppress(NotStored):
            if plan.job_of and (job := plan.job_of(piece)):
                return experiment(replace(lab, store=Finished(store.root)), job)
        return None

    for found in filter(None, map(redo, sort_findings(store, plan)[1])):  # for a changed metric
        save_findings(store, plan, found)
    write_report(store, plan, lead, redo)
