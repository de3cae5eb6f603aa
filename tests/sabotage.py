"""Break the wiring on purpose, one edit at a time: python tests/sabotage.py [WORD].

Each edit is made in a copy of the code. The tests of the wiring must then fail, and the trial that
guards stored work must notice the edit. It takes a few minutes.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
METHODS, FINETUNING = "ssl_harness/options/methods.py", "ssl_harness/finetuning.py"
EDITS = {  # name -> the file, what it says, and what it says instead
    "no EMA": ("csghmc.py", "        model.after_step()", "        # model.after_step()"),
    "no schedule for SGD": ("csghmc.py", 'cycle["step"] += 1', "pass"),
    "ParaSiam for CrossSiam": (METHODS, "crosssiam.CrossSiam(", "crosssiam.ParaSiam("),
    "T forced to 0": (METHODS, "run.momentum, run.temperature", "run.momentum, 0"),
    "the probe on other folds": ("evaluate.py", "i = number % k", "i = (number + 1) % k"),
    "train and val swapped": ("evaluate.py", 'x_train, "val": x_val', 'x_val, "val": x_train'),
    "AUROC inverted": (
        "evaluate.py",
        "inside.entropy, outside.entropy",
        "outside.entropy, inside.entropy",
    ),
    "gradients pile up": (
        "csghmc.py",
        "        sampler.zero_grad()\n        loss.backward()  #",
        "        loss.backward()  #",
    ),
    "the target is sampled": (
        "csghmc.py",
        "deepcopy(model.encoder)",
        "deepcopy(model.target[0] if hasattr(model, 'target') else model.encoder)",
    ),
    "one view twice": ("csghmc.py", "model.loss(x1, x2)  #", "model.loss(x1, x1)  #"),
    "noise all the time": (METHODS, "run.temperature, run.explore", "run.temperature, 0"),
    "n is the batch": ("evaluate.py", "run, views.n, K", "run, run.batch_size, K"),
    "n counts the validation fold": ("ssl_harness/views.py", "n * seen // self.n_folds", "n"),
    "no prior for EnsembleBYOL": (METHODS, "1 / n if run.prior", "0 if run.prior"),
    "the default tau": (METHODS, "net.predictor, run.tau)", "net.predictor)"),
    "the first sample probed": ("evaluate.py", "probe(encoders[0]", "probe(encoders[-1]"),
    "the earliest members": ("evaluate.py", "logits[:size]", "logits[-size:]"),
    "all the labels": ("evaluate.py", "train.y, share)", "train.y, 1.0)"),
    "the last epoch is kept": (FINETUNING, 'if loss <= best["loss"]', "if True"),
    "no Nesterov": (FINETUNING, "nesterov=True", "nesterov=False"),
    "averaged logits": ("evaluate.py", "marginalize(logits)", "marginalize(logits.mean(0)[None])"),
    "FD of raw features": (
        "evaluate.py",
        "F.normalize(embed(encoder, x), dim=1)",
        "embed(encoder, x)",
    ),
    "FD of the other network": ("evaluate.py", "measure, encoders[i]", "measure, encoders[i - 1]"),
}
TRIALS = """
import json, sys
sys.path.insert(0, "tests/release")
from trials import EXPERIMENTS, RELEASED, trial
from ssl_harness.released.versions import agree
methods = {method.name: method for entry in EXPERIMENTS.values() for method in entry.methods}
for name, stages in json.loads(RELEASED.read_bytes())["methods"].items():
    now = trial(methods[name])
    assert "results" in now, "the trial itself fails"
    if not all(agree(now.get(stage, {}), numbers) for stage, numbers in stages.items()):
        sys.exit(3)
"""


def verdicts(file, old, new):
    """Do the tests fail, and does the trial notice?"""
    with tempfile.TemporaryDirectory() as folder:
        skipped = shutil.ignore_patterns(".*", "runs", "__pycache__")
        copy = Path(shutil.copytree(ROOT, Path(folder, "copy"), ignore=skipped))
        source = (copy / file).read_text("utf-8")
        assert old in source, f"{file} no longer says {old!r}"
        (copy / file).write_text(source.replace(old, new), "utf-8")
        tests = [sys.executable, "-m", "pytest", "-x", "--tb=line", "tests/test_wiring.py"]
        tested = subprocess.run(tests, cwd=copy, capture_output=True)
        tried = subprocess.run([sys.executable, "-c", TRIALS], cwd=copy)
        return tested.returncode == 1 and b"Assert" in tested.stdout, tried.returncode == 3


if __name__ == "__main__":
    sound = verdicts("evaluate.py", "", "") == (False, False)
    print(f"With no edit, the tests pass and the trial agrees: {sound}")
    for name, edit in EDITS.items():
        if all(word in name for word in sys.argv[1:]):
            failed, noticed = verdicts(*edit)
            print(f"{name:<32}tests fail: {failed!s:<7}trial notices: {noticed}", flush=True)
            sound &= failed and noticed
    sys.exit(not sound)
