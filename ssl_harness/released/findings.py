"""Release 1.0 filed findings by their sources' paths and times. This refiles them by contents."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..data._listing import list_folder
from ..data.sources import is_local
from ..files import locked
from ..report.pieces import sort_findings
from ..work.jobs import GIVEN_WEIGHTS
from ..work.plan import Plan
from ..work.specs import key
from ..work.store import Payload, Store, read_json, write_json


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


def gather(store: Store, plan: Plan) -> list[Payload]:
    return sort_findings(store, plan)[0]


def signature(source: str) -> str:
    """How release 1.0 told local sources apart in its reports: by their paths and times."""
    if not is_local(source):
        return source
    root = Path(source)
    files = [root.joinpath(*parts) for parts in list_folder(root, [])] if root.is_dir() else [root]
    stats = ((file, file.stat()) for file in files if file.exists())
    return key([(str(file), stat.st_size, stat.st_mtime_ns) for file, stat in stats])


def group_in_1_0(group: Callable[[list], str], sources: list[str | None], weights: Any) -> str:
    paths = [*sources, *([str(weights.resolve())] if weights else [])]
    return group([path and signature(path) for path in paths])


def _warn_of_edits(marker: Path, code: dict[str, str]) -> None:
    root, begun = marker.parents[1], read_json(marker)["code"]
    for name in (name for name, digest in begun.items() if code.get(name, digest) != digest):
        print(
            f"warning: {name} has changed since {root} was begun, and work saved "
            "there is reused. To train with your change, choose a new --out."
        )
