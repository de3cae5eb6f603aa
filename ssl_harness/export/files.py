"""What outlives a run: one job's predictions.csv, encoder.pt and model.pt."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import ood

from ..data.images import Images
from ..errors import UserError
from ..files import as_bytes, as_csv, as_text
from ..prediction import chunks, predict
from ..work import stored
from ..work.extras import in_parts
from ..work.jobs import Job
from .choice import Export
from .model import (
    Model,
    as_content,
    from_content,
)

Names = Sequence[str]
COLUMNS = ("set", "file", "label", "prediction", "confidence", "entropy", "mutual_information")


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


def exported_files(export: Export, verdicts: list[Verdict]) -> dict[str, bytes]:
    """`verdicts` are on the test images, and then on each foreign set."""
    job, lines = export.job, [[*COLUMNS]]
    for images, verdict in zip((job.test, *job.ood), verdicts, strict=True):
        sets = ["test" if images is job.test else f"ood: {images.name}"] * len(images)
        lines += lines_of(sets, images.files, labels_of(images), verdict, job.train.classes)
    encoder = job.store.root / job.snapshots[0].file
    files = {"predictions.csv": as_csv(lines), "encoder.pt": encoder.read_bytes()}

    run, train = job.runs[0], job.train
    classes, size = [*map(str, train.classes)], train.x.shape[1]
    model = Model(
        export.members, classes, size, export.unfamiliar, export.name, export.known, train.values
    )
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
