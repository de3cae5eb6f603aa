"""A job is one method, on one data set, at one seed. Here settings become units of work."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..data.images import Images
from ..errors import UserError
from ..networks import takes_widths
from ..options.experiments import EXPERIMENTS
from ..options.methods import OBJECTIVES, Method
from ..options.presets import table_2_lr
from ..options.settings import Settings
from ..randomness import generator_for
from .specs import Code, Distances, Finetuning, Logits, Member, Neighbours, Pretraining, Probe

FEWEST_LABELS, UNSEEN = 200, 500
GIVEN_WEIGHTS = "Given weights"  # what Random is, with --weights
SHAPES_LABELS = 100  # with many more, even an untrained encoder learns the built-in shapes
_IN_BOTH_PAPERS = "momentum", "min_crop", "max_crop", "view_scale", "min_steps", "precision"


@dataclass(frozen=True)
class Inputs:
    """The images of a job, and the fingerprint of the weights that it starts from, if any."""

    train: Images
    test: Images
    unlabelled: Images
    ood: tuple[Images, ...] = ()
    weights: str = ""
    unseen: Images | None = None  # for the membership test: like `train`, but given to no network
    key: str = ""  # of the images as they were loaded; jobs are averaged only if they share it


@dataclass(frozen=True)
class Job:
    experiment: str
    method: Method
    seed: int
    settings: Settings
    inputs: Inputs
    folds: int = 1
    code: Code = Code()
    attempt: int = 0  # how often --retrain has asked for it anew

    @property
    def method_name(self) -> str:
        is_given = self.method.rule == "none" and self.inputs.weights
        return GIVEN_WEIGHTS if is_given else self.method.name

    @property
    def name(self) -> str:
        folds = f", k = {self.folds}" if self.folds > 1 else ""
        return f"{self.method_name}{folds}, seed {self.seed}"

    @property
    def runs(self) -> list[Pretraining]:
        """Its pre-trainings. A setting that the method does not use stays out of their specs."""
        s, method = self.settings, self.method.check()
        encoder = s.fold_encoder if method.cross_validated else s.encoder
        whiten = s.whiten and not self.inputs.weights  # given weights bring their own first layer
        run = Pretraining(
            seed=self.seed,
            encoder=encoder,
            widths=s.widths if takes_widths(encoder) else (),
            weights=self.inputs.weights,
            whiten=whiten,
            images=self.inputs.unlabelled.key if whiten else "",
            code=self.code.pretraining + (f"+{self.attempt}" if self.attempt else ""),
        )
        if method.rule == "none":
            return [run]
        rate = method.lr or ("fold_lr" if method.cross_validated else "lr")
        run = replace(
            run,
            images=self.inputs.unlabelled.key,
            objective=method.objective,
            rule=method.rule,
            lr=getattr(s, rate) * method.scale,
            **{name: getattr(s, name) for name in _IN_BOTH_PAPERS},
            **(self.for_p2() if method.cross_validated else self.for_p1()),
        )
        if method.sampled:
            temperature = s.temperature if method.temperature is None else method.temperature
            run = replace(run, temperature=temperature, explore=s.explore)
        if method.restarts:  # P1 5.1 and C.1: a quarter of the budget each, and the prior
            run = replace(run, epochs=s.epochs // s.samples, cycles=1, samples=1, prior=True)
            return [replace(run, restart=i) for i in range(s.samples)]
        return [run]

    def for_p1(self) -> dict[str, Any]:
        s, objective = self.settings, OBJECTIVES[self.method.objective]
        return {
            **{name: getattr(s, name) for name in objective.settings},
            **{"hidden": s.hidden, "output": s.output, "jitter": s.jitter},
            **{"batch_size": s.batch_size, "epochs": s.epochs, "cycles": s.cycles()},
            "samples": s.samples,
            # Always kept, so that `ood` shares its pre-training with the other experiments.
            "per_cycle": objective.per_cycle if self.method.sampled else 1,
        }

    def for_p2(self) -> dict[str, Any]:
        s, k = self.settings, self.folds
        epochs = round(s.fold_epochs * k / (k - 1))  # the same steps for every k
        reads = OBJECTIVES[self.method.objective].settings
        shared = {
            **{name: getattr(s, name) for name in reads if name != "tau"},
            **{"folds": k, "same_start": s.same_start, "tau": s.fold_tau, "jitter": s.fold_jitter},
            **{"hidden": s.fold_width // 4, "output": s.fold_width},
            **{"batch_size": s.fold_batch_size, "epochs": epochs},
        }
        shared["keeps_projectors"] = self._measures("membership")
        if not (self.method.sampled or self.method.keeps_cycles):  # a cosine decay is one cycle
            return shared | {"cycles": 1, "weight_decay": s.fold_weight_decay}
        cycles = min(s.cycles(), epochs * s.min_steps)
        if cycles < s.samples:
            raise UserError(f"--fold-epochs {s.fold_epochs} is too few for {s.samples} cycles.")
        return shared | {"cycles": cycles, "samples": s.samples}

    @property
    def members(self) -> list[Member]:
        """The encoders to evaluate, the latest first: an ensemble of m is the first m."""
        members = [member for run in self.runs for member in run.members()]
        return [member for member in members if self.method.dense or not member.back]

    @property
    def sizes(self) -> list[int]:
        """The ensemble sizes to report."""
        count = len(self.members)
        if self.method.restarts:
            return [count]
        if self.method.cross_validated:
            return sorted({self.folds, count})
        return sorted({*range(1, min(count, self.settings.samples) + 1), count})

    def wants(self, *shown: str) -> bool:
        """Does its experiment report any of these tables or figures?"""
        experiment = EXPERIMENTS[self.experiment]
        return not {*experiment.tables, *experiment.figures}.isdisjoint(shown)

    def _measures(self, *names: str) -> bool:
        return any(map(EXPERIMENTS[self.experiment]._measures, names))

    @property
    def wants_distances(self) -> bool:
        is_tested = self._measures("membership") and not self._measures("full-size")
        return is_tested or self._measures("distances")

    def finetuning(self, member: Member, labels: float) -> Finetuning:
        s, train = self.settings, self.inputs.train
        lr = s.finetune_lr or table_2_lr(self.inputs.unlabelled.name, train.name, labels)
        rates = tuple(filter(None, s.finetune_rates))
        return Finetuning(
            member=member,
            images=train.key,
            classes=len(train.classes),
            labels=labels,
            holdout=s.holdout,
            lr=0.0 if rates else lr,
            rates=rates,
            schedule=s.finetune_schedule,
            epochs=s.finetune_epochs,
            batch_size=s.finetune_batch_size,
            min_steps=s.min_steps,
            precision=s.precision,
            code=self.code.finetuning,
        )

    def probe(self, member: Member) -> Probe:
        s, train = self.settings, self.inputs.train
        return Probe(
            member=member,
            images=train.key,
            classes=len(train.classes),
            lr=s.probe_lr,
            epochs=s.probe_epochs,
            batch_size=s.probe_batch_size,
            min_steps=s.min_steps,
            standardise=s.probe_standardise,
            code=self.code.probe,
        )

    def logits(self, classifier: Finetuning | Probe, images: str) -> Logits:
        return Logits(classifier, images, self.code.logits)

    def scored_on(self, classifier: Finetuning | Probe) -> list[Images]:
        """P1's probe and those with few labels give only an accuracy, and meet no OOD images."""
        is_asked = isinstance(classifier, Finetuning) or (
            self.method.cross_validated and classifier.labels == 1
        )
        return [self.inputs.test, *(self.inputs.ood if is_asked else ())]

    def distances(self, member: Member) -> Distances:
        return Distances(member, self.inputs.test.key, self.code.distances)

    def _neighbours(self, classifier: Finetuning | Probe, code: str = "") -> Neighbours:
        sets = self.inputs.train, self.inputs.test, *self.inputs.ood
        return Neighbours(classifier, tuple(images.key for images in sets), code)

    @property
    def _probe_shares(self) -> list[float]:
        """Those below 1. EnsembleBYOL has no single encoder to probe."""
        return [s for s in self.settings.probe_labels if s < 1 and not self.method.restarts]

    def classifiers(self) -> list[Finetuning | Probe]:
        """All that it trains after pre-training."""
        last = [self.probe(member) for member in self.members[: self.folds]]
        few = [replace(probe, labels=share) for share in self._probe_shares for probe in last]
        if self.method.cross_validated:
            return [*map(self.probe, self.members), *few]
        tuned = [self.finetuning(m, share) for share in self.settings.labels for m in self.members]
        return [*last, *tuned, *few] if 1 in self.sizes else [*tuned]

    def _units(self) -> dict[object, int]:
        """Every unit of its work, with the number of images that it goes through."""
        inputs = self.inputs
        units: dict[object, int] = dict.fromkeys(self.runs, len(inputs.unlabelled))
        for spec in self.classifiers():
            units[spec], sets = len(inputs.train), self.scored_on(spec)
            units |= {self.logits(spec, images.key): len(images) for images in sets}
            units |= {self._neighbours(spec): sum(map(len, sets))} if sets[1:] else {}
        for member in self.members[: self.folds] if self.wants_distances else ():
            units[self.distances(member)] = len(inputs.train) + len(inputs.test)
        return units


def enough_labels(share: float, n: int, fewest: int = FEWEST_LABELS) -> float:
    """A preset's share of the labels, raised so that a small data set still has some to learn."""
    return max(share, min(1.0, math.ceil(100 * fewest / n) / 100))


def with_few_images(job: Job) -> Job:
    """The job with the images that --pretrain-limit leaves it. Each seed draws its own."""
    inputs, is_tested = job.inputs, job._measures("membership")
    is_halved = is_tested and not job._measures("full-size")
    images, n = inputs.unlabelled, len(inputs.unlabelled)
    count = min(job.settings.pretrain_limit or n, n // 2 if is_halved else n)
    count = max(count, 2 * job.folds)
    if count >= n:  # none are kept back, so the test images are the unseen ones
        return replace(job, inputs=replace(inputs, unseen=inputs.test)) if is_tested else job
    order = torch.randperm(n, generator=generator_for("few", job.seed))
    few = images.part(order[:count].sort().values, f"{count} at seed {job.seed}")
    inputs = replace(inputs, unlabelled=few)
    if job.method.cross_validated:  # its folds are dealt from the labelled images
        unseen = images.part(alike(images, order[count:], few), f"not {count} at seed {job.seed}")
        inputs = replace(inputs, train=few, unseen=unseen)
    return replace(job, inputs=inputs)


def alike(images: Images, spare: Tensor, few: Images) -> Tensor:
    """About UNSEEN of the spare images, with the classes in the proportions of the few.

    A validation fold has its training folds' mix of classes, and that alone must not give it away.
    """
    if images.labels is None:  # in a dry run
        return spare[:UNSEEN]
    wanted = (few.y.bincount() * UNSEEN / len(few)).round().long().tolist()
    chosen = torch.cat([spare[images.y[spare] == label][:n] for label, n in enumerate(wanted)])
    return chosen if len(chosen) else spare
