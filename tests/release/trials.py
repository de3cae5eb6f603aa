"""Write ssl_harness/released/trials.json: what release 1.0 computes in the trials.

    python tests/release/trials.py

The release had no trials, so this takes them from the present code. Run it only while
test_wiring.py and test_promises.py show that the two compute alike, and only to add to the file:
its numbers are CI's check that the work that users have stored is still what our code computes.
"""

import hashlib
import json
import subprocess
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

import evaluate
from ssl_harness.networks import ENCODERS, takes_widths
from ssl_harness.options.experiments import EXPERIMENTS
from ssl_harness.options.settings import Settings
from ssl_harness.released.trial import tiny_inputs, try_encoder, try_job
from ssl_harness.released.versions import IDEA_FILES, RELEASED, ROOT, agree, reference_job
from ssl_harness.work.jobs import Job


def digests(name):
    """Of the released file, with Unix's line endings and with those of Windows."""
    text = subprocess.check_output(["git", "show", f"eff8f8a:{name}"], cwd=ROOT)
    return [hashlib.sha256(form).hexdigest() for form in (text, text.replace(b"\n", b"\r\n"))]


def trial(method):
    job = Job("p1", method, 0, Settings(), tiny_inputs(False), 2 if method.cross_validated else 1)
    return try_job(evaluate.experiment, reference_job(job))


def disagreements():
    """The methods and encoders whose trials do not give the numbers on record."""
    record, found = json.loads(RELEASED.read_bytes()), []
    methods = {method.name: method for entry in EXPERIMENTS.values() for method in entry.methods}
    for name, stages in record["methods"].items():
        now = trial(methods[name])
        assert "results" in now, f"the trial of {name} fails"
        if not all(agree(now.get(stage, {}), numbers) for stage, numbers in stages.items()):
            found.append(name)
    for name, numbers in record["encoders"].items():
        if not agree(try_encoder(name, Settings().widths, 32), numbers):
            found.append(name)
    return found


if __name__ == "__main__":
    widths = {name: Settings().widths if takes_widths(name) else () for name in ENCODERS}
    methods = {method.name: method for entry in EXPERIMENTS.values() for method in entry.methods}
    parts = {
        "idea files": {path.name: digests(path.name) for path in IDEA_FILES},
        "encoders": {name: try_encoder(name, widths[name], 32) for name in widths},
        "methods": {name: trial(method) for name, method in methods.items()},
    }
    parts = json.loads(json.dumps(parts), parse_float=lambda text: float(f"{float(text):.11g}"))
    blocks = [  # one line for each entry
        f'"{part}": {{\n' + ",\n".join(f'"{k}": {json.dumps(v)}' for k, v in rows.items()) + "\n}"
        for part, rows in parts.items()
    ]
    RELEASED.write_text('{"format": 1,\n' + ",\n".join(blocks) + "}\n", "utf-8")
