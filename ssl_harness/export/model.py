"""model.pt: a run's ensemble, with all that it needs to classify new images."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from itertools import pairwise
from math import inf, prod
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import ood

from ..augment import MEAN, STD
from ..data.batches import BATCH, Batch, batches_of
from ..device import device_of
from ..errors import UserError, blamed_on
from ..files import read_tensors
from ..inputs import as_pixels
from ..networks import LARGEST_IMAGE, build_encoder, copy_to, new_classifier, with_linear_head
from ..prediction import embed, predict
from ..randomness import generator_for, seeded

KIND, FORMAT = "bayesiam model", 3


def summary_of(features: Tensor) -> list[dict[str, Tensor]]:
    """Two Gaussians, of the features and of their directions. They hold no image's own features.

    Each keeps one main axis for every 20 images, and one variance for all the other axes. A full
    covariance of few images would span just those, and so give them distances.
    """
    features = features.cpu()
    return [_gaussian_of(features), _gaussian_of(F.normalize(features))]


def _gaussian_of(z: Tensor) -> dict[str, Tensor]:
    (n, width), mean = z.shape, z.mean(dim=0)
    centred, rank = z - mean, min(n // 20, 64, width // 2)
    with seeded(z.device, "axes"):  # it finds the main axes by trying random ones
        _, lengths, axes = torch.svd_lowrank(centred, q=min(rank + 32, n, width), niter=4)
    axes, variance = axes[:, :rank].T.contiguous(), lengths.square() / n
    across = centred - centred @ axes.T @ axes
    rest = across.square().sum() / n / (width - rank)
    rest = rest.maximum(1e-6 * variance[0]) + 1e-20
    return {"mean": mean, "axes": axes, "variance": variance[:rank].maximum(rest), "rest": rest}


def distance(features: Tensor, known: Any) -> Tensor:
    """The larger Mahalanobis distance from a summary, or the kNN distance from known features."""
    if isinstance(known, Tensor):
        return ood.knn_distance(features, known)
    squares = []
    for z, gaussian in zip((features, F.normalize(features)), known, strict=True):
        centred = z - gaussian["mean"]
        along = centred @ gaussian["axes"].T
        across = centred - along @ gaussian["axes"]
        inside = (along.square() / gaussian["variance"]).sum(dim=1)
        squares.append(inside + across.square().sum(dim=1) / gaussian["rest"])
    return torch.maximum(*squares).sqrt()


@dataclass(frozen=True)
class Predictions:
    """One entry for each image that could be read."""

    files: list[str]
    prediction: list[str]  # the likeliest class
    log_probs: Tensor  # [N, C], in the order of the model's `classes`
    entropy: Tensor  # [N]
    information: Tensor  # [N], the mutual information
    unfamiliar: Tensor  # [N]: is the score that the model's `unfamiliar` names above its threshold?
    distance: Tensor | None = None  # [N], from the training images; NaN with a file of format 1


@dataclass(frozen=True)
class Model:
    members: list[nn.Sequential]  # each an encoder and a linear head
    classes: list[str]
    image_size: int
    unfamiliar: dict[str, Any]  # the threshold, and what it marks: see familiar.py
    method: str
    known: Sequence[Any] = ()  # each member's summary; in format 2 its features, and in 1 nothing
    values: Sequence[Any] = ()  # each class's label in the .npz that it was trained on, if any

    @property
    def judges(self) -> bool:
        """Did its run have enough test images to fix a threshold? If not, it marks nothing."""
        return self.unfamiliar["threshold"] < inf

    def predict(self, images: Any) -> Predictions:
        """`images` is an array, PIL images, or the path of an image, folder, .zip or .npz."""
        parts = []
        for batch in self.batches(images):
            for cause in (*batch.skipped, *batch.others):
                warnings.warn(f"skipped: {cause}", stacklevel=2)
            parts += [self.answer(batch)[0]] if batch.files else []
        if not parts:
            raise UserError(f"{images} holds no image that can be read.")
        columns = ([getattr(part, entry.name) for part in parts] for entry in fields(Predictions))
        joined: Any = (torch.cat(c) if torch.is_tensor(c[0]) else sum(c, []) for c in columns)
        return Predictions(*joined)

    def batches(self, images: Any) -> Iterator[Batch]:
        if isinstance(images, str | Path):
            path = Path(images).expanduser()
            yield from batches_of(path, self.image_size, self.classes, self.values)
            return
        x = as_pixels(images, self.image_size).cpu()
        for index in torch.arange(len(x)).split(BATCH):
            blank = [""] * len(index)
            yield Batch(x[index], [f"[{i}]" for i in index.tolist()], blank, blank, [])

    @torch.no_grad()
    def answer(self, batch: Batch) -> tuple[Predictions, Tensor]:
        """With the predictions come the members' features: [n, S, D]."""
        features = [embed(member[0], batch.pixels) for member in self.members]
        pairs = zip(self.members, features, strict=True)
        logits = torch.stack([m[1](z.to(device_of(m))).cpu() for m, z in pairs]).double()
        log_probs = ood.marginalize(logits)
        entropy, information = ood.entropy(log_probs), ood.mutual_information(logits)
        names = [self.classes[i] for i in log_probs.argmax(dim=1).tolist()]
        distances = self.distance(features) if self.known else entropy * torch.nan
        marked = (distances if self.known else entropy) > self.unfamiliar["threshold"]
        found = Predictions(batch.files, names, log_probs, entropy, information, marked, distances)
        return found, torch.stack(features, dim=1)

    def distance(self, features: Iterable[Tensor]) -> Tensor:
        pairs = zip(features, self.known, strict=True)
        return torch.stack([distance(z, known) for z, known in pairs]).mean(dim=0)


def as_content(model: Model, encoder: str, widths: tuple[int, ...]) -> dict[str, Any]:
    """What model.pt holds: tensors, numbers and text, and so nothing that could run code."""

    def plain(module: nn.Module) -> dict[str, Tensor]:
        return {name: value.cpu().contiguous() for name, value in module.state_dict().items()}

    shape = 2, model.image_size, model.image_size, 3
    noise = torch.randint(256, shape, generator=generator_for("check")).byte()
    steps = "the central square, resized bicubically; then (pixel / 255 - mean) / std"
    return {
        **{"kind": KIND, "format": FORMAT, "method": model.method, "classes": model.classes},
        "encoder": {"name": encoder, "widths": [*widths]},
        "preprocessing": {"size": model.image_size, "mean": [*MEAN], "std": [*STD], "steps": steps},
        "members": [{"encoder": plain(m[0]), "head": plain(m[1])} for m in model.members],
        **{"unfamiliar": model.unfamiliar, "known": [*model.known], "values": [*model.values]},
        "check": {"pixels": noise, "logits": embed(model.members[0], noise, "cpu")},
    }


def from_content(content: dict[str, Any], device: torch.device) -> Model:
    """It is tried out first, since an edit to the encoder may have changed its answers."""
    preprocessing, kind, classes = content["preprocessing"], content["encoder"], content["classes"]
    if (preprocessing["mean"], preprocessing["std"]) != ([*MEAN], [*STD]):
        raise UserError("this model was trained with another MEAN and STD than augment.py has.")
    size, members = preprocessing["size"], list[Any]()
    values = sum(value.numel() for value in content["members"][0]["encoder"].values())
    if not 8 <= size <= LARGEST_IMAGE or sum(map(prod, pairwise(kind["widths"]))) > values:
        raise ValueError("its sizes are out of range")
    with torch.random.fork_rng([]):  # the new weights are replaced at once
        encoder = build_encoder(kind["name"], tuple(kind["widths"]), size)
    is_first = content["format"] == 1  # which has no known features, and no check
    newer = () if is_first else (content["known"], content["values"])
    with torch.autocast("cpu", enabled=False):
        for stored in content["members"]:
            members.append(new_classifier(encoder, size, len(classes), torch.device("cpu")).eval())
            members[-1][0].load_state_dict(stored["encoder"])
            if "weight" in stored["head"]:
                with_linear_head(members[-1], stored["head"])
            members[-1][1].load_state_dict(stored["head"])
        model = Model(members, classes, size, content["unfamiliar"], content["method"], *newer)
        if model.predict(torch.ones(1, 3, size, size)).log_probs.shape != (1, len(classes)):
            raise ValueError("its parts do not fit together")
        if not is_first:
            model.distance([embed(member[0], content["check"]["pixels"]) for member in members])
            logits, expected = (
                predict(members[0], content["check"]["pixels"]),
                content["check"]["logits"],
            )
            if (logits - expected).abs().max() > 1e-3 * expected.abs().max():
                raise UserError(
                    f"the code of the encoder '{kind['name']}' has changed since this model was "
                    "trained, and would give other answers. Undo the edit, or train again."
                )
    return replace(model, members=[copy_to(member, device) for member in members])


def load_model(path: str | Path, device: torch.device | str = "cpu") -> Model:
    """The ensemble in a run's model.pt. `path` may also be the run's --out."""
    path = Path(path).expanduser()
    if not (path := path / "model.pt" if path.is_dir() else path).is_file():
        raise UserError(f"{path} does not exist. A run writes model.pt into its --out.")
    content = read_tensors(path, "It is damaged, or is not a model.pt of ours.")
    if not isinstance(content, dict) or content.get("kind") != KIND:
        raise UserError(f"{path} is not a run's model.pt. An encoder.pt has no classes to predict.")
    with blamed_on(path, "It is damaged, or its encoder is not the one that was trained."):
        if content["format"] > FORMAT:
            raise UserError(f"{path} has format {content['format']}. Upgrade Bayesiam to read it.")
        try:
            return from_content(content, torch.device(device))
        except UserError as error:
            raise UserError(f"{path}: {error}") from None
