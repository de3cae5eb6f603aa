"""Finds each student's file in what a course platform hands over. No archive is unpacked."""

import io
import re
import zipfile
from collections import defaultdict
from pathlib import Path
from typing import Any

# Canvas's download: doe_jane_12345_678901_byol.py, or anon_Ab3xZ_678901_byol.py.
CANVAS = re.compile(r"(anon_[^_]+|.+?_\d+)_(?:\d+_|(?=text|link))(.+)")
COPIES = r"( ?\(\d+\)|-\d+| copy( \d+)?)*"  # what browsers and platforms add to a name
DEEPEST, LARGEST_FILE, LARGEST_ZIP = 8, 10**6, 200 * 10**6
Entry = tuple[str, Any]  # its name as the student gave it, and a Path or a zipfile.Path


class NotGraded(Exception):
    """Its message says why."""


def read(path: Any, limit: int) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(limit + 1)
    except Exception as error:  # archives raise errors of many kinds
        raise NotGraded(f"cannot read {path.name} ({error})") from None
    if len(content) > limit:
        raise NotGraded(f"{path.name} is larger than {limit // 10**6} MB")
    return content


def inside(path: Any) -> list[Entry]:
    """The entries of a folder or a zip, without what systems leave behind."""
    try:
        if not path.is_dir():
            file = path if isinstance(path, Path) else io.BytesIO(read(path, LARGEST_ZIP))
            path = zipfile.Path(file)
        entries = sorted(path.iterdir(), key=lambda entry: entry.name)
    except (OSError, zipfile.BadZipFile) as error:
        raise NotGraded(f"cannot open {path.name} ({error})") from None
    junk = r"\..*|__macosx|__pycache__|thumbs\.db|desktop\.ini"
    return [(e.name, e) for e in entries if not re.fullmatch(junk, e.name, re.IGNORECASE)]


def by_student(folder: Path) -> dict[str, list[Entry]]:
    """A student has a folder, or files of one name, or files that Canvas has named."""
    students, entries = defaultdict(list), inside(folder)
    while len(entries) == 1 and entries[0][1].is_dir():  # a folder around everyone
        deeper = inside(entries[0][1])
        if any(name.endswith(".py") and not CANVAS.match(name) for name, _ in deeper):
            break  # a class of one
        entries = deeper
    for name, path in entries:
        if path.is_dir():
            students[name].append((name, path))
        elif canvas := CANVAS.fullmatch(re.sub("(?i)_late_", "_", name, count=1)):
            students[canvas[1]].append((canvas[2], path))
        else:
            students[Path(name).stem].append((name, path))
    return students


def find(entries: list[Entry], file: str) -> bytes:
    """The file of this name that lies least deep. Two that differ are for a person to judge."""
    wanted = re.compile(file.replace(".", rf"{COPIES}\.") + r"(\.txt)?", re.IGNORECASE)
    seen, faults = list[str](), list[str]()
    for _ in range(DEEPEST):
        files = [(name, path) for name, path in entries if not path.is_dir()]
        found = {read(path, LARGEST_FILE): name for name, path in files if wanted.fullmatch(name)}
        if len(found) > 1:
            raise NotGraded(f"several files differ: {', '.join(found.values())}")
        if found:
            return next(iter(found))
        seen += [name for name, _ in files]
        deeper = [path for name, path in entries if path.is_dir() or name.lower().endswith(".zip")]
        entries = []
        for path in deeper:
            try:
                entries += inside(path)
            except NotGraded as fault:
                faults.append(str(fault))
    there = f"found {', '.join(seen[:5])}" if seen else "found no file"
    raise NotGraded("; ".join([f"{file} is missing", *faults, there]))
