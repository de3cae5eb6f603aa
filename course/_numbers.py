"""Marks numbers.txt, in which a student hands in each question's number as `byol 1: 12.5`."""

import json
import re
from itertools import permutations

from course._sheets import WITHIN, plain
from course._submissions import Entry, NotGraded, find

POINTS = 4  # for each number
Key = dict[str, dict[str, list[float]]]  # a student -> an assignment -> its three answers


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
        raise NotGraded(f"numbers.txt needs one line '{label}: ...', and has {len(found)}")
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
