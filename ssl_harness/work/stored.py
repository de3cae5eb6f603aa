"""The stages that evaluate.py calls: the plain functions, remembered under --out.

Each writes a spec of all that its result depends on: the network that it was given, the key of its
images, and its arguments. reuse.py tags the spec, and the store then runs the stage at most once.
The specs are the stored format, so a change to one would orphan everybody's stored work.
"""

import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from .. import finetuning, prediction, probing
from ..device import environment
from ..export.model import known_features, logits_and_distances
from ..inputs import as_labels, as_pixels, count_classes
from ..networks import copy_to, each_encoder, new_classifier
from ..randomness import seed_for
from . import migration, reuse
from .chain import VIEW_SETTINGS, Chain, take_one_cycle
from .jobs import History, Job, current_job
from .origins import mark, origin
from .results import SCORING
from .specs import Pretraining, Snapshot, describe
from .store import TRAINING, Checkpoint, Payload

CPU = torch.device("cpu")  # where the networks that are returned wait


class NotStored(Exception):
    """A job that may not train would have to."""


def remember(job: Job, kind: str, spec: Payload, compute: Callable[[Checkpoint], Payload]) -> Any:
    """What `compute` returns, or what it returned when this spec was first asked for."""
    if kind in TRAINING and not job.store.is_finished(kind, spec):
        if not job.may_train:
            raise NotStored
        job.code.check_inputs()
    stage = job.store.once(kind, spec, compute, environment(job.device))
    job.environments.append(migration.environment_of(stage, job.store))
    return stage["content"]


def spec_for(job: Job, kind: str, source: Any, **arguments: Any) -> Payload:
    """The tagged spec of a stage that is given a network. `source` is that network's origin."""
    role = "member" if kind in ("finetuning", "probe") else "classifier"
    spec = {role: describe(source)} | arguments
    spec.pop("device", None)
    if isinstance(source, Snapshot) and spec.get("seed") == source.run.seed:
        del spec["seed"]
    return reuse.claim(job, kind, json.loads(json.dumps(spec, default=repr)))


def sample(
    job: Job, run: Pretraining, model: Any, sampler: Any = None, views: Any = None, K: int = 0
) -> list[nn.Module]:
    """`csghmc.sample`, from its checkpoint. Returns the encoders that `run` keeps, latest first.

    With no sampler, `model` is an encoder, and is kept as it is.
    """
    if job.is_rehearsal:
        take_one_cycle(job, model, sampler, views, K)
        raise NotStored
    run = _as_it_is_given(job, run, views)
    spec = reuse.claim(job, "pretraining", describe(run))
    run = replace(run, **spec)  # which gives it its tag
    starts = each_encoder(model if views is None else model.to(job.device).encoder)
    untrained = copy_to(starts[0], CPU).eval()
    if run.weights:  # it is the encoder of the method "Given weights", and shares that one's probe
        names = "seed", "encoder", "widths", "weights", "keep_norms"
        mark(untrained, Snapshot(Pretraining(**{name: getattr(run, name) for name in names}), 0))

    def compute(checkpoint: Checkpoint) -> Payload:
        if views is not None:
            return Chain(job, run, model, sampler, views, K, checkpoint).train()
        job.store.save_encoder(run.snapshots()[0], model.state_dict())
        return {"loss": [], "rate": [], "samples": []}

    content = remember(job, "pretraining", spec, compute)
    for projector, state in zip(job.projectors, content.get("projectors", ()), strict=False):
        projector.load_state_dict(state)
    n, folds = (0, None) if views is None else (views.n, views.folds)
    steps = content["loss"], content["rate"], content["samples"], content.get("readings", [])
    job.histories.append(History(run, untrained, K, n, folds, *steps, views))
    torch.manual_seed(seed_for("later", run.seed))  # your code draws the same, trained or loaded
    kept = [member for member in run.snapshots() if job.method.dense or not member.back]
    job.snapshots += kept
    return [mark(job.store.load_encoder(member, starts[member.fold]), member) for member in kept]


def _as_it_is_given(job: Job, run: Pretraining, views: Any) -> Pretraining:
    """The run with the images and the views that it really has: you may have changed them."""
    if views is not None:
        images = job.key_of(views.x, job.train.y if run.folds > 1 else None)
        run = replace(run, images=images, **{name: getattr(views, name) for name in VIEW_SETTINGS})
    elif run.whiten:
        run = replace(run, images=job.key_of(job.unlabelled.x))
    # Your code may loop over several models with one `run`. They must not get each other's work.
    job.asked_for.append(describe(run))
    return replace(run, asked_before=job.asked_for.count(describe(run)) - 1)


def finetune(
    encoder: nn.Module, x: Any, y: Any, *, rates: Any = (), member: int = 0, **options: Any
) -> nn.Sequential:
    """With `rates` in place of `lr`, all samples of a run take the one that suits the last."""
    job, source = current_job(), origin(encoder)
    draw = member  # it seeds the head and the batches. Everywhere else, a member is a network.
    options.setdefault("seed", 0)
    chooses_rate = rates and not options.get("lr")
    arguments = options | {"images": job.key_of(x, y)}
    if chooses_rate:
        arguments |= {"rates": rates, "lr": 0.0}
    if draw:
        arguments["draw"] = draw
    holds_out = chooses_rate or options.get("holdout") != 0
    if holds_out and job.train.twins_key and x is job.train.x:
        arguments["twins"], options["twins"] = job.train.twins_key, job.train.twins
    spec = spec_for(job, "finetuning", source, **arguments)

    share = options.get("labels", 1)
    job.check_labels(y, share, options.get("holdout"))
    number = job.snapshots.index(source) + 1 if source in job.snapshots else "of your own"
    options["name"] = f"fine-tuning {job.name}, member {number}"
    if draw:
        options["name"] += f", draw {draw}"
    if chooses_rate:
        options["lr"] = _chosen_rate(job, spec, encoder, x, y, rates, options)
        if number == 1 and not draw:
            job.report({"finetune_lr": options["lr"]}, labels=share, members=1)

    def train(checkpoint: Checkpoint) -> Payload:
        state, save = checkpoint.state, checkpoint.hold
        finetuning.finetune(encoder, x, y, member=draw, state=state, save=save, **options)
        return checkpoint.state["best"]

    best = remember(job, "finetuning", spec, train)
    classes = count_classes(as_labels(y, len(y)), options.get("classes"))
    classifier = new_classifier(encoder, as_pixels(x).shape[1], classes, CPU)
    classifier.load_state_dict(best["model"])
    return mark(classifier.eval(), spec)


def _chosen_rate(
    job: Job, spec: Payload, encoder: nn.Module, x: Any, y: Any, rates: Any, options: Payload
) -> float:
    """The rate that suits the last sample of the encoder's run. `spec` is the fine-tuning's."""
    source = origin(encoder)
    last = source.run.snapshots()[source.fold] if isinstance(source, Snapshot) else source

    def choose(_: Checkpoint) -> Payload:
        judged = encoder if last == source else job.store.load_encoder(last, encoder)
        return {"lr": finetuning.choose_rate(judged, x, y, rates, **options)}

    of_last = {name: spec[name] for name in spec if name != "draw"} | {"member": describe(last)}
    return remember(job, "rate", {"finetuning": of_last}, choose)["lr"]


def probe(encoder: nn.Module, x: Any, y: Any, *, labels: float = 1.0, **options: Any) -> Any:
    job, source = current_job(), origin(encoder)
    options.setdefault("seed", 0)
    if labels != 1:
        options["labels"] = labels
    spec = spec_for(job, "probe", source, images=_key_of_probed(job, source, x, y), **options)
    job.check_labels(y, labels)

    def fit(_: Checkpoint) -> Payload:
        state: Payload = {}
        probing.probe(encoder, x, y, **options, save=state.update)
        return state

    state = remember(job, "probe", spec, fit)
    if labels == 1:  # a few images say little about a collapse
        job.check_spread(state["spread"])
    options["device"] = CPU
    return mark(probing.probe(encoder, x, y, **options, state=state), spec)


def _key_of_probed(job: Job, source: Any, x: Any, y: Any) -> str:
    """With folds, a network's own training images go by the key of the whole training set.

    The encoder's spec says which folds they are, and the stored probes are filed like that.
    """
    images, train = job.key_of(x, y), job.train
    if not job.histories or job.history.folds is None:
        return images
    seen = job.history.folds != getattr(source, "fold", 0)
    is_usual = len(seen) == len(train) and images == job.key_of(train.x[seen], train.y[seen])
    return job.key_of(train.x, train.y) if is_usual else f"other/{images}"


def predict(classifier: nn.Module, x: Any, device: Any = None) -> Tensor:
    job = current_job()
    spec = spec_for(job, "logits", origin(classifier), images=job.key_of(x))

    def compute(_: Checkpoint) -> Payload:
        return {"logits": prediction.predict(classifier, x, device or job.device)}

    return remember(job, "logits", spec, compute)["logits"]


def distances(classifier: nn.Sequential, x_train: Tensor, *sets: Tensor) -> list[Tensor]:
    """`ood.knn_distance` for each set of images, in the classifier's features."""
    job = current_job()
    keys = [job.key_of(x) for x in (x_train, *sets)]
    spec = spec_for(job, "neighbours", origin(classifier), sets=keys)

    def compute(_: Checkpoint) -> Payload:
        known = known_features(classifier[0], x_train, job.device)
        return {"distances": [distances_from(known, classifier, x) for x in sets]}

    return remember(job, "neighbours", spec, compute)["distances"]


def distances_from(known: Any, classifier: nn.Sequential, x: Tensor) -> Tensor:
    """The logits come from the same pass, and are stored for `predict`."""
    job = current_job()
    logits, found = logits_and_distances(classifier, x, known, job.device)
    spec = spec_for(job, "logits", origin(classifier), images=job.key_of(x))
    remember(job, "logits", spec, lambda _: {"logits": logits})
    return found


def measure(
    function: Callable, encoder: nn.Module, sets: dict[str, Tensor], **options: Any
) -> Payload:
    """`function(job, encoder, sets, **options)`, which is slow, and gives numbers or tensors."""
    job = current_job()
    keys = {name: job.key_of(x) for name, x in sets.items()}
    name = f"{function.__name__} at seed {job.seed}, scoring {SCORING}"
    spec = spec_for(job, "measured", origin(encoder), by=name, sets=keys, **options)
    return remember(job, "measured", spec, lambda _: function(job, encoder, sets, **options))
