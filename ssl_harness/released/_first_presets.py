"""The presets of versions 1.0 and 1.2, with which the work that they stored goes on."""

from dataclasses import replace

from ..options.experiments import STUDY, ours
from ..options.presets import (
    _RECORDS,
    ON_A_CPU,
    PRESETS,
    SHORT,
    SMALL,
    THREE_SEEDS,
    Preset,
    _preset,
)

FIRST_QUICK_GPU = (
    SHORT
    | ours("sized for ten minutes", epochs=4, cycle_epochs=1, fold_epochs=4)
    | ours("sized for 4 GB", fold_encoder="resnet18", fold_batch_size=256)
)
FIRST_QUICK_CPU = (
    SMALL
    | ours("sized for five minutes", train_limit=10_000, epochs=8, cycle_epochs=2, fold_epochs=4)
    | ours("best for the small encoder on held-out training images", finetune_epochs=8)
)
_ROWS = {
    "quick-gpu-1.0": Preset(FIRST_QUICK_GPU, from_imagenet={}, works_offline=True),
    "quick-cpu-1.0": Preset(FIRST_QUICK_CPU, from_imagenet=ON_A_CPU, works_offline=True),
    "study-1.0": Preset(
        SMALL
        | THREE_SEEDS
        | ours("sized for two hours", epochs=8, cycle_epochs=1, fold_epochs=4, finetune_epochs=3),
        experiments=STUDY,
        from_imagenet=ON_A_CPU,
        ood=("cifar100",),
    ),
}
_IN_1_2 = {
    "quick-gpu": {"cycle_epochs": 3},
    "quick-cpu": {"epochs": 8},
    "speedrun": {"cycle_epochs": 80},
    "study": {"epochs": 8},
}
for _name, _values in _IN_1_2.items():
    _ROWS[f"{_name}-1.2"] = replace(
        _preset(_name), changes=PRESETS[_name] | ours("as in 1.2", probe_labels=(1.0,), **_values)
    )
for _row in _ROWS.values():
    _row.rates_for_weights = ()
PRESETS.update(_ROWS)
_RECORDS.update(_ROWS)
