"""A job's result is one JSON file, with its rows, its curves, and what they are of.

The results of one group of commands lie in one folder, and every report is written from them.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import combinations
from pathlib import Path
from typing import Any

from ..device import environment
from ..errors import UserError
from ..files import locked
from ..options.experiments import EXPERIMENTS
from .edits import PROGRAM, Code
from .jobs import Job, set_current_job
from .specs import key
from .store import Payload, Store, read_json, write_json

SCORING = 2  # it rises when a metric changes. Earlier results are then scored again.


def folder_of(store: Store, group: str) -> Path:
    return store.work / f"results-{group}"


def code_field(code: Code) -> Payload:
    """How a result says which code has computed it."""
    return {"results": code.fingerprint} if code.fingerprint else {}


def heading_of(job: Job) -> Payload:
    """What its result will be of."""
    return job.row_keys() | {"method": job.method.name} | job.about


def job_of(result: Payload) -> tuple:
    """What tells one job of a group from another."""
    return tuple(result.get(name) for name in ("experiment", "method", "data", "folds", "seed"))


def run_and_save(job: Job, run_paper: Callable) -> None:
    set_current_job(job)
    job.members = [*(run_paper(job) or ())]
    check_names(job.rows)
    _save_result(job)


def check_names(rows: list[Payload]) -> None:
    """Only seeds and folds are ever averaged. Two other numbers under one name are a mistake."""
    names = "experiment", "data", "folds", "seed", "method", "members", "ood", "metric"
    alike = defaultdict(list)
    for row in rows:
        alike[tuple(map(row.get, names))].append(row)
    for a, b in (pair for group in alike.values() for pair in combinations(group, 2)):
        # A row that names no share of the labels, or no fold, shares a cell with one that does.
        is_apart = any(a.get(n, b.get(n)) != b.get(n, a.get(n)) for n in ("labels", "fold"))
        if not is_apart and a["value"] != b["value"]:
            raise UserError(
                f"'{a['metric']}' of '{a['method']}' is reported as both {a['value']:.4g} and "
                f"{b['value']:.4g}, at seed {a['seed']}. Give each its own method= or metric. "
                "--adopt will then reuse the training."
            )


def path_of_result(job: Job) -> Path:
    """One file for each job and each code, so that the results of different code never mix."""
    name = key([job.experiment, job.method.name, job.train.name, job.folds, job.seed])
    if code := code_field(job.code):
        name += f"-{key(code)}"
    return folder_of(job.store, job.group) / f"{name}.json"


def _save_result(job: Job) -> None:
    result, code = heading_of(job), code_field(job.code)
    result |= {
        "rank": report_order(result),
        "code": code,
        "scoring": SCORING,
        "edited": [PROGRAM] if job.code.is_program else [Path(f).name for f in job.code.edited],
        "adopted": [*dict.fromkeys(job.adopted)],
        "pretrain_data": job.unlabelled.name,
        "encoder": job.snapshots[0].file,
        "environment": all_of(job.environments or [environment(job.device)]),
        "rows": sorted(job.rows, key=lambda row: (row.get("labels", 0), row.get("members", 1))),
        "curves": job.curves,
        "warnings": job.warnings,
    }
    with locked(path := path_of_result(job)):
        write_json(path, result)


def read_results(folder: Path, given: list[Payload]) -> list[Payload]:
    """With their sources under the names in `given`. Those that had these names come last."""
    renamed, others = [], []
    for path in sorted(folder.glob("*.json")):
        result = read_json(path)
        if rename_sources(result, given):
            renamed.append(result)
        else:
            others.append(result)
    return renamed + others


def rename_sources(result: Payload, given: list[Payload]) -> bool:
    """Give a result the names that its sources have now. Were any of them different?"""
    pairs = zip(result.get("given", ()), given, strict=False)
    names = {old["name"]: new["name"] for old, new in pairs if old["name"] != new["name"]}
    if not names:
        return False
    names |= {f"OOD: {old}": f"OOD: {new}" for old, new in names.items()}
    for row in result, *result["rows"], *result["curves"]:
        for field in row.keys() & {"data", "pretrain_data", "ood"}:
            row[field] = names.get(row[field], row[field])
        if "counts" in row:
            row["counts"] = {names.get(name, name): n for name, n in row["counts"].items()}
    result["notes"] = []
    return True


def report_order(result: Payload) -> list[Any]:
    """A key to sort by. A report follows the order of the tables of experiments and methods."""
    methods = [method.name for method in EXPERIMENTS[result["experiment"]].methods]
    place = [*methods, result["method"]].index(result["method"])
    section = [[*EXPERIMENTS].index(result["experiment"]), result["data"], result.get("folds", 1)]
    return [*section, place, result["seed"], result["method"]]


def export_order(result: Payload) -> list[Any]:
    """The first job in this order is the one that is exported. No score takes part."""
    method, has_few_images = result["method"], bool(result["settings"].get("pretrain_limit"))
    return [method != "BBYOL", method == "Random", has_few_images, report_order(result)]


def all_of(environments: Iterable[Payload]) -> Payload:
    """Several environments as one, which lists every device and every version among them."""
    values: dict[str, set[str]] = {}
    for each in environments:
        for name, text in each.items():
            values.setdefault(name, set()).update(text.split("; "))
    return {name: "; ".join(sorted(found)) for name, found in values.items()}
