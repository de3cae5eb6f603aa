"""Tiny data and tiny settings, for the tests of the harness."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image

from evaluate import assemble
from ssl_harness.data.images import Images
from ssl_harness.data.sources import Sources
from ssl_harness.options.cli import parse
from ssl_harness.options.presets import resolve_settings
from ssl_harness.work.jobs import Inputs, Job
from ssl_harness.work.pretrain import Loop
from ssl_harness.work.training import Lab

ROOT = Path(__file__).resolve().parents[1]
CPU = torch.device("cpu")
TINY = (
    "--image-size 8 --widths 4 8 --hidden 8 --output 4 --fold-width 8 --batch-size 16 "
    "--fold-batch-size 16 --min-steps 3 --epochs 2 --cycle-epochs 1 --samples 2 --fold-epochs 1 "
    "--finetune-epochs 1 --probe-epochs 2 --device cpu --quick"
)


def pictures(n, size=8, classes=3, seed=0):
    """Noise whose brightness tells the class: uint8 [n, size, size, 3], and the labels."""
    y = np.arange(n) % classes
    noise = np.random.default_rng(seed).integers(0, 100, (n, size, size, 3))
    return (noise + (150 * y // classes)[:, None, None, None]).astype(np.uint8), y


def write_npz(path, n=48, seed=0, **more):
    x, y = pictures(n + 12, seed=seed)
    np.savez(path, **{"x_train": x[:n], "y_train": y[:n], "x_test": x[n:], "y_test": y[n:]} | more)
    return path


def write_folder(root, names, size=8):
    """A different picture at each relative path. Returns them by path."""
    written = dict(zip(names, pictures(len(names), size)[0], strict=True))
    for name, pixels in written.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(root / name, "PNG")
    return written


def load(path, size=8):
    """A local source as --data reads it: train, test, and what the user is told."""
    sources = Sources(Path("unused"))
    return *sources.labelled(str(path), size, 0), "\n".join(sources.notes)


def make_job(method, n=48, size=8, folds=2, preset=None, **changes):
    """A job at the tiny settings, or at a preset's."""
    overrides = ({} if preset else parse(TINY.split()).overrides) | changes
    settings, _ = resolve_settings(preset or "quick-cpu", None, overrides)
    x, y = map(torch.from_numpy, pictures(n, size))
    images = Images("toy", "toy", x, y, ["a", "b", "c"], [str(i) for i in range(n)])
    k = folds if method.cross_validated else 1
    return Job("p1", method, 0, settings, Inputs(images, images, images), k)


def make_loop(job, device=CPU):
    pixels = job.inputs.train.pixels
    folds = torch.arange(len(pixels)) % job.folds
    return Loop(Lab(None, device), job.runs[0], pixels, assemble, folds)


def train_epoch(loop):
    return torch.stack([loop.step(step, *views) for step, views in enumerate(loop.views(0))])


def flat(module):
    return torch.cat([p.detach().cpu().flatten() for p in module.parameters()])


def values(rows, **keys):
    return [row["value"] for row in rows if all(row.get(k) == v for k, v in keys.items())]


def steps_taken(monkeypatch):
    """A list that grows with each step of any optimiser, in any kind of training."""
    steps, backward = [], torch.Tensor.backward

    def counted(loss):
        if loss.dtype != torch.float64:
            steps.append(loss.item())
        backward(loss)

    monkeypatch.setattr(torch.Tensor, "backward", counted)
    return steps
