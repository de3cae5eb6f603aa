"""All that concerns only the stores of releases 1.0, 1.2, 1.3 and 2.0. No work is moved or deleted.

Their files are ours. But each release said in its own way which of them its unedited code had made,
and which a --retrain had superseded. That is read here once, and written down as reuse.py reads it.
"""

import csv
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..errors import UserError
from ..files import as_csv, locked, write_atomically
from ..options.cli import Request
from ..options.experiments import EXPERIMENTS
from .jobs import Job
from .results import all_of
from .specs import as_json, key
from .store import Payload, Store, read_json, read_stage, write_json

LAYOUT = 3  # the format of the whole store, which work/store.json states

# How the SHA-256 of each idea file of 1.0 begins, with Unix's line ends and with Windows's.
FILES_OF_1_0 = (
    *("0f7ea66cc96a", "68653f6bfbaf", "482a1209f2e2", "5cb2db1343ae", "8fcc7ebd6cee"),
    *("8f9e35246149", "869d4f3a69bd", "b5369539a883", "af8aaf3aa19b", "34a965dc2b0a"),
)
SOURCE_OF_1_2 = "c099ba2ebfe97d77", "893c72efc9e3e4b6"  # under Python 3.11, and later ones
TOP_FILES = "byol", "simclr", "csghmc", "crosssiam", "ood", "frechet", "evaluate", "bayesiam"
UNKNOWN = dict.fromkeys(("device", "system", "python", "torch", "torchvision"), "not recorded")


def open_store(store: Store) -> None:
    """Create the store, or bring it up to date."""
    try:
        with locked(store.work / "store.json"):
            marker = _marker(store)
            if marker["format"] == LAYOUT:
                return
            if marker["format"] == 1:
                results = [*map(read_json, store.work.glob("results-*/*.json"))]
                _write_versions(store, marker, results)
                environments = [result["environment"] for result in results]
                marker = {"earlier": all_of(environments or [UNKNOWN])}
            specs = [read_stage(path)["spec"] for path in store.work.glob("pretraining-*.pt")]
            own_settings = [*{spec["own"] for spec in specs if "own" in spec}]
            write_json(store.work / "store.json", marker | {"format": LAYOUT, "own": own_settings})
    except OSError as error:
        raise UserError(f"cannot write to --out {store.root}: {error.strerror}.") from None


def _marker(store: Store) -> Payload:
    path = store.work / "store.json"
    return read_json(path, LAYOUT) if path.exists() else {"format": 1}


# Release 2.0 gave edited work the tag CODE-GROUP-COMMAND. The settings that a user had added were
# in the field "own" of a pre-training's spec, and `open_store` lists all that occur.


def is_edit_of_2_0(tag: str) -> bool:
    return "-" in tag


def makers_of(result: Payload) -> list[str]:
    """Whose work a result has adopted. 2.0 noted only that it had."""
    adopted = result.get("adopted", [])
    return ["other code"] if adopted is True else adopted


def edited_work_of_2_0(job: Job, kind: str, spec: Payload) -> list[Payload]:
    """The specs of that work on this stage, by commands with the job's flags, the latest first."""
    specs, group = [spec], f"-{job.group[:4]}-"
    for own in _marker(job.store).get("own", []) if kind == "pretraining" else []:
        if all(as_json(job.settings).get(name) == value for name, value in own):
            specs.append(spec | {"own": tuple((name, vars(job.settings)[name]) for name, _ in own)})
    found = []
    for each in specs:
        tags = reversed(job.store.read_versions(kind, each)["used"])
        found += [each | {"code": tag} for tag in tags if group in tag]
    if group in str(spec):  # an unedited stage had no tag, even with an edit's encoder
        found.append(spec)
    return found


# Releases 1.0, 1.2 and 1.3.


def environment_of(stage: Payload, store: Store) -> Payload:
    """They noted it only with the results."""
    return stage.get("environment") or _marker(store)["earlier"]


def upgrade_watch(path: Path, columns: list[str]) -> None:
    """Their watch.csv lacked the two temperatures."""
    text = path.read_text("utf-8-sig") if path.exists() else ""
    lines = [*csv.reader(text.splitlines(keepends=True))]
    if lines[:1] == [columns[:-2]]:
        write_atomically(path, as_csv([columns, *([*line, "", ""] for line in lines[1:])]))


def _write_versions(store: Store, marker: Payload, results: list[Payload]) -> None:
    path = store.work / "versions.json"  # 1.2 and 1.3 kept their tags here
    book = read_json(path) if path.exists() else {}
    book.setdefault("attempts", {})
    for retrained in store.work.glob("retrain/*-*"):
        run, number = retrained.name.split("-")
        book["attempts"][run] = max(int(number), book["attempts"].get(run, 0))
    unedited, is_edited_1_0 = _unedited_tags_of_1_2(book, results), _is_edited_1_0(marker)

    records: dict[Path, Payload] = {}
    for path in sorted(store.work.glob("*-*.pt"), key=lambda path: path.stat().st_mtime):
        kind, spec = path.name.partition("-")[0], read_stage(path)["spec"]
        if kind in ("rate", "distances"):
            continue
        tag = spec.pop("code", "")
        record = records.setdefault(store.versions_path(kind, spec), {"ours": "", "used": []})
        record["used"].append(tag)
        ours = tag.partition("+")[0] if tag.partition("+")[0] in unedited else ""
        if not ours and is_edited_1_0 and kind == "pretraining":
            ours = "unedited"  # the work without a tag is then the edit's
        record["ours"] = _as_adopted_and_retrained(book, kind, spec, ours) or record["ours"]
    for path, record in records.items():
        if record != {"ours": "", "used": [""]} and not path.exists():
            write_json(path, record)


def _is_edited_1_0(marker: Payload) -> bool:
    files = {} if marker.get("versioned") else marker.get("code", {})
    edited = ", ".join(name for name in files if not files[name].startswith(FILES_OF_1_0))
    if edited:
        print(f"note: 1.0 began this --out with an edited {edited}. --adopt reuses that.")
    return bool(edited)


def _unedited_tags_of_1_2(book: Payload, results: list[Payload]) -> set[str]:
    """1.2 tagged our own code too, in an OBJECTIVE+RULE and after some retrainings."""

    def is_unedited(source: str) -> bool:
        files = book["sources"][source]
        ours = [files[name] for name in files if "/" in name or name[:-3] in TOP_FILES]
        return key(sorted(ours)) in SOURCE_OF_1_2

    records = [record for records in book.get("stages", {}).values() for record in records]
    tags = {record["label"] for record in records if any(map(is_unedited, record["sources"]))}
    for result in results:
        if "+" not in result["method"] and not result.get("attempt"):  # then it had been patched
            tags -= {*result.get("code", {}).values()}
    return tags


def _as_adopted_and_retrained(book: Payload, kind: str, spec: Payload, tag: str) -> str:
    """In those releases, an --adopt held for later commands too, and a --retrain was numbered."""
    run = spec.get("classifier", spec).get("member", {"run": spec}).get("run", {})
    ignored = "images", "weights", "whiten", "code"
    subject = key({name: run[name] for name in run if name not in ignored} | {"seed": 0})
    tag = book.get("adopted", {}).get(f"{kind}-{subject} ", tag)
    attempt = book["attempts"].get(key(spec | {"code": tag} if tag else spec))
    return f"{tag}+{attempt}" if attempt else tag


# Release 1.0 alone.


def refile_results_of_1_0(
    folder: Path, request: Request, score_again: Callable[[Payload], Job | None]
) -> None:
    """It filed results by their sources' paths. Those at this group's settings come to `folder`."""
    for path in sorted(folder.parent.glob("results-*/*.json")):
        result = read_json(path)
        if "given" in result or result["experiment"] not in EXPERIMENTS:
            continue
        settings = as_json(request.settings(result["experiment"])[0])
        names = result["settings"].keys() - {"seeds", "labels"}
        if all(settings[name] == result["settings"][name] for name in names):
            job = score_again(result)
            is_the_same = job and job.snapshots[0].file == result["encoder"] and not job.adopted
            if is_the_same and path.parent != folder:
                path.unlink()


def upgrade_checkpoint(saved: Payload, optimizer: Any) -> None:
    """It kept SGD's schedule outside the optimiser."""
    groups = zip(optimizer.param_groups, saved["optimizer"]["param_groups"], strict=True)
    for group, stored in groups:
        for name in group.keys() - stored.keys():
            stored[name] = len(saved["loss"]) if name == "step" else group[name]
        stored["lr"] = stored.get("lr0", stored["lr"])  # each step sets it anew
