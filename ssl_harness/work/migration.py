"""Brings an --out of release 1.0, 1.2 or 1.3 up to date, once. It moves and deletes no work.

Their files are ours, but each said in its own way which of them our unedited code had made, and
which a --retrain had superseded. That is read here, and written down as Store.labelled reads it.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..errors import UserError
from ..files import locked
from .specs import key
from .store import LAYOUT, Payload, Store, read_json, read_stage, write_json

# How the SHA-256 of each idea file of 1.0 begins, with Unix's line ends and with Windows's.
FILES_OF_1_0 = (
    *("0f7ea66cc96a", "68653f6bfbaf", "482a1209f2e2", "5cb2db1343ae", "8fcc7ebd6cee"),
    *("8f9e35246149", "869d4f3a69bd", "b5369539a883", "af8aaf3aa19b", "34a965dc2b0a"),
)
SOURCE_OF_1_2 = "c099ba2ebfe97d77", "893c72efc9e3e4b6"  # under Python 3.11, and later ones
TOP_FILES = "byol", "simclr", "csghmc", "crosssiam", "ood", "frechet", "evaluate", "bayesiam"
UNKNOWN = dict.fromkeys(("device", "system", "python", "torch", "torchvision"), "not recorded")


def open_store(store: Store) -> None:
    marker = store.work / "store.json"
    try:
        with locked(marker):
            begun = read_json(marker, LAYOUT) if marker.exists() else {"format": 1}
            if begun["format"] < LAYOUT:
                pieces = [*map(read_json, store.work.glob("results-*/*.json"))]
                _write_versions(store, _our_labels(store.work, begun, pieces))
                earlier = joined([piece["environment"] for piece in pieces] or [UNKNOWN])
                write_json(marker, {"format": LAYOUT, "earlier": earlier})
    except OSError as error:
        raise UserError(f"cannot write to --out {store.root}: {error.strerror}.") from None


def joined(environments: list[Payload]) -> Payload:
    names = ([part for each in environments for part in each[k].split("; ")] for k in UNKNOWN)
    return {k: "; ".join(sorted({*found})) for k, found in zip(UNKNOWN, names, strict=True)}


def _write_versions(store: Store, ours: Callable[[str, Payload, str], str]) -> None:
    records: dict[Path, Payload] = {}
    for path in sorted(store.work.glob("*-*.pt"), key=lambda path: path.stat().st_mtime):
        kind, spec = path.name.partition("-")[0], read_stage(path)["spec"]
        if kind not in ("rate", "distances"):
            label = spec.pop("code", "")
            record = records.setdefault(store.record_path(kind, spec), {"ours": "", "used": []})
            record["ours"] = ours(kind, spec, label.partition("+")[0]) or record["ours"]
            record["used"].append(label)
    for path, record in records.items():
        if record != {"ours": "", "used": [""]} and not path.exists():
            write_json(path, record)


def _our_labels(work: Path, begun: Payload, pieces: list[Payload]) -> Callable:
    """A function from a stored spec and its label to the label of our code's work on that spec."""
    book = read_json(work / "versions.json") if (work / "versions.json").exists() else {}
    attempts = book.get("attempts", {})
    for run, number in (marker.name.split("-") for marker in work.glob("retrain/*-*")):
        attempts[run] = max(int(number), attempts.get(run, 0))
    files = {} if begun.get("versioned") else begun.get("code", {})
    if edited := [name for name, digest in files.items() if not digest.startswith(FILES_OF_1_0)]:
        print(
            f"note: 1.0 began this --out with an edited {', '.join(edited)}. --adopt reuses that."
        )

    def is_unedited(source: str) -> bool:
        own = (h for f, h in book["sources"][source].items() if "/" in f or f[:-3] in TOP_FILES)
        return key(sorted(own)) in SOURCE_OF_1_2

    # 1.2 labelled our own code too, in an OBJECTIVE+RULE and after some retrainings.
    records = (record for records in book.get("stages", {}).values() for record in records)
    of_1_2 = {r["label"] for r in records if any(map(is_unedited, r["sources"]))}
    patched = (p for p in pieces if "+" not in p["method"] and not p.get("attempt"))
    of_1_2 -= {label for piece in patched for label in piece.get("code", {}).values()}

    def ours(kind: str, spec: Payload, label: str) -> str:
        run = spec.get("classifier", spec).get("member", {"run": spec}).get("run", {})
        ignored = "images", "weights", "whiten", "code"
        subject = key({name: run[name] for name in run if name not in ignored} | {"seed": 0})
        label = label if label in of_1_2 else ""
        label = label or ("unedited" if edited and kind == "pretraining" else "")
        label = book.get("adopted", {}).get(f"{kind}-{subject} ", label)
        attempt = attempts.get(key(spec | {"code": label} if label else spec))
        return f"{label}+{attempt}" if attempt else label

    return ours


def upgrade_checkpoint(saved: Payload, optimizer: Any) -> None:
    """Release 1.0 kept SGD's schedule outside the optimiser."""
    groups = zip(optimizer.param_groups, saved["optimizer"]["param_groups"], strict=True)
    for group, stored in groups:
        for name in group.keys() - stored.keys():
            stored[name] = len(saved["loss"]) if name == "step" else group[name]
        stored["lr"] = stored.get("lr0", stored["lr"])  # each step sets it anew
