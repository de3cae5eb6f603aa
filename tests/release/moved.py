"""Write ssl_harness/released/names.json: where each name is that has left its released module.

    python tests/release/moved.py

Run it when test_promises.py misses a name. It reads the releases from git, and counts the names
that a module imported too, since `import *` passes those on.
"""

import ast
import importlib.util
import json
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT))

from ssl_harness.released import MODULES, PACKAGE  # noqa: E402

RELEASES = "eff8f8a", "94e946b"
RENAMED = {  # a released definition -> its place today, where the name alone does not tell
    "evaluate:assess_membership": "released._evaluate:assess_membership",
    "report.export:threshold": "released._report:threshold",
    "networks:Parts": "work.lab:Parts",
    "settings:ENCODERS": "released.leftovers:ENCODERS",
    "sources:signature": "released.findings:signature",
    "data.sources:signature": "released.findings:signature",
    "report.figures:SCORES": "report._curve_plots:SCORES",
    "report.figures:leakage": "report._curve_plots:leakage",
}


def git(*words):
    return subprocess.check_output(["git", *words], cwd=ROOT, text=True, encoding="utf-8")


def module_of(path):
    return path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")


def bound(path, source):
    """Each public name of a file -> "module:name" or "module", where it takes that from."""
    found, package = {}, ".".join(path.split("/")[:-1])
    for node in ast.parse(source).body:
        if isinstance(node, ast.Import):
            for alias in node.names:
                top = alias.name.partition(".")[0]
                found[alias.asname or top] = alias.name if alias.asname else top
        elif isinstance(node, ast.ImportFrom):
            home = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            found |= {alias.asname or alias.name: f"{home}:{alias.name}" for alias in node.names}
        elif isinstance(node, ast.FunctionDef | ast.ClassDef):
            found[node.name] = f"{module_of(path)}:{node.name}"
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            names = [name for name in ast.walk(target) if isinstance(name, ast.Name)]
            found |= {n.id: f"{module_of(path)}:{n.id}" for n in names if type(n.ctx) is ast.Store}
    return {name: home for name, home in found.items() if not name.startswith("_")}


def tree(paths, read):
    ours = [p for p in paths if p.endswith(".py") and p.startswith((PACKAGE, "evaluate"))]
    return {module_of(path): bound(path, read(path)) for path in ours}


def moved(module):
    name = module.removeprefix(f"{PACKAGE}.")
    return f"{PACKAGE}.{MODULES[name]}" if name in MODULES else module


def home_today(origin, then, today):
    module, _, name = origin.partition(":")
    if f"{module}.{name}" in then:
        return moved(f"{module}.{name}")
    if module not in then:  # another package's
        return origin
    if then[module][name] != origin:
        return home_today(then[module][name], then, today)
    if renamed := RENAMED.get(origin.removeprefix(f"{PACKAGE}.")):
        return f"{PACKAGE}.{renamed}"
    if name in today[moved(module)]:
        return f"{moved(module)}:{name}"
    homes = [f"{m}:{name}" for m, names in today.items() if names.get(name) == f"{m}:{name}"]
    assert len(homes) == 1, f"{origin} could be any of {homes}: add it to RENAMED"
    return homes[0]


if __name__ == "__main__":
    paths = [path.relative_to(ROOT).as_posix() for path in sorted(ROOT.glob("**/*.py"))]
    today, table = tree(paths, lambda path: (ROOT / path).read_bytes()), defaultdict(dict)
    for release in RELEASES:
        paths = git("ls-tree", "-r", "--name-only", release).splitlines()
        then = tree(paths, lambda path, release=release: git("show", f"{release}:{path}"))
        for module, names in then.items():
            for name in names.keys() - today[moved(module)].keys():
                if not (module == "evaluate" and name in ("score", "distances")):
                    table[moved(module)][name] = home_today(names[name], then, today)
    text = json.dumps(table, indent=0, sort_keys=True)
    (ROOT / PACKAGE / "released/names.json").write_text(text + "\n", "utf-8")
