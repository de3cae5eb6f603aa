"""Keeps the import paths and names of earlier releases working. A reader can skip this folder.

A module that has moved is listed in MODULES, and imports as the very module that took its place.
A name that has left its module is listed in names.json, which tests/release/moved.py writes.
"""

import importlib
import json
import pkgutil
import sys
from collections.abc import Iterable
from functools import partial, wraps
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

PACKAGE = "ssl_harness"
FOLDERS = {  # where release 1.0's modules went
    "options": "cli experiments presets settings",
    "data": "arrays datasets downloads folders images layouts pictures shapes sources weights",
    "work": "jobs plan specs store",
    "report": "figures predictions published tables",
    "released": "downstream pretrain training",
}
MODULES = {name: f"{folder}.{name}" for folder in FOLDERS for name in FOLDERS[folder].split()}
MODULES |= {
    "work.files": "files",
    **dict.fromkeys(("dryrun", "work.dryrun"), "commands._dryrun"),
    **dict.fromkeys(("runner", "work.runner"), "commands._runner"),
    **dict.fromkeys(("results", "report.results"), "work._findings"),
    **{f"work.{name}": f"released.{name}" for name in ("source", "trial", "versions")},
    "report.noise": "work._noise",
    "report.samples": "work._samples",
}
NAMES = json.loads(Path(__file__).with_name("names.json").read_bytes())  # module -> name -> home
EVALUATE = ("released.pretrain", "released.downstream")  # where release 1.0's evaluate.py went


def load(name: str) -> ModuleType:
    return importlib.import_module(f"{PACKAGE}.{name}")


def look_up(owner: str, homes: tuple[str, ...], name: str) -> Any:
    """The name from the first of some modules that has it."""
    for home in () if name.startswith("_") else homes:
        if name in vars(load(home)):
            return getattr(load(home), name)
    raise AttributeError(f"module '{owner}' has no attribute '{name}'")


def _former(owner: str, namespace: dict[str, Any], name: str) -> Any:
    """A module's `__getattr__`, for the names that it once had. `import *` asks for `__all__`."""
    homes = NAMES.get(owner, {})
    if name == "__all__":
        more = ("score", "distances") if owner == "evaluate" else ()
        return [name for name in (*namespace, *homes, *more) if not name.startswith("_")]
    if name in homes:
        return pkgutil.resolve_name(homes[name])
    if (path := f"{owner}.{name}".removeprefix(f"{PACKAGE}.")) in MODULES:
        return load(MODULES[path])
    raise AttributeError(f"module '{owner}' has no attribute '{name}'")


def _give_former_names(module: ModuleType) -> None:
    module.__getattr__ = partial(_former, module.__name__, vars(module))  # type: ignore[method-assign]


def with_released_names(released: str) -> ModuleType:
    return load(MODULES.get(released, released))


def _group_in_1_0(*given: Any) -> str:
    return load("released.findings").group_in_1_0(*given)


def _idea_digests(marker: Path, idea_files: Iterable[Path], versioned: bool) -> dict[str, str]:
    """Release 1.0 knew of an edit only by these, and warned of it."""
    code = {file.name: load("files").digest_of(file) for file in idea_files}
    if code and not versioned and marker.exists():
        load("released.findings")._warn_of_edits(marker, code)
    return code


def _upgrade_checkpoint(saved: dict[str, Any], optimizer: Any) -> None:
    """Release 1.0 saved only at an epoch's end, and kept SGD's schedule outside the optimiser."""
    saved.setdefault("random", {})
    groups = zip(optimizer.param_groups, saved["optimizer"]["param_groups"], strict=True)
    for group, stored in groups:
        for name in group.keys() - stored.keys():
            stored[name] = len(saved["loss"]) if name == "step" else group[name]


def from_package(name: str) -> ModuleType:
    return _former(PACKAGE, {}, name)


def from_evaluate(namespace: dict[str, Any], name: str) -> Any:
    """The `__getattr__` of an evaluate.py."""
    if name in ("score", "distances"):
        functions = {"assess": namespace.get("assess") or from_evaluate(namespace, "assess")}
        return load("released.downstream").evaluate_functions(functions | namespace)[name]
    if NAMES["evaluate"].get(name, "").startswith(f"{PACKAGE}.released._evaluate:"):
        return load("released._serving").function(namespace, name)
    return _former("evaluate", namespace, name)


def serve(namespace: dict[str, Any]) -> None:
    """Give evaluate.py its former names. If a program replaces one, `main` heeds that."""
    main, own = namespace["main"], {*namespace}

    @wraps(main)
    def heeding(argv: Any = None) -> int:
        is_patched = (namespace.keys() - own) & NAMES["evaluate"].keys()
        if is_patched and load("released._serving").replaced(namespace):
            return load("released._serving").function(namespace, "main")(argv)
        return main(argv)

    namespace |= {"main": heeding, "_own": own, "__getattr__": partial(from_evaluate, namespace)}


class _WithFormerNames(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _give_former_names(module)


class Aliases(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        package, _, module = name.partition(".")
        if package != PACKAGE:
            return None
        if module in MODULES:
            return ModuleSpec(name, self)
        if (spec := PathFinder.find_spec(name, path)) and spec.origin:
            spec.loader = _WithFormerNames(name, spec.origin)
        return spec

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = with_released_names(module.__name__.partition(".")[2])


def install() -> None:
    sys.meta_path.insert(0, Aliases())
    for name, module in [*sys.modules.items()]:
        if name.partition(".")[0] == PACKAGE:
            _give_former_names(module)
