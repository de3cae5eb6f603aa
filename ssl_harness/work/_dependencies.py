"""The functions and classes that some code depends on, and which of them have been edited.

It follows names through the live objects, and calls none of them. So it finds a user's modules
wherever they lie, and a function that was replaced at run time. Each definition gets a hash of its
statements and of the values that they name. It is edited if released/shipped.txt lacks that hash.
"""

import ast
import hashlib
import inspect
import sys
from contextlib import suppress
from dataclasses import fields, is_dataclass
from functools import cache, cached_property
from pathlib import Path
from types import CellType, FunctionType, ModuleType
from typing import Any

import torch

from ..networks import ENCODERS
from ..options.experiments import EXPERIMENTS
from ..options.methods import _OURS, OBJECTIVES, RULES
from ._statements import definition, dotted_names, global_names, parts
from .specs import key

ROOT = Path(__file__).parents[2]
SHIPPED = {*(ROOT / "ssl_harness/released/shipped.txt").read_text("utf-8").split()}
LIBRARIES = {*sys.stdlib_module_names, "torch", "torchvision", "numpy", "PIL", "scipy", "tqdm"}
BYSTANDERS = "errors", "files", "health", "progress", "downloads", "specs", "store", "watch"
TABLES: Any = OBJECTIVES, RULES, ENCODERS, _OURS, EXPERIMENTS  # only a job's own rows count


def home(value: Any) -> str:
    if isinstance(value, FunctionType):  # a wrapper may have copied another function's __module__
        return value.__globals__.get("__name__", "")
    return value.__name__ if isinstance(value, ModuleType) else value.__module__


@cache
def sealed(module: str) -> str:
    """What stands for code that is not followed. An installed package counts as a whole."""
    package, name = module.partition(".")[0], module.rpartition(".")[2]
    if package == "ssl_harness":
        return "library" if name in (*BYSTANDERS, "_dependencies") else ""
    if package in LIBRARIES:
        return "library"
    folders = map(Path, getattr(sys.modules.get(package), "__path__", ()))
    files = sorted(p for f in folders if f.parent.match("*-packages") for p in f.rglob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest() if files else ""


class Dependencies:
    """`names` are the job's rows in the tables, and `work` is the class behind `work.`.

    Of the functions that call `work.<until>`, only the statements up to that call count.
    """

    def __init__(self, names: Any = (), work: Any = None, until: str = "") -> None:
        self.names, self.work, self.until = {*names}, work, until
        self.files: dict[str, str] = {}  # each definition's hash -> its file
        self.seen: dict[int, Any] = {id(table): (table, "a table") for table in TABLES}

    @property
    def edited(self) -> dict[str, str]:
        return {name: file for name, file in sorted(self.files.items()) if name not in SHIPPED}

    @property
    def label(self) -> str:
        return key([*self.edited])[:8] if self.edited else ""

    def add(self, *values: Any) -> "Dependencies":
        for value in values:
            if (text := self.describe(value)) != getattr(value, "__qualname__", None):
                self.note(getattr(value, "__module__", ""), text)
        before = {*self.names}
        for table in TABLES[:3]:
            for name in sorted(before & table.keys()):
                module = "networks" if table is ENCODERS else "options.methods"
                self.note(f"ssl_harness.{module}", name, self.describe(table[name]))
        return self if self.names == before else self.add()

    def note(self, module: str, *content: Any) -> str:
        path = Path(getattr(sys.modules.get(module), "__file__", None) or module)
        file = path.relative_to(ROOT).as_posix() if path.is_relative_to(ROOT) else path.name
        self.files[name := key(content)[:10]] = file
        return name

    def describe(self, value: Any) -> Any:
        """Plain data that changes when the value does. A definition stands here by its name."""
        if value is None or type(value) in (str, int, float, bool):
            return repr(value)
        if id(value) not in self.seen:
            self.seen[id(value)] = value, getattr(value, "__qualname__", "itself")
            is_code = isinstance(value, (FunctionType, type, ModuleType))
            self.seen[id(value)] = value, self.of_code(value) if is_code else self.of_data(value)
        return self.seen[id(value)][1]

    def of_data(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            raw = value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes()
            return self.describe([value.shape, value.dtype, value.requires_grad, raw])
        if isinstance(value, bytes):
            return hashlib.sha256(value).hexdigest()
        if type(value) in (list, tuple, dict, set, frozenset):
            items = [*map(self.describe, value.items() if isinstance(value, dict) else value)]
            return sorted(items, key=repr) if isinstance(value, set | frozenset) else items
        if isinstance(value, property | cached_property):
            return self.describe(value.fget if isinstance(value, property) else value.func)
        if not inspect.ismethod(value) and hasattr(value, "__wrapped__"):
            return self.describe(value.__wrapped__)
        with suppress(TypeError):  # what pickle would keep of it; a file or a lock has nothing
            return self.describe(value.__reduce_ex__(2))
        return self.describe(type(value))

    def of_code(self, value: Any) -> Any:
        if seal := sealed(home(value)):
            if seal != "library":
                self.note(home(value).partition(".")[0], seal)
            wrapped = isinstance(value, FunctionType) and getattr(value, "__wrapped__", None)
            return self.describe(wrapped or value.__name__)
        if isinstance(value, ModuleType):
            return self.describe({n: v for n, v in vars(value).items() if not n.startswith("__")})
        if isinstance(value, FunctionType):
            name, found = value.__code__.co_qualname, self.of_function(value)
        else:
            members = {n: v for n, v in vars(value).items() if is_written(n, v)}
            made = (
                [(f.name, f.default_factory) for f in fields(value)] if is_dataclass(value) else 0
            )
            name, content = value.__qualname__, self.describe([value.__bases__, members, made])
            found = self.note(home(value), name, content)
        return found if "<" in name else name  # a lambda or a closure has no name of its own

    def of_function(self, function: Any) -> str:
        code, found = function.__code__, []
        scope = {n: v for n, v in function.__globals__.items() if n in global_names(code)}
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        scope |= {name: cell.cell_contents for name, cell in cells if cell != CellType()}
        defaults = self.describe([function.__defaults__, function.__kwdefaults__])
        for chosen_by, nodes, text in parts(definition(code), self.leading(function)):
            if chosen_by and not chosen_by & self.names:
                continue
            for node in (node for node in nodes if type(node) in (ast.Import, ast.ImportFrom)):
                with suppress(ImportError):
                    exec(ast.unparse(node), function.__globals__, scope)
            values = [self.resolve(name, scope, code.co_qualname) for name in dotted_names(*nodes)]
            found.append(self.note(home(function), text, values, defaults))
            if found[-1] not in SHIPPED:  # a user's code may call for any row of a table by name
                self.names |= {node.value for node in nodes if isinstance(node, ast.Constant)}
        return found[0]

    def resolve(self, name: str, scope: dict[str, Any], inside: str) -> Any:
        """The value of a dotted name. What a library holds counts only if it has been replaced."""
        first, *rest = name.split(".")
        if first == "work" or (first == "self" and inside.startswith("Work.")):
            self.describe(getattr(self.work, rest[0], None) if rest else None)
            return None
        value = scope.get(first)
        while rest and isinstance(value, ModuleType):
            owner, value = value.__name__, getattr(value, rest.pop(0), None)
            is_theirs = isinstance(value, FunctionType) and not sealed(home(value))
            if sealed(owner) == "library" and not (is_theirs or isinstance(value, ModuleType)):
                return owner.partition(".")[0]
        return self.describe(value)

    def leading(self, function: Any, depth: int = 5) -> int | None:
        """The number of a function's last statement that leads to `work.<until>`."""
        is_wiring = isinstance(function, FunctionType) and "work" in function.__code__.co_varnames
        body = definition(function.__code__).body if is_wiring and self.until and depth else []
        for count in range(len(body) if isinstance(body, list) else 0, 0, -1):
            for name in dotted_names(*ast.walk(body[count - 1])):
                called = function.__globals__.get(name)
                if name == f"work.{self.until}" or self.leading(called, depth - 1):
                    return count
        return None


def is_written(name: str, member: Any) -> bool:
    """Python, dataclasses and torch's optimisers all add members of their own to a class."""
    if not name.startswith("__") and not hasattr(member, "hooked"):
        return True
    code = getattr(member := inspect.unwrap(member), "__code__", None)
    is_made = not code or "__create_fn__" in code.co_qualname or name.startswith("__annotate")
    return not (is_made or sealed(home(member)) or home(member).startswith("namedtuple_"))
