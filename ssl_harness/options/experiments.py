"""The papers' methods, and the experiments that compare them.

An experiment is a list of methods, with the settings in which it differs, what it measures, and the
tables and figures that it reports.
"""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from .methods import Method

Changes = dict[str, tuple[Any, str]]  # setting -> its value, and where that comes from


@dataclass(frozen=True)
class Experiment:
    about: str
    methods: tuple[Method, ...]
    tables: tuple[str, ...]
    figures: tuple[str, ...]
    contrasts: tuple[tuple[str, str], ...] = ()  # pairs of rows to compare seed by seed
    changes: Changes = field(default_factory=dict)
    ood: tuple[str, ...] = ()  # at paper settings; with none, OOD is scored only on request
    data: tuple[str, ...] = ("cifar10",)  # at paper settings
    pretrain_data: str = "stl10"  # at paper settings
    imagenet_weights: bool = False
    on_a_cpu: Changes = field(default_factory=dict)  # further changes in the preset quick-cpu
    # Beyond every ensemble's scores: "distances" between folds, the samples' "diversity", and the
    # "membership" test, which keeps half of the images from training unless it is "full-size".
    measures: tuple[str, ...] = ()


# Each method: its name, its objective, its update rule, and the setting that holds its rate.
RANDOM = Method("Random", "Random", "none")
BYOL = Method("BYOL", "BYOL", "sgd", "sgd_lr")
SNAP = Method("SnapBYOL", "BYOL", "cyclic", "snap_lr")
BBYOL = Method("BBYOL", "BYOL", "csghmc", "lr")
ENSEMBLE = Method("EnsembleBYOL", "BYOL", "sgd", "sgd_lr", restarts=True)
MATCHED = Method("Step-matched SGD", "BYOL", "cyclic", "lr", 0.5)  # cSGHMC moves by lr / 2
SIMCLR = Method("SimCLR", "SimCLR", "sgd", "simclr_lr")
SNAP_SIMCLR = Method("SnapSimCLR", "SimCLR", "cyclic", "simclr_lr")
BSIMCLR = Method("BSimCLR", "SimCLR", "csghmc", "simclr_lr")
# The sampler as the authors' code has it, and its steps alone: see docs/departures.md.
BBYOL_AS_CODED = replace(BBYOL, name="BBYOL as coded", loses_momentum=True)
BSIMCLR_AS_CODED = replace(BSIMCLR, name="BSimCLR as coded", loses_momentum=True)
SMALL_STEP_BYOL = replace(MATCHED, name="Small-step BYOL", loses_momentum=True)
SMALL_STEP_SIMCLR = replace(SNAP_SIMCLR, name="Small-step SimCLR", scale=0.5, loses_momentum=True)
PARASIAM = Method("ParaSiam", "ParaSiam", "cyclic", "fold_lr")
CROSSSIAM = Method("CrossSiam", "CrossSiam", "cyclic", "fold_lr")
BCROSSSIAM = Method("BCrossSiam", "CrossSiam", "csghmc", "fold_lr", 2.0)  # CrossSiam's own step
MATCHED_CROSSSIAM = replace(CROSSSIAM, name="Step-matched CrossSiam", keeps_cycles=True)
RESEEDED = replace(BBYOL, reseeded=True)
RESTARTS = [replace(BBYOL, name=f"BBYOL lr x{scale}", scale=scale) for scale in (0.5, 1.5)]
TEMPERATURES = [replace(BBYOL, name=f"BBYOL T={t:g}", temperature=t) for t in (0.0, 0.01, 1.0)]

_OF_P2 = partial(
    Experiment, methods=(RANDOM, PARASIAM, CROSSSIAM), contrasts=(("CrossSiam", "ParaSiam"),)
)
AVERAGING = ("BBYOL ENS", "BBYOL"), ("BBYOL ENS", "BBYOL reseeded")
FOUR_SETS = ("cifar10", "cifar100", "stl10", "imagenet10")
FRACTIONS: Changes = {"labels": ((0.1, 0.25, 0.5, 1.0), "P1 Table 2")}
SEMI_SUPERVISED = Experiment(
    "P1 Fig. 2: seven methods at four shares of the labels",
    (RANDOM, BYOL, SNAP, ENSEMBLE, BBYOL),
    ("accuracy",),
    ("labels",),
    (
        *(("BBYOL", rival) for rival in ("BYOL", "SnapBYOL", "EnsembleBYOL")),
        ("BBYOL ENS", "BBYOL"),
        ("BBYOL ENS", "SnapBYOL ENS"),
    ),
    FRACTIONS,
    data=FOUR_SETS,
)


def ours(reason: str, **values: Any) -> Changes:
    return {name: (value, f"us: {reason}") for name, value in values.items()}


def leakage(about: str, **size: int) -> Experiment:
    return _OF_P2(
        about,
        tables=("membership",),
        figures=("leakage",),
        changes=ours("few images and many epochs", folds=(2,), fold_lr=0.3, fold_width=256, **size),
        measures=("membership", "distances"),
    )


EXPERIMENTS = {
    "p1": Experiment(
        "A tour of P1: pre-train, fine-tune each snapshot, average, detect OOD images",
        (RANDOM, BYOL, SNAP, RESEEDED, MATCHED, BSIMCLR),
        ("overview",),
        ("training", "thermometers", "entropy"),
        (("BBYOL", "BYOL"), ("BBYOL", "Step-matched SGD"), *AVERAGING),
        ood=("svhn",),
    ),
    "p2": _OF_P2(
        "A tour of P2: ParaSiam and CrossSiam with two folds",
        tables=("linear", "distances"),
        figures=("folds",),
        changes={"folds": ((2,), "us")},
        measures=("distances",),
    ),
    "p2-leakage": leakage(
        "A small version of leakage, for a quick run",
        pretrain_limit=100,
        fold_batch_size=50,
        fold_epochs=30,
        min_steps=10,
    ),
    "semi-supervised": SEMI_SUPERVISED,
    "ensemble-size": Experiment(
        "P1 Fig. 3a-b: accuracy and NLL as samples are added",
        (BBYOL,),
        ("members",),
        ("ensemble-size", "reliability"),
        (("BBYOL ENS", "BBYOL"),),
        data=("cifar10", "cifar100"),
    ),
    "restart-lr": Experiment(
        "P1 Fig. 3c: the learning rate at the start of each cycle",
        (RESTARTS[0], BBYOL, RESTARTS[1]),
        ("accuracy",),
        ("ensemble-size",),
        (("BBYOL lr x1.5 ENS", "BBYOL lr x0.5 ENS"),),
        data=("cifar100",),
    ),
    "ood": Experiment(
        "P1 Fig. 4 and Table 1: OOD detection with 1, 4 and 12 members",
        (BYOL, SNAP, replace(BBYOL, dense=True)),
        ("accuracy", "ood"),
        ("entropy",),
        (("BBYOL", "BYOL"), ("BBYOL ENS", "BBYOL"), ("BBYOL ENS", "SnapBYOL ENS")),
        ood=("svhn", "cifar10"),
        data=("cifar100",),
    ),
    "tiny-imagenet": replace(
        SEMI_SUPERVISED,
        about="P1 Fig. 5: as semi-supervised, pre-trained on Tiny-ImageNet",
        changes=FRACTIONS | {"snap_lr": (0.006, "P1 C.1")},
        data=("cifar10", "cifar100"),
        pretrain_data="tiny-imagenet",
    ),
    "imagenet-init": Experiment(
        "P1 Table 3: BYOL methods, starting from supervised ImageNet weights",
        (RANDOM, BYOL, SNAP, RESEEDED, BBYOL_AS_CODED, SMALL_STEP_BYOL),
        ("accuracy",),
        ("ensemble-size",),
        (
            ("BBYOL", "BYOL"),
            ("BBYOL ENS", "BYOL ENS"),
            *AVERAGING,
            *(("BBYOL as coded", rival) for rival in ("BYOL", "Small-step BYOL", "Given weights")),
        ),
        dict.fromkeys(("lr", "sgd_lr", "snap_lr"), (0.1, "P1 D.2")),
        data=FOUR_SETS,
        imagenet_weights=True,
    ),
    "simclr": Experiment(
        "P1 Table 4: SimCLR methods, starting from supervised ImageNet weights",
        (RANDOM, SIMCLR, SNAP_SIMCLR, BSIMCLR, BSIMCLR_AS_CODED, SMALL_STEP_SIMCLR),
        ("accuracy",),
        ("ensemble-size",),
        (
            ("BSimCLR", "SimCLR"),
            ("BSimCLR ENS", "SimCLR ENS"),
            *(("BSimCLR as coded", b) for b in ("SimCLR", "Small-step SimCLR", "Given weights")),
        ),
        data=FOUR_SETS,
        imagenet_weights=True,
    ),
    "crosssiam": _OF_P2(
        "P2 Tables 1-3: linear accuracy and Frechet distances, with 2 and 5 folds",
        tables=("linear", "distances"),
        figures=("distances",),
        measures=("distances",),
    ),
    "controls": Experiment(
        "What the sampler itself adds: BBYOL against step-matched SGD, and over temperatures",
        (MATCHED, *TEMPERATURES[:2], BBYOL, TEMPERATURES[2]),
        ("overview",),
        ("training", "ensemble-size"),
        (
            *(("BBYOL", rival) for rival in ("Step-matched SGD", "BBYOL T=0", "BBYOL T=1")),
            *(("BBYOL ENS", f"{rival} ENS") for rival in ("Step-matched SGD", "BBYOL T=0")),
        ),
        ood=("svhn",),
    ),
    "reseeding": Experiment(
        "Where an ensemble's gain comes from: the start, SGD's snapshots, the samples or the seeds",
        (replace(RANDOM, reseeded=True), MATCHED, RESEEDED),
        ("overview",),
        ("training", "thermometers"),
        (
            *AVERAGING,
            ("BBYOL ENS", "Step-matched SGD ENS"),
            *(("BBYOL ENS", f"{start} reseeded") for start in ("Random", "Given weights")),
        ),
        ood=("svhn",),
        data=("cifar100",),
    ),
    "bayesian-crosssiam": Experiment(
        "CrossSiam sampled with cSGHMC; ensembles over folds and samples, agreement and OOD",
        (RANDOM, PARASIAM, CROSSSIAM, MATCHED_CROSSSIAM, BCROSSSIAM),
        ("fold-ensembles", "ood"),
        ("entropy", "reliability"),
        (
            ("CrossSiam ENS", "CrossSiam"),
            ("CrossSiam ENS", "ParaSiam ENS"),
            ("BCrossSiam ENS", "CrossSiam ENS"),
            ("BCrossSiam", "Step-matched CrossSiam"),
            ("BCrossSiam ENS", "Step-matched CrossSiam ENS"),
        ),
        ood=("svhn",),
    ),
    "scale-model": Experiment(
        "The sampler at P1's strength: few images, and cycles with as much noise as the paper's",
        (RANDOM, BYOL, SNAP, ENSEMBLE, MATCHED, TEMPERATURES[0], BBYOL),
        ("overview", "diversity"),
        ("diversity", "training", "thermometers", "entropy"),
        (
            *(("BBYOL", rival) for rival in ("BYOL", "Step-matched SGD", "BBYOL T=0")),
            *((f"{name} ENS", name) for name in ("BBYOL", "Step-matched SGD")),
            *(("BBYOL ENS", f"{rival} ENS") for rival in ("Step-matched SGD", "BBYOL T=0")),
            ("BBYOL ENS", "EnsembleBYOL"),
        ),
        # What the noise and the prior do in a cycle depends on cycle_epochs / batch_size.
        ours("10 / 50 is P1's 50 / 256", cycle_epochs=10, batch_size=50, min_steps=3)
        | ours("few images, so that long cycles are cheap", pretrain_limit=1000, epochs=100),
        ood=("svhn",),
        on_a_cpu=ours("sized for five minutes", epochs=80),
        measures=("diversity",),
    ),
    "leakage": leakage(
        "P2's open question: a membership test of the validation fold",
        pretrain_limit=200,
        fold_batch_size=32,
        fold_epochs=500,
        min_steps=3,
    ),
    "full-leakage": _OF_P2(
        "ParaSiam and CrossSiam on all the images, and the membership test on those folds",
        tables=("membership",),
        figures=("leakage",),
        changes={"folds": ((2,), "us")},
        measures=("membership", "full-size"),
    ),
}
TOUR = ("p1", "p2")
QUICK = (*TOUR, "p2-leakage")
STUDY = ("semi-supervised", "ensemble-size", "ood", "crosssiam", "controls", "bayesian-crosssiam")
