"""Classify new images with a run's model.pt. It needs nothing else of that run."""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np
from torch import Tensor

from ..data.batches import Batch
from ..device import choose_device
from ..errors import UserError, some
from ..files import as_csv, publish, scratch_folder
from ..inputs import NEARLY_BLACK
from ..options.cli import Parser, user_path
from ..report import figures
from ..report.galleries import gallery
from ..report.tables import one_line
from .files import COLUMNS, lines_of
from .model import Model, Predictions, load_model
from .pictures import caption

HEADING, SHOWN = (*COLUMNS, "unfamiliar"), 8


def build_parser() -> Parser:
    usage = "%(prog)s predict SOURCE --model FILE --out DIR [options]"
    parser = Parser(usage=usage, description=__doc__, allow_abbrev=False)
    add = partial(parser.add_argument, type=user_path)
    add("source", metavar="SOURCE", help="an image, a folder, a .zip or an .npz")
    add("--model", metavar="FILE", required=True, help="the model.pt in a run's --out")
    add("--out", metavar="DIR", default=Path("runs/predictions"), help="(runs/predictions)")
    parser.add_argument("--embeddings", action="store_true", help="save each member's features")
    parser.add_argument("--device", help="cuda, cuda:N, mps or cpu (default: the best there is)")
    return parser


class Tally:
    """All that is remembered of the batches: a few counts, and the images at either extreme."""

    def __init__(self, model: Model) -> None:
        self.model, self.index = model, {name: i for i, name in enumerate(model.classes)}
        self.count = self.skipped = self.unfamiliar = 0
        self.right, self.total_nll = Counter[str](), defaultdict[str, float](float)  # by the split
        self.extremes: list[tuple[float, Tensor, str]] = []
        self.unlabelled = Counter[str]()  # images by their folder
        self.classes: dict[str, Counter[str]] = defaultdict(Counter)  # each split's labels
        self.brightest = 0

    def add(self, batch: Batch, found: Predictions) -> None:
        self.count += len(batch.files)
        self.brightest = max(self.brightest, int(batch.pixels.max()))
        self.unfamiliar += int(found.unfamiliar.sum())
        for i, (name, label) in enumerate(zip(batch.sets, batch.labels, strict=True)):
            folder = unicodedata.normalize("NFC", batch.files[i]).rpartition("/")[0]
            if not label:
                self.unlabelled[f"{folder}/" if folder else "the source itself"] += 1
            else:
                self.classes[name][label] += 1
                self.right[name] += found.prediction[i] == label
                self.total_nll[name] -= found.log_probs[i, self.index[label]].item()
        for i in ends(found.entropy.argsort(stable=True).tolist()):
            text = caption(found.log_probs[i], self.model.classes, batch.labels[i])
            text += f"\n{one_line(batch.files[i])[-16:]}"
            self.extremes.append((found.entropy[i].item(), batch.pixels[i].clone(), text))
        self.extremes = ends(sorted(self.extremes, key=lambda entry: entry[0]))

    def sheet(self) -> bytes:
        shown = [entry[1:] for entry in self.extremes]
        half = min(SHOWN, (len(shown) + 1) // 2)
        strips = {"most certain": shown[:half], "least certain": shown[half:][::-1][:SHOWN]}
        strips = strips if self.count > 1 else {"": shown}
        plot = partial(gallery, strips={name: s for name, s in strips.items() if s}, height=1.6)
        return figures.render(plot, "The most and least certain images")["png"]

    def summary(self) -> Iterator[str]:
        yield f"Images classified: {self.count}. Skipped as unreadable: {self.skipped}."
        if self.brightest < NEARLY_BLACK:
            yield f"warning: they are all nearly black, at most {self.brightest} of 255."
        for split, labels in sorted(self.classes.items()):
            n = labels.total()
            which = f"{n} labelled images" + (f" in {split}" if split else "")
            scores = f"accuracy {self.right[split] / n:.1%}, NLL {self.total_nll[split] / n:.3f}"
            commonest = f"{max(labels.values()) / n:.1%} are of the commonest class"
            yield f"On the {which}: {scores}. {commonest}."
        if self.unlabelled:
            listed = some(f"{n} in {name}" for name, n in self.unlabelled.most_common())
            classes = some(self.model.classes, 10)
            yield f"Without a label: {listed}. The model's classes are {classes}."
        rule = self.model.unfamiliar
        if not self.model.judges:
            yield f"The run had only {rule['fixed_on']}, too few to tell what is unfamiliar."
            return
        is_entropy = rule["score"] == "entropy"
        score = "an entropy" if is_entropy else "a distance from the training images"
        yield (
            f"Marked as unfamiliar: {self.unfamiliar} ({self.unfamiliar / self.count:.1%}), "
            f"for {score} above {rule['threshold']:.3f}. That was fixed on {rule['fixed_on']}."
        )
        run = {"test": "test images", "ood": "OOD images"}
        seen = " and ".join(f"{rule[k]:.1%} of the {run[k]}" for k in run if k in rule)
        text = f"It also marks about {rule['ordinary']:.0%} of ordinary images."
        yield text + (f" In the run, it marked {seen}." if seen else "")
        yield "Without pre-trained --weights, most real photos of other things go unmarked."


def ends(ordered: list) -> list:
    return ordered if len(ordered) <= 2 * SHOWN else ordered[:SHOWN] + ordered[-SHOWN:]


def append_rows(file: IO[bytes], rows: Tensor, total: int) -> None:
    """Grow an .npy file. Its header is padded, so that a larger count fits in the same place."""
    file.seek(0)
    header = {"descr": "<f4", "fortran_order": False, "shape": (total, *rows.shape[1:])}
    np.lib.format.write_array_header_1_0(file, header)
    file.seek(0, 2)
    file.write(rows.numpy().astype("<f4").tobytes())


def classify(model: Model, source: Path, tally: Tally, embeddings: IO[bytes] | None) -> Iterator:
    """The lines of predictions.csv."""
    yield HEADING
    for batch in model.batches(source):
        for cause in batch.skipped:
            print(f"warning: skipped: {cause}")
        for cause in batch.others:
            print(f"note: skipped {cause}")
        tally.skipped += len(batch.skipped)
        if batch.files:
            found, features = model.answer(batch)
            tally.add(batch, found)
            if embeddings:
                append_rows(embeddings, features, tally.count)
            lines = lines_of(batch.sets, batch.files, batch.labels, found, model.classes)
            for line, mark in zip(lines, found.unfamiliar, strict=True):
                yield [*line, int(mark) if model.judges else ""]
    if not tally.count:
        raise UserError(f"{source} holds no image that can be read.")


def main(argv: Sequence[str]) -> None:
    args = build_parser().parse_args(argv)
    model = load_model(args.model, choose_device(args.device)[0])
    print(f"{model.method}: {len(model.members)} members, {len(model.classes)} classes")
    tally, files = Tally(model), dict[str, bytes | Path]()
    args.out.mkdir(parents=True, exist_ok=True)
    with scratch_folder(args.out / "._predicting") as scratch:
        features = Path(scratch, "embeddings.npy")
        with open(features, "wb") as file:
            lines = classify(model, args.source, tally, file if args.embeddings else None)
            files["predictions.csv"], files["certainty.png"] = as_csv(lines), tally.sheet()
        if args.embeddings:
            files[features.name] = features
        publish(args.out, files, [features.name])  # old features would not be the table's
    print(*tally.summary(), f"Wrote {', '.join(files)} to {args.out}", sep="\n")
