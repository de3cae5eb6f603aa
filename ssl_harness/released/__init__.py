"""Keeps the import paths and names of earlier releases working. A reader can skip this folder."""

import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

PACKAGE = "ssl_harness"
MODULES = {  # a released module -> where it is now
    "cli": "options.cli",
    "settings": "options.settings",
    "presets": "options.presets",
    "experiments": "options.experiments",
    "arrays": "data.arrays",
    "datasets": "data.datasets",
    "downloads": "data.downloads",
    "folders": "data.folders",
    "images": "data.images",
    "layouts": "data.layouts",
    "pictures": "data.pictures",
    "shapes": "data.shapes",
    "sources": "data.sources",
    "weights": "data.weights",
    "specs": "work.specs",
    "jobs": "work.jobs",
    "plan": "work.plan",
    "store": "work.store",
    "files": "work.files",
    "runner": "work.runner",
    "dryrun": "work.dryrun",
    "pretrain": "work.pretrain",
    "downstream": "work.downstream",
    "training": "work.training",
    "results": "report.results",
    "tables": "report.tables",
    "figures": "report.figures",
    "published": "report.published",
    "predictions": "report.predictions",
}


class Aliases(MetaPathFinder, Loader):
    """Imports a released path as the very module that has taken its place."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        package, _, module = name.partition(".")
        return ModuleSpec(name, self) if package == PACKAGE and module in MODULES else None

    def exec_module(self, module: ModuleType) -> None:
        new = MODULES[module.__name__.partition(".")[2]]
        sys.modules[module.__name__] = importlib.import_module(f"{PACKAGE}.{new}")


def install() -> None:
    sys.meta_path.append(Aliases())
