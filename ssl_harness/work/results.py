"""A job's result is one JSON file, with its rows, its curves, and what they are of.

The results of one group of commands lie in one folder, and every report is written from them.
"""

import time
from collections import defaultdict
from collections.abc import Callable
from itertools import combinations
from pathlib import Path
from typing import Any

from ..device import environment
from ..errors import UserError
from ..files import locked
from ..options.experiments import EXPERIMENTS
from ..precision import without_tf32
from . import migration
from .jobs import Job
from .specs import key
from .store import Payload, all_of, checkpoints, read_json, write_json

SCORING = 2  # it rises when a metric changes. A command then scores its earlier jobs again.
METHOD = "experiment", "data", "folds", "method"  # what its seeds have in common


def heading_of(job: Job) -> Payload:
    """What its result will be of."""
    adopted = [job.adopted] if job.adopted else []
    made_by = {"code": job.code.field, "adopted": adopted, "scoring": SCORING}
    return job.row_keys() | {"method": job.method.name} | job.about | made_by


def method_of(result: Payload) -> tuple:
    return tuple(map(result.get, METHOD))


def is_of(result: Payload, job: Job) -> bool:
    """Is it of this method and seed, by this code?"""
    wanted = heading_of(job)
    return all(result.get(name) == wanted.get(name) for name in (*METHOD, "seed", "code"))


def result_of(job: Job, results: list[Payload]) -> Payload | None:
    """The stored result of this very work. What is adopted, each command scores again."""
    wanted = heading_of(job) | {"encoder": job.encoder_file, "token": job.token}
    names = "inputs", "adopted", "scoring", "encoder", *(["token"] if job.adopted else [])
    same = (r for r in results if is_of(r, job) and all(r.get(n) == wanted[n] for n in names))
    return next(same, None) if all(map(job.store.is_finished, job.runs)) else None


@without_tf32()
def run_and_save(job: Job, run_paper: Callable, folder: Path) -> None:
    """Its classifiers' checkpoints are numbered in the order in which `run_paper` asks for them."""
    made_by = job.code.fingerprint, job.encoder_file, job.token if job.adopted else "", SCORING
    name = key([method_of(heading_of(job)), job.about["inputs"], made_by])
    path = folder / f"{name}.json"
    with locked(path), checkpoints(path.with_suffix(".{}.checkpoint.pt")) as open_next:
        job.next_checkpoint = open_next
        job.members = run_paper(job)
        check_names(job.rows)
        write_json(path, _result_of_run(job))


def _result_of_run(job: Job) -> Payload:
    result = heading_of(job)
    return result | {
        "rank": report_order(result),
        "version": job.version,
        "edited": [Path(file).name for file in job.code.edited],
        "is_program": job.code.is_program,
        "starts_a_run": job.starts_a_run,
        "token": job.token,
        "time": time.time(),
        "pretrain_data": job.unlabelled.name,
        "encoder": job.snapshots[0].file,
        "environment": all_of([*job.environments, environment(job.device)]),
        "rows": sorted(job.rows, key=lambda row: (row.get("labels", 0), row.get("members", 1))),
        "curves": job.curves,
        "warnings": job.warnings,
    }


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
                "--adopt will then reuse the pre-training."
            )


def mark_as_used(result: Payload, results: list[Payload]) -> None:
    """A report takes each method from the version that was last asked for."""
    others = [other for other in results if method_of(other) == method_of(result)]
    if any(o["used"] >= result["used"] and o["label"] != result["label"] for o in others):
        with locked(path := result["path"]):
            write_json(path, read_json(path) | {"used": time.time()})


def read_results(folder: Path, given: list[Payload] | None = None) -> list[Payload]:
    """A group's results, the oldest first. Their sources get the names in `given`, or the first's.

    Each also gets a `label`. Only the seeds that share one may be averaged.
    """
    results = []
    for path in sorted(folder.glob("*.json")):
        result = migration.upgrade_result(read_json(path))
        results.append({"used": result["time"], "path": path} | result)
    results.sort(key=lambda result: (result["time"], result["rank"]))
    for result in results:
        _rename_sources(result, results[0].get("given", []) if given is None else given)
    _label(results)
    return results


def _label(results: list[Payload]) -> None:
    """The version of the code, whose encoders it scored, and which of its runs this is.

    Edited code may read files and variables that we cannot see. So a new run begins with each
    --retrain, with each call of a program, and whenever a seed gives other numbers than before.
    """
    commands = defaultdict(list)  # each command's seeds of one method
    for result in results:
        encoders = [f"on the encoders of {x}" for x in result["adopted"] if x != result["version"]]
        label = " ".join([result["version"], *encoders])
        commands[method_of(result), label, result["token"]].append(result)
    calls = [*dict.fromkeys(result["token"] for result in results if result["is_program"])]

    runs: dict[tuple, list[dict[int, list]]] = defaultdict(lambda: [{}])  # the rows of each seed
    for (method, label, token), seeds in commands.items():
        own, rows = runs[method, label], {result["seed"]: result["rows"] for result in seeds}
        has_changed = any(own[-1].get(seed, rows[seed]) != rows[seed] for seed in rows)
        if seeds[0]["code"] and own[-1] and (has_changed or seeds[0].get("starts_a_run")):
            own.append({})
        own[-1] |= rows
        number = calls.index(token) + 1 if seeds[0]["is_program"] else len(own)
        for result in seeds:
            result["label"] = f"{label}, run {number}" if number > 1 else label

    latest = {(method_of(r), r["version"], *r["adopted"]): r["label"] for r in results}
    for r in results:
        r["is_superseded"] = r["label"] != latest[method_of(r), r["version"], *r["adopted"]]


def latest_of_each(results: list[Payload]) -> list[Payload]:
    """One result for each method, label and seed."""
    in_order = sorted(results, key=lambda result: result["used"])
    return [*{(method_of(r), r["label"], r["seed"]): r for r in in_order}.values()]


def labelled_rows(result: Payload) -> list[Payload]:
    return [row | {"code": result["label"]} for row in result["rows"]]


def _rename_sources(result: Payload, given: list[Payload]) -> None:
    pairs = zip(result.get("given", ()), given, strict=False)
    names = {old["name"]: new["name"] for old, new in pairs if old["name"] != new["name"]}
    if not names:
        return
    names |= {f"OOD: {old}": f"OOD: {new}" for old, new in names.items()}
    for row in result, *result["rows"], *result["curves"]:
        for field in row.keys() & {"data", "pretrain_data", "ood"}:
            row[field] = names.get(row[field], row[field])
        if "counts" in row:
            row["counts"] = {names.get(name, name): n for name, n in row["counts"].items()}
    result["notes"] = []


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
