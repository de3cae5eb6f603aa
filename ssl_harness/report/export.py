"""What outlives a run: one job's predictions.csv, encoder.pt and model.pt."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import ood

from ..comparing import FEWEST_TO_JUDGE
from ..data.images import Images
from ..data.model import (
    Model,
    as_content,
    from_content,
    known_features,
    summary_of,
)
from ..errors import UserError
from ..files import as_bytes, as_csv, as_text
from ..prediction import chunks, embed, predict
from ..work import stored
from ..work.choice import Export
from ..work.extras import in_parts
from ..work.jobs import Job

Names = Sequence[str]
COLUMNS = ("set", "file", "label", "prediction", "confidence", "entropy", "mutual_information")
MARKED = 0.05  # the share of ordinary images that the threshold is set to mark


class Verdict(NamedTuple):
    """An ensemble's answer for each image of a set."""

    log_probs: Tensor  # [N, C]
    entropy: Tensor  # [N]
    information: Tensor  # [N], the mutual information


def judge(members: Any, x: Tensor, predict: Any = stored.predict) -> Verdict:
    logits = torch.stack([predict(member, x) for member in members])
    log_probs = in_parts(ood.marginalize, logits)
    return Verdict(log_probs, ood.entropy(log_probs), in_parts(ood.mutual_information, logits))


def lines_of(sets: Names, files: Names, labels: Names, verdict: Any, classes: Names) -> Iterator:
    top, guesses = verdict.log_probs.max(dim=1)
    numbers = torch.stack([top.exp(), verdict.entropy, verdict.information], dim=1).tolist()
    for i, guess in enumerate(guesses.tolist()):
        names = sets[i], files[i], labels[i], classes[guess]
        yield [*map(as_text, names), *(f"{abs(value):.6f}" for value in numbers[i])]


def labels_of(images: Images) -> list[str]:
    if images.labels is None:
        return [""] * len(images)
    return [images.classes[label] for label in images.labels.tolist()]


def threshold(model: Model, job: Job) -> dict[str, Any]:
    """The distance above which an image is called unfamiliar, and how many images that marks.

    It is fixed on the test images, which are new to the model and have no twin that it knows.
    It has no part in any score.
    """
    n, fixed_on = len(job.test), f"{job.test.different} different test images"
    if job.test.different < FEWEST_TO_JUDGE:
        return {"score": "Mahalanobis", "threshold": math.inf, "fixed_on": fixed_on}

    def distance(x: Tensor) -> Tensor:
        return model.distance(embed(member[0], x, job.device) for member in model.members)

    test, *foreign = (distance(images.x) for images in (job.test, *job.ood))
    rank = math.ceil((1 - MARKED) * (n + 1))  # a new image is as likely to take any rank
    value = test.kthvalue(rank).values.item() * 1.0001 + 1e-6  # beyond a device's rounding
    found = {"score": "Mahalanobis", "threshold": value, "ordinary": 1 - rank / (n + 1)}
    if foreign:
        found["ood"] = (torch.cat(foreign) > value).double().mean().item()
    return found | {"fixed_on": fixed_on}


def exported_files(export: Export, verdicts: list[Verdict]) -> dict[str, bytes]:
    """`verdicts` are on the test images, and then on each foreign set."""
    job, lines = export.job, [[*COLUMNS]]
    for images, verdict in zip((job.test, *job.ood), verdicts, strict=True):
        sets = ["test" if images is job.test else f"ood: {images.name}"] * len(images)
        lines += lines_of(sets, images.files, labels_of(images), verdict, job.train.classes)
    encoder = job.store.root / job.samples[0].file
    files = {"predictions.csv": as_csv(lines), "encoder.pt": encoder.read_bytes()}

    run, train = job.runs[0], job.train
    known = [
        summary_of(known_features(member[0], train.x, job.device)) for member in export.members
    ]
    classes = [*map(str, train.classes)]
    model = Model(export.members, classes, train.x.shape[1], {}, export.name, known, train.values)
    model.unfamiliar.update(threshold(model, job))
    content = as_content(model, run.encoder, run.widths)
    if predicts_as_the_run_did(content, job, verdicts[0]):
        return files | {"model.pt": as_bytes(content)}
    print(f"warning: there is no model.pt: '{run.encoder}' alone does not give its predictions.")
    return files


def predicts_as_the_run_did(content: dict[str, Any], job: Job, expected: Verdict) -> bool:
    x = chunks(job.test.x)[0]  # as in the run, since a GPU rounds by the batch's size
    try:
        found = judge(from_content(content, job.device).members, x, predict)
    except (UserError, RuntimeError, ValueError):
        return False
    return found.entropy[:16].allclose(expected.entropy[: len(x)][:16], atol=0.01)
