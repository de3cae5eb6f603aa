"""The experiments of the assignments, and two more. This file is yours to edit.

    python course/experiments.py byol|views|ood|mixing|leakage [--data SOURCE] [--seeds 0 1 2]

Each needs none of the later weeks' functions, and takes a few minutes on a CPU. It prints a table,
and draws one figure. The two others are `simclr`, on its temperature, and `folds`, on their size.
"""

import argparse
import copy
import statistics
import sys
from collections.abc import Callable, Iterable
from functools import partial
from itertools import combinations
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.utils.data import DataLoader
from torchvision.transforms import Compose, Normalize

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import byol
import crosssiam
import csghmc
import frechet
import ood
import simclr
from course import my_views, plots
from course.grader.views import faults_of_views
from course.tables import Findings, Table, differences, mean_of, show, tabulate
from ssl_harness import (
    build_encoder,
    embed,
    finetune,
    load_images,
    load_unlabelled,
    mlp,
    predict,
    probe,
    two_views,
    whiten,
)
from ssl_harness.augment import MEAN, STD
from ssl_harness.comparing import weight_cosine
from ssl_harness.data.downloads import Unreachable
from ssl_harness.errors import UserError, clear_failures
from ssl_harness.health import spread

DATA_WEIGHTS, TEMPERATURES = (1, 0.1, 0.025), (0.1, 0)
SMALL_VIEWS: Any = {"view_scale": 0.625, "max_crop": 0.7, "layout": torch.channels_last}
VIEWS = {
    "both": [my_views.crop, my_views.recolour],
    "no colour": [my_views.crop],
    "no crop": [my_views.recolour],
    "neither": [],
}
FOLD_SHARES = 1 / 200, 1 / 50, 1 / 5  # of the training images, in each of two folds


def new_parts(seed: int) -> tuple[nn.Module, nn.Module, nn.Module]:
    """An encoder, a projector and a predictor."""
    torch.manual_seed(seed)
    return build_encoder("small").place(torch.device("cpu")), mlp(256, 256, 64), mlp(64, 256, 64)


def pretrain(model: Any, train: Any, seed: int, epochs: int, lr: float = 0.1) -> float:
    views = two_views(train.x, epochs, batch_size=128, seed=seed, layout=torch.channels_last)
    return train_with_sgd(model, views, len(views), lr)


def train_with_sgd(model: Any, views: Iterable, steps: int, lr: float = 0.1) -> float:
    """Plain SGD with a cosine decay. Returns the mean of the last ten losses."""
    optimizer = torch.optim.SGD(model.parameters(), lr, momentum=0.9)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    losses = []
    for x1, x2 in views:
        loss = model.loss(x1, x2)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        model.after_step()
        losses.append(loss.item())
    return statistics.fmean(losses[-10:])


def judge(encoder: nn.Module, train: Any, test: Any) -> dict[str, float]:
    logits = predict(probe(encoder, train.x, train.y), test.x)
    return {"linear %": 100 * ood.accuracy(logits, test.y)}


def vary_tau(train: Any, test: Any, seed: int, epochs: int) -> Findings:
    yield "untrained", judge(new_parts(seed)[0], train, test)
    for tau, has_predictor in (0, True), (0.9, True), (1, True), (0, False):
        encoder, projector, predictor = new_parts(seed)
        model = byol.BYOL(encoder, projector, predictor if has_predictor else nn.Identity(), tau)
        loss = pretrain(model, train, seed, epochs)
        name = f"tau = {tau}" + ("" if has_predictor else ", no predictor")
        projections = embed(nn.Sequential(encoder, projector), test.x)
        yield name, judge(encoder, train, test) | {"loss": loss, "spread": spread(projections)}


def vary_temperature(train: Any, test: Any, seed: int, epochs: int) -> Findings:
    yield "untrained", judge(new_parts(seed)[0], train, test)
    for t, lr in (0.02, 0.1), (0.1, 0.1), (5, 0.1), (5, 5):
        encoder, projector, _ = new_parts(seed)
        loss = pretrain(simclr.SimCLR(encoder, projector, t), train, seed, epochs, lr)
        yield f"t = {t}, lr = {lr}", judge(encoder, train, test) | {"loss": loss}


def vary_views(train: Any, test: Any, seed: int, epochs: int) -> Findings:
    """SimCLR on the views of my_views.py, with each of their two parts left out in turn."""
    yield "untrained", judge(new_parts(seed)[0], train, test)
    images, normalise = train.x.permute(0, 3, 1, 2) / 255, Normalize(MEAN, STD)
    for name, changes in VIEWS.items():
        encoder, projector, _ = new_parts(seed)
        model = simclr.SimCLR(encoder, projector, temperature=0.1)
        view = Compose([*changes, normalise])
        batches = DataLoader(images, min(128, len(images)), shuffle=True, drop_last=True)
        views = ((view(x), view(x)) for _ in range(4 * epochs) for x in batches)
        loss = train_with_sgd(model, views, 4 * epochs * len(batches))
        yield name, judge(model.encoder, train, test) | {"loss": loss}


def vary_members(train: Any, test: Any, seed: int, epochs: int, foreign: Any) -> Findings:
    """Four independent runs of BYOL, each fine-tuned on a twentieth of the labels.

    A row is the mean over all ensembles of its size, so that no lucky member decides it.
    """
    members = []
    recipe: Any = {"labels": 0.05, "holdout": 0, "epochs": 8 * epochs, "lr": 0.1, "batch_size": 25}
    for run in range(4 * seed, 4 * seed + 4):
        model = byol.BYOL(*new_parts(run), tau=0.9)
        pretrain(model, train, run, max(epochs // 2, 1))
        members.append(finetune(model.encoder, train.x, train.y, seed=seed, **recipe))
    inside, outside = (torch.stack([predict(m, s.x) for m in members]) for s in (test, foreign))

    def scores(chosen: list[int]) -> dict[str, float]:
        p_in, p_out = ood.marginalize(inside[chosen]), ood.marginalize(outside[chosen])
        doubts = [ood.mutual_information(logits[chosen]) for logits in (inside, outside)]
        numbers = {"accuracy %": 100 * ood.accuracy(p_in, test.y)}
        numbers |= {"NLL": ood.nll(p_in, test.y), "ECE": ood.ece(p_in, test.y)}
        numbers["AUROC by H"] = 100 * ood.auroc(ood.entropy(p_in), ood.entropy(p_out))
        return numbers | ({"by I": 100 * ood.auroc(*doubts)} if chosen[1:] else {})

    for size in 1, 2, 4:
        each = [scores([*chosen]) for chosen in combinations(range(4), size)]
        yield f"members: {size}", mean_of(each)


def quick_model(train: Any, seed: int) -> byol.BYOL:
    """The network of a quick run."""
    torch.manual_seed(seed)
    encoder = build_encoder("pooled-fast", (48, 64, 512)).place(torch.device("cpu"))
    whiten(encoder, train.x)
    return byol.BYOL(encoder, mlp(512, 128, 64), mlp(64, 128, 64), tau=0.9)


def chain(
    train: Any, seed: int, cycles: int, epochs: int, data_weight: float, T: float
) -> tuple[list[nn.Module], dict[str, float]]:
    """A sample for each cycle of so many epochs, and the thermometers of the last noisy steps.

    A smaller n gives the data less weight against the prior. The gradient's step stays as it is,
    while the prior's pull and the noise's variance both grow.
    """
    model, n = quick_model(train, seed), max(round(data_weight * len(train)), 1)
    views = two_views(train.x, cycles * epochs, seed=seed, **SMALL_VIEWS)
    sampler = csghmc.CSGHMC(model.parameters(), 0.2, n, len(views) // cycles, temperature=T)
    readings = []  # after every step
    sampler.register_step_post_hook(lambda *_: readings.append(sampler.temperatures()))
    samples = list(csghmc.sample(model, sampler, views))
    momentum, weights = torch.stack(readings[-len(views) // cycles // 5 :]).median(dim=0).values
    return samples, {"m's T": momentum.item(), "weights' T": weights.item()}


def vary_mixing(train: Any, test: Any, seed: int, epochs: int) -> Findings:
    """The last four samples of eight cycles, each with a probe on a tenth of the labels."""

    def scores(encoders: list[nn.Module]) -> dict[str, float]:
        members = [probe(e, train.x, train.y, labels=0.1, seed=seed) for e in encoders]
        logits = torch.stack([predict(member, test.x) for member in members])
        alone = 100 * statistics.fmean(ood.accuracy(each, test.y) for each in logits)
        if len(members) == 1:
            return {"member %": alone}
        together = 100 * ood.accuracy(ood.marginalize(logits), test.y)
        numbers = {"member %": alone, "ensemble %": together, "gain %": together - alone}
        numbers["disagreement %"] = 100 - 100 * ood.agreement(logits)
        return numbers | {"cosine": weight_cosine(encoders[0], encoders[-1])}

    yield "untrained", scores([quick_model(train, seed).encoder])
    for T in TEMPERATURES:
        for weight in DATA_WEIGHTS:
            samples, heat = chain(train, seed, 8, epochs, weight, T)
            yield f"T = {T}, weight {weight}", scores(samples[-4:]) | heat
    runs = range(100 + 4 * seed, 104 + 4 * seed)  # each has a quarter of a chain's steps
    yield "independent runs", scores([chain(train, run, 1, 2 * epochs, 1, 0)[0][0] for run in runs])


def train_folds(
    model: crosssiam.ParaSiam, folds: list[Tensor], lr: float, batch: int, steps: int, seed: int
) -> None:
    """P2's recipe, on a list of each fold's images. They may overlap, as in the controls."""
    numbers = torch.cat([torch.full((len(x),), i) for i, x in enumerate(folds)])
    recipe: Any = {"batch_size": batch, "min_steps": steps, "seed": seed}
    views = two_views(torch.cat(folds), folds=numbers, **recipe, **SMALL_VIEWS)
    sgd = csghmc.CyclicSGD(model.parameters(), lr, len(views), momentum=0.9, weight_decay=5e-4)
    list(csghmc.sample(model, sgd, views))


def fold_distance(encoder: nn.Module, halves: list[Tensor]) -> dict[str, float]:
    """Between its training and its validation images."""
    a, b = (F.normalize(embed(encoder, x)) for x in halves)
    distance, floor = frechet.frechet_distance(a, b), frechet.noise_floor(a, b)
    return {"FD": distance, "its floor": floor, "FD less floor": distance - floor}


def vary_teachers(train: Any, test: Any, seed: int, epochs: int) -> Findings:
    """Two folds of 50 images, many times over. Which images does a network then recognise?

    Each AUROC is the chance that an image of that set scores higher than one of 500 unseen ones.
    """
    order = torch.randperm(len(train), generator=torch.Generator().manual_seed(seed))
    count = min(100, len(train) // 2)
    few, others = train.part(order[:count], "few"), train.part(order[count:], "others")
    folds = few.folds(2, seed)
    halves, views = [few.x[folds == i] for i in range(2)], two_views(few.x, **SMALL_VIEWS)
    start = quick_model(others, seed)

    def scores(network: byol.BYOL, i: int) -> dict[str, float]:
        online = nn.Sequential(network.encoder, network.projector)
        sets = halves[1 - i], halves[i], others.x[:500]
        trained, held, unseen = (crosssiam.membership_score(online, views.pairs(x)) for x in sets)
        numbers = judge(network.encoder, others, test)
        numbers["training AUROC %"] = 100 * ood.auroc(unseen, trained)
        numbers["validation AUROC %"] = 100 * ood.auroc(unseen, held)
        return numbers | fold_distance(network.encoder, halves)

    yield "untrained", judge(start.encoder, others, test)
    for method in crosssiam.ParaSiam, crosssiam.CrossSiam:
        model = method([copy.deepcopy(start), copy.deepcopy(start)])
        train_folds(model, halves, 0.3, 50, 150 * epochs, seed)
        yield method.__name__, mean_of([scores(net, i) for i, net in enumerate(model.networks)])


def vary_folds(train: Any, test: Any, seed: int, epochs: int) -> Findings:
    """Two folds of a few sizes. Whatever the size, a network takes 250 steps for each "epoch".

    Every probe has the same labelled images, which lie in no fold. So only pre-training differs.
    """
    order = torch.randperm(len(train), generator=torch.Generator().manual_seed(seed))
    sizes = [max(round(share * len(train)), 2) for share in FOLD_SHARES]
    labelled = train.part(order[2 * max(sizes) :], "others")
    start = quick_model(labelled, seed)
    yield "untrained", judge(start.encoder, labelled, test)
    for size in sizes:
        x = train.x[order[: 2 * size]]
        halves = [x[0::2], x[1::2]]
        arms = {
            "all images": (crosssiam.ParaSiam, [x, x]),  # neither network holds anything out
            "ParaSiam": (crosssiam.ParaSiam, halves),
            "CrossSiam": (crosssiam.CrossSiam, halves),
        }
        for name, (method, folds) in arms.items():
            model = method([copy.deepcopy(start), copy.deepcopy(start)])
            train_folds(model, folds, 0.3, min(sizes), 250 * epochs, seed)
            each = [judge(encoder, labelled, test) for encoder in model.encoder]
            for i, encoder in enumerate(model.encoder if folds is halves else ()):
                each[i] |= fold_distance(encoder, halves)
            yield f"{name}, {size}", mean_of(each)


EXPERIMENTS: dict[str, Callable[..., Findings]] = {
    "byol": vary_tau,
    "simclr": vary_temperature,
    "views": vary_views,
    "ood": vary_members,
    "mixing": vary_mixing,
    "leakage": vary_teachers,
    "folds": vary_folds,
}
CONTROLS = [  # a row, and another to subtract from it
    *[("tau = 0.9", "untrained"), ("tau = 0", "tau = 0.9"), ("tau = 1", "tau = 0.9")],
    ("tau = 0, no predictor", "tau = 0"),
    *[(f"t = {t}, lr = 0.1", "t = 0.1, lr = 0.1") for t in (0.02, 5)],
    ("t = 5, lr = 5", "t = 5, lr = 0.1"),
    *[(name, "both") for name in ("no colour", "no crop", "neither")],
    *[(name, "untrained") for name in VIEWS],
    *[("members: 2", "members: 1"), ("members: 4", "members: 1")],
    *[(f"T = {T}, weight {w}", f"T = {T}, weight 1") for T in TEMPERATURES for w in (0.1, 0.025)],
    *[(f"T = 0, weight {w}", f"T = 0.1, weight {w}") for w in DATA_WEIGHTS],
    ("independent runs", "T = 0.1, weight 1"),
]


# Not byol_demo.png and the like, which the idea files' own demos write.
FIGURES = {
    "byol": "tau_demo.png",
    "simclr": "temperature_demo.png",
    "views": "views_demo.png",
    "leakage": "leakage_demo.png",
    "ood": "members_demo.png",
    "mixing": "mixing_demo.png",
    "folds": "folds_demo.png",
}
PANELS = {  # each panel's title, and its columns of the table
    "byol": {
        "How good is the encoder?": ["linear %"],
        "How low is the loss?": ["loss"],
        "Have the projections collapsed?": ["spread"],
    },
    "simclr": {"How good is the encoder?": ["linear %"], "How low is the loss?": ["loss"]},
    "views": {"How good is the encoder?": ["linear %"], "How low is the loss?": ["loss"]},
    "leakage": {
        "Which images does it recognise?": ["training AUROC %", "validation AUROC %"],
        "How far apart are the folds?": ["FD", "its floor"],
        "How good is the encoder?": ["linear %"],
    },
    "ood": {
        "Accuracy: higher is better": ["accuracy %"],
        "NLL: lower is better": ["NLL"],
        "ECE: lower is better": ["ECE"],
        "Finding foreign images": ["AUROC by H", "by I"],
    },
}


def a_dozen(x: torch.Tensor) -> torch.Tensor:
    """Evenly spaced, since the images may be sorted by class."""
    return x[:: max(len(x) // 12, 1)][:12]


def own_views(images: Tensor) -> plots.Strips:
    x = images.permute(0, 3, 1, 2) / 255
    x = x[:6].repeat_interleave(2, dim=0)  # two views of each
    return {name: Compose([*changes, Normalize(MEAN, STD)])(x) for name, changes in VIEWS.items()}


def draw(experiment: str, table: Table, test: Any, foreign: Any) -> Figure:
    if experiment == "mixing":
        return plots.mixing(table, TEMPERATURES, DATA_WEIGHTS)
    if experiment == "folds":
        return plots.folds(table)
    images = a_dozen(test.x)
    if experiment == "ood":
        strips = {"test images": images, "foreign images": a_dozen(foreign.x)}
    elif experiment == "views":
        strips = own_views(images)
    else:
        view_1, view_2 = next(two_views(test.x).pairs(images))
        strips = {"image": images, "view 1": view_1, "view 2": view_2}
    return plots.rows_side_by_side(table, PANELS[experiment], strips)


def photos_or_shapes(load: Callable, named: str | None, photos: str, shapes: str) -> Any:
    """The source that is named, or else the photos, or if they cannot be downloaded the shapes."""
    try:
        return load(named or photos)
    except Unreachable:
        if named:
            raise
        print(f"note: {photos} cannot be downloaded, so this uses the built-in {shapes}.")
        return load(shapes)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("experiment", choices=EXPERIMENTS)
    add("--data", help="shapes, a folder or an .npz (default: cifar10, and offline shapes)")
    add("--ood", help="week 3's foreign images (default: cifar100, or with shapes unseen-shapes)")
    add("--seeds", type=int, nargs="+", default=[0, 1, 2])
    add("--epochs", type=int, default=4, help="how long each run is, or in mixing each cycle")
    add("--limit", type=int, default=5000, help="training images")
    add("--figure", type=Path, help="the file to save the figure in")
    args = parser.parse_args(argv)
    if args.experiment == "views" and (faults := [*faults_of_views(my_views)]):
        raise UserError("\n".join(["course/my_views.py is not right yet.", *faults]))

    load = partial(load_images, size=32, limit=args.limit)
    train, test = photos_or_shapes(load, args.data, "cifar10", "shapes")
    study, foreign = EXPERIMENTS[args.experiment], None
    if args.experiment == "ood":
        named = args.ood or (None if train.name == "cifar10" else "unseen-shapes")
        load_foreign = partial(load_unlabelled, size=32, ood=True)
        foreign = photos_or_shapes(load_foreign, named, "cifar100", "unseen-shapes")
        study = partial(study, foreign=foreign)

    seeds = dict.fromkeys(args.seeds)  # a seed that is repeated is no new evidence
    table = tabulate(lambda seed: study(train, test, seed, args.epochs), seeds)
    print(f"Means and 95% intervals over the seeds, on {train.name}:")
    show(table)
    print("\nDifferences within each seed:")
    show(differences(table, CONTROLS))
    path = args.figure or FIGURES[args.experiment]
    draw(args.experiment, table, test, foreign).savefig(path, dpi=110)
    print(f"Wrote {path}")


if __name__ == "__main__":
    with clear_failures():
        main()
