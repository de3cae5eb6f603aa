"""Both papers, end to end: `python evaluate.py --quick`.

`sample_and_average` is the method of P1 (Bayesian self-supervised learning), and `cross_validate`
that of P2 (CrossSiam). Each is called once for every method and seed.

`work` holds the images and settings for that method and seed. It trains and predicts through the
plain functions in the files that the comments name, and saves each result, so that a stopped run
can go on. Edit freely: if you change a statement that pre-training, fine-tuning or any other stage
depends on, that stage is done again. Comments are free (docs/extending.md).
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import byol
import crosssiam
import csghmc
import frechet
import ood
import simclr
from ssl_harness import embed, released
from ssl_harness.commands import run_command
from ssl_harness.randomness import generator_for
from ssl_harness.work.specs import Pretraining
from ssl_harness.work.stored import Work


def sample_and_average(work: Work) -> list[nn.Sequential]:
    """P1, section 4: sample encoders, fine-tune each one, and average their predictions."""
    # Without labels, draw encoders from the posterior: the last few samples, the latest first.
    encoders = []
    for run in work.runs:  # one run, except for EnsembleBYOL, which takes an encoder from each
        encoders += sample_encoders(work, run, work.unlabelled.x)

    # Section 5.2: with a share of the labels, each encoder becomes one member of an ensemble.
    x, y = work.train.x, work.train.y
    for share in work.labels:  # see ssl_harness/finetuning.py
        members = [work.finetune(encoder, x, y, share) for encoder in encoders]
        score_ensembles(work, members, work.sizes, "accuracy", labels=share)

    work.study(encoders)  # our additions, in ssl_harness/work/_extras.py: probes and figures
    return members  # those of the last share, which are saved as model.pt


def cross_validate(work: Work) -> list[nn.Sequential]:
    """P2, section 4: train k networks on k folds, probe each, and compare its embeddings."""
    # Sections 4.3 and 3: deal the images into folds, and train the k networks together.
    x, y, k = work.train.x, work.train.y, work.runs[0].folds
    folds = crosssiam.stratified_folds(y, k, generator_for("folds", work.seed))
    encoders = sample_encoders(work, work.runs[0], x, folds)  # networks 0 to k − 1, for each sample

    # Section 4.1: a linear probe for each encoder, on the folds that its network trained on.
    members = []
    for number, encoder in enumerate(encoders):
        seen = folds != number % k
        members.append(work.probe(encoder, x[seen], y[seen]))  # see ssl_harness/probing.py

    for i in range(k):  # each network by itself, as training left it
        score_ensembles(work, [members[i]], [1], "linear_accuracy", fold=i)
        if work.job.wants_distances:  # section 4.2: has its validation fold leaked into it?
            sets = x[folds != i], x[folds == i], work.test.x
            distances = work.distances(partial(fold_distances, seed=work.seed), encoders[i], *sets)
            work.report(distances, members=1, fold=i)

    score_ensembles(work, members, work.sizes, "linear_accuracy")  # section 6.2: all k together
    work.study(encoders)  # our addition: the membership test, a sharper test for a leak
    return members


def sample_encoders(
    work: Work, run: Pretraining, x: Tensor, folds: Tensor | None = None
) -> list[nn.Module]:
    """Pre-train on the images x. `run` holds the settings, and names an objective and a rule.

    BBYOL is "BYOL" with "csghmc", and CrossSiam is "CrossSiam" with one long cycle of "cyclic".
    The other methods are listed in ssl_harness/options/experiments.py.
    """
    networks = work.networks(run, x, folds)  # one, or k in P2: see ssl_harness/work/lab.py
    if run.objective == "Random":
        return work.untrained(run, networks[0].encoder)

    # To add an objective or a rule, add it to ssl_harness/options/methods.py: `your_...` builds it.
    model = work.your_objective(run, networks) or objective(run, networks)
    theta = [weight for weight in model.parameters() if weight.requires_grad]  # not the target's
    views = work.two_views(run, x, folds)  # a pair for each step: see ssl_harness/views.py
    n = len(x) * (run.folds - 1) // run.folds if run.folds > 1 else len(x)  # one network's images
    K = len(views) // run.cycles  # the steps in a cycle
    sampler = work.your_rule(run, theta, n, K) or update_rule(run, theta, n, K)
    return work.sample(run, model, sampler, views, K)  # csghmc.sample; the last cycles' encoders


def objective(run: Pretraining, networks: Any) -> nn.Module:
    """The model with its loss. A network is an encoder, a projector g and a predictor f."""
    encoder, projector, predictor = networks[0]
    match run.objective:
        case "BYOL":
            return byol.BYOL(encoder, projector, predictor, run.tau)
        case "SimCLR":
            return simclr.SimCLR(encoder, projector, run.simclr_temperature)
        case "ParaSiam":
            return crosssiam.ParaSiam([byol.BYOL(e, g, f, run.tau) for e, g, f in networks])
        case "CrossSiam":
            return crosssiam.CrossSiam([byol.BYOL(e, g, f, run.tau) for e, g, f in networks])
    raise ValueError(f"no objective is called {run.objective}")


def update_rule(run: Pretraining, theta: Any, n: int, K: int) -> torch.optim.Optimizer:
    """What moves the weights θ: the sampler, or SGD with or without its cycles."""
    decay = 1 / n if run.prior else run.weight_decay  # for SGD; CSGHMC adds the prior itself
    match run.rule:
        case "csghmc":
            return csghmc.CSGHMC(theta, run.lr, n, K, run.momentum, run.temperature, run.explore)
        case "cyclic":
            return csghmc.CyclicSGD(theta, run.lr, K, momentum=run.momentum, weight_decay=decay)
        case "sgd":
            return torch.optim.SGD(theta, run.lr, momentum=run.momentum, weight_decay=decay)
    raise ValueError(f"no update rule is called {run.rule}")


def score_ensembles(
    work: Work, members: list[nn.Sequential], sizes: list[int], accuracy: str, **keys: Any
) -> None:
    """Score the first S members, for each S in `sizes`. 1 is "BBYOL", and more are "BBYOL ENS"."""
    sets, y = [work.test, *work.ood], work.test.y  # the test images, then each set of foreign ones
    logits = [torch.stack([work.predict(m, images.x) for m in members]) for images in sets]
    for S in sizes:
        row = keys | {"members": S}  # what these scores are filed under in results.json

        # P1, section 4: the model average. For each set, logits [S, N, C] -> log p(y | x) [N, C]
        averages = [ood.marginalize(each[:S]) for each in logits]
        inside, *outsides = averages

        # Section 5.2: accuracy and negative log-likelihood on the test images
        work.report({accuracy: ood.accuracy(inside, y), "nll": ood.nll(inside, y)}, **row)

        # Section 5.3: is it less sure of foreign images than of the test images?
        for images, outside in zip(work.ood, outsides, strict=True):
            auroc = ood.auroc(ood.entropy(inside), ood.entropy(outside))
            work.report({"auroc": auroc}, ood=images.name, **row)

        work.add_scores(members[:S], logits, averages, **row)  # our additions, such as ECE


def fold_distances(
    encoder: nn.Module, x_train: Tensor, x_val: Tensor, x_test: Tensor, seed: int
) -> dict[str, float]:
    """P2, Tables 2 and 3, for one network, each figure with its noise floor.

    After a leak, the validation images would lie close to the training images, and far from the
    test images: a low train-val ratio, and a high val-test ratio.
    """
    images = {"train": x_train, "val": x_val, "test": x_test}
    device = next(encoder.parameters()).device  # the embeddings [n, D] go there, for speed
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


def main(argv: Sequence[str] | None = None) -> int:
    """Read the flags, load the images, run each job, and write the report."""
    return run_command(argv, p1=sample_and_average, p2=cross_validate)


released.serve(globals())  # only for older scripts, which use names that this file once had

if __name__ == "__main__":
    raise SystemExit(main())
