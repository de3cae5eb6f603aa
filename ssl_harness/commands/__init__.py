"""What joins the images, the options, the work and the report into a command."""

import sys
from collections.abc import Callable, Sequence
from functools import partial

from ..errors import clear_failures
from ..options.cli import parse
from ..released._upgrade import upgrade
from ..work._edits import Labels, label_jobs
from ..work._findings import Findings
from ..work.jobs import Job
from ..work.lab import Lab
from ..work.plan import make_plan
from ..work.stored import Work
from . import compare, predict
from ._dryrun import dry_run
from ._runner import run_plan

COMMANDS = {"predict": predict.main, "compare": compare.main}  # these use what a run has left


def _wiring(p1: Callable, p2: Callable, job: Job) -> Callable:
    return p2 if job.method.cross_validated else p1


def _experiment(wiring: Callable, lab: Lab, job: Job) -> Findings:
    return Work(lab, job)._run(wiring(job))


def run_command(argv: Sequence[str] | None, p1: Callable, p2: Callable) -> int:
    """`p1` and `p2` are each given one job's `Work`, and return the ensemble to export."""
    wiring = partial(_wiring, p1, p2)
    argv = sys.argv[1:] if argv is None else argv
    with clear_failures():
        if argv and argv[0] in COMMANDS:
            return COMMANDS[argv[0]](argv[1:])
        request = parse(argv)
        print(request.headline())
        plan = label_jobs(Labels(make_plan(request), wiring), upgrade)
        if request.dry_run:
            print(dry_run(plan))
        else:
            run_plan(plan, partial(_experiment, wiring))
    return 0
