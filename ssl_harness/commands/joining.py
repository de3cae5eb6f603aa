"""Commands that share an --out leave one report: which results are in it, and what is exported."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

from ..errors import UserError
from ..options.experiments import EXPERIMENTS
from ..work import migration
from ..work.jobs import Job
from ..work.plan import Plan
from ..work.results import (
    SCORING,
    check_names,
    code_field,
    export_order,
    folder_of,
    heading_of,
    job_of,
    read_results,
    report_order,
    run_and_save,
)
from ..work.store import Payload
from ..work.stored import NotStored


def join_other_commands(
    plan: Plan, run_paper: Callable, exported: Job
) -> tuple[list[Payload], Job, list[str]]:
    """This code's results in the plan's group, the job to export, and remarks for the user."""
    score_again = partial(_score_again, plan, run_paper)
    if not plan.code.fingerprint:
        migration.refile_results_of_1_0(
            folder_of(plan.store, plan.group), plan.request, score_again
        )
    _, others = _results_by_code(plan)
    for result in others:  # with --adopt, this may write a result of this code's for the same job
        score_again(result)
    ours, others = _results_by_code(plan)
    results, remarks = _with_the_same_images(plan, sorted(ours, key=report_order))
    check_names([row for result in results for row in result["rows"]])

    if others:
        remarks.append(f"left out, because other code computed them: {_listed(others)}")
    makers = dict.fromkeys(maker for result in results for maker in migration.makers_of(result))
    for maker in makers:
        adopting = [result for result in results if maker in migration.makers_of(result)]
        remarks.append(f"adopted from {maker}: {_listed(adopting)}")
    adopted = {result["method"] for result in results if result.get("adopted")}
    for name in plan.request.adopt or ():
        if name not in adopted:
            reason = "this code has its own, or no other had the same settings"
            remarks.append(f"no work was adopted for {name}: {reason}")
    return results, _job_to_export(results, exported, score_again), remarks


def _job_to_export(results: list[Payload], own: Job, score_again: Callable) -> Job:
    """This command's, unless another's comes first. The order of the commands must not matter."""
    for result in sorted(results, key=export_order):
        if export_order(result) >= export_order(heading_of(own)):
            break
        if job := score_again(result):  # that loads its networks
            job.may_train = True  # as choosing what to export may need
            return job
    return own


def _results_by_code(plan: Plan) -> tuple[list[Payload], list[Payload]]:
    """One for each job: those that count as this code's, and those that only other code has."""
    ours, others = {}, {}
    for result in read_results(folder_of(plan.store, plan.group), plan.given):
        is_by_this_code = result.get("code", {}) == code_field(plan.code)
        is_by_this_code &= result.get("scoring", 1) == SCORING
        is_wanted = not result.get("adopted") or plan.request.adopts(result["method"])
        if is_by_this_code and is_wanted:
            ours[job_of(result)] = result
        else:
            others[job_of(result)] = result
    return [*ours.values()], [others[job] for job in others if job not in ours]


def _with_the_same_images(plan: Plan, results: list[Payload]) -> tuple[list[Payload], list[str]]:
    """A name can stand for other images: another --imagenet, or a download that had failed."""
    inputs = {(job.experiment, job.train.name): job.about["inputs"] for job in plan.jobs}
    kept, remarks = [], []
    for result in results:
        experiment, data, own = result["experiment"], result["data"], result.get("inputs")
        if own is None or inputs.setdefault((experiment, data), own) == own:
            kept.append(result)
        else:
            job = f"seed {result['seed']} of {experiment} on {data}"
            remarks.append(f"left out: {job}, because it had other images")
    return kept, [*dict.fromkeys(remarks)]


def _score_again(plan: Plan, run_paper: Callable, result: Payload) -> Job | None:
    """Run another command's job with this code, and save its result, unless it would train."""
    name = result["experiment"]
    with suppress(NotStored, UserError):  # this code may lack its method, too
        methods = plan.request.methods_of(name, [result["method"]]) if name in EXPERIMENTS else []
        for job in plan.jobs_of(name, methods, [result["seed"]]) if methods else ():
            if job_of(heading_of(job)) == job_of(result):
                job.may_train = False
                job.about["notes"] = result.get("notes", [])
                run_and_save(job, run_paper)
                return job
    return None


def _listed(results: list[Payload]) -> str:
    jobs = (f"{result['method']} at seed {result['seed']}" for result in results)
    return ", ".join(dict.fromkeys(jobs))
