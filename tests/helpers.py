"""Tiny data and tiny settings, and what several tests do with them."""

import ast
import shutil
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import byol
import csghmc
import evaluate
from ssl_harness.data.images import Images
from ssl_harness.data.sources import Sources
from ssl_harness.options import cli
from ssl_harness.options.methods import Wiring
from ssl_harness.options.presets import PRESETS, resolve_settings
from ssl_harness.precision import LossScaler, autocast_dtype
from ssl_harness.work import edits
from ssl_harness.work.edits import Code
from ssl_harness.work.jobs import Job, pretrainings
from ssl_harness.work.plan import Plan
from ssl_harness.work.specs import Pretraining, key

WIRING = Wiring(evaluate.OBJECTIVES, evaluate.RULES, evaluate.AUGMENTATIONS)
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


def parse(words):
    return cli.parse([*map(str, words)], WIRING)


def plan_of(words):
    return Plan(parse(words), Code(ROOT / "evaluate.py", "", {}))


def make_job(method, n=48, size=8, folds=2, preset=None, **changes):
    """A job at the tiny settings, or at a preset's. It has no store."""
    overrides = ({} if preset else parse(TINY.split()).overrides) | changes
    settings, _ = resolve_settings(PRESETS[preset or "quick-cpu"], None, overrides)
    x, y = map(torch.from_numpy, pictures(n, size))
    images = Images("toy", "toy", x, y, ["a", "b", "c"], [str(i) for i in range(n)])
    k = folds if WIRING.has_folds(method) else 1
    start = Pretraining(seed=0, encoder="", images="toy", folds=k)
    runs = pretrainings(method, settings, WIRING, start, False)
    given = dict.fromkeys(("train", "test", "unlabelled"), images)
    return Job(experiment="p1", method=method, settings=settings, runs=runs, device=CPU, **given)


class Chain:
    """A job's pre-training as evaluate.py sets it up, to be taken a few steps at a time."""

    def __init__(self, job, device=CPU):
        self.device, folds = device, torch.arange(len(job.train)) % job.folds
        with patch.multiple(evaluate, sample_or_load=self.sample, deal=lambda _: folds):
            evaluate.pretrain(replace(job, device=device), job.runs[0])

    def sample(self, job, run, model, sampler, views, K):
        self.model, self.sampler, self.views, self.K, self.done = model, sampler, views, K, 0
        self.encoder = model.encoder[0] if run.folds > 1 else model.encoder
        self.scaler = LossScaler(sampler, self.device, autocast_dtype(self.device, run.precision))

    def train(self, views=None):
        """Returns the losses. By default it takes the first step."""
        views, losses = views or [next(iter(self.views))], []

        def watch(loss):
            losses.append(loss.detach())
            self.scaler.attach(loss)

        for _ in csghmc.sample(self.model, self.sampler, views, self.K, self.done, watch):
            pass
        self.done += len(losses)
        return torch.stack(losses)


def flat(module):
    return torch.cat([p.detach().cpu().flatten() for p in module.parameters()])


def values(rows, **keys):
    return [row["value"] for row in rows if all(row.get(k) == v for k, v in keys.items())]


def ctrl_c():
    raise KeyboardInterrupt


def steps_taken(monkeypatch, stop_at=None, stop=ctrl_c):
    """A list that grows with each step of any kind of training. Ctrl-C comes after `stop_at`."""
    steps, backward = [], torch.Tensor.backward

    def counted(loss, **options):
        steps.append(loss.item())
        if len(steps) - 1 == stop_at:
            stop()
        backward(loss, **options)

    monkeypatch.setattr(torch.Tensor, "backward", counted)
    return steps


def fine_tunings(monkeypatch):
    """A list that gets each classifier that evaluate.py fine-tunes."""
    found, finetune = [], evaluate.finetune

    def noted(*given, **named):
        found.append(finetune(*given, **named))
        return found[-1]

    monkeypatch.setattr(evaluate, "finetune", noted)
    return found


def linear_byol():
    """Its target differs from its online network."""
    model = byol.BYOL(nn.Linear(4, 6), nn.Linear(6, 3), nn.Linear(3, 3))
    nn.init.normal_(model.target[0].weight)
    return model


def normed_byol():
    encoder = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6))
    return byol.BYOL(encoder, nn.Linear(6, 3), nn.Linear(3, 3), tau=0.5)


def cos(a, b):
    return a @ b / (a.norm() * b.norm())


def assert_same_value_and_gradient(fast, slow, inputs):
    assert fast.item() == pytest.approx(slow.item(), rel=1e-4, abs=1e-5), "the value is wrong"
    gradients = torch.autograd.grad(fast, inputs), torch.autograd.grad(slow, inputs)
    for a, b in zip(*gradients, strict=True):
        assert torch.allclose(a, b, atol=1e-4), "the gradient is wrong"


def imports(path):
    nodes = list(ast.walk(ast.parse(path.read_bytes())))
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and not node.level]
    return {name.split(".")[0] for name in names} - sys.stdlib_module_names


@contextmanager
def edited(*change, name="an edit", file="byol.py"):
    """A patch, which counts as the edit `name` of a file. That is far quicker than a real one."""
    with pytest.MonkeyPatch.context() as patches:
        code = Code(ROOT / "evaluate.py", key(name)[:8], {file: name.encode()}, (file,))
        patches.setattr(edits, "read_code", lambda *_: code)
        if change:
            patches.setattr(*change)
        yield


def scaled(module, name, factor):
    """The change that multiplies a function's result."""
    function = getattr(module, name)
    return module, name, lambda *given, **named: factor * function(*given, **named)


class Copy:
    """A copy of our files, to edit, and to run as a user would. It draws no figures."""

    def __init__(self, folder):
        self.folder = folder
        shutil.copytree(ROOT / "ssl_harness", folder / "ssl_harness")
        for path in ROOT.glob("*.py"):
            shutil.copy(path, folder)
        self.append("ssl_harness/report/figures.py", 'render = lambda *_: {"png": b""}')

    def replace(self, file, old, new):
        text = (self.folder / file).read_text("utf-8")
        assert old in text
        (self.folder / file).write_text(text.replace(old, new, 1), "utf-8")

    def insert_below(self, file, start_of_line, new):
        text = (self.folder / file).read_text("utf-8")
        line = next(line for line in text.splitlines() if line.strip().startswith(start_of_line))
        self.replace(file, f"{line}\n", f"{line}\n{new}\n")

    def append(self, file, text):
        with open(self.folder / file, "a", encoding="utf-8") as opened:
            opened.write(f"{text}\n")

    def __call__(self, *words, script="evaluate.py", status=0, cwd=None):
        """Returns all that the command prints."""
        words = [sys.executable, self.folder / script, *map(str, words)]
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "encoding": "utf-8"}
        done = subprocess.run(words, cwd=cwd or self.folder, timeout=200, **streams)
        assert done.returncode == status, done.stdout
        return done.stdout


def scenes(n, size=48):
    """Smooth random pictures, as floats: [n, size, size, 3]."""
    x = torch.nn.functional.interpolate(torch.rand(n, 3, 5, 5), size, mode="bicubic")
    return 40 + 170 * x.permute(0, 2, 3, 1).clamp(0, 1)
