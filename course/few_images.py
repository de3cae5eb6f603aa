"""Does sampling help on real images, if they are few? python course/few_images.py [SOURCE]

posterior.py gains with few data and many samples. This tries the same on 100 images. It uses
SimCLR, whose loss defines a true posterior, and an encoder whose weights start from the prior.

The plan was fixed before the first run. The main comparison is twelve samples at the paper's
T = 0.1 against twelve snapshots of the same chain with no noise, over five seeds. The other rows
are controls. It takes about ten minutes on one core.
"""

import sys
from collections import defaultdict
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import csghmc
import ood
import simclr
from course.tables import Findings, show, tabulate
from ssl_harness import load_images, predict, probe, two_views
from ssl_harness.comparing import weight_cosine
from ssl_harness.errors import clear_failures

IMAGES, LABELS, SAMPLES, BURN_IN, CYCLE_STEPS, SEEDS = 100, 500, 12, 3, 100, 5


class Scaled(nn.Module):
    """A layer whose weights are drawn from the prior N(0, 1). Its output is scaled to suit."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        nn.init.normal_(layer.weight)
        self.layer, self.scale = layer, (2 / layer.weight[0].numel()) ** 0.5

    def forward(self, x: Tensor) -> Tensor:
        return self.scale * self.layer(x)


def new_model() -> simclr.SimCLR:
    first = Scaled(nn.Conv2d(3, 32, 4, stride=2, bias=False)), nn.ReLU(), nn.AvgPool2d(2)
    second = Scaled(nn.Conv2d(32, 128, 3, stride=2, padding=1, bias=False)), nn.ReLU()
    encoder = nn.Sequential(*first, *second, nn.AdaptiveAvgPool2d(1), nn.Flatten())
    head = nn.BatchNorm1d(128, affine=False), Scaled(nn.Linear(128, 64, bias=False))
    return simclr.SimCLR(encoder, nn.Sequential(*head))


def chain(x: Tensor, T: float, samples: int, seed: int) -> list[nn.Module]:
    """The ends of the cycles that follow the burn-in. Half of each cycle has noise."""
    torch.manual_seed(seed)
    model = new_model()
    recipe: Any = {"batch_size": 50, "min_steps": CYCLE_STEPS, "view_scale": 0.625, "seed": seed}
    views = two_views(x, BURN_IN + samples, max_crop=0.7, **recipe)
    sampler = csghmc.CSGHMC(model.parameters(), 1, len(x), CYCLE_STEPS, temperature=T, explore=0.5)
    return list(csghmc.sample(model, sampler, views))[BURN_IN:]


def study(train: Any, test: Any, seed: int) -> Findings:
    order = torch.randperm(len(train), generator=torch.Generator().manual_seed(seed))
    x, labelled = train.x[order[:IMAGES]], order[IMAGES : IMAGES + LABELS]

    def scores(encoders: list[nn.Module]) -> dict[str, float]:
        members = [probe(each, train.x[labelled], train.y[labelled]) for each in encoders]
        logits = torch.stack([predict(member, test.x) for member in members])
        weights = torch.cat([weight.flatten() for weight in encoders[-1].parameters()])
        return {
            "one %": 100 * fmean(ood.accuracy(each, test.y) for each in logits),
            "four %": 100 * ood.accuracy(ood.marginalize(logits[-4:]), test.y),
            "twelve %": 100 * ood.accuracy(ood.marginalize(logits), test.y),
            "mean square": weights.square().mean().item(),
            "cosine": weight_cosine(encoders[-2], encoders[-1]),  # near 0 if the chain mixes
        }

    torch.manual_seed(seed)
    yield "the prior", scores([new_model().encoder for _ in range(SAMPLES)])
    for T in 0, 0.1, 1:
        yield f"T = {T}", scores(chain(x, T, SAMPLES, seed))
    others = range(100 + SAMPLES * seed, 100 + SAMPLES * (seed + 1))
    yield "separate runs, T = 0", scores([chain(x, 0, 1, other)[0] for other in others])


def main(source: str = "cifar10") -> None:
    train, test = load_images(source, size=32, limit=10_000)
    table = tabulate(lambda seed: study(train, test, seed), range(SEEDS))
    print("Means and 95% intervals over the seeds:")
    show(table)

    print("\nHow far T = 0.1 lies above each other row, within each seed:")
    main_row, gaps = table.pop("T = 0.1"), defaultdict[str, Any](dict)
    for name, row in table.items():
        for metric in "one %", "four %", "twelve %":
            gaps[name][metric] = [a - b for a, b in zip(main_row[metric], row[metric], strict=True)]
    show(gaps)


if __name__ == "__main__":
    with clear_failures():
        main(*sys.argv[1:])
