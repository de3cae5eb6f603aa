"""CrossSiam: k-fold cross-validation for BYOL, in which the k networks teach each other.

Split the images into k folds. Network i trains on every fold but i, which validates it.
ParaSiam stops there: k separate BYOLs. In CrossSiam an image of fold l takes its target from
network l, the one network that never trains on it.

P2 (CrossSiam), sections 3.1, 3.2 and 4.3. For an image of fold l, and each network i ≠ l:

    p₁, p₂   = online network i on the two views
    z′₁, z′₂ = target network i (ParaSiam), or target network l (CrossSiam), on the two views
    loss     = −Σₐ Σ_b cos(pₐ, stop-gradient(z′_b))

Online network i has no direct exposure to fold i. That is less than "no leakage": its teachers
trained on fold i. And CrossSiam's target i gathers BatchNorm statistics from fold i, so never
evaluate or export a target.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from byol import BYOL, regression_loss


def stratified_folds(labels: Tensor, k: int, generator: torch.Generator | None = None) -> Tensor:
    """A random fold, 0 to k − 1, for each image: [n] -> [n]. Section 4.3.

    The folds' sizes differ by at most one, within every class and in total. A k below 2 or above
    n is a ValueError.
    """
    n = len(labels)
    if not 2 <= k <= n:
        raise ValueError(f"k must lie between 2 and the number of images, {n}, not {k}")
    shuffled = torch.randperm(n, generator=generator).to(labels.device)
    by_class = shuffled[labels[shuffled].argsort(stable=True)]
    folds = torch.empty_like(by_class)
    folds[by_class] = torch.arange(n, device=labels.device) % k  # deal them out like cards
    return folds


def four_pair_loss(p1: Tensor, p2: Tensor, z1: Tensor, z2: Tensor) -> Tensor:
    """−Σₐ Σ_b cos(pₐ, z_b), averaged over the batch: four of [N, D] -> [], from −4 to 4.

    No gradient reaches z1 or z2. The paper prints +cos; minimising that would drive the views
    apart. Unlike BYOL's loss, the sum also pairs each view with itself.
    """
    cosines = [1 - regression_loss(p, z) / 2 for p in (p1, p2) for z in (z1, z2)]
    return -torch.stack(cosines).sum(dim=0).mean()


def all_but(i: int, folds: Sequence[Tensor]) -> Tensor:
    """Network i's training batch: k of [b, ...] -> [(k − 1) b, ...].

    Section 2.2 trains on one fold and validates on the rest; everything else says the reverse.
    """
    return torch.cat([fold for j, fold in enumerate(folds) if j != i])


class ParaSiam(nn.Module):
    """k networks, each taught by its own target. Section 3.1.

    A batch holds b images of fold 0, then b of fold 1, and so on, so each network sees
    (k − 1) b of them. Minimise `loss`; call `after_step` after each update.
    """

    def __init__(self, networks: Sequence[BYOL]) -> None:
        super().__init__()
        if len(networks) < 2:
            raise ValueError("cross-validation needs at least two networks")
        self.k = len(networks)
        self.networks = list(networks)
        for i, network in enumerate(networks):
            self.add_module(f"network{i}", network)

    def targets(self, folds: Sequence[Tensor]) -> list[Tensor]:
        """z′ for each network's training batch: k of [b, ...] -> k of [(k − 1) b, D]."""
        return [network.target(all_but(i, folds)) for i, network in enumerate(self.networks)]

    def loss(self, x1: Tensor, x2: Tensor) -> Tensor:
        """The four-pair loss of two views, each [k b, ...], summed over the k networks.

        z′ comes from `self.targets`, which CrossSiam replaces. A mean would divide each network's
        learning rate by k. Fold i is dropped before network i's forward pass: masked afterwards,
        it would still leak in through BatchNorm.
        """
        if len(x1) % self.k:
            raise ValueError(f"a batch of {len(x1)} images is not {self.k} equal folds")
        folds1, folds2 = x1.chunk(self.k), x2.chunk(self.k)
        z1, z2 = self.targets(folds1), self.targets(folds2)
        losses = []
        for i, network in enumerate(self.networks):
            p1, p2 = network.predict(all_but(i, folds1)), network.predict(all_but(i, folds2))
            losses.append(four_pair_loss(p1, p2, z1[i], z2[i]))
        return torch.stack(losses).sum()

    def after_step(self) -> None:
        """Each target follows its own online network."""
        for network in self.networks:
            network.after_step()


class CrossSiam(ParaSiam):
    """ParaSiam with one change: whose target an image gets. Section 3.2."""

    def targets(self, folds: Sequence[Tensor]) -> list[Tensor]:
        """Target l encodes fold l alone, and the other networks learn from that.

        The shapes and the order of rows are ParaSiam's: k of [b, ...] -> k of [(k − 1) b, D].
        """
        z = [network.target(fold) for network, fold in zip(self.networks, folds, strict=True)]
        return [all_but(i, z) for i in range(self.k)]


def demo() -> None:
    """Trace one image of each fold through both methods, with targets that sign their output."""
    k, labels = 3, torch.tensor([0, 0, 0, 1, 1, 1, 1, 1, 1])
    print("labels:", labels.tolist())
    print("folds: ", stratified_folds(labels, k, torch.Generator().manual_seed(0)).tolist())
    networks = [BYOL(nn.Identity(), nn.Identity(), nn.Identity()) for _ in range(k)]
    for i, network in enumerate(networks):
        network.target.append(nn.ConstantPad1d((0, 1), i))  # appends its own number, i
    batch = torch.arange(k).view(k, 1).chunk(k)  # an "image" is just its fold's number
    for method in (ParaSiam, CrossSiam):
        print(f"\n{method.__name__}")
        for i, z in enumerate(method(networks).targets(batch)):
            lessons = [f"fold {fold} from target {teacher}" for fold, teacher in z.tolist()]
            print(f"  network {i} learns {' and '.join(lessons)}")
    print("\nNetwork i never trains on fold i. In CrossSiam, its target teaches that fold.")


if __name__ == "__main__":
    demo()
