"""Runs the checks on one student's file, each task in a process of its own.

An instructor's grader has the reference, which gives the answers and can stand in for the student's
other functions. A student's has answers.json instead, for the first of the instructor's seeds.
"""

import contextlib
import json
import multiprocessing
import operator
import os
import shutil
import signal
import sys
import tempfile
import traceback
from functools import cache
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

from .exam import Exam, Wrong
from .tasks import TASKS, Check, _parts_of, _plain

ROOT = Path(__file__).resolve().parents[2]
ANSWERS = Path(__file__).with_name("answers.json")
SEEDS = (0, 1)  # a function that has memorised the student's answers fails on the second


@cache
def load_reference(assignment: str) -> ModuleType:
    reference = ModuleType("reference")
    exec((ROOT / f"{assignment}.py").read_bytes(), vars(reference))
    return reference


@cache
def answers_of(assignment: str, check: Check, seed: int) -> list[Any]:
    check(load_reference(assignment), exam := Exam(seed))
    return exam.recorded


@cache
def symptoms_of(assignment: str, task: str, check: Check, part: str, seed: int) -> list[list]:
    """The cause and the symptom of each known mistake or slip in this task that fails this part."""
    from course._mistakes import MISTAKES  # a student's copy lacks these two
    from course._slips import slips_in

    def examined(spoiled_source: str) -> Exam:
        spoiled, exam = ModuleType("spoiled"), Exam(seed, answers_of(assignment, check, seed), part)
        with contextlib.suppress(Exception):  # it is meant to fail
            exec(spoiled_source, vars(spoiled))
            exam.run(check, spoiled)
        return exam

    source = (ROOT / f"{assignment}.py").read_text("utf-8")
    found: list[list] = [
        [mistake.cause, examined(source.replace(mistake.right, mistake.wrong)).symptom]
        for mistake in MISTAKES.values()
        if mistake.task == f"{assignment}.{task}" and mistake.cause
    ]
    listed = [symptom for _, symptom in found]
    for cause, spoiled in slips_in(source, operator.attrgetter(task)(load_reference(assignment))):
        exam = examined(spoiled)
        if not any(map(exam.shows, listed)):  # a listed mistake has the better words
            found.append([cause, exam.symptom])
    return [[cause, symptom] for cause, symptom in found if symptom]


def stored_answers(assignments: list[str]) -> str:
    """The text of a student's answers.json."""
    answers, symptoms = {}, {}
    for name in assignments:
        for task in TASKS[name]:
            for check, part, _ in _parts_of(name, task):
                answers[check.__name__] = answers_of(name, check, SEEDS[0])
                symptoms[f"{check.__name__} {part}"] = symptoms_of(
                    name, task, check, part, SEEDS[0]
                )
    return json.dumps({"format": 2, "answers": answers, "symptoms": symptoms})


def examine_part(student: ModuleType, assignment: str, task: str, check: Check, part: str) -> None:
    """Raises its first fault. If that is a known mistake's, the hint is the cause."""
    stored = json.loads(ANSWERS.read_bytes()) if ANSWERS.exists() else None
    for seed in SEEDS[:1] if stored else SEEDS:
        answers = (
            stored["answers"][check.__name__] if stored else answers_of(assignment, check, seed)
        )
        exam = Exam(seed, answers, part)
        try:
            exam.run(check, student)
        except Wrong as wrong:
            if stored:
                known = stored["symptoms"][f"{check.__name__} {part}"]
            else:
                known = symptoms_of(assignment, task, check, part, seed)
            causes = dict.fromkeys(cause for cause, symptom in known if exam.shows(symptom))
            if not causes:
                raise
            sentences = (cause if cause.endswith("?") else f"{cause}." for cause in causes)
            hint = "That is what happens if " + " It also happens if ".join(sentences)
            raise Wrong(wrong.seen, hint) from None


def in_words(error: BaseException, assignment: str) -> str:
    if isinstance(error, Wrong):
        return str(error)
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if Path(frame.filename).name == f"{assignment}.py"]
    said = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}".removesuffix(": ")
    if not own:
        return f"What it gave could not be used ({said}). Check the types in its signature."
    if isinstance(error, NotImplementedError):
        return f"{own[-1].name} is not written yet: it raises NotImplementedError."
    hint = f". {error.hint}" if getattr(error, "hint", "") else ""  # type: ignore[attr-defined]
    return f"Line {own[-1].lineno} of {assignment}.py, in {own[-1].name}, raised {said}{hint}"


def faults_of(student: ModuleType, assignment: str, task: str) -> list[str]:
    """For each part of the task, what is wrong with it, or ""."""

    def fault_of(check: Check, part: str) -> str:
        try:
            examine_part(student, assignment, task, check, part)
            return ""
        except BaseException as error:  # even an exit or a skip
            return in_words(error, assignment)

    parts = _parts_of(assignment, task)
    faults = [fault_of(check, part) for check, part, _ in parts]
    if ANSWERS.exists() or not any(faults):
        return faults
    # The fault may lie in another function, so it gets a second chance beside the reference's.
    with contextlib.ExitStack() as stand_ins:
        for other in TASKS[assignment].keys() - {task}:
            owner, _, name = other.rpartition(".")
            theirs = operator.attrgetter(other)(load_reference(assignment))
            holder = getattr(student, owner) if owner else student
            stand_ins.enter_context(mock.patch.object(holder, name, theirs, create=True))
        again = [fault and fault_of(*part[:2]) for fault, part in zip(faults, parts, strict=True)]
    return again if sum(map(bool, again)) < sum(map(bool, faults)) else faults


def examine(folder: str, assignment: str, task: str, pipe: Any) -> None:
    """In a process of its own: send the task's faults."""
    import torch

    if sys.platform != "win32":
        os.setsid()  # so that whatever it starts can be stopped with it
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    torch.set_num_threads(1)
    os.chdir(folder)
    sys.path.insert(0, folder)
    for name in TASKS:  # the script that started us may have imported its own
        sys.modules.pop(name, None)
    try:
        faults = faults_of(import_module(assignment), assignment, task)
    except BaseException as error:
        faults = [f"{assignment}.py does not load: {type(error).__name__}: {error}"]
    pipe.send_bytes(json.dumps(faults).encode())


def run_task(submission: Path, assignment: str, task: str, seconds: float) -> list[str]:
    """One fault for each part, or a single one for them all. Only one file is the student's."""
    if not (submission / f"{assignment}.py").is_file():
        return [f"{assignment}.py is missing"]
    context: Any = multiprocessing.get_context("spawn" if sys.platform == "win32" else "forkserver")
    context.set_forkserver_preload(["torch", "torch._dynamo"])  # import them only once
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        for file in (*(ROOT / f"{name}.py" for name in TASKS), submission / f"{assignment}.py"):
            shutil.copyfile(file, Path(folder, file.name))
        answers, pipe = context.Pipe(duplex=False)
        process = context.Process(target=examine, args=(folder, assignment, task, pipe))
        process.start()
        pipe.close()
        try:
            if not answers.poll(seconds):
                return [f"no answer in {seconds:g} seconds: is there an endless loop?"]
            return json.loads(answers.recv_bytes())
        except (EOFError, OSError, ValueError):
            return ["the program ended before its tests did"]
        finally:
            if sys.platform != "win32":
                with contextlib.suppress(OSError):
                    os.killpg(process.pid, signal.SIGKILL)
            process.kill()
            process.join()


def score(submission: Path, assignment: str, task: str, seconds: float) -> tuple[float, str]:
    """The task's points, and its feedback."""
    faults, parts = run_task(submission, assignment, task, seconds), _parts_of(assignment, task)
    if len(faults) != len(parts) or len(set(faults)) == 1:
        return (0, faults[0]) if faults[0] else (TASKS[assignment][task], "")
    lost = [(*part, fault) for part, fault in zip(parts, faults, strict=True) if fault]
    if lost[0][:3] == parts[0]:  # the other parts' hints would then point the wrong way
        lost[1:] = [(*each[:3], "Correct the part above first.") for each in lost[1:]]
    said = (
        f"The {part or check.__name__.partition('_')[2]} (-{points}): {fault}"
        for check, part, points, fault in lost
    )
    return _plain(TASKS[assignment][task] - sum(part[2] for part in lost)), "\n".join(said)
