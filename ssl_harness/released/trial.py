"""A job in miniature, which shows what the code computes, however it is written.

The trial runs the real functions of evaluate.py for a few steps, on tiny networks and images, and
boils each stage down to a few numbers. It runs in float64, so that another machine or a rearranged
formula moves those numbers by far less than any real change does.

Stores hold these numbers. Changing the trial's sizes would therefore orphan their work.
"""

import io
import random
import sys
import warnings
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

import csghmc

from .. import whitening
from ..data.images import Images
from ..errors import raise_if_out_of_memory
from ..networks import Encoder, build_encoder
from ..options.methods import RULES
from ..options.presets import TABLE_2
from ..randomness import generator_for, seeded
from ..work._findings import Findings
from ..work.jobs import Inputs, Job
from ..work.lab import Lab
from ..work.specs import Finetuning, Logits, Member, Neighbours, Pretraining, Probe, key
from ..work.store import Payload, Store
from ..work.stored import views_for

Numbers = dict[str, list[float] | str]  # what one stage computed, under a few names
Experiment = Callable[[Lab, Job], Findings]
CPU = torch.device("cpu")


def tiny_inputs(weights: bool) -> Inputs:
    """Noise with arbitrary labels, so that fine-tuning soon overfits and must pick an epoch."""

    def images(name: str, n: int) -> Images:
        generator = generator_for("trial", name)
        pixels = torch.randint(160, (n, 8, 8, 3), generator=generator)
        pixels += torch.randint(96, (n, 1, 1, 3), generator=generator)
        return Images(name, name, pixels.byte(), torch.arange(n) % 3, "abc")

    train, ood = images("train", 84), replace(images("ood", 100), labels=None)
    start = "trial" if weights else ""
    return Inputs(train, images("test", 250), train, (ood,), start, images("unseen", 40))


def shrink(job: Job) -> Job:
    """Tiny sizes, with the job's own rates, temperatures and switches.

    Rates are capped, because a run that diverges would magnify rounding errors.
    """
    s = job.settings
    sizes: dict[str, Any] = {"hidden": 12, "output": 6, "fold_width": 16, "min_steps": 3}
    sizes |= {"batch_size": 16, "epochs": 2, "cycle_epochs": 1, "samples": min(s.samples, 2)}
    sizes |= {"fold_batch_size": 8, "fold_epochs": 1, "labels": (0.5,), "precision": "float32"}
    sizes |= {"finetune_batch_size": 12, "finetune_epochs": 4, "finetune_lr": 0.25}
    sizes |= {"probe_batch_size": 20, "probe_epochs": 2}
    rates = "lr", "sgd_lr", "snap_lr", "simclr_lr", "fold_lr", "probe_lr"
    sizes |= {name: min(getattr(s, name), 0.25) for name in rates}
    return replace(job, seed=7, settings=replace(s, **sizes), folds=min(job.folds, 5))


def tiny_encoder(name: str, *_: Any) -> Encoder:
    """Five narrow layers, named as the real encoder's are, so that an edit can find them."""
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    for i in range(5):
        conv = nn.Conv2d(8, 8, 1, bias=False) if i else nn.Conv2d(3, 8, 4, 4, bias=False)
        block = conv, nn.BatchNorm2d(8), nn.ReLU()
        if not name.startswith("resnet"):
            layers.update(zip((f"conv{i}", f"bn{i}", f"relu{i}"), block, strict=True))
        elif i == 0:
            layers.update(zip(("conv1", "bn1", "relu"), block, strict=True))
        else:
            layers[f"layer{i}"] = nn.Sequential(*block)
    return Encoder(layers, 8)


def summary(values: Iterable[Any]) -> list[float]:
    """The length of all the values as one vector, and a weighted sum that notices their order.

    asinh keeps a few large values from drowning the rest.
    """
    tensors = [torch.as_tensor(value).detach().flatten() for value in values]
    flat = torch.cat([tensor for tensor in tensors if tensor.is_floating_point()]).asinh()
    if not (length := flat.norm()).isfinite():
        raise ValueError("the trial has diverged")
    weights = torch.arange(len(flat)).cos()
    return [length.item(), (2 * length + flat @ weights / weights.norm()).item()]


def lifelike(spec: Logits, n: int, classes: int) -> Tensor:
    """Logits that are roughly calibrated, and of every confidence, for the metrics to work on.

    A tiny classifier is always unsure, and then the number of ECE's bins would not show.
    """
    generator = generator_for("logits", spec.images, spec.classifier.member.cycle)
    truth = torch.eye(classes)[torch.arange(n) % classes]
    return 1.5 * torch.randn(n, classes, generator=generator) + 1.5**2 * truth


class Recorder(Store):
    """A store in memory, which notes what the first unit of work of each kind computes."""

    def __init__(self, stages: dict[str, Numbers]) -> None:
        super().__init__(Path("trial"))
        self.stages, self.results = stages, dict[object, Payload]()
        self.encoders: dict[Member, dict[str, Tensor]] = {}
        self.last_epoch: list[Tensor] = []

    def once(self, spec: object, compute: Callable[[], Payload]) -> Payload:
        if spec not in self.results:
            self.results[spec] = compute()
            stage, observed = self.observe(spec, self.results[spec])
            numbers = {name: summary(values) for name, values in observed.items()}
            self.stages[stage] = numbers | self.stages.get(stage, {})
            if isinstance(spec, Logits):
                self.results[spec]["logits"] += lifelike(spec, *self.results[spec]["logits"].shape)
        return self.results[spec]

    def observe(self, spec: object, result: Payload) -> tuple[str, dict[str, Iterable[Any]]]:
        if isinstance(spec, Pretraining):
            weights = [value for m in spec.members() for value in self.encoders[m].values()]
            losses = [result["loss"], 1.0]  # Random has none
            return "pretraining", {f"losses {spec.restart}": losses, f"end {spec.restart}": weights}
        if isinstance(spec, Finetuning):
            return "finetuning", {"best": result["model"].values(), "last": self.last_epoch}
        if isinstance(spec, Probe):
            return "probe", {"head": result["head"].values()}
        if isinstance(spec, Logits):
            return "logits", {type(spec.classifier).__name__: [result["logits"]]}
        if isinstance(spec, Neighbours):
            return "neighbours", result
        return "distances", {key(sorted(result)): [result[name] for name in sorted(result)]}

    def end_epoch(self, spec: object, content: Payload, epochs_done: float) -> None:
        self.last_epoch = list(content["model"].values())

    def resume(self, spec: object) -> None:
        return None

    def save_encoder(self, member: Member, state: dict[str, Tensor]) -> None:
        self.encoders[member] = {name: value.clone() for name, value in state.items()}

    def load_encoder(self, member: Member) -> dict[str, Tensor]:
        return self.encoders[member]


class Float64(TorchFunctionMode):
    """Where code asks for float32, it gets float64."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args = [torch.float64 if value is torch.float32 else value for value in args]
        if kwargs and kwargs.get("dtype") is torch.float32:
            kwargs = kwargs | {"dtype": torch.float64}
        return (Tensor.double if func is Tensor.float else func)(*args, **(kwargs or {}))


@contextmanager
def in_private() -> Iterator[None]:
    """Seeded, silent and in float64, and with no trace left.

    An error only ends the block, and a `breakpoint()` is passed over: the real run will meet both.
    """
    before = torch.get_default_dtype(), random.getstate(), np.random.get_state(), sys.breakpointhook
    torch.set_default_dtype(torch.float64)
    random.seed(0)
    np.random.seed(0)
    sys.breakpointhook = lambda *_, **__: None
    try:
        with (
            redirect_stdout(io.StringIO()),
            redirect_stderr(io.StringIO()),
            warnings.catch_warnings(action="ignore"),
            seeded(CPU, "trial"),
            Float64(),
        ):
            yield
    except Exception as error:
        raise_if_out_of_memory(error)
    finally:
        torch.set_default_dtype(before[0])
        random.setstate(before[1])
        np.random.set_state(before[2])
        sys.breakpointhook = before[3]


def try_job(experiment: Experiment, job: Job) -> dict[str, Numbers]:
    """The numbers of each stage. If the code fails at this size, "results" is among the missing."""
    stages: dict[str, Numbers] = {}
    with in_private():
        tiny = shrink(job)
        lab = Lab(
            Recorder(stages), CPU, tiny_encoder(tiny.runs[0].encoder).state_dict(), tiny_encoder
        )
        scores = defaultdict(list)
        for row in experiment(lab, tiny).rows:
            scores[row["metric"]].append(float(row["value"]))
        stages["results"] = {metric: summary(values)[1:] for metric, values in scores.items()}
        if not job.settings.finetune_lr:
            stages["results"]["Table 2"] = summary(TABLE_2.values())
    if (run := shrink(job).runs[0]).epochs and "pretraining" in stages:
        for extra in (try_views, try_rule):  # what a few steps could miss
            with in_private():
                stages["pretraining"][extra.__name__] = extra(run, job)
    return stages


def try_views(run: Pretraining, job: Job) -> list[float]:
    """A thousand views, enough to show a small change in the odds of an augmentation."""
    tiles = 1 if run.view_scale == 1 else 3  # a tiny image has no smaller view
    pixels = job.inputs.train.x.repeat(6, tiles, tiles, 1)
    views = views_for(replace(run, batch_size=len(pixels), min_steps=1), pixels, None, CPU)
    return summary(next(iter(views)))


class Bowl(nn.Module):
    """The smallest objective: its gradient is large at first, and small in the end."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.ParameterList([torch.full((2, 2), 40.0)])

    def loss(self, x1: Tensor, x2: Tensor) -> Tensor:
        return (self.encoder[0] - x1).square().mean()

    def after_step(self) -> None:
        pass


def try_rule(run: Pretraining, job: Job) -> list[float]:
    """The update rule by itself, through two cycles of 100 steps: the first, and a late one."""
    model, losses = Bowl(), list[Tensor]()
    sampler = RULES[run.rule].build(list(model.parameters()), run, 1000, 100)
    for start in (0, 10**6):
        sampler.param_groups[0]["step"] = start
        for _ in csghmc.sample(model, sampler, torch.randn(100, 2, 2), 100, start, losses.append):
            losses.append(model.encoder[0].square().sum())
    return summary([torch.stack(losses).log()])


def try_encoder(name: str, widths: tuple[int, ...], size: int, whitened: bool = False) -> Numbers:
    """The real encoder's first outputs and gradient, or nothing if it fails."""
    with in_private():
        encoder = build_encoder(name, widths, size)
        if whitened:
            whitening.whiten(encoder, torch.randint(256, (20, size, size, 3)))
        images = torch.randn(4, 3, size, size, requires_grad=True)
        layers = [(name, weight.requires_grad) for name, weight in encoder.named_parameters()]
        outputs = [encoder.requires_grad_(False)(images)]
        outputs += torch.autograd.grad(outputs[0].square().mean() + images.mean(), images)
        outputs += [encoder.eval()(images.detach())]
        return {"encoder": summary(outputs), "layers": key([layers, [*encoder.state_dict()]])}
    return {}
