"""Reads an .npz of images and labels, under the key names and in the shapes that people use."""

import math
import re
import zipfile
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np
import torch

from ..errors import UserError, blamed_on, some
from ..inputs import array_reader, channels_last, plain_labels, white_level
from .folders import SPLIT_WORDS
from .images import Note, Split, Splits, require_memory
from .listing import MAX_PIXELS

IMAGE_WORDS = {"x", "image", "images", "img", "imgs", "data"}
LABEL_WORDS = {"y", "label", "labels", "target", "targets"}
CLASS_KEYS = ("classes", "class_names", "label_names")
CHUNK_BYTES = 2**25


def read_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    """An .npy's shape, whether it is in Fortran's order, and its type."""
    old = np.lib.format.read_magic(file) == (1, 0)
    return getattr(np.lib.format, f"read_array_header_{1 if old else 2}_0")(file)


class Archive:
    """An .npz whose headers are checked before anything is allocated, and never unpickled.

    `keys` gives the name for each (split, "x" or "y"): x_train, train_images, trainY, and so on.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.headers, self.keys = path, {}, dict[tuple[str, str], str]()
        with blamed_on(path, "Is it only half downloaded?"), zipfile.ZipFile(path) as archive:
            for name in (name for name in archive.namelist() if name.endswith(".npy")):
                with archive.open(name) as file:
                    shape, _, dtype = read_header(file)
                self.headers[name.removesuffix(".npy")] = shape, dtype
        for key in self.headers:
            words = re.findall(r"[a-z]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", key).lower())
            splits = [SPLIT_WORDS[word] for word in words if word in SPLIT_WORDS]
            rest = {word for word in words if word not in SPLIT_WORDS}
            is_images = rest <= IMAGE_WORDS or len(self.headers) == 1
            if (is_images or rest <= LABEL_WORDS) and len(splits) < 2:
                slot = (splits[0] if splits else "train"), ("x" if is_images else "y")
                if self.keys.setdefault(slot, key) != key:
                    raise UserError(f"{path}: '{self.keys[slot]}' and '{key}' claim the same role.")
        self.splits = [split for split, role in self.keys if role == "x"]
        if not self.splits:
            raise UserError(
                f"{path} has no images under a known key, only {list(self.headers)}. "
                "Use x_train, y_train, x_test and y_test."
            )
        for split in self.splits:
            self.check_size(self.keys[split, "x"])
        plain = [key for key, (_, dtype) in self.headers.items() if not dtype.hasobject]
        self.names_key = next((key for key in CLASS_KEYS if key in plain), "")
        used = [key for (split, _), key in self.keys.items() if split in self.splits]
        unused = ", ".join(key for key in self.headers if key not in (*used, self.names_key))
        self.skipped = [f"the arrays {unused}"] if unused else []

    def length(self, key: str) -> int:
        shape, _ = self.headers[key]
        return shape[0] if shape else 0

    def image_bytes(self, key: str) -> int:
        shape, dtype = self.headers[key]
        return math.prod(shape[1:]) * dtype.itemsize

    def check_size(self, key: str) -> None:
        """One image is the least that can be read, and converting it takes three float32 copies."""
        shape, advice = self.headers[key][0], "Save smaller images."
        if math.prod(sorted(shape[1:])[-2:]) > MAX_PIXELS:
            limit = f"{MAX_PIXELS // 10**6} megapixels"
            raise UserError(f"{self.path}: the images of '{key}' have over {limit}. {advice}")
        needed = self.image_bytes(key) + 12 * math.prod(shape[1:])
        require_memory(needed, f"{self.path}: reading one image of '{key}'", advice)

    def __getitem__(self, key: str) -> np.ndarray:
        (shape, dtype), where = self.headers[key], f"{self.path}: '{key}'"
        if dtype.hasobject:
            raise UserError(f"{where} holds pickled objects, which are unsafe. Save plain arrays.")
        require_memory(math.prod(shape) * dtype.itemsize, where, "Save fewer or smaller images.")
        with blamed_on(where), np.load(self.path, allow_pickle=False) as archive:
            return archive[key]

    def chunks(self, key: str, rows: int) -> Iterator[np.ndarray]:
        """An array, up to so many rows at a time. One that is not stored by rows is read whole."""
        where = f"{self.path}: '{key}'"
        rows = max(min(rows, CHUNK_BYTES // max(self.image_bytes(key), 1)), 1)
        with blamed_on(where), zipfile.Path(self.path, f"{key}.npy").open("rb") as file:
            shape, is_fortran, dtype = read_header(file)
            whole = self[key] if is_fortran or dtype.hasobject else None
            for start in range(0, shape[0], rows):
                if whole is not None:
                    yield whole[start : start + rows]
                    continue
                part = (min(rows, shape[0] - start), *shape[1:])
                content = bytearray(file.read(math.prod(part) * dtype.itemsize))
                yield np.frombuffer(content, dtype).reshape(part)

    def labels(self, split: str) -> list:
        """One for each of the split's images."""
        x, y = self.keys.get((split, "x")), self.keys[split, "y"]
        if x and self.length(x) != self.length(y):
            counts = f"'{x}' has {self.length(x)} images, but '{y}' {self.length(y)} labels"
            raise UserError(f"{self.path}: {counts}.")
        return plain_labels(self[y], f"{self.path}: '{y}'").tolist()

    def class_names(self, values: list, trained: Mapping | None = None) -> list[str]:
        """Names for the sorted label values: one for each, or else by position in the list.

        If the list is the one that a model was `trained` with, each value keeps the name it had.
        """
        if not self.names_key or isinstance(values[0], str):
            return [str(value) for value in values]
        listed = self[self.names_key].ravel().tolist()
        names = [n.decode("utf-8", "replace") if isinstance(n, bytes) else str(n) for n in listed]
        if len(names) == len(values):
            return names
        if trained and names == [*trained.values()] and {*values} <= {*trained}:
            return [trained[value] for value in values]
        if values[0] != 0 or values[-1] >= len(names):  # without a 0, they could count from 1
            raise UserError(
                f"{self.path}: '{self.names_key}' has {len(names)} names for the labels "
                f"{some(map(str, values))}. Give one name for each, in their order."
            )
        return [names[value] for value in values]

    def open(self, split: str, labelled: bool) -> Split:
        key = self.keys[split, "x"]
        x = channels_last(self[key], where := f"{self.path}: '{key}'")
        files, read = (
            [f"{key}[{i}]" for i in range(len(x))],
            partial(array_reader, x, white_level(x, where)),
        )
        if not (labelled and {(split, "y"), ("train", "y")} <= self.keys.keys()):
            return Split(files, lambda: min(x.shape[1:3]), read)
        y, values = self.labels(split), sorted(set(self.labels("train")))
        if strangers := sorted(set(y) - set(values)):
            raise UserError(f"{where} has the class {strangers[0]!r}, which the train split lacks.")
        index = {value: i for i, value in enumerate(values)}
        labels, classes = torch.tensor([index[value] for value in y]), self.class_names(values)
        return Split(files, lambda: min(x.shape[1:3]), read, labels, classes, values)


def read_npz(path: Path, note: Note) -> Splits:
    archive = Archive(path)
    for text in archive.skipped:
        note(f"skipped {text}")
    return {split: partial(archive.open, split) for split in archive.splits}
