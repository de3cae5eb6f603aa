"""Release 1.0's `ssl_harness.downstream`, whose functions take specs, on today's machinery."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import finetuning, prediction, probing
from ..augment import Augmenter
from ..data.images import Images
from ..device import DeviceImages
from ..finetuning import cosine
from ..health import COLLAPSED, spread  # noqa: F401
from ..networks import Encoder, build_encoder
from ..precision import autocast_dtype
from ..randomness import batches, epoch_shape, generator_for, seed_for
from ..whitening import freeze_if_whitened
from ..work._findings import Findings
from ..work.jobs import Job
from ..work.lab import Lab
from ..work.specs import Finetuning, Logits, Member, Probe
from ..work.store import Payload
from ..work.stored import settings_of
from .leftovers import Stepper


def finetune_once(
    lab: Lab, spec: Finetuning, name: str, encoder: nn.Module, x: Tensor, y: Tensor
) -> Payload:
    """The best epoch of a fine-tuning, which goes on from its last checkpoint."""

    def compute() -> Payload:
        state = lab.store.resume(spec) or {}

        def save(latest: Payload) -> None:
            lab.store.end_epoch(spec, latest, latest["epochs"])
            state["best"] = latest["best"]

        more: Payload = {"device": lab.device, "name": name, "state": state, "save": save}
        finetuning.finetune(encoder, x, y, **settings_of(spec), **more)
        return state["best"]

    return lab.store.once(spec, compute)


def probe_once(lab: Lab, spec: Probe, encoder: nn.Module, x: Tensor, y: Tensor) -> Payload:
    def compute() -> Payload:
        state: Payload = {}
        more: Payload = {"device": lab.device, "save": state.update}
        probing.probe(encoder, x, y, **settings_of(spec), **more)
        return state

    return lab.store.once(spec, compute)


def saved_encoder(lab: Lab, member: Member) -> Encoder:
    encoder = build_encoder(member.run.encoder, member.run.widths)
    encoder.load_state_dict(lab.store.load_encoder(member))
    freeze_if_whitened(encoder)
    return encoder.place(lab.device)


def apply(model: nn.Module, pixels: Tensor, device: torch.device) -> Tensor:
    return prediction.in_chunks(model.eval(), pixels, device)


def embed(lab: Lab, member: Member, pixels: Tensor) -> Tensor:
    return apply(saved_encoder(lab, member), pixels, lab.device).cpu()


def labelled_subset(labels: Tensor, spec: Finetuning) -> tuple[Tensor, Tensor]:
    return finetuning.labelled_subset(labels, spec.labels, spec.holdout, spec.member.run.seed)


class Finetuner:
    """A fine-tuning that its caller takes epoch by epoch. It trains `encoder` itself."""

    def __init__(
        self, spec: Finetuning, encoder: Encoder, train: Images, device: torch.device
    ) -> None:
        self.spec, self.device, self.seed = spec, device, spec.member.run.seed
        self.fit, self.held = labelled_subset(train.y, spec)
        self.shelf, self.y = DeviceImages(train.pixels[self.fit], device), train.y[self.fit]
        self.prepare = Augmenter(train.pixels.shape[1], device)
        self.steps, self.size = epoch_shape(len(self.fit), spec.batch_size, spec.min_steps)
        torch.manual_seed(seed_for("head", self.seed))
        encoder.precision = autocast_dtype(device, spec.precision)
        self.model = nn.Sequential(encoder, nn.Linear(encoder.width, spec.classes).to(device))
        optimizer = torch.optim.SGD(self.model.parameters(), spec.lr, 0.9, nesterov=True)
        self.stepper = Stepper(optimizer, device, encoder.precision)

    def epoch(self, epoch: int) -> Tensor:
        spec, losses = self.spec, []
        random = generator_for("fit", self.seed, epoch)
        order = batches(len(self.fit), self.steps, self.size, random)
        pairs = zip(order.to(self.shelf.home), self.y[order].to(self.device), strict=True)
        self.model.train()
        for step, (index, y) in enumerate(pairs, epoch * self.steps):
            decay = cosine(step, spec.epochs * self.steps) if spec.schedule == "cosine" else 1
            self.stepper.optimizer.param_groups[0]["lr"] = spec.lr * decay
            logits = self.model(self.prepare.plain(self.shelf[index]))
            self.stepper(loss := nn.functional.cross_entropy(logits, y))
            losses.append(loss.detach())
        return torch.stack(losses)


def finetune(lab: Lab, spec: Finetuning, name: str, train: Images) -> None:
    encoder = saved_encoder(lab, spec.member)
    finetune_once(lab, spec, f"fine-tuning {name}", encoder, train.x, train.y)


def fit_head(x: Tensor, y: Tensor, spec: Probe) -> dict[str, Tensor]:
    settings = spec.lr, spec.epochs, spec.batch_size, spec.min_steps, spec.standardise
    return probing.fit_head(x, y, spec.classes, *settings, spec.member.run.seed)


def probe(lab: Lab, spec: Probe, train: Images, allowed: Tensor | None = None) -> float:
    x, y = (train.x, train.y) if allowed is None else (train.x[allowed], train.y[allowed])
    return probe_once(lab, spec, saved_encoder(lab, spec.member), x, y)["spread"]


def predict(lab: Lab, spec: Finetuning | Probe, images: Images) -> Tensor:
    def compute() -> Payload:
        stored, encoder = lab.store.load(lab.store.path(spec)), saved_encoder(lab, spec.member)
        model = nn.Sequential(encoder, nn.Linear(encoder.width, spec.classes).to(lab.device))
        if isinstance(spec, Probe):
            model[1].load_state_dict(stored["head"])
        else:
            model.load_state_dict(stored["model"])
        return {"logits": prediction.predict(model, images.x)}

    return lab.store.once(Logits(spec, images.key), compute)["logits"].double()


def evaluate_functions(today: dict[str, Any]) -> dict[str, Any]:
    """The released `evaluate.score` and `evaluate.distances`, from today's names in that file."""

    def score(
        lab: Lab, found: Findings, members: Sequence[Finetuning | Probe], accuracy: str, **keys: Any
    ) -> None:
        sets = found.job.inputs.test, *found.job.inputs.ood
        logits = [torch.stack([predict(lab, m, images) for m in members]) for images in sets]
        today["assess"](found, logits, accuracy, **keys)

    def distances(lab: Lab, job: Job, member: Member, folds: Tensor) -> dict[str, float]:
        x, held = job.inputs.train.x, folds == member.fold
        sets = x[~held], x[held], job.inputs.test.x
        return today["fold_distances"](saved_encoder(lab, member), *sets, job.seed)

    return {"score": score, "distances": distances}
