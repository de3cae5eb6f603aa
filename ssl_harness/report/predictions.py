"""predictions.csv: the lead ensemble's answer for every test and OOD image."""

import csv
import io
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from ..data.images import Images
from ..files import as_text
from ..work._findings import Findings

Names = Sequence[str]
COLUMNS = ("set", "file", "label", "prediction", "confidence", "entropy", "mutual_information")


def as_csv(lines: Iterable[Iterable[Any]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows(lines)
    content = text.getvalue()  # Excel reads UTF-8 only after a byte-order mark
    return content.encode("ascii" if content.isascii() else "utf-8-sig", "backslashreplace")


def lines_of(
    sets: Names, files: Names, labels: Names, verdict: Any, classes: Names
) -> Iterator[list]:
    """`verdict` has the images' `log_probs`, `entropy` and `information`."""
    top, guesses = verdict.log_probs.max(dim=1)
    numbers = torch.stack([top.exp(), verdict.entropy, verdict.information], dim=1).tolist()
    for i, guess in enumerate(guesses.tolist()):
        names = sets[i], files[i], labels[i], classes[guess]
        yield [*map(as_text, names), *(f"{abs(value):.6f}" for value in numbers[i])]


def labels_of(images: Images) -> list[str]:
    if images.labels is None:
        return [""] * len(images)
    return [images.classes[label] for label in images.labels.tolist()]


def predictions_csv(lead: Findings) -> bytes:
    inputs, lines = lead.job.inputs, [[*COLUMNS]]
    for images, verdict in zip((inputs.test, *inputs.ood), lead.verdicts, strict=True):
        sets = ["test" if images is inputs.test else f"ood: {images.name}"] * len(images)
        lines += lines_of(sets, images.files, labels_of(images), verdict, inputs.train.classes)
    return as_csv(lines)
