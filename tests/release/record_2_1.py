"""Record release 2.1 in store-2.1.zip. Run it in a checkout of 151b59a, which provides the code.

out/ is a store of toy.npz, and whole.json holds the rows of the same work, never interrupted.
answers.json is what out/model.pt says of the test images. tuned/ is a second store, whose exported
model is a fine-tuned one.
"""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
FLAGS = (
    "--preset quick-cpu --device cpu --data toy.npz --ood odd.npz --out out --image-size 8 "
    "--widths 6 8 --hidden 8 --output 4 --fold-width 8 --batch-size 8 --fold-batch-size 4 "
    "--min-steps 3 --epochs 3 --cycle-epochs 1 --samples 2 --fold-epochs 1 --lr 0.05 "
    "--fold-lr 0.02 --finetune-rates 0.01 0.1 --finetune-epochs 2 --finetune-batch-size 16 "
    "--probe-epochs 2 --probe-labels 0.5 --jobs 1"
)
FINISHED = "p1 p2 p2-leakage --methods Random BYOL ParaSiam"
CUT_SHORT = {  # a command, and the epochs before Ctrl-C
    "p1 --methods BBYOL": 2,
    "p2 --methods CrossSiam": 1,
    "p1 --methods BYOL+cyclic": 4,  # it stops in its fine-tuning
    "p1 --methods BSimCLR --retrain": 1,
}
TUNED = "--out tuned --data many.npz --finetune-epochs 10 --finetune-rates 0.1"
# The edit is an objective with a setting of its own: a file, a line in it, and what goes below.
EDIT = (
    (
        "ssl_harness/options/settings.py",
        "# Yours go here",
        '    warmth: float = setting(0.3, US, "")',
    ),
    (
        "evaluate.py",
        "OBJECTIVES = {",
        '    "Warm": Objective(lambda nets, run: simclr.SimCLR(*nets[0][:2], run.warmth)),',
    ),
)
EDITED, EDITED_AND_CUT_SHORT = "p1 --methods Warm+sgd --warmth 0.7", "p1 --methods Warm+cyclic"
# The command, whose figures are empty. Its first word is the number of epochs before a Ctrl-C.
COMMAND = """
import sys, torch, evaluate
from ssl_harness import logistic
from ssl_harness.report import figures
from ssl_harness.work import edits
from ssl_harness.work.store import Checkpoint
torch.set_num_threads(1)
edits.is_program = lambda *_: False
figures.render = lambda *_: {"png": b"", "pdf": b""}
if "tuned" in sys.argv:
    logistic.VARIANCES = [1e-3]  # so that the frozen encoders lose
hold, epochs = Checkpoint.hold, []
def hold_and_stop(checkpoint, state):
    epochs.append(hold(checkpoint, state))
    if len(epochs) == int(sys.argv[1]):
        raise KeyboardInterrupt
Checkpoint.hold = hold_and_stop
evaluate.main(sys.argv[2:])
"""


def run(code, line, flags=FLAGS, stop_after=0):
    words = [sys.executable, "-c", COMMAND, str(stop_after), *f"{line} {flags}".split()]
    status = subprocess.run(words, env=os.environ | {"PYTHONPATH": str(code)}).returncode
    assert status == (130 if stop_after else 0)
    return json.loads(Path("out/results.json").read_bytes())["rows"]


def write_store(release, edited):
    from ssl_harness import load_model

    whole = run(release, f"{FINISHED} SnapBYOL BBYOL CrossSiam BYOL+cyclic BSimCLR")
    whole += run(edited, EDITED_AND_CUT_SHORT) + run(edited, EDITED)
    Path("whole.json").write_text(json.dumps(whole), "utf-8")
    shutil.rmtree("out")

    run(edited, EDITED)
    run(release, "p1 --methods SnapBYOL BSimCLR")
    run(release, "p1 --methods SnapBYOL --retrain")
    run(release, FINISHED)
    run(edited, EDITED_AND_CUT_SHORT, stop_after=2)
    for line, epochs in CUT_SHORT.items():
        run(release, line, stop_after=epochs)
    found = load_model("out/model.pt").predict("toy.npz")
    answers = {name: getattr(found, name).tolist() for name in ("log_probs", "distance")}
    Path("answers.json").write_text(json.dumps(answers), "utf-8")

    run(release, "p1 --methods BBYOL", f"{FLAGS} {TUNED}")
    run(release, "p1 --methods Random --tau 0.5", f"{FLAGS} {TUNED}")  # the first moves to reports/
    assert load_model("tuned/reports/0001/model.pt").method.endswith("fine-tuned")
    for page in Path().glob("**/report.html"):
        page.unlink()


def main():
    release = Path.cwd()
    sys.path[:0] = [str(release), str(release / "tests")]
    os.environ["ONEDNN_MAX_CPU_ISA"] = "AVX2"  # so that --precision auto is float32 on any CPU
    from helpers import write_npz

    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as edited:
        shutil.copytree(release, edited, dirs_exist_ok=True, ignore=shutil.ignore_patterns(".*"))
        for file, above, line in EDIT:
            before, _, after = Path(edited, file).read_text("utf-8").partition(above)
            after = after.replace("\n", f"\n{line}\n", 1)
            Path(edited, file).write_text(before + above + after, "utf-8")
        with contextlib.chdir(folder):
            write_npz("toy.npz")
            write_npz("odd.npz", seed=1)
            write_npz("many.npz", n=120)
            write_store(release, edited)
        shutil.make_archive(HERE / "store-2.1", "zip", folder)


if __name__ == "__main__":
    main()
