"""Each question's own numbers. A function draws a hidden value, and says what is seen of it.

Only the forward direction is written here, from the hidden value to the measurement. The student
must go back, so neither this file nor another student's sheet gives the answer.
"""

import math
from collections.abc import Callable
from random import Random

import torch

import byol
import crosssiam
import csghmc
import frechet
import ood
import simclr

Puzzle = tuple[str, float]  # the question, and its answer


def at_angle(degrees: float) -> torch.Tensor:
    return torch.tensor([[math.cos(math.radians(degrees)), math.sin(math.radians(degrees))]])


def gradient(r: Random) -> Puzzle:
    length, angle = r.uniform(0.5, 20), r.randint(20, 160)
    p = (length * at_angle(0)).requires_grad_()
    (slope,) = torch.autograd.grad(byol.regression_loss(p, at_angle(angle)).sum(), p)
    return f"p and z are {angle}° apart, and ‖∇d‖ = {slope.norm():.4g}. How long is p?", length


def fixed_targets(r: Random) -> Puzzle:
    q, angle = r.randint(20, 45) / 100, r.uniform(40, 160)
    best = 2 - 2 * (q * at_angle(0) + (1 - q) * at_angle(angle)).norm()
    seen = f"A second view gives one target with probability {q}, and otherwise another."
    return f"{seen} The lowest expected d is {best:.4g}. How many degrees lie between them?", angle


def half_life(r: Random) -> Puzzle:
    steps, count = r.uniform(20, 400), r.randint(30, 200)
    xi = 5 - 4 * 0.5 ** (count / steps)
    seen = f"An online weight stays at 5. Its target goes from 1 to {xi:.4f} in {count} steps."
    return f"{seen} What is the half-life, in steps?", steps


def high_temperature(r: Random) -> Puzzle:
    n, t, positive = r.randint(16, 256), r.randint(60, 200), r.uniform(0.4, 0.99)
    cosines = torch.tensor([positive, *(r.gauss(0, 0.15) for _ in range(2 * n - 2))]).double()
    loss = (cosines / t).logsumexp(dim=0) - positive / t
    seen = f"With N = {n} and t = {t}, an anchor's loss is {loss:.7f}, and its mean cosine with"
    return (
        f"{seen} all the other views, its partner too, is {cosines.mean():.4f}. "
        "What is its cosine with its partner?",
        positive,
    )


def lowest_loss(r: Random) -> Puzzle:
    n, t = r.randint(4, 12), r.uniform(0.15, 1.5)
    corners = torch.eye(n).double() - 1 / n
    return f"For N = {n}, the lowest loss is {simclr.nt_xent(corners, corners, t):.5g}. Find t.", t


def pull(r: Random) -> Puzzle:
    t, loss = r.randint(5, 50) / 100, r.uniform(0.1, 2.5)
    seen = f"In NT-Xent at t = {t}, ∂lᵢ/∂sᵢⱼ = {math.expm1(-loss) / t:.5g}."
    return f"{seen} What is that anchor's loss?", loss


def two_members(r: Random) -> Puzzle:
    low, high = r.uniform(0.02, 0.3), r.uniform(0.45, 0.98)
    logits, y = torch.tensor([[[p, 1 - p]] for p in (low, high)]).log(), torch.tensor([0])
    alone = sum(ood.nll(member, y) for member in logits) / 2
    seen = f"On one image, two members' mean NLL is {alone:.4f}, and their ensemble's is"
    seen += f" {ood.nll(ood.marginalize(logits), y):.4f}."
    return f"{seen} What probability does the better one give the label?", high


def ece_floor(r: Random) -> Puzzle:
    n, confidence = r.randint(2000, 20000), r.uniform(0.7, 0.97)
    right = torch.arange(n + 1).double()
    odds = torch.distributions.Binomial(n, torch.tensor(confidence).double()).log_prob(right).exp()
    floor = odds @ (right / n - confidence).abs()
    seen = f"A calibrated classifier always has one confidence above ½. On {n} images its ECE"
    return f"{seen} averages {floor:.4g}. How often is it wrong?", 1 - confidence


def votes(r: Random) -> Puzzle:
    members = r.randint(40, 400)
    most = r.randint(math.ceil(0.6 * members), members - 2)
    logits = 99 * torch.eye(2)[(torch.arange(members) < most).long(), None].double()
    seen = f"Each of {members} members is sure of one of two classes, and I ="
    return f"{seen} {ood.mutual_information(logits).item():.5f}. How many form the majority?", most


def settled_variance(r: Random) -> Puzzle:
    ell, T, variance = r.randint(5, 30) / 10, r.uniform(0.2, 5), 0.0
    for _ in range(200):
        variance = (1 - ell / 2) ** 2 * variance + T * ell
    return f"At ℓ = {ell}, this chain settles at a variance of {variance:.4g}. Find T.", T


def shrinking(lr: float, n: float, K: int, beta: float) -> float:
    """What the prior alone leaves of a weight after one cycle."""
    theta = torch.ones(1, dtype=torch.float64, requires_grad=True)
    sampler = csghmc.CSGHMC([theta], lr, round(n), K, beta, temperature=0)
    theta.grad = torch.zeros_like(theta)
    for _ in range(K):
        sampler.step()
    return theta.item()


def prior(r: Random) -> Puzzle:
    lr, n, K, beta = r.randint(1, 4) / 10, r.randint(2000, 6000), r.randint(500, 900), 0.9
    seen = f"With lr = {lr}, K = {K} and β = {beta}, the prior alone leaves"
    return f"{seen} {shrinking(lr, n, K, beta):.4f} of a weight after a cycle. Find n.", n


def dial(r: Random) -> Puzzle:
    weight, K, cycles = r.uniform(0.02, 0.1), r.randint(500, 900), r.randint(2, 5)
    left = shrinking(0.2, weight * 50_000, K, 0.9) ** cycles
    seen = f"There are 50,000 images, lr = 0.2, K = {K} and β = 0.9. After {cycles} cycles the"
    return f"{seen} prior alone leaves {left:.4f} of a weight. Find the weight on the data.", weight


def floor_of(r: Random) -> Puzzle:
    d, sizes = r.randint(16, 60), (r.randint(500, 900), r.randint(300, 500))
    random = torch.Generator().manual_seed(r.randrange(2**31))
    draws = [[torch.randn(n, d, generator=random) for n in sizes] for _ in range(60)]
    mean = sum(frechet.frechet_distance(*sets) for sets in draws) / len(draws)
    seen = f"Sets of {sizes[0]} and {sizes[1]} points from one standard Gaussian have a mean FD of"
    return f"{seen} {mean:.3f}. How many dimensions do they have?", d


def shift(r: Random) -> Puzzle:
    d, n, delta = r.randint(16, 128), r.randint(300, 2000), r.uniform(0.3, 2)
    seen = f"With D = {d} and {n} images a set, a shift of one coordinate raises the mean FD to"
    seen += f" {(d + d * (d + 1) / 4) * 2 / n + delta**2:.4f}."
    return f"{seen} What is 1 − AUROC for that coordinate?", math.erfc(delta / 2) / 2


def two_moments(r: Random) -> Puzzle:
    s, a, zeros = r.randint(6, 9), r.randint(2, 5), r.uniform(0.15, 0.85)
    seen = f"X is ±{s} with equal odds. Y is 0, or else ±{a} with equal odds. Their FD is"
    return f"{seen} {(s - a * math.sqrt(1 - zeros)) ** 2:.3f}. How often is Y = 0?", zeros


def path(r: Random) -> Puzzle:
    step, rate, gap = r.randint(3, 7), r.uniform(0.02, 0.25), 0.0
    for _ in range(step - 1):
        gap += rate * (1 - gap)
    seen = "The changed image moves a weight of network 1 by δ in step 1, and it stays there. When"
    seen += f" target 1 teaches in step {step}, that weight differs from the unchanged run's"
    return f"{seen} by {gap:.4f} δ. Find 1 − τ.", rate


def chance(r: Random) -> Puzzle:
    held, unseen = r.randint(40, 400), r.randint(400, 2000)
    error = ((held + unseen + 1) / (12 * held * unseen)) ** 0.5
    seen = f"Against {unseen} unseen images, a control's AUROC has a standard deviation of"
    return f"{seen} {error:.5f}. How many validation images are there?", held


def four_pairs(r: Random) -> Puzzle:
    angle = r.uniform(25, 160)
    z1, z2 = at_angle(0), at_angle(angle)
    best = crosssiam.four_pair_loss(z1 + z2, z1 + z2, z1, z2)
    return (
        f"An image's best four-pair loss is {best:.4f}. By how many degrees do z₁ and z₂ differ?",
        angle,
    )


PUZZLES: dict[str, list[Callable[[Random], Puzzle]]] = {  # in the order of a hand-out's questions
    "byol": [gradient, fixed_targets, half_life],
    "simclr": [high_temperature, lowest_loss, pull],
    "ood": [two_members, ece_floor, votes],
    "csghmc": [settled_variance, prior, dial],
    "frechet": [floor_of, shift, two_moments],
    "crosssiam": [path, chance, four_pairs],
}
