"""Both papers, end to end: `python evaluate.py --quick`.

`sample_and_average` is the method of P1 (Bayesian self-supervised learning), and `cross_validate`
that of P2 (CrossSiam). A `job` is one method at one seed, with its images and its settings.

Each pre-training is kept under --out, and so are each finished job's numbers. What a command
trains depends on whether the code is as we released it. (Comments do not count.)

- Unedited code reuses its work. It skips a job that has finished with the same flags, and goes on
  with one that was stopped. With other flags for fine-tuning or scoring, it only fine-tunes again.
- Edited code trains all the --methods that it names afresh, even if it has run them before.
  --resume makes it reuse its own work, as unedited code does. After a stop, the same command ends
  with a message, which asks for --resume, or for --retrain to start again.
- --adopt pre-trains nothing. It fine-tunes and scores the last encoders that any version of the
  code has made with these settings for pre-training. If there are none, it ends with a message.

The report also keeps the methods that earlier commands ran with the same settings and images. It
says which version of the code each is from.
"""

from collections.abc import Callable, Sequence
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
from ssl_harness import finetune, predict, probe, two_views
from ssl_harness.commands.run import plan_jobs, report, run_jobs, run_tool
from ssl_harness.errors import clear_failures
from ssl_harness.options.methods import Objective, Rule, Wiring
from ssl_harness.prediction import embed_on
from ssl_harness.randomness import generator_for
from ssl_harness.work import extras
from ssl_harness.work.chain import new_networks, view_settings
from ssl_harness.work.jobs import Job, Pretraining
from ssl_harness.work.stored import sample_or_load


def main(argv: Sequence[str] | None = None) -> int:
    with clear_failures():  # a user's mistake ends in one message
        if run_tool(argv):  # `predict` or `compare`
            return 0
        wiring = Wiring(OBJECTIVES, RULES, AUGMENTATIONS)  # the tables at the end of this file
        plan = plan_jobs(argv, wiring, __file__)  # from the flags to the jobs
        if not plan.request.dry_run:
            run_jobs(plan, run_paper)  # run_paper(job), for each method and seed
            report(plan)  # from the results that they, and earlier jobs, have stored
    return 0


def run_paper(job: Job) -> list[nn.Sequential]:
    """Returns the job's ensemble. One job's is saved as model.pt."""
    if job.folds > 1:
        return cross_validate(job)
    return sample_and_average(job)


def sample_and_average(job: Job) -> list[nn.Sequential]:
    """P1, section 4: sample encoders, fine-tune each one, and average their predictions."""
    # Without labels, draw encoders from the posterior. Only EnsembleBYOL has several runs.
    encoders = []
    for run in job.runs:
        encoders += pretrain(job, run)

    # Section 5.2: with a share of the labels, each encoder becomes one member of an ensemble.
    x, y = job.train.x, job.train.y
    for share in job.settings.labels:
        options = job.finetune_options(share)
        rates = extras.fair_rates(job, encoders, options)  # one for each encoder
        members = []
        for i, encoder in enumerate(encoders):
            options["lr"] = rates[i]
            number = i if job.settings.own_seeds else 0  # it seeds the new head, and the batches
            members.append(finetune(encoder, x, y, member=number, **options, **job.checkpoint()))
        score(job, members, job.ensemble_sizes, "accuracy", labels=share)
        extras.reseed(job, encoders[0], members[0], options, score)  # our control for averaging

    extras.study(job, encoders)  # our additions: probes, and how far the samples lie apart
    return members  # those with the most labels


def pretrain(job: Job, run: Pretraining) -> list[nn.Module]:
    """Algorithm 1, at the settings `run`. Returns the last cycles' encoders, the latest first."""
    x = job.unlabelled.x
    folds = deal(job) if run.folds > 1 else None
    nets = new_networks(job, run, x, folds)  # one, or k in P2
    if run.objective == "Random":  # the baseline that is not pre-trained
        return sample_or_load(job, run, nn.ModuleList(encoder for encoder, _, _ in nets))

    model = OBJECTIVES[run.objective].build(nets, run)  # for BBYOL, a byol.BYOL
    options = view_settings(run, job.device, transform=own_augmentation(run))
    views = two_views(x, folds=folds, **options)  # lines 2-4
    K = len(views) // run.cycles  # the steps in a cycle
    theta = [weight for weight in model.parameters() if weight.requires_grad]  # not the target's
    sampler = RULES[run.rule].build(theta, run, views.n, K)  # for BBYOL, a csghmc.CSGHMC
    return sample_or_load(job, run, model, sampler, views, K)  # csghmc.sample, with checkpoints


def score(job: Job, members: list, sizes: list[int], metric: str, **keys: Any) -> None:
    """P1, section 4: average the first S members, for each S in `sizes`, and score that.

    `metric` is what the accuracy is called in the results.
    """
    y = job.test.y
    logits = []  # for the test images, and then for each foreign set: [members, N, C]
    with extras.noting_distances(job, members) as distances:  # our addition
        for images in job.test, *job.ood:
            logits.append(torch.stack([predict(member, images.x) for member in members]))

    for S in sizes:  # 1 is "BBYOL", and more are "BBYOL ENS"
        first_S = [each[:S] for each in logits]
        averages = [extras.in_parts(ood.marginalize, each) for each in first_S]
        inside, *outsides = averages  # log p(y | x): [N, C]
        row = keys | {"members": S}  # what these scores are filed under in results.json
        job.report({metric: ood.accuracy(inside, y), "nll": ood.nll(inside, y)}, **row)

        # Section 5.3: is it less sure of foreign images than of the test images?
        for images, outside in zip(job.ood, outsides, strict=True):
            auroc = ood.auroc(ood.entropy(inside), ood.entropy(outside))
            job.report({"auroc": auroc}, ood=images.name, **row)

        extras.score(job, first_S, averages, distances, metric, row)  # our additions, such as ECE


def cross_validate(job: Job) -> list[nn.Sequential]:
    """P2, section 4: train k networks on k folds, probe each, and compare its embeddings."""
    x, y, k = job.train.x, job.train.y, job.folds
    folds = deal(job)
    encoders = pretrain(job, job.runs[0])  # networks 0 to k − 1, for each sample

    # Section 4.1: a linear probe for each encoder, on the folds that its network trained on.
    members = []
    for number, encoder in enumerate(encoders):
        seen = folds != number % k
        members.append(probe(encoder, x[seen], y[seen], **job.probe_options(), **job.checkpoint()))

    for i in range(k):
        score(job, [members[i]], [1], "linear_accuracy", fold=i)
        if "distances" in job.measures:  # section 4.2: has its validation fold leaked into it?
            sets = {"train": x[folds != i], "val": x[folds == i], "test": job.test.x}
            job.report(fold_distances(job, encoders[i], sets), members=1, fold=i)

    score(job, members, job.ensemble_sizes, "linear_accuracy")  # section 6.2: all k together
    extras.study_folds(job, encoders, folds)  # our additions, such as a sharper test for a leak
    return members


def deal(job: Job) -> Tensor:
    """P2, section 4.3: each training image's fold, by `crosssiam.stratified_folds`."""
    return job.train.folds(job.folds, job.seed)


def fold_distances(job: Job, encoder: nn.Module, sets: dict[str, Tensor]) -> dict[str, float]:
    """P2, Tables 2 and 3, each figure with its noise floor. A leak moves val towards train."""
    z = {name: F.normalize(embed_on(job.device, encoder, x)) for name, x in sets.items()}
    random = generator_for("floor", job.seed)
    found = {}
    for a, b in ("train", "test"), ("train", "val"), ("val", "test"):
        found[f"fd_{a}_{b}"] = frechet.frechet_distance(z[a], z[b])
        found[f"floor_fd_{a}_{b}"] = frechet.noise_floor(z[a], z[b], generator=random)
    for kind in "", "floor_":  # section 5.2 divides by FD(val, test), but Table 3 does as we do
        denominator = max(found[f"{kind}fd_train_test"], 1e-12)  # it is 0 after a collapse
        for pair in "train_val", "val_test":
            found[f"{kind}ratio_{pair}"] = found[f"{kind}fd_{pair}"] / denominator
    return found


# A method is an objective with a rule: BBYOL is "BYOL" with "csghmc".
# An objective builds the model. Each of its `nets` is an encoder, a projector g and a predictor f.


def new_byol(nets: Any, run: Pretraining) -> nn.Module:
    encoder, g, f = nets[0]
    return byol.BYOL(encoder, g, f, run.tau)


def new_simclr(nets: Any, run: Pretraining) -> nn.Module:
    encoder, g, _ = nets[0]
    return simclr.SimCLR(encoder, g, run.simclr_temperature)


def new_parasiam(nets: Any, run: Pretraining) -> nn.Module:
    return crosssiam.ParaSiam([byol.BYOL(encoder, g, f, run.tau) for encoder, g, f in nets])


def new_crosssiam(nets: Any, run: Pretraining) -> nn.Module:
    return crosssiam.CrossSiam([byol.BYOL(encoder, g, f, run.tau) for encoder, g, f in nets])


# A rule builds what moves the weights θ, given n images and K steps in a cycle.


def new_csghmc(theta: Any, run: Pretraining, n: int, K: int) -> torch.optim.Optimizer:
    beta, T = run.momentum, run.temperature
    return csghmc.CSGHMC(theta, run.lr, n, K, beta, T, run.explore, run.prior_scale)


def new_sgd(theta: Any, run: Pretraining, n: int, K: int) -> torch.optim.Optimizer:
    return SGD(theta, run.lr, momentum=run.momentum, weight_decay=decay(run, n))


def new_cyclic_sgd(theta: Any, run: Pretraining, n: int, K: int) -> torch.optim.Optimizer:
    return csghmc.CyclicSGD(theta, run.lr, K, momentum=run.momentum, weight_decay=decay(run, n))


def decay(run: Pretraining, n: int) -> float:
    """SGD's weight decay. The prior N(0, σ² I), shared among n images, is a decay of 1 / (n σ²)."""
    return 1 / (n * run.prior_scale**2) if run.prior else run.weight_decay


# An augmentation follows the usual crops and colour changes, in a method such as "BBYOL+blur".


def blur(views: Tensor, run: Pretraining) -> Tensor:
    """An example, which blurs half of the views: [N, 3, S, S] from 0 to 1."""
    blurred = F.avg_pool2d(views, 3, stride=1, padding=1, count_include_pad=False)
    is_chosen = torch.rand(len(views), 1, 1, 1, device=views.device) < 0.5
    return torch.where(is_chosen, blurred, views)


def own_augmentation(run: Pretraining) -> Callable[[Tensor], Tensor] | None:
    if not run.augmentation:
        return None
    return lambda views: AUGMENTATIONS[run.augmentation](views, run)


# ssl_harness/options/methods.py explains the other arguments of a row.
OBJECTIVES = {
    "BYOL": Objective(new_byol, settings=("tau",)),
    "SimCLR": Objective(new_simclr, settings=("simclr_temperature",), per_cycle=1),
    "ParaSiam": Objective(new_parasiam, settings=("tau",), cross_validated=True),
    "CrossSiam": Objective(new_crosssiam, settings=("tau",), cross_validated=True),
}
RULES = {
    "sgd": Rule(new_sgd, sampler=False, cyclical=False),
    "cyclic": Rule(new_cyclic_sgd, sampler=False),
    "csghmc": Rule(new_csghmc, step=0.5),
}
AUGMENTATIONS = {
    "blur": blur,
}

if __name__ == "__main__":
    raise SystemExit(main())
