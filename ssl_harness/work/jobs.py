"""A job is one method, on one data set, at one seed: what it is given, and what it finds."""

from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..data.images import Images
from ..errors import UserError
from ..finetuning import labelled_subset
from ..networks import takes_widths
from ..options.methods import Method, Wiring
from ..options.presets import table_2_lr
from ..options.settings import Settings
from ..views import epoch_of
from .specs import Pretraining, Snapshot
from .store import Payload

GIVEN_WEIGHTS = "Given weights"  # what Random is called, with --weights
FEWEST_HELD = 50  # images, to pick a fine-tuning's best epoch


def pretrainings(
    method: Method, s: Settings, wiring: Wiring, start: Pretraining, tests_membership: bool
) -> list[Pretraining]:
    """A method's runs at the settings `s`. `start` has their seed, folds, images and weights."""
    encoder = s.fold_encoder if start.folds > 1 else s.encoder
    used: Payload = {
        "encoder": encoder,
        "widths": s.widths if takes_widths(encoder) else (),
        "whiten": s.whiten and not start.weights,  # given weights bring their own first layer
        "keep_norms": s.keep_norms and bool(start.weights),
        "folds": start.folds,
    }
    if method.objective == "Random":
        used |= {"epochs": 0, "samples": 1, "images": start.images if used["whiten"] else ""}
        used["same_start"] = s.same_start or start.folds == 1
    elif start.folds == 1:
        used |= _in_both_papers(method, s, wiring, "lr") | _in_p1(method, s, wiring)
    else:
        used |= _in_both_papers(method, s, wiring, "fold_lr")
        used |= _in_p2(method, s, wiring, start.folds) | {"keeps_projectors": tests_membership}

    # The other settings have their values too, but stay out of the key. So the released BYOL,
    # say, does not train again for another --temperature.
    names = [entry.name for entry in fields(Pretraining) if entry.name not in used]
    ignored = _values(s, *(name for name in names if name in vars(s)))
    run = replace(start, **used, **ignored, not_in_key=tuple(ignored), settings=s)
    if method.restarts:  # P1, 5.1 and C.1: a quarter of the budget each, and the prior
        run = replace(run, epochs=s.epochs // s.samples, cycles=1, samples=1, prior=True)
        return [replace(run, restart=i) for i in range(s.samples)]
    return [run]


def _values(s: Settings, *names: str, prefix: str = "") -> Payload:
    return {name: getattr(s, prefix + name) for name in names}


def _in_both_papers(method: Method, s: Settings, wiring: Wiring, usual_lr: str) -> Payload:
    used: Payload = {"objective": method.objective, "rule": method.rule}
    used["augmentation"] = method.augmentation
    used |= _values(s, "momentum", "min_crop", "max_crop", "view_scale", "min_steps", "precision")
    used |= _values(s, *wiring.objectives[method.objective].settings)
    used["lr"] = getattr(s, method.lr or usual_lr) * method.scale
    if method.loses_momentum:
        used["momentum"] = 0.0
    if wiring.rules[method.rule].sampler:
        temperature = s.temperature if method.temperature is None else method.temperature
        if method.loses_momentum:  # the noise keeps its factor of 1 − β
            temperature *= 1 - s.momentum
        used |= {"temperature": temperature, "explore": s.explore}
    if wiring.rules[method.rule].sampler or method.restarts:
        used["prior_scale"] = s.prior_scale
    return used


def _in_p1(method: Method, s: Settings, wiring: Wiring) -> Payload:
    used = _values(s, "hidden", "output", "output_norm", "jitter", "batch_size")
    used |= {"epochs": s.epochs, "cycles": s.cycles(), "samples": s.samples}
    if wiring.rules[method.rule].sampler and (s.snapshots or method.dense):
        # The experiment `ood` needs these snapshots, and can then share the run.
        used["per_cycle"] = wiring.objectives[method.objective].per_cycle
    return used


def _in_p2(method: Method, s: Settings, wiring: Wiring, k: int) -> Payload:
    used = _values(s, "tau", "jitter", "batch_size", prefix="fold_")
    used |= {"hidden": s.fold_width // 4, "output": s.fold_width, "same_start": s.same_start}
    used["epochs"] = round(s.fold_epochs * k / (k - 1))  # P2, 4.4: the same steps for every k
    if not (wiring.rules[method.rule].sampler or method.keeps_cycles):  # one cosine decay
        return used | {"cycles": 1, "samples": 1, "weight_decay": s.fold_weight_decay}
    cycles = min(s.cycles(), used["epochs"] * s.min_steps)
    if cycles < s.samples:
        raise UserError(f"--fold-epochs {s.fold_epochs} is too few for {s.samples} cycles.")
    return used | {"cycles": cycles, "samples": s.samples}


class History(NamedTuple):
    """How a pre-training went."""

    run: Pretraining
    untrained: nn.Module  # the encoder that it started from
    K: int  # the steps in a cycle
    n: int  # the images that a network trained on
    loss: list[float]  # of each step
    rate: list[float]
    samples: list[int]  # the steps that gave one
    readings: list[list[float]]  # in the last cycle: a step, and its two temperatures
    views: Any = None  # the TwoViews that it was given


@dataclass(eq=False, kw_only=True)
class Job:
    # What it is to do.
    experiment: str
    method: Method
    settings: Settings
    runs: list[Pretraining]
    device: torch.device
    measures: tuple[str, ...] = ()  # the experiment's
    cyclical: bool = True  # does its rate follow the cosine? For the figure of step sizes
    step: float = 1.0  # a step is this many times the rate. For that figure too

    # Its inputs.
    train: Images  # each with pixels `x` and labels `y`
    test: Images
    unlabelled: Images
    ood: tuple[Images, ...] = ()
    unseen: Any = None  # for the membership test: like `train`, but given to no network
    weights: Any = None  # the state dict of --weights

    # Where its work is kept, and whose it is: see tags.py.
    store: Any = None
    code: Any = None  # an edits.Code
    group: str = ""  # see Plan
    version: str = ""  # that code's name
    token: str = ""  # the command's
    starts_a_run: bool = False  # with --retrain, edited code's earlier seeds no longer count
    adopted: str = ""  # with --adopt, the version whose encoders it scores
    next_checkpoint: Any = None  # while it runs: see results.run_and_save

    # What it finds. results.py saves these.
    about: Payload = field(default_factory=dict)  # its settings, its sources and the notes on them
    rows: list[Payload] = field(default_factory=list)  # its numbers
    curves: list[Payload] = field(default_factory=list)  # its figures' data
    warnings: list[str] = field(default_factory=list)
    environments: list[Payload] = field(default_factory=list)  # where it was pre-trained
    labels_used: dict[float, float] = field(default_factory=dict)  # if far from the share asked for

    # What its pre-trainings leave for later.
    snapshots: list[Snapshot] = field(default_factory=list)  # its stored encoders, the latest first
    histories: list[History] = field(default_factory=list)  # of its pre-trainings
    projectors: list[nn.Module] = field(default_factory=list)
    members: list[nn.Sequential] = field(default_factory=list)  # the ensemble that is exported

    @property
    def history(self) -> History:
        return self.histories[-1]

    @property
    def seed(self) -> int:
        return self.runs[0].seed

    @property
    def folds(self) -> int:
        return self.runs[0].folds

    @property
    def method_name(self) -> str:
        is_given = self.method.objective == "Random" and self.runs[0].weights
        return GIVEN_WEIGHTS if is_given else self.method.name

    @property
    def name(self) -> str:
        folds = f", k = {self.folds}" if self.folds > 1 else ""
        return f"{self.method_name}{folds}, seed {self.seed}"

    @property
    def steps(self) -> int:
        """Of its pre-trainings together."""
        run, smallest_fold = self.runs[0], len(self.unlabelled) // self.folds
        if not run.epochs:
            return 0
        steps, _ = epoch_of(smallest_fold, run.folds, run.batch_size, run.min_steps)
        return len(self.runs) * run.epochs * steps

    @property
    def ensemble_sizes(self) -> list[int]:
        """The ensemble sizes to report."""
        snapshots = [snapshot for run in self.runs for snapshot in run.snapshots()]
        count = sum(self.method.dense or not snapshot.back for snapshot in snapshots)
        if self.method.restarts:
            return [count]
        if self.folds > 1:
            return sorted({self.folds, count})
        return sorted({*range(1, min(count, self.settings.samples) + 1), count})

    @property
    def encoder_file(self) -> str:
        """That of its last encoder."""
        return self.runs[0].snapshots()[0].file

    def finetune_options(self, labels: float) -> Payload:
        """The arguments of `finetune`, for a share of the labels."""
        s = self.settings
        self.check_labels(self.train.y, labels, s.holdout)
        options = _values(s, "schedule", "epochs", "batch_size", prefix="finetune_")
        options |= _values(s, "holdout", "precision") | self._classifier_options()
        options |= {"labels": labels, "name": f"fine-tuning {self.name}"}
        options["lr"] = s.finetune_lr or table_2_lr(self.unlabelled.name, self.train.name, labels)
        return options | ({"twins": self.train.twins} if s.holdout else {})

    def checkpoint(self) -> Payload:
        """Two more arguments of `finetune` or `probe`, with which a stopped job goes on."""
        checkpoint = self.next_checkpoint()
        return {"state": checkpoint.state or None, "save": checkpoint.hold}

    def probe_options(self) -> Payload:
        """The arguments of `probe`."""
        names = "lr", "epochs", "batch_size", "standardise"
        return _values(self.settings, *names, prefix="probe_") | self._classifier_options()

    def _classifier_options(self) -> Payload:
        options = {"classes": len(self.train.classes), "min_steps": self.settings.min_steps}
        return options | {"seed": self.seed, "device": self.device}

    def report(self, scores: dict[str, float], **keys: Any) -> None:
        """Add a row to results.json for each score. results.py saves them when the job is done."""
        for metric, value in scores.items():
            self.rows.append(self.row_keys(**keys) | {"metric": metric, "value": float(value)})

    def curve(self, kind: str, values: Payload, **keys: Any) -> None:
        """Keep data for a figure. The kind "images" is each image's part in a score."""
        self.curves.append(self.row_keys(**keys) | {"kind": kind, **values})

    def row_keys(self, **keys: Any) -> Payload:
        """What a number is filed under: the job, and the `keys` of its caller."""
        is_ensemble = keys.get("members", 1) > 1 and not self.method.restarts
        method = f"{self.method_name} ENS" if is_ensemble else self.method_name
        row: Payload = {"experiment": self.experiment, "method": method}
        row |= {"data": self.train.name, "seed": self.seed}
        if self.folds > 1:
            row["folds"] = self.folds
        row |= keys
        if keys.get("labels") in self.labels_used:
            row["labels_used"] = self.labels_used[keys["labels"]]
        return row

    def warn(self, text: str) -> None:
        if text not in self.warnings:
            print(f"warning: {text}")
            self.warnings.append(text)

    def check_labels(self, y: Tensor, share: float, holdout: float | None = None) -> None:
        """Each class keeps at least one label, so small classes can give more than was asked."""
        fit, held = labelled_subset(y, share, holdout or 0, self.seed)
        count, name = len(fit) + len(held), self.train.name
        if abs(count - share * len(y)) > 0.1 * share * len(y):
            self.labels_used[share] = count / len(y)
            if holdout is not None:
                self.warn(
                    f"{name}: --labels {share:g} gives {count} of the {len(y)} labels, which is "
                    f"{count / len(y):.0%}, since each class gives whole images, and at least one."
                )
        if 0 < len(held) < FEWEST_HELD:
            self.warn(
                f"{name}: at --labels {share:g}, only {len(held)} held-out images pick the best "
                "epoch, which is too few to do it well. --holdout 0 keeps the last epoch."
            )

    def free_networks(self) -> None:
        self.members, self.projectors, self.histories = [], [], []
