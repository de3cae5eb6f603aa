"""BYOL: learn a representation by predicting one view of an image from another.

Two networks see two augmented views of each image. The online network θ (encoder φ,
projector g, predictor f) must predict what the target network ξ makes of the other view.
No gradient reaches ξ: it follows θ as a moving average. With no negative pairs, all images could
collapse onto one point. The predictor, the stopped gradient and the moving average are meant to
prevent that. `python course/experiments.py byol` tests which of them are needed.

P1 (Bayesian self-supervised learning), section 3.1, Eq. 6, and lines 5-7 and 17 of
Algorithm 1, which the comments below cite. For image i, yᵢ₁ = g(φ(view 1)) is the online
projection. The paper numbers the target y′ᵢ₁ after the prediction that it is compared with, so it
is the projection of view 2. For yᵢ₂ and y′ᵢ₂ the views swap. A bar means "scaled to unit length":

    lᵢ(θ) = ‖f̄(yᵢ₁) − ȳ′ᵢ₁‖² + ‖f̄(yᵢ₂) − ȳ′ᵢ₂‖²          ξ ← τ ξ + (1 − τ) θ

In the code, p is the prediction f(y), and z is the target y′.
"""

import copy

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def regression_loss(p: Tensor, z: Tensor) -> Tensor:
    """‖p̄ − z̄‖² = 2 − 2 cos(p, z) for each row: [N, D], [N, D] -> [N].

    No gradient reaches the target z. Half-precision rows are compared in float32, and a row of
    zeros gives a finite loss.
    """
    if max(p.dim(), z.dim()) > 2:  # the cosine could quietly run along the wrong axis
        raise ValueError(f"expected rows [N, D], not {list(p.shape)} and {list(z.shape)}")
    dtype = torch.promote_types(p.dtype, torch.float32)
    p = F.normalize(p.to(dtype), dim=-1)
    z = F.normalize(z.detach().to(dtype), dim=-1)  # the stop-gradient of Fig. 1
    return 2 - 2 * (p * z).sum(dim=-1)


@torch.no_grad()
def ema_update(target: nn.Module, online: nn.Module, tau: float) -> None:
    """ξ ← τ ξ + (1 − τ) θ for every parameter, in place.

    BatchNorm's running statistics are not parameters: the target gathers its own.
    """
    for xi, theta in zip(target.parameters(), online.parameters(), strict=True):
        if xi.element_size() < 4:
            raise ValueError(f"{xi.dtype} rounds the target's step away: keep weights in float32")
        xi.lerp_(theta, 1 - tau)  # line 17, as ξ + (1 − τ)(θ − ξ)


class BYOL(nn.Module):
    """An online network and its target. Minimise `loss`; call `after_step` after each update."""

    def __init__(
        self, encoder: nn.Module, projector: nn.Module, predictor: nn.Module, tau: float = 0.996
    ) -> None:
        super().__init__()
        if not 0 <= tau <= 1:
            raise ValueError(f"tau must lie between 0 and 1, not {tau}")
        self.encoder = encoder  # φ
        self.projector = projector  # g
        self.predictor = predictor  # f
        self.tau = tau
        self.target = copy.deepcopy(nn.Sequential(encoder, projector))  # ξ starts as a copy of θ
        self.target.requires_grad_(False)

    def predict(self, x: Tensor) -> Tensor:
        """f(g(φ(x))), the online network's guess at the target's output: [N, ...] -> [N, D]."""
        return self.predictor(self.projector(self.encoder(x)))

    def loss(self, x1: Tensor, x2: Tensor) -> Tensor:
        """Eq. 6, averaged over a batch. Row i of x1 and of x2 are two views of image i."""
        p1, p2 = self.predict(x1), self.predict(x2)  # line 5
        z1, z2 = self.target(x2), self.target(x1)  # line 6: the views swap
        return (regression_loss(p1, z1) + regression_loss(p2, z2)).mean()  # line 7

    def after_step(self) -> None:
        """Move the target a little towards the online encoder and projector."""
        ema_update(self.target, nn.Sequential(self.encoder, self.projector), self.tau)

    @property
    def paired_layers(self) -> list[tuple[nn.Module, nn.Module]]:
        """Each layer of the target with its online layer, so that both can be frozen together."""
        online = nn.Sequential(self.encoder, self.projector)
        return list(zip(self.target.modules(), online.modules(), strict=False))

    def forward(self, x1: Tensor, x2: Tensor) -> Tensor:
        """Calling the model gives its loss, as wrappers such as DistributedDataParallel expect."""
        return self.loss(x1, x2)


def spread_during_training(full_byol: bool) -> list[float]:
    """Train on noisy points. A spread of 1 covers the sphere, and a spread of 0 is one point."""

    def mlp() -> nn.Module:
        return nn.Sequential(nn.Linear(16, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 16))

    torch.manual_seed(0)
    x = torch.randn(256, 16)
    model = BYOL(mlp(), mlp(), mlp(), tau=0.99)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    spreads = []
    for _ in range(500):
        x1 = x + 0.3 * torch.randn_like(x)  # a "view" is the point with some noise
        x2 = x + 0.3 * torch.randn_like(x)
        y1 = F.normalize(model.projector(model.encoder(x1)))
        y2 = F.normalize(model.projector(model.encoder(x2)))
        naive_loss = 2 * (y1 - y2).square().sum(dim=1).mean()  # just pull the two together
        loss = model.loss(x1, x2) if full_byol else naive_loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        model.after_step()
        spreads.append(y1.std(dim=0).norm().item())
    return spreads


def demo() -> None:
    """Without the stop-gradient and the predictor, the representation collapses."""
    import matplotlib.pyplot as plt

    for name, full_byol in ("BYOL", True), ("no stop-gradient, no predictor", False):
        spreads = spread_during_training(full_byol)
        print(f"{name:>30}: spread {spreads[-1]:.3f}")
        plt.plot(spreads, label=name)
    plt.gca().set(xlabel="step", ylabel="spread of the projections", ylim=(0, 1.05))
    plt.legend()
    plt.savefig("byol_demo.png")
    print("The easiest way to make views agree is one output for every input. See byol_demo.png.")


if __name__ == "__main__":
    demo()
