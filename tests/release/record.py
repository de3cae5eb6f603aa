"""Record what a release offers and stores, for test_promises.py.

Run it in a checkout of the release, which then provides the code:

    python PATH/TO/record.py VERSION

It writes names-VERSION.txt and store-VERSION.zip beside itself. 1.0 is eff8f8a, and 1.2 is 94e946b.
"""

import ast
import importlib
import inspect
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


def parameters(function):
    """Each parameter's name, with its default where that is a plain value."""
    for entry in inspect.signature(function).parameters.values():
        plain = isinstance(entry.default, int | float | str | tuple | None)
        yield entry.name + (f"={entry.default!r}".replace(" ", "") if plain else "")


def defined_in(body):
    for node in body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
            if isinstance(node, ast.ClassDef):
                methods = [child for child in node.body if isinstance(child, ast.FunctionDef)]
                yield from (f"{node.name}.{m.name}" for m in methods if m.name != "__init__")
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            yield from (name.id for name in ast.walk(target) if isinstance(name, ast.Name))


def names():
    files = [*Path().glob("*.py"), *Path().glob("ssl_harness/**/[a-z]*.py")]
    for path in sorted(file for file in files if "released" not in file.parts):
        module = ".".join(path.with_suffix("").parts)
        for name in defined_in(ast.parse(path.read_bytes()).body):
            value = importlib.import_module(module)
            for part in name.split("."):
                value = getattr(value, part)
            ours = inspect.isfunction(value) or inspect.isclass(value)
            ours = ours and not (inspect.isclass(value) and issubclass(value, BaseException | str))
            yield " ".join([f"{module}:{name}", *(parameters(value) if ours else [])])
    parser = importlib.import_module("ssl_harness.cli").build_parser()
    yield " ".join(flag for action in parser._actions for flag in action.option_strings)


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
    (HERE / f"names-{sys.argv[1]}.txt").write_text("\n".join(names()) + "\n", "utf-8")
    with tempfile.TemporaryDirectory() as folder:
        store(folder, sys.argv[1])
