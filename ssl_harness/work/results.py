"""How the findings of many jobs and commands become one set of results. A piece is one job's."""

import json
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ..device import environment
from ..files import locked
from ..options.cli import Request
from ..options.experiments import EXPERIMENTS
from .jobs import Job
from .migration import joined
from .plan import Plan
from .specs import key
from .store import Payload, Store, read_json, write_json


def folder_of(store: Store) -> Path:
    return store.work / f"results-{store.group}"


def identity(job: Job) -> Payload:
    return job.where() | {"method": job.method.name} | job.about


def rank(piece: Payload) -> list[Any]:
    """The order of a report, which is that of the tables of experiments and methods."""
    methods = [method.name for method in EXPERIMENTS[piece["experiment"]].methods]
    place = [*methods, piece["method"]].index(piece["method"])
    start = [[*EXPERIMENTS].index(piece["experiment"]), piece["data"], piece.get("folds", 1)]
    return [*start, place, piece["seed"], piece["method"]]


def precedence(piece: Payload) -> list[Any]:
    """The first job in this order is the lead, which is exported. No score takes part."""
    method, has_few_images = piece["method"], bool(piece["settings"].get("pretrain_limit"))
    return [method != "BBYOL", method == "Random", has_few_images, rank(piece)]


def save_piece(job: Job, code: Payload, edited: list[str]) -> None:
    """One file for each job and version of the code, so that no two processes write the same."""
    piece = identity(job) | {"rank": rank(identity(job)), "code": code, "edited": edited}
    piece |= {"pretrain_data": job.unlabelled.name, "encoder": job.samples[0].file}
    piece["environment"] = joined(job.environments or [environment(job.device)])
    piece["rows"] = sorted(job.rows, key=lambda row: (row.get("labels", 0), row.get("members", 1)))
    name = key([job.experiment, job.method.name, job.train.name, job.folds, job.seed])
    with locked(path := folder_of(job.store) / f"{name}{f'-{key(code)}' * bool(code)}.json"):
        write_json(path, piece | {"curves": job.curves, "warnings": job.warnings})


def is_of_1_0(piece: Payload, request: Request) -> bool:
    """Did release 1.0 write this piece, at the settings that the request would give its job?"""
    if "given" in piece or piece["experiment"] not in EXPERIMENTS:
        return False
    now = json.loads(json.dumps(asdict(request.settings(piece["experiment"])[0])))
    return all(now[k] == v for k, v in piece["settings"].items() if k not in ("seeds", "labels"))


def rename(piece: Payload, given: list[dict[str, str]]) -> bool:
    """Give a piece the names that its sources have now. Were any of them different?"""
    pairs = zip(piece.get("given", ()), given, strict=False)
    new = {then["name"]: now["name"] for then, now in pairs if then["name"] != now["name"]}
    new |= {f"OOD: {then}": f"OOD: {now}" for then, now in new.items()}
    for row in (piece, *piece["rows"], *piece["curves"]) if new else ():
        for part in row.keys() & {"data", "pretrain_data", "ood"}:
            row[part] = new.get(row[part], row[part])
        if "counts" in row:
            row["counts"] = {new.get(name, name): n for name, n in row["counts"].items()}
        piece["notes"] = []
    return bool(new)


def read_pieces(plan: Plan, is_current: Callable) -> tuple[list[Payload], list[Payload]]:
    """Those of every job so far with this command's settings and images.

    First come those that this code has made, and then those that only other code has made.
    """

    def job_of(piece: Payload) -> tuple:
        return tuple(piece.get(name) for name in ("experiment", "method", "data", "folds", "seed"))

    paths = sorted(folder_of(plan.store).glob("*.json"))
    pieces = sorted(map(read_json, paths), key=lambda piece: not rename(piece, plan.given))
    current, kept = {job_of(piece): piece for piece in pieces if is_current(piece)}, []
    # A name can stand for other images: another --imagenet, or a download that had failed.
    keys = {(job.experiment, job.train.name): job.about["inputs"] for job in plan.jobs}
    for piece in sorted(current.values(), key=rank):
        name, data = section = piece["experiment"], piece["data"]
        if "inputs" not in piece or keys.setdefault(section, piece["inputs"]) == piece["inputs"]:
            kept.append(piece)
        else:
            text = f"seed {piece['seed']} of {name} on {data}, because it had other images"
            plan.sources.note(f"left out: {text}")
    return kept, [piece for piece in pieces if job_of(piece) not in current]
