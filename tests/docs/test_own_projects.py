"""Three sections of docs/extending.md, followed in a copy of the code as a student would."""

import csv
import re
import shlex

import pytest
from helpers import ROOT, TINY, pictures, write_npz

PAGE = (ROOT / "docs/extending.md").read_text("utf-8")
pytestmark = pytest.mark.slow


def follow(clone, heading):
    """Make the section's edits, and return its commands, at a tiny scale."""
    section = PAGE.split(f"## {heading}\n")[1].split("\n## ")[0]
    for name, code in re.findall(r"as `(\w+)\.py`:\n\n```python\n(.*?)```", section, re.S):
        (clone.folder / f"{name}.py").write_text(code, "utf-8")
        clone.insert_below("evaluate.py", "import byol", f"import {name}")
    edit = r"In `(\S+\.py)`,[^\n]* below `(.*?)`:\n\n```text\n(.*?)```"
    for file, above, lines in re.findall(edit, section, re.S):
        clone.insert_below(file, above, lines)
    x, y = pictures(30, seed=1)  # enough test images for an interval
    write_npz(clone.folder / "toy.npz", x_test=x, y_test=y)
    tiny = f"{TINY} --data toy.npz --ood toy.npz --jobs 1".split()
    commands = map(shlex.split, re.findall("^python evaluate.py (.*)", section, re.M))
    return [words if words[0] == "compare" else words + tiny for words in commands]


def test_an_augmentation_is_swept_against_the_plain_views(clone):
    for words in follow(clone, "A new augmentation"):
        printed = clone(*words)
    assert "95% interval" in printed
    with open(clone.folder / "runs/comparison/differences.csv", encoding="utf-8-sig") as file:
        lines = [line for line in csv.DictReader(file) if line["method"] == "BBYOL+speckle"]
    assert [(line["speckle-p"], line["against"]) for line in lines] == [
        ("0.2", "BBYOL"),
        ("0.8", "BBYOL"),
    ]
    assert all(abs(float(line["difference"])) <= 100 and float(line["±"]) >= 0 for line in lines)
    encoders = clone.folder.glob("runs/views/encoders/byol-*seed0*/cycle2.pt")
    assert len({path.read_bytes() for path in encoders}) == 3


def test_a_row_of_ones_own_is_compared_with_the_chosen_baseline(clone):
    (words,) = follow(clone, "Choosing the comparison")
    printed = clone(*words)
    for score in "fine-tuned", "NLL":
        assert re.search(f"BBYOL averaged vs BBYOL ENS, {score} .* ± ", printed)


def test_a_typo_shows_before_anything_has_trained(clone):
    follow(clone, "A new augmentation")
    clone.replace("speckle.py", "torch.where", "torch.were")
    (words,) = follow(clone, "Finding a typo")
    assert "has no attribute 'were'" in clone(*words, status=1)
    assert not [*clone.folder.glob("runs/*/encoders")]
