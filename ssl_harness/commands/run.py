"""The main command: from flags to jobs, through each job, to the report."""

import copy
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial

from tqdm import tqdm

from ..errors import UserError, clear_failures, is_out_of_memory
from ..files import locked
from ..options.cli import parse
from ..options.experiments import EXPERIMENTS
from ..options.methods import Wiring
from ..report.tables import align
from ..report.writer import write_report
from ..views import epoch_of
from ..work import results, stored
from ..work.edits import Code
from ..work.jobs import Job, pretrainings
from ..work.migration import open_store
from ..work.plan import Plan
from ..work.specs import key
from ..work.store import NotStored, Payload, read_json, running
from . import compare, predict
from .workers import count_for, share_out

COMMANDS = {"predict": predict.main, "compare": compare.main}  # these use what a run has left


def run_command(argv: Sequence[str] | None, wiring: Wiring) -> int:
    argv = sys.argv[1:] if argv is None else argv
    with clear_failures():
        if argv and argv[0] in COMMANDS:
            return COMMANDS[argv[0]](argv[1:])
        request = parse(argv, wiring)
        print(request.headline())
        plan = Plan(request)
        print(*plan.sources.notes, sep="\n")
        look_for_edits(plan)
        if request.dry_run:
            print(*dry_run(plan), sep="\n")
        else:
            run_plan(plan)
    return 0


def stages(wiring: Wiring, job: Job) -> dict[str, Code]:
    found = {"pre-training": Code(wiring.pretrain, rows=stored.rows_of(job.runs[0]))}
    found |= {"fine-tuning": Code(stored.finetune)} if job.folds == 1 else {}
    return found | {"probing": Code(stored.probe), "predicting": Code(stored.predict)}


def whole_code(paper: Callable, experiment: str, method: object, rows: dict[str, str]) -> Code:
    """All that a job's numbers depend on, apart from its flags and its images."""
    row = EXPERIMENTS[experiment]
    values = [(name, value) for name, (value, _) in (*row.changes.items(), *row.on_a_cpu.items())]
    own = [method] if method in row.methods else []  # an OBJECTIVE+RULE is known by its name
    return Code(paper, Job, pretrainings, [values, row.measures], *own, rows=rows)


def look_for_edits(plan: Plan) -> None:
    """Before any of your code has run, take its versions, and say which stages it is in."""
    wiring, store, yours = plan.request.wiring, plan.store, dict[str, list[str]]()
    for job in {(job.experiment, job.method): job for job in plan.jobs}.values():
        paper = wiring.p2 if job.folds > 1 else wiring.p1
        store.first_version(
            whole_code(paper, job.experiment, job.method, stored.rows_of(job.runs[0]))
        )
        for stage, code in stages(wiring, job).items():
            if store.version(code):
                yours[stage] = yours.get(stage, []) + code.files
    if yours:
        files = sorted({file for found in yours.values() for file in found})
        store.note(f"your code in {', '.join(files)} is used in {' and '.join(yours)}")


def dry_run(plan: Plan) -> Iterator[str]:
    table, seen = [["experiment", "job", "pre-trained on", "data", "pre-training"]], set()
    for job in plan.jobs:
        run, n = job.runs[0], len(job.unlabelled)
        state = f"{steps_of(job):,} steps" if n and run.epochs else "none"
        is_ours = not stages(plan.request.wiring, job)["pre-training"].yours
        if run in seen:
            state += ", shared"
        elif is_ours and not plan.request.retrain and plan.store.path("pretraining", run).exists():
            state += ", stored"
        seen.add(run)
        table.append([job.experiment, job.name, job.unlabelled.name, job.train.name, state])
    yield from ("", *align(table, text_columns=5), "")
    for download, is_here in plan.sources.downloads.items():
        state = "already here" if is_here else f"to download from {download.url}"
        yield f"{download.filename} ({download.megabytes} MB): {state}"


def steps_of(job: Job) -> int:
    """Of its pre-trainings together."""
    run, smallest = job.runs[0], len(job.unlabelled) // job.folds
    steps, _ = epoch_of(smallest, run.folds, run.batch_size, run.min_steps)
    return len(job.runs) * run.epochs * steps


def run_job(papers: tuple[Callable, Callable], job: Job) -> Job:
    """Do the job, and save what it finds for the report."""
    paper = papers[running(job).folds > 1]
    code = whole_code(paper, job.experiment, job.method, stored.rows_of(job.runs[0]))
    version = job.store.first_version(code)
    job.members = [*(paper(job) or ())]
    results.save_piece(job, {"results": version} if version else {}, code.files)
    return job


def announce_and_run(papers: tuple, jobs: list[Job], start: float, i: int) -> None:
    job, elapsed = jobs[i], tqdm.format_interval(time.time() - start)
    print(f"[{i + 1}/{len(jobs)}, {elapsed}] {job.experiment} on {job.train.name}: {job.name}")
    run_job(papers, job)
    if i:  # only the lead's networks are needed again
        job.members, job.projectors, job.far, job.untrained = [], [], {}, None


def run_plan(plan: Plan) -> None:
    request, store = plan.request, plan.store
    open_store(store)
    command = key([plan.group, [(job.experiment, job.train.name, job.name) for job in plan.jobs]])
    unfinished = store.begin(command, request.retrain)
    for job in plan.jobs:
        job.about |= {"given": plan.given, "notes": plan.sources.notes}

    # The lead is the job that is exported. It comes first, since this process must run it.
    lead = min(plan.jobs, key=lambda job: results.precedence(results.identity(job)))
    jobs = [job for job in plan.jobs if job is not lead]
    if (count := count_for(request, len(plan.jobs))) > 1:
        jobs.sort(key=lambda job: -steps_of(job) * job.folds)
    jobs, papers = [lead, *jobs], (request.wiring.p1, request.wiring.p2)
    task = partial(announce_and_run, papers, jobs, time.time())
    try:
        share_out(task, len(jobs), count, request.device)
        with locked(store.work / "report"):
            write_report(plan, *join_other_commands(plan, lead))
    except Exception as error:  # a mistake in the code ends a command, and anything else stops it
        if not (isinstance(error, UserError | OSError) or is_out_of_memory(error)):
            unfinished.unlink(missing_ok=True)
        raise
    unfinished.unlink(missing_ok=True)


def join_other_commands(plan: Plan, lead: Job) -> tuple[list[Payload], Job]:
    """The results of every job with these settings that this code has made, and their lead."""
    request, wiring = plan.request, plan.request.wiring

    @cache
    def code_of(experiment: str, name: str) -> Payload | None:
        with suppress(KeyError, ValueError, UserError):  # the tables may no longer have it
            (method,) = wiring.chosen(EXPERIMENTS[experiment].methods, [name])
            s, has_folds = request.settings(experiment)[0], wiring.has_folds(method)
            encoder = s.fold_encoder if has_folds else s.encoder
            rows = {"OBJECTIVES": method.objective, "RULES": method.rule, "ENCODERS": encoder}
            code = whole_code(wiring.p2 if has_folds else wiring.p1, experiment, method, rows)
            return {"results": plan.store.first_version(code)} if code.yours else {}
        return None

    def is_current(piece: Payload) -> bool:
        is_wanted = request.adopt or not piece.get("adopted")
        return is_wanted and piece.get("code", {}) == code_of(piece["experiment"], piece["method"])

    def replay(piece: Payload) -> Job | None:
        """Another command's job, if it needs no training."""
        name, store = piece["experiment"], copy.copy(plan.store)
        store.is_replaying = True
        with suppress(NotStored, UserError):
            s = replace(request.settings(name)[0], seeds=(piece["seed"],))
            for job in plan.jobs_of(name, s, [piece["method"]]):
                if (job.train.name, job.folds) == (piece["data"], piece.get("folds", 1)):
                    about = job.about | {"given": plan.given, "notes": piece.get("notes", [])}
                    return run_job((wiring.p1, wiring.p2), replace(job, store=store, about=about))
        return None

    for path in sorted(plan.store.work.glob("results-*/*.json")):  # 1.0 filed these by their paths
        job = results.is_of_1_0(piece := read_json(path), request) and replay(piece)
        is_same = job and job.samples[0].file == piece["encoder"]
        if is_same and path.parent != results.folder_of(plan.store):
            path.unlink()
    for piece in results.read_pieces(plan, is_current)[1]:  # a metric has been edited, perhaps
        if code_of(piece["experiment"], piece["method"]) is not None:
            replay(piece)
    pieces, others = results.read_pieces(plan, is_current)
    if others:
        jobs = dict.fromkeys(f"{piece['method']} at seed {piece['seed']}" for piece in others)
        plan.sources.note(f"left out, because other code computed them: {', '.join(jobs)}")
    ours = results.precedence(results.identity(lead))
    ahead = sorted((p for p in pieces if results.precedence(p) < ours), key=results.precedence)
    lead = next(filter(None, map(replay, ahead)), lead)
    lead.store = plan.store
    return pieces, running(lead)
