"""Commands that share an --out leave one report: which results are in it, and whose they are."""

from collections import defaultdict
from collections.abc import Iterator

from ..options.experiments import EXPERIMENTS
from ..work.edits import RELEASED
from ..work.plan import Plan
from ..work.results import METHOD, check_names, latest_of_each, read_results, report_order
from ..work.store import Payload
from .tables import distinct, grouped


def results_to_report(plan: Plan) -> tuple[list[Payload], list[str]]:
    """The results, and remarks on them.

    All seeds of a method come from one version of the code: this one, or else the last to run it.
    """
    found = [r for r in read_results(plan.folder, plan.given) if r["experiment"] in EXPERIMENTS]
    same_images = _with_the_same_images(plan, found)
    results = []
    for own in grouped(latest_of_each(same_images), *METHOD).values():
        chosen = max(own, key=lambda result: (result["code"] == plan.code.field, result["used"]))
        results += [result for result in own if result["label"] == chosen["label"]]
    results.sort(key=report_order)
    check_names([row for result in results for row in result["rows"]])

    return results, [*_on_the_versions(results), *_on_those_left_out(found, same_images, results)]


def _with_the_same_images(plan: Plan, results: list[Payload]) -> list[Payload]:
    """A name can stand for other images: another --imagenet, or a download that had failed."""
    inputs = {(job.experiment, job.train.name): job.about["inputs"] for job in plan.jobs}
    kept = []
    for result in results:
        own = result.get("inputs")
        if own is None or inputs.setdefault((result["experiment"], result["data"]), own) == own:
            kept.append(result)
    return kept


def _on_the_versions(results: list[Payload]) -> Iterator[str]:
    """Unless the unedited code has made them all."""
    by_label = grouped(results, "label")
    for own in by_label.values() if [*by_label] != [(RELEASED,)] else ():
        methods = ", ".join(dict.fromkeys(result["method"] for result in own))
        edited = ", ".join(["a program"] * own[0]["is_program"] + own[0]["edited"])
        yield f"{methods}: from {own[0]['label']}" + (f" ({edited})" if edited else "")
    for (method,), own in grouped(results, "method").items():
        if own[0]["code"] and any(
            len(distinct(seeds, "token")) > 1 for seeds in grouped(own, *METHOD).values()
        ):
            yield (
                f"{method}'s seeds are from several commands. If a file or variable that your code "
                "reads changed between them, run them all in one."
            )


def _on_those_left_out(found: list, same_images: list, results: list) -> Iterator[str]:
    reported, by_reason = grouped(results, *METHOD, "seed"), defaultdict(list)
    for job, (*_, result) in grouped(found, *METHOD, "seed").items():
        if job not in reported:
            is_alike = any(result is other for other in same_images)
            reason = f"are from {result['label']}" if is_alike else "had other images"
            by_reason[reason].append(f"{result['method']} at seed {result['seed']}")
    for reason, jobs in by_reason.items():
        yield f"these are left out, because they {reason}: {', '.join(dict.fromkeys(jobs))}"
