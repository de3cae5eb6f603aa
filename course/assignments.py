"""Build a student's copy of Bayesiam, and grade it.

    python course/assignments.py build OUT [ASSIGNMENT ...]
    python course/assignments.py grade DIR [ASSIGNMENT ...] [--json] [--seconds N]

Grading RUNS THE STUDENT'S CODE with your rights. It is no sandbox: use a container.
"""

import argparse
import ast
import contextlib
import gc
import importlib
import json
import multiprocessing
import operator
import os
import shutil
import signal
import sys
import tempfile
import types
from importlib.util import find_spec
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
# assignment -> function -> points. The tests of a task are named after it: see `prefix`.
TASKS = {
    "byol": {"regression_loss": 3, "ema_update": 3, "BYOL.loss": 4},
    "simclr": {"nt_xent": 8, "SimCLR.loss": 2},
    "csghmc": {"cyclical_lr": 2, "is_noisy": 1, "is_sample": 1, "CSGHMC.step": 6},
    "crosssiam": {
        "stratified_folds": 2,
        "four_pair_loss": 2,
        "ParaSiam.loss": 3,
        "CrossSiam.targets": 3,
    },
    "ood": {
        "marginalize": 2,
        "nll": 1,
        "reliability": 2,
        "ece": 1,
        "entropy": 1,
        "mutual_information": 1,
        "auroc": 2,
    },
    "frechet": {"sqrtm_psd": 3, "frechet_distance": 5, "noise_floor": 2},
}
README = """# Bayesiam: your copy

Set up with `python -m pip install -r requirements.txt`. Then follow each hand-out:

{}

Write only in the file that the hand-out names: no other file is marked. Once no function raises
`NotImplementedError`, `python evaluate.py --quick` runs both papers on your code.
"""


def prefix(task: str) -> str:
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
    """Only what is listed here is copied. Idea files that are not assigned come complete."""
    files = ["evaluate.py", "requirements.txt", *(f"{name}.py" for name in TASKS)]
    files += [path.relative_to(ROOT).as_posix() for path in ROOT.glob("ssl_harness/**/*.py")]
    files += ["ssl_harness/released/trials.json"]
    files += [
        file for name in assignments for file in (f"course/{name}.md", f"tests/test_{name}.py")
    ]
    for file in files:
        text, name = (ROOT / file).read_text("utf-8"), file.removesuffix(".py")
        (out / file).parent.mkdir(parents=True, exist_ok=True)
        (out / file).write_text(
            blank(text, [*TASKS[name]]) if name in assignments else text, "utf-8"
        )
    (out / "pytest.ini").write_text("[pytest]\npythonpath = .\n", "utf-8")  # never a parent's
    links = "\n".join(f"- [{name}](course/{name}.md)" for name in assignments)
    (out / "README.md").write_text(README.format(links), "utf-8")


class Tally:
    """A pytest plugin that runs one task's tests. Only a test that passes counts: a skip fails."""

    def __init__(self, task: str) -> None:
        self.task, self.wanted, self.passed, self.failure = task, 0, 0, ""

    def pytest_collection_modifyitems(self, items: list[Any]) -> None:
        items[:] = [item for item in items if item.name.startswith(prefix(self.task))]
        self.wanted = len(items)

    def pytest_runtest_logreport(self, report: Any) -> None:
        self.passed += report.when == "call" and report.passed
        if not report.passed:
            crash = getattr(report.longrepr, "reprcrash", None)
            cause = crash.message if crash else "skipped"
            self.failure = f"{report.nodeid.split('::')[-1]}: {' '.join(cause.split())[:200]}"


def examine(folder: str, assignment: str, task: str, pipe: Any) -> None:
    """In a process of its own: send what is wrong with the task, or "" if nothing is."""
    import pytest

    if sys.platform != "win32":
        os.setsid()  # so that whatever it starts can be stopped with it
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    gc.freeze()  # pytest collects garbage, and need not sift all of torch
    os.chdir(folder)
    sys.path.insert(0, folder)
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    reference, tally = types.ModuleType("reference"), Tally(task)
    exec((ROOT / f"{assignment}.py").read_bytes(), vars(reference))
    try:
        student = importlib.import_module(assignment)
        for other in TASKS[assignment].keys() - {task}:  # so that one mistake costs one task
            owner, _, name = other.rpartition(".")
            holder = getattr(student, owner) if owner else student
            setattr(holder, name, operator.attrgetter(other)(reference))
        pytest.main([f"test_{assignment}.py", "-x", "--tb=line", "--noconftest"], [tally])
    except BaseException as error:
        tally.failure = f"{assignment}.py does not load: {type(error).__name__}: {error}"
    finished = 0 < tally.wanted == tally.passed
    pipe.send_bytes(
        json.dumps(tally.failure or ("" if finished else "its tests did not finish")).encode()
    )


def mark(submission: Path, assignment: str, task: str, seconds: float) -> str:
    """What is wrong with a task, or "". One file is the student's; all the rest are ours."""
    if not (submission / f"{assignment}.py").is_file():
        return f"{assignment}.py is missing"
    context: Any = multiprocessing.get_context("spawn" if sys.platform == "win32" else "forkserver")
    context.set_forkserver_preload(["torch", "torch._dynamo", "pytest"])  # import them only once
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        ours = [ROOT / f"tests/test_{assignment}.py", *(ROOT / f"{name}.py" for name in TASKS)]
        for file in (*ours, submission / f"{assignment}.py"):
            shutil.copyfile(file, Path(folder, file.name))
        Path(folder, "pytest.ini").touch()  # or one from a folder above would be read
        answers, pipe = context.Pipe(duplex=False)
        process = context.Process(target=examine, args=(folder, assignment, task, pipe))
        process.start()
        pipe.close()
        try:
            if not answers.poll(seconds):
                return f"no answer in {seconds:g} seconds: is there an endless loop?"
            return json.loads(answers.recv_bytes())
        except (EOFError, OSError, ValueError):
            return "the program ended before its tests did"
        finally:
            if sys.platform != "win32":
                with contextlib.suppress(OSError):
                    os.killpg(process.pid, signal.SIGKILL)
            process.kill()
            process.join()


def grade(submission: Path, assignments: list[str], seconds: float) -> dict[str, Any]:
    """Print each task's points, and return them in Gradescope's results format."""
    tests: list[dict[str, Any]] = []
    for assignment in assignments:
        for task, points in TASKS[assignment].items():
            fault = mark(submission, assignment, task, seconds)
            name, score = f"{assignment}.{task}", 0 if fault else points
            line = f"{name:<30}{score}/{points}  {fault}".rstrip()
            print(line.encode("ascii", "backslashreplace").decode(), flush=True)
            result = {"status": "failed" if fault else "passed", "output": fault}
            tests.append({"name": name, "score": score, "max_score": points} | result)
    total = {part: sum(test[part] for test in tests) for part in ("score", "max_score")}
    print(f"{'total':<30}{total['score']}/{total['max_score']}")
    return total | {"tests": tests}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("command", choices=("build", "grade"))
    parser.add_argument("folder", type=Path)
    parser.add_argument("assignments", nargs="*", help=", ".join(TASKS))
    parser.add_argument("--json", action="store_true", help="end with a line for Gradescope")
    parser.add_argument("--seconds", type=float, default=30, help="the limit for each task (30)")
    args = parser.parse_intermixed_args(argv)
    folder, chosen = args.folder, [name.removesuffix(".py") for name in args.assignments]
    if strangers := [name for name in chosen if name not in TASKS]:
        parser.error(f"unknown assignment '{strangers[0]}'. Known: {', '.join(TASKS)}.")
    chosen = [name for name in TASKS if name in chosen]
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
    if not (find_spec("torch") and find_spec("pytest")):
        parser.error("the tests need torch and pytest: python -m pip install -r requirements.txt")
    handed_out = [name for name in TASKS if (folder / f"course/{name}.md").exists()]
    results = grade(folder, chosen or handed_out or [*TASKS], args.seconds)
    if args.json:
        print(json.dumps(results))


if __name__ == "__main__":
    main()
