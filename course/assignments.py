"""Build a student's copy of Bayesiam, give each student their own numbers, and grade.

    python course/assignments.py build OUT [ASSIGNMENT ...]
    python course/assignments.py sheets OUT [ASSIGNMENT ...] --roster FILE --secret FILE
    python course/assignments.py key FILE [ASSIGNMENT ...] --roster FILE --secret FILE [--run]
    python course/assignments.py grade DIR [ASSIGNMENT ...] [--json] [--seconds N]
    python course/assignments.py class DIR [ASSIGNMENT ...] [--csv FILE] [--seconds N]
    python course/assignments.py gradescope ZIP [ASSIGNMENT ...]

With --roster and --secret, the last two mark each student's numbers too.
Grading RUNS THE STUDENT'S CODE with your rights. It is no sandbox: use a container.
"""

import argparse
import ast
import json
import sys
import tempfile
import textwrap
from pathlib import Path
from typing import Any

sys.path.insert(0, str(ROOT := Path(__file__).resolve().parents[1]))

from course import _numbers, _submissions
from course.grader import marking
from course.grader.tasks import CALLS, TASKS, _plain

README = "# Bayesiam: your copy\n\nFirst read [how each week works](course/students.md).\n\n"
WEEK = "- {0}: [the lesson](course/{0}-lesson.ipynb), and then [the hand-out](course/{0}.md)\n"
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


# This helper of the reports is nearly an AUROC. Where that is the student's task, it calls theirs.
EVIDENCE = "ssl_harness/work/evidence.py"
BY_THEIR_AUROC = "import ood\n\nreturn torch.tensor([ood.auroc(others, x[None]) for x in scores])"


def blank(source: str, tasks: list[str], body: str = "raise NotImplementedError") -> str:
    """The source with those functions' bodies replaced, and their docstrings kept."""
    lines, found = source.splitlines(keepends=True), []
    for task in tasks:
        node: Any = ast.parse(source)
        for name in task.split("."):
            node = next(child for child in node.body if getattr(child, "name", None) == name)
        found.append(node)
    for node in sorted(found, key=lambda node: -node.lineno):
        docstring = node.body[0]
        stub = textwrap.indent(f"{body}\n", " " * docstring.col_offset)
        lines[docstring.end_lineno : node.end_lineno] = [stub]
    return "".join(lines)


def build(out: Path, assignments: list[str]) -> None:
    """Only what is listed here is copied. Of the other idea files, earlier weeks' are complete."""
    from course._lessons import lesson_of  # a student's copy lacks it

    weeks = [*TASKS]
    blanked = {*assignments, *weeks[max(map(weeks.index, assignments)) :]}
    patterns = [f"ssl_harness/**/*.{kind}" for kind in ("py", "json")]
    patterns += ["evaluate.py", "requirements.txt"]
    patterns += ["course/assignments.py", "course/_submissions.py", "course/_numbers.py"]
    patterns += ["course/experiments.py", "course/plots.py", "course/tables.py"]
    patterns += ["course/my_views.py"]
    patterns += ["course/grader/*.py", "course/students.md"]
    patterns += [] if {"byol", "ood", "csghmc"} & blanked else ["course/from_scratch.py"]
    patterns += ["course/posterior.py"] if {*assignments} & {*weeks[3:]} else []  # for week 4
    patterns += [*(f"{name}.py" for name in TASKS), *(f"course/{name}.md" for name in assignments)]
    files = {
        path.relative_to(ROOT).as_posix(): path.read_text("utf-8")
        for pattern in patterns
        for path in ROOT.glob(pattern)
    }
    files |= {f"{name}.py": blank(files[f"{name}.py"], [*TASKS[name]]) for name in blanked}
    if "ood" in blanked:
        files[EVIDENCE] = blank(files[EVIDENCE], ["_outscored"], BY_THEIR_AUROC)
    if "simclr" in blanked:
        files["course/my_views.py"] = blank(files["course/my_views.py"], ["crop", "recolour"])
    if "crosssiam" in assignments:  # for the lesson. Its `main` would answer a question.
        toy = (ROOT / "course/cross_teaching.py").read_text("utf-8")
        files["course/cross_teaching.py"] = toy.partition("\n\ndef main(")[0]
    files |= {f"tests/test_{name}.py": TESTS.format(name=name) for name in assignments}
    files |= {f"course/{name}-lesson.ipynb": lesson_of(name) for name in assignments}
    files["pytest.ini"] = "[pytest]\npythonpath = .\n"  # never a parent's
    files["README.md"] = README + "".join(WEEK.format(name) for name in assignments)
    files["course/grader/answers.json"] = marking.stored_answers(assignments)
    for file, text in files.items():
        (out / file).parent.mkdir(parents=True, exist_ok=True)
        (out / file).write_text(text, "utf-8")


def say(text: str) -> None:
    code = sys.stdout.encoding or "ascii"
    print(text.encode(code, "backslashreplace").decode(code), flush=True)


def grade(submission: Path, assignments: list[str], seconds: float) -> dict[str, Any]:
    """Print each task's points, and return them in Gradescope's results format."""
    tests: list[dict[str, Any]] = []
    for assignment in assignments:
        marks = grade_student([(submission.name, submission)], assignment, seconds)
        faulty = [task for task, (_, fault) in zip(TASKS[assignment], marks, strict=True) if fault]
        for (task, points), (score, fault) in zip(TASKS[assignment].items(), marks, strict=True):
            earlier = [other for other in CALLS.get(task, ()) if other in faulty]
            if fault and earlier and marking.ANSWERS.exists():  # a student's has no stand-in
                fault = f"It builds on {earlier[0]}, which is not right yet. Mend that first."
            name = f"{assignment}.{task}"
            say(f"{name:<30}{score}/{points}")
            for line in fault.splitlines():
                say(textwrap.fill(line, 100, initial_indent="    ", subsequent_indent="    "))
            result = {"status": "failed" if fault else "passed", "output": fault}
            tests.append({"name": name, "score": score, "max_score": points} | result)
    total = {part: _plain(sum(test[part] for test in tests)) for part in ("score", "max_score")}
    say(f"{'total':<30}{total['score']}/{total['max_score']}")
    say("\n".join(_numbers.as_it_is_read([(submission.name, submission)], assignments)))
    return total | {"tests": tests}


def grade_student(entries: list, assignment: str, seconds: float) -> list[tuple[float, str]]:
    """Each task's points and feedback."""
    try:
        source = _submissions.find(entries, f"{assignment}.py")
    except _submissions.NotGraded as cause:
        return [(0, f"NOT GRADED: {cause}")] * len(TASKS[assignment])
    with tempfile.TemporaryDirectory() as home:
        Path(home, f"{assignment}.py").write_bytes(source)
        return [marking.score(Path(home), assignment, task, seconds) for task in TASKS[assignment]]


def grade_class(folder: Path, weeks: list[str], seconds: float, table: Path, key: dict) -> None:
    """A line for each student in the folder or the zip, and for each other one in the key."""
    from ssl_harness.files import as_csv, as_text

    handed_in = _submissions.by_student(folder)
    owners = {label: _numbers.owner(label, entries, key) for label, entries in handed_in.items()}
    owners |= {name: name for name in key if name not in owners.values()}
    parts = [f"{part} {i}" for part in ("number", "working") for i in (1, 2, 3)] + ["experiment"]
    names = [f"{week}.{part}" for week in weeks for part in (*TASKS[week], *parts)]
    lines: list[list[Any]] = [["student", "on the roster", "total", *names]]
    lines[0] += ["copied from?", "feedback"]
    for label, owner in owners.items():
        entries, marks = handed_in.get(label, []), list[tuple[Any, str]]()
        if not _numbers.on_roster(label, key) and [*owners.values()].count(owner) > 1:
            owner = ""  # its numbers.txt has another student's name
        for week in weeks:
            marks += grade_student(entries, week, seconds)
            marks += _numbers.marks(entries, owner, week, key) if key else [("", "")] * 3
            marks += [("", "")] * 4  # the written parts are a person's to mark
        points = [score for score, _ in marks]
        said = [f"{name}: {fault}" for name, (_, fault) in zip(names, marks, strict=True) if fault]
        total = _plain(sum(filter(None, points)))
        sources = (name for w in weeks for name in _numbers.looks_copied(entries, owner, w, key))
        copied = "; ".join(dict.fromkeys(sources))
        cells = [as_text(label), as_text(owner), total, *points]
        lines.append([*cells, as_text(copied), "\n".join(said)])
        problems = dict.fromkeys(fault for _, fault in marks if fault.startswith("NOT GRADED"))
        if copied:
            problems[f"the numbers fit the sheet of {copied}"] = None
        say(f"{label:<30}{total:>5}  {'; '.join(problems)}".rstrip())
    table.write_bytes(as_csv(lines))
    say(f"Wrote the marks of {len(lines) - 1} students to {table}")
    if count := sum("NOT GRADED" in line[-1] for line in lines):
        say(f"warning: {count} of them say NOT GRADED. Look at those before you enter their marks.")


def instruct(args: argparse.Namespace, weeks: list[str]) -> None:
    """The instructor's commands. None of them replaces a file."""
    from course import _gradescope, _sheets  # a student's copy has neither

    command, students, secret = args.command, list[str](), b""
    out = args.csv if command == "class" else args.folder
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise ValueError(f"{out} exists already, and may hold someone's work.")
    if args.roster and args.secret:
        students = _sheets.read_roster(args.roster)
        secret = _sheets.read_secret(args.secret, may_create=command == "sheets")
    elif args.roster or args.secret or command in ("sheets", "key"):
        raise ValueError(f"{command} needs both --roster and --secret.")
    out.parent.mkdir(parents=True, exist_ok=True)
    if command == "class":
        key = _sheets.answers(students, weeks, secret)
        return grade_class(args.folder, weeks, args.seconds, out, key)
    if command == "gradescope":
        _gradescope.write(out, weeks, _sheets.answers(students, weeks, secret))
    elif command == "sheets":
        _sheets.write_sheets(out, students, weeks, secret)
    elif command == "key":
        _sheets.write_key(out, students, weeks, secret, args.run)
    else:
        build(out, weeks)
    say(f"Wrote {out}" + f", for {len(students)} students" * bool(students))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "command", choices=("build", "sheets", "key", "grade", "class", "gradescope")
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("assignments", nargs="*", help=", ".join(TASKS))
    parser.add_argument("--json", action="store_true", help="end with a line for Gradescope")
    parser.add_argument("--csv", type=Path, default="marks.csv", help="for `class` (marks.csv)")
    parser.add_argument("--seconds", type=float, default=30, help="the limit for each task (30)")
    parser.add_argument("--roster", type=Path, help="a text file, with a student on each line")
    parser.add_argument("--secret", type=Path, help="a file to keep; `sheets` makes it if need be")
    parser.add_argument("--run", action="store_true", help="put each experiment's table in the key")
    args = parser.parse_intermixed_args(argv)
    folder, chosen = args.folder, [name.removesuffix(".py") for name in args.assignments]
    if strangers := [name for name in chosen if name not in TASKS]:
        parser.error(f"unknown assignment '{strangers[0]}'. Known: {', '.join(TASKS)}.")
    chosen = [name for name in TASKS if name in chosen]
    if marking.ANSWERS.exists():  # a student's copy can grade only what was handed out with it
        ours = [name for name in TASKS if (ROOT / f"course/{name}.md").exists()]
        if args.command != "grade" or set(chosen) - set(ours):
            parser.error(f"this is a student's copy, which can only grade {', '.join(ours)}.")
        chosen = chosen or ours
    if args.command in ("grade", "class") and not folder.exists():
        parser.error(f"{folder} does not exist.")
    if not 0 < args.seconds <= 3600:
        parser.error("--seconds must lie in (0, 3600].")
    if args.command != "grade":
        try:
            return instruct(args, chosen or [*TASKS])
        except UnicodeError:
            parser.error("save the roster and the secret as UTF-8 text.")
        except (OSError, ValueError, _submissions.NotGraded) as error:
            parser.error(str(error))
    handed_out = [name for name in TASKS if (folder / f"course/{name}.md").exists()]
    results = grade(folder, chosen or handed_out or [*TASKS], args.seconds)
    if args.json:
        print(json.dumps(results))


if __name__ == "__main__":
    main()
