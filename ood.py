"""What an ensemble predicts, how unsure it is, and whether its doubt finds foreign images.

Each of S sampled networks gives a distribution over C classes. Their average is the
prediction, and its entropy the uncertainty. Part of that entropy every member shares: the
image is ambiguous. The rest, the mutual information, is their disagreement, which should be
high for images out of distribution (OOD).

P1 (Bayesian self-supervised learning), "Marginalizing over Representations" in section 4,
and the metrics of sections 5.1 and 5.3. ECE and mutual information are our additions.
Logarithms are natural.

    p(y | x) = (1 / S) Σₛ p(y | x, θₛ)          H = −Σ_c p(c | x) log p(c | x)
    I = H(p) − (1 / S) Σₛ H(pₛ)
"""

import math

import torch
from torch import Tensor


def marginalize(logits: Tensor) -> Tensor:
    """The log of the members' mean probabilities: [S, N, C] -> [N, C].

    Averaging the logits instead, as the authors' code does for its NLL, is a geometric mean,
    in which one confident member can veto a class. Staying in logs keeps tiny values from 0.
    """
    if logits.dim() != 3:
        raise ValueError(f"logits must be [members, images, classes], not {list(logits.shape)}")
    return logits.log_softmax(dim=-1).logsumexp(dim=0) - math.log(len(logits))


def accuracy(log_probs: Tensor, y: Tensor) -> float:
    """The share of images whose likeliest class is their label: [N, C], [N] -> 0 to 1."""
    return (log_probs.argmax(dim=-1) == y).sum().item() / len(y)


def nll(log_probs: Tensor, y: Tensor) -> float:
    """The mean of −log p(label): [N, C], [N] -> 0 or more."""
    return -log_probs[torch.arange(len(y)), y].mean().item()


def reliability(log_probs: Tensor, y: Tensor, bins: int = 15) -> tuple[Tensor, Tensor, Tensor]:
    """For each occupied confidence bin: its share of the images, mean confidence and accuracy.

    Confidence is the largest probability. Bin b covers (b / bins, (b + 1) / bins], so a
    confidence of exactly 1 belongs to the last bin, and not to one of its own.
    """
    top, predicted = log_probs.max(dim=-1)
    confidence, correct = top.exp(), (predicted == y).to(top.dtype)
    bin_of = ((confidence * bins).ceil() - 1).clamp(0, bins - 1)
    inside = (bin_of == bin_of.unique()[:, None]).to(top.dtype)  # [occupied bins, N]
    count = inside.sum(dim=1)
    return count / len(y), inside @ confidence / count, inside @ correct / count


def ece(log_probs: Tensor, y: Tensor, bins: int = 15) -> float:
    """Expected calibration error: the bins' gaps |confidence − accuracy|, weighted by share."""
    share, confidence, correct = reliability(log_probs, y, bins)
    return (share * (confidence - correct).abs()).sum().item()


def entropy(log_probs: Tensor) -> Tensor:
    """H for each image: [..., C] -> [...]. A class of probability 0 adds 0."""
    p = log_probs.exp()
    return -(p * log_probs.masked_fill(p == 0, 0)).sum(dim=-1)


def mutual_information(logits: Tensor) -> Tensor:
    """The entropy of the average less the average entropy: [S, N, C] -> [N], never negative."""
    shared = entropy(logits.log_softmax(dim=-1)).mean(dim=0)
    return (entropy(marginalize(logits)) - shared).clamp(min=0)


def kl_from_uniform(log_probs: Tensor) -> float:
    """The mean KL(uniform ‖ p): 0 for a model that admits to knowing nothing.

    It stands in for Table 1's NLL on OOD images, whose labels mean nothing to the classifier.
    It is the NLL that random labels would get, less log C.
    """
    return -log_probs.mean().item() - math.log(log_probs.shape[-1])


def agreement(logits: Tensor) -> float:
    """How often two different members predict one class: [S, N, C] -> 0 to 1, for S ≥ 2."""
    votes = logits.argmax(dim=-1)  # [S, N]
    i, j = torch.triu_indices(len(votes), len(votes), offset=1)
    return (votes[i] == votes[j]).float().mean().item()


def auroc(score_in: Tensor, score_out: Tensor) -> float:
    """The chance that an OOD image outscores an in-distribution one; a tie counts half.

    That is the area under the ROC curve: 0.5 is guessing. An empty side is a ValueError.
    """
    if len(score_in) == 0 or len(score_out) == 0:
        raise ValueError("AUROC needs at least one score on each side")
    if score_in.isnan().any() or score_out.isnan().any():
        raise ValueError("AUROC cannot rank NaN")
    ranked, out = score_in.cpu().double().sort().values, score_out.cpu().double().contiguous()
    below = torch.searchsorted(ranked, out, side="left")
    below_or_tied = torch.searchsorted(ranked, out, side="right")
    return (below + below_or_tied).sum().item() / (2 * len(ranked) * len(out))


def demo() -> None:
    """Twenty classifiers, each on its own random features, learn two overlapping classes."""
    import matplotlib.pyplot as plt

    torch.manual_seed(0)
    y = torch.arange(400) % 2
    x = 0.6 * torch.randn(400, 2) + torch.stack([2.0 * y - 1, 0 * y], dim=1)
    waves, phase = 0.7 * torch.randn(20, 2, 32), 6.28 * torch.rand(20, 1, 32)
    weights = torch.randn(20, 32, 2, requires_grad=True)
    optimizer = torch.optim.Adam([weights], lr=0.05)
    for _ in range(400):
        optimizer.zero_grad()
        (-((x @ waves + phase).cos() @ weights).log_softmax(-1)[:, range(400), y].mean()).backward()
        optimizer.step()
    grid = torch.cartesian_prod(*2 * [torch.linspace(-6, 6, 61)])
    logits = (grid @ waves + phase).cos() @ weights.detach()  # [20, 61², 2]
    H, MI = entropy(marginalize(logits)), mutual_information(logits)
    for name, at in ("in a class", (1.4, 0)), ("between classes", (0, 0)), ("far away", (0, 5)):
        i = (grid - torch.tensor(at)).norm(dim=1).argmin()
        print(f"{name:>15}: entropy {H[i]:.2f}, mutual information {MI[i]:.2f}")
    _, axes = plt.subplots(1, 2, figsize=(9, 4))
    for ax, name, score in zip(axes, ("entropy", "mutual information"), (H, MI), strict=True):
        shown = score.view(61, 61).T.numpy()
        image = ax.imshow(shown, extent=(-6, 6, -6, 6), origin="lower", vmax=0.7)
        ax.scatter(*x.T, c=y, s=2, cmap="coolwarm")
        ax.set_title(name)
    plt.colorbar(image, ax=axes, label="nats")
    plt.savefig("ood_demo.png")
    print("Only mutual information tells 'unfamiliar' from 'ambiguous'. See ood_demo.png.")


if __name__ == "__main__":
    demo()
