"""SimCLR: learn a representation by picking each view's partner out of the batch.

N images give 2N views. Each view in turn is the anchor i, the other view of its image is the
positive j, and the other 2N − 2 views are negatives. NT-Xent is the cross-entropy of choosing
j, with cosine similarities s over a temperature t as the logits:

    lᵢ = −log( exp(sᵢⱼ / t) / Σ exp(sᵢₖ / t) ),   the sum over all k ≠ i

P1 (Bayesian self-supervised learning), appendix D.3; P2 (CrossSiam), Eq. 1.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def nt_xent(z1: Tensor, z2: Tensor, temperature: float = 0.1) -> Tensor:
    """The mean of lᵢ over the 2N anchors: [N, D], [N, D] -> [].

    Row i of z1 and of z2 come from image i. Half-precision rows are compared in float32. The
    result is finite at low temperatures, and for a row of zeros.
    """
    if z1.dim() != 2 or z1.shape != z2.shape:
        raise ValueError(f"expected two of [N, D], not {list(z1.shape)} and {list(z2.shape)}")
    n = len(z1)
    z = torch.cat([z1, z2])  # [2N, D]
    z = F.normalize(z.to(torch.promote_types(z.dtype, torch.float32)), dim=1)
    # P2's Eq. 1 has no temperature and leaves the positive out of the sum. This is the
    # standard form, which P1 uses: only with the positive is the fraction a probability.
    with torch.autocast("cpu" if z.is_meta else z.device.type, enabled=False):
        logits = z @ z.T / temperature  # [2N, 2N]
    itself = torch.eye(2 * n, dtype=torch.bool, device=z.device)
    logits = logits.masked_fill(itself, -torch.inf)  # k ≠ i
    # The positive of row i is j = i ± N, so the positives lie on two diagonals.
    positive = torch.cat([logits.diagonal(n), logits.diagonal(-n)])  # [2N]
    losses = logits.logsumexp(dim=1) - positive  # lᵢ = log Σ exp(sᵢₖ / t) − sᵢⱼ / t
    return losses.mean()


class SimCLR(nn.Module):
    """One network for both views. Minimise `loss`."""

    def __init__(self, encoder: nn.Module, projector: nn.Module, temperature: float = 0.1) -> None:
        super().__init__()
        if not temperature > 0:
            raise ValueError(f"temperature must be above 0, not {temperature}")
        self.encoder = encoder
        self.projector = projector
        self.temperature = temperature

    def loss(self, x1: Tensor, x2: Tensor) -> Tensor:
        """NT-Xent of the two views' projections. Gradients flow through both."""
        z1 = self.projector(self.encoder(x1))
        z2 = self.projector(self.encoder(x2))
        return nt_xent(z1, z2, self.temperature)

    def after_step(self) -> None:
        """Nothing: SimCLR has no target to move."""

    def forward(self, x1: Tensor, x2: Tensor) -> Tensor:
        """Calling the model gives its loss, as wrappers such as DistributedDataParallel expect."""
        return self.loss(x1, x2)


def push_on_negatives(t: float) -> tuple[Tensor, Tensor]:
    """An anchor's 200 negatives, the nearest first: their similarity, and share of the gradient."""
    torch.manual_seed(0)
    z = F.normalize(torch.randn(201, 16), dim=1)
    anchor, negatives = z[0], z[1:]
    similarity = (negatives @ anchor).sort(descending=True).values
    return similarity, (similarity / t).softmax(dim=0)  # ∂lᵢ/∂sᵢₖ ∝ exp(sᵢₖ / t)


def demo() -> None:
    """The lower the temperature is, the more the nearest negatives are pushed."""
    import matplotlib.pyplot as plt

    for t in (1.0, 0.5, 0.1, 0.05):
        similarity, share = push_on_negatives(t)
        print(f"t = {t:<4}: the hardest 10 of 200 get {share[:10].sum():.0%} of the push")
        plt.semilogy(similarity, share, ".", label=f"t = {t}")
    plt.gca().set(xlabel="similarity to the anchor", ylabel="share of the gradient")
    plt.legend()
    plt.savefig("simclr_demo.png")
    print("A low temperature spends the gradient on the hard negatives. See simclr_demo.png.")


if __name__ == "__main__":
    demo()
