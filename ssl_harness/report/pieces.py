"""How the findings of many jobs and commands become one set of results. A piece is one job's."""

import json
import platform
from dataclasses import asdict
from typing import Any

import torch
import torchvision

from ..files import locked
from ..options.experiments import EXPERIMENTS
from ..options.hardware import describe_device
from ..work._findings import Findings
from ..work.jobs import Job
from ..work.plan import Plan
from ..work.specs import describe, key
from ..work.store import Payload, Store, read_json, write_json
from .tables import select


def environment(device: torch.device) -> dict[str, str]:
    return {
        "device": describe_device(device),
        "system": platform.system(),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "torchvision": torchvision.__version__,
    }


def identity(job: Job) -> Payload:
    """What a piece says of its job."""
    return Findings(job).where() | {"method": job.method.name, "settings": asdict(job.settings)}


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


def save_findings(store: Store, plan: Plan, found: Findings) -> None:
    """One file a job, so that jobs which share an --out never write the same one."""
    job, request = found.job, plan.request
    last, code = found.last_encoder or job.members[0], describe(job.code)
    content = identity(job) | {
        "rank": rank(identity(job)),
        **{"code": code, "attempt": job.attempt, "given": plan.given, "inputs": job.inputs.key},
        "pretrain_data": job.inputs.unlabelled.name,
        "encoder": store.encoder_path(last).relative_to(store.root).as_posix(),
        "origins": request._settings(job.experiment)[1],
        "environment": environment(request.device),
        **{"rows": found.rows, "curves": found.curves},
        **{"warnings": found.warnings, "notes": plan.sources.notes},
    }
    name = key([job.experiment, job.method.name, job.inputs.train.name, job.folds, job.seed])
    name += f"-{key(code)}" if code else ""
    path = store.work / f"results-{plan.group}" / f"{name}.json"
    with locked(path):
        write_json(path, content)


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


def sort_findings(store: Store, plan: Plan) -> tuple[list[Payload], list[Payload]]:
    """The findings of every job so far with this command's settings and images.

    First come those that this code made, and then those that only other code has made.
    """

    def job_of(piece: Payload) -> tuple:
        return tuple(piece.get(name) for name in ("experiment", "method", "data", "folds", "seed"))

    paths = sorted((store.work / f"results-{plan.group}").glob("*.json"))
    pieces = sorted(map(read_json, paths), key=lambda piece: not rename(piece, plan.given))
    is_current = plan.is_current or (lambda piece: not piece.get("code"))
    current = {job_of(piece): piece for piece in pieces if is_current(piece)}
    others = [piece for piece in pieces if job_of(piece) not in current]
    return same_images(sorted(current.values(), key=rank), plan), others


def same_images(pieces: list[Payload], plan: Plan) -> list[Payload]:
    """A name can stand for other images: another --imagenet, or a download that had failed."""
    keys = {(job.experiment, job.inputs.train.name): job.inputs.key for job in plan.jobs}
    kept = []
    for piece in pieces:
        name, data = section = piece["experiment"], piece["data"]
        if "inputs" not in piece or keys.setdefault(section, piece["inputs"]) == piece["inputs"]:
            kept.append(piece)
        else:
            text = f"seed {piece['seed']} of {name} on {data}, because it had other images"
            plan.sources.note(f"left out: {text}")
    return kept


def results_file(plan: Plan, pieces: list[Payload]) -> Payload:
    """results.json. `settings` are the preset's; `experiments` holds each one's departures."""
    request = plan.request
    settings, origins = request._settings()
    values = json.loads(json.dumps(asdict(settings)))
    values["seeds"] = sorted({piece["seed"] for piece in pieces})
    departures = {
        piece["experiment"]: {
            name: {"value": value, "origin": piece["origins"][name]}
            for name, value in piece["settings"].items()
            if name != "seeds" and value != values[name]
        }
        for piece in pieces
    }
    weights = {}
    for file in select(plan.given, flag="--weights") if select(pieces, folds=None) else ():
        weights["weights"] = f"{file['name']} (SHA-256 {file['contents']}...)"
    devices = dict.fromkeys(piece["environment"]["device"] for piece in pieces)
    return {
        "environment": environment(request.device) | {"device": "; ".join(devices)},
        "settings": {"preset": request.preset, **values, **weights},
        "origins": origins | dict.fromkeys(weights, "the command line"),
        "sources": plan.given,
        "experiments": departures,
        "rows": [row for piece in pieces for row in piece["rows"]],
    }
