"""Both papers, end to end: `python evaluate.py --quick`.

`bayesian_ssl` follows the method section of P1, and `cross_validation` that of P2. Each runs one
job: one method, on one data set, at one seed.

`work.sample` is `csghmc.sample`, and `work.finetune`, `work.probe` and `work.predict` are the plain
functions of those names in ssl_harness. `work` only fills in the job's settings, and saves each
result, so that a run can stop and go on. Edit freely: if an edit changes what is computed, the
work that depends on it is done again. docs/extending.md says which edits can go unnoticed.
"""

import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import crosssiam
import frechet
import ood
from ssl_harness import embed, released
from ssl_harness.commands import COMMANDS
from ssl_harness.commands._dryrun import dry_run
from ssl_harness.commands._runner import run_plan
from ssl_harness.device import device_of
from ssl_harness.errors import clear_failures
from ssl_harness.networks import copy_to
from ssl_harness.options.cli import parse
from ssl_harness.options.methods import OBJECTIVES, RULES
from ssl_harness.randomness import generator_for
from ssl_harness.released.versions import match_code
from ssl_harness.work._findings import Findings, Verdict
from ssl_harness.work._samples import compare_samples
from ssl_harness.work.jobs import Job
from ssl_harness.work.lab import Lab
from ssl_harness.work.plan import make_plan
from ssl_harness.work.specs import Pretraining
from ssl_harness.work.stored import Work


def bayesian_ssl(lab: Lab, job: Job) -> Findings:
    """P1, section 4: sample encoders, fine-tune each one, and average their predictions."""
    work = Work(lab, job)
    train, test = job.inputs.train, job.inputs.test

    # Without labels, draw S encoders from the posterior. The latest comes first.
    encoders = []
    for run in job.runs:  # one run, except for EnsembleBYOL, which takes an encoder from each
        encoders += sample_encoders(work, run, job.inputs.unlabelled.x)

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
    encoders = sample_encoders(work, job.runs[0], train.x, folds)  # k of them from each cycle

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
            measure = partial(fold_distances, seed=job.seed)
            work.found.add(work.distances(measure, encoders[i], *sets), members=1, fold=i)
        if job.wants("membership"):  # our addition: a sharper test for a leak
            assess_membership(work, encoders[i], folds, i)

    for size in job.sizes:  # section 6.2: the k networks as an ensemble, then their samples too
        ensemble = [logits[:size] for logits in logits_by_set]
        assess(work.found, ensemble, "linear_accuracy")
    return work.found


def sample_encoders(
    work: Work, run: Pretraining, x: Tensor, folds: Tensor | None = None
) -> list[nn.Module]:
    """Pre-train on the images x, with the settings in `run`.

    A method is a row of OBJECTIVES crossed with a row of RULES, in ssl_harness/options/methods.py.
    P1's BBYOL is `byol.BYOL` with `csghmc.CSGHMC`, and keeps the encoders of its last few cycles.
    Its baselines use SGD. P2 trains `crosssiam.CrossSiam` with one long cycle of `CyclicSGD`.
    """
    networks = work.networks(run, x, folds)  # encoder, projector and predictor; in P2, k of each
    if run.objective == "Random":
        return work.untrained(run, networks[0].encoder)

    model = OBJECTIVES[run.objective].build(networks, run)  # BYOL, SimCLR, ParaSiam or CrossSiam
    theta = [weight for weight in model.parameters() if weight.requires_grad]  # not the targets
    views = work.two_views(run, x, folds)
    K = len(views) // run.cycles  # the steps in a cycle
    sampler = RULES[run.rule].build(theta, run, views.n, K)  # CSGHMC, CyclicSGD or plain SGD
    return work.sample(run, model, sampler, views, K)  # Algorithm 1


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


def fold_distances(
    encoder: nn.Module, x_train: Tensor, x_val: Tensor, x_test: Tensor, seed: int
) -> dict[str, float]:
    """P2, Tables 2 and 3, for one network, each figure with its noise floor.

    After a leak, the validation images would lie close to the training images, and far from the
    test images: a low train-val ratio, and a high val-test ratio.
    """
    images = {"train": x_train, "val": x_val, "test": x_test}
    device = device_of(encoder)  # the embeddings [n, D] go there: a GPU is much faster
    z = {name: F.normalize(embed(encoder, x), dim=1).to(device) for name, x in images.items()}
    floor = partial(frechet.noise_floor, generator=generator_for("floor", seed))
    scores = {}
    for prefix, distance in ("", frechet.frechet_distance), ("floor_", floor):
        for a, b in ("train", "test"), ("train", "val"), ("val", "test"):
            scores[f"{prefix}fd_{a}_{b}"] = distance(z[a], z[b])
        # Section 5.2 names FD(val, test) as the denominator; Table 3 uses FD(train, test).
        denominator = max(scores[f"{prefix}fd_train_test"], 1e-12)  # it is 0 after a collapse
        for pair in "train_val", "val_test":
            scores[f"{prefix}ratio_{pair}"] = scores[f"{prefix}fd_{pair}"] / denominator
    return scores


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


# Scripts may still import the functions that this file had in earlier releases.
__getattr__ = partial(released.from_evaluate, globals())

if __name__ == "__main__":
    raise SystemExit(main())
