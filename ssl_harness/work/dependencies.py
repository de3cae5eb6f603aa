"""What edited files depend on: your own modules, and the variables and files that they name.

It is read from their text, and nothing is imported. So an import inside a function counts too.
"""

import ast
import importlib.util
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from ..files import digest_of
from .specs import key

HARNESS = Path(__file__).parents[1]
IDEAS = "byol", "simclr", "csghmc", "crosssiam", "ood", "frechet"
STANDARD_LIBRARY = Path(ast.__file__).parent


def dependencies_of(edited: list[Path]) -> tuple[dict[str, Path], dict[str, str]]:
    """Your modules by their names, and hashes of the variables and the files that are read."""
    modules: dict[str, Path] = {}
    inputs: dict[str, str] = {}
    unread = [*edited]
    while unread:
        path = unread.pop()
        imports, strings = _imports_and_strings(path)
        for name in strings:
            if name.strip("_") and name in os.environ:  # a shell sets `_` to its last command
                inputs[f"${name}"] = key(os.environ[name])
        strings += [os.environ[name] for name in strings if f"${name}" in inputs]

        folders = [Path(), path.parent]
        folders += [found for _, found in _paths(folders, strings) if os.path.isdir(found)]
        for name, found in _paths(folders, strings):
            if os.path.isfile(found) and found.suffix != ".log":
                inputs[name] = inputs.get(name, "") + digest_of(found)

        for name, file in _own_files(imports, folders):
            if name not in modules:
                modules[name] = file
                unread.append(file)
    return modules, inputs


def _imports_and_strings(path: Path) -> tuple[list[str], list[str]]:
    source, imports, strings = path.read_bytes(), set(), set()
    with suppress(SyntaxError):
        nodes = [*ast.walk(ast.parse(source))]
        outputs = _outputs_among(nodes)
        for node in nodes:
            if isinstance(node, ast.Import):
                imports |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                imports.add(node.module)
            elif isinstance(node, ast.Constant) and type(node.value) is str and node not in outputs:
                strings.add(node.value)
    if b"import_module" in source:  # any of its strings may then be a module
        imports |= strings
    return sorted({name.partition(".")[0] for name in imports}), sorted(strings)


def _outputs_among(nodes: list[ast.AST]) -> set[ast.AST]:
    """The names of files that are written. A log changes with every run, and that is no edit."""
    found = {part for node in nodes if _writes_a_file(node) for part in ast.walk(node)}
    variables = {node.id for node in found if isinstance(node, ast.Name)}
    for node in nodes:  # LOG = "log.txt", or LOG = Path("log.txt")
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) in variables:
            is_path = isinstance(node.value, ast.Call) and ast.unparse(node.value.func) == "Path"
            found |= {*ast.walk(node.value)} if is_path else {node.value}
    return found


def _writes_a_file(node: ast.AST) -> bool:
    if not isinstance(node, ast.Call):
        return False
    function = getattr(node.func, "attr", None) or getattr(node.func, "id", "")
    if function == "open":
        arguments = [*node.args, *(keyword.value for keyword in node.keywords)]
        return any(getattr(each, "value", "") in ("w", "wb", "a", "ab") for each in arguments)
    return function.startswith(("save", "write_", "to_csv", "basicConfig", "FileHandler"))


def _paths(folders: list[Path], strings: list[str]) -> list[tuple[str, Path]]:
    """Each string, with each place that it may mean."""
    pairs = [(name, folder / os.path.expanduser(name)) for folder in folders for name in strings]
    existing = [(name, path.resolve()) for name, path in pairs if os.path.exists(path)]
    return [*dict.fromkeys(existing)]


def _own_files(imports: list[str], folders: list[Path]) -> Iterator[tuple[str, Path]]:
    """The files of the modules that are neither ours nor a library's. A package counts whole."""
    for name in imports:
        if name in (*IDEAS, HARNESS.name) or not name.isidentifier():
            continue
        for place in find_module(name, folders):
            if not _is_library(place):
                files = python_files(place) if place.is_dir() else [place]
                yield from ((file.relative_to(place.parent).as_posix(), file) for file in files)


def python_files(folder: Path) -> list[Path]:
    """Without hidden ones, such as an editor's copies."""
    paths = sorted(folder.rglob("*.py"))
    return [path for path in paths if "/." not in f"/{path.relative_to(folder).as_posix()}"]


def find_module(name: str, folders: Sequence[Path] = ()) -> list[Path]:
    """Its file, or its package's folders. Your code may yet add `folders` to Python's path."""
    places = [str(folder / name) + ending for folder in folders for ending in (".py", "")]
    with suppress(ValueError):  # `__main__` cannot be looked for
        if spec := importlib.util.find_spec(name):
            places = [*(spec.submodule_search_locations or [spec.origin or ""])]
    return [Path(place) for place in places if os.path.exists(place)]


def _is_library(place: Path) -> bool:
    """Does it belong to Python, or has pip installed it? With --target, that may be anywhere."""
    folder = place.parent
    if folder.is_relative_to(STANDARD_LIBRARY) or folder.name.endswith(("-packages", "DLLs")):
        return True
    records = (record.read_text("utf-8") for record in folder.glob("*.dist-info/RECORD"))
    installed = (line.replace(",", "/").split("/")[0] for text in records for line in text.split())
    return place.name in installed
