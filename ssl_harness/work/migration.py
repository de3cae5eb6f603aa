"""All that concerns only the stores of earlier releases. None of their work is moved or deleted.

Their pre-trainings and results have today's form. But each release said in its own way which of
them its unedited code had made. That is read here once, and written down as tags.py reads it.
Their stored classifiers and logits are no longer read.
"""

import csv
import json
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..errors import UserError
from ..files import as_csv, locked, write_atomically
from .edits import RELEASED
from .jobs import Job
from .specs import Pretraining, as_json, key
from .store import Payload, Store, all_of, read_json, read_pt, write_json

EARLIER = "an earlier release"
LAYOUT = 4  # the format of the whole store, which work/store.json states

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
            if "own" not in marker:
                specs = [read_pt(path)["spec"] for path in store.work.glob("pretraining-*.pt")]
                marker["own"] = [*{spec["own"] for spec in specs if "own" in spec}]
            write_json(store.work / "store.json", marker | {"format": LAYOUT})
    except OSError as error:
        raise UserError(f"cannot write to --out {store.root}: {error.strerror}.") from None


def _marker(store: Store) -> Payload:
    path = store.work / "store.json"
    return read_json(path, LAYOUT) if path.exists() else {"format": 1}


def upgrade_result(result: Payload) -> Payload:
    """Before 2.2, a result had no time, and no name for its code."""
    if "time" in result:
        return result
    code, adopted = result.get("code", {}), result.get("adopted") or []
    version = f"edit {key(code)[:4]} of {EARLIER}" if code else RELEASED
    result = {"edited": [], "scoring": 1, **result, "code": code, "version": version}
    result |= {"adopted": ["other code"] if adopted is True else adopted}  # 2.0 did not say whose
    if result["scoring"] == 1:  # 2.1 changed this metric
        for part in "rows", "curves":
            result[part] = [row for row in result[part] if row.get("metric") != "calibrated_nll"]
    return result | {"time": 0, "token": "", "is_program": False}


def is_a_stopped_edit(store: Store, run: Pretraining) -> bool:
    """By an earlier release. No upgraded code has its statements, so it needs --adopt to go on."""
    is_ours = "version" in store.read_maker(run.code) or not run.code.partition("+")[0]
    return not is_ours and store.checkpoint_path(run).exists()


def take_over_checkpoint(job: Job) -> None:
    """Such work goes on in a copy, since nobody writes under another's tag."""
    store = job.store
    for i, run in enumerate(job.runs):
        if not store.is_finished(run):
            job.runs[i] = own = replace(run, code=f"{key([run.code, job.code.fingerprint])[:8]}~")
            pairs = [*zip(store.encoder_paths(run), store.encoder_paths(own), strict=True)]
            for source, target in *pairs, (store.checkpoint_path(run), store.checkpoint_path(own)):
                if source.exists() and not target.exists() and not store.is_finished(own):
                    write_atomically(target, source.read_bytes())


def export_of_2_1(root: Path, result: Payload) -> Payload | None:
    """What export/files.py would store for this result, from the report that 2.1 wrote of it."""
    if result["time"] or result["scoring"] == 1:
        return None
    files: dict[str, Path] = {}
    for folder in root, *sorted(root.glob("reports/*"), reverse=True):
        # An earlier report has no copy of a file that the next one kept as it was.
        names = "predictions.csv", "encoder.pt", "model.pt"
        files |= {name: folder / name for name in names if (folder / name).exists()}
        with suppress(OSError, ValueError, LookupError):  # these files are the user's to change
            rows = json.loads((folder / "results.json").read_bytes())["rows"]
            is_its = files["encoder.pt"].read_bytes() == (root / result["encoder"]).read_bytes()
            if is_its and all(row in rows for row in result["rows"]):
                text = (folder / "report.md").read_text("utf-8").replace("\\", "")
                words = re.findall(r"(Exported: (.*), on all .*?NLL \S+) ?(.*)", text)[0]
                for kind in "neighbours", "pairs", "certainty":
                    files |= {
                        f"figures/{p.name}": p for p in folder.glob(f"figures/{kind}.p[nd][gf]")
                    }
                export: Payload = dict(zip(("summary", "name", "reason"), words, strict=True))
                return export | {
                    "files": {n: p.read_bytes() for n, p in files.items()},
                    "views": [],
                }
    return None


# Release 2.0 gave edited work the tag CODE-GROUP-COMMAND. The settings that a user had added were
# in the field "own" of a pre-training's spec, and `open_store` lists all that occur.


def is_edit_of_2_0(tag: str) -> bool:
    return "-" in tag


def edited_work_of_2_0(job: Job) -> list[list[Pretraining]]:
    """Its versions of the job's runs, by commands with the job's flags, the latest first."""
    found, settings = [], as_json(job.settings)
    stored = _marker(job.store).get("own", [])
    alike = [own for own in stored if all(settings.get(name) == value for name, value in own)]
    for pairs in (), *alike:
        own = tuple((name, vars(job.settings)[name]) for name, _ in pairs)
        for tag in reversed(job.store.read_tags(replace(job.runs[0], own=own))["used"]):
            if f"-{job.group[:4]}-" in tag:
                found.append([replace(run, own=own, code=tag) for run in job.runs])
    return found


# Releases 1.0, 1.2 and 1.3.


def environment_of(stored: Payload, store: Store) -> Payload:
    """They noted it only with the results."""
    return stored.get("environment") or _marker(store)["earlier"]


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
    for path in sorted(store.work.glob("pretraining-*.pt"), key=lambda path: path.stat().st_mtime):
        spec = read_pt(path)["spec"]
        tag = spec.pop("code", "")
        record = records.setdefault(store.tags_path(Pretraining(**spec)), {"ours": "", "used": []})
        record["used"].append(tag)
        ours = tag.partition("+")[0] if tag.partition("+")[0] in unedited else ""
        if not ours and is_edited_1_0:
            ours = "unedited"  # the work without a tag is then the edit's
        record["ours"] = _as_adopted_and_retrained(book, spec, ours) or record["ours"]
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


def _as_adopted_and_retrained(book: Payload, spec: Payload, tag: str) -> str:
    """In those releases, an --adopt held for later commands too, and a --retrain was numbered."""
    ignored = "images", "weights", "whiten", "code"
    subject = key({name: spec[name] for name in spec if name not in ignored} | {"seed": 0})
    tag = book.get("adopted", {}).get(f"pretraining-{subject} ", tag)
    attempt = book["attempts"].get(key(spec | {"code": tag} if tag else spec))
    return f"{tag}+{attempt}" if attempt else tag


# Release 1.0 alone.


def is_scored_again(result: Payload, others: list[Payload]) -> bool:
    """It filed results by their sources' paths, so a later one of the same job lies elsewhere."""
    names = "experiment", "method", "encoder"
    settings = {name: result["settings"][name] for name in result["settings"].keys() - {"seeds"}}
    return "given" not in result and any(
        all(other[name] == result[name] for name in names)
        and settings.items() <= other["settings"].items()
        for other in others
        if "given" in other
    )


def upgrade_checkpoint(saved: Payload, optimizer: Any) -> None:
    """It kept SGD's schedule outside the optimiser."""
    groups = zip(optimizer.param_groups, saved["optimizer"]["param_groups"], strict=True)
    for group, stored in groups:
        for name in group.keys() - stored.keys():
            stored[name] = len(saved["loss"]) if name == "step" else group[name]
        stored["lr"] = stored.get("lr0", stored["lr"])  # each step sets it anew
