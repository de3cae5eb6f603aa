"""How the findings of many jobs and commands become one set of results. A piece is one job's."""

import json
import platform
from dataclasses import asdict
from typing import Any

import torch
import torchvision

from ..options.experiments import EXPERIMENTS
from ..options.hardware import describe_device
from ..options.presets import resolve_settings
from ..work.files import locked
from ..work.plan import Plan
from ..work.specs import describe, key
from ..work.store import Payload, Store, read_json, write_json
from .results import Findings


def environment(device: torch.device) -> dict[str, str]:
    return {
        "device": describe_device(device),
        "system": platform.system(),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "torchvision": torchvision.__version__,
    }


def save_findings(store: Store, plan: Plan, found: Findings) -> None:
    """One file a job, so that jobs which share an --out never write the same one."""
    job, request = found.job, plan.request
    experiment = EXPERIMENTS[job.experiment]
    rank = [list(EXPERIMENTS).index(job.experiment), job.inputs.train.name, job.folds]
    rank += [[*experiment.methods, job.method].index(job.method), job.seed, job.method.name]
    last, code = found.last_encoder or job.members[0], describe(job.code)
    content = {
        "rank": rank,
        "code": code,
        **found.where(),
        "pretrain_data": job.inputs.unlabelled.name,
        "encoder": store.encoder_path(last).relative_to(store.root).as_posix(),
        "settings": asdict(job.settings),
        "origins": resolve_settings(request.preset, experiment, request.overrides)[1],
        "environment": environment(request.device),
        **{"rows": found.rows, "curves": found.curves, "warnings": found.warnings},
    }
    name = key([job.experiment, job.method.name, job.inputs.train.name, job.folds, job.seed])
    name += f"-{key(code)}" if code else ""
    path = store.work / f"results-{plan.group}" / f"{name}.json"
    with locked(path):
        write_json(path, content)


def sort_findings(store: Store, plan: Plan) -> tuple[list[Payload], list[Payload]]:
    """The findings of every job so far with this command's settings and sources.

    First come those that this code made, and then those that only other code has made.
    """

    def job_of(piece: Payload) -> list[Any]:
        return [piece.get(name) for name in ("experiment", "method", "data", "folds", "seed")]

    paths = (store.work / f"results-{plan.group}").glob("*.json")
    pieces = sorted(map(read_json, paths), key=lambda piece: piece["rank"])
    is_current = plan.is_current or (lambda piece: not piece.get("code"))
    current = [piece for piece in pieces if is_current(piece)]
    jobs = [job_of(piece) for piece in current]
    return current, [piece for piece in pieces if job_of(piece) not in jobs]


def gather(store: Store, plan: Plan) -> list[Payload]:
    return sort_findings(store, plan)[0]


def results_file(plan: Plan, pieces: list[Payload]) -> Payload:
    """results.json. `settings` are the preset's; `experiments` holds each one's departures."""
    request = plan.request
    settings, origins = resolve_settings(request.preset, None, request.overrides)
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
    devices = dict.fromkeys(piece["environment"]["device"] for piece in pieces)
    return {
        "environment": environment(request.device) | {"device": "; ".join(devices)},
        "settings": {"preset": request.preset, **values},
        "origins": origins,
        "experiments": departures,
        "rows": [row for piece in pieces for row in piece["rows"]],
    }
