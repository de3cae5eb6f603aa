"""The experiments of the first three assignments. They need none of the later weeks' functions.

    python course/experiments.py byol|simclr|ood [--data SOURCE] [--seeds 0 1 2]

Each takes about two minutes on a CPU. This file is yours to edit.
"""

import argparse
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import byol
import ood
import simclr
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
)
from ssl_harness.errors import clear_failures
from ssl_harness.health import spread

Findings = Iterator[tuple[str, dict[str, float]]]  # a row's name, and its numbers


def new_parts(seed: int) -> tuple[nn.Module, nn.Module, nn.Module]:
    """An encoder, a projector and a predictor."""
    torch.manual_seed(seed)
    return build_encoder("small").place(torch.device("cpu")), mlp(256, 256, 64), mlp(64, 256, 64)


def pretrain(model: Any, train: Any, seed: int, epochs: int, lr: float = 0.1) -> float:
    """Plain SGD with a cosine decay. Returns the mean of the last ten losses."""
    views = two_views(train.x, epochs, batch_size=128, seed=seed, layout=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), lr, momentum=0.9)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(views))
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
    for t, lr in (0.02, 0.1), (0.1, 0.1), (5, 0.1), (5, 5):
        encoder, projector, _ = new_parts(seed)
        loss = pretrain(simclr.SimCLR(encoder, projector, t), train, seed, epochs, lr)
        yield f"t = {t}, lr = {lr}", judge(encoder, train, test) | {"loss": loss}


def vary_members(train: Any, test: Any, seed: int, epochs: int) -> Findings:
    """Four independent runs of BYOL, each fine-tuned on a tenth of the labels."""
    members, foreign = [], load_unlabelled("unseen-shapes", test.x.shape[1], ood=True)
    for run in range(4 * seed, 4 * seed + 4):
        model = byol.BYOL(*new_parts(run), tau=0.9)
        pretrain(model, train, run, epochs)
        members.append(finetune(model.encoder, train.x, train.y, labels=0.1, holdout=0, seed=seed))
    inside, outside = (torch.stack([predict(m, s.x) for m in members]) for s in (test, foreign))
    for size in 1, 2, 4:
        p_in, p_out = ood.marginalize(inside[:size]), ood.marginalize(outside[:size])
        doubts = [ood.mutual_information(logits[:size]) for logits in (inside, outside)]
        numbers = {"accuracy %": 100 * ood.accuracy(p_in, test.y)}
        numbers |= {"NLL": ood.nll(p_in, test.y), "ECE": ood.ece(p_in, test.y)}
        numbers["AUROC by H"] = 100 * ood.auroc(ood.entropy(p_in), ood.entropy(p_out))
        yield f"members: {size}", numbers | ({"by I": 100 * ood.auroc(*doubts)} if size > 1 else {})


EXPERIMENTS = {"byol": vary_tau, "simclr": vary_temperature, "ood": vary_members}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiment", choices=EXPERIMENTS)
    parser.add_argument("--data", default="shapes", help="shapes, cifar10, a folder or an .npz")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--epochs", type=int, default=4)
    args = parser.parse_args(argv)
    train, test = load_images(args.data, size=32, limit=5000)
    table: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for seed in args.seeds:
        for name, numbers in EXPERIMENTS[args.experiment](train, test, seed, args.epochs):
            print(f"seed {seed}, {name}:", ", ".join(f"{k} {v:.3f}" for k, v in numbers.items()))
            for metric, value in numbers.items():
                table[name][metric].append(value)
    if len(args.seeds) > 1:
        print("\nMeans and standard errors over the seeds:")
        for name, metrics in table.items():
            errors = {k: statistics.stdev(v) / len(v) ** 0.5 for k, v in metrics.items()}
            cells = (
                f"{k} {statistics.fmean(v):.3f} +- {errors[k]:.3f}" for k, v in metrics.items()
            )
            print(f"{name}:", ", ".join(cells))


if __name__ == "__main__":
    with clear_failures():
        main()
