"""Keeps the import paths and names of earlier releases working. A reader can skip this folder."""

import importlib
import sys
from functools import partial
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

PACKAGE = "ssl_harness"
FOLDERS = {  # where the released modules are now
    "options": "cli experiments presets settings",
    "data": "arrays datasets downloads folders images layouts pictures shapes sources weights",
    "work": "dryrun files jobs plan runner specs store",
    "report": "figures predictions published results tables",
    "released": "downstream pretrain training",
}
MODULES = {name: f"{folder}.{name}" for folder in FOLDERS for name in FOLDERS[folder].split()}
NAMES = {  # a released module -> the modules that have taken some of its names
    "device": ("options.hardware", "precision", "released.leftovers"),
    "figures": ("report.galleries",),
    "files": ("released.leftovers",),
    "images": ("randomness",),
    "networks": ("data.weights", "work.lab"),
    "report": ("report.writer",),
    "results": ("report.pieces",),
    "settings": ("released.leftovers",),
    "specs": ("randomness",),
}
EVALUATE = ("released.pretrain", "released.downstream")  # and the modules that evaluate.py used


def load(name: str) -> ModuleType:
    return importlib.import_module(f"{PACKAGE}.{name}")


def look_up(owner: str, homes: tuple[str, ...], name: str) -> Any:
    """A module's `__getattr__`, for the names that it once had."""
    for home in () if name.startswith("_") else homes:
        if name in vars(load(home)):
            return getattr(load(home), name)
    raise AttributeError(f"module '{owner}' has no attribute '{name}'")


def with_released_names(released: str) -> ModuleType:
    module = load(MODULES.get(released, released))
    if released in NAMES:
        vars(module)["__getattr__"] = partial(look_up, module.__name__, NAMES[released])
    return module


def from_package(name: str) -> ModuleType:
    """The package's `__getattr__`, for `ssl_harness.store` and the like."""
    if name not in MODULES:
        raise AttributeError(f"module '{PACKAGE}' has no attribute '{name}'")
    return load(name)


def from_evaluate(namespace: dict[str, Any], name: str) -> Any:
    """evaluate.py's `__getattr__`. Two of its released functions call their successors there."""
    if name in ("score", "distances"):
        return load("released.downstream").evaluate_functions(namespace)[name]
    return look_up("evaluate", EVALUATE, name)


class Aliases(MetaPathFinder, Loader):
    """Imports a released path as the very module that has taken its place."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        package, _, module = name.partition(".")
        return ModuleSpec(name, self) if package == PACKAGE and module in MODULES else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = with_released_names(module.__name__.partition(".")[2])


def install() -> None:
    sys.meta_path.append(Aliases())
    vars(sys.modules[PACKAGE])["__getattr__"] = from_package
    for name in NAMES.keys() - MODULES.keys():  # these have kept their paths
        with_released_names(name)
