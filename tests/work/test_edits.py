"""Which code is this? Its statements count, and all that they import."""

import ast
import json
import shutil
import sys

import pytest
from helpers import ROOT
from release.shipped import PATH, description
from sabotage import EDITS as SABOTAGE

from ssl_harness.work import edits
from ssl_harness.work.edits import is_program, read_code


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Writes files beside a copy of evaluate.py that ends with `ending`, and returns the Code."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)

    def write(ending, **files):
        script = tmp_path / "evaluate.py"
        script.write_text((ROOT / "evaluate.py").read_text("utf-8") + ending, "utf-8")
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text, "utf-8")
        sys.path_importer_cache.clear()
        return read_code(script)

    return write


def test_the_description_of_the_released_code_is_up_to_date():
    only_a_shortcut = {"by_bytes": None}  # a new comment, or Windows's line ends, may outdate it
    shipped = json.loads(PATH.read_bytes())
    assert description() | only_a_shortcut == shipped | only_a_shortcut, (
        "run tests/release/shipped.py"
    )
    assert read_code(ROOT / "evaluate.py").fingerprint == ""


def test_every_sabotage_still_finds_its_line():
    for name, (file, old, _) in SABOTAGE.items():
        assert old in (ROOT / file).read_text("utf-8"), name


def test_comments_docstrings_layout_and_line_ends_are_free(tmp_path):
    source = (ROOT / "evaluate.py").read_text("utf-8")
    for text in ast.unparse(ast.parse(source)), source.replace('"""P1', '"""My notes. P1'):
        script = tmp_path / "mine.py"
        script.write_text(f"# A comment\n{text}", "utf-8-sig", newline="\r\n")
        assert read_code(script).fingerprint == ""


def test_a_files_hash_is_the_same_in_every_python(tmp_path):
    """It was the same under 3.11, 3.12, 3.13 and 3.14."""
    text = 'class A:\n    def f(self, x=None):\n        return f"{x:{x}} é {x!r:>3}", 0, u"猫", b""'
    (tmp_path / "a.py").write_text(text, "utf-8")
    assert edits.hash_of_file(tmp_path / "a.py") == "c54abadbafc8b806"


WAYS = {  # what evaluate.py gains, and the file that this reaches
    "an import": ("import mine", "mine.py"),
    "a late import": ("def f():\n    from mine import weight", "mine.py"),
    "an import's import": ("import first", "mine.py"),
    "a package": ("from losses.deep import f", "losses/deep/more.py"),
    "a name like one of Python's": ("import sched", "sched.py"),
}


@pytest.mark.parametrize("way", WAYS)
def test_whatever_edited_code_imports_is_part_of_it(project, monkeypatch, way):
    ending, file = WAYS[way]
    monkeypatch.delitem(sys.modules, "sched", raising=False)
    first, same, other = (
        project(ending, **{"first.py": "import mine", "unused.py": unused, file: text})
        for text, unused in [("w = 1", ""), ("w = 1", "x = 1"), ("w = 2", "")]
    )
    assert "" != first.fingerprint == same.fingerprint != other.fingerprint
    assert first.edited[0] == "evaluate.py" and file.endswith(first.edited[-1])


def test_libraries_and_the_files_that_it_names_are_no_part_of_it(project):
    ending = "import mine, numpy, os.path, json, sys, missing\nopen('w.txt')"
    assert project(ending, **{"mine.py": "", "w.txt": "1"}).edited == ("evaluate.py", "mine.py")


@pytest.mark.slow
def test_an_edit_that_is_undone_while_the_command_starts_is_not_taken_for_ours(run, clone):
    original = (clone.folder / "byol.py").read_text("utf-8")
    (clone.folder / "original.txt").write_text(original, "utf-8")
    clone.append("byol.py", "open(__file__, 'wb').write(open('original.txt', 'rb').read())")
    printed = clone(*run.arguments("p1 --methods Random"), status=2)
    assert "byol.py changed while the command was starting" in printed and not run.out.exists()
    (clone.folder / "byol.py").write_text(original, "utf-8")  # just before the start is in time
    assert "note:" not in clone(*run.arguments("p1 --methods Random"))


def test_a_moved_project_is_the_same_code(project, tmp_path, monkeypatch):
    code = project("import mine", **{"mine.py": "open('w.txt')", "w.txt": "1"})
    moved = shutil.copytree(tmp_path, tmp_path.with_name(f"{tmp_path.name}-moved"))
    monkeypatch.chdir(moved)
    monkeypatch.syspath_prepend(moved)
    assert read_code(moved / "evaluate.py").fingerprint == code.fingerprint


@pytest.mark.parametrize(
    "started, argv, is_one",
    [
        ("python evaluate.py --quick", None, False),
        ("python -u ./evaluate.py --quick", None, False),
        ("python -m evaluate --quick", None, False),
        ("python evaluate.py --quick", ["--quick"], True),
        ("python mine.py --quick", None, True),
        ("python tests/evaluate.py --quick", None, True),
        ("python -m ipykernel_launcher -f kernel.json", None, True),  # %run evaluate.py --quick
    ],
)
def test_only_what_python_was_started_for_is_the_command(monkeypatch, started, argv, is_one):
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr(sys, "orig_argv", started.split())
    monkeypatch.setattr(sys, "argv", ["evaluate.py", "--quick"])
    assert is_program(ROOT / "evaluate.py", argv) == is_one


@pytest.mark.parametrize("name", ["bayesiam", "bayesiam.exe"])
def test_the_installed_command_is_no_program(monkeypatch, tmp_path, name):
    monkeypatch.setattr(sys, "orig_argv", ["python", str(tmp_path / name), "--quick"])
    monkeypatch.setattr(sys, "argv", ["bayesiam", "--quick"])
    assert not is_program(tmp_path / "site-packages/bayesiam.py", None)
