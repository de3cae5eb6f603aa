"""Which source files a run may depend on, and whether their statements have changed."""

import ast
import inspect
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import csghmc

from ..networks import ENCODERS
from ..options.methods import OBJECTIVES, RULES
from ..work.specs import key

ROOT = Path(csghmc.__file__).parent


@cache
def statements(source: bytes) -> str:
    """A hash of source code that ignores its comments, docstrings and layout."""
    try:
        tree = ast.parse(source)
    except SyntaxError:  # a draft that nothing imports
        return ""
    for node in ast.walk(tree):
        has_docstring = isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef)
        if has_docstring and ast.get_docstring(node) is not None:  # type: ignore[arg-type]
            del node.body[0]  # type: ignore[attr-defined]
    return key(ast.unparse(tree))


def read_source(experiment: Callable[..., Any]) -> dict[str, str]:
    """Each file that a run may depend on, with the hash of its statements."""
    rows: list[Any] = [*ENCODERS.values()]
    rows += [row.build for row in OBJECTIVES.values()] + [row.build for row in RULES.values()]
    homes = [getattr(inspect.getmodule(entry), "__file__", "") for entry in (experiment, *rows)]
    files = {Path(home).name: Path(home) for home in homes if home and Path(home).is_file()}
    ours = [*ROOT.glob("*.py"), *ROOT.glob("ssl_harness/**/*.py")]
    files = {name: path for name, path in files.items() if path not in ours}
    files |= {path.relative_to(ROOT).as_posix(): path for path in ours}
    return {name: statements(path.read_bytes()) for name, path in files.items()}
