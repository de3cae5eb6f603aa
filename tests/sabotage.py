"""Break the wiring on purpose, one edit at a time: python tests/sabotage.py [WORD].

Each edit is made in a copy of the code. The tests of the wiring must then fail, and the command
must see an edit. It takes a few minutes.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
MAIN, FINETUNING = "evaluate.py", "ssl_harness/finetuning.py"
EDITS = {  # name -> the file, what it says, and what it says instead
    "no EMA": ("csghmc.py", "        model.after_step()", "        # model.after_step()"),
    "no schedule for SGD": ("csghmc.py", 'cycle["step"] += 1', "pass"),
    "ParaSiam for CrossSiam": (MAIN, "crosssiam.CrossSiam(", "crosssiam.ParaSiam("),
    "T forced to 0": (MAIN, "run.momentum, run.temperature", "run.momentum, 0"),
    "the probe on other folds": (MAIN, "folds != number % k", "folds != (number + 1) % k"),
    "train and val swapped": (MAIN, '!= i], "val": x[folds ==', '== i], "val": x[folds !='),
    "AUROC inverted": (MAIN, "(inside), ood.entropy(outside)", "(outside), ood.entropy(inside)"),
    "gradients pile up": (
        "csghmc.py",
        "        sampler.zero_grad()\n        loss.backward()  #",
        "        loss.backward()  #",
    ),
    "the target is sampled": (
        "csghmc.py",
        "copy_of(model.encoder,",
        "copy_of(model.target[0] if hasattr(model, 'target') else model.encoder,",
    ),
    "one view twice": ("csghmc.py", "model.loss(x1, x2)  #", "model.loss(x1, x1)  #"),
    "noise all the time": (MAIN, "T, run.explore", "T, 0"),
    "n is the batch": (MAIN, "run, views.n, K)", "run, run.batch_size, K)"),
    "n counts the validation fold": (MAIN, "run, views.n, K)", "run, len(x), K)"),
    "no prior for EnsembleBYOL": (MAIN, "**2) if run.prior", "**2) * 0 if run.prior"),
    "the default tau": (MAIN, ", run.tau)", ")"),
    "the first sample probed": (
        "ssl_harness/work/extras.py",
        "(job, encoders[0], job",
        "(job, encoders[-1], job",
    ),
    "the earliest members": (MAIN, "each[:S]", "each[-S:]"),
    "all the labels": (MAIN, "finetune_options(share)", "finetune_options(1.0)"),
    "the first sample reseeded": (MAIN, "reseed(job, encoders[0],", "reseed(job, encoders[-1],"),
    "no new seeds": ("ssl_harness/work/extras.py", "member=number, ", "member=0, "),
    "the last epoch is kept": (FINETUNING, 'if loss <= best["loss"]', "if True"),
    "no Nesterov": (FINETUNING, "nesterov=True", "nesterov=False"),
    "averaged logits": (MAIN, "marginalize, each)", "marginalize, each.mean(0)[None])"),
    "FD of raw features": (MAIN, "F.normalize(embed_on(", "(embed_on("),
    "FD of the other network": (MAIN, "encoders[i], sets", "encoders[i - 1], sets"),
}
IS_EDITED = """
from pathlib import Path
from ssl_harness.work.edits import read_code
print(bool(read_code(Path("evaluate.py")).fingerprint))
"""


def verdicts(file, old, new):
    """Do the tests fail, and is it seen as an edit?"""
    with tempfile.TemporaryDirectory() as folder:
        skipped = shutil.ignore_patterns(".*", "runs", "__pycache__")
        copy = Path(shutil.copytree(ROOT, Path(folder, "copy"), ignore=skipped))
        source = (copy / file).read_text("utf-8")
        assert old in source, f"{file} no longer says {old!r}"
        (copy / file).write_text(source.replace(old, new), "utf-8")
        tests = [sys.executable, "-m", "pytest", "-x", "--tb=line", "tests/test_wiring.py"]
        tested = subprocess.run(tests, cwd=copy, capture_output=True)
        checked = subprocess.check_output([sys.executable, "-c", IS_EDITED], cwd=copy).split()
        return [
            tested.returncode == 1 and b"Assert" in tested.stdout,
            *(x == b"True" for x in checked),
        ]


if __name__ == "__main__":
    sound = not any(verdicts(MAIN, "", ""))
    print(f"With no edit, nothing fails: {sound}")
    for name, edit in EDITS.items():
        if all(word in name for word in sys.argv[1:]):
            found = verdicts(*edit)
            print("{:<32}tests: {!s:<7}seen as an edit: {}".format(name, *found), flush=True)
            sound &= all(found)
    sys.exit(not sound)
