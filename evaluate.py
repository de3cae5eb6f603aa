"""Both papers, end to end: `python evaluate.py --quick`.

`sample_and_average` is the method of P1 (Bayesian self-supervised learning), and `cross_validate`
that of P2 (CrossSiam). Each is called with a `job`: one method's images and settings at one seed.

`finetune`, `probe` and `predict` are the plain functions of ssl_harness, and `sample` runs
csghmc.sample, in versions that keep their results under --out. Edit freely. What our code has done
is reused, and a stage that runs your code is run every time (docs/extending.md).

On a CPU, --quick takes 8 cycles of 156 steps, with lr = 0.2, β = 0.9, T = 0.1 and τ = 0.9. It keeps
4 samples, and fine-tunes each for 6 epochs on a tenth of the labels. The report lists all settings.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import SGD

import byol
import crosssiam
import csghmc
import frechet
import ood
import simclr
from ssl_harness import embed, two_views
from ssl_harness.commands.run import run_command
from ssl_harness.options.methods import Objective, Rule, Wiring
from ssl_harness.randomness import generator_for
from ssl_harness.work import extras
from ssl_harness.work.chain import new_networks, view_settings
from ssl_harness.work.jobs import Job, Pretraining
from ssl_harness.work.stored import finetune, predict, probe, sample

# A method is an objective with a rule: BBYOL is "BYOL" with "csghmc". `run` holds its settings.
OBJECTIVES = {  # each of `nets` is an encoder, a projector g and a predictor f
    "BYOL": Objective(lambda nets, run: byols(nets, run)[0], settings=("tau",)),
    "SimCLR": Objective(
        lambda nets, run: simclr.SimCLR(nets[0][0], nets[0][1], run.simclr_temperature),
        settings=("simclr_temperature",),
        per_cycle=1,  # the others save two more snapshots a cycle, for the experiment `ood`
    ),
    "ParaSiam": Objective(
        lambda nets, run: crosssiam.ParaSiam(byols(nets, run)),
        settings=("tau",),
        cross_validated=True,
    ),
    "CrossSiam": Objective(
        lambda nets, run: crosssiam.CrossSiam(byols(nets, run)),
        settings=("tau",),
        cross_validated=True,
    ),
}
RULES = {  # what moves the weights θ, given n images and K steps in a cycle
    "sgd": Rule(
        lambda theta, run, n, K: SGD(theta, run.lr, **sgd_settings(run, n)),
        sampler=False,
        cyclical=False,
    ),
    "cyclic": Rule(
        lambda theta, run, n, K: csghmc.CyclicSGD(theta, run.lr, K, **sgd_settings(run, n)),
        sampler=False,
    ),
    "csghmc": Rule(
        lambda theta, run, n, K: csghmc.CSGHMC(
            theta, run.lr, n, K, run.momentum, run.temperature, run.explore
        ),
        step=0.5,  # only for the figure of step sizes
    ),
}


def byols(nets: Any, run: Pretraining) -> list[byol.BYOL]:
    return [byol.BYOL(encoder, g, f, run.tau) for encoder, g, f in nets]


def sgd_settings(run: Pretraining, n: int) -> dict[str, Any]:
    return {"momentum": run.momentum, "weight_decay": 1 / n if run.prior else run.weight_decay}


def pretrain(job: Job, run: Pretraining) -> list[nn.Module]:
    """Algorithm 1. Returns the encoders of the last `run.samples` cycles, the latest first."""
    x, folds = job.unlabelled.x, deal(job) if run.folds > 1 else None
    nets = new_networks(job, run, x, folds)  # one, or k in P2; --whiten fixes the first layer
    if run.objective == "Random":
        return sample(job, run, nets[0][0])  # the encoder as it starts
    model = OBJECTIVES[run.objective].build(nets, run)
    views = two_views(x, folds=folds, **view_settings(run, job.device))  # a pair for each step
    K = len(views) // run.cycles
    theta = [weight for weight in model.parameters() if weight.requires_grad]  # not the target's
    sampler = RULES[run.rule].build(theta, run, views.n, K)
    return sample(job, run, model, sampler, views, K)  # the earlier cycles are the burn-in


def sample_and_average(job: Job) -> list[nn.Sequential]:
    """P1, section 4: sample encoders, fine-tune each one, and average their predictions."""
    encoders = [e for run in job.runs for e in pretrain(job, run)]  # only EnsembleBYOL has several
    x, y = job.train.x, job.train.y
    own = job.settings.own_seeds  # without that, all members get one head and one order of batches
    for share in job.settings.labels:  # section 5.2; see ssl_harness/finetuning.py
        options = job.finetune_options(share) | {"labels": share}
        members = [finetune(e, x, y, member=i * own, **options) for i, e in enumerate(encoders)]
        score(job, members, job.ensemble_sizes, "accuracy", labels=share)
        if job.reseeds > 1:  # our control: would one sample, fine-tuned as often, gain as much?
            more = [finetune(encoders[0], x, y, member=i, **options) for i in range(1, job.reseeds)]
            name = f"{job.method_name} reseeded"
            score(job, [members[0], *more], [job.reseeds], "accuracy", labels=share, method=name)
    extras.study(job, encoders)  # our additions: probes, and how far the samples lie apart
    return members  # those of the last share, which are saved as model.pt


def score(job: Job, members: list, sizes: list[int], metric: str, **keys: Any) -> None:
    """Score the first S members, for each S in `sizes`. 1 is "BBYOL", and more are "BBYOL ENS"."""
    sets, y = [job.test, *job.ood], job.test.y  # the test images, then each set of foreign ones
    logits = [torch.stack([predict(m, images.x) for m in members]) for images in sets]
    for S in sizes:
        # P1, section 4: the model average. For each set, logits [S, N, C] -> log p(y | x) [N, C]
        averages = [extras.in_parts(ood.marginalize, each[:S]) for each in logits]
        inside, *outsides = averages  # `in_parts` only saves memory: some images at a time
        row = keys | {"members": S}  # what these scores are filed under in results.json
        job.report({metric: ood.accuracy(inside, y), "nll": ood.nll(inside, y)}, **row)
        # Section 5.3: is it less sure of foreign images than of the test images?
        for images, outside in zip(job.ood, outsides, strict=True):
            auroc = ood.auroc(ood.entropy(inside), ood.entropy(outside))
            job.report({"auroc": auroc}, ood=images.name, **row)
        extras.score(job, members[:S], logits, averages, metric, row)  # ECE, AUROC by distance


def deal(job: Job) -> Tensor:
    """P2, section 4.3: each training image's fold."""
    return crosssiam.stratified_folds(job.train.y, job.folds, generator_for("folds", job.seed))


def cross_validate(job: Job) -> list[nn.Sequential]:
    """P2, section 4: train k networks on k folds, probe each, and compare its embeddings."""
    x, y, k, folds = job.train.x, job.train.y, job.folds, deal(job)
    encoders, members = pretrain(job, job.runs[0]), []  # networks 0 to k − 1, for each sample
    for number, encoder in enumerate(encoders):  # section 4.1; see ssl_harness/probing.py
        seen = folds != number % k
        members.append(probe(encoder, x[seen], y[seen], **job.probe_options()))
    for i in range(k):
        score(job, [members[i]], [1], "linear_accuracy", fold=i)
        if "distances" in job.measures:  # section 4.2: has its validation fold leaked into it?
            sets = {"train": x[folds != i], "val": x[folds == i], "test": job.test.x}
            job.report(fold_distances(job, encoders[i], sets), members=1, fold=i)
    score(job, members, job.ensemble_sizes, "linear_accuracy")  # section 6.2: all k together
    extras.study(job, encoders)  # our addition: the membership test, a sharper test for a leak
    return members


def fold_distances(job: Job, encoder: nn.Module, sets: dict[str, Tensor]) -> dict[str, float]:
    """P2, Tables 2 and 3, each figure with its noise floor. A leak moves val towards train."""
    z = {name: F.normalize(embed(encoder, x, job.device)) for name, x in sets.items()}
    random, found = generator_for("floor", job.seed), {}
    for a, b in ("train", "test"), ("train", "val"), ("val", "test"):
        found[f"fd_{a}_{b}"] = frechet.frechet_distance(z[a], z[b])
        found[f"floor_fd_{a}_{b}"] = frechet.noise_floor(z[a], z[b], generator=random)
    for kind in "", "floor_":  # section 5.2 divides by FD(val, test), but Table 3 does as we do
        denominator = max(found[f"{kind}fd_train_test"], 1e-12)  # it is 0 after a collapse
        for pair in "train_val", "val_test":
            found[f"{kind}ratio_{pair}"] = found[f"{kind}fd_{pair}"] / denominator
    return found


def main(argv: Sequence[str] | None = None) -> int:
    """Read the flags, load the images, run each job, and write the report."""
    return run_command(
        argv, Wiring(OBJECTIVES, RULES, pretrain, sample_and_average, cross_validate)
    )


if __name__ == "__main__":
    raise SystemExit(main())
