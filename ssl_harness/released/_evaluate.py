"""The functions of release 1.2's evaluate.py. `released.serve` points their names at that file."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import crosssiam
import ood

from ..commands import COMMANDS
from ..commands._dryrun import dry_run
from ..commands._runner import run_plan
from ..errors import clear_failures
from ..networks import copy_to
from ..options.cli import parse
from ..randomness import generator_for
from ..work._findings import Findings, Verdict
from ..work._samples import compare_samples
from ..work.jobs import Job
from ..work.lab import Lab
from ..work.plan import make_plan
from ..work.stored import Work
from .versions import match_code

sample_encoders: Any
fold_distances: Any


def bayesian_ssl(lab: Lab, job: Job) -> Findings:
    """P1, section 4: sample encoders, fine-tune each one, and average their predictions."""
    work = Work(lab, job)
    train, test = job.inputs.train, job.inputs.test

    # Without labels, draw S encoders from the posterior. The latest comes first.
    encoders = []
    for run in job.runs:  # one run, except for EnsembleBYOL, which takes an encoder from each
        encoders += sample_encoders(work, run, job.inputs.unlabelled.x)  # noqa: F821

    # Our addition: what has the last encoder learned by itself? `sizes` are the ensemble sizes.
    if 1 in job.sizes:
        classifier = work.probe(encoders[0], train.x, train.y)
        logits = work.predict(classifier, test.x)  # [N, C]
        work.found.add({"linear_accuracy": ood.accuracy(logits, test.y)}, members=1)

    # Section 5.2: with a share of the labels, each encoder becomes one member of an ensemble.
    for share in job.settings.labels:
        members = [work.finetune(encoder, train.x, train.y, share) for encoder in encoders]
        logits_by_set = predict_all(work, members)
        for size in job.sizes:  # 1 is the paper's "BBYOL", and more are "BBYOL ENS"
            ensemble = [logits[:size] for logits in logits_by_set]
            assess(work.found, ensemble, "accuracy", labels=share)
        if job.wants("posterior", "diversity"):  # our addition: how far apart do the samples lie?
            compare_samples(work.found, encoders, logits_by_set[0], lab.device, labels=share)
    return work.found


def cross_validation(lab: Lab, job: Job) -> Findings:
    """P2, section 4: train k networks on k folds, probe each, and compare its embeddings."""
    work, k = Work(lab, job), job.folds
    train, test = job.inputs.train, job.inputs.test

    # Sections 4.3 and 3: deal the images into folds, and train the k networks together.
    folds = crosssiam.stratified_folds(train.y, k, generator_for("folds", job.seed))
    encoders = sample_encoders(work, job.runs[0], train.x, folds)  # noqa: F821

    # Section 4.1: a linear probe for each encoder, on the folds that its network trained on.
    members = []
    for number, encoder in enumerate(encoders):
        i = number % k  # the list holds network 0 to k − 1 of the last cycle, then of earlier ones
        seen = folds != i
        members.append(work.probe(encoder, train.x[seen], train.y[seen]))
    logits_by_set = predict_all(work, members)

    for i in range(k):  # each network by itself, as training left it
        alone = [logits[i : i + 1] for logits in logits_by_set]
        assess(work.found, alone, "linear_accuracy", fold=i)
        if job.wants_distances:  # section 4.2: has its validation fold leaked into it?
            sets = train.x[folds != i], train.x[folds == i], test.x
            measure = partial(fold_distances, seed=job.seed)  # noqa: F821
            work.found.add(work.distances(measure, encoders[i], *sets), members=1, fold=i)
        if job.wants("membership"):  # our addition: a sharper test for a leak
            assess_membership(work, encoders[i], folds, i)

    for size in job.sizes:  # section 6.2: the k networks as an ensemble, then their samples too
        ensemble = [logits[:size] for logits in logits_by_set]
        assess(work.found, ensemble, "linear_accuracy")
    return work.found


def predict_all(work: Work, members: Sequence[nn.Sequential]) -> list[Tensor]:
    """The members' logits [S, N, C] for the test images, and then for each set of OOD images."""
    work.found.members = [*members]  # for model.pt
    sets = [work.job.inputs.test, *work.job.inputs.ood]
    return [torch.stack([work.predict(member, images.x) for member in members]) for images in sets]


def judge(logits: Tensor) -> Verdict:
    """P1, section 4: the model average and its two kinds of doubt. [S, N, C] -> [N, C], [N], [N]"""
    log_probs = ood.marginalize(logits)
    return Verdict(log_probs, ood.entropy(log_probs), ood.mutual_information(logits))


def assess(found: Findings, logits_by_set: list[Tensor], metric: str, **keys: Any) -> None:
    """Report one ensemble's scores. `metric` is the accuracy's name, and `keys` label the rows."""
    inputs, size = found.job.inputs, len(logits_by_set[0])
    keys["members"] = size
    inside, *outsides = [judge(logits) for logits in logits_by_set]

    # P1, section 5.2: is it right on the test images, and does it know how often?
    log_probs, y = inside.log_probs, inputs.test.y
    scores = {
        metric: ood.accuracy(log_probs, y),
        "nll": ood.nll(log_probs, y),
        "ece": ood.ece(log_probs, y),
        "entropy": inside.entropy.mean().item(),
    }
    if size > 1:
        scores["agreement"] = ood.agreement(logits_by_set[0])
    found.add(scores, **keys)

    # P1, section 5.3: is it less sure of foreign images than of the test images?
    for images, outside in zip(inputs.ood, outsides, strict=True):
        scores = {
            "auroc": ood.auroc(inside.entropy, outside.entropy),
            "auroc_max_prob": ood.auroc(-log_probs.amax(dim=1), -outside.log_probs.amax(dim=1)),
            "ood_entropy": outside.entropy.mean().item(),
            "kl_from_uniform": ood.kl_from_uniform(outside.log_probs),
        }
        if size > 1:  # one member cannot disagree with itself
            scores["auroc_mutual_information"] = ood.auroc(inside.information, outside.information)
        found.add(scores, ood=images.name, **keys)
    found.keep([inside, *outsides], ood.reliability(log_probs, y), **keys)  # for the figures


def assess_membership(work: Work, encoder: nn.Module, folds: Tensor, i: int) -> None:
    """Can network i tell its training images, or its validation fold, from images that none saw?"""
    job, x = work.job, work.job.inputs.train.x
    assert job.inputs.unseen
    network = copy_to(nn.Sequential(encoder, work.projectors[i]), work.lab.device)
    views = replace(work.two_views(job.runs[0], x), stream=i)  # other views for each network

    def score(images: Tensor) -> Tensor:
        parts = images.split(256)  # a batch at a time, to save memory
        return torch.cat([crosssiam.membership_score(network, views.pairs(p)) for p in parts])

    train, val, unseen = score(x[folds != i]), score(x[folds == i]), score(job.inputs.unseen.x)
    # How often does an image of the set outscore an unseen one? 0.5 is chance.
    found = {"membership_train": ood.auroc(unseen, train), "membership_val": ood.auroc(unseen, val)}
    work.found.add(found, members=1, fold=i)
    scores = {"train": train.tolist(), "val": val.tolist(), "unseen": unseen.tolist()}
    work.found.curve("membership", scores, fold=i)  # for the figure


def experiment(lab: Lab, job: Job) -> Findings:
    return cross_validation(lab, job) if job.method.cross_validated else bayesian_ssl(lab, job)


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    with clear_failures():
        if argv and argv[0] in COMMANDS:  # `predict` and `compare` use what a run has left
            return COMMANDS[argv[0]](argv[1:])
        request = parse(argv)
        print(request.headline())
        plan = make_plan(request)  # load and check the images, and list the jobs
        plan = match_code(plan, experiment)  # find the stored work that this code would also make
        if request.dry_run:
            print(dry_run(plan))
        else:
            run_plan(plan, experiment)  # run each job, and write the report
    return 0
