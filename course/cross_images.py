"""Does CrossSiam help on images, at P2's rate and batch? python course/cross_images.py [SOURCE]

The plan was fixed before the first run. A three-layer encoder learns from 4,000 images, for 1,500
steps. The main comparisons are CrossSiam against ParaSiam, with two folds and with five, over three
seeds. Every probe has the same 6,000 labelled images, which lie in no fold.

In earlier trials, CrossSiam's features used fewer directions than ParaSiam's. Our guess was that
noisy steps drive its networks apart, and that each then keeps only what they share. If so:

1. CrossSiam loses more of its rank with noisy steps than with P2's.
2. Two networks that teach each other on the same fold lose rank too.
3. Networks that start apart lose rank, even with P2's steps.

It takes about 80 minutes on one core.
"""

import copy
import sys
from pathlib import Path
from typing import Any

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from course.experiments import SMALL_VIEWS, judge, quick_model, train_folds
from course.tables import Findings, differences, mean_of, show, tabulate
from crosssiam import CrossSiam, ParaSiam, stratified_folds, validation_loss
from ssl_harness import embed, load_images, two_views
from ssl_harness.comparing import cka
from ssl_harness.errors import clear_failures
from ssl_harness.health import effective_rank

IMAGES, LABELS, STEPS, SEEDS = 4000, 6000, 1500, 3
P2_STEPS, NOISY_STEPS = (0.06, 512), (0.3, 50)  # the rate, and a network's batch
CONTROLS = [
    ("all images", "ParaSiam, k = 2"),
    ("same fold, k = 2", "ParaSiam, k = 2"),
    ("same fold, noisy", "ParaSiam, noisy"),
    ("starting apart, k = 2", "CrossSiam, k = 2"),
]


def study(train: Any, test: Any, seed: int) -> Findings:
    random = torch.Generator().manual_seed(seed)
    order = torch.randperm(len(train), generator=random)
    x, y = train.x[order[:IMAGES]], train.y[order[:IMAGES]]
    labelled = train.part(order[IMAGES : IMAGES + LABELS], "others")
    start, another_start = quick_model(labelled, seed), quick_model(labelled, 100 + seed)
    views = two_views(x, **SMALL_VIEWS)

    def deal(k: int) -> list[torch.Tensor]:
        folds = stratified_folds(y, k, random)
        return [x[folds == i] for i in range(k)]

    def scores(network: Any) -> dict[str, float]:
        rank = effective_rank(embed(network.encoder, test.x))
        return judge(network.encoder, labelled, test) | {"rank": rank}

    def run(method: Any, folds: list, steps: tuple, first: Any = start) -> dict[str, float]:
        networks = [copy.deepcopy(first)] + [copy.deepcopy(start) for _ in folds[1:]]
        lr, batch = steps
        train_folds(method(networks), folds, lr, batch, STEPS, seed)
        found = mean_of([scores(network) for network in networks])
        found["CKA"] = cka(*(embed(network.encoder, test.x) for network in networks[:2]))
        for name, images in ("fold 1", folds[1]), ("fold 0", folds[0]), ("new", test.x):
            found[f"loss: {name}"] = validation_loss(networks[0], views.pairs(images[:2000], 4))
        return found

    halves, fifths = deal(2), deal(5)
    yield "untrained", scores(start)
    yield "all images", run(ParaSiam, [x, x], P2_STEPS)  # neither network holds anything out
    yield "ParaSiam, k = 5", run(ParaSiam, fifths, P2_STEPS)
    yield "CrossSiam, k = 5", run(CrossSiam, fifths, P2_STEPS)
    for kind, steps in ("k = 2", P2_STEPS), ("noisy", NOISY_STEPS):
        yield f"ParaSiam, {kind}", run(ParaSiam, halves, steps)
        yield f"CrossSiam, {kind}", run(CrossSiam, halves, steps)
        yield f"same fold, {kind}", run(CrossSiam, [halves[1], halves[1]], steps)
    yield "starting apart, k = 2", run(CrossSiam, halves, P2_STEPS, first=another_start)


def main(source: str = "cifar10") -> None:
    train, test = load_images(source, size=32)
    table = tabulate(lambda seed: study(train, test, seed), range(SEEDS))
    print("Means and 95% intervals over the seeds. The losses are network 0's:")
    show(table)
    print("\nDifferences within each seed:")
    show(differences(table, CONTROLS))


if __name__ == "__main__":
    with clear_failures():
        main(*sys.argv[1:])
