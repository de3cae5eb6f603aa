"""From saved encoders to logits: fine-tuning, the linear probe, and prediction."""

import copy
import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..augment import Augmenter
from ..data.images import Images, split_by_class
from ..device import Shelf, Stepper, autocast_dtype
from ..errors import UserError
from ..networks import Encoder, build_encoder
from ..progress import progress
from .specs import Finetuning, Logits, Member, Probe, seed_for
from .store import Payload
from .training import (
    Lab,
    batches,
    check_health,
    epoch_shape,
    generator_for,
    restore,
    training_state,
)

COLLAPSED = 0.02  # of a healthy spread


def saved_encoder(lab: Lab, member: Member) -> Encoder:
    encoder = build_encoder(member.run.encoder, member.run.widths)
    encoder.load_state_dict(lab.store.load_encoder(member))
    return encoder.place(lab.device)


@torch.no_grad()
def apply(model: nn.Module, pixels: Tensor, device: torch.device) -> Tensor:
    """The model's outputs in eval mode, one row an image, on the device."""
    model.eval()
    prepare = Augmenter(pixels.shape[1], device)
    chunks = pixels.split(max(1, 256 * 32**2 // pixels.shape[1] ** 2))
    shown = progress(chunks, "encoding images", len(chunks))
    return torch.cat([model(prepare.plain(chunk.to(device))) for chunk in shown])


def embed(lab: Lab, member: Member, pixels: Tensor) -> Tensor:
    """A saved online encoder's features, on the CPU: [N, S, S, 3] -> [N, D]."""
    return apply(saved_encoder(lab, member), pixels, lab.device).cpu()


def spread(features: Tensor) -> float:
    """√d times the deviation of a coordinate of the unit vectors: at most 1, and 0 if collapsed."""
    return F.normalize(features, dim=1).std(dim=0).norm().item()


def cosine(step: int, steps: int) -> float:
    return (1 + math.cos(math.pi * step / steps)) / 2


def labelled_subset(labels: Tensor, spec: Finetuning) -> tuple[Tensor, Tensor]:
    """Which images train, and which validate. Only the seed and the shares decide."""
    seed = spec.member.run.seed
    chosen, _ = split_by_class(labels, spec.labels, generator_for("labels", seed))
    fit, held = split_by_class(labels[chosen], 1 - spec.holdout, generator_for("holdout", seed))
    return chosen[fit], chosen[held]


class Finetuner:
    """P1, appendix C.2: SGD with Nesterov momentum on the whole network, with no augmentation.

    All members of one seed get the same new head and the same batches, so an ensemble's members
    differ through their encoders alone.
    """

    def __init__(
        self, spec: Finetuning, encoder: Encoder, train: Images, device: torch.device
    ) -> None:
        self.spec, self.device, self.seed = spec, device, spec.member.run.seed
        self.fit, self.held = labelled_subset(train.y, spec)
        self.shelf, self.y = Shelf(train.pixels[self.fit], device), train.y[self.fit]
        self.prepare = Augmenter(train.pixels.shape[1], device)
        self.steps, self.size = epoch_shape(len(self.fit), spec.batch_size, spec.min_steps)
        torch.manual_seed(seed_for("head", self.seed))
        encoder.precision = autocast_dtype(device, spec.precision)
        self.model = nn.Sequential(encoder, nn.Linear(encoder.width, spec.classes).to(device))
        optimizer = torch.optim.SGD(self.model.parameters(), spec.lr, 0.9, nesterov=True)
        self.stepper = Stepper(optimizer, device, encoder.precision)

    def epoch(self, epoch: int) -> Tensor:
        """Train for an epoch, and return its steps' losses, still on the device."""
        spec, losses = self.spec, []
        order = batches(
            len(self.fit), self.steps, self.size, generator_for("fit", self.seed, epoch)
        )
        pairs = zip(order.to(self.shelf.home), self.y[order].to(self.device), strict=True)
        self.model.train()
        for step, (index, y) in enumerate(pairs, epoch * self.steps):
            decay = cosine(step, spec.epochs * self.steps) if spec.schedule == "cosine" else 1
            self.stepper.optimizer.param_groups[0]["lr"] = spec.lr * decay
            loss = F.cross_entropy(self.model(self.prepare.plain(self.shelf[index])), y)
            self.stepper(loss)
            losses.append(loss.detach())
        return torch.stack(losses)


def finetune(lab: Lab, spec: Finetuning, name: str, train: Images) -> None:
    """Store the classifier of the epoch with the best validation loss, or with none, the last."""
    name = f"fine-tuning {name}"

    def compute() -> Payload:
        tuner = Finetuner(spec, saved_encoder(lab, spec.member), train, lab.device)
        model, held = tuner.model, tuner.held
        best: Payload = {"loss": math.inf}
        start = 0
        if saved := lab.store.resume(spec):
            restore(model, tuner.stepper, saved)
            best, start = saved["best"], saved["epochs"]
        for epoch in progress(range(start, spec.epochs), name, spec.epochs, start):
            check_health(name, tuner.epoch(epoch).cpu(), model, epoch * tuner.steps)
            loss = 0.0
            if len(held):
                logits = apply(model, train.pixels[held], lab.device).cpu()
                loss = F.cross_entropy(logits, train.y[held]).nan_to_num(1e30).item()
            if loss <= best["loss"]:
                best = {"loss": loss, "epoch": epoch, "model": copy.deepcopy(model.state_dict())}
            progress_so_far = {"best": best, "epochs": epoch + 1}
            lab.store.checkpoint(spec, training_state(model, tuner.stepper) | progress_so_far)
        return best

    lab.store.once(spec, compute)


def fit_head(x: Tensor, y: Tensor, spec: Probe) -> dict[str, Tensor]:
    """Logistic regression by SGD with momentum and a cosine decay: P2, Table 8.

    The features are computed once, and standardised in place; that is folded into the result.
    """
    mean, scale = torch.zeros(x.shape[1]), torch.ones(x.shape[1])
    if spec.standardise:
        mean, scale = x.mean(dim=0), x.std(dim=0)
        scale = scale + 0.01 * scale.mean() + 1e-8  # or a nearly dead feature would be blown up
        x = x.sub_(mean).div_(scale)
    weight = torch.zeros(spec.classes, x.shape[1], requires_grad=True)
    bias = torch.zeros(spec.classes, requires_grad=True)
    optimizer = torch.optim.SGD([weight, bias], spec.lr, momentum=0.9)
    steps, size = epoch_shape(len(x), spec.batch_size, spec.min_steps)
    random = generator_for("probe", spec.member.run.seed)
    for epoch in progress(range(spec.epochs), "linear probe", spec.epochs):
        for step, index in enumerate(batches(len(x), steps, size, random), epoch * steps):
            optimizer.param_groups[0]["lr"] = spec.lr * cosine(step, spec.epochs * steps)
            optimizer.zero_grad()
            F.cross_entropy(F.linear(x[index], weight, bias), y[index]).backward()
            optimizer.step()
        if not weight.isfinite().all():
            raise UserError(f"a linear probe diverged by step {step + 1}. Lower --probe-lr.")
    folded = weight.detach() / scale
    return {"weight": folded, "bias": bias.detach() - folded @ mean}


def probe(lab: Lab, spec: Probe, train: Images, allowed: Tensor | None = None) -> float:
    """Store a linear head for a frozen member, fitted to the `allowed` images, or to all.

    Returns the spread of its features.
    """

    def compute() -> Payload:
        features, y = embed(lab, spec.member, train.pixels), train.y
        if allowed is not None:
            features, y = features[allowed], y[allowed]
        return {"spread": spread(features), "head": fit_head(features, y, spec)}

    return lab.store.once(spec, compute)["spread"]


def predict(lab: Lab, spec: Finetuning | Probe, images: Images) -> Tensor:
    """A stored classifier's logits, in float64 on the CPU: [N, C]. They are saved once."""

    def compute() -> Payload:
        stored, encoder = lab.store.load(lab.store.path(spec)), saved_encoder(lab, spec.member)
        model = nn.Sequential(encoder, nn.Linear(encoder.width, spec.classes).to(lab.device))
        if isinstance(spec, Probe):
            model[1].load_state_dict(stored["head"])
        else:
            model.load_state_dict(stored["model"])
        logits = apply(model, images.pixels, lab.device).cpu()
        if not logits.isfinite().all():
            raise UserError(
                f"the classifier on {lab.store.encoder_path(spec.member)} has diverged: its "
                f"outputs for {images.name} are not finite. Lower the learning rates."
            )
        return {"logits": logits}

    return lab.store.once(Logits(spec, images.key), compute)["logits"].double()
