"""Edits of the code are numbered in the order in which they ran. Each leaves its diff in --out."""

import difflib
import subprocess
from contextlib import suppress

from ..files import locked, write_atomically
from .edits import RELEASED, SHIPPED, Code, hash_of_source
from .store import Store, read_json, write_json


def register(store: Store, code: Code) -> str:
    """Returns the code's name, such as "version 2".

    work/code.json has each version's hashes, and the first text that it saw of each file.
    """
    with locked(path := store.work / "code.json"):
        before = read_json(path) if path.exists() else {"versions": {}, "first": {}}
        versions, first = {**before["versions"]}, {**before["first"]}
        if code.fingerprint and code.fingerprint not in versions:
            hashes = {file: hash_of_source(code.sources[file]) for file in code.edited}
            versions[code.fingerprint] = {"name": f"version {len(versions) + 1}", "hashes": hashes}
            for file in hashes.keys() - first.keys():
                if released := _released_text(code, file):
                    first[file] = [RELEASED, released]
            diff = "".join(_diff(code, file, first) for file in code.edited)
            write_atomically(store.root / f"code/version-{len(versions)}.diff", diff.encode())
        name = versions[code.fingerprint]["name"] if code.fingerprint else RELEASED
        for file in code.sources.keys() - first.keys():
            first[file] = [name if file in code.edited else RELEASED, _text(code.sources[file])]
        if (versions, first) != (before["versions"], before["first"]):
            write_json(path, {"versions": versions, "first": first})
    return name


def files_that_differ(store: Store, name: str, other: str) -> list[str]:
    """Between two versions. An earlier release's edit counts as having changed no file."""
    versions = read_json(store.work / "code.json")["versions"].values()
    hashes = {version["name"]: version["hashes"].items() for version in versions}
    return sorted({file for file, _ in {*hashes.get(name, ())} ^ {*hashes.get(other, ())}})


def _released_text(code: Code, file: str) -> str:
    """If git still has it."""
    with suppress(OSError):
        command = ["git", "show", f"HEAD:./{file}"]
        source = subprocess.run(command, cwd=code.script.parent, capture_output=True).stdout
        if hash_of_source(source) == SHIPPED["files"].get(file):
            return _text(source)
    return ""


def _diff(code: Code, file: str, first: dict[str, list[str]]) -> str:
    origin, old = first.get(file, ["nothing", ""])
    lines = old.splitlines(), _text(code.sources[file]).splitlines()
    diff = difflib.unified_diff(*lines, f"a/{file}", f"b/{file}", f"({origin})", lineterm="")
    return "".join(f"{line}\n" for line in diff)


def _text(source: bytes) -> str:
    return source.decode("utf-8-sig", "replace")
