"""results.json."""

import json
from dataclasses import asdict

from ..work.plan import Plan
from ..work.results import all_of
from ..work.store import FORMAT, Payload
from .tables import select


def results_file(plan: Plan, pieces: list[Payload]) -> Payload:
    """results.json. `settings` are the preset's; `experiments` holds each one's departures."""
    settings, origins = plan.request.settings()
    values = json.loads(json.dumps(asdict(settings)))
    values["seeds"] = sorted({piece["seed"] for piece in pieces})
    departures = {
        piece["experiment"]: {
            name: {"value": value, "origin": piece["origins"][name]}
            for name, value in piece["settings"].items()
            if name != "seeds" and value != values.get(name)
        }
        for piece in pieces
    }
    for file in select(plan.given, flag="--weights") if select(pieces, folds=None) else ():
        values["weights"] = f"{file['name']} (SHA-256 {file['contents']}...)"
        origins["weights"] = "the command line"
    return {
        "format": FORMAT,
        "environment": all_of([piece["environment"] for piece in pieces]),
        "settings": {"preset": plan.request.preset, **values},
        "origins": origins,
        "sources": plan.given,
        "experiments": departures,
        "rows": [row for piece in pieces for row in piece["rows"]],
    }
