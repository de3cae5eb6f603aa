"""Which stored work a job uses: its own code's, or with --adopt that of other code.

A spec says what a stage computes, such as a pre-training at these settings and on these images. Its
label, which joins it as the field "code", says who computes it:

    (none)           the released code
    3f9a1c2e         edited code or a program. It is a hash of the code and of every setting.
    3f9a1c2e+7b01d4  the same after a --retrain, which has drawn that token
    3f9a1c2e~        the same, going on from a checkpoint that it has adopted

A job finds its own label without looking at the others. For --adopt, a file in work/versions/ lists
the labels that each spec has had, and another for each label says whose it is.
"""

import json
from pathlib import Path

from ..files import locked
from ..options.settings import Settings
from . import migration
from .edits import SHIPPED
from .jobs import Job
from .specs import as_json, key
from .store import TRAINING, Payload, read_json, write_json


def find(job: Job, kind: str, spec: Payload) -> Payload:
    """The labelled spec of the work that the job would use, which may not exist yet."""
    own = _labelled(spec, _own_label(job, kind, spec))
    if not (job.adopts and kind in TRAINING):  # scores are worked out anew, as a metric may be new
        return own
    candidates = [own, *_others_with_the_same_settings(job, kind, spec)]
    finished = [each for each in candidates if job.store.is_finished(kind, each)]
    begun = [each for each in candidates if job.store.checkpoint_path(kind, each).exists()]
    return [*finished, *begun, own][0]


def claim(job: Job, kind: str, spec: Payload) -> Payload:
    """`find`, for a job that is about to use the work. Nobody ever writes under another's label."""
    with locked(job.store.versions_path(kind, spec)):
        found, label = find(job, kind, spec), _own_label(job, kind, spec)
        if found != _labelled(spec, label):
            job.adopted.append(_maker(job, found.get("code", "")))
            if job.store.is_finished(kind, found) or not job.may_train:
                return found
            label = _code_label(job) + "~"
            job.store.copy_unfinished(kind, found, _labelled(spec, label))
        if job.may_train:
            _record(job, kind, spec, label)
    return _labelled(spec, label)


def is_by_released_code(label: str) -> bool:
    return not _without_token(label)


def _labelled(spec: Payload, label: str) -> Payload:
    return spec | {"code": label} if label else spec


def _without_token(label: str) -> str:
    return label.partition("+")[0]


def _code_label(job: Job) -> str:
    """A spec names all that the released code reads. Other code may read any setting."""
    if not job.code.fingerprint:
        return ""
    return key([job.code.fingerprint, _settings_of(job)])[:8]


def _settings_of(job: Job) -> Payload:
    return _without_seeds(job.settings) | {"experiment": job.experiment, "method": job.method.name}


def _without_seeds(settings: Settings) -> Payload:
    """A spec has the job's own seed, and it does not matter which others were run beside it."""
    return {name: value for name, value in as_json(settings).items() if name != "seeds"}


def _own_label(job: Job, kind: str, spec: Payload) -> str:
    """That of the job's code, with the token of its latest --retrain."""
    label, token = _code_label(job), job.retrain_token
    if token and f"+{token}" not in json.dumps(spec):  # most have it from their encoder's spec
        return f"{label}+{token}"
    versions = job.store.read_versions(kind, spec)
    if not label:
        return versions["ours"]
    own = [used for used in versions["used"] if _without_token(used) == label]
    return own[-1] if own else label


def _record(job: Job, kind: str, spec: Payload, label: str) -> None:
    """Note that this label is the spec's latest, and whose it is."""
    before = job.store.read_versions(kind, spec)
    after = before | {"used": [*(used for used in before["used"] if used != label), label]}
    if not job.code.fingerprint and not label.endswith("~"):
        after["ours"] = label
    else:
        with locked(path := _maker_path(job, label)):
            if not path.exists():
                maker = {"name": job.code.name, "settings": _settings_of(job)}
                write_json(path, maker | {"defaults": _without_seeds(Settings())})
    if after != before:
        write_json(job.store.versions_path(kind, spec), after)


def _maker_path(job: Job, label: str) -> Path:
    return job.store.work / f"versions/label-{key(label)}.json"


def _maker(job: Job, label: str) -> str:
    if _maker_path(job, label).exists():
        return read_json(_maker_path(job, label))["name"]
    return "the unedited code" if is_by_released_code(label) else "an earlier release"


def _others_with_the_same_settings(job: Job, kind: str, spec: Payload) -> list[Payload]:
    """The one that was used last comes first."""
    labels = reversed(job.store.read_versions(kind, spec)["used"])
    others = [_labelled(spec, label) for label in labels if _has_the_same_settings(job, label)]
    return others + migration.edited_work_of_2_0(job, kind, spec)


def _has_the_same_settings(job: Job, label: str) -> bool:
    """A setting that one of the two codes lacks counts there as its default."""
    ours, our_defaults = _settings_of(job), _without_seeds(Settings())
    if _maker_path(job, label).exists():
        maker = read_json(_maker_path(job, label))
        return maker["defaults"] | ours == our_defaults | maker["settings"]
    # It is a release's work, so the spec names each of its settings that matter.
    added = our_defaults.keys() - SHIPPED["settings"].split()
    at_defaults = all(ours[name] == our_defaults[name] for name in added)
    return at_defaults and not migration.is_edit_of_2_0(label)
