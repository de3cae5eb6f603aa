"""A spec names all that a pre-training depends on, and its hash is its key in the store.

THIS IS THE STORED FORMAT. Fields at their default stay out of a key, so a field that is added with
a default leaves the keys of stored work as they are. A changed default would orphan that work.
"""

import hashlib
import json
from dataclasses import asdict, dataclass, field, fields, is_dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Pretraining:
    """One run of the pre-training loop. With 0 epochs it gives the untrained encoder."""

    seed: int
    encoder: str
    widths: tuple[int, ...] = ()
    weights: str = ""  # the fingerprint of the weights to start from
    keep_norms: bool = False  # their BatchNorm layers are frozen
    whiten: bool = False  # the first layer is fitted to `images`, even with 0 epochs
    restart: int = 0  # which of EnsembleBYOL's independent runs
    images: str = ""  # their key
    code: str = ""  # the tag of the code that runs it: see tags.py
    asked_before: int = 0  # how often its job has asked for this same run already

    objective: str = "Random"  # or a row of OBJECTIVES
    folds: int = 1
    twins: str = ""  # the key of the images' twins, which the folds keep together
    same_start: bool = True
    hidden: int = 0
    output: int = 0
    output_norm: bool = False
    tau: float = 0.0
    simclr_temperature: float = 0.0
    min_crop: float = 1.0
    max_crop: float = 1.0
    view_scale: float = 1.0
    jitter: float = 0.0
    augmentation: str = ""  # a row of AUGMENTATIONS

    rule: str = "none"  # or a row of RULES
    lr: float = 0.0
    momentum: float = 0.0
    weight_decay: float = 0.0
    prior: bool = False  # for SGD: the prior as a weight decay
    prior_scale: float = 1.0
    temperature: float = 0.0
    explore: float = 1.0

    epochs: int = 0
    cycles: int = 0
    samples: int = 1  # the last cycles that are kept ...
    per_cycle: int = 1  # ... and the snapshots kept from each
    batch_size: int = 0  # for each network
    min_steps: int = 0
    precision: str = "auto"
    keeps_projectors: bool = False  # as training leaves them, for the membership test
    own: tuple[tuple[str, Any], ...] = ()  # only in work of release 2.0: see migration.py

    # These two are never in the key.
    not_in_key: tuple[str, ...] = field(default=(), compare=False)  # its method ignores these
    settings: Any = field(default=None, compare=False, repr=False)

    def __getattr__(self, name: str) -> Any:
        """Any setting that is not a field, such as one of your own."""
        if name not in getattr(self.settings, "__dataclass_fields__", ()):
            raise AttributeError(f"`run` has no '{name}'. A setting is a line of settings.py.")
        return getattr(self.settings, name)

    @property
    def is_sampled(self) -> bool:
        """Is its rule a sampler? Only those have the temperature in their key."""
        return "temperature" not in self.not_in_key

    def snapshots(self) -> list["Snapshot"]:
        """Every encoder that it leaves: cycle ends, latest first, then the earlier snapshots."""
        return [
            Snapshot(self, self.cycles - age, back, fold)
            for back in range(self.per_cycle)
            for age in range(self.samples)
            for fold in range(self.folds)
        ]


@dataclass(frozen=True)
class Snapshot:
    """One saved encoder: that of network `fold`, `back` snapshots before the end of `cycle`."""

    run: Pretraining
    cycle: int
    back: int = 0
    fold: int = 0

    @property
    def file(self) -> str:
        """Where it lies under --out."""
        run = self.run
        folder = f"{run.objective.lower()}-{run.rule}-seed{run.seed}-{key(run)}"
        back = f"-back{self.back}" if self.back else ""
        fold = f"-fold{self.fold}" if run.folds > 1 else ""
        return f"encoders/{folder}/cycle{self.cycle}{back}{fold}.pt"


def describe(value: Any) -> Any:
    """A spec as plain data, without the fields that are ignored, or at their default."""
    if not is_dataclass(value):
        return value
    ignored = getattr(value, "not_in_key", ())
    return {
        entry.name: describe(getattr(value, entry.name))
        for entry in fields(value)
        if entry.compare and entry.name not in ignored
        if getattr(value, entry.name) != entry.default
    }


def key(value: Any) -> str:
    return hashlib.sha256(json.dumps(describe(value), sort_keys=True).encode()).hexdigest()[:16]


def as_json(settings: Any) -> dict[str, Any]:
    """A dataclass as it comes back from a JSON file, with lists in place of tuples."""
    return json.loads(json.dumps(asdict(settings)))
