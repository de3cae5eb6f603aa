"""How release 1.2 told versions of the code apart: by the numbers of a trial (see trial.py).

No command does that now. `match_code` leads to the rule in work/_edits.py.
"""

import json
import math
from dataclasses import asdict, fields, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from ..errors import UserError
from ..options.cli import Request
from ..options.experiments import BYOL, EXPERIMENTS
from ..options.presets import PRESETS, resolve_settings
from ..options.settings import Settings
from ..progress import progress
from ..work._edits import Labels, label_jobs
from ..work.jobs import Job
from ..work.plan import Plan
from ..work.specs import Code, describe, key
from ..work.store import Payload, Store, read_json
from ._upgrade import upgrade
from .source import ROOT, read_source
from .trial import Experiment, Numbers, tiny_inputs, try_encoder, try_job

TOLERANCE = 1e-6  # other CPU kernels and versions of torch have moved the numbers by 2e-9
STAGES = [entry.name for entry in fields(Code)]
IDEA_FILES = [ROOT / f"{name}.py" for name in ("byol", "simclr", "csghmc", "crosssiam", "frechet")]
RELEASED = Path(__file__).parents[1] / "released/trials.json"  # see tests/release/trials.py


def agree(ours: Numbers, theirs: Numbers) -> bool:
    """Only what both have is compared, so that a new metric leaves the old ones standing."""

    def same(a: Any, b: Any) -> bool:
        if isinstance(a, str):
            return a == b
        pairs = zip(a, b, strict=True)
        return all(math.isclose(x, y, rel_tol=TOLERANCE, abs_tol=TOLERANCE / 10) for x, y in pairs)

    if "source" in ours or "source" in theirs:  # its trial failed
        return ours.get("source") == theirs.get("source")
    shared = ours.keys() & theirs.keys()
    return bool(shared) and all(same(ours[name], theirs[name]) for name in shared)


def bare(job: Job) -> Job:
    """The job without its seed and its data, which have no bearing on what the code does."""
    settings = replace(job.settings, seeds=(0,), labels=(0.5,))
    inputs = tiny_inputs(bool(job.inputs.weights))
    return Job(job.experiment, job.method, 0, settings, inputs, job.folds)


def subjects(job: Job) -> dict[str, str]:
    """What each stage's label is looked up by. Experiments that share work share these."""
    member = job.members[0]
    run, tuned, probed = key(member.run), key(job.finetuning(member, 0.5)), key(job.probe(member))
    depends = run, tuned, probed, [tuned, probed], run, [tuned, probed, job.experiment, job.name]
    return {stage: f"{stage}-{key(on)}" for stage, on in zip(STAGES, depends, strict=True)}


def reference_job(job: Job) -> Job:
    """The same method and encoder at the papers' settings, for which the release is on record."""
    experiment = "crosssiam" if job.method.cross_validated else "p1"
    encoder, method = job.runs[0].encoder, replace(job.method, dense=False)
    settings = Settings(encoder=encoder, fold_encoder=encoder)
    return Job(experiment, method, 0, settings, tiny_inputs(False), min(job.folds, 2))


class Versions:
    def __init__(self, request: Request, experiment: Experiment) -> None:
        self.request, self.experiment = request, experiment
        self.path = Store(request.out).work / "versions.json"
        self.files = read_source(experiment)
        self.source = key(self.files)
        self.released = json.loads(RELEASED.read_bytes())
        self.trials: dict[str, dict[str, Numbers]] = {}
        self.try_encoder = cache(try_encoder)
        self.book: Payload = {}
        self.notes: dict[str, dict[str, None]] = {}  # a note -> the names that it is about

    def read(self) -> None:
        self.book = {"stages": {}, "sources": {}, "attempts": {}}
        self.book |= read_json(self.path) if self.path.exists() else {}
        self.book["sources"][self.source] = self.files
        marker = self.path.with_name("store.json")
        begun: Payload = read_json(marker) if marker.exists() else {"versioned": True}
        self.released_files = {} if begun.get("versioned") else begun["code"]  # if 1.0 began it
        if self.released_files and (preset := f"{self.request.preset}-1.0") in PRESETS:
            self.note("released preset", preset)

    def numbers(self, job: Job) -> dict[str, Numbers]:
        """A bare job's trial. A stage that fails at that size is known by the source instead."""
        name = subjects(job)["results"]
        if name not in self.trials:
            run, stages = job.runs[0], try_job(self.experiment, job)
            at_size = partial(self.try_encoder, run.encoder, run.widths, whitened=run.whiten)
            encoder = at_size(32) or at_size(job.settings.image_size or 32)  # small, if it can be
            by_source: Numbers = {"source": self.source}
            if "results" not in stages:
                stages = dict.fromkeys(STAGES, by_source) | stages | {"logits": by_source}
            if "pretraining" in stages:
                stages["pretraining"] = stages["pretraining"] | encoder if encoder else by_source
            self.trials[name] = stages
        return self.trials[name]

    def is_as_released(self, job: Job, stage: str) -> bool:
        """Would release 1.0, as it was when it wrote here, have computed this stage alike?"""
        digests = self.released["idea files"]
        if edited := [n for n, d in self.released_files.items() if d not in digests.get(n, ())]:
            self.note("edited release", *edited)
            return False
        if stage == "probe" and job.method.restarts:  # only an ensemble of one has a probe
            job = replace(job, method=BYOL)
        reference = reference_job(job)
        expected = self.released["methods"].get(job.method.name, {}).get(stage)
        encoder = self.released["encoders"].get(reference.runs[0].encoder)
        if not expected or not encoder:
            return False
        expected = expected | encoder if stage == "pretraining" else expected
        return agree(self.numbers(reference).get(stage, {}), expected)

    def changes(self, record: Payload) -> list[set[str]]:
        """For each source that has used a record, the files in which ours differs from it."""
        sources = [self.book["sources"][source] for source in record["sources"]]
        return [{name for name, _ in s.items() ^ self.files.items()} for s in sources]

    def label(self, job: Job, stage: str, subject: str, numbers: Numbers, retrain: bool) -> str:
        records = self.book["stages"].setdefault(subject, [])
        alike = [record for record in records if agree(numbers, record["numbers"])]
        unlabelled_is_free = all(record["label"] for record in records)
        if retrain:  # the trial may have missed an edit, so this source must stand alone
            alike = [record for record in alike if record["sources"] == [self.source]]

        if self.request.adopt and unlabelled_is_free:
            label = ""
        elif alike:  # of several, the latest of those whose source is nearest to ours
            record = min(reversed(alike), key=lambda record: min(map(len, self.changes(record))))
            if changed := set().union(*self.changes(record)):
                self.note("same", *sorted(changed))
            record["sources"] = [*dict.fromkeys([*record["sources"], self.source])]
            record["numbers"] = numbers | record["numbers"]
            return record["label"]
        elif unlabelled_is_free and not retrain and self.is_as_released(job, stage):
            label = ""
        else:
            label = key([numbers, self.source, len(records)])[:8]
            if not retrain and (records or self.request.out.joinpath("encoders").exists()):
                self.note("untried" if "source" in numbers else "new", job.method.name)
        records.append({"label": label, "numbers": numbers, "sources": [self.source]})
        return label

    def code(self, job: Job, retrain: bool = False) -> Code:
        job = bare(job)
        stages, names = self.numbers(job), subjects(job)
        return Code(**{s: self.label(job, s, names[s], stages[s], retrain) for s in stages})

    def stamp(self, jobs: list[Job]) -> list[Job]:
        """The jobs with their labels. --retrain also begins a new attempt at each."""
        attempts, retrain = self.book["attempts"], self.request.retrain
        shown = progress(jobs, "trying the code", len(jobs))
        jobs = [replace(job, code=self.code(job, retrain)) for job in shown]
        for run in {key(job.runs[0]) for job in jobs} if retrain else ():
            attempts[run] = attempts.get(run, 0) + 1
        return [replace(job, attempt=attempts.get(key(job.runs[0]), 0)) for job in jobs]

    def is_current(self, piece: Payload) -> bool:
        """Would this code give the findings that some earlier command has stored?"""
        request = self.request
        try:
            experiment = EXPERIMENTS[piece["experiment"]]
            (method,) = experiment.chosen([piece["method"]])
        except (KeyError, ValueError, UserError):  # its row has been removed
            return False
        settings = resolve_settings(request.preset, experiment, request.overrides)[0]
        now, then = json.loads(json.dumps(asdict(settings))), piece["settings"]
        if any(now.get(name) != then[name] for name in then.keys() - {"seeds", "labels"}):
            return False
        weights = request.weights or experiment.imagenet_weights
        inputs = tiny_inputs(bool(weights) and not method.cross_validated)
        job = Job(piece["experiment"], method, 0, settings, inputs, piece.get("folds", 1))
        self.read()
        return describe(self.code(job)) == piece.get("code", {})

    def note(self, kind: str, *names: str) -> None:
        self.notes.setdefault(kind, {}).update(dict.fromkeys(names))


NOTES = {
    "new": "the code of {} computes differently from that of any work stored here. What depends on "
    "the difference is done anew, and the earlier work is kept for when you change back.",
    "same": "other versions of {} have run here. Their work is reused wherever a short trial gives "
    "the same numbers. If an edit shows only in longer runs, pass --retrain.",
    "untried": "the code of {} fails in a short trial with tiny networks, so any edit to it "
    "counts as a change.",
    "released preset": "version 1.0 began this --out, and the preset has improved since. To go on "
    "with the work of that version, pass --preset {} and this --out.",
    "edited release": "version 1.0 began this --out with an edited {}, so its work is not reused. "
    "If the present code computes the same, pass --adopt.",
}


def match_code(plan: Plan, experiment: Experiment) -> Plan:
    """The plan, with each job pointed at the stored work that this code stands for."""
    return label_jobs(Labels(plan, getattr(experiment, "wiring", lambda _: experiment)), upgrade)
