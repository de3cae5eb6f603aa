"""predictions.csv: the lead ensemble's answer for every test and OOD image."""

import csv
import io

from .results import Findings

COLUMNS = ("set", "file", "label", "prediction", "confidence", "entropy", "mutual_information")


def as_text(name: str) -> str:
    """A leading apostrophe keeps a spreadsheet from running a name as a formula."""
    risky = name.startswith(("\t", "\r")) or name.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{name}" if risky else name


def predictions_csv(lead: Findings) -> bytes:
    inputs, text = lead.job.inputs, io.StringIO()
    writer = csv.writer(text)
    writer.writerow(COLUMNS)
    for images, verdict in zip((inputs.test, *inputs.ood), lead.verdicts, strict=True):
        name = "test" if images is inputs.test else f"ood: {images.name}"
        top, guesses = verdict.log_probs.max(dim=1)
        numbers = zip(
            *(v.tolist() for v in (top.exp(), verdict.entropy, verdict.information)), strict=True
        )
        for i, (guess, values) in enumerate(zip(guesses.tolist(), numbers, strict=True)):
            label = "" if images.labels is None else images.classes[int(images.labels[i])]
            names = name, images.files[i], label, inputs.train.classes[guess]
            writer.writerow([*map(as_text, names), *(f"{abs(value):.6f}" for value in values)])
    content = text.getvalue()  # Excel reads UTF-8 only after a byte-order mark
    return content.encode("ascii" if content.isascii() else "utf-8-sig", "backslashreplace")
