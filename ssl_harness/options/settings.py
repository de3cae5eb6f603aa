"""Every setting, with its meaning, its range, its value in the papers, and where that comes from.

Each is also a flag: `cycle_epochs` is `--cycle-epochs`.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass, field, fields
from typing import Any

from .. import networks
from ..errors import UserError, unknown
from ..precision import PRECISIONS

CODE, US = "the code of P1's authors", "us"


def setting(value: Any, origin: str, about: str, allowed: str | Collection[str] = "") -> Any:
    """`allowed` is an interval such as "(0, 1]", or the choices."""
    return field(default=value, metadata={"origin": origin, "about": about, "allowed": allowed})


POSITIVE, NATURAL = "(0, 1e30]", "[0, 1e30]"  # float32 holds these
COUNT, SHARE = "[1, 1e9]", "[0, 1]"
_SIDES, _WIDE = f"[0, {networks.LARGEST_IMAGE}]", f"[1, {networks.WIDEST}]"


@dataclass(frozen=True)
class Settings:
    """The defaults are the `paper` preset."""

    # Yours go here. An objective or a rule reads one as `run.NAME`: see docs/extending.md.

    # Data
    seeds: tuple[int, ...] = setting((0, 1, 2), "P1 5.1", "one repeat for each", "[0, 1e12]")
    image_size: int = setting(0, "P1 5.1", "side in pixels; 0: the data's own, to 96", _SIDES)
    train_limit: int = setting(0, US, "use at most this many training images; 0: all", NATURAL)
    labels: tuple[float, ...] = setting((1.0,), "P1 5.3", "shares of the labels to use", "(0, 1]")

    # Pre-training, in both papers
    widths: tuple[int, ...] = setting(
        networks.SMALL_WIDTHS, US, "the small encoder's layers", _WIDE
    )
    precision: str = setting("auto", US, "the networks' arithmetic in training", PRECISIONS)
    momentum: float = setting(0.9, "P1 C.1; us for P2", "beta, in SGD and cSGHMC", "[0, 1)")
    min_crop: float = setting(0.08, CODE, "a crop's least share of the area", "(0, 1]")
    min_steps: int = setting(3, US, "few images repeat until an epoch has these steps", "[3, 1e6]")

    # Pre-training in P1
    encoder: str = setting("resnet18", "P1 5.1", "the encoder", networks.ENCODERS)
    hidden: int = setting(512, CODE, "the heads' hidden width", "[1, 65536]")
    output: int = setting(128, CODE, "the heads' output width", "[1, 65536]")
    jitter: float = setting(1.0, CODE, "colour jitter; 1 is 0.8/0.8/0.8/0.2", "[0, 1.25]")
    tau: float = setting(0.996, CODE, "the target's decay rate", SHARE)
    batch_size: int = setting(256, "P1 C.1", "images a step", "[2, 1e9]")
    epochs: int = setting(1000, "P1 5.1", "every method's budget", COUNT)
    cycle_epochs: int = setting(50, "P1 C.1", "epochs a cycle", COUNT)
    samples: int = setting(4, "P1 5.1", "ensemble members, one from each last cycle", COUNT)
    lr: float = setting(0.2, "P1 C.1", "cSGHMC's rate at the start of a cycle", POSITIVE)
    temperature: float = setting(0.1, "P1 C.1", "cSGHMC's T", NATURAL)
    explore: float = setting(0.8, "P1 C.1", "the noise-free share of a cycle", SHARE)
    prior_scale: float = setting(1.0, "P1 C.1", "the prior's standard deviation", "[1e-6, 1e6]")
    sgd_lr: float = setting(0.003, "P1 C.1", "BYOL's and EnsembleBYOL's rate", POSITIVE)
    snap_lr: float = setting(0.01, "P1 C.1", "SnapBYOL's rate", POSITIVE)
    simclr_lr: float = setting(0.1, "P1 D.3", "the rate of all three SimCLR methods", POSITIVE)
    simclr_temperature: float = setting(0.1, "P1 D.3", "NT-Xent's temperature", POSITIVE)

    # Fine-tuning in P1
    finetune_lr: float = setting(0.0, "P1 Table 2", "its rate; 0: look it up in Table 2", NATURAL)
    finetune_schedule: str = setting("constant", US, "how that rate moves", ("constant", "cosine"))
    finetune_epochs: int = setting(50, "P1 C.2", "its epochs", COUNT)
    finetune_batch_size: int = setting(80, "P1 C.2", "its images a step", "[2, 1e9]")
    holdout: float = setting(0.1, US, "labelled share that picks the best epoch", "[0, 0.5]")

    # Pre-training in P2
    folds: tuple[int, ...] = setting((2, 5), "P2 4.4", "values of k", "[2, 100]")
    fold_encoder: str = setting("resnet18-cifar", "P2 Table 4", "the encoder", networks.ENCODERS)
    fold_width: int = setting(2048, "P2 Tables 5, 6", "the projector's width", "[4, 65536]")
    fold_jitter: float = setting(0.5, US, "colour jitter", "[0, 1.25]")
    fold_tau: float = setting(0.99, US, "the targets' decay rate", SHARE)
    fold_batch_size: int = setting(512, "P2 Table 7", "images a step for a network", "[2, 1e9]")
    fold_epochs: int = setting(800, "P2 Table 7", "epochs, before the factor k/(k-1)", COUNT)
    fold_lr: float = setting(0.06, "P2 Table 7", "SGD's starting rate", POSITIVE)
    fold_weight_decay: float = setting(0.0005, "P2 Table 7", "SGD's weight decay", NATURAL)
    same_start: bool = setting(True, US, "the k networks start from the same weights")

    # Linear evaluation
    probe_lr: float = setting(30.0, "P2 Table 8", "its starting rate", POSITIVE)
    probe_epochs: int = setting(100, "P2 Table 8", "its epochs", COUNT)
    probe_batch_size: int = setting(256, "P2 Table 8", "its images a step", COUNT)
    probe_standardise: bool = setting(False, "P2 appendix", "standardise the features first")

    # Shortcuts in pre-training, which neither paper takes
    whiten: bool = setting(False, US, "the first layer whitens the images, and is frozen")
    view_scale: float = setting(1.0, US, "a view's side, as a share of the image's", "(0, 1]")
    max_crop: float = setting(1.0, CODE, "a crop's largest share of the area", "(0, 1]")
    output_norm: bool = setting(False, US, "P1's projector ends in a BatchNorm without gains")
    pretrain_limit: int = setting(0, US, "pre-train on this many of the images; 0: all", NATURAL)

    # More linear probes, beside the one that has all the labels
    probe_labels: tuple[float, ...] = setting((1.0,), US, "their shares of the labels", "(0, 1]")

    # A fair rate for fine-tuning
    finetune_rates: tuple[float, ...] = setting(
        (0.0,), US, "each method takes the best of these; 0: --finetune-lr", NATURAL
    )

    # For --weights
    keep_norms: bool = setting(False, US, "their BatchNorm layers stay as they are")
    snapshots: bool = setting(True, "P1 Table 1", "a sampler saves two more encoders each cycle")

    # Is an ensemble's gain from its samples, or from the luck of fine-tuning?
    reseed: bool = setting(True, US, "the control: fine-tune the last sample once for each member")
    own_seeds: bool = setting(False, US, "each sample is fine-tuned with a seed of its own")

    def __post_init__(self) -> None:
        for entry in fields(self):
            value = getattr(self, entry.name)
            for item in value if isinstance(value, tuple) else [value]:
                check(flag(entry.name), item, entry.metadata["allowed"])
        if self.min_crop > self.max_crop:
            raise UserError(f"--min-crop {self.min_crop} is above --max-crop {self.max_crop}.")
        for name, least in ("image_size", 8), ("train_limit", 4), ("pretrain_limit", 4):
            if 0 < (value := getattr(self, name)) < least:
                raise UserError(f"{flag(name)} must be 0, or at least {least}, not {value}.")

    def cycles(self) -> int:
        """The number of cycles, which must be whole, and enough for the samples."""
        if self.epochs < self.samples * self.cycle_epochs:
            raise UserError(
                f"{self.samples} samples, one a cycle of {self.cycle_epochs} epochs, need --epochs "
                f"{self.samples * self.cycle_epochs} or more, not {self.epochs}. "
                "Or lower --samples or --cycle-epochs."
            )
        if self.epochs % self.cycle_epochs:
            raise UserError(
                f"--epochs {self.epochs} would end inside a cycle: make it a multiple of "
                f"--cycle-epochs, which is {self.cycle_epochs}."
            )
        return self.epochs // self.cycle_epochs


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def check(name: str, value: Any, allowed: str | Collection[str]) -> None:
    if not isinstance(allowed, str):
        if value not in allowed:
            raise unknown(name, value, allowed)
    elif allowed:
        low, high = map(float, allowed[1:-1].split(","))
        at_open_end = (allowed[0], value) == ("(", low) or (allowed[-1], value) == (")", high)
        if at_open_end or not low <= value <= high or not math.isfinite(value):
            raise UserError(f"{name} must lie in {allowed}, not {value}.")
