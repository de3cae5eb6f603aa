"""The student's copy and the grader."""

import ast
import json
import subprocess
import sys

import pytest
from helpers import ROOT

from course import assignments
from course.assignments import TASKS, build, mark

MISTAKES = {  # name -> the task, and how the reference is spoiled
    "no stop-gradient": ("byol.regression_loss", "z.detach()", "z"),
    "a detached direction": ("byol.BYOL.loss", "loss(p2, z2)", "loss(p2.detach(), z2)"),
    "a view ignored": ("crosssiam.four_pair_loss", "for z in (z1, z2)", "for z in (z1, z1)"),
    "targets bypassed": ("crosssiam.ParaSiam.loss", "self.targets(", "ParaSiam.targets(self, "),
    "no normalising": ("byol.regression_loss", "F.normalize(p.to(dtype), dim=-1)", "p"),
    "tau swapped": ("byol.ema_update", "theta, 1 - tau", "theta, tau"),
    "EMA of the online network": ("byol.ema_update", "xi.lerp_(theta,", "theta.lerp_(xi,"),
    "a view predicts itself": ("byol.BYOL.loss", "(x2), self.target(x1)", "(x1), self.target(x2)"),
    "one direction": ("byol.BYOL.loss", "+ regression_loss(p2, z2)", "* 2"),
    "the anchor is a negative": ("simclr.nt_xent", "itself, -torch.inf", "~itself & itself, 0"),
    "times the temperature": ("simclr.nt_xent", "z.T / temperature", "z.T * temperature"),
    "overflow": ("simclr.nt_xent", "logits.logsumexp(dim=1)", "logits.exp().sum(1).log()"),
    "a detached view": (
        "simclr.SimCLR.loss",
        "nt_xent(z1, z2, self",
        "nt_xent(z1, z2.detach(), self",
    ),
    "off by one": (
        "csghmc.cyclical_lr",
        "pi * (step % cycle_steps)",
        "pi * (step % cycle_steps + 1)",
    ),
    "noise first": ("csghmc.is_noisy", "cycle_steps >= explore", "cycle_steps < explore"),
    "a sample at step 0": ("csghmc.is_sample", "steps_done > 0 and ", ""),
    "noise outside the root": ("csghmc.CSGHMC.step", "(1 - beta) * ell)", "(1 - beta)) * ell"),
    "no friction in the noise": ("csghmc.CSGHMC.step", "T * (1 - beta) * ell", "T * ell"),
    "an unscaled prior": ("csghmc.CSGHMC.step", "(theta, g, ", "([n * w for w in theta], g, "),
    "the prior's sign": ("csghmc.CSGHMC.step", "(theta, g, ", "([-w for w in theta], g, "),
    "noise on the weights": ("csghmc.CSGHMC.step", "(m, epsilon", "(theta, epsilon"),
    "lost momentum": ("csghmc.CSGHMC.step", "(m, beta)", "(m, 0)"),
    "unstratified": ("crosssiam.stratified_folds", "[labels[shuffled].argsort(stable=True)]", ""),
    "plus cosine": ("crosssiam.four_pair_loss", "-torch.stack(cosines)", "torch.stack(cosines)"),
    "a mean of networks": ("crosssiam.ParaSiam.loss", "(losses).sum()", "(losses).mean()"),
    "a leak through BatchNorm": (
        "crosssiam.ParaSiam.loss",
        "network.predict(all_but(i, folds1))",
        "all_but(i, network.predict(x1).chunk(self.k))",
    ),
    "the wrong fold's target": (
        "crosssiam.CrossSiam.targets",
        "zip(self.networks,",
        "zip(self.networks[::-1],",
    ),
    "averaged logits": (
        "ood.marginalize",
        "logits.log_softmax(dim=-1).logsumexp(dim=0) - math.log(len(logits))",
        "logits.mean(dim=0).log_softmax(dim=-1)",
    ),
    "a summed NLL": ("ood.nll", "y].mean()", "y].sum()"),
    "a bin for confidence 1": ("ood.reliability", ".ceil() - 1).clamp(0, bins - 1)", ".floor())"),
    "unweighted bins": (
        "ood.ece",
        "(share * (confidence - correct).abs()).sum()",
        "(confidence - correct).abs().mean()",
    ),
    "0 log 0": ("ood.entropy", ".masked_fill(p == 0, 0)", ""),
    "the mean entropy": (
        "ood.mutual_information",
        "(entropy(marginalize(logits)) - shared)",
        "shared",
    ),
    "ties lost": ("ood.auroc", "below + below_or_tied", "2 * below"),
    "an elementwise root": (
        "frechet.sqrtm_psd",
        "((vectors * roots) @ vectors.T)",
        "a.abs().sqrt()",
    ),
    "a plus in FD": ("frechet.frechet_distance", "- 2 * cross", "+ 2 * cross"),
    "a biased covariance": ("frechet.frechet_distance", ".T.cov()", ".T.cov(correction=0)"),
    "a product of roots": (
        "frechet.frechet_distance",
        "sqrtm_psd(root_x @ sigma_y @ root_x)",
        "root_x @ sqrtm_psd(sigma_y)",
    ),
    "an unmixed floor": (
        "frechet.noise_floor",
        "randperm(len(pooled), generator=generator)",
        "arange(len(pooled))",
    ),
}


def spoil(folder, name, old, new):
    source = (ROOT / f"{name}.py").read_text("utf-8")
    assert old in source
    (folder / f"{name}.py").write_text(source.replace(old, new), "utf-8")


def grade(capsys, *arguments):
    assignments.main(["grade", *map(str, arguments), "--json"])
    return json.loads(capsys.readouterr().out.splitlines()[-1])


def test_the_reference_gets_full_marks(capsys):
    results = grade(capsys, ROOT)
    assert results["score"] == results["max_score"] == 60
    assert results["tests"][0].keys() == {"name", "score", "max_score", "status", "output"}


def test_the_blank_copy_gets_none_even_with_its_tests_edited(capsys, tmp_path):
    assignments.main(["build", str(tmp_path)])
    (tmp_path / "tests/test_byol.py").write_bytes(b"def test_ema_update_(): pass")
    (tmp_path / "conftest.py").write_bytes(b"import os; os._exit(0)")
    results = grade(capsys, tmp_path)
    assert (results["score"], results["max_score"]) == (0, 60)
    assert all("NotImplementedError" in test["output"] for test in results["tests"])


def test_another_solution_gets_full_marks_and_runs_the_tour(capsys, tmp_path, run):
    build(copy := tmp_path / "copy", [*TASKS])
    solution = (ROOT / "tests/other_solution.py").read_text("utf-8")
    for name, tasks in TASKS.items():
        methods = [f"{task} = {task.replace('.', '_')}\n" for task in tasks if "." in task]
        with open(copy / f"{name}.py", "a", encoding="utf-8") as file:
            file.write(solution + "".join(methods))
    quick = "import evaluate, ssl_harness.report.figures as f; f.render = lambda *_: b''"
    command = [sys.executable, "-c", f"{quick}; evaluate.main()", *run.arguments("")]
    with subprocess.Popen(command, cwd=copy, stdout=subprocess.DEVNULL) as tour:
        assert [test["output"] for test in grade(capsys, copy)["tests"] if test["output"]] == []
    assert tour.returncode == 0 and (run.out / "report.md").exists()


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_classic_mistake_loses_marks(tmp_path, mistake):
    where, old, new = MISTAKES[mistake]
    name, task = where.split(".", 1)
    spoil(tmp_path, name, old, new)
    fault = mark(tmp_path, name, task, 60)
    assert fault.startswith("test_") and "assert" in fault.lower()  # a wrong answer, not a crash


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
        ("import pytest; pytest.skip()", "skipped"),
        ("import pytest; pytest.exit('done', 0)", "did not finish"),
    ],
)
def test_a_trick_earns_nothing_and_does_not_stop_the_grader(tmp_path, statement, said):
    spoil(tmp_path, "simclr", "n = len(z1)", statement)
    assert said in mark(tmp_path, "simclr", "nt_xent", 1 if "while" in statement else 60)


def test_a_missing_file_earns_nothing(capsys, tmp_path):
    assert grade(capsys, tmp_path)["score"] == 0


def test_the_copy_keeps_the_docstrings_and_holds_no_solution(tmp_path):
    build(tmp_path, [*TASKS])
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert {path.suffix for path in files} == {".py", ".md", ".txt", ".ini", ".json"}
    assert {path.stem for path in (tmp_path / "course").iterdir()} == set(TASKS)
    everything = "".join(path.read_text("utf-8") for path in files)
    for name, tasks in TASKS.items():
        source = (ROOT / f"{name}.py").read_text("utf-8")
        for task in tasks:
            node = ast.parse(source)
            for part in task.split("."):
                node = next(child for child in node.body if getattr(child, "name", "") == part)
            assert ast.get_docstring(node, clean=False) in everything
            body = [ast.get_source_segment(source, statement) for statement in node.body[1:]]
            assert max(body, key=len) not in everything
            assert f"`{task}`" in (tmp_path / f"course/{name}.md").read_text("utf-8")


def test_one_assignment_is_built_and_graded_alone_and_never_overwritten(capsys, tmp_path):
    assignments.main(["build", str(tmp_path), "simclr"])
    assert (tmp_path / "byol.py").read_text("utf-8") == (ROOT / "byol.py").read_text("utf-8")
    results = grade(capsys, tmp_path)
    assert (results["score"], results["max_score"]) == (0, 10)
    with pytest.raises(SystemExit, match="2"):
        assignments.main(["build", str(tmp_path)])
