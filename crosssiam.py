"""CrossSiam: k-fold cross-validation for BYOL, in which the k networks teach each other.

Split the images into k folds. Network i trains on every fold but i, which validates it.
ParaSiam stops there: k separate BYOLs. In CrossSiam an image of fold l takes its target from
network l, the one network that never trains on it.

P2 (CrossSiam), sections 3.1, 3.2 and 4.3. For an image of fold l, and each network i ≠ l:

    p₁, p₂   = online network i on the two views
    z′₁, z′₂ = target network i (ParaSiam), or target network l (CrossSiam), on the two views
    loss     = −Σₐ Σ_b cos(pₐ, stop-gradient(z′_b))

Online network i has no direct exposure to fold i. But CrossSiam's target i gathers BatchNorm
statistics from fold i, so never evaluate or export a target.

Does fold i leak in all the same? The paper leaves that open. `membership_score` and
`validation_loss` are our tests. course/cross_teaching.py shows when the teaching helps, and why.
"""

import copy
from collections.abc import Iterable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from byol import BYOL, regression_loss

Folds = Sequence[Tensor] | Tensor  # a batch from each fold: a list of k, or one tensor [k, b, ...]


def stratified_folds(labels: Tensor, k: int, generator: torch.Generator | None = None) -> Tensor:
    """A random fold, 0 to k − 1, for each image: [n] -> [n]. Section 4.3.

    The folds' sizes differ by at most one, within every class and in total. A k below 2 or above
    n is a ValueError.
    """
    labels = labels.to_numpy().tolist() if hasattr(labels, "to_numpy") else labels  # for pandas
    labels, n = torch.as_tensor(labels), len(labels)
    if labels.dim() != 1:
        raise ValueError(f"labels must be [n], one class an image, not {list(labels.shape)}")
    if not 2 <= k <= n:
        raise ValueError(f"k must lie between 2 and the number of images, {n}, not {k}")
    shuffled = torch.randperm(n, generator=generator).to(labels.device)
    by_class = shuffled[labels[shuffled].argsort(stable=True)]  # still shuffled within a class
    folds = torch.empty_like(by_class)
    folds[by_class] = torch.arange(n, device=labels.device) % k  # deal them out like cards
    return folds


def four_pair_loss(p1: Tensor, p2: Tensor, z1: Tensor, z2: Tensor) -> Tensor:
    """−Σₐ Σ_b cos(pₐ, z_b), averaged over the batch: four of [N, D] -> [], from −4 to 4.

    No gradient reaches z1 or z2. Unlike BYOL's loss, the sum also pairs each view with itself.
    The paper prints +cos. The minus is only a convention: the predictor's last linear layer could
    absorb the sign, and the encoder would then train in just the same way.
    """
    cosines = [1 - regression_loss(p, z) / 2 for p in (p1, p2) for z in (z1, z2)]  # 4 of [N]
    return -torch.stack(cosines).sum(dim=0).mean()


def all_but(i: int, folds: Folds) -> Tensor:
    """Network i's training batch: k of [b, ...] -> [(k − 1) b, ...].

    P2's section 2.2 misprints this: it trains on fold i, and validates on the others.
    """
    return torch.cat([fold for j, fold in enumerate(folds) if j != i])


class ParaSiam(nn.Module):
    """k networks, each taught by its own target. Section 3.1.

    A view holds its folds apart: x[l] is a batch of b images from fold l. So each network sees
    (k − 1) b images in a step. Minimise `loss`; call `after_step` after each update.
    """

    def __init__(self, networks: Sequence[BYOL]) -> None:
        super().__init__()
        if len(networks) < 2:
            raise ValueError("cross-validation needs at least two networks")
        weights = [w for net in networks for w in net.encoder.parameters() if w.requires_grad]
        if len({w.data_ptr() or id(w) for w in weights}) < len(weights):
            raise ValueError("the networks share weights, and would train on every fold: copy them")
        self.k = len(networks)
        self.networks = list(networks)
        for i, network in enumerate(networks):
            self.add_module(f"network{i}", network)

    @property
    def encoder(self) -> nn.ModuleList:
        """The k online encoders, which are what `csghmc.sample` keeps of this model."""
        return nn.ModuleList(network.encoder for network in self.networks)

    def targets(self, folds: Folds) -> list[Tensor]:
        """z′ for each network's training batch: k of [b, ...] -> k of [(k − 1) b, D]."""
        return [network.target(all_but(i, folds)) for i, network in enumerate(self.networks)]

    def loss(self, x1: Folds, x2: Folds) -> Tensor:
        """The four-pair loss of two views, each k of [b, ...], summed over the k networks.

        Network i's p comes from its method `predict`. Its z′ is entry i of `self.targets`, which
        CrossSiam replaces. A mean would divide each network's learning rate by k. Fold i is dropped
        before network i's forward pass: masked afterwards, it would leak in through BatchNorm.
        """
        self.check_folds(x1, x2)
        z1, z2 = self.targets(x1), self.targets(x2)
        losses = []
        for i, network in enumerate(self.networks):
            p1 = network.predict(all_but(i, x1))  # [(k − 1) b, D]
            p2 = network.predict(all_but(i, x2))
            losses.append(four_pair_loss(p1, p2, z1[i], z2[i]))
        return torch.stack(losses).sum()

    def after_step(self) -> None:
        """Each target follows its own online network."""
        for network in self.networks:
            network.after_step()

    def forward(self, x1: Folds, x2: Folds) -> Tensor:
        """Calling the model gives its loss, as wrappers such as DistributedDataParallel expect."""
        if self.networks[0] is not self.network0:  # a copy that nn.DataParallel has made
            raise ValueError("DataParallel would mix up the folds: use DistributedDataParallel")
        return self.loss(x1, x2)

    def check_folds(self, *views: Folds) -> None:
        """In an ordinary batch the folds are mixed, and a network would train on its own."""
        if any(len(x) != self.k or min(fold.dim() for fold in x) < 2 for x in views):
            raise ValueError(
                f"this model needs views of {self.k} folds: pass folds= to two_views. Or draw a "
                "batch from each fold, augment each by itself, and make each view a list of those"
            )


class CrossSiam(ParaSiam):
    """ParaSiam with one change: whose target an image gets. Section 3.2."""

    def targets(self, folds: Folds) -> list[Tensor]:
        """Target l encodes fold l alone, and the other networks learn from that.

        The shapes and the order of rows are ParaSiam's: k of [b, ...] -> k of [(k − 1) b, D].
        """
        z = [network.target(fold) for network, fold in zip(self.networks, folds, strict=True)]
        return [all_but(i, z) for i in range(self.k)]


@torch.no_grad()
def membership_score(network: nn.Module, pairs: Iterable[tuple[Tensor, Tensor]]) -> Tensor:
    """How well the views of each image agree: pairs of [N, ...] -> [N], from −1 to 1.

    Training pulls an image's views together, so a high score suggests that the network learned
    from that image. `network` is an online encoder with its projector. Row i of every view
    comes from image i, and the score is the mean over the pairs of the projections' cosine.
    """
    network = copy.deepcopy(network).eval()  # so that no image's score depends on its batch
    cosines = [F.cosine_similarity(in_parts(network, a), in_parts(network, b)) for a, b in pairs]
    return torch.stack(cosines).mean(dim=0)


@torch.no_grad()
def validation_loss(
    network: BYOL, pairs: Iterable[tuple[Tensor, Tensor]], teacher: BYOL | None = None
) -> float:
    """One network's four-pair loss on images that it does not learn from now: pairs of [N, ...].

    Its own online network stands in for the targets, so that no other network's knowledge counts.
    But if CrossSiam's networks did not start alike, each can predict only the others: then pass one
    of those as its `teacher`. Both are left as they were.
    """
    network = copy.deepcopy(network).eval()  # so that no image's loss depends on its batch
    teacher = copy.deepcopy(teacher or network).eval()
    guess = nn.Sequential(network.encoder, network.projector, network.predictor)
    answer = nn.Sequential(teacher.encoder, teacher.projector)
    total, count = 0.0, 0
    for x1, x2 in pairs:
        p1, p2 = in_parts(guess, x1), in_parts(guess, x2)
        z1, z2 = in_parts(answer, x1), in_parts(answer, x2)
        total += len(x1) * four_pair_loss(p1, p2, z1, z2).item()
        count += len(x1)
    return total / count


def in_parts(network: nn.Module, x: Tensor) -> Tensor:
    """network(x) in eval mode. A whole fold at once would be slow, and might not fit in memory."""
    return torch.cat([network(part) for part in x.split(256)])


def who_teaches(method: type[ParaSiam], k: int) -> list[list[list[int]]]:
    """For each network, the pairs (fold, target) that it learns from.

    An "image" is just its fold's number, and each target appends its own number to what it sees.
    """
    networks = [BYOL(nn.Identity(), nn.Identity(), nn.Identity()) for _ in range(k)]
    for i, network in enumerate(networks):
        network.target.append(nn.ConstantPad1d((0, 1), value=i))
    folds = [torch.tensor([[fold]]) for fold in range(k)]
    return [z.tolist() for z in method(networks).targets(folds)]


def demo() -> None:
    """Deal nine images into three folds, and trace each fold through both methods."""
    import matplotlib.pyplot as plt

    labels = torch.tensor([0, 0, 0, 1, 1, 1, 1, 1, 1])
    folds = stratified_folds(labels, 3, torch.Generator().manual_seed(0))
    print(f"The labels {labels.tolist()} are dealt into the folds {folds.tolist()}.")
    _, axes = plt.subplots(1, 2, figsize=(9, 4))
    for ax, method in zip(axes, (ParaSiam, CrossSiam), strict=True):
        for i, pairs in enumerate(who_teaches(method, 3)):
            lessons = [f"fold {fold} from target {teacher}" for fold, teacher in pairs]
            print(f"{method.__name__}'s network {i} learns {' and '.join(lessons)}")
            ax.text(i, i, "held out", ha="center")
            for fold, teacher in pairs:
                ax.barh(i, 0.94, 0.94, fold - 0.47, color=f"C{teacher}", alpha=0.4)
                ax.text(fold, i, f"taught by\ntarget {teacher}", ha="center", va="center")
        ax.set(title=method.__name__, xlabel="fold", ylabel="network", ylim=(2.5, -0.5))
        ax.set(xticks=range(3), yticks=range(3))
    plt.savefig("crosssiam_demo.png")
    print("A teacher has a row in ParaSiam, and a column in CrossSiam. See crosssiam_demo.png.")


if __name__ == "__main__":
    demo()
