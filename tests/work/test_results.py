"""Only seeds and folds are ever averaged, and only those that were scored alike."""

import json

import pytest
from helpers import steps_taken, values

import evaluate


def with_more(monkeypatch, more):
    def paper(job, original=evaluate.sample_and_average):
        members = original(job)
        more(job, members)
        return members

    monkeypatch.setattr(evaluate, "sample_and_average", paper)


def a_probe_under_the_same_name(job, members):
    probed = evaluate.probe(members[0][0], job.train.x, job.train.y)
    evaluate.score(job, members, [1], "accuracy", labels=1.0, method=f"My {job.method.name}")
    evaluate.score(job, [probed], [1], "linear_accuracy", method=f"My {job.method.name}")


@pytest.mark.parametrize(
    "more",
    [
        a_probe_under_the_same_name,
        lambda job, _: [job.report({"mine": layer}, layer=layer) for layer in (1, 2)],
        lambda job, _: job.report({"mine": len(job.method.name)}, method="Mine"),  # in two jobs
    ],
)
def test_two_numbers_under_one_name_are_refused(run, monkeypatch, more):
    with_more(monkeypatch, more)
    assert "is reported as both" in run.fails("p1 --methods Random BYOL")
    assert not (run.out / "results.json").exists()


def test_numbers_that_the_tables_tell_apart_are_taken(run, monkeypatch):
    keys = {"labels": 0.1}, {"labels": 0.5}, {"labels": 0.5, "members": 2}, {"ood": "odd"}
    with_more(
        monkeypatch, lambda job, _: [job.report({"mine": i}, **k) for i, k in enumerate(keys)]
    )
    assert sorted(values(run("p1 --methods Random"), metric="mine")) == [0, 1, 2, 3]


def test_the_results_of_an_earlier_scoring_are_scored_again_before_they_are_joined(
    run, monkeypatch
):
    expected = run("p1 --methods Random --seeds 0 1")
    for path in run.out.glob("work/results-*/*.json"):
        result = json.loads(path.read_bytes())
        del result["scoring"]
        result["rows"] = [row | {"value": 8.2} for row in result["rows"]]
        path.write_text(json.dumps(result), "utf-8")
    steps = steps_taken(monkeypatch)
    assert run("p1 --methods Random --seeds 0") == expected and not steps
