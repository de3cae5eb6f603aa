"""Only seeds and folds are ever averaged, and only those that were scored alike."""

import pytest
from helpers import scaled, values

import evaluate
import ood
from ssl_harness.work import results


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


def test_a_job_of_an_earlier_scoring_is_scored_again_and_its_old_result_is_kept(run, monkeypatch):
    monkeypatch.setattr(results, "SCORING", 1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(*scaled(ood, "nll", 2))
        doubled = values(run("p1 --methods BBYOL"), metric="nll")
    stored = run.saved()
    monkeypatch.setattr(results, "SCORING", 2)
    assert [2 * x for x in values(run("p1 --methods BBYOL"), metric="nll")] == doubled
    assert run.saved() == stored and len([*run.out.glob("work/results-*/*.json")]) == 2
