"""Both papers, written out slowly: one image at a time, with every formula in full.

Nothing here comes from the idea files or the wiring. Only the seeds, the random views and the
normalisation are the harness's, and test_augment.py checks those against torchvision.
"""

import copy
import itertools
import math

import numpy as np
import scipy.linalg
import torch
from torch import nn

from ssl_harness.augment import MEAN, STD, Augmenter, draw
from ssl_harness.randomness import generator_for, seed_for

SEED, TAU, BETA, T, CROP, JITTER = 3, 0.7, 0.8, 0.5, 0.4, 0.6
CYCLES, SAMPLES, NT_XENT = 3, 2, 0.3
FLAGS = (
    f"--preset paper --device cpu --seeds {SEED} --momentum {BETA} --temperature {T} "
    f"--min-crop {CROP} --widths 4 8 --epochs {CYCLES} --cycle-epochs 1 --samples {SAMPLES} "
    f"--encoder small --hidden 12 --output 6 --batch-size 16 --tau {TAU} --jitter {JITTER} "
    f"--lr 0.1 --sgd-lr 0.02 --snap-lr 0.03 --simclr-lr 0.04 --simclr-temperature {NT_XENT} "
    "--labels 0.5 --holdout 0.25 --finetune-epochs 4 --finetune-batch-size 8 --finetune-lr 0.1 "
    "--finetune-schedule cosine --fold-encoder small --fold-width 16 --fold-batch-size 8 "
    "--fold-lr 0.02 --fold-weight-decay 0.05 --fold-tau 0.6 --fold-jitter 0.3 "
    "--probe-lr 0.1 --probe-epochs 3 --probe-batch-size 10 --probe-standardise"
)


def half_cosine(k, K):
    return (1 + math.cos(math.pi * (k % K) / K)) / 2


def cos(a, b):
    return a @ b / (a.norm() * b.norm())


def normalised(pixels):
    return ((pixels / 255 - torch.tensor(MEAN)) / torch.tensor(STD)).permute(0, 3, 1, 2)


def shuffled_batches(n, size, generator):
    return torch.randperm(n, generator=generator)[: n // size * size].view(-1, size)


def some_of_each_class(y, share, generator):
    order, chosen = torch.randperm(len(y), generator=generator).tolist(), []
    for label in range(3):
        mine = [i for i in order if y[i] == label]
        chosen += mine[: round(share * len(mine))]
    return sorted(chosen), sorted(set(order) - set(chosen))


def mlp(before, hidden, after):
    first = nn.Linear(before, hidden, bias=False)
    return nn.Sequential(first, nn.BatchNorm1d(hidden), nn.ReLU(), nn.Linear(hidden, after))


class Network:
    def __init__(self, p2=False, restart=0):
        torch.manual_seed(seed_for("weights", SEED, restart, 0))
        self.encoder = nn.Sequential(
            *(nn.Conv2d(3, 4, 4, 4, bias=False), nn.BatchNorm2d(4), nn.ReLU()),
            *(nn.Conv2d(4, 8, 1, bias=False), nn.BatchNorm2d(8), nn.ReLU()),
            *(nn.AdaptiveAvgPool2d(1), nn.Flatten()),
        )
        projector = mlp(8, 16, 16).append(nn.BatchNorm1d(16)) if p2 else mlp(8, 12, 6)
        self.predictor = mlp(16, 4, 16) if p2 else mlp(6, 12, 6)
        self.online = nn.Sequential(self.encoder, projector)
        self.target = copy.deepcopy(self.online)

    @torch.no_grad()
    def follow(self, tau):
        for xi, theta in zip(self.target.parameters(), self.online.parameters(), strict=True):
            xi.copy_(tau * xi + (1 - tau) * theta)


@torch.no_grad()
def update(theta, gradients, m, rule, lr, k, K, n, decay):
    for i, (weight, g) in enumerate(zip(theta, gradients, strict=True)):
        if rule == "csghmc":  # Algorithm 1, lines 9-16
            ell = half_cosine(k, K) * lr / n
            m[i] = BETA * m[i] - ell / 2 * n * g - ell / 2 * weight
            if k % K >= 0.8 * K:
                m[i] += math.sqrt(T * (1 - BETA) * ell) * torch.randn(weight.shape)
            weight += m[i]
        else:
            m[i] = BETA * m[i] + g + decay * weight
            weight -= lr * (half_cosine(k, K) if rule == "cyclic" else 1) * m[i]


def epoch_of_views(pixels, folds, size, jitter, restart, epoch):
    """Each step's views, as [fold][view]. `folds` lists each fold's images."""
    torch.manual_seed(seed_for("noise", SEED, restart, epoch))
    random = generator_for("views", SEED, restart, epoch)
    order = torch.cat([fold[shuffled_batches(len(fold), size, random)] for fold in folds], dim=1)
    choices = draw(2 * order.numel(), CROP, jitter, random).view(len(order), 2, -1, 14)
    for index, choice in zip(order, choices, strict=True):
        x1, x2 = Augmenter(8, pixels.device)(pixels[index], choice)
        yield list(zip(x1.split(size), x2.split(size), strict=True))


def byol_loss(net, x1, x2):
    total = 0
    for a, b in (x1, x2), (x2, x1):
        for p, z in zip(net.predictor(net.online(a)), net.target(b).detach(), strict=True):
            total += (p / p.norm() - z / z.norm()).square().sum()
    return total / len(x1)


def simclr_loss(net, x1, x2):
    z, n = torch.cat([net.online(x1), net.online(x2)]), len(x1)
    z, total = z / z.norm(dim=1, keepdim=True), 0
    for i in range(2 * n):
        weights = (z @ z[i] / NT_XENT).exp()
        total -= (weights[(i + n) % (2 * n)] / (weights.sum() - weights[i])).log()
    return total / (2 * n)


def pretrain_p1(pixels, loss, rule, lr, cycles=CYCLES, restart=0, decay=0):
    """The encoder after each step, the last first."""
    net, n, K, path = Network(restart=restart), len(pixels), len(pixels) // 16, []
    theta = [*net.online.parameters(), *(net.predictor.parameters() if loss is byol_loss else [])]
    m = [0] * len(theta)
    for epoch in range(cycles):
        for (views,) in epoch_of_views(pixels, [torch.arange(n)], 16, JITTER, restart, epoch):
            gradients = torch.autograd.grad(loss(net, *views), theta)
            update(theta, gradients, m, rule, lr, len(path), K, n, decay)
            net.follow(TAU)
            path.append(copy.deepcopy(net.encoder))
    return path[::-1]


def deal_folds(y, k):
    order = torch.randperm(len(y), generator=generator_for("folds", SEED)).tolist()
    dealt = sorted(order, key=lambda i: y[i])
    return [torch.tensor(sorted(dealt[i::k])) for i in range(k)]


def pretrain_p2(pixels, folds, cross, rule, lr, base_epochs):
    """Each cycle's k encoders, the last cycle first."""
    k, samples, step = len(folds), [], 0
    nets, size = [Network(p2=True) for _ in folds], 8 // (k - 1)
    epochs = round(base_epochs * k / (k - 1))
    K = epochs * (len(folds[0]) // size) // (CYCLES if rule == "csghmc" else 1)
    theta = [p for net in nets for part in (net.online, net.predictor) for p in part.parameters()]
    m = [0] * len(theta)
    for epoch in range(epochs):
        for views in epoch_of_views(pixels, folds, size, 0.3, 0, epoch):
            loss = 0
            for (i, net), a in itertools.product(enumerate(nets), (0, 1)):
                others = [j for j in range(k) if j != i]
                p = net.predictor(net.online(torch.cat([views[j][a] for j in others])))
                for b in (0, 1):
                    if cross:
                        z = torch.cat([nets[j].target(views[j][b]) for j in others])
                    else:
                        z = net.target(torch.cat([views[j][b] for j in others]))
                    loss -= sum(map(cos, p, z.detach())) / len(p)
            n = len(pixels) * (k - 1) // k
            update(theta, torch.autograd.grad(loss, theta), m, rule, lr, step, K, n, 0.05)
            for net in nets:
                net.follow(0.6)
            step += 1
            if step % K == 0:
                samples.append([copy.deepcopy(net.encoder) for net in nets])
    return samples[::-1]


def cross_entropy(logits, y):
    return -logits.log_softmax(dim=1)[range(len(y)), y].mean()


def finetune(encoder, pixels, y, member=0):
    seed = seed_for("member", SEED, member) if member else SEED
    labelled = torch.tensor(some_of_each_class(y, 0.5, generator_for("labels", SEED))[0])
    parts = some_of_each_class(y[labelled], 0.75, generator_for("holdout", SEED))
    x, (fit, held) = normalised(pixels), (labelled[part] for part in parts)
    torch.manual_seed(seed_for("head", seed))
    model, kept, step = nn.Sequential(copy.deepcopy(encoder), nn.Linear(8, 3)), [], 0
    theta = list(model.parameters())
    m = [0] * len(theta)
    for epoch in range(4):
        for index in shuffled_batches(len(fit), 8, generator_for("fit", seed, epoch)):
            loss = cross_entropy(model.train()(x[fit[index]]), y[fit[index]])
            for i, g in enumerate(torch.autograd.grad(loss, theta)):
                m[i] = 0.9 * m[i] + g
                theta[i].data -= 0.1 * half_cosine(step, 4 * (len(fit) // 8)) * (g + 0.9 * m[i])
            step += 1
        kept.append(copy.deepcopy(model).eval())
    best = min(kept, key=lambda model: cross_entropy(model(x[held]), y[held]))
    return lambda pixels: best(normalised(pixels)).detach()


def embed(encoder, pixels):
    return encoder.eval()(normalised(pixels)).detach()


def probe(encoder, pixels, y):
    z = embed(encoder, pixels)
    mean, scale = z.mean(dim=0), z.std(dim=0) + 0.01 * z.std(dim=0).mean() + 1e-8

    def inputs(pixels):
        return torch.cat([(embed(encoder, pixels) - mean) / scale, torch.ones(len(pixels), 1)], 1)

    x, weight, m, random = inputs(pixels), torch.zeros(9, 3), 0, generator_for("probe", SEED)
    order = torch.cat([shuffled_batches(len(x), 10, random) for _ in range(3)])
    for step, index in enumerate(order):
        error = (x[index] @ weight).softmax(dim=1) - torch.eye(3)[y[index]]
        m = 0.9 * m + x[index].T @ error / 10
        weight -= 0.1 * half_cosine(step, len(order)) * m
    return lambda pixels: inputs(pixels) @ weight


def scores(members, x_test, y, x_ood, accuracy="accuracy"):
    def entropy(p):
        return -(p * np.log(p)).sum(axis=-1)

    def auroc(inside, outside):
        return np.mean([(b > a) + (b == a) / 2 for a in inside for b in outside])

    each, each_ood = (
        np.array([member(x).double().softmax(dim=1).numpy() for member in members])
        for x in (x_test, x_ood)
    )
    p, q, y = each.mean(axis=0), each_ood.mean(axis=0), y.numpy()
    gap, bins = p.max(axis=1) - (p.argmax(axis=1) == y), np.ceil(15 * p.max(axis=1))
    found = {
        accuracy: np.mean(p.argmax(axis=1) == y),
        "nll": -np.log(p[range(len(y)), y]).mean(),
        "ece": sum(abs(gap[bins == b].sum()) for b in set(bins)) / len(y),
        "entropy": entropy(p).mean(),
        "auroc": auroc(entropy(p), entropy(q)),
        "auroc_max_prob": auroc(-p.max(axis=1), -q.max(axis=1)),
        "ood_entropy": entropy(q).mean(),
        "kl_from_uniform": (np.log(1 / 3 / q) / 3).sum(axis=1).mean(),
    }
    if len(members) > 1:
        pairs = itertools.combinations(each.argmax(axis=2), 2)
        found["agreement"] = np.mean([a == b for a, b in pairs])
        found["auroc_mutual_information"] = auroc(
            entropy(p) - entropy(each).mean(axis=0), entropy(q) - entropy(each_ood).mean(axis=0)
        )
    return found


def distances(encoder, x_train, x_val, x_test):
    def fd(a, b):
        sa, sb = np.cov(a.T), np.cov(b.T)
        root = np.sqrt(np.abs(scipy.linalg.eigvals(sa @ sb))).sum()
        return ((a.mean(0) - b.mean(0)) ** 2).sum() + np.trace(sa + sb) - 2 * root

    def floor(a, b):
        pool = np.concatenate([a, b])
        deals = [pool[torch.randperm(len(pool), generator=random).numpy()] for _ in range(3)]
        return np.mean([fd(deal[: len(a)], deal[len(a) :]) for deal in deals])

    z = [embed(encoder, x).double().numpy() for x in (x_train, x_val, x_test)]
    train, val, test = (rows / np.linalg.norm(rows, axis=1, keepdims=True) for rows in z)
    random, found = generator_for("floor", SEED), {}
    for prefix, measure in ("", fd), ("floor_", floor):
        a, b, c = measure(train, test), measure(train, val), measure(val, test)
        named = {"fd_train_test": a, "fd_train_val": b, "fd_val_test": c}
        named |= {"ratio_train_val": b / a, "ratio_val_test": c / a}
        found |= {prefix + name: value for name, value in named.items()}
    return found
