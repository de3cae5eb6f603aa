"""Try this machine's GPU, and print one block to paste into a report.

    python tests/measure_device.py [--device D]

It runs the device tests, a short benchmark and a shortened quick run on built-in images. It
downloads nothing, and stops within eight minutes.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from ssl_harness.device import choose_device, environment  # noqa: E402
from ssl_harness.errors import clear_failures  # noqa: E402

QUICK = "--quick --data shapes --methods Random BBYOL CrossSiam"


def stage(name, seconds, *command, keep=slice(0)):
    """Whether it passed, and its lines: those to keep, or after a failure the last ones."""
    print(f"{name} ...", file=sys.stderr, flush=True)
    start = time.monotonic()
    with tempfile.TemporaryFile() as log:
        try:
            done = subprocess.run(
                [sys.executable, "-u", *command], cwd=ROOT, stdout=log, stderr=log, timeout=seconds
            )
            outcome = f"FAILED with status {done.returncode}" if done.returncode else "passed"
        except subprocess.TimeoutExpired:
            outcome = "STOPPED at its time limit"
        log.seek(0)
        lines = log.read().decode("ascii", "backslashreplace").splitlines()
    shown = lines[keep] if outcome == "passed" else lines[-25:]
    return outcome == "passed", ["", f"{name}: {outcome}, {time.monotonic() - start:.0f} s", *shown]


def scores(out):
    for row in json.loads((out / "results.json").read_bytes())["rows"]:
        if row["metric"] in ("accuracy", "linear_accuracy") and row["members"] == 1:
            fold = f", fold {row['fold']}" if "fold" in row else ""
            yield f"{row['experiment']} {row['method']}{fold}: {row['metric']} {row['value']:.3f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", help="cuda, mps or cpu (default: the best there is)")
    device = choose_device(parser.parse_args().device)[0]
    on_gpu = device.type != "cpu"
    tests = "-m", "pytest", "-q", "--tb=line", "tests/plain/test_device.py"
    marks = "-m", device.type if on_gpu else "not cuda and not mps"
    benchmark = "tests/benchmark.py", "--short", f"--device={device}", "--encoders"
    encoder = "quick-gpu" if on_gpu else "quick-cpu"
    with tempfile.TemporaryDirectory() as out:
        quick = "evaluate.py", *QUICK.split(), f"--device={device}", f"--out={out}"
        stages = [
            stage("Device tests", 150, *tests, *marks, keep=slice(-1, None)),
            stage("Benchmark", 150, *benchmark, encoder, keep=slice(2, None)),
            stage(f"evaluate.py {QUICK}", 165, *quick),
        ]
        block = [f"{name}: {value}" for name, value in environment(device).items()]
        block += [line for _, lines in stages for line in lines]
        block += scores(Path(out)) if stages[-1][0] else []
    print("```", *block, "```", sep="\n")
    return 0 if all(passed for passed, _ in stages) else 1


if __name__ == "__main__":
    with clear_failures():
        status = main()
    sys.exit(status)
