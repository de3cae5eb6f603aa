"""Which stored work a job uses: its own code's, or with --adopt that of other code.

A spec says what a stage computes, such as a pre-training at these settings and on these images.
A tag says who computes it, and joins the spec as the field "code":

    (none)           the released code
    3f9a1c2e         edited code, or a program. It is a hash of the code and of every setting.
    3f9a1c2e+7b01d4  the same after a --retrain, which adds a random token
    3f9a1c2e~        the same, going on from another code's checkpoint

A fine-tuning's spec holds its encoder's spec, tag and all. So a new tag on a pre-training also
gives new work for everything that follows from it.

work/versions/ has a file for each spec, which lists the tags that it has had, and a file for each
tag, which says who its maker was.
"""

import json
from pathlib import Path

from ..files import locked
from ..options.settings import Settings
from . import migration
from .edits import RELEASED, SHIPPED
from .jobs import Job
from .specs import as_json, key
from .store import TRAINING, Payload, read_json, write_json


def find(job: Job, kind: str, spec: Payload) -> Payload:
    """The tagged spec of the work that the job would use, which may not exist yet."""
    own = _tagged(spec, _own_tag(job, kind, spec))
    if not (job.adopts and kind in TRAINING):  # scores are worked out anew, as a metric may be new
        return own
    candidates = [own, *_others_with_the_same_settings(job, kind, spec)]
    finished = [each for each in candidates if job.store.is_finished(kind, each)]
    begun = [each for each in candidates if job.store.checkpoint_path(kind, each).exists()]
    return [*finished, *begun, own][0]


def claim(job: Job, kind: str, spec: Payload) -> Payload:
    """`find`, for a job that is about to use the work. Nobody ever writes under another's tag."""
    with locked(job.store.versions_path(kind, spec)):
        found, own_tag = find(job, kind, spec), _own_tag(job, kind, spec)
        if found == _tagged(spec, own_tag):  # its own work, stored or not
            if job.may_train:
                _record(job, kind, spec, own_tag, job.code.name)
            return found

        maker = _read_maker(job, found.get("code", ""))["name"]
        job.adopted.append(maker)
        if job.store.is_finished(kind, found) or not job.may_train:  # another's, to read
            return found

        mixed_tag = _hash_of_job(job) + "~"  # another's checkpoint, to go on from in a copy
        job.store.copy_unfinished(kind, found, _tagged(spec, mixed_tag))
        _record(job, kind, spec, mixed_tag, f"{maker}, continued by {job.code.name}")
        return _tagged(spec, mixed_tag)


def is_by_released_code(tag: str) -> bool:
    return not _without_token(tag)


def _tagged(spec: Payload, tag: str) -> Payload:
    return spec | {"code": tag} if tag else spec


def _without_token(tag: str) -> str:
    return tag.partition("+")[0]


def _tag_of_code(job: Job) -> str:
    """A spec names all that the released code reads. Other code may read any setting."""
    return _hash_of_job(job) if job.code.fingerprint else ""


def _hash_of_job(job: Job) -> str:
    return key([job.code.fingerprint, _settings_of(job)])[:8]


def _settings_of(job: Job) -> Payload:
    """Edited code may also look at the job's names, so no two methods or experiments share work."""
    return _without_seeds(job.settings) | {"experiment": job.experiment, "method": job.method.name}


def _without_seeds(settings: Settings) -> Payload:
    """A spec has the job's own seed, and it does not matter which others were run beside it."""
    return {name: value for name, value in as_json(settings).items() if name != "seeds"}


def _own_tag(job: Job, kind: str, spec: Payload) -> str:
    """The tag of the job's code, with the token of the latest --retrain of this stage."""
    tag, token = _tag_of_code(job), job.retrain_token
    is_new_already = f"+{token}" in json.dumps(spec)  # since its encoder has just been retrained
    if token and not is_new_already:  # this command retrains it
        return f"{tag}+{token}"
    # An earlier command may have retrained it.
    versions = job.store.read_versions(kind, spec)
    if not job.code.fingerprint:
        return versions["ours"]  # the released code's tag
    own = [used for used in versions["used"] if _without_token(used) == tag]
    return own[-1] if own else tag


def _record(job: Job, kind: str, spec: Payload, tag: str, maker: str) -> None:
    """Note that this tag is the spec's latest, and whose it is."""
    before = job.store.read_versions(kind, spec)
    after = before | {"used": [*(used for used in before["used"] if used != tag), tag]}
    if maker == RELEASED:
        after["ours"] = tag
    else:
        with locked(path := _maker_path(job, tag)):
            if not path.exists():
                code = {"name": maker, "files": job.code.files, "inputs": job.code.inputs}
                settings = {"settings": _settings_of(job), "defaults": _without_seeds(Settings())}
                write_json(path, code | settings)
    if after != before:
        write_json(job.store.versions_path(kind, spec), after)


def _maker_path(job: Job, tag: str) -> Path:
    return job.store.work / f"versions/maker-{key(tag)}.json"


def _read_maker(job: Job, tag: str) -> Payload:
    """A release's work has no such file."""
    if _maker_path(job, tag).exists():
        return read_json(_maker_path(job, tag))
    return {"name": RELEASED if is_by_released_code(tag) else "an earlier release"}


def _others_with_the_same_settings(job: Job, kind: str, spec: Payload) -> list[Payload]:
    """First comes the code that differs in the fewest files, and among equals the last used."""

    def files_that_differ(tag: str) -> int:
        theirs = _read_maker(job, tag).get("files", {})
        return len({name for name, _ in theirs.items() ^ job.code.files.items()})

    tags = sorted(reversed(job.store.read_versions(kind, spec)["used"]), key=files_that_differ)
    others = [_tagged(spec, tag) for tag in tags if _has_the_same_settings(job, tag)]
    return others + migration.edited_work_of_2_0(job, kind, spec)


def _has_the_same_settings(job: Job, tag: str) -> bool:
    """A setting that one of the two codes lacks counts there as its default."""
    settings, defaults = _settings_of(job), _without_seeds(Settings())
    maker = _read_maker(job, tag)
    if "settings" in maker:
        now = maker["defaults"] | settings  # with the settings that only the maker had
        then = defaults | maker["settings"]  # with those that only this code has
        shared = job.code.inputs.keys() & maker["inputs"]  # these count as settings too
        return now == then and all(job.code.inputs[n] == maker["inputs"][n] for n in shared)
    # It is a release's work, so the spec names each of the release's settings that matter.
    added = defaults.keys() - SHIPPED["settings"].split()
    are_at_defaults = all(settings[name] == defaults[name] for name in added)
    return are_at_defaults and not migration.is_edit_of_2_0(tag)
