"""Record release 1.3 in store-1.3.zip. Run it in a checkout of a372e11, which provides the code.

out/ is a store of photos/, and whole.json holds the rows of the same work, never interrupted.
keys.json has the keys of every preset and experiment, and rows.json the tiny rows of each
experiment.
"""

import contextlib
import json
import shutil
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from PIL import Image

HERE = Path(__file__).resolve().parent
sys.path[:0] = [str(Path.cwd()), str(HERE.parent)]

from helpers import TINY, write_npz  # noqa: E402

import evaluate  # noqa: E402
import simclr  # noqa: E402
from ssl_harness import build_encoder, load_model  # noqa: E402
from ssl_harness.options.cli import parse  # noqa: E402
from ssl_harness.options.experiments import EXPERIMENTS  # noqa: E402
from ssl_harness.work.plan import make_plan  # noqa: E402
from ssl_harness.work.specs import Finetuning, key  # noqa: E402
from ssl_harness.work.store import Store  # noqa: E402

FLAGS = (
    "--preset quick-cpu --device cpu --data photos --ood odd.npz --out out --image-size 12 "
    "--widths 6 8 --hidden 8 --output 4 --fold-width 8 --batch-size 8 --fold-batch-size 4 "
    "--min-steps 3 --epochs 3 --cycle-epochs 1 --samples 2 --fold-epochs 1 --lr 0.05 "
    "--fold-lr 0.02 --finetune-rates 0.01 0.1 --finetune-epochs 2 --finetune-batch-size 16 "
    "--probe-epochs 2 --probe-labels 0.5"
)
FINISHED = "p1 p2 p2-leakage --methods Random BYOL ParaSiam"
# A method, its experiment, and the epochs before Ctrl-C. The last stops in its fine-tuning.
CUT_SHORT = {"BBYOL": ("p1", 2), "CrossSiam": ("p2", 1), "BYOL+cyclic": ("p1", 4)}
PRESETS = "paper", "quick-gpu", "speedrun", "quick-cpu", "long", "study"


def run(line, flags=FLAGS):
    evaluate.main(f"{line} {flags}".split())
    return json.loads(Path("out/results.json").read_bytes())["rows"]


def doubled():
    loss = simclr.nt_xent
    return patch.object(simclr, "nt_xent", lambda *given: 2 * loss(*given))


def write_store():
    random = np.random.default_rng(0)
    for i in range(51):
        folder = Path("photos", ["cat", "dög", "eel"][i % 3])
        folder.mkdir(parents=True, exist_ok=True)
        pixels = random.integers(0, 200, (14 + i % 4, 16, 3)) + 20 * (i % 3)
        Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{i}.png")
    whole = run(f"{FINISHED} SnapBYOL {' '.join(CUT_SHORT)}")
    shutil.rmtree("out")
    run(FINISHED)
    with patch.object(torch.optim.SGD, "step", lambda *_: None):  # an edit that 1.3 cannot see
        run("p1 --methods SnapBYOL")
    run("p1 --methods SnapBYOL --retrain")
    with doubled():
        whole += [row for row in run("p1 --methods BSimCLR SimCLR+sgd") if "Sim" in row["method"]]
    run("p1 --methods SimCLR+sgd --adopt")  # so the edit's work stands for the unedited code's
    Path("whole.json").write_text(json.dumps(whole), "utf-8")

    end_epoch, left = Store.end_epoch, [0]

    def interrupt(*arguments):
        end_epoch(*arguments)
        left[0] -= 1
        if left[0] == 0:
            raise KeyboardInterrupt

    for method, (experiment, left[0]) in CUT_SHORT.items():
        with patch.object(Store, "end_epoch", interrupt), contextlib.suppress(SystemExit):
            run(f"{experiment} --methods {method}")
    found = load_model("out/model.pt").predict("photos")
    answers = {name: getattr(found, name).tolist() for name in ("log_probs", "distance")}
    Path("answers.json").write_text(json.dumps(answers), "utf-8")
    for pictures in "out/figures", "out/reports":
        shutil.rmtree(pictures)
    Path("out/report.html").unlink()


def keys(preset, experiment):
    """One hash of the group, and of each job's pre-trainings, members and fine-tunings."""
    plan = make_plan(parse([experiment, "--preset", preset, "--device", "cpu", "--dry-run"]))
    found = [plan.group]
    for job in plan.jobs:
        tuned = [spec for spec in job.classifiers() if isinstance(spec, Finetuning)]
        found += map(key, [*job.runs, *job.members, *tuned])
    return key(found)


def tiny_rows(experiment):
    flags = f"{TINY} --data toy.npz --ood odd.npz --out out --fold-lr 0.02 --lr 0.05"
    flags += " --weights weights.pt" * EXPERIMENTS[experiment].imagenet_weights
    rows = run(experiment, flags)
    shutil.rmtree("out")
    return rows


if __name__ == "__main__":
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        with contextlib.chdir(folder):
            write_npz("toy.npz"), write_npz("odd.npz", seed=1)
            torch.manual_seed(0)
            torch.save(build_encoder("small", (4, 8)).state_dict(), "weights.pt")
            found = {f"{p} {e}": keys(p, e) for p in PRESETS for e in EXPERIMENTS}
            Path("keys.json").write_text(json.dumps(found, indent=1), "utf-8")
            rows = {name: tiny_rows(name) for name in EXPERIMENTS}
            Path("rows.json").write_text(json.dumps(rows), "utf-8")
            write_store()
        shutil.make_archive(HERE / "store-1.3", "zip", folder)
