"""The plain functions as evaluate.py calls them: with a job's settings, and through the store.

Each method looks in the store, calls its plain namesake for what is missing, and saves that. A
result is filed under the images that it was really given. An encoder or a classifier that the
caller has made or changed has no key, so what comes of it is computed afresh each time.
"""

import copy
import hashlib
from collections.abc import Callable
from dataclasses import fields, replace
from functools import partial
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from .. import finetuning, prediction, probing
from ..data.sources import fingerprint
from ..device import memory_format
from ..errors import UserError
from ..inputs import as_labels, as_pixels
from ..networks import copy_to, each_encoder, new_classifier
from ..views import TwoViews
from ._findings import Findings
from .jobs import Job
from .journal import sample_and_save, save_untrained
from .lab import Lab, Parts, build_networks
from .specs import Finetuning, Member, Pretraining, Probe
from .store import Payload

AnyModule = TypeVar("AnyModule", bound=nn.Module)
CPU = torch.device("cpu")
VIEW_SETTINGS = "epochs", "batch_size", "min_crop", "max_crop", "view_scale", "jitter", "min_steps"


def digest(module: nn.Module) -> str:
    """Changes with a module's layers and values, and with which of them are frozen."""
    found = hashlib.sha256(f"{module}{[p.requires_grad for p in module.parameters()]}".encode())
    for value in module.state_dict().values():
        found.update(value.cpu().reshape(-1).view(torch.uint8).numpy().data)
    return found.hexdigest()


def settings_of(spec: Finetuning | Probe) -> dict[str, Any]:
    """A spec's fields, as the arguments of its plain function."""
    names = {entry.name for entry in fields(spec)} - {"member", "images", "code"}
    return {name: getattr(spec, name) for name in names} | {"seed": spec.member.run.seed}


def _blank(encoder: nn.Module, x: Tensor, classes: int) -> nn.Sequential:
    """What a stored classifier's weights are loaded into."""
    return new_classifier(encoder, as_pixels(x).shape[1], classes, CPU).eval()


def _check_layers(trained: nn.Sequential, encoder: nn.Module, x: Tensor) -> None:
    if str(trained) != str(_blank(encoder, x, getattr(trained[-1], "out_features", 1))):
        raise UserError("to change a classifier's layers, edit new_classifier in networks.py.")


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
        _check_layers(finetuning.finetune(encoder, x, y, **settings_of(spec), **more), encoder, x)
        return state["best"]

    return lab.store.once(spec, compute)


def probe_once(lab: Lab, spec: Probe, encoder: nn.Module, x: Tensor, y: Tensor) -> Payload:
    def compute() -> Payload:
        state: Payload = {}
        more: Payload = {"device": lab.device, "save": state.update}
        _check_layers(probing.probe(encoder, x, y, **settings_of(spec), **more), encoder, x)
        return state

    return lab.store.once(spec, compute)


class Work:
    """One job's work. Encoders and classifiers wait on the CPU, and compute on the lab's device."""

    def __init__(self, lab: Lab, job: Job) -> None:
        self.lab, self.job, self.found = lab, job, Findings(job)
        self.origins: WeakKeyDictionary[nn.Module, tuple[Any, str]] = WeakKeyDictionary()
        self.folds: Tensor | None = None
        self.asked: set[object] = set()
        self.projectors: list[nn.Module] = []  # after `sample`, trained if the run keeps them

    def two_views(self, run: Pretraining, x: Tensor, folds: Tensor | None = None) -> TwoViews:
        return views_for(run, x, folds, self.lab.device)

    def networks(self, run: Pretraining, x: Tensor, folds: Tensor | None = None) -> list[Parts]:
        """Each network's encoder, projector and predictor, as they start."""
        networks = build_networks(self.lab, run, as_pixels(x), folds)
        self.projectors = [network.projector for network in networks]
        return networks

    def untrained(self, run: Pretraining, encoder: nn.Module) -> list[nn.Module]:
        return self.encoders(run, partial(save_untrained, self.lab.store, run, encoder), encoder)

    def sample(
        self, run: Pretraining, model: Any, sampler: Any, views: TwoViews, K: int
    ) -> list[nn.Module]:
        """`csghmc.sample`. Returns the encoders that the run keeps, the latest first."""
        given = {name: getattr(views, name) for name in VIEW_SETTINGS}
        run = replace(run, images=self.key_of(views.x), **given)
        self.folds = views.folds
        model.to(self.lab.device)  # for any layers that the objective has added
        untrained = copy.deepcopy(each_encoder(model.encoder)[0])

        def compute() -> Payload:
            result = sample_and_save(self.lab, run, self.job, model, sampler, views, K)
            if run.keeps_projectors:
                result["projectors"] = [copy_to(g, CPU).state_dict() for g in self.projectors]
            return result

        encoders = self.encoders(run, compute, model.encoder)
        self.found.note_noise(run, views.n, K)
        self.found.before_and_after = [untrained, *map(copy.deepcopy, encoders[:1])]
        return encoders

    def encoders(self, run: Pretraining, compute: Callable, like: nn.Module) -> list[nn.Module]:
        if run in self.asked:
            raise UserError("one run was pre-trained twice. Tell them apart by their `restart`.")
        self.asked.add(run)
        self.found.trace(result := self.lab.store.once(run, compute))
        for projector, state in zip(self.projectors, result.get("projectors", ()), strict=False):
            projector.load_state_dict(state)
        self.found.last_encoder = self.found.last_encoder or run.members()[0]
        encoders = []
        for member in run.members():
            if self.job.method.dense or not member.back:
                encoder = copy_to(each_encoder(like)[member.fold], CPU).eval()
                encoder.load_state_dict(self.lab.store.load_encoder(member))
                encoders.append(self.label(encoder, member))
        return encoders

    def finetune(
        self, encoder: nn.Module, x: Tensor, y: Tensor, labels: float, **changes: Any
    ) -> nn.Sequential:
        member = self.origin(encoder, Member)
        spec = self.job.finetuning(member or self.job.members[0], labels)
        spec = replace(spec, images=self.key_of(x, y), **changes)
        self.found.check_labels(as_labels(y, len(x)), spec.labels, spec.holdout)
        number = self.job.members.index(member) + 1 if member in self.job.members else "new"
        name = f"fine-tuning {self.job.name}, member {number}"
        if member is None:
            more: Payload = {"device": self.lab.device, "name": name}
            return finetuning.finetune(encoder, x, y, **settings_of(spec), **more)
        classifier = _blank(encoder, x, spec.classes)
        classifier.load_state_dict(finetune_once(self.lab, spec, name, encoder, x, y)["model"])
        return self.label(classifier, spec)

    def probe(self, encoder: nn.Module, x: Tensor, y: Tensor, **changes: Any) -> nn.Sequential:
        member = self.origin(encoder, Member)
        spec = self.job.probe(member or self.job.members[0])
        spec = replace(spec, images=self.probe_key(spec.member, x, y), **changes)
        if member is None:
            return probing.probe(encoder, x, y, **settings_of(spec), device=self.lab.device)
        state = probe_once(self.lab, spec, encoder, x, y)
        self.found.check_spread(state["spread"])
        classifier = _blank(encoder, x, spec.classes)
        classifier[-1].load_state_dict(state["head"])
        return self.label(classifier, spec)

    def predict(self, classifier: nn.Module, x: Tensor) -> Tensor:
        """The logits, in float64: [N, C]."""

        def compute() -> Payload:
            return {"logits": prediction.predict(classifier, x, self.lab.device)}

        if spec := self.origin(classifier, Finetuning | Probe):
            stored = self.lab.store.once(self.job.logits(spec, self.key_of(x)), compute)
            return stored["logits"].double()
        return compute()["logits"].double()

    def distances(
        self, measure: Callable[..., Payload], encoder: nn.Module, *sets: Tensor
    ) -> Payload:
        """`measure(encoder, *sets)`, stored if the sets are its training, validation and test."""

        def compute() -> Payload:
            return measure(copy_to(encoder, self.lab.device), *sets)

        member, inputs = self.origin(encoder, Member), self.job.inputs
        if member and self.folds is not None:
            spec, held = self.job.distances(member), self.folds == member.fold
            usual = inputs.train.x[~held], inputs.train.x[held], inputs.test.x
            if spec not in self.asked and len(sets) == 3 and all(map(torch.equal, sets, usual)):
                self.asked.add(spec)
                return self.lab.store.once(spec, compute)
        return compute()

    def label(self, module: AnyModule, spec: object) -> AnyModule:
        self.origins[module] = spec, digest(module)
        return module

    def origin(self, module: nn.Module, kind: Any) -> Any:
        """The spec of a module that came from here and is unchanged, or else None."""
        spec, then = self.origins.get(module, (None, ""))
        return spec if isinstance(spec, kind) and digest(module) == then else None

    def key_of(self, x: Tensor, y: Tensor | None = None) -> str:
        inputs = self.job.inputs
        for images in (inputs.unlabelled, inputs.train, inputs.test, *inputs.ood):
            if x is images.x and (y is None or y is images.labels):
                return images.key
        return fingerprint(as_pixels(x).cpu(), None if y is None else as_labels(y, len(x)))

    def probe_key(self, member: Member, x: Tensor, y: Tensor) -> str:
        """With folds, the key of the training images stands for the member's training folds."""
        train = self.job.inputs.train
        if self.folds is None:
            return self.key_of(x, y)
        seen = self.folds != member.fold
        if len(seen) == len(train) and x.equal(train.x[seen]) and y.equal(train.y[seen]):
            return train.key
        return "other/" + self.key_of(x, y)


def views_for(run: Pretraining, x: Tensor, folds: Tensor | None, device: torch.device) -> TwoViews:
    """All methods with one seed get the same views."""
    settings = {name: getattr(run, name) for name in VIEW_SETTINGS}
    settings |= {"seed": run.seed, "stream": run.restart}
    return TwoViews(x, folds=folds, device=device, layout=memory_format(device), **settings)
