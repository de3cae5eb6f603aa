"""Does a stage run our own code, unedited? Whatever is not recognisably ours counts as yours.

Names are followed through the live objects, and none is called, so a function that was replaced at
run time is seen too. Each definition gets a hash of its statements and of the values that they
name. Comments, docstrings and annotations are no part of it. shipped.txt lists our own hashes.
"""

import ast
import hashlib
import inspect
import linecache
import os
import sys
from contextlib import suppress
from functools import cache, cached_property, partial
from pathlib import Path
from types import CellType, CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import torch

ROOT = Path(__file__).parents[2]
SHIPPED = {*Path(__file__).with_name("shipped.txt").read_text("utf-8").split()}
LIBRARIES = Path(os.__file__).parent, Path(torch.__file__).parents[1]
# These files of ours move no number.
BYSTANDERS = (
    "errors",
    "files",
    "progress",
    "downloads",
    "specs",
    "store",
    "edits",
    "migration",
    "watch",
)


def _hash(*content: Any) -> str:
    return hashlib.sha256(repr(content).encode()).hexdigest()[:10]


def _home(value: Any) -> str:
    if isinstance(value, FunctionType):  # a wrapper may have copied another function's __module__
        return value.__globals__.get("__name__", "")
    return value.__name__ if isinstance(value, ModuleType) else value.__module__


@cache
def _is_followed(module: str) -> bool:
    """A library is known by where it lies, and not by its name."""
    package = module.partition(".")[0]
    if package == "ssl_harness":
        return module.rpartition(".")[2] not in BYSTANDERS
    if not (file := getattr(sys.modules.get(package), "__file__", None)):
        return package not in sys.stdlib_module_names
    is_installed = "-packages" in file or any(map(Path(file).is_relative_to, LIBRARIES))
    return Path(file).parent == ROOT or not is_installed


def _nested(code: CodeType) -> list[CodeType]:
    inner = [value for value in code.co_consts if isinstance(value, CodeType)]
    return [code, *(each for value in inner for each in _nested(value))]


@cache
def _definitions(source: str) -> dict[CodeType, Any]:
    """The syntax trees of a file's functions, by what they compile to."""
    tree, at = ast.parse(source), dict[int, list[ast.AST]]()
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.Lambda):
            at.setdefault([*getattr(node, "decorator_list", ()), node][0].lineno, []).append(node)
    codes = _nested(compile(tree, "", "exec"))
    return {code: at[code.co_firstlineno] for code in codes if code.co_firstlineno in at}


@cache
def _read(code: CodeType, file: str) -> tuple[str, list[str], list[str]]:
    """A hash of a function that is alike in every Python; its outside names; its own imports."""
    names, imports = set(), []

    def text(node: Any) -> Any:
        if isinstance(node, list):  # a string by itself is a docstring
            prose = [n for n in node if isinstance(n, ast.Expr) and type(n.value) is ast.Constant]
            return [text(item) for item in node if item not in prose]
        if not isinstance(node, ast.AST):
            return node
        dotted = ast.unparse(node) if type(node) in (ast.Name, ast.Attribute) else ""
        if dotted.replace(".", "").isidentifier():
            names.add(dotted)
            return dotted
        if type(node) in (ast.Import, ast.ImportFrom):
            imports.append(ast.unparse(node))
        fields = {name: value for name, value in ast.iter_fields(node) if value not in (None, [])}
        wanted = sorted(fields.keys() - {"annotation", "returns"})
        return type(node).__name__, [(name, text(fields[name])) for name in wanted]

    linecache.checkcache(file)
    try:
        found = text(_definitions("".join(linecache.getlines(file)))[code])
    except (KeyError, SyntaxError):  # no file says what runs, so its bytecode stands in
        constants = [v for c in _nested(code) for v in c.co_consts if type(v) is not CodeType]
        found = [constants, [(c.co_code, c.co_names) for c in _nested(code)]]
        names = {name for c in _nested(code) for name in (*c.co_names, *c.co_freevars)}
    local = {name for c in _nested(code) for name in (*c.co_varnames, *c.co_cellvars)}
    outside = [name for name in names if imports or name.partition(".")[0] not in local]
    return _hash(found), sorted(outside), imports


def caller() -> FunctionType:
    """The function that has called the one that asks."""
    frame: FrameType = sys._getframe(2)
    cells = tuple(CellType(frame.f_locals.get(name)) for name in frame.f_code.co_freevars)
    return FunctionType(frame.f_code, frame.f_globals, closure=cells)


class Code:
    """All that some functions or values depend on. Of a table, only the row in `rows` counts."""

    def __init__(self, *roots: Any, rows: dict[str, str] | None = None) -> None:
        self.roots, self.rows, self.seen = roots, rows or {}, dict[int, tuple[Any, Any]]()
        self.words: set[str] = set()  # all names and attributes in your functions
        self.found: dict[str, tuple[str, str]] = {}  # a hash -> its module, and its statements
        for root in roots:
            if (text := self.describe(root)) != getattr(root, "__qualname__", None):
                self.note("ssl_harness.options.experiments", "a value", text)
        self.yours = {name: self.found[name] for name in sorted(self.found.keys() - SHIPPED)}
        self.contents = _hash(*self.yours)
        self.statements = _hash(sorted(self.yours.values()), self.rows)

    def as_it_is_now(self) -> "Code":
        return Code(*self.roots, rows=self.rows)

    @property
    def files(self) -> list[str]:
        """Those that hold your code."""
        modules = {module for module, _ in self.yours.values()}
        return sorted({Path(getattr(sys.modules.get(m), "__file__", m)).name for m in modules})

    def note(self, module: str, statements: str, *values: Any) -> str:
        self.found[name := _hash(statements, values)] = module, statements
        return name

    def describe(self, value: Any) -> Any:
        """Plain data that changes when the value does. A definition stands here by its name."""
        if value is None or type(value) in (str, int, float, bool):
            return repr(value)
        if id(value) not in self.seen:
            self.seen[id(value)] = value, getattr(value, "__qualname__", "itself")
            is_code = isinstance(value, FunctionType | type | ModuleType)
            self.seen[id(value)] = value, self.of_code(value) if is_code else self.of_data(value)
        return self.seen[id(value)][1]

    def of_data(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            raw = value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
            about = [*value.shape], str(value.dtype), value.requires_grad, value._backward_hooks
            return self.describe([*about, raw.tobytes()])
        if isinstance(value, bytes):
            return hashlib.sha256(value).hexdigest()
        if isinstance(value, dict | set | frozenset) or type(value) in (list, tuple):
            items = [*map(self.describe, value.items() if isinstance(value, dict) else value)]
            return sorted(items, key=repr) if isinstance(value, set | frozenset) else items
        if isinstance(value, property | cached_property):
            return self.describe(value.fget if isinstance(value, property) else value.func)
        if isinstance(value, torch.nn.Module):
            return self.describe([type(value), vars(value)])
        if not inspect.ismethod(value) and hasattr(value, "__wrapped__"):
            return "wrapped", self.describe(value.__wrapped__)
        with suppress(Exception):  # what pickle would keep; a file or a lock has only its type
            return self.describe(value.__reduce_ex__(2))
        return self.describe(type(value))

    def of_code(self, value: Any) -> Any:
        if not _is_followed(_home(value)):
            if isinstance(value, FunctionType) and hasattr(value, "__wrapped__"):
                inner = self.describe(value.__wrapped__)
                if hasattr(
                    value, "hooked"
                ):  # torch wraps an optimiser's step when it is first used
                    return inner
                return ("wrapped", inner) if inner != value.__name__ else inner
            return value.__name__
        if isinstance(value, ModuleType):
            return self.describe({n: v for n, v in vars(value).items() if not n.startswith("__")})
        if isinstance(value, FunctionType):
            name, found = value.__code__.co_qualname, self.of_function(value)
        else:
            members = {n: v for n, v in vars(value).items() if _is_written(n, v)}
            name = value.__qualname__
            found = self.note(_home(value), name, self.describe([value.__bases__, members]))
        return found if "<" in name else name  # a lambda or a closure has no name of its own

    def of_function(self, function: Any) -> str:
        code, module, scope = function.__code__, _home(function), dict(function.__globals__)
        statements, names, imports = _read(code, code.co_filename)
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        scope |= {name: cell.cell_contents for name, cell in cells if cell != CellType()}
        for line in imports:
            with suppress(ImportError):
                exec(line, scope)
        defaults = self.describe([function.__defaults__, function.__kwdefaults__])
        values = [self.resolve(name, scope, module) for name in names]
        if (found := self.note(module, statements, values, defaults)) not in SHIPPED:
            self.words |= {word for part in _nested(code) for word in part.co_names}
        return found

    def resolve(self, name: str, scope: dict[str, Any], module: str) -> Any:
        """The value of a dotted name. What a library holds counts only if it has been replaced."""
        first, *rest = name.split(".")
        value = scope.get(first)
        if first in self.rows and isinstance(value, dict):
            self.note(module, self.rows[first], self.describe(value.get(self.rows[first])))
            return first
        while rest and isinstance(value, ModuleType):
            owner, word = value.__name__, rest.pop(0)
            value = getattr(value, word, None)
            if not (
                _is_followed(owner) or isinstance(value, ModuleType) or _is_replaced(value, word)
            ):
                return owner.partition(".")[0]
        return self.describe(value)


def _is_replaced(value: Any, name: str) -> bool:
    """Is this not what a library itself keeps under that name?"""
    is_yours = isinstance(value, FunctionType | type) and _is_followed(_home(value))
    is_another = callable(value) and not getattr(value, "__name__", name).endswith(name)
    return is_yours or is_another or isinstance(value, partial)


def _is_written(name: str, member: Any) -> bool:
    """Python, dataclasses and torch's optimisers all add members of their own to a class."""
    if not name.startswith("__") and not hasattr(member, "hooked"):
        return True
    code = getattr(member := inspect.unwrap(member), "__code__", None)
    is_made = not code or "__create_fn__" in code.co_qualname or name.startswith("__annotate")
    return not is_made and _is_followed(_home(member))
