"""The command line must give the numbers of the slow, literal pipelines in literal.py.

`python tests/sabotage.py` shows that these tests fail when the wiring is wrong.
"""

import json

import literal
import numpy as np
import pytest
import torch
from literal import SAMPLES, byol_loss, simclr_loss

import evaluate
from ssl_harness.report import figures

K = 5  # 80 images in batches of 16, so that the last step of each cycle has noise


@pytest.fixture
def data():
    """Three overlapping classes, and OOD images that are redder."""
    y = torch.arange(160) % 3
    x = torch.randint(160, (160, 8, 8, 3)) + torch.randint(50, (160, 1, 1, 3))
    x += 15 * y.view(-1, 1, 1, 1)
    x[120:, ..., 1:] //= 2
    y[:80:2] = y[:80:2][torch.randperm(40)]  # wrong labels, so that the last epoch is not the best
    return x[:80].byte(), y[:80], x[80:120].byte(), y[80:120], x[120:].byte()


@pytest.fixture
def command(data, tmp_path, monkeypatch):
    """Runs the command, and returns {(labels, members, fold): {metric: value}}."""
    x, y, x_test, y_test, x_ood = (part.numpy() for part in data)
    np.savez(tmp_path / "data.npz", x_train=x, y_train=y, x_test=x_test, y_test=y_test)
    np.savez(tmp_path / "ood.npz", x_test=x_ood)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(figures, "render", lambda *_: {})

    def run(line, method, ending=""):
        line += f" {literal.FLAGS} --data data.npz --ood ood.npz --out out --methods"
        evaluate.main([*line.split(), method])
        found = {}
        for row in json.loads((tmp_path / "out/results.json").read_bytes())["rows"]:
            where = row.get("labels"), row["members"], row.get("fold")
            if row["method"].endswith(ending):
                found.setdefault(where, {})[row["metric"]] = row["value"]
        return found

    return run


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for where, metrics in expected.items():
        assert found[where].keys() >= metrics.keys()  # a reader may have added a metric
        for name, value in metrics.items():
            a_few_swaps = 0.005 if name.startswith("auroc") else 0  # of 1,600 pairs
            assert found[where][name] == pytest.approx(value, rel=1e-3, abs=a_few_swaps), name


@pytest.mark.parametrize(
    "experiment, method, loss, rule, lr",
    [
        ("ood", "BBYOL", byol_loss, "csghmc", 0.1),
        ("p1", "BYOL", byol_loss, "sgd", 0.02),
        ("p1", "SnapBYOL", byol_loss, "cyclic", 0.03),
        ("p1", "Step-matched SGD", byol_loss, "cyclic", 0.05),
        ("p1", "BSimCLR", simclr_loss, "csghmc", 0.04),
        ("p1", "Random", None, None, None),
        ("semi-supervised", "EnsembleBYOL", byol_loss, "sgd", 0.02),
    ],
)
def test_p1_gives_the_literal_numbers(data, command, experiment, method, loss, rule, lr):
    x, y, *tests = data
    if method == "Random":
        encoders, sizes = [literal.Network().encoder], [1]
    elif method == "EnsembleBYOL":
        paths = [literal.pretrain_p1(x, loss, rule, lr, 1, i, 1 / 80) for i in range(SAMPLES)]
        encoders, sizes = [path[0] for path in paths], [2]
    else:
        path = literal.pretrain_p1(x, loss, rule, lr)
        backs, sizes = ((0, 1, 2), [1, 2, 6]) if experiment == "ood" else ((0,), [1, 2])
        encoders = [path[age * K + back] for back in backs for age in range(SAMPLES)]

    members = [literal.finetune(encoder, x, y) for encoder in encoders]
    expected = {(0.5, size, None): literal.scores(members[:size], *tests) for size in sizes}
    if 1 in sizes:
        linear = literal.scores([literal.probe(encoders[0], x, y)], *tests)
        expected[None, 1, None] = {"linear_accuracy": linear["accuracy"]}
    assert_same(command(experiment, method), expected)


@pytest.mark.parametrize("flag, ending, age", [("", "reseeded", 0), ("--own-seeds", "ENS", 1)])
def test_other_seeds_give_the_literal_numbers(data, command, flag, ending, age):
    x, y, *tests = data
    path = literal.pretrain_p1(x, byol_loss, "csghmc", 0.1)
    members = [literal.finetune(path[0], x, y), literal.finetune(path[age * K], x, y, member=1)]
    expected = {(0.5, 2, None): literal.scores(members, *tests)}
    assert_same(command(f"p1 {flag}", "BBYOL", ending), expected)


@pytest.mark.parametrize(
    "experiment, method, k, rule, lr",
    [
        ("crosssiam", "ParaSiam", 2, "cyclic", 0.02),
        ("crosssiam", "CrossSiam", 2, "cyclic", 0.02),
        ("crosssiam", "CrossSiam", 5, "cyclic", 0.02),
        ("bayesian-crosssiam", "BCrossSiam", 2, "csghmc", 0.04),
    ],
)
def test_p2_gives_the_literal_numbers(data, command, experiment, method, k, rule, lr):
    x, y, *tests = data
    folds, epochs = literal.deal_folds(y, k), 3 if rule == "csghmc" else 1
    samples = literal.pretrain_p2(x, folds, method != "ParaSiam", rule, lr, epochs)[:SAMPLES]
    seen = [torch.cat(folds[:i] + folds[i + 1 :]).sort().values for i in range(k)]
    members = [
        literal.probe(encoder, x[seen[i]], y[seen[i]])
        for encoders in samples
        for i, encoder in enumerate(encoders)
    ]

    expected = {}
    for size in {k, len(members)}:
        expected[None, size, None] = literal.scores(members[:size], *tests, "linear_accuracy")
    for i, encoder in enumerate(samples[0]):
        expected[None, 1, i] = literal.scores([members[i]], *tests, "linear_accuracy")
        if experiment == "crosssiam":
            expected[None, 1, i] |= literal.distances(encoder, x[seen[i]], x[folds[i]], tests[0])
    assert_same(command(f"{experiment} --folds {k} --fold-epochs {epochs}", method), expected)
