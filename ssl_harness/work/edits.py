"""Which code is this: the released code, an edit of it, or a program?

A program is a script or a notebook of yours that calls `evaluate.main`.

Work is filed under the code that made it, and the code is known by one hash of its statements.
Comments and docstrings are no part of that. Neither is report/, so nothing there may train.
shipped.json lists the released files' hashes, and tests/release/shipped.py writes it.
"""

import ast
import hashlib
import json
import secrets
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

from ..errors import UserError, some
from .dependencies import HARNESS, IDEAS, dependencies_of, find_module, python_files
from .specs import key

SHIPPED = json.loads(Path(__file__).with_name("shipped.json").read_bytes())
RELEASED, PROGRAM = "the unedited code", "a program"


@dataclass(frozen=True)
class Code:
    script: Path  # evaluate.py, under whatever name
    fingerprint: str  # the hash. It is empty for the released code.
    files: dict[str, str] = field(default_factory=dict)  # the hashes of those that are not ours
    inputs: dict[str, str] = field(
        default_factory=dict
    )  # of the variables and files that they name
    is_program: bool = False

    @property
    def edited(self) -> list[str]:
        return [*self.files, *self.inputs]

    @property
    def name(self) -> str:
        if self.is_program:
            return PROGRAM
        return f"an edit of {some(self.edited, 8)}" if self.edited else RELEASED

    def is_on_disk(self) -> bool:
        """Would a new process run this same code?"""
        return read_code(self.script) == self

    def check_inputs(self) -> None:
        """Your code may read a file at any time. What it then trains must not get the old hash."""
        now = read_code(self.script).inputs if self.inputs else {}
        if changed := [name for name in self.inputs if now.get(name) != self.inputs[name]]:
            raise UserError(
                f"{changed[0]} has changed since this command began. Finished work is kept. If "
                "your own code writes that file, let its name end in .log."
            )


def current_code(script: Path, argv: Sequence[str] | None) -> Code:
    """A program may have patched anything, so each of its calls counts as other code."""
    code = read_code(script)
    if is_program(script, argv):
        return replace(code, fingerprint=secrets.token_hex(4), is_program=True)
    return code


def is_program(script: Path, argv: Sequence[str] | None) -> bool:
    """Was Python started to run something else, such as a notebook, which has called `main`?"""
    # In `python -u evaluate.py --quick`, it is the word that Python's own options lead up to.
    started = Path(sys.orig_argv[-len(sys.argv) :][0])
    # After `python -m evaluate` it has no ending. Nor has it once pip has renamed it `bayesiam`.
    is_by_name = started.name.removesuffix(".exe") == script.stem
    return argv is not None or not (is_by_name or started.resolve() == script.resolve())


def read_code(script: Path) -> Code:
    """The code as its files hold it."""
    ours, shipped = our_files(script), SHIPPED["files"]
    changed = {name: path for name, path in ours.items() if hash_of_file(path) != shipped.get(name)}
    text = b"".join(path.read_bytes() for path in changed.values())
    edited = {}
    for name, path in changed.items():
        if name in shipped or path.stem.encode() in text:  # or it is a backup, that nothing imports
            edited[path.name if path == script else name] = path
    modules, inputs = dependencies_of([*edited.values()])
    files = {name: hash_of_file(path) for name, path in (edited | modules).items()}
    fingerprint = key([files, inputs])[:8] if files else ""
    return Code(script, fingerprint, files, inputs)


def our_files(script: Path) -> dict[str, Path]:
    """Each by its name in the repository."""
    files = {"evaluate.py": script}
    for idea in IDEAS:
        for path in find_module(idea):
            files[path.name] = path
    for path in python_files(HARNESS):
        if not path.is_relative_to(HARNESS / "report"):
            files[path.relative_to(HARNESS.parent).as_posix()] = path
    return files


def hash_of_file(path: Path) -> str:
    return _hash_of_source(path.read_bytes())


@cache
def _hash_of_source(source: bytes) -> str:
    try:
        return _hash(ast.parse(source))
    except SyntaxError:  # it lies in a package of yours, and may never be imported
        return hashlib.sha256(source).hexdigest()[:16]


def hash_of_start(script: Path) -> str:
    """Of `main`, and of the block under `if __name__ == "__main__"`. A worker runs neither."""
    statements = ast.parse(script.read_bytes()).body
    mains = [node for node in statements if getattr(node, "name", "") == "main"]
    ifs = [node for node in statements if isinstance(node, ast.If)]
    blocks = [node for node in ifs if "__name__" in ast.unparse(node.test)]
    return _hash(mains + blocks)


def _hash(tree: Any) -> str:
    return hashlib.sha256(ascii(_plain(tree)).encode()).hexdigest()[:16]


def _plain(tree: Any) -> Any:
    """A syntax tree as nested lists. Unlike `ast.dump`, they are the same in every Python."""
    if isinstance(tree, list):
        return [_plain(node) for node in tree if not _is_docstring(node)]
    if isinstance(tree, ast.JoinedStr):  # Python 3.12 pads some f-strings with an empty part
        return ["f", *(_plain(part) for part in tree.values if getattr(part, "value", "") != "")]
    if not isinstance(tree, ast.AST):
        return tree
    fields = [(name, value) for name, value in ast.iter_fields(tree) if value not in (None, [])]
    return [type(tree).__name__, *([name, _plain(value)] for name, value in fields)]


def _is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
