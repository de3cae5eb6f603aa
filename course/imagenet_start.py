"""Where does P1's lead in its Tables 3 and 4 come from? python course/imagenet_start.py WEIGHTS

Those tables start from ImageNet's weights, and give every method a rate of 0.1. In the authors'
code, the baselines have a momentum of 0.9 and the sampler has almost none. So the sampler's steps
are a twentieth of theirs. This study runs that sampler beside the baselines, and beside its own
steps with no noise and no prior. We do not know whether that code made the tables.

The main comparisons were fixed before the first run. They are the authors' sampler against SGD, and
against the same steps without noise, by fine-tuned accuracy within each of three seeds. Every
method is fine-tuned at one rate, as in P1: the one that suits the given weights best on held-out
training images. With --bfloat16 it takes 80 minutes on one core.
"""

import argparse
import copy
import math
import sys
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, Optimizer

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import byol
import ood
import simclr
from course.tables import Findings, Table, show, tabulate
from csghmc import CSGHMC, CyclicSGD, sample
from ssl_harness import (
    finetune,
    load_encoder,
    load_images,
    load_unlabelled,
    mlp,
    predict,
    probe,
    two_views,
)
from ssl_harness.errors import clear_failures

SIZE, BATCH, STEPS, CYCLES, LABELS, TEST_IMAGES = 64, 64, 160, 4, 5000, 2000
LR, N = 0.1, 100_000  # with P1's number of images, each step has P1's noise and prior
AUTHORS = "the authors' sampler"
RULES: dict[str, Callable[[Any, int], Optimizer]] = {  # from the weights, and a cycle's steps K
    "SGD": lambda theta, K: SGD(theta, LR, momentum=0.9),
    "cyclical SGD": lambda theta, K: CyclicSGD(theta, LR, K, momentum=0.9),
    "Algorithm 1 as printed": lambda theta, K: CSGHMC(theta, LR, N, K),
    AUTHORS: lambda theta, K: CSGHMC(theta, LR, N, K, beta=0, temperature=0.01),
    "its steps alone": lambda theta, K: CSGHMC(
        theta, LR, N, K, beta=0, temperature=0, prior_scale=math.inf
    ),
}


def pretrain(
    start: nn.Module, loss: str, rule: str, x: Tensor, seed: int, bfloat16: bool
) -> nn.Module:
    """The last encoder. The heads, the target's pace and the views are those of P1's code."""
    torch.manual_seed(seed)
    encoder, projector = copy.deepcopy(start), mlp(512, 512, 128)
    model: Any
    if loss == "BYOL":
        model = byol.BYOL(encoder, projector, mlp(128, 512, 128), tau=0.996)
    else:
        model = simclr.SimCLR(encoder, projector, temperature=0.1)
    model.loss = torch.autocast("cpu", enabled=bfloat16)(model.loss)
    views = two_views(x, batch_size=BATCH, min_steps=STEPS, min_crop=0.08, jitter=1, seed=seed)
    K = len(views) // CYCLES
    *_, last = sample(model, RULES[rule](model.parameters(), K), views, K)
    return last


def study(
    start: nn.Module, x: Tensor, train: Any, test: Any, seed: int, bfloat16: bool
) -> Findings:
    def scores(encoder: nn.Module) -> dict[str, float]:
        frozen = probe(encoder, train.x, train.y, seed=seed)
        recipe: Any = {"epochs": 2, "batch_size": 32, "lr": 0.02, "holdout": 0, "seed": seed}
        precision = "bfloat16" if bfloat16 else "float32"
        tuned = finetune(encoder, train.x, train.y, precision=precision, **recipe)
        x_test, y_test = test.x[:TEST_IMAGES], test.y[:TEST_IMAGES]
        log_probs = predict(tuned, x_test).log_softmax(dim=1)
        return {
            "probe %": 100 * ood.accuracy(predict(frozen, x_test).log_softmax(dim=1), y_test),
            "fine-tuned %": 100 * ood.accuracy(log_probs, y_test),
            "its NLL": ood.nll(log_probs, y_test),
        }

    yield "the given weights", scores(start)
    for loss in "BYOL", "SimCLR":
        for rule in RULES:
            yield f"{loss}, {rule}", scores(pretrain(start, loss, rule, x, seed, bfloat16))


def leads(table: Table) -> Table:
    """How far the authors' sampler lies above each other row of its loss, within each seed."""
    found: Table = defaultdict(dict)
    for loss in "BYOL", "SimCLR":
        sampler = table[f"{loss}, {AUTHORS}"]
        rivals = {rule: table[f"{loss}, {rule}"] for rule in RULES if rule != AUTHORS}
        for name, rival in (rivals | {"the given weights": table["the given weights"]}).items():
            for metric in "probe %", "fine-tuned %", "its NLL":
                pairs = zip(sampler[metric], rival[metric], strict=True)
                found[f"{loss}, over {name}"][metric] = [a - b for a, b in pairs]
    return found


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weights", help="a ResNet-18's file, such as timm/resnet18.a1_in1k's")
    parser.add_argument("--pretrain-data", default="tiny-imagenet")
    parser.add_argument("--data", default="cifar100")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--bfloat16", action="store_true", help="faster, on a CPU that has it")
    args = parser.parse_args(argv)
    start = load_encoder(args.weights).place(torch.device("cpu"))
    x = load_unlabelled(args.pretrain_data, SIZE, limit=STEPS * BATCH).x
    train, test = load_images(args.data, SIZE, limit=LABELS)

    table = tabulate(lambda seed: study(start, x, train, test, seed, args.bfloat16), args.seeds)
    print("Means and 95% intervals over the seeds:")
    show(table)
    print("\nThe lead of the authors' sampler, within each seed:")
    show(leads(table))


if __name__ == "__main__":
    with clear_failures():
        main()
