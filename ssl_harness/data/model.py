"""model.pt: a run's ensemble, with all that it needs to classify new images."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import ood

from ..augment import MEAN, STD
from ..device import device_of
from ..errors import UserError
from ..files import _fits, read_tensors
from ..inputs import as_pixels
from ..networks import _LARGEST_IMAGE, _WIDEST, build_encoder, copy_to, new_classifier
from ..prediction import embed, predict
from ..randomness import generator_for
from ._familiar import distance
from .batches import BATCH, Batch, batches_of
from .pictures import blamed_on

KIND, FORMAT = "bayesiam model", 2
_SHARES_MARKED = {"test?": float, "ood?": float}
_SHAPE = {  # see files._fits
    **{"format": int, "method": str, "classes": [str], "values?": [int | str]},
    "encoder": {"name": str, "widths": [range(1, _WIDEST + 1)]},
    "preprocessing": {"size": range(8, _LARGEST_IMAGE + 1), "mean": list, "std": list},
    "members": [{"encoder": dict, "head": {"weight": Tensor, "bias": Tensor}}],
    "unfamiliar": {"threshold": float | int, "ordinary": float, "fixed_on": str} | _SHARES_MARKED,
}
_SINCE_FORMAT_2 = {"known": [Tensor], "check": {"pixels": Tensor, "logits": Tensor}}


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
    unfamiliar: dict[str, Any]  # the threshold, and what it marks: see report/export.py
    method: str
    known: Sequence[Tensor] = ()  # each member's features of some training images; not in format 1
    _values: Sequence[Any] = ()  # each class's label in the .npz that it was trained on, if any

    def predict(self, images: Any) -> Predictions:
        """`images` is an array, PIL images, or the path of an image, folder, .zip or .npz."""
        parts = []
        for batch in self.batches(images):
            for cause in (*batch.skipped, *batch._others):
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
            yield from batches_of(path, self.image_size, self.classes, self._values)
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
        far = self._distance(features) if self.known else entropy * torch.nan
        marked = (far if self.known else entropy) > self.unfamiliar["threshold"]
        found = Predictions(batch.files, names, log_probs, entropy, information, marked, far)
        return found, torch.stack(features, dim=1)

    def _distance(self, features: list[Tensor]) -> Tensor:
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
        **{"unfamiliar": model.unfamiliar, "known": [*model.known], "values": [*model._values]},
        "check": {"pixels": noise, "logits": embed(model.members[0], noise, "cpu")},
    }


def from_content(content: dict[str, Any], device: torch.device) -> Model:
    preprocessing, kind, classes = content["preprocessing"], content["encoder"], content["classes"]
    if (preprocessing["mean"], preprocessing["std"]) != ([*MEAN], [*STD]):
        raise UserError("this model was trained with another MEAN and STD than augment.py has.")
    size, members = preprocessing["size"], list[Any]()
    with torch.random.fork_rng([]):  # the new weights are replaced at once
        encoder = build_encoder(kind["name"], tuple(kind["widths"]), size)
    newer = content.get("known", ()), content.get("values", ())
    message = "damaged, or the encoder '{name}' is not the one that was trained: {cause!r:.99}"
    with blamed_on(kind["name"], message), torch.autocast("cpu", enabled=False):
        for stored in content["members"]:
            members.append(new_classifier(encoder, size, len(classes), torch.device("cpu")).eval())
            members[-1][0].load_state_dict(stored["encoder"])
            members[-1][1].load_state_dict(stored["head"])
        model = Model(members, classes, size, content["unfamiliar"], content["method"], *newer)
        model.predict(torch.ones(1, 3, size, size))  # shows whether its parts fit together
        if check := content.get("check"):  # release 1.2 stored none
            error = (predict(members[0], check["pixels"]) - check["logits"]).abs().max()
            if error > 1e-3 * check["logits"].abs().max():
                raise UserError(
                    f"the code of the encoder '{kind['name']}' has changed since this model was "
                    "trained, and would give other answers. Undo the edit, or train again."
                )
    members = [copy_to(member, device) for member in members]
    return replace(model, members=members)


def read_model(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise UserError(f"{path} does not exist. A run writes model.pt into its --out.")
    try:
        content = read_tensors(path)
    except UserError:
        raise UserError(f"{path} is damaged, or is not a model.pt of ours.") from None
    if not isinstance(content, dict) or content.get("kind") != KIND:
        raise UserError(f"{path} is not a run's model.pt. An encoder.pt has no classes to predict.")
    if _fits(content, {"format": range(FORMAT + 1, 10**9)}):
        raise UserError(f"{path} has format {content['format']}. Upgrade Bayesiam to read it.")
    for key, shape in (_SHAPE | ({} if content.get("format") == 1 else _SINCE_FORMAT_2)).items():
        if not _fits(content, {key: shape}) or content.get(key) == []:
            raise UserError(f"{path} is damaged: '{key.rstrip('?')}' is missing or out of range.")
    between_layers = sum(a * b for a, b in pairwise(content["encoder"]["widths"]))
    if between_layers > max(path.stat().st_size, 10**7):
        raise UserError(f"{path} is damaged: it is far too small for the widths that it states.")
    return content


def load_model(path: str | Path, device: torch.device | str = "cpu") -> Model:
    """The ensemble in a run's model.pt. `path` may also be the run's --out."""
    path = Path(path).expanduser()
    content = read_model(path := path / "model.pt" if path.is_dir() else path)
    try:
        return from_content(content, torch.device(device))
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
