"""The examples of docs/extending.md, taken from the page itself."""

import importlib
import re
import shutil
import sys
from dataclasses import replace

import pytest
import torch
from helpers import ROOT, edited, values

import evaluate
from ssl_harness import build_encoder, networks
from ssl_harness.errors import UserError
from ssl_harness.options import experiments, methods

EXAMPLE = re.compile(
    r"In `(\w+)\.py`:\n\n```python\n(.*?)```\n\nIts row in `(\w+)`.*?```text\n(.*?)```.*?"
    r"```sh\npython evaluate\.py (.*?)\n",
    re.DOTALL,
)
EXAMPLES = {
    name: rest for name, *rest in EXAMPLE.findall((ROOT / "docs/extending.md").read_text("utf-8"))
}


@pytest.fixture
def follow(run, tmp_path, monkeypatch):
    """Does what the page says, with an edit if one is given, and returns the page's command."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def steps(name, old="", new=""):
        code, table, row, command = EXAMPLES[name]
        assert old in code
        (tmp_path / f"{name}.py").write_text(code.replace(old, new), "utf-8")
        sys.modules.pop(name, None)
        importlib.invalidate_caches()
        home = networks if table == "ENCODERS" else evaluate
        rows = eval(f"{{{row}}}", vars(home) | {name: importlib.import_module(name)})
        monkeypatch.setitem(getattr(home, table), *rows.popitem())
        return command.replace("--data shapes", "")

    return steps


@pytest.mark.parametrize(
    "name, old, new",
    [
        ("sgld", "self.T * ell", "2 * self.T * ell"),
        ("lenet", "MaxPool2d", "AvgPool2d"),
    ],
)
@pytest.mark.slow
def test_each_example_runs_and_is_safe_to_edit(run, follow, name, old, new):
    more = "--explore", 0.5
    with edited(name="first"):
        first = run(follow(name), *more)
    assert len({row["method"].split()[0] for row in first}) == 2
    with edited(name="second"):
        assert values(run(follow(name, old, new), *more)) != values(first)


def test_a_new_sampler_is_given_the_temperature(run, follow):
    follow("sgld")
    rows = [run(f"p1 --methods BYOL+sgld --explore 0 --temperature {T}") for T in (0, 1)]
    run("p1 --methods BBYOL --no-reseed --explore 0 --temperature 0 --momentum 0")
    assert values(rows[0]) != values(rows[1])
    assert values(rows[0]) == pytest.approx(values(run.results["rows"]), abs=1e-4)


def test_a_new_encoder_is_trained_and_saved_as_itself(run, follow):
    follow("lenet")
    run("p1 p2 --methods BBYOL CrossSiam --encoder lenet --fold-encoder lenet --precision bfloat16")
    mine = sys.modules["lenet"].lenet()
    mine.load_state_dict(torch.load(run.out / "encoder.pt"))
    assert mine[1].num_batches_tracked == 12
    run(
        "p1 --methods Random --encoder lenet --weights",
        shutil.copy(run.out / "encoder.pt", run.out.parent),
    )
    assert torch.load(run.out / "encoder.pt")["0.weight"].equal(mine[0].weight)


def test_a_crossed_name_is_the_method_of_that_objective_and_rule(run):
    rows = run("p1 p2 --methods BBYOL BYOL+csghmc CrossSiam CrossSiam+cyclic")
    for named, crossed in ("BBYOL", "BYOL+csghmc"), ("CrossSiam", "CrossSiam+cyclic"):
        assert values(rows, method=named) == values(rows, method=crossed) != []


def test_unknown_names_are_refused(run, monkeypatch):
    assert "Did you mean 'csghmc'?" in run.fails("--methods BYOL+sghmc")
    assert "unknown objective 'Barlow'" in run.fails("--methods Barlow+sgd")
    assert "the other paper's" in run.fails("p1 --methods CrossSiam+csghmc")
    with pytest.raises(UserError, match="unknown encoder 'resnet50'"):
        build_encoder("resnet50")
    row = replace(experiments.EXPERIMENTS["p1"], methods=(methods.Method("Mine", "BYOL", "adam"),))
    monkeypatch.setitem(experiments.EXPERIMENTS, "p1", row)
    assert "unknown update rule 'adam'" in run.fails("p1") and not run.out.exists()
