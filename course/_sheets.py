"""Each student's own seeds and numbers, and the key. Both follow from a secret and a name."""

import hmac
import re
import secrets
import subprocess
import sys
import tempfile
from pathlib import Path
from random import Random

from course._numbers import WITHIN, plain
from course._puzzles import PUZZLES, Puzzle
from course.grader.tasks import TASKS

ROOT = Path(__file__).resolve().parents[1]


def as_markdown(name: str) -> str:
    return re.sub(r"[\\`*_<>&#\[\]]", r"\\\g<0>", name)


def read_roster(path: Path) -> list[str]:
    names = [line.strip() for line in path.read_text("utf-8-sig").splitlines() if plain(line)]
    if not names:
        raise ValueError(f"{path} names no student. Write one name on each line.")
    for number, name in enumerate(names):
        if plain(name) in map(plain, names[:number]):
            raise ValueError(f"{path} has '{name}' twice. Add a student number to each.")
    return names


def read_secret(path: Path, may_create: bool) -> bytes:
    if may_create and not path.exists():
        path.touch(0o600)
        path.write_text(secrets.token_hex(16), "utf-8")
        print(f"Wrote a new secret to {path}. Keep it: the key needs it.")
    if len(secret := path.read_text("utf-8-sig").strip()) < 12:
        raise ValueError(f"{path} holds fewer than 12 characters, which a student could guess.")
    return secret.encode()


def draw(secret: bytes, student: str, assignment: str) -> tuple[list[int], list[Puzzle]]:
    """Eight seeds and three questions. Each has its own stream, so none gives another away."""

    def stream(purpose: str) -> Random:
        message = f"1 {plain(student)} {assignment} {purpose}"  # 1 is this scheme's version
        return Random(hmac.digest(secret, message.encode(), "sha256"))

    puzzles = [puzzle(stream(puzzle.__name__)) for puzzle in PUZZLES[assignment]]
    return stream("seeds").sample(range(1000, 10**6), 8), puzzles


def answers(students: list[str], weeks: list[str], secret: bytes) -> dict[str, dict[str, list]]:
    return {
        s: {w: [answer for _, answer in draw(secret, s, w)[1]] for w in weeks} for s in students
    }


def command(assignment: str, seeds: list[int]) -> str:
    """The hand-out's experiment, at these seeds. Week 5's is the student's own to write."""
    handout = (ROOT / f"course/{assignment}.md").read_text("utf-8")
    if not (found := re.search(r"^(python \S+ .*--seeds )([\d ]*\d)(.*)", handout, re.MULTILINE)):
        return ""
    return found[1] + " ".join(map(str, seeds[: len(found[2].split())])) + found[3]


def section(secret: bytes, student: str, assignment: str, with_answers: bool, run: bool) -> str:
    seeds, puzzles = draw(secret, student, assignment)
    line = command(assignment, seeds)
    lines = [f"## Week {[*TASKS].index(assignment) + 1}: {assignment}", ""]
    lines += [f"```sh\n{line}\n```" if line else f"Begin with `torch.manual_seed({seeds[0]})`.", ""]
    if run and line:
        lines += [f"```\n{table_of(line)}\n```", ""]
    for number, (question, answer) in enumerate(puzzles, 1):
        allowed = f"{answer * (1 - WITHIN):.4g} to {answer * (1 + WITHIN):.4g}"
        lines += [f"{number}. {question}" + f" **{answer:.4g}** ({allowed})" * with_answers]
    return "\n".join(lines)


def table_of(line: str) -> str:
    """What the experiment prints at its end."""
    print(line, flush=True)
    _, script, *words = line.split()
    with tempfile.TemporaryDirectory() as folder:
        program = [sys.executable, "-X", "utf8", str(ROOT / script), *words]
        printed = subprocess.check_output(program, cwd=folder, encoding="utf-8")
    printed = re.sub(r"Wrote \S+\.png", "", printed)  # it has gone with the folder
    return printed[printed.index("Means and") :].strip()


def write_sheets(out: Path, students: list[str], assignments: list[str], secret: bytes) -> None:
    out.mkdir(parents=True, exist_ok=True)
    for student in students:
        parts = [section(secret, student, name, False, False) for name in assignments]
        blanks = "".join(f"{name} {number}:\n" for name in assignments for number in (1, 2, 3))
        parts += ["## Your numbers.txt", "End each line with one plain number, such as 1234.5."]
        parts += [f"```text\nname: {student}\n{blanks}```"]
        text = "\n\n".join([f"# The seeds and numbers of {as_markdown(student)}", *parts])
        (out / f"{plain(student)}.md").write_text(f"{text}\n", "utf-8")


def write_key(
    out: Path, students: list[str], assignments: list[str], secret: bytes, run: bool
) -> None:
    parts = []
    for student in students:
        parts += [f"# {as_markdown(student)}"]
        parts += [section(secret, student, name, True, run) for name in assignments]
    out.write_text("\n\n".join(parts) + "\n", "utf-8")
