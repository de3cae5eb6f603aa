"""Write ssl_harness/work/shipped.json, which says what the released code is.

    python tests/release/shipped.py

Run it before committing a change to the code. Work that was stored before the change is reused
after it, so the file is written only if every experiment still gives the rows that are on record.
"""

import ast
import json
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT))

from ssl_harness.options.experiments import EXPERIMENTS  # noqa: E402
from ssl_harness.options.settings import Settings  # noqa: E402
from ssl_harness.work import edits  # noqa: E402

PATH = ROOT / "ssl_harness/work/shipped.json"


def description():
    files = edits.our_files(ROOT / "evaluate.py")
    sources = {name: path.read_bytes() for name, path in files.items()}
    hashes = {name: edits._hash(ast.parse(source)) for name, source in sources.items()}
    return {
        "files": hashes,
        "by_bytes": {edits.hash_of_bytes(sources[name]): hashes[name] for name in files},
        "start": edits.hash_of_start(ROOT / "evaluate.py"),
        "methods": sorted({method.name for row in EXPERIMENTS.values() for method in row.methods}),
        "settings": " ".join(entry.name for entry in fields(Settings)),
    }


if __name__ == "__main__":
    gate = [sys.executable, "-m", "pytest", "-qm", "slow", "-k", "gives_the_recorded_rows"]
    if "--unchecked" not in sys.argv and subprocess.run(gate, cwd=ROOT).returncode:
        sys.exit("The code no longer computes what is on record, so the file stays as it was.")
    PATH.write_text(json.dumps(description(), indent=1) + "\n", "utf-8")
