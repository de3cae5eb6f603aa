"""Reproduce other people's figures with our code: python tests/published.py RECIPE [--data SOURCE]

    gaussians       the sampler, on Zhang et al.'s 25 Gaussians        under a minute
    conv4           SimCLR, with four small convolutions               45 minutes a seed on one core
    beside-lightly  BYOL and SimCLR, with lightly's run beside each    15 minutes on two cores
    resnet-simclr   SimCLR, with a ResNet-18                           for a GPU
    resnet-byol     BYOL, with a ResNet-18                             for a GPU

Every setting is the source's, and nothing is tuned. Each recipe names its source, and says where we
differ from it. If conv4 or a ResNet is stopped, the same command goes on from its last epoch.
"""

import argparse
import io
import math
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import byol
import csghmc
import ood
import simclr
from ssl_harness import build_encoder, embed, load_images, mlp, two_views
from ssl_harness.device import choose_device, memory_format
from ssl_harness.errors import clear_failures
from ssl_harness.files import write_atomically

# The recipes on images. Each builds a model and its optimiser for a run of that many epochs, and
# returns them with the options of its views and its way to score features.
# In all of them the views are ours, which docs/performance.md compares with torchvision's.


def conv4(n, epochs, device):
    """Patacchiola and Storkey, "Self-Supervised Relational Reasoning" (2020): 60.43%.

    The recipe is from mpatacchiola/self-supervised-relational-reasoning at 70bf129. The figure is
    their appendix B.1's, as that repository's issue 2 quotes it. We take it to be for Conv-4, which
    is their code's default.

    Where we differ: their loss is −log of the partners' mean probability, and not the mean of −log.
    Their code says that this gains about a point. They also pass both views through BatchNorm as
    one batch, keep an epoch's last short batch, and normalise by CIFAR-10's own statistics.
    """
    encoder = nn.Sequential()
    for before, after in (3, 8), (8, 16), (16, 32), (32, 64):
        convolution = nn.Conv2d(before, after, 3, padding=1, bias=False)
        nn.init.kaiming_normal_(convolution.weight, mode="fan_out")
        pool = nn.AvgPool2d(2) if after < 64 else nn.AdaptiveAvgPool2d(1)
        encoder.extend([convolution, nn.BatchNorm2d(after), nn.ReLU(inplace=True), pool])
    encoder.append(nn.Flatten())
    head = nn.Sequential(
        nn.Linear(64, 256), nn.BatchNorm1d(256), nn.LeakyReLU(), nn.Linear(256, 64)
    )
    model = simclr.SimCLR(encoder, head, temperature=0.5)
    model.to(device, memory_format=memory_format(device))
    adam = torch.optim.Adam(model.parameters(), lr=0.001)
    return model, adam, {"batch_size": 128, "min_crop": 0.08, "jitter": 1.0}, adam_probe


def resnet_simclr(n, epochs, device):
    """dkobak/simclr-cifar10 at 44b2500, in its README's run of 100 epochs: 83.2 ± 0.2%.

    Where we differ: 20% of our views are gray, and 10% of theirs, which they find better. They do
    not normalise the pixels, keep an epoch's last short batch, and lower the rate once an epoch.
    """
    head = nn.Sequential(nn.Linear(512, 1024), nn.ReLU(), nn.Linear(1024, 128))
    encoder = build_encoder("resnet18-cifar").place(device)
    model = simclr.SimCLR(encoder, head, temperature=0.5).to(device)
    steps = epochs * max(n // 512, 1)
    sgd = csghmc.CyclicSGD(model.parameters(), 0.12, steps, momentum=0.9, weight_decay=5e-4)
    return model, sgd, {"batch_size": 512, "min_crop": 0.2, "jitter": 0.5}, ten_neighbours


def resnet_byol(n, epochs, device):
    """lightly's cifar10_benchmark.py at 42a6a92, with batches of 512: 86.8%.

    Its loss is a quarter of P1's. So its rate of 0.24 and decay of 5e-4 are our 0.06 and 2e-3.

    Where we differ: their figure is the best of all epochs on the test images, and ours is the last
    epoch's. They lower the rate once an epoch, and their stem has no ReLU.
    """
    encoder = build_encoder("resnet18-cifar").place(device)
    for layer in encoder.modules():
        if isinstance(layer, nn.Conv2d):
            layer.reset_parameters()  # their ResNet has torch's default weights, not torchvision's
    model = byol.BYOL(encoder, mlp(512, 1024, 256), mlp(256, 1024, 256), tau=0.99).to(device)
    steps = epochs * max(n // 512, 1)
    sgd = csghmc.CyclicSGD(model.parameters(), 0.06, steps, momentum=0.9, weight_decay=2e-3)
    return model, sgd, {"batch_size": 512, "min_crop": 0.08, "jitter": 0.5}, weighted_neighbours


ON_IMAGES = {  # name -> its recipe, its epochs, its seeds, and the published accuracy in %
    "conv4": (conv4, 200, (0, 1, 2), 60.43),
    "resnet-simclr": (resnet_simclr, 100, (0,), 83.2),
    "resnet-byol": (resnet_byol, 200, (0,), 86.8),
}


# Each source's own way to classify: the training features, their labels, and the test features
# give [N, classes] scores.


def adam_probe(features, y, queries):
    linear = nn.Linear(features.shape[1], int(y.max()) + 1)
    adam = torch.optim.Adam(linear.parameters(), lr=0.001)
    for _ in range(100):
        for batch in torch.randperm(len(y)).split(128):
            adam.zero_grad()
            F.cross_entropy(linear(features[batch]), y[batch]).backward()
            adam.step()
    return linear(queries).detach()


def ten_neighbours(features, y, queries):
    return votes(features, y, queries, k=10, temperature=math.inf)  # all votes are equal


def weighted_neighbours(features, y, queries):
    return votes(features, y, queries, k=200, temperature=0.1)


def votes(features, y, queries, k, temperature):
    """Each of a query's k nearest neighbours gives its own class exp(cosine / temperature)."""
    features, ballots = F.normalize(features), F.one_hot(y)
    tallies = []
    for part in F.normalize(queries).split(1000):
        cosines, nearest = (part @ features.T).topk(min(k, len(y)))
        weights = (cosines / temperature).exp()
        tallies.append((weights[..., None] * ballots[nearest]).sum(dim=1))
    return torch.cat(tallies)


def pretrain(model, optimizer, x, epochs, seed, options, checkpoint):
    """`csghmc.sample`, an epoch at a time, from wherever the checkpoint stands."""
    done = 0
    if checkpoint.exists():
        state = torch.load(checkpoint, "cpu")
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        done = state["epochs"]
        print(f"going on after epoch {done}, from {checkpoint}")
    for epoch in range(done, epochs):
        views = two_views(x, seed=seed * epochs + epoch, **options)
        losses = []
        [_] = csghmc.sample(model, optimizer, views, len(views), watch=losses.append)
        print(f"seed {seed}, epoch {epoch + 1}: loss {torch.stack(losses).mean().item():.3f}")
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        torch.save(state | {"epochs": epoch + 1}, content := io.BytesIO())
        write_atomically(checkpoint, content.getvalue())


def reproduce(name, train, test, epochs, seeds, device, out):
    """Returns each seed's accuracy in %, untrained and pre-trained."""
    recipe, own_epochs, own_seeds, published = ON_IMAGES[name]
    epochs, seeds = epochs or own_epochs, seeds or own_seeds
    run = f"{name}-{epochs}-epochs-{len(train)}-images-{train.x.sum()}"
    checkpoints = {seed: out / f"{run}-seed-{seed}.pt" for seed in seeds}

    def accuracy(encoder, classify):
        torch.manual_seed(seed)
        scores = classify(embed(encoder, train.x), train.y, embed(encoder, test.x))
        return 100 * ood.accuracy(scores.log_softmax(dim=1), test.y)

    untrained, trained = [], []
    for seed in seeds:
        torch.manual_seed(seed)
        model, optimizer, options, classify = recipe(len(train), epochs, device)
        untrained.append(accuracy(model.encoder, classify))
        options |= {"device": device}
        pretrain(model, optimizer, train.x, epochs, seed, options, checkpoints[seed])
        trained.append(accuracy(model.encoder, classify))
        print(f"seed {seed}: untrained {untrained[-1]:.2f}%, pre-trained {trained[-1]:.2f}%")

    print(f"{name}, on {len(train):,} images for {epochs} epochs")
    for row, scores in ("untrained", untrained), ("ours", trained):
        mean, margin = ood.mean_and_margin(scores)
        print(f"  {row:<10} {mean:.1f}" + (f" +- {margin:.1f}" if len(scores) > 1 else ""))
    print(f"  published  {published}, on CIFAR-10's 50,000 images for {own_epochs} epochs")
    for checkpoint in checkpoints.values():
        checkpoint.unlink()  # so that the next run checks the code as it is by then
    return untrained, trained


# The sampler.

MODES = torch.cartesian_prod(torch.arange(-4.0, 5, 2), torch.arange(-4.0, 5, 2))  # [25, 2]


def gaussians(cyclical, chains=200, steps=50_000):
    """Zhang et al., "Cyclical Stochastic Gradient MCMC" (2020): [chains, samples, 2].

    The recipe is experiments/mog25.m in ruqizhang/csgmcmc at 2d85c66. It has no momentum and no
    prior, and its step η is our lr / 2. It drops each cycle's first 50 samples.

    Where we differ: they add noise to the gradient, and take as much away from the sampler's own.
    The sum is the same as ours. Their cycle has 1,666⅔ steps, and ours 1,667.
    """
    theta = (20 * torch.rand(chains, 1, 2) - 10).requires_grad_()
    K = round(steps / 30) if cyclical else 1
    langevin = {"beta": 0, "temperature": 1, "explore": 0, "prior_scale": math.inf}
    sampler = csghmc.CSGHMC([theta], lr=2 * 0.07, n=1, cycle_steps=K, **langevin)
    samples = []
    for step in range(steps):
        if not cyclical:  # their baseline's step is constant for 500 steps, and then shrinks
            sampler.param_groups[0]["lr"] = 2 * 0.043 * max(step - 499, 1) ** -0.55
        log_density = (-(theta - MODES).square().sum(dim=-1) / (2 * 0.03)).logsumexp(dim=-1)
        sampler.zero_grad()
        (-log_density.sum()).backward()
        sampler.step()
        if not cyclical or step % K >= 50:
            samples.append(theta.detach().clone())
    return torch.cat(samples, dim=1)


def count_modes(samples):
    """The modes that each chain finds, and each four together; and the variance within a mode.

    A mode is found if over 100 samples lie within 0.25 of it.
    """
    visits, variances = [], []
    for chain in samples:
        distances = torch.cdist(chain, MODES)  # [samples, modes]
        visits.append((distances < 0.25).sum(dim=0))
        variances.append(distances.amin(dim=1).square().mean() / 2)
    alone = torch.stack(visits)
    in_fours = alone.view(-1, 4, len(MODES)).sum(dim=1)
    return (alone > 100).sum(dim=1), (in_fours > 100).sum(dim=1), torch.stack(variances)


def reproduce_gaussians():
    """Their figures are what `count_modes` finds in the samples that their repository stores."""
    torch.manual_seed(0)
    rows = "modes of one chain", "modes of four chains", "variance in a mode"
    for cyclical, published in (True, (20, 25, 0.157)), (False, (1, 4, 0.029)):
        print("With cycles" if cyclical else "Without cycles")
        found = count_modes(gaussians(cyclical))
        for row, ours, theirs in zip(rows, found, published, strict=True):
            low, high = ours.float().quantile(torch.tensor([0.025, 0.975]), interpolation="nearest")
            spread = f"95% of runs lie from {low:.3g} to {high:.3g}"
            print(f"  {row:<21} ours {ours.float().mean():.3g} ({spread}); theirs {theirs}")


def main(argv=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("recipe", choices=["gaussians", "beside-lightly", *ON_IMAGES])
    parser.add_argument("--data", default="cifar10", help="CIFAR-10, or a copy of it")
    parser.add_argument("--seeds", type=int, nargs="+", help="in place of the recipe's own")
    parser.add_argument("--epochs", type=int, help="fewer than the recipe's, for a trial")
    parser.add_argument("--limit", type=int, default=0, help="fewer training images, for a trial")
    parser.add_argument("--device", help="cuda, mps or cpu; beside-lightly always takes the CPU")
    parser.add_argument("--out", type=Path, default=Path("runs/published"))
    args = parser.parse_args(argv)
    if args.recipe == "gaussians":
        return reproduce_gaussians()
    train, test = load_images(args.data, size=32, limit=args.limit)
    if args.recipe == "beside-lightly":
        from race import race  # only this recipe needs lightly

        seeds = args.seeds or (0, 1, 2)
        return race(train, test, args.epochs or 5, seeds, args.out / "beside-lightly.png")
    device, _ = choose_device(args.device)
    return reproduce(args.recipe, train, test, args.epochs, args.seeds, device, args.out)


if __name__ == "__main__":
    with clear_failures():
        main()
