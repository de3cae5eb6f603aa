"""Which pre-training each job uses: a new one, its code's stored one, or with --adopt another's.

A spec says what is pre-trained. Its field `code` is a tag, which says who does that:

    (none)           the released code
    +7b01d4          the same, after a --retrain. Each such command draws a new token.
    3f9a1c2e+7b01d4  edited code or a program: a hash of its statements and settings, and a token

So nobody overwrites another's work. work/versions/ has a file for each spec, which lists the tags
that it has had, and one for each edit's tag, which names its maker.
"""

import secrets
from dataclasses import replace
from pathlib import Path

from ..errors import UserError, some
from ..files import locked
from ..options.settings import Settings
from . import migration
from .edits import RELEASED, SHIPPED
from .jobs import Job
from .plan import Plan
from .specs import Pretraining, as_json, key
from .store import Payload, read_json, write_json

SCORING_SETTINGS = (  # --adopt takes encoders whatever these were
    *("experiment", "labels", "holdout", "reseed", "own_seeds", "finetune_lr", "finetune_rates"),
    *("finetune_schedule", "finetune_epochs", "finetune_batch_size", "probe_labels", "probe_lr"),
    *("probe_epochs", "probe_batch_size", "probe_standardise", "seeds"),
)


def give_tags(plan: Plan) -> None:
    """Set each job's tag and token. Nothing is written."""
    request, is_edited = plan.request, bool(plan.code.fingerprint)
    results = [result for result in plan.earlier_results if result["code"] == plan.code.field]
    stopped = read_json(marker_of(plan)) if marker_of(plan).exists() else {}
    if is_edited and stopped and not (request.resume or request.retrain):
        _ask_before_starting_again(plan, stopped["token"])

    token = secrets.token_hex(3)
    if is_edited:
        is_afresh = not request.resume
        earlier = [result["token"] for result in results]
        token = token if is_afresh else stopped.get("token", [token, *earlier][-1])
    else:
        is_afresh = request.retrain or stopped.get("retrain", False)
        token = stopped.get("token", token)
    plan.token, plan.is_afresh = token, is_afresh

    superseded = {r["encoder"] for r in results if r["is_superseded"] and not r["adopted"]}
    spare_token = secrets.token_hex(3)
    for job in plan.jobs:
        job.token = token
        if request.adopts(job.method.name):
            continue
        own = _tag_of_code(job)
        _tag(job, f"{own}+{token}" if is_afresh else _latest_own_tag(job))
        is_broken = any(map(job.store.has_lost_a_file, job.runs))
        if is_broken or job.encoder_file in superseded:
            _tag(job, f"{own}+{spare_token}")
    _adopt([job for job in plan.jobs if request.adopts(job.method.name)])


def record(plan: Plan) -> None:
    """Write the tags down. A marker keeps the command's token until its jobs are done."""
    if plan.is_afresh or plan.code.fingerprint or plan.request.adopt is not None:
        with locked(path := marker_of(plan)):
            write_json(path, {"retrain": plan.is_afresh, "token": plan.token})
    for job in plan.jobs:
        if job.adopted:
            migration.take_over_checkpoint(job)
            continue
        tag = job.runs[0].code
        if job.code.fingerprint:
            maker = {"version": job.version, "settings": _settings_of(job)}
            with locked(path := job.store.maker_path(tag)):
                write_json(path, maker | {"defaults": as_json(Settings())})
        with locked(path := job.store.tags_path(job.runs[0])):
            before = job.store.read_tags(job.runs[0])
            after = before | {"used": [*(each for each in before["used"] if each != tag), tag]}
            after |= {} if job.code.fingerprint else {"ours": tag}
            if after != before:
                write_json(path, after)


def marker_of(plan: Plan) -> Path:
    command = [plan.group, [(job.experiment, job.train.name, job.name) for job in plan.jobs]]
    return plan.store.work / f"unfinished/{key(command)}{plan.code.fingerprint}.json"


def is_by_released_code(tag: str) -> bool:
    return not _without_token(tag)


def _ask_before_starting_again(plan: Plan, token: str) -> None:
    """Unless the stopped run left nothing that would be lost."""
    runs = [replace(job.runs[0], code=f"{_tag_of_code(job)}+{token}") for job in plan.jobs]
    files = [path(run) for run in runs for path in (plan.store.path, plan.store.checkpoint_path)]
    if any(map(Path.exists, files)) or plan.request.adopt is not None:
        raise UserError(
            "a run of this code with these flags was stopped. Pass --resume to go on with it, or "
            "--retrain to start afresh, as you must if a file or variable it reads has changed."
        )


def _tag(job: Job, tag: str) -> None:
    job.runs = [replace(run, code=tag) for run in job.runs]


def _without_token(tag: str) -> str:
    return tag.partition("+")[0]


def _tag_of_code(job: Job) -> str:
    """A spec names all that the released code reads. Other code may read any setting."""
    return key([job.code.fingerprint, _settings_of(job)])[:8] if job.code.fingerprint else ""


def _settings_of(job: Job) -> Payload:
    """Edited code may also look at the job's names. The list of seeds does not count."""
    names = {"experiment": job.experiment, "method": job.method.name}
    return as_json(job.settings) | names | {"seeds": []}


def _latest_own_tag(job: Job) -> str:
    if not job.code.fingerprint:
        return job.store.read_tags(job.runs[0])["ours"]
    own = _tag_of_code(job)
    return [
        f"{own}+{job.token}",
        *(t for t in job.store.read_tags(job.runs[0])["used"] if t.startswith(own)),
    ][-1]


def _adopt(jobs: list[Job]) -> None:
    """Each method takes the encoders of the last version of the code that has all of its seeds."""
    methods: dict[tuple, list[Job]] = {}
    for job in jobs:
        methods.setdefault((job.experiment, job.train.name, job.folds, job.method), []).append(job)
    for seeds in methods.values():
        offers = [_offers_for(job) for job in seeds]
        shared = [version for version in offers[0] if all(version in each for each in offers)]
        if not shared:
            stored = []
            for job, offer in zip(seeds, offers, strict=True):
                makers = some(_maker_of(job, runs[0].code) for runs in offer.values())
                stored.append(f"seed {job.seed}: {makers or 'none'}")
            raise UserError(
                f"--adopt finds no version of the code that has pre-trained {seeds[0].method_name} "
                f"with these settings at all these seeds ({'; '.join(stored)}). Name other "
                "--seeds or --methods, or leave --adopt out to train it."
            )
        for job, offer in zip(seeds, offers, strict=True):
            job.runs = offer[shared[0]]
            job.adopted = _maker_of(job, job.runs[0].code)


def _maker_of(job: Job, tag: str) -> str:
    release = RELEASED if is_by_released_code(tag) else f"an edit of {migration.EARLIER}"
    return job.store.read_maker(tag).get("version", release)


def _offers_for(job: Job) -> dict[str, list[Pretraining]]:
    """Each version's latest encoders for this job, the last used first."""
    tags = [
        tag
        for tag in reversed(job.store.read_tags(job.runs[0])["used"])
        if _has_the_same_settings(job, tag)
    ]
    stored = [[replace(run, code=tag) for run in job.runs] for tag in tags]
    stored += migration.edited_work_of_2_0(job)
    finished = [runs for runs in stored if all(map(job.store.is_finished, runs))]
    stopped = [runs for runs in stored if migration.is_a_stopped_edit(job.store, runs[0])]
    offers: dict[str, list[Pretraining]] = {}
    for runs in finished + stopped:
        offers.setdefault(_without_token(runs[0].code), runs)
    return offers


def _has_the_same_settings(job: Job, tag: str) -> bool:
    """In pre-training. A setting that one of the two versions lacks counts there as its default."""
    settings, defaults = _settings_of(job), as_json(Settings())
    maker = job.store.read_maker(tag)
    if "settings" in maker:
        now, then = maker["defaults"] | settings, defaults | maker["settings"]
        return all(now[name] == then[name] for name in now.keys() - SCORING_SETTINGS)
    # It is a release's work, so the spec names each of the release's settings that matter.
    added = defaults.keys() - SHIPPED["settings"].split()
    is_our_method = "+" in job.method.name or job.method.name in SHIPPED["methods"]
    are_at_defaults = all(settings[name] == defaults[name] for name in added)
    return is_our_method and are_at_defaults and not migration.is_edit_of_2_0(tag)
