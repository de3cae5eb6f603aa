"""If you change a statement that a stage depends on, the stage is done again.

Each stage of a job has a label, which is part of its key in the store: "" for our own code, and
otherwise a hash of the edited definitions. So changing back brings the old work back.
`work/versions.json` serves the notes, and --adopt, which lets one label stand for another.
"""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from ..data import sources
from ..errors import UserError
from ..files import locked, write_atomically
from ..options.experiments import EXPERIMENTS
from . import plan as planning
from ._dependencies import Dependencies
from ._findings import Findings
from .jobs import Job
from .specs import Code, describe, key
from .store import Payload, Store, read_json, write_json
from .stored import Work

CALLS = {"finetuning": "finetune", "probe": "probe", "logits": "predict"}
STORED = "pretraining", *CALLS


def dependencies(stage: str, job: Job, wiring: Callable, is_named: bool) -> Dependencies:
    """`is_named`: some images are filed by their data set's name, so decoding them counts too."""
    run, is_tested = job.runs[0], job._measures("membership")
    names = run.objective, run.rule, run.encoder
    if stage in CALLS:
        return Dependencies((), Work).add(getattr(Work, CALLS[stage]))
    if stage == "results":
        found, row = Dependencies(names, Work), EXPERIMENTS[job.experiment]
        method = None if "+" in job.method.name else key(job.method)
        values = [(n, v) for n, (v, _) in (*row.changes.items(), *row.on_a_cpu.items())]
        found.note("ssl_harness.options.experiments", method, values, is_tested)
        return found.add(wiring, Work, Job, Findings)
    until = "sample" if run.epochs else "untrained"
    roots = [wiring, Work.__init__, Work.networks, getattr(Work, until)]
    roots += [Work.two_views] if run.epochs else []
    roots += [planning.with_few_images] if job.settings.pretrain_limit or is_tested else []
    roots += [sources.Sources.read, sources.read_named] if is_named else []
    return Dependencies(names, Work, until).add(*roots)


class Labels:
    def __init__(self, plan: planning.Plan, wiring: Callable[[Job], Callable]) -> None:
        self.plan, self.wiring, self.store = plan, wiring, Store(plan.request.out)
        self.found: dict[Any, Dependencies] = {}  # found once, since training may change a counter
        given = {source["contents"] for source in plan.given}
        self.is_named = not plan.request.data or not given.isdisjoint(sources.NAMED)
        self.record: Payload = {"edits": {}, "used": {}, "adopted": {}, "attempts": {}}

    def subject(self, stage: str, job: Job) -> str:
        """A stage of one method at some settings, whatever the seed and the images."""
        run = replace(job.runs[0], seed=0, images="", weights="", whiten=False, code="")
        return f"{stage}-{key(run)}"

    def own(self, stage: str, job: Job) -> str:
        slot = stage if stage in CALLS else (stage, job.experiment, job.method)
        if slot not in self.found:
            self.found[slot] = dependencies(stage, job, self.wiring(job), self.is_named)
        self.record["edits"][self.found[slot].label] = self.found[slot].edited
        return self.found[slot].label

    def stamp(self, job: Job) -> Job:
        """The job with its labels, and the number of times that --retrain has asked for it."""
        labels = {stage: self.own(stage, job) for stage in (*STORED, "results")}
        for stage, own in labels.items():
            labels[stage] = self.record["adopted"].get(f"{self.subject(stage, job)} {own}", own)
        job = replace(job, code=Code(**labels), attempt=0)
        return replace(job, attempt=self.record["attempts"].get(key(job.runs[0]), 0))

    def units(self, stage: str, job: Job, label: str) -> list[object]:
        job = replace(job, code=replace(job.code, **{stage: label}))
        return [spec for spec in job._units() if type(spec).__name__.lower() == stage]

    def settle(self, stage: str, job: Job) -> set[str]:
        """Do as --retrain or --adopt asks. Returns the files that leave stored work unused."""
        record, store, subject = self.record, self.store, self.subject(stage, job)
        label, own, files = getattr(job.code, stage), self.own(stage, job), set[str]()
        others = [old for old in record["used"].get(subject, [""]) if old != label]
        begun = [old for old in others if any(map(self.is_begun, self.units(stage, job, old)))]
        if self.plan.request.retrain:
            label = record["adopted"][f"{subject} {own}"] = own
        elif begun and not all(map(store.done, self.units(stage, job, label))):
            if self.plan.request.adopt:
                label = record["adopted"][f"{subject} {own}"] = begun[-1]
            else:
                then, now = (record["edits"].get(each, {}).items() for each in (begun[-1], own))
                files = {file for _, file in then ^ now} or {"the code"}
        record["used"][subject] = [*(old for old in others if old != label), label]
        return files

    def is_begun(self, spec: object) -> bool:
        return self.store.done(spec) or self.store.checkpoint_path(spec).exists()

    def code_of(self, piece: Payload) -> Payload | None:
        """The labels that another command's job would get now, if the tables still have it."""
        request, name = self.plan.request, piece["experiment"]
        try:
            (method,) = EXPERIMENTS[name].chosen([piece["method"]])
        except (KeyError, ValueError, UserError):
            return None
        settings = request._settings(name)[0]
        job = Job(name, method, 0, settings, self.plan.jobs[0].inputs, piece.get("folds", 1))
        return describe(self.stamp(job).code)

    def job_of(self, piece: Payload) -> Job | None:
        """Another command's job under the present labels, if its pre-training still stands."""
        then, now = piece.get("code", {}), self.code_of(piece)
        if now is None or now.get("pretraining") != then.get("pretraining") or not self.plan.job_of:
            return None
        return (job := self.plan.job_of(piece)) and self.stamp(job)


def label_jobs(labels: Labels, upgrade: Callable[[Labels], None]) -> planning.Plan:
    """The plan, with each job pointed at the stored work that the present code stands for."""
    plan, record, work = labels.plan, labels.record, labels.store.work
    path, is_dry, files = work / "versions.json", plan.request.dry_run, set[str]()
    if not is_dry:
        labels.store.open(versioned=True)
    with nullcontext() if is_dry else locked(path):
        record |= read_json(path) if path.exists() else {}
        attempts = record["attempts"]  # each has an empty file too, in case the record is lost
        for run, number in (marker.name.split("-") for marker in work.glob("retrain/*-*")):
            attempts[run] = max(int(number), attempts.get(run, 0))
        upgrade(labels)
        for stage in STORED:
            files = files.union(*(labels.settle(stage, labels.stamp(job)) for job in plan.jobs))
        runs = {key(replace(labels.stamp(job), attempt=0).runs[0]) for job in plan.jobs}
        attempts |= {run: attempts.get(run, 0) + 1 for run in runs if plan.request.retrain}
        if not is_dry:
            for run, number in attempts.items():
                write_atomically(work / f"retrain/{run}-{number}", b"")
            write_json(path, record)
    if files:
        print(
            f"note: {', '.join(sorted(files))} changed after work was stored here, so what depends "
            "on the change is done again. If it is harmless, --adopt reuses the stored work."
        )
    plan = replace(plan, jobs=[*map(labels.stamp, plan.jobs)], job_of=labels.job_of)
    return replace(plan, is_current=lambda piece: labels.code_of(piece) == piece.get("code", {}))
