"""Record the store of release 1.0 (eff8f8a) or 1.2 (94e946b), for test_stores.py.

Run it in a checkout of the release, which then provides the code:

    python PATH/TO/record_1_0.py VERSION
"""

import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np

HERE = Path(__file__).resolve().parent
FLAGS = (
    "--preset paper --device cpu --seeds 0 --data toy.npz --ood toy.npz --out out --folds 2 "
    "--encoder small --fold-encoder small --widths 4 8 --hidden 8 --output 4 --fold-width 8 "
    "--batch-size 8 --fold-batch-size 4 --epochs 3 --cycle-epochs 1 --samples 2 --fold-epochs 1 "
    "--lr 0.05 --tau 0.9 --fold-lr 0.02 --finetune-lr 0.05 --finetune-epochs 3 "
    "--finetune-batch-size 16 --probe-lr 0.1 --probe-epochs 2"
)
FINISHED = "p1 p2 --methods Random BYOL ParaSiam"
RELABELLED = "p1 --methods SimCLR+sgd", "p1 --methods BYOL --retrain"  # 1.2 gave these own labels
CUT_SHORT = {  # method -> its experiment, and the checkpoints that were written before Ctrl-C
    "BBYOL": ("p1", 2),
    "SnapBYOL": ("p1", 1),
    "CrossSiam": ("p2", 1),
    "BSimCLR": ("p1", 4),  # three of pre-training, and one of the first fine-tuning
}


def store(folder, version):
    """out/ is the store. whole.json holds the results of the same work, never interrupted."""
    import contextlib

    import torch

    import evaluate
    from ssl_harness.store import Store

    torch.set_num_threads(1)
    y = np.arange(60) % 3
    x = np.random.default_rng(0).integers(0, 200, (60, 8, 8, 3)) + 20 * y[:, None, None, None]
    hook = "checkpoint" if version == "1.0" else "end_epoch"
    after_an_epoch, left = getattr(Store, hook), [0]

    def interrupt(self, *arguments):
        after_an_epoch(self, *arguments)
        left[0] -= self.root.name == "out"
        if left[0] == 0:
            raise KeyboardInterrupt

    with contextlib.chdir(folder):
        x = x.astype(np.uint8)
        np.savez("toy.npz", x_train=x[:40], y_train=y[:40], x_test=x[40:], y_test=y[40:])
        evaluate.main(f"{FINISHED} {' '.join(CUT_SHORT)} {FLAGS}".split())
        shutil.copy("out/results.json", "whole.json")
        shutil.rmtree("out")
        evaluate.main(f"{FINISHED} {FLAGS}".split())
        for line in RELABELLED if version != "1.0" else ():
            evaluate.main(f"{line} {FLAGS}".split())
        setattr(Store, hook, interrupt)
        for method, (experiment, left[0]) in CUT_SHORT.items():
            with contextlib.suppress(SystemExit):
                evaluate.main(f"{experiment} --methods {method} {FLAGS}".split())
        for pictures in ("out/figures", "out/reports"):
            shutil.rmtree(pictures)
        Path("out/report.html").unlink(missing_ok=True)
    shutil.make_archive(HERE / f"store-{version}", "zip", folder)


if __name__ == "__main__":
    sys.path.insert(0, str(Path.cwd()))
    with tempfile.TemporaryDirectory() as folder:
        store(folder, sys.argv[1])
