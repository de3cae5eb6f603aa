"""Each week's lesson teaches without giving anything away, and runs on the student's own code."""

import ast
import json
import os
import re
import subprocess
import sys

import pytest
from helpers import ROOT

from course._lessons import lesson_of
from course.assignments import TASKS, build

WEEKS = [*TASKS]
# For each marked question: what the instructor's notes say, and how a lesson might let it slip.
ANSWERS = {
    "byol": {
        "the predictor is needed": r"moving average is not|without a predictor|has_predictor=False",
        "it has the lowest loss": r"lowest\W+loss|low loss is no",
        "its dot product with p is 0": r"right angles to|orthogonal|perpendicular",
        "Predicting their mean": r"typical target|mean target|expected target",
        "ln ½ / ln τ": r"half-life|ln \\?tau",
    },
    "simclr": {
        "the mean colour does": r"shortcut|gives the partner away",
        "ln(2N − 1)": r"(ln|log) ?\(2 ?N ?[-−] ?1\)|first order",
        "regular simplex": r"simplex",
        "the pull fades": r"pull fades|\\partial",
    },
    "ood": {
        "Jensen's inequality": r"Jensen|convex",
        "√(2 c (1 − c) / (π n))": r"\\pi n|ECE above 0|floor",
        "I, the mean of KL": r"(ln|log) S",
        "the members are too sure": r"members are too sure|averaging lowers",
    },
    "csghmc": {
        "T / (1 − ℓ / 4)": r"(ℓ|\\ell) ?/ ?4|\\frac\{\\ell\}\{4\}",
        "exp(−lr K / (4 n (1 − β)))": r"4\W*n\W*\(1|shrinks a weight",
        "The noise never pays": r"weight on the data|noise never",
        "The weights never are": r"thermometer|temperatures\(",
    },
    "frechet": {
        "D (D + 1) / 4": r"D ?\+ ?1",
        "0.57 and 1": r"1 ?/ ?n_?[1₁]|\\frac1\{n_1\}|0\.57",
        "a shift adds δ²": r"δ²|\\delta\^2",
        "only that the means and covariances agree": r"only two clouds|only the means|only that",
    },
    "crosssiam": {
        "CrossSiam leaks": r"have leaked|CrossSiam leaks|can leak into",
        "After two.": r"target 1 follows|two steps",
        "m u (m + u + 1) / 12": r"\b12\b ?m|/ ?12|0\.44 to",
        "the sum factorises": r"factoris|\\bar p_1 \+",
    },
}


def text_of(week):
    """All that a student sees of it, apart from the pictures."""
    parts = []
    for cell in json.loads(lesson_of(week))["cells"]:
        parts += cell["source"]
        for output in cell.get("outputs", ()):
            data = output.get("data", {"text": output.get("text", ())})
            parts += [line for kind in data if kind != "image/png" for line in data[kind]]
        parts += ["\n"]
    return "".join(parts)


def statements_of(name, task):
    """The solution's simple statements, if they are long enough to give anything away."""
    source = (ROOT / f"{name}.py").read_text("utf-8")
    node = ast.parse(source)
    for part in task.split("."):
        node = next(child for child in node.body if getattr(child, "name", "") == part)
    inner = [each for statement in node.body[1:] for each in ast.walk(statement)]
    simple = [each for each in inner if isinstance(each, ast.Assign | ast.Expr | ast.Return)]
    texts = [ast.get_source_segment(source, each.value) for each in simple if each.value]
    return [text for text in texts if len(text) > 20]


@pytest.mark.parametrize("week", WEEKS)
def test_a_lesson_holds_no_solution_of_its_week_or_a_later_one(week):
    text = text_of(week)
    for name in WEEKS[WEEKS.index(week) :]:
        statements = [each for task in TASKS[name] for each in statements_of(name, task)]
        assert len(statements) >= 3
        assert [statement for statement in statements if statement in text] == []


@pytest.mark.parametrize("week", WEEKS)
def test_a_lesson_answers_no_marked_question(week):
    notes, text = (ROOT / "course/notes.md").read_text("utf-8"), text_of(week)
    for name in WEEKS[WEEKS.index(week) :]:
        for answer, slip in ANSWERS[name].items():
            assert answer in " ".join(notes.split()), "the notes have changed"
            assert not re.search(slip, text, re.IGNORECASE), answer


@pytest.mark.parametrize("week", ["byol", "csghmc", "frechet", "crosssiam"])
def test_the_whole_notebooks_would_fail_both_of_those_tests(week):
    whole = "".join(path.read_text("utf-8") for path in ROOT.glob("course/*.ipynb"))
    assert any(each in whole for task in TASKS[week] for each in statements_of(week, task))
    assert any(re.search(slip, whole, re.IGNORECASE) for slip in ANSWERS[week].values())


@pytest.mark.parametrize("week", WEEKS)
def test_a_lesson_has_its_pictures_and_its_links_stay_in_the_students_copy(week, tmp_path):
    build(tmp_path, [week])
    assert (tmp_path / f"course/{week}-lesson.ipynb").read_text("utf-8").count("image/png") >= 2
    for link in re.findall(r"\]\((?!http)([\w./-]+)", text_of(week)):
        assert (tmp_path / "course" / link).exists(), link


@pytest.mark.slow
@pytest.mark.parametrize("week", WEEKS)
def test_a_lesson_runs_on_the_students_own_functions(week, tmp_path):
    """Its cells run as one script: first with the week's file blank, and then solved."""
    pytest.importorskip("IPython")
    build(tmp_path, [week])
    cells = [cell for cell in json.loads(lesson_of(week))["cells"] if cell["cell_type"] == "code"]
    script = tmp_path / "course/lesson.py"
    script.write_text("\n".join("".join(cell["source"]) for cell in cells), "utf-8")
    tiny = {"BAYESIAM_TINY": "1", "BAYESIAM_DATA": "shapes", "MPLBACKEND": "agg"}

    def run():
        options = {"cwd": script.parent, "env": os.environ | tiny, "capture_output": True}
        return subprocess.run([sys.executable, "-X", "utf8", script], **options)

    blank = run().stderr.decode()
    assert "NotImplementedError" in blank and str(tmp_path / f"{week}.py") in blank
    (tmp_path / f"{week}.py").write_bytes((ROOT / f"{week}.py").read_bytes())
    solved = run()
    assert solved.returncode == 0, solved.stderr.decode()
