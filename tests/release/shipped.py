"""Write ssl_harness/released/shipped.txt: the hashes of our own, unedited definitions.

    python tests/release/shipped.py

Run it before committing a change to the code. Work that was stored before the change is reused
after it, so the script first checks that every method's trial still gives the numbers on record.
"""

import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent))

from trials import disagreements  # which also puts the checkout on the path

import evaluate
from ssl_harness.options.experiments import EXPERIMENTS
from ssl_harness.options.methods import OBJECTIVES, RULES, crossed
from ssl_harness.options.presets import OUR_ENCODERS
from ssl_harness.options.settings import Settings
from ssl_harness.released.trial import tiny_inputs
from ssl_harness.work._dependencies import ROOT, Dependencies
from ssl_harness.work._edits import STORED, dependencies
from ssl_harness.work.jobs import Job
from ssl_harness.work.stored import _code_of

PATH = ROOT / "ssl_harness/released/shipped.txt"


def definitions():
    """Each hash that some job can depend on, with its file."""
    found = Dependencies(OUR_ENCODERS).add().files
    found |= _code_of(partial(evaluate.fold_distances, seed=0), 0).files
    crossings = [crossed(f"{objective}+{rule}") for objective in OBJECTIVES for rule in RULES]
    job = Job("p1", crossings[0], 0, Settings(pretrain_limit=4), tiny_inputs(False), 2)
    for name, experiment in EXPERIMENTS.items():
        for method in (*experiment.methods, *(crossings if name == "p1" else crossings[:1])):
            wiring = evaluate.sample_and_average
            wiring = evaluate.cross_validate if method.cross_validated else wiring
            job = replace(job, experiment=name, method=method)
            for stage in (*STORED, "results") if name == "p1" else ("results",):
                found |= dependencies(stage, job, wiring, is_named=True).files
    return found


if __name__ == "__main__":
    if differing := disagreements():
        sys.exit(f"These no longer compute what is on record: {', '.join(differing)}")
    PATH.write_text("\n".join(sorted(definitions())) + "\n", "utf-8")
