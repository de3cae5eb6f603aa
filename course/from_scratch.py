"""Bayesian self-supervised learning, from images to scores. Read it from top to bottom.

    python course/from_scratch.py              downloads CIFAR-10 (170 MB) once
    python course/from_scratch.py images.npz   x_train ([N, 32, 32, 3]), y_train, x_test, y_test

It samples four encoders without labels, gives each a classifier from a few labels, and averages
their predictions. Then it asks whether they notice foreign images. It takes two minutes on a
CPU, and draws from_scratch_demo.png. To start a project of your own, copy it beside the idea files.
"""

import copy
import sys
from collections.abc import Iterator
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor, nn

sys.path.append(str(Path(__file__).resolve().parents[1]))  # where the idea files lie

import byol
import csghmc
import ood

CYCLES, CYCLE_STEPS, SAMPLES = 8, 300, 4  # the first four cycles are still learning, and not kept
BATCH, VIEW, WIDTH = 128, 20, 512  # images a step; a view's side in pixels; features
LABELS, HEAD_STEPS = 1000, 300
HELD_OUT = torch.tensor([3, 8])  # cats and ships are never trained on, so they are foreign
Doubts = dict[str, Tensor]  # the name of a score, and its value for each image

HOW_TO_READ_IT = """
How to read the table, and what to expect on CIFAR-10:
- From the first row to the second is what pre-training gains without labels. It is the large step.
- From the second row to the third is what averaging gains. Expect almost nothing: samples from one
  short chain are nearly one encoder. course/posterior.py shows when averaging does help.
- An AUROC is the chance that a foreign image is doubted more than a test image. 50% is guessing.
- Near images are photos of two other classes. They resemble the known ones, and fool both scores.
- Far images are noise. A linear classifier is surest far from its boundaries, so the entropy can
  fall below 50%. The distance asks no classifier, and finds them, even with no pre-training.
See from_scratch_demo.png."""


def load(split: str, file: str | None) -> tuple[Tensor, Tensor]:
    """Images [N, 3, 32, 32], from about −2 to 2, and their labels [N]."""
    if file:
        with np.load(file) as arrays:
            x, y = arrays[f"x_{split}"], arrays[f"y_{split}"]
    else:
        cifar = torchvision.datasets.CIFAR10("~/.cache/bayesiam", split == "train", download=True)
        x, y = cifar.data, cifar.targets
    return torch.tensor(x).permute(0, 3, 1, 2) / 64 - 2, torch.tensor(y).long().flatten()


def whitening_layer(x: Tensor) -> nn.Module:
    """A first layer that is computed from the images, and never trained. It is in neither paper.

    A few smooth patterns make up most of any small patch, so a new network is slow to notice edges.
    These filters are the patches' 24 main patterns, each scaled to respond equally strongly.
    """
    patches = F.unfold(x[:2000], 5, stride=5).mT.flatten(0, 1)  # [n, 3 × 5 × 5]
    variances, patterns = torch.linalg.eigh(patches.T @ patches / len(patches))  # weakest first
    filters = (patterns / (variances + 0.005).sqrt()).T[-24:].reshape(24, 3, 5, 5)
    layer = nn.Conv2d(3, 48, 5, stride=2, bias=False).requires_grad_(False)
    layer.weight.copy_(torch.cat([filters, -filters]))  # both signs, so the ReLU loses nothing
    return layer


def new_encoder(x: Tensor) -> nn.Module:
    """Images [N, 3, S, S] -> features [N, WIDTH]. In a short run, a shallow one learns most."""

    def layer(before: int, after: int, side: int, stride: int) -> list[nn.Module]:
        convolution = nn.Conv2d(before, after, side, stride, padding=side // 2, bias=False)
        convolution.weight.data /= 2  # before a BatchNorm, smaller weights learn sooner
        return [convolution, nn.BatchNorm2d(after), nn.ReLU()]

    layers = [whitening_layer(x), nn.ReLU(), nn.AvgPool2d(2)]
    layers += [*layer(48, 96, 3, 2), *layer(96, WIDTH, 1, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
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


@torch.no_grad()
def embed(encoder: nn.Module, x: Tensor) -> Tensor:
    return torch.cat([encoder(batch) for batch in x.split(500)])


def probe(encoder: nn.Module, x: Tensor, y: Tensor) -> nn.Sequential:
    """The encoder as it is, with a linear classifier that is fitted to its features.

    The paper goes on to train the encoder on the labels too, and so does evaluate.py.
    """
    torch.optim.swa_utils.update_bn([x], encoder)  # or the untrained one would start at a handicap
    features = embed(encoder.eval(), x)
    torch.manual_seed(1)  # all classifiers start alike, so that only the encoders differ
    head = nn.Sequential(nn.BatchNorm1d(WIDTH, affine=False), nn.Linear(WIDTH, int(y.max()) + 1))
    optimizer = torch.optim.SGD(head.parameters(), lr=0.02, momentum=0.9, weight_decay=0.03)
    for _ in range(HEAD_STEPS):
        loss = F.cross_entropy(head(features), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return nn.Sequential(encoder, head).eval()


@torch.no_grad()
def judge(members: list[nn.Sequential], x: Tensor, x_known: Tensor) -> tuple[Tensor, Doubts]:
    """The members' average prediction for each image, and two reasons to doubt it."""
    logits, distances = [], []
    for encoder, head in members:
        features = embed(encoder, x)
        logits.append(head(features))
        distances.append(ood.knn_distance(features, embed(encoder, x_known)))
    log_probs = ood.marginalize(torch.stack(logits))  # [S, N, C] -> [N, C]
    mean_distance = torch.stack(distances).mean(dim=0)
    return log_probs, {"entropy": ood.entropy(log_probs), "distance": mean_distance}


def score(
    name: str, members: list[nn.Sequential], sets: dict[str, Tensor], y: Tensor, x_known: Tensor
) -> dict[str, Doubts]:
    """Print the members' line of the table. Returns their doubts about each set of images."""
    doubts = {}
    log_probs, doubts["test"] = judge(members, sets["test"], x_known)
    for kind in "near", "far":
        _, doubts[kind] = judge(members, sets[kind], x_known)

    line = f"{name:<16}{ood.accuracy(log_probs, y):>9.1%}"
    for doubt in "entropy", "distance":
        for kind in "near", "far":
            line += f"{ood.auroc(doubts['test'][doubt], doubts[kind][doubt]):>9.0%}"
    print(line)
    return doubts


def draw(sets: dict[str, Tensor], doubts: dict[str, Doubts]) -> None:
    """Some images of each set, and how much the ensemble doubts them."""
    figure, axes = plt.subplots(3, 3, figsize=(11, 4.5), sharex="col", layout="constrained")
    for row, (kind, x) in enumerate(sets.items()):
        strip = torchvision.utils.make_grid(x[:5] / 4 + 0.5, pad_value=1)
        axes[row, 0].imshow(strip.permute(1, 2, 0).clamp(0, 1))
        axes[row, 0].set(ylabel=kind, xticks=[], yticks=[], frame_on=False)
        for column, doubt in enumerate(("entropy", "distance"), 1):
            axes[row, column].hist(doubts[kind][doubt].numpy(), bins=30, color=f"C{row}")
            axes[row, column].set_yticks([])
    axes[2, 1].set_xlabel("entropy of the prediction")
    axes[2, 2].set_xlabel("distance from the training images")
    figure.suptitle("A score notices foreign images if it puts them to the right of the top row")
    figure.savefig("from_scratch_demo.png")


def main(file: str | None = None, seed: int = 0) -> None:
    torch.manual_seed(seed)
    (x, y), (x_test, y_test) = load("train", file), load("test", file)
    is_known, is_near = ~torch.isin(y, HELD_OUT), torch.isin(y_test, HELD_OUT)
    x, y = x[is_known], y[is_known]
    few = torch.randperm(len(x))[:LABELS]  # only these images' labels are used
    noise = 4 * torch.rand(500, 3, 32, 32) - 2
    sets = {"test": x_test[~is_near], "near": x_test[is_near], "far": noise}

    untrained = new_encoder(x)
    samples = pretrain(untrained, x)
    baseline = probe(untrained, x[few], y[few])
    members = [probe(sample, x[few], y[few]) for sample in samples]

    print(f"\n{'':25}{'AUROC by entropy':>18}{'by distance':>18}")
    print(f"{f'{len(few)} labels':<16}{'accuracy':>9}" + f"{'near':>9}{'far':>9}" * 2)
    score("untrained", [baseline], sets, y_test[~is_near], x[few])
    score("the last sample", members[-1:], sets, y_test[~is_near], x[few])
    draw(sets, score("the ensemble", members, sets, y_test[~is_near], x[few]))
    print(HOW_TO_READ_IT)


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else None)
