"""Finds each student's file in what a course platform hands over. No archive is unpacked."""

import io
import re
import zipfile
from collections import defaultdict
from pathlib import Path
from typing import Any

# Canvas's download has doe_jane_12345_678901_byol.py, and two other forms:
ANONYMOUS = re.compile(r"(anon_[^_]+)_(?:\d+_)?(.+)")  # anon_Ab3xZ_678901_byol.py
TYPED_IN = re.compile(r"(.+_\d+)_((?:text|link)\.html)")  # doe_jane_12345_text.html
COPIES = r"( ?\(\d+\)|-\d+| copy( \d+)?)*"  # what browsers and platforms add to a name
DEEPEST, LARGEST_FILE, LARGEST_ZIP = 8, 10**6, 200 * 10**6
Entry = tuple[str, Any]  # its name as the student gave it, and a Path or a zipfile.Path


class NotGraded(Exception):
    """Its message says why."""


class Missing(NotGraded):
    """There is no such file."""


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
        if any(name.endswith(".py") and not from_canvas(name) for name, _ in deeper):
            break  # a class of one
        entries = deeper
    for name, path in entries:
        if path.is_dir():
            students[name].append((name, path))
        else:
            student, file = from_canvas(name) or (Path(name).stem, name)
            students[student].append((file, path))
    return students


def from_canvas(name: str) -> tuple[str, str] | None:
    """The student, and the file's own name, which stand on either side of the file's number.

    Both may hold numbers too, as in team_1_4444_678904_byol_2.py. Canvas has more files than users,
    so we take the largest number that follows another.
    """
    name = re.sub("(?i)(?<![^_])late_", "", name, count=1)
    if found := ANONYMOUS.fullmatch(name) or TYPED_IN.fullmatch(name):
        return found[1], found[2]
    numbers = re.finditer(r"_\d+(?=_(\d+)_)", name)
    if found := max(numbers, key=lambda number: int(number[1]), default=None):
        return name[: found.end()], name[found.end(1) + 1 :]
    return None


def find(entries: list[Entry], file: str) -> bytes:
    """The file of this name, or else one whose name ends in it, such as week1_byol.py."""
    name = file.replace(".", rf"{COPIES}\.") + r"(\.txt)?"
    try:
        return least_deep(entries, file, name)
    except Missing:
        return least_deep(entries, file, rf"(?!(.*_)?test_).*[_ -]{name}")


def least_deep(entries: list[Entry], file: str, pattern: str) -> bytes:
    """If two files lie equally deep and differ, a person must judge."""
    wanted = re.compile(pattern, re.IGNORECASE)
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
    raise Missing("; ".join([f"{file} is missing", *faults, there]))
