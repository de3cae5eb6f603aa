"""Build a student's copy of Bayesiam, and grade one student or a whole class.

    python course/assignments.py build OUT [ASSIGNMENT ...]
    python course/assignments.py grade DIR [ASSIGNMENT ...] [--json] [--seconds N]
    python course/assignments.py class DIR [ASSIGNMENT ...] [--csv FILE] [--seconds N]

Grading RUNS THE STUDENT'S CODE with your rights. It is no sandbox: use a container.
"""

import argparse
import ast
import json
import sys
import textwrap
from pathlib import Path
from typing import Any

sys.path.insert(0, str(ROOT := Path(__file__).resolve().parents[1]))

from course.grader import marking
from course.grader.tasks import CHECKS, TASKS

README = """# Bayesiam: your copy

Set up with `python -m pip install -r requirements.txt`. Then follow the hand-out:

{}

Write only in the file that it names: no other file is marked. The files of earlier weeks are
complete, and those of later weeks are blank. To see your points, with feedback:

```sh
python course/assignments.py grade .
```

These are the checks that you are marked by. Your instructor runs them on other random inputs too.
Here a mistake in one function also fails those that call it; there it costs only its own points.
"""
TESTS = '''"""The grader's checks of {name}.py, for pytest and its debugger."""

import pytest

import {name}
from course.grader.marking import faults_of
from course.grader.tasks import TASKS


@pytest.mark.parametrize("task", TASKS["{name}"])
def test_{name}(task):
    if faults := [fault for fault in faults_of({name}, "{name}", task) if fault]:
        pytest.fail("\\n".join(faults), pytrace=False)
'''


def prefix(task: str) -> str:
    """What the names of a task's tests in this repository start with."""
    return "test_" + task.lower().removeprefix("csghmc.").replace(".", "_") + "_"


def blank(source: str, tasks: list[str]) -> str:
    """The source with those functions' bodies taken out, and their docstrings kept."""
    lines, found = source.splitlines(keepends=True), []
    for task in tasks:
        node: Any = ast.parse(source)
        for name in task.split("."):
            node = next(child for child in node.body if getattr(child, "name", None) == name)
        found.append(node)
    for node in sorted(found, key=lambda node: -node.lineno):
        docstring = node.body[0]
        stub = " " * docstring.col_offset + "raise NotImplementedError\n"
        lines[docstring.end_lineno : node.end_lineno] = [stub]
    return "".join(lines)


def build(out: Path, assignments: list[str]) -> None:
    """Only what is listed here is copied. Of the other idea files, earlier weeks' are complete."""
    weeks = [*TASKS]
    blanked = {*assignments, *weeks[max(map(weeks.index, assignments)) :]}
    patterns = [f"ssl_harness/**/*.{kind}" for kind in ("py", "json", "txt")]
    patterns += ["evaluate.py", "requirements.txt"]
    patterns += ["course/assignments.py", "course/experiments.py", "course/grader/*.py"]
    patterns += [*(f"{name}.py" for name in TASKS), *(f"course/{name}.md" for name in assignments)]
    files = {
        path.relative_to(ROOT).as_posix(): path.read_text("utf-8")
        for pattern in patterns
        for path in ROOT.glob(pattern)
    }
    files |= {f"{name}.py": blank(files[f"{name}.py"], [*TASKS[name]]) for name in blanked}
    files |= {f"tests/test_{name}.py": TESTS.format(name=name) for name in assignments}
    files["pytest.ini"] = "[pytest]\npythonpath = .\n"  # never a parent's
    files["README.md"] = README.format("\n".join(f"- [{n}](course/{n}.md)" for n in assignments))
    answers = {
        check.__name__: marking.answers_of(name, check, marking.SEEDS[0])
        for name in assignments
        for parts in CHECKS[name].values()
        for check in parts
    }
    files["course/grader/answers.json"] = json.dumps({"format": 1, "answers": answers})
    for file, text in files.items():
        (out / file).parent.mkdir(parents=True, exist_ok=True)
        (out / file).write_text(text, "utf-8")


def mark(submission: Path, assignment: str, task: str, seconds: float) -> str:
    """What is wrong with a task, or ""."""
    return marking.score(submission, assignment, task, seconds)[1]


def say(text: str) -> None:
    print(text.encode("ascii", "backslashreplace").decode(), flush=True)


def grade(submission: Path, assignments: list[str], seconds: float) -> dict[str, Any]:
    """Print each task's points, and return them in Gradescope's results format."""
    tests: list[dict[str, Any]] = []
    for assignment in assignments:
        for task, points in TASKS[assignment].items():
            name, (score, fault) = (
                f"{assignment}.{task}",
                marking.score(submission, assignment, task, seconds),
            )
            say(f"{name:<30}{score}/{points}")
            for line in fault.splitlines():
                say(textwrap.fill(line, 100, initial_indent="    ", subsequent_indent="    "))
            result = {"status": "failed" if fault else "passed", "output": fault}
            tests.append({"name": name, "score": score, "max_score": points} | result)
    total = {part: sum(test[part] for test in tests) for part in ("score", "max_score")}
    say(f"{'total':<30}{total['score']}/{total['max_score']}")
    return total | {"tests": tests}


def grade_student(folder: Path, assignment: str, seconds: float) -> list[tuple[int, str]]:
    """Each task's points and feedback. The file may lie deeper, as unzipping leaves it."""
    found = sorted(folder.rglob(f"{assignment}.py"))
    depth = min((len(path.parts) for path in found), default=0)
    homes = [path.parent for path in found if len(path.parts) == depth] or [folder]
    if len(homes) > 1 or not folder.is_dir():
        cause = f"several files are called {assignment}.py" if folder.is_dir() else "not a folder"
        return [(0, f"NOT GRADED: {cause}")] * len(TASKS[assignment])
    return [marking.score(homes[0], assignment, task, seconds) for task in TASKS[assignment]]


def grade_class(folder: Path, assignments: list[str], seconds: float, table: Path) -> None:
    """Each entry of the folder is one student's."""
    from ssl_harness.data.folders import is_junk
    from ssl_harness.files import as_text
    from ssl_harness.report.predictions import as_csv

    names = [f"{assignment}.{task}" for assignment in assignments for task in TASKS[assignment]]
    lines: list[list[Any]] = [["student", "total", *names, "feedback"]]
    for student in sorted(folder.iterdir()):
        if is_junk(student.name) or student.resolve() == table.resolve():
            continue
        marks = [
            m for assignment in assignments for m in grade_student(student, assignment, seconds)
        ]
        points = [score for score, _ in marks]
        said = [f"{name}: {fault}" for name, (_, fault) in zip(names, marks, strict=True) if fault]
        lines.append([as_text(student.name), sum(points), *points, "\n".join(said)])
        problems = dict.fromkeys(fault for _, fault in marks if fault.startswith("NOT GRADED"))
        say(f"{student.name:<30}{sum(points):>3}  {'; '.join(problems)}".rstrip())
    table.write_bytes(as_csv(lines))
    say(f"Wrote the marks of {len(lines) - 1} students to {table}")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("command", choices=("build", "grade", "class"))
    parser.add_argument("folder", type=Path)
    parser.add_argument("assignments", nargs="*", help=", ".join(TASKS))
    parser.add_argument("--json", action="store_true", help="end with a line for Gradescope")
    parser.add_argument("--csv", type=Path, default="marks.csv", help="for `class` (marks.csv)")
    parser.add_argument("--seconds", type=float, default=30, help="the limit for each task (30)")
    args = parser.parse_intermixed_args(argv)
    folder, chosen = args.folder, [name.removesuffix(".py") for name in args.assignments]
    if strangers := [name for name in chosen if name not in TASKS]:
        parser.error(f"unknown assignment '{strangers[0]}'. Known: {', '.join(TASKS)}.")
    chosen = [name for name in TASKS if name in chosen]
    if marking.ANSWERS.exists():  # a student's copy can grade only what was handed out with it
        ours = [name for name in TASKS if (ROOT / f"course/{name}.md").exists()]
        if args.command == "build" or set(chosen) - set(ours):
            parser.error(f"this is a student's copy, which can only grade {', '.join(ours)}.")
        chosen = chosen or ours
    if args.command == "build":
        if folder.exists() and (folder.is_file() or any(folder.iterdir())):
            parser.error(f"{folder} is not empty, and may hold someone's work.")
        try:
            build(folder, chosen or [*TASKS])
        except OSError as error:
            parser.error(f"cannot write to {folder}: {error.strerror}.")
        print(f"Wrote a student's copy to {folder}")
        return
    if not folder.is_dir():
        parser.error(f"{folder} is not a folder.")
    if not 0 < args.seconds <= 3600:
        parser.error("--seconds must lie in (0, 3600].")
    if args.command == "class":
        if args.csv.exists() or not args.csv.parent.is_dir():
            parser.error(f"{args.csv} exists already, or its folder does not. Pass another --csv.")
        grade_class(folder, chosen or [*TASKS], args.seconds, args.csv)
        return
    handed_out = [name for name in TASKS if (folder / f"course/{name}.md").exists()]
    results = grade(folder, chosen or handed_out or [*TASKS], args.seconds)
    if args.json:
        print(json.dumps(results))


if __name__ == "__main__":
    main()
