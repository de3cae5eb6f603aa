"""The three steps of evaluate.py's `main`: plan the jobs, run them, and write the report."""

import atexit
import gc
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from tqdm import tqdm

from ..export import predict
from ..export.files import export
from ..files import locked
from ..options.cli import parse
from ..options.methods import Wiring
from ..report.joining import results_to_report
from ..report.tables import align
from ..report.writer import write_report
from ..work import tags, versions
from ..work.edits import SHIPPED, current_code
from ..work.jobs import Job
from ..work.migration import open_store
from ..work.plan import Plan
from ..work.results import (
    export_order,
    heading_of,
    mark_as_used,
    read_results,
    result_of,
    run_and_save,
)
from . import compare
from .workers import count_for, share_out

TOOLS = {"predict": predict.main, "compare": compare.main}  # these use what a run has left


def run_tool(argv: Sequence[str] | None) -> bool:
    """Run `predict` or `compare`, if that is the command's first word. Was it?"""
    if argv is None:  # it is a command, so this process is ours
        _spare_the_collector()
    first, *rest = (sys.argv[1:] if argv is None else argv) or [""]
    if first in TOOLS:
        TOOLS[first](rest)
    return first in TOOLS


def _spare_the_collector() -> None:
    """Python would search torch's million objects for garbage, again and again, and at its exit."""
    gc.freeze()
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)


def plan_jobs(argv: Sequence[str] | None, wiring: Wiring, script: str) -> Plan:
    """Read the flags, load the images, and see what is stored. `script` is evaluate.py's path."""
    code = current_code(Path(script), argv)
    request = parse(sys.argv[1:] if argv is None else argv, wiring)
    print(request.headline())
    plan = Plan(request, code)
    print(*plan.sources.notes, sep="\n")
    if not request.dry_run:
        open_store(plan.store)
    plan.earlier_results = read_results(plan.folder, plan.given)
    tags.give_tags(plan)
    if request.dry_run:
        _list_jobs(plan)
    return plan


def _list_jobs(plan: Plan) -> None:
    table, seen = [["experiment", "job", "pre-trained on", "data", "pre-training"]], []
    for job in plan.jobs:
        state = f"{job.steps:,} steps" if job.runs[0].epochs else "none"
        if job.encoder_file in seen:
            state += ", shared"
        elif plan.store.is_finished(job.runs[0]):
            state += ", stored"
        seen.append(job.encoder_file)
        table.append([job.experiment, job.name, job.unlabelled.name, job.train.name, state])
    print("", *align(table, text_columns=5), "", sep="\n")
    for download, is_here in plan.sources.downloads.items():
        state = "already here" if is_here else f"to download from {download.url}"
        print(f"{download.filename} ({download.megabytes} MB): {state}")


def run_jobs(plan: Plan, run_paper: Callable) -> None:
    """Call `run_paper` with each job that has no result yet, and save what it finds."""
    version, jobs = versions.register(plan.store, plan.code), []
    for job in plan.jobs:
        job.version, job.starts_a_run = version, plan.request.retrain
        if result := result_of(job, plan.earlier_results):
            mark_as_used(result, plan.earlier_results)
        else:
            jobs.append(job)
    tags.record(plan)
    _say_what_will_run(plan, version, jobs)

    exported = min(plan.jobs, key=lambda job: export_order(heading_of(job)))
    count = count_for(plan.request, plan.code, len(jobs))
    if count > 1:  # the longest first, so that the processes finish together
        jobs.sort(key=lambda job: -job.steps * job.folds)
    jobs.sort(key=lambda job: job.method.name in SHIPPED["methods"])  # a typo in yours shows first
    if count > 1:  # this process takes the first, and so has its networks
        jobs.sort(key=lambda job: job is not exported)
    task = partial(_run_job, run_paper, jobs, exported, plan.folder, time.time())
    share_out(task, len(jobs), count, plan.request.device, plan.code)
    tags.marker_of(plan).unlink(missing_ok=True)


def _say_what_will_run(plan: Plan, version: str, jobs: list[Job]) -> None:
    if plan.code.fingerprint:
        edited = ", ".join(["a program"] * plan.code.is_program + [*plan.code.edited])
        diff = plan.store.root / f"code/{version.replace(' ', '-')}.diff"
        print(f"note: this is {version} of the code ({edited}). Its changes are in {diff}")
    if plan.code.fingerprint and plan.request.resume:
        print("note: --resume assumes that no file or variable that your code reads has changed.")
    for job in jobs:
        if job.adopted:
            files = ", ".join(versions.files_that_differ(plan.store, version, job.adopted))
            source = f"{Path(job.encoder_file).parent}, from {job.adopted}"
            since = f" That code differs from this in {files}." if files else ""
            print(f"note: {job.name} is not pre-trained: it adopts {source}.{since}")
    if done := len(plan.jobs) - len(jobs):
        print(f"note: {done} of {len(plan.jobs)} jobs have their results already.")
    if any(plan.store.checkpoint_path(run).exists() for job in jobs for run in job.runs):
        print("note: a pre-training that was stopped now goes on.")


def _run_job(
    run_paper: Callable, jobs: list[Job], exported: Job, folder: Path, start: float, i: int
) -> None:
    job, elapsed = jobs[i], tqdm.format_interval(time.time() - start)
    print(f"[{i + 1}/{len(jobs)}, {elapsed}] {job.experiment} on {job.train.name}: {job.name}")
    run_and_save(job, run_paper, folder)
    if job is not exported:
        job.free_networks()


def report(plan: Plan) -> None:
    """Write the report of this command's jobs, and of all earlier ones that belong with them."""
    with locked(plan.store.work / "report"):
        results, remarks = results_to_report(plan)
        write_report(plan, results, remarks, export(plan, results))
