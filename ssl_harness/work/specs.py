"""The units of work. Each names all that its result depends on, and that is its key in the store.

A unit is trained from its spec and its images alone, never from the settings, so no setting can
change a result without changing its key. Fields at their default stay out of the key: a field
that is added with a default leaves the keys of stored work as they are.

`code` tells apart the results of edited code: see _edits.py.
"""

import hashlib
import json
from dataclasses import dataclass, fields, is_dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Pretraining:
    """One run of the pre-training loop. With 0 epochs it gives the untrained encoder."""

    seed: int
    encoder: str
    widths: tuple[int, ...] = ()
    weights: str = ""  # the fingerprint of the weights to start from
    restart: int = 0  # which of EnsembleBYOL's independent runs
    images: str = ""  # the fingerprint of the images

    objective: str = "Random"  # or a row of OBJECTIVES
    folds: int = 1
    same_start: bool = True
    hidden: int = 0
    output: int = 0
    tau: float = 0.0
    simclr_temperature: float = 0.0
    min_crop: float = 1.0
    jitter: float = 0.0

    rule: str = "none"  # or a row of RULES
    lr: float = 0.0
    momentum: float = 0.0
    weight_decay: float = 0.0
    prior: bool = False  # for SGD: a weight decay of 1/n
    temperature: float = 0.0
    explore: float = 1.0

    epochs: int = 0
    cycles: int = 0
    samples: int = 1  # the last cycles that are kept ...
    per_cycle: int = 1  # ... and the snapshots kept from each
    batch_size: int = 0  # for each network
    min_steps: int = 0
    precision: str = "auto"
    code: str = ""

    whiten: bool = False  # the first layer is fitted to `images`, even with 0 epochs
    view_scale: float = 1.0
    max_crop: float = 1.0
    keeps_projectors: bool = False  # as training leaves them, for the membership test

    def members(self) -> list["Member"]:
        """Every encoder that it leaves: cycle ends, latest first, then the earlier snapshots."""
        return [
            Member(self, self.cycles - age, back, fold)
            for back in range(self.per_cycle)
            for age in range(self.samples)
            for fold in range(self.folds)
        ]


@dataclass(frozen=True)
class Member:
    """One saved encoder: that of network `fold`, `back` snapshots before the end of `cycle`."""

    run: Pretraining
    cycle: int
    back: int = 0
    fold: int = 0


@dataclass(frozen=True, kw_only=True)
class Finetuning:
    """A member with a new linear head, trained as a whole on a share of the labels."""

    member: Member
    images: str
    classes: int
    labels: float
    holdout: float
    lr: float
    schedule: str
    epochs: int
    batch_size: int
    min_steps: int
    precision: str
    code: str = ""
    rates: tuple[float, ...] = ()  # in place of `lr`: the one that suits its run's last sample


@dataclass(frozen=True)
class Rate:
    """Which of its `rates` a fine-tuning takes."""

    finetuning: Finetuning


@dataclass(frozen=True, kw_only=True)
class Probe:
    """A linear head on a frozen member, trained on a share of the labels that it may see."""

    member: Member
    images: str
    classes: int
    lr: float
    epochs: int
    batch_size: int
    min_steps: int
    standardise: bool
    code: str = ""
    labels: float = 1.0


@dataclass(frozen=True)
class Logits:
    """What one classifier makes of one set of images."""

    classifier: Finetuning | Probe
    images: str
    code: str = ""


@dataclass(frozen=True)
class Neighbours:
    """How far each image of some sets lies from the training images, in a classifier's features."""

    classifier: Finetuning | Probe
    sets: tuple[str, ...]
    code: str = ""


@dataclass(frozen=True)
class Distances:
    """The Fréchet distances between a member's training, validation and test embeddings."""

    member: Member
    test: str
    code: str = ""


@dataclass(frozen=True)
class Code:
    """Which version of the code stands behind each stage of a job. "" is our own, unedited."""

    pretraining: str = ""
    finetuning: str = ""
    probe: str = ""
    logits: str = ""
    distances: str = ""
    results: str = ""


def describe(value: Any) -> Any:
    """A spec as plain data, without the fields that are at their default."""
    if not is_dataclass(value):
        return value
    pairs = ((entry, getattr(value, entry.name)) for entry in fields(value))
    return {entry.name: describe(item) for entry, item in pairs if item != entry.default}


def key(value: Any) -> str:
    return hashlib.sha256(json.dumps(describe(value), sort_keys=True).encode()).hexdigest()[:16]
