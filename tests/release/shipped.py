"""Write ssl_harness/work/shipped.txt: the hashes of our own, unedited definitions.

    python tests/release/shipped.py

Run it before committing a change to the code. Work that was stored before the change is reused
after it, so the list is kept only if every experiment still gives the rows that are on record.
"""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT))

import evaluate  # noqa: E402
from ssl_harness.commands.run import whole_code  # noqa: E402
from ssl_harness.data.sources import Sources  # noqa: E402
from ssl_harness.options.experiments import EXPERIMENTS  # noqa: E402
from ssl_harness.options.presets import OUR_ENCODERS  # noqa: E402
from ssl_harness.work.edits import Code  # noqa: E402
from ssl_harness.work.plan import few_images  # noqa: E402
from ssl_harness.work.stored import gains_over_start  # noqa: E402

PATH = ROOT / "ssl_harness/work/shipped.txt"


def definitions():
    """Each hash that some job can depend on."""
    found = {*Code(Sources, few_images, gains_over_start).found}
    tables = {"OBJECTIVES": evaluate.OBJECTIVES, "RULES": evaluate.RULES, "ENCODERS": OUR_ENCODERS}
    random = {"OBJECTIVES": "Random", "RULES": "none", "ENCODERS": "small"}
    for table, names in tables.items():
        for name in names:
            found |= {*Code(evaluate.pretrain, rows=random | {table: name}).found}
    for name, experiment in EXPERIMENTS.items():
        for paper in evaluate.sample_and_average, evaluate.cross_validate:
            for method in experiment.methods:
                found |= {*whole_code(paper, name, method, random).found}
    return found


if __name__ == "__main__":
    gate = [sys.executable, "-m", "pytest", "-qm", "slow", "-k", "rows_of_1_3"]
    if "--unchecked" not in sys.argv and subprocess.run(gate, cwd=ROOT).returncode:
        sys.exit("The code no longer computes what is on record, so the list stays as it was.")
    PATH.write_text("\n".join(sorted(definitions())) + "\n", "utf-8")
