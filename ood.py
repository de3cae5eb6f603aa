"""What an ensemble predicts, how unsure it is, and whether its doubt finds foreign images.

Each of S sampled networks gives a distribution over C classes. Their average is the
prediction, and its entropy the uncertainty. Part of that entropy every member shares: the
image is ambiguous. The rest, the mutual information, is their disagreement, which should be
high for images out of distribution (OOD). But all members can be sure of an image, and wrong.
Its distance from the training images, in the network's features, is a second kind of evidence.

P1 (Bayesian self-supervised learning), "Marginalizing over Representations" in section 4,
and the metrics of sections 5.1 and 5.3. ECE, the calibrated NLL, mutual information and the
distance are our additions. Logarithms are natural.

    p(y | x) = (1 / S) Σₛ p(y | x, θₛ)          H = −Σ_c p(c | x) log p(c | x)
    I = H(p) − (1 / S) Σₛ H(pₛ)
"""

import functools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def marginalize(logits: Tensor) -> Tensor:
    """The log of the members' mean probabilities: [S, N, C] -> [N, C].

    Averaging the logits instead, as the authors' code does for its NLL, is a geometric mean,
    in which one confident member can veto a class. Staying in logs keeps tiny values from 0.
    """
    logits = as_logits(logits)
    return logits.log_softmax(dim=-1).logsumexp(dim=0) - math.log(len(logits))


def entropy(log_probs: Tensor) -> Tensor:
    """H for each image: [..., C] -> [...]. A class of probability 0 adds 0."""
    log_probs = as_log_probs(log_probs)
    p = log_probs.exp()
    return -(p * log_probs.masked_fill(p == 0, 0)).sum(dim=-1)


def accuracy(log_probs: Tensor, y: Tensor) -> float:
    """The share of images whose likeliest class is their label: [N, C], [N] -> 0 to 1."""
    log_probs = as_floats(log_probs)
    y = as_labels(y, log_probs)
    correct = log_probs.argmax(dim=-1) == y
    return correct.sum().item() / len(y)


def nll(log_probs: Tensor, y: Tensor) -> float:
    """The mean of −log p(label): [N, C], [N] -> 0 or more."""
    log_probs = as_log_probs(log_probs)
    y = as_labels(y, log_probs)
    return -log_probs[torch.arange(len(y)), y].mean().item()


def auroc(score_in: Tensor, score_out: Tensor) -> float:
    """The chance that an OOD image outscores an in-distribution one; a tie counts half.

    That is the area under the ROC curve: 0.5 is guessing. An empty side is a ValueError.
    """
    ranked = as_scores(score_in).sort().values
    out = as_scores(score_out)
    below = torch.searchsorted(ranked, out, side="left")  # how many each OOD image outscores
    below_or_tied = torch.searchsorted(ranked, out, side="right")
    return (below + below_or_tied).sum().item() / (2 * len(ranked) * len(out))


# That is all that the paper uses. Our additions follow.


def mutual_information(logits: Tensor) -> Tensor:
    """The entropy of the average less the average entropy: [S, N, C] -> [N], never negative."""
    logits = as_logits(logits)
    shared = entropy(logits.log_softmax(dim=-1)).mean(dim=0)
    return (entropy(marginalize(logits)) - shared).clamp(min=0)


def agreement(logits: Tensor) -> float:
    """How often two different members predict one class: [S, N, C] -> 0 to 1, for S ≥ 2."""
    votes = as_logits(logits).argmax(dim=-1)  # [S, N]
    i, j = torch.triu_indices(len(votes), len(votes), offset=1)  # every pair of members, once
    return (votes[i] == votes[j]).float().mean().item()


def kl_from_uniform(log_probs: Tensor) -> float:
    """The mean KL(uniform ‖ p): 0 for a model that admits to knowing nothing.

    It stands in for Table 1's NLL on OOD images, whose labels mean nothing to the classifier.
    It is the NLL that random labels would get, less log C.
    """
    log_probs = as_log_probs(log_probs)
    return -log_probs.mean().item() - math.log(log_probs.shape[-1])


def reliability(log_probs: Tensor, y: Tensor, bins: int = 15) -> tuple[Tensor, Tensor, Tensor]:
    """For each occupied confidence bin: its share of the images, mean confidence and accuracy.

    Confidence is the largest probability. Bin b covers (b / bins, (b + 1) / bins], so a
    confidence of exactly 1 belongs to the last bin, and not to one of its own.
    """
    log_probs = as_log_probs(log_probs)
    y = as_labels(y, log_probs)
    top, predicted = log_probs.max(dim=-1)
    confidence = top.exp()  # [N]
    correct = (predicted == y).to(top.dtype)  # [N]
    bin_of = ((confidence * bins).ceil() - 1).clamp(0, bins - 1)  # [N]
    inside = (bin_of == bin_of.unique()[:, None]).to(top.dtype)  # [occupied bins, N], 0 or 1
    count = inside.sum(dim=1)
    return count / len(y), inside @ confidence / count, inside @ correct / count


def ece(log_probs: Tensor, y: Tensor, bins: int = 15) -> float:
    """Expected calibration error: the bins' gaps |confidence − accuracy|, weighted by share."""
    share, confidence, correct = reliability(log_probs, y, bins)
    return (share * (confidence - correct).abs()).sum().item()


def calibrate(log_probs: Tensor, y: Tensor) -> Tensor:
    """Cure too much or too little confidence with a single number: [N, C], [N] -> [N, C].

        q = softmax(b · log p),   where b, an inverse temperature, minimises the NLL

    From Ashukha, Lyzhov, Molchanov and Vetrov, "Pitfalls of In-Domain Uncertainty Estimation and
    Ensembling in Deep Learning" (ICLR 2020). They fit b on one half of the images, and score the
    other. On a small set that can go badly wrong, so we fit it on all, which flatters slightly.
    """
    log_p = as_log_probs(log_probs).cpu().clamp(min=-1e4)  # or 0 · log 0 is NaN
    y = as_labels(y, log_p)
    low, high = 1 / 20, 20.0
    for _ in range(16):  # the NLL is convex in b, so its slope says on which side the best lies
        b = math.sqrt(low * high)
        slope = ((b * log_p).softmax(dim=1) * log_p).sum() - log_p[torch.arange(len(y)), y].sum()
        low, high = (low, b) if slope > 0 else (b, high)
    log_q = (b * log_p).log_softmax(dim=1)
    return log_q if nll(log_q, y) < nll(log_p, y) else log_p  # b = 1 may be the best


def calibrated_nll(log_probs: Tensor, y: Tensor) -> float:
    """The NLL that is left then. An ensemble must beat one model here too, or b does its work."""
    return nll(calibrate(log_probs, y), y)


def knn_distance(features: Tensor, known: Tensor, k: int = 5, power: float = 0.5) -> Tensor:
    """How far is each image from its k-th nearest training image? [N, D], [M, D] -> [N]

        d(z) = the k-th smallest of ‖u(z) − u(zₘ)‖,   where u(z) = z / ‖z‖^power

    From Sun, Ming, Zhu and Li, "Out-of-Distribution Detection with Deep Nearest Neighbors"
    (ICML 2022). Their power is 1, which compares directions alone. Ours keeps some of the
    features' length, since that gives drawings away. It needs no labels.
    """

    def u(z: Tensor) -> Tensor:
        length = z.norm(dim=1, keepdim=True).clamp(min=1e-12)
        return z / length**power

    new = u(as_floats(features))
    distances = torch.cdist(new, u(as_floats(known)).to(new))  # [N, M]
    nearest = distances.topk(min(k, len(known)), dim=1, largest=False).values  # [N, k], rising
    return nearest[:, -1]


def mean_and_margin(values: Any) -> tuple[float, float]:
    """The mean of independent repeats, and the ± of its 95% interval. Every ± of ours is this.

    It is Student's t times the standard error. With a single repeat, it is infinite.
    """
    values = torch.as_tensor(values, dtype=torch.float64)
    n, mean = len(values), values.mean().item()
    if n < 2:
        return mean, math.inf
    return mean, student_t(n - 1) * values.std().item() / math.sqrt(n)


@functools.cache
def student_t(freedom: int) -> float:
    """95% of Student's distribution lies within ± this. torch has no function for it.

    Write t as √ν tan a, for ν degrees of freedom. The angle a then has a density of cos(a)^(ν − 1).
    """
    angles = torch.linspace(0, math.pi / 2, 100_000, dtype=torch.float64)
    areas = torch.cumulative_trapezoid(angles.cos() ** (freedom - 1))
    angle = angles[1 + (areas < 0.95 * areas[-1]).sum()]
    return math.sqrt(freedom) * math.tan(angle)


def toy_ensemble(x: Tensor, y: Tensor, points: Tensor) -> Tensor:
    """Fit 20 classifiers, each on its own random features. Returns their logits at `points`."""
    waves = 0.7 * torch.randn(20, 2, 32)
    phases = 2 * math.pi * torch.rand(20, 1, 32)
    weights = torch.randn(20, 32, 2, requires_grad=True)

    def logits(at: Tensor) -> Tensor:
        features = (at @ waves + phases).cos()  # [20, N, 32]
        return features @ weights  # [20, N, 2]

    optimizer = torch.optim.Adam([weights], lr=0.05)
    for _ in range(400):
        loss = F.cross_entropy(logits(x).flatten(0, 1), y.repeat(20))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return logits(points).detach()


def demo() -> None:
    """Two overlapping classes in a plane: which score tells 'unfamiliar' from 'ambiguous'?"""
    torch.manual_seed(0)
    y = torch.arange(400) % 2
    centres = torch.tensor([[-1.0, 0], [1, 0]])
    x = centres[y] + 0.6 * torch.randn(400, 2)
    line = torch.linspace(-6, 6, 61)
    grid = torch.cartesian_prod(line, line)  # [61², 2]
    logits = toy_ensemble(x, y, grid)
    scores = {
        "entropy": entropy(marginalize(logits)),
        "mutual information": mutual_information(logits),
        "distance": knn_distance(grid, x, power=0),  # the points are their own features
    }
    for name, at in ("in a class", (1.4, 0)), ("between classes", (0, 0)), ("far away", (0, 5)):
        nearest = (grid - torch.tensor(at)).norm(dim=1).argmin()
        print(f"{name:>15}:", ", ".join(f"{kind} {scores[kind][nearest]:.2f}" for kind in scores))
    _plot(scores, x, y)
    print("Entropy alone cannot tell 'unfamiliar' from 'ambiguous'. See ood_demo.png.")


def _plot(scores: dict[str, Tensor], x: Tensor, y: Tensor) -> None:
    import matplotlib.pyplot as plt

    _, axes = plt.subplots(1, 3, figsize=(13, 3.6), layout="constrained")
    for ax, (name, score) in zip(axes, scores.items(), strict=True):
        image = ax.imshow(score.view(61, 61).T.numpy(), extent=(-6, 6, -6, 6), origin="lower")
        ax.scatter(*x.T, c=y, s=2, cmap="coolwarm")
        ax.set_title(name)
        plt.colorbar(image)
    plt.savefig("ood_demo.png")


# The rest converts arguments, and refuses wrong ones.


def as_floats(x: Any) -> Tensor:
    """A tensor of at least float32, since a sum over many images overflows in half precision."""
    x = x.to_numpy(copy=True) if hasattr(x, "to_numpy") else x  # for pandas
    x = torch.stack([*map(as_floats, x)]) if isinstance(x, list) and x else torch.as_tensor(x)
    return x if x.dtype == torch.float64 else x.float()


def as_logits(logits: Tensor) -> Tensor:
    logits = as_floats(logits)
    sums_to_1 = (logits >= 0).all() and ((logits.sum(dim=-1) - 1).abs() < 0.01).all()
    if logits.dim() != 3 or logits.shape[2] < 2:
        raise ValueError("expected logits [S, N, C], with C > 1. For probabilities, take their log")
    if sums_to_1 and len(logits.unique()) > 2:  # one-hot votes may pass
        raise ValueError(
            "expected logits, but each row sums to 1. For probabilities, take their log. If these "
            "really are logits, add 1 to them all, which changes no prediction"
        )
    return logits


def as_log_probs(log_probs: Tensor) -> Tensor:
    log_probs = as_floats(log_probs)
    sums_to_1 = (log_probs.logsumexp(dim=-1).abs() < 0.05).all()  # room for bfloat16's rounding
    if not sums_to_1 or log_probs.shape[-1] < 2:
        raise ValueError("expected log-probabilities: use marginalize or log_softmax on logits")
    return log_probs


def as_labels(y: Tensor, log_probs: Tensor) -> Tensor:
    y, (n, classes) = as_floats(y).cpu(), log_probs.shape
    is_one_each = y.shape in ((n,), (n, 1)) and torch.isin(y, torch.arange(classes).to(y)).all()
    if not is_one_each or classes < 2 or log_probs.isnan().any():
        raise ValueError(f"expected {n} whole labels between 0 and {classes - 1}, and no NaN")
    return y.long().reshape(n).to(log_probs.device)


def as_scores(scores: Tensor) -> Tensor:
    scores = as_floats(scores).cpu().double()
    if not 0 < len(scores) == scores.numel() or scores.isnan().any():
        raise ValueError("AUROC needs one score an image, at least one on each side, and no NaN")
    return scores.flatten().contiguous()


if __name__ == "__main__":
    demo()
