"""The three steps of evaluate.py's `main`: plan the jobs, run them, and write the report."""

import secrets
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from tqdm import tqdm

from ..export import predict
from ..export.choice import choose_export
from ..files import locked
from ..options.cli import parse
from ..options.methods import Wiring
from ..report.tables import align
from ..report.writer import write_report
from ..work import reuse
from ..work.edits import current_code
from ..work.jobs import Job
from ..work.migration import open_store
from ..work.plan import Plan
from ..work.rehearsal import rehearse
from ..work.results import export_order, heading_of, run_and_save
from ..work.specs import describe, key
from ..work.store import read_json, write_json
from . import compare
from .joining import join_other_commands
from .workers import count_for, share_out

TOOLS = {"predict": predict.main, "compare": compare.main}  # these use what a run has left


def run_tool(argv: Sequence[str] | None) -> bool:
    """Run `predict` or `compare`, if that is the command's first word. Was it?"""
    first, *rest = (sys.argv[1:] if argv is None else argv) or [""]
    if first in TOOLS:
        TOOLS[first](rest)
    return first in TOOLS


def plan_jobs(argv: Sequence[str] | None, wiring: Wiring, script: str) -> Plan:
    """Read the flags, load the images, and say what was found. `script` is evaluate.py's path."""
    code = current_code(Path(script), argv)
    request = parse(sys.argv[1:] if argv is None else argv, wiring)
    print(request.headline())
    plan = Plan(request, code)
    print(*plan.sources.notes, sep="\n")
    if code.is_program:
        print("note: a program that calls main reuses nothing without --adopt.")
    elif code.edited:
        advice = (
            "Each new edit trains afresh. To keep the baselines that it does not touch, name them, "
            "as in --adopt Random BBYOL."
        )
        edited = f"note: you have edited {', '.join(code.edited)}."
        print(f"{edited} {advice}" if request.adopt is None else edited)
    if request.dry_run:
        _list_jobs(plan)
    return plan


def _list_jobs(plan: Plan) -> None:
    table = [["experiment", "job", "pre-trained on", "data", "pre-training"]]
    seen, retrains = [], plan.request.retrain or _stopped_retrain(plan)
    for job in plan.jobs:
        spec = reuse.find(job, "pretraining", describe(job.runs[0]))
        state = f"{job.steps:,} steps" if job.runs[0].epochs else "none"
        is_retrained = retrains and not _is_spared(plan, job)
        if spec in seen:
            state += ", shared"
        elif plan.store.is_finished("pretraining", spec) and not is_retrained:
            state += ", stored"
        seen.append(spec)
        table.append([job.experiment, job.name, job.unlabelled.name, job.train.name, state])
    print("", *align(table, text_columns=5), "", sep="\n")
    for download, is_here in plan.sources.downloads.items():
        state = "already here" if is_here else f"to download from {download.url}"
        print(f"{download.filename} ({download.megabytes} MB): {state}")


def run_jobs(plan: Plan, run_paper: Callable) -> Job:
    """Call `run_paper` with each job, and save what it finds. Returns the job to export."""
    open_store(plan.store)
    _begin_retraining(plan)
    exported = min(plan.jobs, key=lambda job: export_order(heading_of(job)))
    others = [job for job in plan.jobs if job is not exported]
    count = count_for(plan.request, plan.code, len(plan.jobs))
    if count > 1:  # the longest first, so that the processes finish together
        others.sort(key=lambda job: -job.steps * job.folds)
    jobs = [exported, *others]  # this process runs the first, and keeps its networks
    if plan.code.fingerprint:  # it has been edited
        rehearse(plan, jobs, run_paper)
    task = partial(_run_job, run_paper, jobs, time.time())
    share_out(task, len(jobs), count, plan.request.device, plan.code)
    return exported


def _run_job(run_paper: Callable, jobs: list[Job], start: float, i: int) -> None:
    job, elapsed = jobs[i], tqdm.format_interval(time.time() - start)
    print(f"[{i + 1}/{len(jobs)}, {elapsed}] {job.experiment} on {job.train.name}: {job.name}")
    run_and_save(job, run_paper)
    if i > 0:
        job.free_networks()


def report(plan: Plan, run_paper: Callable, exported: Job) -> None:
    """Write the report of this command's jobs, and of all earlier ones that belong with them."""
    with locked(plan.store.work / "report"):
        results, exported, remarks = join_other_commands(plan, run_paper, exported)
        write_report(plan, results, remarks, choose_export(exported))
    _retraining_marker(plan).unlink(missing_ok=True)


def _begin_retraining(plan: Plan) -> None:
    """--retrain adds a random token to its tags. A marker keeps it until the command has ended."""
    with locked(path := _retraining_marker(plan)):
        token = _stopped_retrain(plan)
        if token:
            print("note: this command was stopped in a --retrain, which now goes on.")
        elif plan.request.retrain:
            token = secrets.token_hex(3)
            write_json(path, {"retrain": True, "token": token})
    for job in plan.jobs:
        if token and not _is_spared(plan, job):
            job.retrain_token, job.adopts = token, False


def _is_spared(plan: Plan, job: Job) -> bool:
    """A --retrain spares the methods that --adopt names. If that names none, it spares none."""
    return job.method.name in (plan.request.adopt or ())


def _stopped_retrain(plan: Plan) -> str:
    """Its token, if this same command was stopped in one."""
    path = _retraining_marker(plan)
    marker = read_json(path) if path.exists() else {}
    return marker["token"] if marker.get("retrain") else ""


def _retraining_marker(plan: Plan) -> Path:
    command = [plan.group, [(job.experiment, job.train.name, job.name) for job in plan.jobs]]
    return plan.store.work / f"unfinished/{key(command)}{plan.code.fingerprint}.json"
