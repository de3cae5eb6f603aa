"""The docs' names, commands, links and code stay true, and so do the demos and the layout."""

import ast
import importlib
import inspect
import json
import pkgutil
import re
import shlex
import shutil
import sys

import matplotlib
import pytest
import torch
from helpers import ROOT, imports, pictures, write_folder
from PIL import Image

from course.assignments import TASKS
from ssl_harness import build_encoder, embed, load_encoder, two_views
from ssl_harness.commands.run import TOOLS
from ssl_harness.inputs import square
from ssl_harness.options.cli import build_parser
from ssl_harness.options.experiments import EXPERIMENTS

PAGES = [
    *sorted(ROOT.glob("*.md")),
    *sorted(ROOT.glob("docs/*.md")),
    *sorted(ROOT.glob("course/*.md")),
]
TESTS = "".join(path.read_text("utf-8") for path in ROOT.glob("tests/**/test_*.py"))
MODULES = "|".join([*TASKS, "evaluate", "ssl_harness"])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: f"{page.parent.name}/{page.name}")
def test_names_commands_and_links(page):
    text = page.read_text("utf-8")
    for name in re.findall(rf"`((?:{MODULES})\.(?!py|md)[\w.]+)`", text):
        assert pkgutil.resolve_name(name) is not None
    for name in re.findall(r"`(test_\w*[^_])`", text):
        assert f"def {name}(" in TESTS
    for path in re.findall(rf"\b(?:tests/[\w/]+|{MODULES})\.py\b", text):
        assert (ROOT / path).exists()
    for command in re.findall(
        r"evaluate\.py ([^`#&\n]*)", re.sub(r"--(barlow|speckle)\S* \S+", "", text)
    ):
        words = [word for word in shlex.split(command) if word not in ("--help", "$@", "$deep")]
        words = ["0" if word == "$SLURM_ARRAY_TASK_ID" else word for word in words]
        if words and words[0] in TOOLS:
            sys.modules[TOOLS[words[0]].__module__].build_parser().parse_args(words[1:])
            continue
        assert set(build_parser().parse_intermixed_args(words).experiments) <= set(EXPERIMENTS)
    for link in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / link).exists(), link


def test_the_reading_guide_reaches_every_experiment_and_every_line_of_the_algorithm():
    guide = (ROOT / "docs/reading-guide.md").read_text("utf-8")
    assert set(re.findall(r"`evaluate\.py ([\w-]+)`", guide)) == set(EXPERIMENTS) - {
        "p2",
        "p2-leakage",
    }
    cells = re.findall(r"^\| ([\d, -]+) \|", guide.split("### ")[1].split("## ")[0], re.MULTILINE)
    spans = [[int(end) for end in span.split("-")] for span in ",".join(cells).split(",")]
    assert sorted(n for span in spans for n in range(span[0], span[-1] + 1)) == [*range(1, 22)]


def test_the_lines_that_load_a_model_or_an_encoder_and_sort_a_table(run, tmp_path, monkeypatch):
    pytest.importorskip("pandas")
    monkeypatch.chdir(tmp_path)
    run("p1 --methods BBYOL", out=tmp_path / "runs/quick-cpu")
    (tmp_path / "runs/quick-gpu").mkdir()
    torch.save(build_encoder("resnet18").state_dict(), "runs/quick-gpu/encoder.pt")
    image, names = Image.fromarray(pictures(1, 50)[0][0, :40]), {}
    image.save("new.png")
    shutil.copytree("runs/quick-cpu", "run")
    write_folder(tmp_path, ["new-photos/1.png"])
    (tmp_path / "labels.csv").write_text("File;Label\nnew.png;猫\n", "utf-8-sig")
    page = (ROOT / "docs/own-images.md").read_text("utf-8")
    exec("".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
    assert names["answers"].files == ["1.png"] and (tmp_path / "sorted/猫/0-new.png").exists()
    pixels = torch.tensor(square(image, 32))[None]
    for preset, found in ("cpu", names["features"]), ("gpu", names["resnet"](names["x"][None])):
        expected = embed(load_encoder(f"runs/quick-{preset}/encoder.pt"), pixels)
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


FINDINGS = {  # the numbers to pick from what a demo prints, and what must hold of them
    "byol": (r"spread ([\d.]+)", lambda healthy, collapsed: healthy > 0.8 and collapsed < 0.1),
    "simclr": (r"(\d+)%", lambda *shares: list(shares) == sorted(shares) and shares[-1] > 90),
    "csghmc": (
        r"(\d+\.\d+) (?:modes|in)",
        lambda n, var, *others: n > 2 * max(others) and var < 0.04,
    ),
    "crosssiam": (r"fold 0 from target (\d)", lambda *teachers: teachers == (1, 2, 0, 0)),
    "ood": (r"information ([\d.]+)", lambda near, between, far: max(near, between) < far / 5),
    "frechet": (r"n \* FD (\d+)", lambda *products: max(products) < 1.1 * min(products)),
}


@pytest.mark.parametrize("name", TASKS)
@pytest.mark.slow
def test_each_demo_shows_its_finding(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    matplotlib.use("agg", force=True)
    importlib.import_module(name).demo()
    importlib.import_module("matplotlib.pyplot").close("all")
    pattern, holds = FINDINGS[name]
    assert holds(*map(float, re.findall(pattern, capsys.readouterr().out.encode("ascii").decode())))
    assert (tmp_path / f"{name}_demo.png").exists()


def test_the_three_layers_stay_apart():
    for name in TASKS:
        allowed = {"torch", "matplotlib"} | ({"byol"} if name == "crosssiam" else set())
        assert imports(ROOT / f"{name}.py") <= allowed
    assert not any("evaluate" in imports(path) for path in ROOT.glob("ssl_harness/**/*.py"))
    assert len(plain := [*ROOT.glob("ssl_harness/[a-z]*.py")]) > 10
    for path in plain:
        assert not re.search(
            r"from \.(options|data|work|report|export|commands)", path.read_text("utf-8")
        )


def test_a_name_with_an_underscore_stays_in_its_file():
    for path in [*ROOT.glob("*.py"), *ROOT.glob("ssl_harness/**/*.py")]:
        nodes = (n for n in ast.walk(ast.parse(path.read_bytes())) if isinstance(n, ast.ImportFrom))
        assert not [a.name for node in nodes for a in node.names if a.name[0] == "_"], path


def test_each_folder_imports_only_those_before_it():
    order = ["data", "options", "work", "report", "export", "commands"]
    for place, folder in enumerate(order):
        assert (paths := [*ROOT.glob(f"ssl_harness/{folder}/*.py")])
        for path in paths:
            lines = re.findall(r"^\s*(?:from|import) .*", path.read_text("utf-8"), re.MULTILINE)
            later = rf"(?:\.\.|ssl_harness\.|\.\. import .*)({'|'.join(order[place + 1 :])})\b"
            assert folder == "commands" or not re.search(later, "\n".join(lines)), path


def test_the_papers_from_python(run, tmp_path, monkeypatch, capsys):
    """The page's own code, on a few tiny images."""
    monkeypatch.chdir(tmp_path)
    before, text = set(tmp_path.iterdir()), (ROOT / "docs/python.md").read_text("utf-8")
    code = "".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)[:2])
    code = code.replace('"shapes"', '"toy.npz", 16').replace('"unseen-shapes"', '"odd.npz", 16')
    exec(re.sub(r"labels=[\d.]+", "labels=0.5", code), names := {})
    assert len(names["members"]) == 4
    accuracies = re.findall(r"accuracy ([\d.]+)", capsys.readouterr().out)
    assert len(accuracies) == 3 and min(map(float, accuracies)) > 0.9
    assert set(tmp_path.iterdir()) == before


def test_both_papers_on_a_table_of_numbers(capsys):
    page = (ROOT / "docs/python.md").read_text("utf-8").split("## Data that are no images")[1]
    code = re.findall(r"```python\n(.*?)```", page, re.DOTALL)[0]
    exec(code.replace("range(800)", "range(400)"), names := {})
    printed = capsys.readouterr().out
    accuracies = re.findall(r"(?:untrained|samples|Siam) ([\d.]+)", printed)
    assert len(accuracies) == 4 and min(map(float, accuracies)) > 0.7  # guessing gives a third
    assert printed.count("validation loss -") == 4
    for function in two_views, lambda x: embed(names["start"].encoder, x):
        with pytest.raises(ValueError, match=r"'Data that are no images' in docs/python\.md"):
            function(names["x"])


@pytest.mark.parametrize("path", sorted(ROOT.glob("course/*.ipynb")), ids=lambda path: path.name)
def test_a_notebook_is_saved_with_its_pictures_and_shows_todays_code(path):
    cells = [c for c in json.loads(path.read_bytes())["cells"] if c["cell_type"] == "code"]
    assert [cell["execution_count"] for cell in cells] == [*range(1, len(cells) + 1)]
    outputs = [output for cell in cells for output in cell["outputs"]]
    assert sum("image/png" in output.get("data", ()) for output in outputs) >= 4
    assert not any(output.get("name") == "stderr" or "traceback" in output for output in outputs)
    assert path.stat().st_size < 2 * 10**6
    shown = [cell for cell in cells if cell["source"][0].startswith("show(")]
    for cell in shown:
        source = inspect.getsource(pkgutil.resolve_name(cell["source"][0][len("show(") : -1]))
        assert source in "".join(cell["outputs"][0]["data"]["text/markdown"]), "run it again"
    assert len(shown) >= 3


def test_nothing_in_report_trains_since_an_edit_there_is_free():
    for path in ROOT.glob("ssl_harness/report/*.py"):
        calls = [node for node in ast.walk(ast.parse(path.read_bytes())) if type(node) is ast.Call]
        names = {ast.unparse(call.func).split(".")[-1] for call in calls}
        assert not names & {"sample", "finetune", "probe", "export", "backward"}, path


def test_the_architecture_names_files_that_exist():
    page = (ROOT / "docs/architecture.md").read_text("utf-8")
    paths = re.findall(r"`((?:data|options|work|report|export|commands)/[\w.]+)`", page)
    assert len(paths) > 15 and all((ROOT / "ssl_harness" / path).exists() for path in paths)
