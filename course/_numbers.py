"""Marks numbers.txt, in which a student hands in each question's number as `byol 1: 12.5`."""

import json
import re
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from itertools import permutations

from course._submissions import Entry, Missing, NotGraded, find

POINTS = 4  # for each number
WITHIN = 0.03  # of the key's value, for full marks
Key = dict[str, dict[str, list[float]]]  # a student -> an assignment -> its three answers


def plain(name: str) -> str:
    """So that a roster may be saved again, with other spaces or capitals."""
    letters = unicodedata.normalize("NFC", name).casefold()  # in many scripts, vowels are marks: M
    return "-".join(
        "".join(c if unicodedata.category(c)[0] in "LMN" else " " for c in letters).split()
    )


def on_roster(label: str, key: Key) -> str:
    """The one student whom a label such as doejane_12345 stands for, or ""."""
    labels = {plain(text).replace("-", "") for text in (label, re.sub(r"_\d+$", "", label))}
    orders = {name: permutations(plain(name).split("-")[:7]) for name in key}
    found = [name for name in key if labels.intersection(map("".join, orders[name]))]
    found = [name for name in found if plain(name) == plain(label)] or found
    return found[0] if len(found) == 1 else ""


def entry(entries: list[Entry], label: str) -> str:
    """What the file says after this label."""
    content = find(entries, "numbers.txt")
    text = content.decode(json.detect_encoding(content), "replace")
    lines = re.findall(r"^(.*?)[:=\uff1a](.*)", "\n".join(text.splitlines()), re.MULTILINE)
    wanted = label.replace(" ", "")
    found = {v.strip() for k, v in lines if plain(k).replace("-", "") == wanted} - {""}
    if len(found) != 1:
        line = f"'{label}', a colon and a value"
        raise NotGraded(f"numbers.txt needs one line with {line}, and has {len(found)}")
    return found.pop()


def readings(text: str) -> list[float]:
    """A unit may follow. 4,226 may mean 4.226 or 4226, and the wrong one is never near the key."""
    if not (found := re.fullmatch(r"([+-]?\d*[.,]?\d+(?:e[+-]?\d+)?)\s*(%?)\D*", text.lower())):
        raise NotGraded(f"'{text[:40]}' is not one plain number, such as 1234.5")
    marks = (".", "") if re.fullmatch(r"[1-9]\d{0,2},\d{3}", found[1]) else (".",)
    return [float(found[1].replace(",", mark)) / (100 if found[2] else 1) for mark in marks]


def owner(label: str, entries: list[Entry], key: Key) -> str:
    """Whose numbers are due. The file is asked only if the platform's name is not on the roster."""
    try:
        return on_roster(label, key) or on_roster(entry(entries, "name"), key)
    except NotGraded:
        return ""


def marks(entries: list[Entry], student: str, assignment: str, key: Key) -> list[tuple[int, str]]:
    """Each question's points and feedback, which never gives the answer away."""

    def mark(question: int) -> tuple[int, str]:
        try:
            given = readings(entry(entries, f"{assignment} {question + 1}"))
            if not student:
                raise NotGraded("the name in numbers.txt is not on the roster, or not yours alone")
        except NotGraded as cause:
            return 0, f"NOT GRADED: {cause}"
        if any(abs(value / key[student][assignment][question] - 1) <= WITHIN for value in given):
            return POINTS, ""
        return 0, f"{given[-1]:g} is not the answer on the sheet of {student}."

    return [mark(question) for question in range(3)]


def looks_copied(entries: list[Entry], student: str, assignment: str, key: Key) -> list[str]:
    """The classmates whose answers fit too well for chance, and better than the student's own.

    Two students' answers to one question often lie within 3% of each other. So all three numbers
    must fit, or two must fit ten times as closely.
    """
    given: list[list[float]] = [[], [], []]
    for question in range(3):
        with suppress(NotGraded):
            given[question] = readings(entry(entries, f"{assignment} {question + 1}"))

    def fits(name: str, within: float) -> int:
        pairs = zip(given, key[name][assignment], strict=True)
        return sum(any(abs(x / answer - 1) <= within for x in found) for found, answer in pairs)

    def fits_better(name: str, within: float, fewest: int) -> bool:
        return fits(name, within) >= max(fewest, fits(student, within) + 1 if student else 0)

    if student and fits(student, WITHIN) == 3:
        return []
    return [
        name for name in key if fits_better(name, WITHIN, 3) or fits_better(name, WITHIN / 10, 2)
    ]


def as_it_is_read(entries: list[Entry], assignments: list[str]) -> Iterator[str]:
    """For the student, who has no key: what each line is read as, or why it cannot be read."""
    try:
        find(entries, "numbers.txt")
    except NotGraded as cause:
        yield "There is no numbers.txt yet." if isinstance(cause, Missing) else f"{cause}."
        return
    yield "numbers.txt is read like this. Only your instructor can tell if the numbers are right."
    for label in "name", *(f"{name} {i}" for name in assignments for i in (1, 2, 3)):
        try:
            text = entry(entries, label)
            if label != "name":
                text = " or ".join(f"{value:g}" for value in readings(text))
        except NotGraded as cause:
            text = f"WOULD NOT BE GRADED: {cause}"
        yield f"    {label}: {text}"
