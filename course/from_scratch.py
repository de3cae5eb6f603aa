"""The first paper from images to scores, with nothing hidden. Read it from top to bottom.

    python course/from_scratch.py              downloads CIFAR-10 (170 MB) once
    python course/from_scratch.py images.npz   x_train ([N, 32, 32, 3]), y_train, x_test, y_test

It samples four encoders with no labels, fine-tunes each on a few, and averages their predictions.
Two classes are never trained on, and play the foreign images. It takes under three minutes on a
CPU. To start a project of your own, copy it beside the idea files.
"""

import copy
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor, nn

sys.path.append(str(Path(__file__).resolve().parents[1]))  # where the idea files lie

import byol
import csghmc
import ood

CYCLES, CYCLE_STEPS, SAMPLES = 8, 300, 4  # the first four cycles are the burn-in
BATCH, VIEW, WIDTH = 128, 20, 512  # images a step; a view's side in pixels; features
LABELS, TUNING_STEPS = 1000, 150
FOREIGN = torch.tensor([3, 8])  # cats and ships. They look like known classes, so they are hard.


def load(split: str, file: str | None) -> tuple[Tensor, Tensor]:
    """Images [N, 3, 32, 32], from about −2 to 2, and their labels [N]."""
    if file:
        with np.load(file) as arrays:
            x, y = arrays[f"x_{split}"], arrays[f"y_{split}"]
    else:
        cifar = torchvision.datasets.CIFAR10("~/.cache/bayesiam", split == "train", download=True)
        x, y = cifar.data, cifar.targets
    return torch.tensor(x).permute(0, 3, 1, 2) / 64 - 2, torch.tensor(y).long().flatten()


def new_encoder() -> nn.Module:
    """Images [N, 3, S, S] -> features [N, WIDTH]. In a short run, a shallow one learns most."""

    def layer(before: int, after: int, side: int, stride: int, padding: int) -> list[nn.Module]:
        convolution = nn.Conv2d(before, after, side, stride, padding, bias=False)
        convolution.weight.data /= 2  # before a BatchNorm, smaller weights learn sooner
        return [convolution, nn.BatchNorm2d(after), nn.ReLU()]

    layers = [*layer(3, 48, 5, 2, 0), nn.AvgPool2d(2), *layer(48, 96, 3, 2, 1)]
    layers += [*layer(96, WIDTH, 1, 1, 0), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return nn.Sequential(*layers).to(memory_format=torch.channels_last)  # type: ignore  # faster


def new_head(before: int) -> nn.Module:
    """BYOL's projector, or its predictor."""
    return nn.Sequential(nn.Linear(before, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Linear(128, 64))


def view(x: Tensor) -> Tensor:
    """Crop, flip and recolour each image at random: [N, 3, 32, 32] -> [N, 3, VIEW, VIEW]."""
    n = len(x)
    side = 0.55 + 0.3 * torch.rand(n)  # of the crop, as a share of the image's
    crop = torch.zeros(n, 2, 3)  # an affine map, from the view's coordinates to the image's
    crop[:, 0, 0] = torch.where(torch.rand(n) < 0.5, -side, side)  # a negative width flips
    crop[:, 1, 1] = side
    crop[:, :, 2] = (1 - side[:, None]) * (2 * torch.rand(n, 2) - 1)  # its centre
    grid = F.affine_grid(crop, [n, 3, VIEW, VIEW], align_corners=False)
    x = F.grid_sample(x, grid, padding_mode="border", align_corners=False)

    brightness, contrast, saturation = 0.8 * torch.rand(3, n, 1, 1, 1) - 0.4
    is_coloured = torch.rand(n, 1, 1, 1) < 0.8
    gray = x.mean(dim=1, keepdim=True)
    x = gray + (1 + saturation) * is_coloured * (x - gray)
    return (1 + contrast) * x + 2 * brightness


def two_views(x: Tensor, steps: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Lines 2-4 of Algorithm 1: for each step a batch, and two views of each image in it."""
    for _ in range(steps):
        batch = x[torch.randint(len(x), (BATCH,))]
        yield view(batch), view(batch)


def pretrain(encoder: nn.Module, x: Tensor) -> list[nn.Module]:
    """Algorithm 1, on a copy of the encoder. It sees no labels, and returns the last samples."""
    model = byol.BYOL(copy.deepcopy(encoder), new_head(WIDTH), new_head(64), tau=0.9)
    paper = {"beta": 0.9, "temperature": 0.1, "explore": 0.8}  # noise in a cycle's last fifth
    sampler = csghmc.CSGHMC(model.parameters(), 0.2, len(x), CYCLE_STEPS, **paper)
    samples = []
    for sample in csghmc.sample(model, sampler, two_views(x, CYCLES * CYCLE_STEPS)):
        samples.append(sample)
        print(f"cycle {len(samples)} of {CYCLES}", flush=True)
    return samples[-SAMPLES:]


def finetune(encoder: nn.Module, x: Tensor, y: Tensor, lr: float) -> nn.Module:
    """Train a new linear head on labelled images, and a copy of the encoder at the rate lr."""
    torch.manual_seed(1)  # one head and one order of batches, so only the encoders differ
    head = nn.Sequential(nn.BatchNorm1d(WIDTH, affine=False), nn.Linear(WIDTH, int(y.max()) + 1))
    model = nn.Sequential(copy.deepcopy(encoder), head).train()
    groups: list = [{"params": model[0].parameters(), "lr": lr}, {"params": head.parameters()}]
    optimizer = torch.optim.SGD(groups, lr=0.01, momentum=0.9)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, TUNING_STEPS)
    for _ in range(TUNING_STEPS):
        batch = torch.randint(len(x), (40,))
        loss = F.cross_entropy(model(x[batch]), y[batch])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    return model.eval()


@torch.no_grad()
def score(name: str, members: list[nn.Module], x: Tensor, y: Tensor) -> None:
    """Average the members' predictions, and print their line of the table."""
    logits = [torch.cat([member(batch) for batch in x.split(500)]) for member in members]
    log_probs = ood.marginalize(torch.stack(logits))  # [S, N, C] -> [N, C]
    is_foreign = torch.isin(y, FOREIGN)
    inside, outside, y = log_probs[~is_foreign], log_probs[is_foreign], y[~is_foreign]
    auroc = ood.auroc(ood.entropy(inside), ood.entropy(outside))  # is it less sure of these?
    print(f"{name:<16}{ood.accuracy(inside, y):>9.1%}{ood.nll(inside, y):>8.3f}{auroc:>8.1%}")


def main(file: str | None = None, seed: int = 0) -> None:
    torch.manual_seed(seed)
    (x, y), (x_test, y_test) = load("train", file), load("test", file)
    is_known = ~torch.isin(y, FOREIGN)
    x, y = x[is_known], y[is_known]
    few = torch.randperm(len(x))[:LABELS]  # only these images' labels are used

    untrained = new_encoder()
    samples = pretrain(untrained, x)
    for title, lr in ("The head alone", 0.0), ("Fine-tuned", 0.003):  # BatchNorm adapts in both
        baseline, *members = (finetune(e, x[few], y[few], lr) for e in (untrained, *samples))
        print(f"\n{title:<16}{'accuracy':>9}{'NLL':>8}{'AUROC':>8}   ({len(few)} labels)")
        score("untrained", [baseline], x_test, y_test)
        score("the last sample", members[-1:], x_test, y_test)
        score("the ensemble", members, x_test, y_test)


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else None)
