"""The presets: how each differs from the papers' settings and why, and what it runs on."""

from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any

from .experiments import QUICK, STUDY, TOUR, Changes, Experiment, ours
from .settings import Settings

TUNED = "chosen on held-out training images"

# A preset that compares methods keeps the papers' pre-training rates: tuning one would favour it.
# A chain that starts untrained has at least eight cycles, so that its first half is discarded.
SHORT = (
    ours("one quick repeat", seeds=(0,), image_size=32, labels=(0.1,), min_steps=10)
    | ours("a short run needs a fast target", tau=0.9, fold_tau=0.9)
    | ours("milder views learn sooner", min_crop=0.3, jitter=0.5)
    | ours("the papers' rates need many more epochs", finetune_lr=0.02, finetune_epochs=5)
    | ours("the papers' rates need many more epochs", probe_lr=0.05, probe_epochs=20)
    | ours("steadier after a few epochs", finetune_schedule="cosine", probe_standardise=True)
)
SMALL = (
    SHORT
    | ours("sized for two CPU cores", encoder="small", fold_encoder="small", hidden=256, output=64)
    | ours("sized for two CPU cores", fold_width=128, batch_size=128, fold_batch_size=128)
    | ours("best for the small encoder on held-out training images", finetune_lr=0.1)
)
LAST_EPOCH = ours("a short run holds out too few images to pick an epoch", holdout=0.0)
_FEW_LABELS = ours("pre-training matters most with few labels", probe_labels=(0.01, 0.1))
_RATES = (0.003, 0.01, 0.03, 0.1, 0.3)
QUICK_CPU = (
    SMALL
    | _FEW_LABELS
    | ours("sized for a few minutes", train_limit=10_000, epochs=16, cycle_epochs=2, fold_epochs=4)
    | ours(TUNED, encoder="pooled", fold_encoder="pooled", widths=(48, 64, 512), hidden=128)
    | ours(TUNED, whiten=True, view_scale=0.625, max_crop=0.7)
    | ours(TUNED, finetune_epochs=6, finetune_batch_size=40)
    | LAST_EPOCH
)
QUICK_GPU = (  # a fast card waits for Python, so it takes few steps, and large ones
    SHORT
    | LAST_EPOCH
    | ours(TUNED, encoder="pooled-fast", fold_encoder="pooled-fast", widths=(64, 128, 4096))
    | ours(TUNED, whiten=True, view_scale=0.625, max_crop=0.7, hidden=256, output=64, tau=0.95)
    | ours(TUNED, output_norm=True, probe_lr=0.04, finetune_lr=0.01, finetune_batch_size=40)
    | ours("100 and 1,000 of CIFAR-10's", labels=(0.02,), probe_labels=(0.002, 0.02))
    | ours("sized for 20,000 steps", epochs=24, cycle_epochs=3, batch_size=768)
    | ours("sized for 20,000 steps", fold_epochs=3, fold_batch_size=500, fold_width=512)
    | ours("sized for 20,000 steps", probe_epochs=10, probe_batch_size=1024)
)
_NARROW = ours("a Fréchet distance is slow with many features", widths=(64, 128, 512))
THREE_SEEDS = ours("three repeats", seeds=(0, 1, 2))

# Shortcuts would spoil ImageNet's weights, and may not suit an encoder that a user has added.
NO_SHORTCUTS = ours("not with this encoder", whiten=False, view_scale=1.0, max_crop=1.0)
OUR_ENCODERS = {"resnet18", "resnet18-cifar", "resnet18-shallow", "small", "pooled", "pooled-fast"}

# ImageNet weights need a ResNet-18, whatever the preset; a CPU then gets through fewer images.
RESNET: Changes = {"encoder": ("resnet18", "P1 D.2")}
ON_A_CPU = RESNET | ours(
    "ResNet-18 on a CPU", train_limit=2_000, epochs=4, cycle_epochs=1, finetune_epochs=2
)
# For --weights of a ResNet-18 that has learned from large photos.
FROM_PHOTOS = (
    NO_SHORTCUTS
    | ours("these weights have learned from large photos", image_size=128)
    | ours("small steps do not wreck them", lr=5e-4, sgd_lr=1e-4, snap_lr=2e-4, simclr_lr=2e-4)
    | ours(TUNED, keep_norms=True, finetune_lr=0.02, finetune_rates=(0.0,))
    | ours("sized for ten minutes", train_limit=2_000, pretrain_limit=640, batch_size=32)
    | ours("sized for ten minutes", epochs=2, cycle_epochs=1, view_scale=0.75, finetune_epochs=2)
    | ours("sized for 300 MB", samples=2, snapshots=False, reseed=False, probe_labels=(1.0,))
)


@dataclass(frozen=True)
class Preset:
    """Changes to the papers' settings, and what a command does by default."""

    changes: Changes
    experiments: tuple[str, ...] = TOUR  # if the command names none ...
    methods: tuple[str, ...] = ()  # ... and then only these methods
    from_imagenet: Changes = field(default_factory=lambda: NO_SHORTCUTS | RESNET)
    papers_data: bool = False  # each experiment's own data sets, and not CIFAR-10 and `ood`
    ood: tuple[str, ...] = ("svhn",)
    works_offline: bool = False  # the built-in shapes replace a download that fails ...
    few_shapes_labels: bool = False  # ... and get fewer labels, since they are easy
    on_a_cpu: bool = False  # each experiment's `on_a_cpu` applies
    in_parallel: bool = False  # on a CPU, the command chooses --jobs by itself
    from_photos: Changes = field(default_factory=dict)  # with such --weights, in P1
    with_folds: Changes = field(default_factory=dict)  # in P2's experiments
    rates_for_weights: tuple[float, ...] = _RATES  # --finetune-rates, for the unknown --weights


_QUICK = partial(
    Preset,
    experiments=QUICK,
    works_offline=True,
    few_shapes_labels=True,
    from_photos=FROM_PHOTOS,
)
PRESETS = {
    "paper": Preset(
        {}, from_imagenet={"epochs": (200, "P1 D.2")}, papers_data=True, rates_for_weights=()
    ),
    "quick-gpu": _QUICK(QUICK_GPU, with_folds=_NARROW),
    "quick-small-gpu": _QUICK(
        QUICK_GPU | ours("sized for a GPU that trains in float32", widths=(64, 128, 1024)),
        with_folds=_NARROW,
    ),
    "speedrun": Preset(
        SHORT
        | LAST_EPOCH
        | _FEW_LABELS
        | ours("sized for ten minutes on an H100", encoder="resnet18-cifar", batch_size=1024)
        | ours("sized for ten minutes on an H100", epochs=320, cycle_epochs=40)
        | ours("sized for ten minutes on an H100", whiten=True, view_scale=0.75, max_crop=0.9)
        | ours("for a long run; not tuned", tau=0.99, min_crop=0.2, hidden=1024)
        | ours(TUNED, output_norm=True),
        methods=("Random", "BBYOL"),
        from_photos=FROM_PHOTOS,
    ),
    "quick-cpu": _QUICK(
        QUICK_CPU | ours("sized for a few minutes", fold_epochs=2),
        from_imagenet=NO_SHORTCUTS | ON_A_CPU,
        on_a_cpu=True,
        in_parallel=True,
    ),
    "long": Preset(
        SMALL
        | LAST_EPOCH
        | ours(TUNED, encoder="pooled-fast", fold_encoder="pooled-fast", widths=(64, 128, 2048))
        | ours(TUNED, whiten=True, view_scale=0.625, max_crop=0.7)
        | ours("for a long run; not tuned", tau=0.99)
        | ours(TUNED, probe_lr=0.01, finetune_epochs=6, finetune_batch_size=40)
        | ours("sized for half an hour on one core", epochs=40, cycle_epochs=5)
        | ours("for a long run; not tuned", fold_epochs=6, fold_width=512, fold_tau=0.95)
        | ours("250, 1,000 and 4,000 of CIFAR-10's", labels=(0.005, 0.02, 0.08))
        | ours("250, 1,000 and 4,000 of CIFAR-10's", probe_labels=(0.005, 0.02, 0.08))
        | ours("no one rate suits all methods", finetune_rates=_RATES),
        experiments=("p1",),
        methods=("Random", "BBYOL"),
        from_photos=FROM_PHOTOS,
    ),
    "study": Preset(
        QUICK_CPU
        | THREE_SEEDS
        | ours("sized for a few hours", train_limit=20_000, finetune_epochs=3),
        experiments=(*STUDY, "scale-model", "leakage"),
        from_imagenet=NO_SHORTCUTS | ON_A_CPU,
        from_photos=FROM_PHOTOS,
        ood=("cifar100",),
    ),
}

# P1, Table 2: fine-tuning rates at 100, 50, 25 and 10% of the labels. The rest are all 5e-4.
TABLE_2 = {
    ("stl10", "cifar10"): (2e-4, 5e-4, 5e-4, 5e-4),
    ("stl10", "cifar100"): (5e-4, 3e-4, 4e-4, 5e-4),
    ("stl10", "imagenet10"): (2e-4, 5e-4, 3e-4, 5e-4),  # its footnote 2
    ("tiny-imagenet", "cifar10"): (2e-4, 5e-4, 4e-4, 4e-4),
    ("tiny-imagenet", "imagenet10"): (2e-4, 5e-4, 3e-4, 5e-4),
}


def table_2_lr(pretrain_data: str, data: str, labels: float) -> float:
    rates = zip((1.0, 0.5, 0.25, 0.1), TABLE_2.get((pretrain_data, data), ()), strict=False)
    return dict(rates).get(labels, 5e-4)


def resolve_settings(
    preset: Preset,
    experiment: Experiment | None,
    overrides: dict[str, Any],
    has_folds: bool = False,
) -> tuple[Settings, dict[str, str]]:
    """The papers, then the preset, then the experiment, then the user: the values and origins."""
    chosen: Changes = {f.name: (f.default, f.metadata["origin"]) for f in fields(Settings)}
    chosen |= preset.changes | (preset.with_folds if has_folds else {})
    encoders = ["encoder", "fold_encoder"]
    if experiment:
        chosen |= experiment.changes | (preset.from_imagenet if experiment.imagenet_weights else {})
        chosen |= experiment.on_a_cpu if preset.on_a_cpu else {}
        encoders = ["fold_encoder" if has_folds else "encoder"]
    if {overrides.get(name, "small") for name in encoders} - OUR_ENCODERS:
        chosen |= NO_SHORTCUTS
    if overrides.get("min_crop", 0) >= chosen["max_crop"][0]:
        chosen |= ours("--min-crop is above the preset's largest crop", max_crop=1.0)
    if "finetune_lr" in overrides:
        chosen |= ours("--finetune-lr is given", finetune_rates=(0.0,))
    chosen |= {name: (value, "the command line") for name, value in overrides.items()}
    values = {name: value for name, (value, _) in chosen.items()}
    return Settings(**values), {name: origin for name, (_, origin) in chosen.items()}
