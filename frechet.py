"""The Fréchet distance (FD): how far apart two clouds of embeddings lie.

Fit a Gaussian to each cloud, and measure the squared 2-Wasserstein distance between the two.
P2 (CrossSiam), section 4.2, Eq. 2, uses it to ask whether validation images leaked:

    FD(X, Y) = ‖μx − μy‖² + Tr(Σx + Σy − 2 (Σx Σy)^½)

Two finite samples of one distribution are not at distance 0, but at about c (1/n₁ + 1/n₂).
So a distance says little until it is set beside that noise floor.

All of it runs in float64: the result is a small difference of large traces.
"""

import torch
from torch import Tensor


def sqrtm_psd(a: Tensor) -> Tensor:
    """The symmetric root of a positive semi-definite matrix, singular or not: [D, D] -> [D, D].

    The result has the dtype and the device of `a`.
    """
    a = torch.as_tensor(a)
    if not a.is_floating_point():
        raise ValueError(f"the root of a matrix needs a floating-point type, not {a.dtype}")
    values, vectors = torch.linalg.eigh((a.cpu() if a.is_mps else a).double())  # a = V Λ Vᵀ
    slack = max(torch.finfo(a.dtype).eps ** 0.5, 1e-6) * values.abs().max().item() + 1e-10
    if (a - a.T).abs().max() > slack or values.min() < -slack:
        raise ValueError("this matrix is not symmetric and positive semi-definite")
    roots = values.clamp(min=0).sqrt()  # rounding can leave a zero slightly negative
    return ((vectors * roots) @ vectors.T).to(a)  # V Λ^½ Vᵀ


def frechet_distance(x: Tensor, y: Tensor) -> float:
    """Eq. 2 for [n₁, D] and [n₂, D], with rows as samples and unbiased covariances.

    It is never negative. D may be 1; a set of fewer than two rows is a ValueError.
    """
    x, y = as_float64(x, y)
    if x.dim() != 2 or x.shape[1:] != y.shape[1:] or min(len(x), len(y)) < 2:
        raise ValueError("FD needs two sets of at least two rows each, of one width")
    sigma_x, sigma_y = torch.atleast_2d(x.T.cov(), y.T.cov())  # [D, D]
    # Σx Σy is not symmetric. Σx^½ Σy Σx^½ is, and has the same eigenvalues, so the same trace.
    root_x = sqrtm_psd(sigma_x)
    cross = sqrtm_psd(root_x @ sigma_y @ root_x)
    between_means = (x.mean(dim=0) - y.mean(dim=0)).square().sum()
    # The paper prints +2, which would put a set at 4 Tr Σ from itself.
    between_covariances = (sigma_x + sigma_y - 2 * cross).trace()
    return max((between_means + between_covariances).item(), 0.0)


def noise_floor(
    x: Tensor, y: Tensor, draws: int = 3, generator: torch.Generator | None = None
) -> float:
    """The FD that chance alone gives sets of these two sizes.

    Pool the rows, deal them out at random into sets as large as x and y, and average the FD
    over `draws` deals.
    """
    pooled = torch.cat(as_float64(x, y))
    total = 0.0
    for _ in range(draws):
        order = torch.randperm(len(pooled), generator=generator)
        total += frechet_distance(pooled[order[: len(x)]], pooled[order[len(x) :]])
    return total / draws


def as_float64(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Two tensors or arrays in float64, where x lies. An Apple GPU has no float64."""
    x, y = (z.to_numpy(copy=True) if hasattr(z, "to_numpy") else z for z in (x, y))  # for pandas
    x, y = torch.as_tensor(x).detach(), torch.as_tensor(y).detach()
    device = torch.device("cpu") if x.is_mps else x.device
    return x.to(device).double(), y.to(device).double()


def distance_by_chance(n: int) -> float:
    """The mean FD between two samples of n points from one Gaussian. The true distance is 0."""
    pairs = torch.randn(20, 2, n, 16)
    return sum(frechet_distance(x, y) for x, y in pairs) / len(pairs)


def demo() -> None:
    """The measured distance between two samples of one distribution is c / n."""
    import matplotlib.pyplot as plt

    torch.manual_seed(0)
    sizes = [50, 200, 800, 3200, 12800]
    distances = [distance_by_chance(n) for n in sizes]
    for n, distance in zip(sizes, distances, strict=True):
        print(f"n = {n:>5}: FD {distance:.4f}, n * FD {n * distance:.0f}")
    c = sizes[-1] * distances[-1]
    plt.loglog(sizes, distances, "o", label="measured")
    plt.loglog(sizes, [c / n for n in sizes], label="c / n")
    plt.gca().set(xlabel="n, the size of each sample", ylabel="Fréchet distance")
    plt.legend()
    plt.savefig("frechet_demo.png")
    print("A smaller FD can mean nothing more than a larger set. See frechet_demo.png.")


if __name__ == "__main__":
    demo()
