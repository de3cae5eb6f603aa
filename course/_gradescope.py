"""The autograder zip. Run as a program, this adds the numbers' marks to those of the code."""

import json
import sys
import zipfile
from pathlib import Path

from course import _numbers
from course.grader.tasks import TASKS

ROOT = Path(__file__).resolve().parents[1]
SETUP = """#!/usr/bin/env bash
set -euo pipefail
apt-get update
apt-get install -y python3 python3-venv
python3 -m venv /autograder/venv
/autograder/venv/bin/pip install --no-cache-dir numpy scipy
/autograder/venv/bin/pip install --no-cache-dir torch --index-url https://download.pytorch.org/whl/cpu
"""
RUN = """#!/usr/bin/env bash
set -euo pipefail
cd /autograder/source
chmod -R a+rX . /autograder/submission
chmod 600 key.json  # the student's code runs as an ordinary user, who cannot read this
python=/autograder/venv/bin/python
runuser -u nobody -- $python course/assignments.py grade /autograder/submission {} --json \\
  | tail -n 1 | $python -m course._gradescope /autograder > /autograder/results/results.json
"""


def write(path: Path, assignments: list[str], key: _numbers.Key) -> None:
    scripts = {"setup.sh": SETUP, "run_autograder": RUN.format(" ".join(assignments))}
    with zipfile.ZipFile(path, "x", zipfile.ZIP_DEFLATED) as archive:
        for name, text in scripts.items():
            entry = zipfile.ZipInfo(name)
            entry.create_system, entry.external_attr = 3, 0o100755 << 16  # executable, on Unix
            archive.writestr(entry, text)
        archive.writestr("key.json", json.dumps({"format": 1, "students": key}))
        for file in [ROOT / f"{name}.py" for name in TASKS] + sorted(ROOT.glob("course/**/*.py")):
            archive.write(file, file.relative_to(ROOT).as_posix())


def add_numbers(home: Path, results: dict) -> dict:
    """Their marks stay hidden until the grades are published, or a student could try values."""
    if key := json.loads((ROOT / "key.json").read_bytes())["students"]:
        user = json.loads((home / "submission_metadata.json").read_bytes())["users"][0]
        entries = [("submission", home / "submission")]
        student = _numbers.owner(user["name"], entries, key)
        for week in next(iter(key.values())):
            for i, (score, said) in enumerate(_numbers.marks(entries, student, week, key), 1):
                test = {"name": f"{week}.number {i} of {student or '?'}", "score": score}
                test |= {"max_score": _numbers.POINTS, "output": said}
                results["tests"].append(test | {"visibility": "after_published"})
    return results | {k: sum(test[k] for test in results["tests"]) for k in ("score", "max_score")}


if __name__ == "__main__":
    print(json.dumps(add_numbers(Path(sys.argv[1]), json.load(sys.stdin))))
