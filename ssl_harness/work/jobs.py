"""A job is one method, on one data set, at one seed: what it is given, and what it finds."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from ..data.images import Images, fingerprint
from ..errors import UserError
from ..finetuning import labelled_subset
from ..health import COLLAPSED
from ..inputs import as_labels, as_pixels
from ..networks import takes_widths
from ..options.methods import Method, Wiring
from ..options.presets import table_2_lr
from ..options.settings import Settings
from .edits import Code
from .specs import Member, Pretraining
from .store import Payload

GIVEN_WEIGHTS = "Given weights"  # what Random is, with --weights
FEWEST_HELD = 50


def pretrainings(
    method: Method, s: Settings, wiring: Wiring, start: Pretraining, is_tested: bool
) -> list[Pretraining]:
    """A method's runs. `start` has their seed, folds, images and weights.

    A setting that the method does not use stays out of them, and so out of their keys.
    """
    k, encoder = start.folds, s.fold_encoder if start.folds > 1 else s.encoder
    whiten = s.whiten and not start.weights  # given weights bring their own first layer
    widths = s.widths if takes_widths(encoder) else ()
    keep_norms = s.keep_norms and bool(start.weights)
    run = replace(start, encoder=encoder, widths=widths, whiten=whiten, keep_norms=keep_norms)
    if method.objective == "Random":
        return [run if whiten else replace(run, images="")]
    objective, rule = wiring.objectives[method.objective], wiring.rules[method.rule]
    shared = "momentum", "min_crop", "max_crop", "view_scale", "min_steps", "precision"
    own: Payload = {name: getattr(s, name) for name in (*shared, *objective.settings)}
    named = Code(objective.build, rule.build).words & vars(s).keys() - vars(run).keys()
    own["own"] = tuple((name, getattr(s, name)) for name in sorted(named))
    own["lr"] = getattr(s, method.lr or ("fold_lr" if k > 1 else "lr")) * method.scale
    if rule.sampler:
        own["temperature"] = s.temperature if method.temperature is None else method.temperature
        own["explore"] = s.explore
    if k == 1:
        own |= {name: getattr(s, name) for name in ("hidden", "output", "jitter", "batch_size")}
        own |= {name: getattr(s, name) for name in ("output_norm", "epochs", "samples")}
        own["cycles"] = s.cycles()
        has_more = rule.sampler and (s.snapshots or method.dense)  # so that `ood` shares the run
        own["per_cycle"] = objective.per_cycle if has_more else 1
    else:
        own |= {"tau": s.fold_tau, "jitter": s.fold_jitter, "batch_size": s.fold_batch_size}
        own |= {"hidden": s.fold_width // 4, "output": s.fold_width, "same_start": s.same_start}
        own["epochs"] = round(s.fold_epochs * k / (k - 1))  # P2, 4.4: the same steps for every k
        own["keeps_projectors"] = is_tested
        if rule.sampler or method.keeps_cycles:
            own |= {"cycles": min(s.cycles(), own["epochs"] * s.min_steps), "samples": s.samples}
            if own["cycles"] < s.samples:
                raise UserError(f"--fold-epochs {s.fold_epochs} is too few for {s.samples} cycles.")
        else:  # a cosine decay is one cycle
            own |= {"cycles": 1, "weight_decay": s.fold_weight_decay}
    run = replace(run, objective=method.objective, rule=method.rule, **own)
    if method.restarts:  # P1, 5.1 and C.1: a quarter of the budget each, and the prior
        run = replace(run, epochs=s.epochs // s.samples, cycles=1, samples=1, prior=True)
        return [replace(run, restart=i) for i in range(s.samples)]
    return [run]


def _found() -> Any:
    return field(default_factory=list)


@dataclass(eq=False, kw_only=True)
class Job:
    experiment: str
    method: Method
    settings: Settings
    runs: list[Pretraining]
    device: torch.device
    train: Images  # each with pixels `x` and labels `y`
    test: Images
    unlabelled: Images
    ood: tuple[Images, ...] = ()
    unseen: Any = None  # for the membership test: like `train`, but given to no network
    keys: dict[str, str] = field(default_factory=dict)  # for their fingerprints, as loaded
    weights: Any = None
    measures: tuple[str, ...] = ()  # the experiment's
    cyclical: bool = True  # the rule's, like `step`
    step: float = 1.0
    store: Any = None
    about: Payload = field(default_factory=dict)  # what its file of results says of it

    rows: list[Payload] = _found()  # its numbers
    curves: list[Payload] = _found()  # its figures' data
    warnings: list[str] = _found()
    environments: list[Payload] = _found()  # where its stages were computed
    samples: list[Member] = _found()
    projectors: list[nn.Module] = _found()
    members: list[nn.Sequential] = _found()  # the ensemble that is exported
    labels_used: dict[float, float] = field(default_factory=dict)
    far: dict[nn.Module, Any] = field(default_factory=dict)  # the latest members' distances
    history: Payload = field(default_factory=dict)  # of its last pre-training
    untrained: Any = None  # the encoder before that

    @property
    def dealt(self) -> Any:
        """Each image's fold in its last pre-training."""
        return self.history.get("dealt")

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
    def ensemble_sizes(self) -> list[int]:
        """The ensemble sizes to report."""
        count = sum(self.method.dense or not m.back for run in self.runs for m in run.members())
        if self.method.restarts:
            return [count]
        if self.folds > 1:
            return sorted({self.folds, count})
        return sorted({*range(1, min(count, self.settings.samples) + 1), count})

    @property
    def reseeds(self) -> int:
        """How often its last encoder is fine-tuned, for the control."""
        return self.settings.samples if self.method.reseeded and self.settings.reseed else 1

    def finetune_options(self, labels: float) -> Payload:
        """The arguments of `finetune`, for a share of the labels."""
        s, rates = self.settings, tuple(filter(None, self.settings.finetune_rates))
        lr = s.finetune_lr or table_2_lr(self.unlabelled.name, self.train.name, labels)
        own = {
            name: getattr(s, f"finetune_{name}") for name in ("schedule", "epochs", "batch_size")
        }
        own |= {"holdout": s.holdout, "precision": s.precision}
        return own | ({"rates": rates} if rates else {"lr": lr}) | self._in_both()

    def probe_options(self) -> Payload:
        """The arguments of `probe`."""
        names = "lr", "epochs", "batch_size", "standardise"
        return {name: getattr(self.settings, f"probe_{name}") for name in names} | self._in_both()

    def _in_both(self) -> Payload:
        classes, min_steps = len(self.train.classes), self.settings.min_steps
        return {
            "classes": classes,
            "min_steps": min_steps,
            "seed": self.seed,
            "device": self.device,
        }

    def key_of(self, x: Any, y: Any = None) -> str:
        """Images and labels are known by their contents."""
        pixels = as_pixels(x).cpu()
        contents = fingerprint(pixels, None if y is None else as_labels(y, len(pixels)))
        return self.keys.get(contents, contents)

    def where(self, **keys: Any) -> Payload:
        is_ensemble = keys.get("members", 1) > 1 and not self.method.restarts
        row: Payload = {
            "experiment": self.experiment,
            "method": self.method_name + " ENS" * is_ensemble,
        }
        row |= {"data": self.train.name, "seed": self.seed}
        row |= {"folds": self.folds} if self.folds > 1 else {}
        used = self.labels_used.get(keys.get("labels", 0))
        return row | keys | ({"labels_used": used} if used else {})

    def report(self, scores: dict[str, float], **keys: Any) -> None:
        """Add a row to results.json for each score."""
        row = self.where(**keys)
        self.rows += [row | {"metric": name, "value": float(v)} for name, v in scores.items()]

    def curve(self, kind: str, values: Payload, **keys: Any) -> None:
        self.curves.append(self.where(**keys) | {"kind": kind, **values})

    def warn(self, text: str) -> None:
        if text not in self.warnings:
            print(f"warning: {text}")
            self.warnings.append(text)

    def check_spread(self, spread: float) -> None:
        if spread < COLLAPSED:
            self.warn(f"{self.name} has collapsed: all images get nearly the same embedding.")

    def check_labels(self, labels: Any, share: float, holdout: float | None = None) -> None:
        """Each class keeps at least one label, so small classes can give more than was asked."""
        y: Tensor = as_labels(labels, len(labels))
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
