"""A student's project: the page's edits and commands in a copy of the code, and from_scratch.py."""

import csv
import re
import shutil
import subprocess
import sys

import pytest
from helpers import ROOT, TINY, imports, pictures, write_npz

from course import assignments, from_scratch


@pytest.mark.slow
def test_the_project_works_as_the_page_says(tmp_path):
    page = (ROOT / "docs/extending.md").read_text("utf-8").split("\n## ")[1]
    shutil.copytree(ROOT / "ssl_harness", tmp_path / "ssl_harness")
    for file in ROOT.glob("*.py"):
        shutil.copy(file, tmp_path)
    (tmp_path / "barlow.py").write_text(re.search("```python\n(.*?)```", page, re.S)[1], "utf-8")
    edits = re.findall(r"In `(\S+\.py)`,[^\n]* below `(.*?)`:\n\n```text\n(.*?)```", page, re.S)
    assert len(edits) == 3
    for file, above, line in [*edits, ("evaluate.py", "import byol", "import barlow\n")]:
        before, _, after = (tmp_path / file).read_text("utf-8").partition(above)
        (tmp_path / file).write_text(before + above + after.replace("\n", f"\n{line}", 1), "utf-8")
    write_npz(tmp_path / "toy.npz")
    tiny = f"{TINY} --data toy.npz --ood toy.npz --seeds 0 1 --jobs 1".split()
    baselines, first, _, last, compare = map(str.split, re.findall("^python (.*)", page, re.M))
    for words in baselines + tiny, first + tiny, last + tiny, compare:
        printed = subprocess.check_output([sys.executable, *words], cwd=tmp_path)
        assert b"brier" in printed
    assert "brier" in (tmp_path / "runs/sweep/report.md").read_text("utf-8")
    with open(tmp_path / "runs/comparison/comparison.csv", encoding="utf-8-sig") as file:
        brier = {(x["method"], x["barlow-lambda"]): x["brier"] for x in csv.DictReader(file)}
    assert brier["Barlow+csghmc", "0.005"] != brier["Barlow+csghmc", "0.5"]
    assert [method for method, _ in brier].count("BBYOL") == 1
    assert len([*tmp_path.glob("runs/sweep/encoders/byol-*")]) == 2  # once for each seed
    assert (tmp_path / "runs/comparison/comparison.pdf").read_bytes().startswith(b"%PDF")


def test_the_script_goes_from_images_to_scores_with_the_idea_files_alone(
    tmp_path, monkeypatch, capsys
):
    allowed = {"matplotlib"} | {"torch", "torchvision", "numpy", *assignments.TASKS}
    assert imports(ROOT / "course/from_scratch.py") <= allowed
    x, y = pictures(80, 32, classes=4)
    write_npz(tmp_path / "toy.npz", x_train=x[:60], y_train=y[:60], x_test=x[60:], y_test=y[60:])
    for name, value in {"CYCLE_STEPS": 5, "BATCH": 8, "WIDTH": 16, "HEAD_STEPS": 120}.items():
        monkeypatch.setattr(from_scratch, name, value)
    monkeypatch.chdir(tmp_path)
    from_scratch.main(str(tmp_path / "toy.npz"))
    printed = capsys.readouterr().out
    assert "45 labels" in printed  # class 3 is kept out
    lines = re.findall(r"([\d.]+)%(?: +\d+%){3} +(\d+)%", printed)
    assert len(lines) == 3  # each has an accuracy, and the distance's AUROC for noise
    assert all(float(accuracy) > 60 and auroc == "100" for accuracy, auroc in lines)
    assert (tmp_path / "from_scratch_demo.png").exists()


def test_students_get_the_script_once_its_weeks_are_over(tmp_path):
    for week in "csghmc", "frechet":
        assignments.build(tmp_path / week, [week])
    assert [path.parts[-3] for path in tmp_path.glob("*/course/from_scratch.py")] == ["frechet"]
