"""Which code is this: the released code, an edit of it, or a program?

A program is a script or a notebook of yours that calls `evaluate.main`.

Code is known by one hash of its statements, which covers our files and the modules of yours that
they import. Comments and docstrings are no part of it. Neither is report/, so nothing there may
train. shipped.json lists the released files' hashes, and tests/release/shipped.py writes it.
"""

import ast
import hashlib
import importlib.util
import json
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import psutil

from ..errors import UserError
from .specs import key

HARNESS = Path(__file__).parents[1]
IDEAS = "byol", "simclr", "csghmc", "crosssiam", "ood", "frechet"
SHIPPED = json.loads(Path(__file__).with_name("shipped.json").read_bytes())
RELEASED = "the unedited code"


@dataclass(frozen=True)
class Code:
    script: Path  # evaluate.py, under whatever name
    fingerprint: str  # the hash. It is empty for the released code.
    sources: dict[str, bytes]  # of all its files, by their names
    edited: tuple[str, ...] = ()  # those that are not as we released them
    is_program: bool = False
    paths: tuple[Path, ...] = ()
    started_at: float = 0.0  # when the command's process did

    @property
    def field(self) -> dict[str, str]:
        """How a result says that this code has computed it."""
        return {"results": self.fingerprint} if self.fingerprint else {}

    def changed_since_start(self) -> list[str]:
        """Python may have read these files before the change, or after it."""
        times = {path: max(path.stat().st_mtime, path.stat().st_ctime) for path in self.paths}
        return [path.name for path in times if self.started_at < times[path] <= time.time()]


def current_code(script: Path, argv: Sequence[str] | None) -> Code:
    code = read_code(script, is_program(script, argv))
    if not code.is_program and (changed := code.changed_since_start()):
        raise UserError(f"{changed[0]} changed while the command was starting. Give it again.")
    return code


def is_program(script: Path, argv: Sequence[str] | None) -> bool:
    """Was Python started to run something else, such as a notebook, which has called `main`?"""
    # In `python -u evaluate.py --quick`, it is the word that Python's own options lead up to.
    started = Path(sys.orig_argv[-len(sys.argv) :][0])
    # After `python -m evaluate` it has no ending. Nor has it once pip has renamed it `bayesiam`.
    is_by_name = started.name.removesuffix(".exe") == script.stem
    return argv is not None or not (is_by_name or started.resolve() == script.resolve())


def read_code(script: Path, is_program: bool = False) -> Code:
    """The code as its files hold it. A program may have patched anything, so it is never ours."""
    paths = {name: path for name, path in our_files(script).items() if name in SHIPPED["files"]}
    edited = [name for name, path in paths.items() if hash_of_file(path) != SHIPPED["files"][name]]
    program = Path(getattr(sys.modules["__main__"], "__file__", script))
    if is_program and program.suffix == ".py" and not is_library(program):
        paths[program.name] = program
        edited.append(program.name)
    for name in edited:  # the list grows as modules are found
        for module, path in _imported_by(paths[name]):
            if path.resolve() not in [known.resolve() for known in paths.values()]:
                paths[module] = path
                edited.append(module)

    sources = {name: path.read_bytes() for name, path in paths.items()}
    hashes = {name: hash_of_source(sources[name]) for name in edited}
    fingerprint = key([hashes, is_program])[:8] if edited or is_program else ""
    return Code(script, fingerprint, sources, (*hashes,), is_program, (*paths.values(),), _start())


def _start() -> float:
    """When this process had started, and Python was about to read its first file."""
    start = psutil.Process().create_time() + 0.02
    if sys.platform == "linux":  # there, psutil counts from the boot in whole seconds
        start += time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) - psutil.boot_time()
    return start


def our_files(script: Path) -> dict[str, Path]:
    """Each by its name in the repository."""
    files = {"evaluate.py": script}
    for idea in IDEAS:
        files |= dict(_files_of(idea))
    return files | dict(_files_of(HARNESS.name))


def _imported_by(path: Path) -> Iterator[tuple[str, Path]]:
    """The files of your own that it imports, even inside a function. A package counts whole."""
    names = set()
    with suppress(SyntaxError):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                names |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                names.add(HARNESS.name if node.level else str(node.module).partition(".")[0])
    for name in sorted(names):
        yield from ((module, file) for module, file in _files_of(name) if not is_library(file))


def _files_of(module: str) -> Iterator[tuple[str, Path]]:
    spec = None if module == "__main__" else importlib.util.find_spec(module)
    for place in map(Path, spec.submodule_search_locations or [spec.origin or ""]) if spec else ():
        is_entered = place.is_dir() and (place == HARNESS or not is_library(place))
        for file in sorted(place.rglob("*.py")) if is_entered else [place]:
            name = file.relative_to(place.parent).as_posix()
            is_hidden = "/." in name  # as an editor's copies are
            if file.is_file() and not is_hidden and not file.is_relative_to(HARNESS / "report"):
                yield name, file


def is_library(path: Path) -> bool:
    """Does it belong to Python, or has pip installed it?"""
    is_standard = path.is_relative_to(Path(ast.__file__).parent)
    return is_standard or any(part.endswith(("-packages", "DLLs")) for part in path.parts)


def hash_of_file(path: Path) -> str:
    return hash_of_source(path.read_bytes())


@cache
def hash_of_source(source: bytes) -> str:
    if known := SHIPPED["by_bytes"].get(hash_of_bytes(source)):  # it need not be parsed
        return known
    try:
        return _hash(ast.parse(source))
    except (SyntaxError, ValueError):  # it lies in a package of yours, and may never be imported
        return hash_of_bytes(source)


def hash_of_bytes(source: bytes) -> str:
    return hashlib.sha256(source).hexdigest()[:16]


def hash_of_start(script: Path) -> str:
    """Of `main`, and of the block under `if __name__ == "__main__"`. A worker runs neither."""
    statements = ast.parse(script.read_bytes()).body
    mains = [node for node in statements if getattr(node, "name", "") == "main"]
    ifs = [node for node in statements if isinstance(node, ast.If)]
    blocks = [node for node in ifs if "__name__" in ast.unparse(node.test)]
    return _hash(mains + blocks)


def _hash(tree: Any) -> str:
    return hash_of_bytes(ascii(_plain(tree)).encode())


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
