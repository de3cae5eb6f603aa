"""Any number of images, a batch at a time, for a trained model. No layout is asked of them."""

import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import UserError
from ..inputs import array_reader, channels_last, white_level
from ..progress import progress
from .arrays import Archive
from .folders import masks_among, split_named
from .listing import ARCHIVES, Listing, Opener, Parts, opener_of, read_picture

BATCH = 256


@dataclass(frozen=True)
class Batch:
    pixels: Tensor  # uint8 [n, S, S, 3]
    files: list[str]
    sets: list[str]  # the split that each lies in, or ""
    labels: list[str]  # the model's class that each is filed under, or ""
    skipped: list[str]  # why each file that is missing from this batch could not be read
    others: Sequence[str] = ()  # a word on the files that are no images


def batches_of(path: Path, size: int, classes: Sequence[str], values: Any = ()) -> Iterator[Batch]:
    """`path` is an image, a folder, a .zip or an .npz."""
    if not path.exists():
        raise UserError(f"{path} does not exist.")
    if path.is_file() and path.suffix.lower() == ".npz":
        return from_arrays(path, size, classes, values)
    if path.is_file() and path.suffix.lower() != ".zip" and re.fullmatch(ARCHIVES, path.name):
        raise UserError(f"{path} is not an image, a folder, a .zip or an .npz.")
    return from_files(path, size, classes)


def meaning(path: Parts, classes: set[str]) -> tuple[str, str]:
    """The split and the class of a file, by the outermost folders that are named like them."""
    split, folders = "", [unicodedata.normalize("NFC", name) for name in path[:-1]]
    for depth, name in enumerate(folders, 1):
        may_be_split = split_named(name) and not split  # 'train' can be either
        if name in classes and not (may_be_split and classes.intersection(folders[depth:])):
            return split, name
        split = name if may_be_split else split
    return split, ""


def from_files(path: Path, size: int, classes: Sequence[str]) -> Iterator[Batch]:
    listing, pictures = Listing(), dict[Parts, Opener]({(path.name,): opener_of(path)})
    if path.is_dir() or path.suffix.lower() == ".zip":
        pictures = listing.add(path).pictures()
    skipped, said = listing.lost, listing.on_others()
    paths, known = [*pictures], set(classes)
    outer = len(os.path.commonprefix([parts[:-1] for parts in paths]))  # folders around them all
    is_wrapper = len({meaning(parts[outer:], known)[1] for parts in paths} - {""}) > 1
    outer *= is_wrapper and bool(known.intersection(paths[0][:outer]))  # and named like a class
    label_of = {parts: meaning(parts[outer:], known)[1] for parts in paths}
    below = {p: p[p.index(name) + 1 :] if name in p else p[-1:] for p, name in label_of.items()}
    if masks := masks_among(below, pictures):
        said += [f"{len(masks)} masks, such as {'/'.join(min(masks))}"]
        paths = [parts for parts in paths if parts not in masks]
    for start in progress(range(0, len(paths) or 1, BATCH), "predicting"):
        read = {}
        for parts in paths[start : start + BATCH]:
            try:
                read[parts] = read_picture("/".join(parts), pictures[parts], size)
            except UserError as error:
                skipped.append(str(error))
        pixels = torch.from_numpy(np.array([*read.values()], np.uint8).reshape(-1, size, size, 3))
        sets, labels = ([meaning(parts[outer:], known)[i] for parts in read] for i in (0, 1))
        yield Batch(pixels, ["/".join(parts) for parts in read], sets, labels, skipped, said)
        skipped, said = [], []


def from_arrays(path: Path, size: int, classes: Sequence[str], known: Any = ()) -> Iterator[Batch]:
    archive = Archive(path)
    ys = {split: archive.labels(split) for split, role in archive.keys if role == "y"}
    values = sorted({value for y in ys.values() for value in y}, key=lambda v: (str(type(v)), v))
    names = archive.class_names(values, dict(zip(known, classes, strict=False))) if values else []
    name_of = {value: name for value, name in zip(values, names, strict=True) if name in classes}
    splits, said = archive.splits, archive.skipped
    for split in splits:
        key = archive.keys[split, "x"]
        where, labels = f"{path}: '{key}'", (name_of.get(y, "") for y in ys.get(split, ()))
        chunks = partial(archive.chunks, key, BATCH)
        ends = [(x.min(), x.max()) for x in (channels_last(x, where) for x in chunks())]
        white = white_level(np.array(ends or [(0, 0)]), where)
        rows = range(0)
        for x in progress(chunks(), "predicting", len(ends)):
            rows = range(rows.stop, rows.stop + len(x))
            x = channels_last(x, where)
            pixels = array_reader(x, white, torch.arange(len(x)), size)
            sets = [split if len(splits) > 1 else ""] * len(x)
            files = [f"{key}[{i}]" for i in rows]
            yield Batch(pixels, files, sets, [next(labels, "") for _ in rows], [], said)
            said = []
