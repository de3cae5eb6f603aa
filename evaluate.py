"""Both papers, end to end: `python evaluate.py --quick`.

`assemble` builds a method from the idea files. `bayesian_ssl` and `cross_validation` follow
the method sections of P1 and P2. Data, training loops and reports are in ssl_harness/.
"""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import byol
import crosssiam
import csghmc
import frechet
import ood
import simclr
from ssl_harness.errors import clear_failures
from ssl_harness.networks import Parts
from ssl_harness.options.cli import parse
from ssl_harness.report.results import Findings, Verdict
from ssl_harness.work.downstream import embed, finetune, predict, probe
from ssl_harness.work.dryrun import dry_run
from ssl_harness.work.jobs import Job
from ssl_harness.work.plan import make_plan
from ssl_harness.work.pretrain import Learner, pretrain
from ssl_harness.work.runner import run_plan
from ssl_harness.work.specs import Distances, Finetuning, Member, Pretraining, Probe
from ssl_harness.work.training import Lab, generator_for


def assemble(run: Pretraining, parts: list[Parts], n: int, cycle_steps: int) -> Learner:
    """A method is an objective crossed with an update rule. Each network trains on n images."""
    objectives: dict[str, Any] = {
        "BYOL": lambda: byol.BYOL(*parts[0], run.tau),
        "SimCLR": lambda: simclr.SimCLR(*parts[0][:2], run.simclr_temperature),
        "ParaSiam": lambda: crosssiam.ParaSiam([byol.BYOL(*p, run.tau) for p in parts]),
        "CrossSiam": lambda: crosssiam.CrossSiam([byol.BYOL(*p, run.tau) for p in parts]),
    }
    objective = objectives[run.objective]()
    theta = [parameter for parameter in objective.parameters() if parameter.requires_grad]

    optimizer: torch.optim.Optimizer
    if sampler := run.rule == "csghmc":
        optimizer = csghmc.CSGHMC(
            theta, run.lr, n, cycle_steps, run.momentum, run.temperature, run.explore
        )
    else:
        decay = 1 / n if run.prior else run.weight_decay  # the prior N(0, I) of Eq. 7
        optimizer = torch.optim.SGD(theta, run.lr, run.momentum, weight_decay=decay)

    period = 1 if run.rule == "sgd" else cycle_steps  # a cycle of one step is a constant rate
    rate = partial(csghmc.cyclical_lr, cycle_steps=period, lr0=run.lr)
    ends = [k for k in range(run.cycles * cycle_steps + 1) if csghmc.is_sample(k, cycle_steps)]
    return Learner(objective, optimizer, rate, sampler, ends)


def bayesian_ssl(lab: Lab, job: Job) -> Findings:
    """P1, section 4: sample encoders, fine-tune each one, and average their predictions."""
    found, train, test = Findings(job), job.inputs.train, job.inputs.test
    for run in job.runs:  # one, or EnsembleBYOL's several
        history = pretrain(lab, run, job.name, job.inputs.unlabelled.pixels, assemble)
    found.trace(history)

    if 1 in job.sizes:  # what the last encoder has learned by itself
        frozen = job.probe(job.members[0])
        found.check_spread(probe(lab, frozen, train))
        found.add({"linear_accuracy": ood.accuracy(predict(lab, frozen, test), test.y)}, members=1)

    for labels in job.settings.labels:
        classifiers = [job.finetuning(member, labels) for member in job.members]
        for i, classifier in enumerate(classifiers, 1):
            finetune(lab, classifier, f"{job.name}, member {i}", train)
        for size in job.sizes:
            score(lab, found, classifiers[:size], "accuracy", labels=labels)
    return found


def cross_validation(lab: Lab, job: Job) -> Findings:
    """P2, section 4: train k networks on k folds, probe each, and compare its embeddings."""
    found, train, k = Findings(job), job.inputs.train, job.folds
    folds = crosssiam.stratified_folds(train.y, k, generator_for("folds", job.seed))
    found.trace(pretrain(lab, job.runs[0], job.name, train.pixels, assemble, folds))

    probes = [job.probe(member) for member in job.members]
    for frozen in probes:  # section 4.1: a probe sees its own network's training folds
        found.check_spread(probe(lab, frozen, train, allowed=folds != frozen.member.fold))
    for i, frozen in enumerate(probes[:k]):  # each network as training left it
        score(lab, found, [frozen], "linear_accuracy", fold=i)
        if job.wants_distances:
            compute = partial(distances, lab, job, frozen.member, folds)
            spec = Distances(frozen.member, job.inputs.test.key)
            found.add(lab.store.once(spec, compute), members=1, fold=i)

    for size in job.sizes:  # section 6.2: the k networks as an ensemble, then their samples too
        score(lab, found, probes[:size], "linear_accuracy")
    return found


def distances(lab: Lab, job: Job, member: Member, folds: Tensor) -> dict[str, float]:
    """P2, Tables 2 and 3, for one network, each figure with its noise floor."""
    z, z_test = (
        F.normalize(embed(lab, member, images.pixels), dim=1)
        for images in (job.inputs.train, job.inputs.test)
    )
    sets = {"train": z[folds != member.fold], "val": z[folds == member.fold], "test": z_test}
    floor = partial(frechet.noise_floor, generator=generator_for("floor", job.seed))
    found = {}
    for prefix, measure in (("", frechet.frechet_distance), ("floor_", floor)):
        for a, b in (("train", "test"), ("train", "val"), ("val", "test")):
            found[f"{prefix}fd_{a}_{b}"] = measure(sets[a], sets[b])
        # Section 5.2 names FD(val, test) as the denominator; Table 3 uses FD(train, test).
        denominator = max(found[f"{prefix}fd_train_test"], 1e-12)  # it is 0 after a collapse
        for pair in ("train_val", "val_test"):
            found[f"{prefix}ratio_{pair}"] = found[f"{prefix}fd_{pair}"] / denominator
    return found


def score(
    lab: Lab, found: Findings, members: Sequence[Finetuning | Probe], accuracy: str, **keys: Any
) -> None:
    """P1, sections 5.2 and 5.3: one ensemble on the test images, and against each OOD set."""
    test, foreign = found.job.inputs.test, found.job.inputs.ood
    keys["members"] = len(members)
    logits = [
        torch.stack([predict(lab, m, images) for m in members]) for images in (test, *foreign)
    ]
    inside, *outside = map(judge, logits)

    p, y = inside.log_probs, test.y
    found.add({accuracy: ood.accuracy(p, y), "nll": ood.nll(p, y), "ece": ood.ece(p, y)}, **keys)
    found.add({"entropy": inside.entropy.mean().item()}, **keys)
    if len(members) > 1:
        found.add({"agreement": ood.agreement(logits[0])}, **keys)
    for images, out in zip(foreign, outside, strict=True):
        metrics = {
            "auroc": ood.auroc(inside.entropy, out.entropy),
            "auroc_max_prob": ood.auroc(-p.amax(dim=1), -out.log_probs.amax(dim=1)),
            "ood_entropy": out.entropy.mean().item(),
            "kl_from_uniform": ood.kl_from_uniform(out.log_probs),
        }
        if len(members) > 1:  # one member cannot disagree with itself
            metrics["auroc_mutual_information"] = ood.auroc(inside.information, out.information)
        found.add(metrics, ood=images.name, **keys)
    found.keep([inside, *outside], ood.reliability(p, y), **keys)


def judge(logits: Tensor) -> Verdict:
    """The model average and its two kinds of doubt: [S, N, C] -> [N, C], [N], [N]."""
    log_probs = ood.marginalize(logits)
    return Verdict(log_probs, ood.entropy(log_probs), ood.mutual_information(logits))


def experiment(lab: Lab, job: Job) -> Findings:
    return cross_validation(lab, job) if job.method.cross_validated else bayesian_ssl(lab, job)


def main(argv: Sequence[str] | None = None) -> int:
    with clear_failures():
        request = parse(argv)
        print(request.headline())
        plan = make_plan(request)
        if request.dry_run:
            print(dry_run(plan))
        else:
            cached = (byol, simclr, csghmc, crosssiam, frechet)  # saved work depends on these
            run_plan(plan, experiment, [Path(str(module.__file__)) for module in cached])
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
