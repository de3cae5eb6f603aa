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
from ..data._familiar import _distances
from ..data.sources import fingerprint
from ..device import memory_format
from ..errors import UserError
from ..inputs import as_labels, as_pixels
from ..networks import copy_to, each_encoder, new_classifier
from ..options.methods import _OURS, OBJECTIVES, RULES
from ..views import TwoViews
from . import _extras
from ._dependencies import Dependencies
from ._findings import Findings
from .jobs import Job
from .journal import sample_and_save, save_untrained
from .lab import Lab, Parts, build_networks
from .specs import Finetuning, Member, Pretraining, Probe, Rate
from .store import Payload

AnyModule = TypeVar("AnyModule", bound=nn.Module)
CPU = torch.device("cpu")
VIEW_SETTINGS = "epochs", "batch_size", "min_crop", "max_crop", "view_scale", "jitter", "min_steps"


def digest(module: nn.Module) -> str:
    """Changes with a module's layers, values, options and hooks, and with what is frozen."""
    contents = dict.fromkeys(("_parameters", "_buffers", "_modules"))
    options = [vars(part) | contents for part in module.modules()]
    frozen = [(p.requires_grad, p._backward_hooks) for p in module.parameters()]
    found = hashlib.sha256(f"{module}{options}{frozen}".encode())
    for value in module.state_dict().values():
        found.update(value.cpu().reshape(-1).view(torch.uint8).numpy().data)
    return found.hexdigest()


def _code_of(measure: Any, seed: int) -> Dependencies:
    """The job's own seed is in the key already, so it is not part of the code."""
    if isinstance(measure, partial) and (measure.args, measure.keywords) == ((), {"seed": seed}):
        measure = measure.func
    return Dependencies().add(measure)


def settings_of(spec: Finetuning | Probe) -> dict[str, Any]:
    """A spec's fields, as the arguments of its plain function."""
    names = {entry.name for entry in fields(spec)} - {"member", "images", "code", "rates"}
    return {name: getattr(spec, name) for name in names} | {"seed": spec.member.run.seed}


def _check(trained: nn.Module, blank: nn.Module) -> None:
    """Only the weights are stored, and they are loaded into the blank classifier."""
    if str(trained) != str(blank):
        raise UserError("to change a classifier's layers, edit new_classifier in networks.py.")


class Work:
    """One job's work. Encoders and classifiers wait on the CPU, and compute on the lab's device."""

    train = property(lambda self: self.job.inputs.train)  # each with pixels `x` and labels `y`
    test = property(lambda self: self.job.inputs.test)
    unlabelled = property(lambda self: self.job.inputs.unlabelled)
    ood = property(lambda self: self.job.inputs.ood)
    labels = property(lambda self: self.job.settings.labels)  # the shares to fine-tune on
    runs = property(lambda self: self.job.runs)
    sizes = property(lambda self: self.job.sizes)
    seed = property(lambda self: self.job.seed)
    add_scores, study = _extras.add_scores, _extras.study

    def __init__(self, lab: Lab, job: Job) -> None:
        self.lab, self.job, self.found = lab, job, Findings(job)
        self.origins: WeakKeyDictionary[nn.Module, tuple[Any, str]] = WeakKeyDictionary()
        self.folds: Tensor | None = None
        self._scored: dict[tuple, tuple[list, str]] = {}  # verdicts, by their members' identities
        self._test_logits: dict[float | None, Tensor] = {}  # by the share of the labels
        self.asked: set[object] = set()
        self.projectors: list[nn.Module] = []  # after `sample`, trained if the run keeps them

    def _run(self, wiring: Callable) -> Findings:
        """The ensemble that `wiring` returns is that of model.pt and predictions.csv."""
        found = self.found
        found.members = [*(wiring(self) or ())]
        found.rows.sort(key=found._place)
        last = found.verdicts, found.verdicts_of
        found.verdicts, found.verdicts_of = self._scored.get((*map(id, found.members),), last)
        return found

    def report(self, scores: dict[str, float], **keys: Any) -> None:
        self.found.add(scores, **keys)

    def your_objective(self, run: Pretraining, networks: list[Parts]) -> Any:
        build = OBJECTIVES[run.objective].build
        return None if build is _OURS.get(run.objective) else build(networks, run)

    def your_rule(self, run: Pretraining, theta: Any, n: int, K: int) -> Any:
        build = RULES[run.rule].build
        return None if build is _OURS.get(run.rule) else build(theta, run, n, K)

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
        spec = replace(spec, rates=()) if "lr" in changes else spec
        self.found.check_labels(as_labels(y, len(x)), spec.labels, spec.holdout)
        number = self.job.members.index(member) + 1 if member in self.job.members else "new"
        name = f"fine-tuning {self.job.name}, member {number}"
        options: Payload = settings_of(spec) | {"device": self.lab.device, "name": name}
        if spec.rates:
            options["lr"] = self._rate(spec, member, encoder, x, y, options)
        if member is None:
            return finetuning.finetune(encoder, x, y, **options)
        classifier = new_classifier(encoder, as_pixels(x).shape[1], spec.classes, CPU)

        def compute() -> Payload:
            """The best epoch. It goes on from the last checkpoint."""
            state = self.lab.store.resume(spec) or {}

            def save(latest: Payload) -> None:
                self.lab.store.end_epoch(spec, latest, latest["epochs"])
                state["best"] = latest["best"]

            trained = finetuning.finetune(encoder, x, y, **options, state=state, save=save)
            _check(trained, classifier)
            return state["best"]

        classifier.load_state_dict(self.lab.store.once(spec, compute)["model"])
        return self.label(classifier.eval(), spec)

    def _rate(
        self, spec: Finetuning, member: Any, encoder: nn.Module, x: Tensor, y: Tensor, options: Any
    ) -> float:
        """All samples of a run take the rate that suits the last."""
        if member is None:
            return finetuning.choose_rate(encoder, x, y, spec.rates, **options)
        last = member.run.members()[member.fold]

        def compute() -> Payload:
            (judged := copy_to(encoder, CPU)).load_state_dict(self.lab.store.load_encoder(last))
            return {"lr": finetuning.choose_rate(judged, x, y, spec.rates, **options)}

        lr = self.lab.store.once(Rate(replace(spec, member=last)), compute)["lr"]
        if member == self.job.members[0]:
            self.report({"finetune_lr": lr}, labels=spec.labels, members=1)
        return lr

    def probe(self, encoder: nn.Module, x: Tensor, y: Tensor, **changes: Any) -> nn.Sequential:
        member = self.origin(encoder, Member)
        spec = self.job.probe(member or self.job.members[0])
        spec = replace(spec, images=self.probe_key(spec.member, x, y), **changes)
        options: Payload = settings_of(spec) | {"device": self.lab.device}
        if member is None:
            return probing.probe(encoder, x, y, **options)
        classifier = new_classifier(encoder, as_pixels(x).shape[1], spec.classes, CPU)

        def compute() -> Payload:
            state: Payload = {}
            _check(probing.probe(encoder, x, y, **options, save=state.update), classifier)
            return state

        state = self.lab.store.once(spec, compute)
        if spec.labels == 1:  # a few images say little about a collapse
            self.found.check_spread(state["spread"])
        classifier[-1].load_state_dict(state["head"])
        return self.label(classifier.eval(), spec)

    def predict(self, classifier: nn.Module, x: Tensor) -> Tensor:
        """The logits, in float64: [N, C]."""

        def compute() -> Payload:
            return {"logits": prediction.predict(classifier, x, self.lab.device)}

        if spec := self.origin(classifier, Finetuning | Probe):
            stored = self.lab.store.once(self.job.logits(spec, self.key_of(x)), compute)
            return stored["logits"].double()
        return compute()["logits"].double()

    def _neighbours(self, classifier: nn.Sequential) -> list[Tensor]:
        """`ood.knn_distance` for the test images, and for each set of foreign ones."""

        def compute() -> Payload:
            sets = [images.x for images in (self.test, *self.ood)]
            return {"distances": _distances(classifier[0], self.train.x, sets, self.lab.device)}

        if spec := self.origin(classifier, Finetuning | Probe):
            spec = self.job._neighbours(spec, Dependencies().add(_distances).label)
            return self.lab.store.once(spec, compute)["distances"]
        return compute()["distances"]

    def distances(
        self, measure: Callable[..., Payload], encoder: nn.Module, *sets: Tensor
    ) -> Payload:
        """`measure(encoder, *sets)`, stored if the sets are its training, validation and test."""

        def compute() -> Payload:
            return measure(copy_to(encoder, self.lab.device), *sets)

        member, inputs = self.origin(encoder, Member), self.job.inputs
        if member and self.folds is not None:
            spec = replace(self.job.distances(member), code=_code_of(measure, self.seed).label)
            held = self.folds == member.fold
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
