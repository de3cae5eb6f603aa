"""The README's functions as evaluate.py calls them: each remembers its result under --out.

A result's spec holds the spec of the network that it was given, the key of its images, and its
arguments. THAT IS THE STORED FORMAT, with the three quirks that are marked below.
"""

import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from .. import finetuning, prediction, probing
from ..data.model import distances_from
from ..networks import copy_to, each_encoder
from .chain import VIEW_SETTINGS, Chain
from .edits import Code, caller
from .jobs import Job
from .specs import Member, Pretraining, describe
from .store import Checkpoint, Payload, mark, origin, running

STAGES = {"finetuning": "fine-tuning", "probe": "probing", "logits": "predicting"}


def rows_of(run: Any) -> dict[str, str]:
    return {"OBJECTIVES": run.objective, "RULES": run.rule, "ENCODERS": run.encoder}


def version_of(job: Job, code: Code, *more: Any) -> str:
    """Your code may read what no spec holds, so the parts of the job that it names count too."""
    known = vars(job.settings) | {"method": job.method, "experiment": job.experiment}
    return job.store.version(code, [(k, known[k]) for k in known if k in code.words], *more)


def sample(
    job: Job, run: Pretraining, model: Any, sampler: Any = None, views: Any = None, K: int = 0
) -> list[nn.Module]:
    """`csghmc.sample`, from its checkpoint. Returns the encoders that `run` keeps, latest first.

    The stage's code is that of the function that calls this, which has built the model from `run`.
    With no sampler, `model` is an encoder, and is kept as it is.
    """
    code = Code(caller(), rows=rows_of(run))
    if views is not None:
        images = job.key_of(views.x, job.train.y if run.folds > 1 else None)
        run = replace(run, images=images, **{name: getattr(views, name) for name in VIEW_SETTINGS})
    elif run.whiten:
        run = replace(run, images=job.key_of(job.unlabelled.x))
    again = sum(replace(member.run, code="") == run for member in job.samples)
    spec = job.store.labelled("pretraining", describe(run), version_of(job, code, again))
    run = replace(run, code=spec.get("code", ""))
    starts = each_encoder(model if views is None else model.to(job.device).encoder)
    untrained = running().untrained = copy_to(starts[0], torch.device("cpu")).eval()
    if run.weights and not code.yours:  # it is the encoder of "Given weights"
        names = "seed", "encoder", "widths", "weights", "keep_norms"
        start = {name: getattr(run, name) for name in names}
        mark(untrained, Member(Pretraining(**start), 0))

    def compute(checkpoint: Checkpoint) -> Payload:
        if views is not None:
            return Chain(job, run, model, sampler, views, K, checkpoint).train()
        job.store.save_encoder(run.members()[0], model.state_dict())
        return {"loss": [], "rate": [], "samples": []}

    files = [job.store.root / member.file for member in run.members()]
    history = job.store.once("pretraining", spec, compute, files)
    for projector, state in zip(job.projectors, history.get("projectors", ()), strict=False):
        projector.load_state_dict(state)
    job.history |= history | {"run": run, "K": K, "n": views.n if views else 0}
    job.history["dealt"] = views.folds if views else None
    kept = [member for member in run.members() if job.method.dense or not member.back]
    job.samples += kept
    return [mark(job.store.load_encoder(m, starts[m.fold]), m) for m in kept]


def spec_for(job: Job, kind: str, stage: Callable, source: Any, **parts: Any) -> Payload:
    """`source` is the network's origin. The device, and the seed of its own run, are left out."""
    parts = {
        "member" if kind in ("finetuning", "probe") else "classifier": describe(source)
    } | parts
    usual = isinstance(source, Member) and parts.get("seed") == source.run.seed
    spec = {k: v for k, v in parts.items() if k != "device" and not (k == "seed" and usual)}
    version = version_of(job, Code(stage))
    if isinstance(source, dict) and "contents" in source:
        version = version or "network"
        job.store.note(f"a network of your own is used in {STAGES.get(kind, kind)}")
    return job.store.labelled(kind, json.loads(json.dumps(spec, default=repr)), version)


def finetune(encoder: nn.Module, x: Any, y: Any, *, rates: Any = (), **options: Any) -> Any:
    """With `rates` in place of `lr`, all samples of a run take the one that suits the last."""
    draw = options.pop("member", 0)  # in a spec, "member" is the encoder
    job, member, options = running(), origin(encoder), {"seed": 0} | options
    chosen = {"rates": rates, "lr": 0.0} if rates and not options.get("lr") else {}  # a quirk
    images = job.key_of(x, y)
    spec = spec_for(job, "finetuning", finetune, member, images=images, **options | chosen)
    job.check_labels(y, options.get("labels", 1), options.get("holdout"))
    number = job.samples.index(member) + 1 if member in job.samples else "of your own"
    options["name"] = f"fine-tuning {job.name}, member {number}" + f", draw {draw}" * bool(draw)
    if chosen:
        last = member.run.members()[member.fold] if isinstance(member, Member) else member

        def choose(_: Checkpoint) -> Payload:
            judged = encoder if last == member else job.store.load_encoder(last, encoder)
            return {"lr": finetuning.choose_rate(judged, x, y, rates, **options)}

        options |= job.store.once("rate", {"finetuning": spec | {"member": describe(last)}}, choose)
        if number == 1 and not draw:
            job.report({"finetune_lr": options["lr"]}, labels=options.get("labels", 1), members=1)
    spec, options = spec | ({"draw": draw} if draw else {}), options | {"member": draw}

    def train(checkpoint: Checkpoint) -> Payload:
        finetuning.finetune(encoder, x, y, **options, state=checkpoint.state, save=checkpoint.hold)
        return checkpoint.state["best"]

    finished = {"epochs": 10**9, "best": job.store.once("finetuning", spec, train)}  # none is left
    options["device"] = "cpu"  # classifiers wait there
    return mark(finetuning.finetune(encoder, x, y, **options, state=finished), spec)


def probe(encoder: nn.Module, x: Any, y: Any, *, labels: float = 1.0, **options: Any) -> Any:
    job, member, options = running(), origin(encoder), {"seed": 0} | options
    images = job.key_of(x, y)
    if job.dealt is not None:  # a quirk: a network's training folds go by the key of all folds
        seen, train = job.dealt != getattr(member, "fold", 0), job.train
        is_usual = len(seen) == len(train) and images == job.key_of(train.x[seen], train.y[seen])
        images = job.key_of(train.x, train.y) if is_usual else f"other/{images}"
    options |= {"labels": labels} if labels != 1 else {}  # a quirk
    spec = spec_for(job, "probe", probe, member, images=images, **options)
    job.check_labels(y, labels)

    def fit(_: Checkpoint) -> Payload:
        state: Payload = {}
        probing.probe(encoder, x, y, **options, save=state.update)
        return state

    state = job.store.once("probe", spec, fit)
    if labels == 1:  # a few images say little about a collapse
        job.check_spread(state["spread"])
    options["device"] = "cpu"
    return mark(probing.probe(encoder, x, y, **options, state=state), spec)


def predict(classifier: nn.Module, x: Any) -> Tensor:
    job = running()
    spec = spec_for(job, "logits", predict, origin(classifier), images=job.key_of(x))

    def compute(_: Checkpoint) -> Payload:
        return {"logits": prediction.predict(classifier, x, job.device)}

    return job.store.once("logits", spec, compute)["logits"]


def distances(classifier: nn.Sequential, x_train: Tensor, *sets: Tensor) -> list[Tensor]:
    """`ood.knn_distance` for each set of images, in the classifier's features."""
    job = running()
    keys = [job.key_of(x) for x in (x_train, *sets)]
    spec = spec_for(job, "neighbours", distances, origin(classifier), sets=keys)

    def compute(_: Checkpoint) -> Payload:
        return {"distances": distances_from(classifier[0], x_train, sets, job.device)}

    return job.store.once("neighbours", spec, compute)["distances"]


def gains_over_start(encoder: nn.Module, x: Tensor, y: Tensor, share: float) -> Tensor:
    """For each held-out image, how much fine-tuning beats a probe of the starting weights.

    Both learn from three quarters of the labels, and get the Brier score on the rest.
    """
    job, (fit, held) = running(), finetuning.labelled_subset(y, share, 0.25, running().seed)
    tuned, probed = job.finetune_options(share) | {"holdout": 0}, job.probe_options()
    if tuned.pop("rates", None):
        rates = [row["value"] for row in job.rows if row["metric"] == "finetune_lr"]
        tuned["lr"] = rates[-1]
    options = [each | {"device": None} for each in (tuned, probed)]
    parts = {"images": job.key_of(x, y), "labels": share, "options": options}
    spec = spec_for(job, "choice", gains_over_start, origin(encoder), **parts)

    def compute(_: Checkpoint) -> Payload:
        frozen = probing.probe(job.untrained, x[fit], y[fit], **probed)
        trained = finetuning.finetune(encoder, x[fit], y[fit], **tuned)
        before, after = (finetuning.brier_scores(m, x[held], y[held]) for m in (frozen, trained))
        return {"gains": before - after}

    return job.store.once("choice", spec, compute)["gains"] if len(held) > 1 else torch.zeros(2)
