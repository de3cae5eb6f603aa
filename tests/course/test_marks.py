"""Marks that are fair: partial credit, submissions as they come, and each student's own numbers."""

import csv
import json
import re
import shutil
import subprocess
import sys
import zipfile
from types import ModuleType

import pytest
from helpers import ROOT

from course import _sheets, _submissions, assignments
from course.grader.marking import faults_of
from course.grader.tasks import TASKS, _parts_of

SIMCLR = (ROOT / "simclr.py").read_text("utf-8")
BOTH_VIEWS = "z1 = self.projector(self.encoder(x1))\n        z2 = self.projector(self.encoder(x2))"


def lost(where, *changes):
    """The feedback on each part that an edited reference loses."""
    name, task = where.split(".", 1)
    source = (ROOT / f"{name}.py").read_text("utf-8")
    for old, new in zip(changes[::2], changes[1::2], strict=True):
        assert old in source
        source = source.replace(old, new)
    exec(compile(source, f"{name}.py", "exec"), vars(module := ModuleType(name)))
    faults = zip(_parts_of(name, task), faults_of(module, name, task), strict=True)
    return {part or check.__name__: fault for (check, part, _), fault in faults if fault}


@pytest.mark.parametrize(
    "where, old, new, part, said",
    [
        (
            "simclr.nt_xent",
            "z.to(torch.promote_types(z.dtype, torch.float32))",
            "z",
            "edge cases",
            "half-precision rows in float32",
        ),
        ("simclr.nt_xent", ", device=z.device", "", "edge cases", "on a GPU"),
        ("csghmc.CSGHMC.step", ", device=m.device", "", "step_noise", "on a GPU"),
        ("byol.regression_loss", "z.detach()", "z", "gradient", "with respect to z"),
        (
            "simclr.SimCLR.loss",
            BOTH_VIEWS,
            "x = torch.cat([x1, x2]).view(2 * len(x1), -1)\n"
            "        z1, z2 = self.projector(self.encoder(x)).chunk(2)",
            "edge cases",
            "to take images",
        ),
    ],
)
def test_a_slip_costs_its_own_part_and_is_named(where, old, new, part, said):
    faults = lost(where, old, new)
    assert [*faults] == [part] and said in faults[part]


def test_a_missing_constant_keeps_the_gradients_points():
    assert "gradient" not in lost("byol.regression_loss", "2 - 2 * (p * z)", "-2 * (p * z)")


@pytest.mark.parametrize("body", ["pass", "return torch.zeros(())", "raise ValueError"])
@pytest.mark.parametrize("name", TASKS)
def test_a_function_that_does_nothing_earns_nothing(name, body):
    source = assignments.blank((ROOT / f"{name}.py").read_text("utf-8"), [*TASKS[name]])
    exec(source.replace("raise NotImplementedError", body), vars(module := ModuleType(name)))
    for task in TASKS[name]:
        assert all(faults_of(module, name, task)), task


def test_a_functions_own_extra_argument_costs_its_callers_nothing():
    signature = "def regression_loss(p: Tensor, z: Tensor", "def regression_loss(p, z, more=0"
    assert not lost("byol.BYOL.loss", *signature, "loss(p2, z2)", "loss(p2, z2, more=1)")


def test_a_factor_is_named_only_if_it_holds_on_several_inputs():
    assert (
        "(2 times as much)"
        in lost("simclr.nt_xent", "losses.mean()", "2 * losses.mean()")["formula"]
    )
    for wrong in "losses.sum()", "losses.mean() + 1", "losses.mean() * (1 + (n == 5))":
        assert "as much" not in lost("simclr.nt_xent", "losses.mean()", wrong)["formula"]


def zipped(path, **files):
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return path.read_bytes()


@pytest.mark.parametrize("is_zipped", [False, True])
def test_canvas_gives_a_line_for_each_student(tmp_path, monkeypatch, is_zipped):
    """Here a file's mark is its length."""
    monkeypatch.setattr(
        assignments.marking, "score", lambda at, *_: ((at / "simclr.py").stat().st_size, "")
    )
    inner = zipped(tmp_path / "a", **{"__MACOSX/w/._simclr.py": "x", "w/simclr.py": "xxx"})
    files = {
        "doejane_12345_678901_simclr.py": "x",
        "doejane_12345_678902_report.pdf": "",
        "doejane_777_678903_SimCLR (1)-2.py": "xx",
        "roe_LATE_5_6_work_2.zip": zipped(tmp_path / "a", **{"again/inner.zip": inner}),
        "poe_8_9_report.pdf": "",
        "moe_10_11_simclr.py": "x",
        "moe_10_12_simclr-1.py": "y",
    }
    zipped(source := tmp_path / "submissions.zip", **files)
    if not is_zipped:
        shutil.unpack_archive(source, source := tmp_path / "class")
    assignments.main(["class", str(source), "simclr", "--csv", str(tmp_path / "marks.csv")])
    with open(tmp_path / "marks.csv", encoding="utf-8-sig", newline="") as file:
        lines = {line["student"]: line for line in csv.DictReader(file)}
    found = {name: int(line["simclr.nt_xent"]) for name, line in lines.items()}
    assert found == {"doejane_12345": 1, "doejane_777": 2, "roe_5": 3, "poe_8": 0, "moe_10": 0}
    assert "simclr.py is missing; found report.pdf" in lines["poe_8"]["feedback"]
    assert "several files differ" in lines["moe_10"]["feedback"]


def test_a_file_that_unpacks_to_too_much_is_not_read_whole(tmp_path):
    zipped(path := tmp_path / "a.zip", **{"byol.py": bytes(_submissions.LARGEST_FILE + 1)})
    with pytest.raises(_submissions.NotGraded, match="larger than"):
        _submissions.find([(path.name, path)], "byol.py")


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="Gradescope runs Linux")
def test_the_autograder_grades_a_nested_upload_in_gradescopes_layout(tmp_path):
    for name, text in ("roster", "Doe, Jane\nRoe"), ("secret", "a secret for the test"):
        (tmp_path / name).write_text(text, "utf-8")
    personal = [f"--{name}={tmp_path / name}" for name in ("roster", "secret")]
    assignments.main(["gradescope", str(path := tmp_path / "autograder.zip"), "simclr", *personal])
    answer = _sheets.draw(b"a secret for the test", "Doe, Jane", "simclr")[1][2][1]
    (tmp_path / "submission_metadata.json").write_bytes(b'{"users": [{"name": "Jane Doe"}]}')
    with zipfile.ZipFile(path) as archive:
        assert all(
            archive.getinfo(n).external_attr >> 16 & 1 for n in ("setup.sh", "run_autograder")
        )
        archive.extractall(tmp_path / "source")
    for folder in "results", "submission/week 2":
        (tmp_path / folder).mkdir(parents=True)
    student = SIMCLR.replace(", device=z.device", "")
    (tmp_path / "submission/week 2/simclr (1).py").write_text(student, "utf-8")
    (tmp_path / "submission/numbers.txt").write_text(f"simclr 3: {answer}", "utf-8")
    script = (tmp_path / "source/run_autograder").read_text("utf-8")
    script = script.replace("/autograder/venv/bin/python", sys.executable)
    script = script.replace("runuser -u nobody --", "")  # only root may
    subprocess.run(["bash", "-c", script.replace("/autograder", str(tmp_path))], check=True)
    results = json.loads((tmp_path / "results/results.json").read_bytes())
    assert [test["score"] for test in results["tests"]] == [6, 2, 0, 0, 4]
    assert results["score"] == 12 and results["tests"][-1]["visibility"] == "after_published"


def test_the_key_matches_the_sheets_and_needs_their_secret(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "roster").write_text("Doe, Jane\r\n\r\n王 伟\r\n", "utf-8-sig")

    def command(line):
        assignments.main([*line.split(), "--roster", "roster", "--secret", "secret"])

    with pytest.raises(SystemExit, match="2"):
        command("key key.md")
    command("sheets out")
    (tmp_path / "roster").write_text("王 伟\n doe jane\n", "utf-8")
    command("key key.md")
    key = (tmp_path / "key.md").read_text("utf-8")
    jane, wei = (path.read_text("utf-8").splitlines() for path in sorted(tmp_path.glob("out/*")))
    own = [line for line in jane if re.match(r"\d\. |python|Begin", line)]
    assert len(own) == 24 and not {*own} & {*wei} and "**" not in "".join(jane)
    assert all(line in key.partition("# doe jane")[2] for line in own) and key.count("**") == 72
    for line in "key key.md", "sheets out":  # neither replaces anything
        with pytest.raises(SystemExit, match="2"):
            command(line)
    (tmp_path / "roster").write_text("Jane Doe\njane  doe\n", "utf-8")
    with pytest.raises(SystemExit, match="2"):
        command("sheets again")


def test_a_secret_gives_the_same_numbers_in_every_version():
    """An instructor may upgrade between writing the sheets and the key."""
    drawn = [_sheets.draw(b"a secret for the test", "a student", name) for name in TASKS]
    total = sum(seeds[0] + sum(answer for _, answer in puzzles) for seeds, puzzles in drawn)
    assert total == pytest.approx(3219424.9175270, abs=1e-6)
    assert _sheets.draw(b"another secret", "a student", "byol") != drawn[0]
