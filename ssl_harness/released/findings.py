"""Release 1.0 filed findings by their sources' paths and times. This refiles them by contents."""

from ..files import locked
from ..work.jobs import GIVEN_WEIGHTS
from ..work.plan import Plan
from ..work.store import Store, read_json, write_json


def refile(store: Store, plan: Plan) -> None:
    new = store.work / f"results-{plan.group}"
    if not plan.released_group or not {*store.work.glob("results-*")} - {new}:
        return  # the old name is slow to find for a large folder
    old = store.work / f"results-{plan.released_group()}"
    with locked(old):
        for path in old.glob("*.json") if old != new else ():
            piece = read_json(path) | {"given": plan.given}
            if plan.request.weights and piece["method"] == "Random":
                for row in (*piece["rows"], *piece["curves"]):
                    row["method"] = GIVEN_WEIGHTS
            with locked(new / path.name):
                if not (new / path.name).exists():
                    write_json(new / path.name, piece)
            path.unlink()
