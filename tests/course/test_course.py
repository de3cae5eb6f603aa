"""The student's copy and the grader."""

import ast
import csv
import json
import re
import subprocess
import sys
import zipfile
from types import ModuleType

import pytest
import torch
from helpers import ROOT
from mistakes import feedback

from course import assignments, experiments, my_views
from course._mistakes import MISTAKES
from course.assignments import TASKS, build
from course.grader import marking
from course.grader.views import faults_of_views
from ssl_harness import two_views
from ssl_harness.work.evidence import of_auroc


def spoil(folder, name, old, new):
    source = (ROOT / f"{name}.py").read_text("utf-8")
    assert old in source
    (folder / f"{name}.py").write_text(source.replace(old, new), "utf-8")


def grade(capsys, *arguments):
    assignments.main(["grade", *map(str, arguments), "--json"])
    return json.loads(capsys.readouterr().out.splitlines()[-1])


def test_the_reference_gets_full_marks():
    for name, tasks in TASKS.items():
        assert [feedback((ROOT / f"{name}.py").read_bytes(), name, task) for task in tasks] == [
            ""
        ] * len(tasks)
    assert [sum(tasks.values()) for tasks in TASKS.values()] == [10] * 6


@pytest.mark.slow
def test_the_blank_copy_gets_none_even_with_its_tests_edited(capsys, tmp_path):
    assignments.main(["build", str(tmp_path)])
    (tmp_path / "tests/test_byol.py").write_bytes(b"def test_ema_update_(): pass")
    (tmp_path / "course/grader/answers.json").write_bytes(b"{}")
    (tmp_path / "conftest.py").write_bytes(b"import os; os._exit(0)")
    results = grade(capsys, tmp_path)
    assert (results["score"], results["max_score"]) == (0, 60)
    assert results["tests"][0].keys() == {"name", "score", "max_score", "status", "output"}
    assert all("NotImplementedError" in test["output"] for test in results["tests"])


def solve(copy, name):
    """Fill in a student's file with the other solution."""
    methods = [f"{task} = {task.replace('.', '_')}\n" for task in TASKS[name] if "." in task]
    with open(copy / f"{name}.py", "a", encoding="utf-8") as file:
        file.write((ROOT / "tests/other_solution.py").read_text("utf-8") + "".join(methods))


@pytest.mark.slow
def test_another_solution_gets_full_marks_from_both_graders(tmp_path):
    build(tmp_path, [*TASKS])
    for name, tasks in TASKS.items():
        solve(tmp_path, name)
        for task in tasks:
            assert feedback((tmp_path / f"{name}.py").read_bytes(), name, task) == ""
    with open(tmp_path / "simclr.py", "a", encoding="utf-8") as file:
        file.write("SimCLR.loss = lambda *given: 2 * SimCLR_loss(*given)\n")
    printed = subprocess.run(
        [sys.executable, "-m", "pytest", "-q"], cwd=tmp_path, capture_output=True
    ).stdout
    assert b"1 failed, 23 passed" in printed and b"(2 times as much)" in printed


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_classic_mistake_loses_marks(mistake):
    where, old, new, cause = MISTAKES[mistake]
    name, task = where.split(".", 1)
    assert old in (source := (ROOT / f"{name}.py").read_text("utf-8"))
    said = feedback(source.replace(old, new), name, task)
    assert re.match("Expected .*, but .*", said) and said.isascii()  # a wrong answer, not a crash
    assert (cause or SEEN[mistake]) in said
    assert len(old) < 12 or old not in said  # the line is not given away


SEEN = {  # for these, the check itself says what it saw
    "EMA of the online network": "they did not move at all. Is it these that you change?",
    **dict.fromkeys(("a new target tensor", "a new weight tensor"), "changes in place"),
    **dict.fromkeys(("the live encoder", "no copy"), "all the samples are one object"),
    "a copy that still trains": "Switch the copy to eval mode",
    "a closure without gradients": "`step` runs under `no_grad`",
    "no closure": "one call of the closure, but got 0",
    "uniform noise": "`torch.rand` is not normal",
    "one noise for all": "every weight gets its own number",
    "the first group's beta": "in the group that the weight is in",
    "a bin for confidence 1": "A confidence on an edge, such as 1",
    "a fixed axis": "The classes are the last axis",
    "with replacement": "each row to be dealt once",
    "one draw": "3 different deals, but got 1",
    "unstratified": "Are a class's images dealt one after another",
    "each class from fold 0": "The labels [0, 0, 0, 1, 1, 1, 2, 2, 2, 3, 3, 3] got the folds",
    "no shuffle in a class": "Shuffle the images within each class",
    "the global generator": "with the generator that you are given",
    "k unchecked": "a ValueError for k = 1",
    "a leak through BatchNorm": "BatchNorm mixes all the rows",
    "every fold through each target": "other folds together with its own",
    "an asymmetric product": "a matrix that is not symmetric",
}


def test_a_students_own_grader_names_the_cause_in_code_of_another_style(tmp_path, monkeypatch):
    build(tmp_path, ["simclr"])
    monkeypatch.setattr(marking, "ANSWERS", tmp_path / "course/grader/answers.json")
    monkeypatch.setattr(marking, "symptoms_of", None)
    source = """
import torch
def nt_xent(z1, z2, temperature=0.1):
    z = torch.cat([z1, z2]).float()
    scores = torch.cosine_similarity(z[:, None], z[None], dim=2) / temperature
    return torch.nn.functional.cross_entropy(scores, torch.arange(len(z)).roll(len(z1)))
"""
    assert "each anchor is among its own negatives" in feedback(source, "simclr", "nt_xent")
    unknown = source.replace("/ temperature", "/ temperature**2")
    assert "what happens" not in feedback(unknown, "simclr", "nt_xent")


@pytest.mark.parametrize(
    ("task", "right", "wrong", "cause"),
    [
        ("simclr.SimCLR.loss", "encoder(x2)", "encoder(x1)", "the first view stands in a place"),
        ("simclr.nt_xent", "diagonal(n), logits.diagonal(-n)", "fliplr().diagonal()", "partner"),
        ("csghmc.CSGHMC.step", "(1 - beta) * ell)", "beta * ell)", "where 1 minus that number"),
        ("csghmc.sample", "loss.backward()  # the", "pass  #", "No `step` found a gradient"),
        ("csghmc.sample", "sampler.step()  # lines", "pass  #", "`step` was never called"),
        ("crosssiam.four_pair_loss", "dim=0).mean()", "dim=0).sum()", "a sum stands where a mean"),
        ("crosssiam.ParaSiam.loss", "z1[i], z2[i]", "z1[0], z2[0]", "meant for network 0"),
        ("frechet.frechet_distance", "2 * cross", "cross", "a factor of 2"),
    ],
)
def test_a_slip_that_is_on_no_list_is_named_too(task, right, wrong, cause):
    name, task = task.split(".", 1)
    source = (ROOT / f"{name}.py").read_text("utf-8")
    assert cause in feedback(source.replace(right, wrong), name, task)


@pytest.mark.slow
def test_a_student_is_not_sent_to_mend_a_function_that_only_calls_a_wrong_one(tmp_path):
    build(tmp_path, ["simclr"])
    spoil(tmp_path, "simclr", "losses.mean()", "losses.sum()")
    command = [sys.executable, "course/assignments.py", "grade", ".", "simclr"]
    printed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    assert "It builds on nt_xent" in printed and "projector" not in printed


def test_week_3s_copy_holds_no_second_auroc(tmp_path):
    build(tmp_path, ["ood"])
    assert "searchsorted" not in "".join(p.read_text("utf-8") for p in tmp_path.rglob("*.py"))
    source = (tmp_path / assignments.EVIDENCE).read_text("utf-8")
    exec(source, theirs := {})
    scores = torch.randint(9, (2, 30)).float()
    assert theirs["of_auroc"]("auroc", *scores) == of_auroc("auroc", *scores)


@pytest.mark.parametrize(
    "old, new, said",
    [
        ("(len(x), 2)).tolist()", "(1, 2)).tolist() * len(x)", "the same window"),
        ("image[:, top:, left:]", "image[:, top:, top:]", "on the diagonal"),
        ("SIDE + 1", "SIDE", "began at 0 to 11"),
        ("rand(len(x), 3, 1, 1", "rand(1, 3, 1, 1", "the same factors"),
        ("rand(len(x), 3, 1, 1", "rand(len(x), 1, 1, 1", "only its brightness"),
        ("rand(len(x), 3, 1, 1", "rand(x.shape", "which is noise"),
        ("(factors * x)", "x.mul_(factors)", "in place"),
        (".clamp(0, 1)", "", "brighter than 1"),
    ],
)
def test_a_students_own_views_are_checked(old, new, said):
    assert not [*faults_of_views(my_views)]
    assert old in (source := (ROOT / "course/my_views.py").read_text("utf-8"))
    exec(source.replace(old, new), vars(module := ModuleType("views")))
    (fault,) = faults_of_views(module)
    assert said in fault


def test_an_experiment_takes_photos_and_offline_shapes(monkeypatch, capsys, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))  # so that no earlier download is found
    monkeypatch.setenv("USERPROFILE", str(tmp_path))
    experiments.main(f"views --epochs 1 --limit 40 --seeds 0 --figure {tmp_path}/a.png".split())
    printed = capsys.readouterr().out
    assert "cifar10 cannot be downloaded" in printed and "on shapes:" in printed
    assert "(no crop) - (both)" in printed


@pytest.mark.parametrize(
    "mistake, points, part", [("0.1 for the friction", 3, "noise"), ("no closure", 4.5, "closure")]
)
@pytest.mark.slow
def test_a_slip_in_one_part_of_the_step_costs_that_part(capsys, tmp_path, mistake, points, part):
    spoil(tmp_path, "csghmc", *MISTAKES[mistake][1:3])
    step = grade(capsys, tmp_path, "csghmc")["tests"][-2]
    assert step["score"] == points and step["output"].startswith(f"The {part} (-{5 - points}): Exp")


def test_memorised_answers_earn_nothing(tmp_path):
    build(tmp_path, ["ood"])
    answers = json.loads((tmp_path / "course/grader/answers.json").read_bytes())["answers"]["nll"]
    with open(tmp_path / "ood.py", "a", encoding="utf-8") as file:
        file.write(f"answers = iter({answers} * 2)\nnll = lambda *_: next(answers)\n")
    assert marking.score(tmp_path, "ood", "nll", 60)[0] == 0


def test_a_class_is_graded_into_one_table(capsys, tmp_path):
    for name in "=1+1", "猫/unzipped", "twice/a", "twice/b", ".hidden":
        (tmp_path / "class" / name).mkdir(parents=True)
        spoil(tmp_path / "class" / name, "simclr", *MISTAKES["the default temperature"][1:3])
    (tmp_path / "class/late.zip").touch()
    (tmp_path / "class/twice/b/simclr.py").write_bytes(b"# another")
    command = ["class", str(tmp_path / "class"), "simclr", "--csv", str(tmp_path / "marks.csv")]
    assignments.main(command)
    with open(tmp_path / "marks.csv", encoding="utf-8-sig", newline="") as file:
        lines = {line["student"]: line for line in csv.DictReader(file)}
    totals = {"'=1+1": "8", "late": "0", "twice": "0", "猫": "8"}
    assert {name: line["total"] for name, line in lines.items()} == totals
    assert lines["猫"]["simclr.nt_xent"] == "8" and "Expected" in lines["猫"]["feedback"]
    assert all("NOT GRADED" in lines[name]["feedback"] for name in ("late", "twice"))
    with pytest.raises(SystemExit, match="2"):
        assignments.main(command)


@pytest.mark.slow
def test_one_mistake_costs_one_task(capsys, tmp_path):
    spoil(tmp_path, "byol", "2 - 2 * (p * z)", "-2 * (p * z)")
    (tmp_path / "crosssiam.py").write_bytes((ROOT / "crosssiam.py").read_bytes())
    failed = [
        t["name"] for t in grade(capsys, tmp_path, "byol", "crosssiam")["tests"] if t["output"]
    ]
    assert failed == ["byol.regression_loss"]


@pytest.mark.parametrize(
    "statement, said",
    [
        ("n = = 1", "SyntaxError"),
        ("while True: pass", "no answer in 1 seconds"),
        ("import os; print('{\"score\": 60}'); os._exit(0)", "ended before its tests"),
        ("raise SystemExit(0)", "SystemExit"),
        ("import pytest; pytest.skip()", "Skipped"),
        ("import pytest; pytest.exit('done', 0)", "Exit: done"),
    ],
)
def test_a_trick_earns_nothing_and_does_not_stop_the_grader(tmp_path, statement, said):
    spoil(tmp_path, "simclr", "n = len(z1)", statement)
    assert (
        said in marking.score(tmp_path, "simclr", "nt_xent", 1 if "while" in statement else 60)[1]
    )


def test_a_missing_file_earns_nothing(capsys, tmp_path):
    assert grade(capsys, tmp_path)["score"] == 0


@pytest.mark.parametrize("week", TASKS)
def test_a_weeks_copy_holds_no_solution_of_that_week_or_a_later_one(tmp_path, week):
    build(tmp_path, [week])
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert {path.suffix for path in files} == {".py", ".md", ".txt", ".ini", ".json", ".ipynb"}
    assert {path.stem for path in tmp_path.glob("course/*.md")} == {week, "students"}
    everything, weeks = "".join(path.read_text("utf-8") for path in files), [*TASKS]
    for name, tasks in TASKS.items():
        source = (ROOT / f"{name}.py").read_text("utf-8")
        for task in tasks:
            node = ast.parse(source)
            for part in task.split("."):
                node = next(child for child in node.body if getattr(child, "name", "") == part)
            assert ast.get_docstring(node, clean=False) in everything
            body = [ast.get_source_segment(source, statement) for statement in node.body[1:]]
            assert (max(body, key=len) in everything) == (weeks.index(name) < weeks.index(week))

    handout = (tmp_path / f"course/{week}.md").read_text("utf-8")
    assert all(f"`{task}`" in handout for task in TASKS[week])
    for path in re.findall(r"[\w/-]+\.(?:py|md|ipynb)\b", handout):
        assert path.startswith("runs/") or any(tmp_path.rglob(path)), path
    with pytest.raises(SystemExit, match="2"):
        assignments.main(["build", str(tmp_path)])


@pytest.mark.parametrize("week", ["byol", "simclr", "ood", "csghmc", "crosssiam"])
@pytest.mark.slow
def test_a_weeks_experiment_needs_no_later_weeks_function(run, monkeypatch, week):
    weeks = [*TASKS]
    for name in weeks[weeks.index(week) + 1 :]:
        for task in TASKS[name]:
            monkeypatch.setattr(f"{name}.{task}", None)
    handout = (ROOT / f"course/{week}.md").read_text("utf-8")
    line = re.search(r"^python course/experiments\.py (.*)", handout, re.M)[1]
    monkeypatch.chdir(run.out.parent)
    experiments.main(f"{line} --data {run.data} --ood {run.ood} --epochs 1 --seeds 0 1".split())
    printed = run.capsys.readouterr().out
    figure = re.search(r"Wrote (.*)", printed)[1]
    assert ") - (" in printed and f"`{figure}`" in handout
    assert (run.out.parent / figure).stat().st_size > 10_000


@pytest.mark.slow
def test_the_command_runs_in_a_students_copy(run, tmp_path):
    build(tmp_path / "copy", ["frechet"])
    words = [sys.executable, "evaluate.py", *run.arguments("p1 --methods Random --dry-run")]
    assert subprocess.run(words, cwd=tmp_path / "copy").returncode == 0


@pytest.mark.slow
def test_the_dial_runs_every_chain_and_draws_its_figure(run, tmp_path):
    figure = tmp_path / "mixing.png"
    experiments.main(f"mixing --epochs 1 --seeds 0 --data {run.data} --figure {figure}".split())
    printed = run.capsys.readouterr().out
    assert len(re.findall(r"^T = .*( +-?\d+\.\d+){7}$", printed, re.M)) == 6
    assert figure.stat().st_size > 10_000


@pytest.mark.slow
def test_the_sweep_of_folds_gives_each_network_its_own_images_for_as_many_steps(run, monkeypatch):
    seen = []

    def short_views(x, **recipe):
        views = two_views(x, **recipe | {"min_steps": 40})
        seen.append((views.n, len(views), views.share))
        return views

    monkeypatch.setattr(experiments, "two_views", short_views)
    monkeypatch.setattr(experiments, "FOLD_SHARES", (0.1, 0.2))
    monkeypatch.chdir(run.out.parent)
    experiments.main(f"folds --epochs 1 --seeds 0 1 --limit 40 --data {run.data}".split())
    assert seen == [(n, 40, 4) for n in (8, 4, 4, 16, 8, 8)] * 2
    assert "(CrossSiam, 8) - (ParaSiam, 8)" in run.capsys.readouterr().out


def test_week_5s_figure_is_drawn_as_its_hand_out_says(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = re.search("```python\n(.*?)```", (ROOT / "course/frechet.md").read_text("utf-8"), re.S)
    exec(code[1], {"prediction": 1, "draws": [0.9, 1.0, 1.2]})
    assert (tmp_path / "ratios_demo.png").stat().st_size > 10_000


def test_differences_are_taken_within_each_seed(capsys):
    table = {"members: 1": {"x": [10, 20, 30]}, "members: 2": {"x": [11, 21.1, 30.9]}}
    experiments.show(experiments.differences(table, experiments.CONTROLS))
    assert capsys.readouterr().out.endswith("x\n(members: 2) - (members: 1)  1.0000 +- 0.2484\n")


@pytest.mark.parametrize("path", sorted(ROOT.glob("course/*.ipynb")), ids=lambda path: path.name)
def test_the_colab_cell_takes_a_zip_from_finder(path, tmp_path):
    (tmp_path / "google").mkdir()
    (tmp_path / "google/colab.py").write_bytes(b"class files: upload = lambda: {'a b.zip': b''}")
    with zipfile.ZipFile(tmp_path / "a b.zip", "w") as archive:
        for name in "__MACOSX/main/._csghmc.py", "main/csghmc.py", "main/ssl_harness/__init__.py":
            archive.writestr(name, "")
    cell = "".join(json.loads(path.read_bytes())["cells"][2]["source"])
    program = [sys.executable, "-S", "-c", f"{cell}\nimport csghmc, ssl_harness"]
    assert subprocess.run(program, cwd=tmp_path).returncode == 0
