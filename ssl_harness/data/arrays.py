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

from ..errors import UserError
from ..inputs import array_reader, channels_last, plain_labels, white_level
from .images import Collection, Split, require_memory
from .layouts import SPLIT_WORDS
from .pictures import blamed_on

IMAGE_WORDS = {"x", "image", "images", "img", "imgs", "data"}
LABEL_WORDS = {"y", "label", "labels", "target", "targets"}
CLASS_KEYS = ("classes", "class_names", "label_names")


def read_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    """An .npy's shape, whether it is in Fortran's order, and its type."""
    old = np.lib.format.read_magic(file) == (1, 0)
    return getattr(np.lib.format, f"read_array_header_{1 if old else 2}_0")(file)


class Archive:
    """An .npz whose headers are checked before anything is allocated, and never unpickled."""

    def __init__(self, path: Path) -> None:
        self.path, self.headers = path, {}
        message = "{name} is damaged, half downloaded or no .npz ({cause})."
        with blamed_on(str(path), message), zipfile.ZipFile(path) as archive:
            for name in (name for name in archive.namelist() if name.endswith(".npy")):
                with archive.open(name) as file:
                    shape, _, dtype = read_header(file)
                self.headers[name.removesuffix(".npy")] = shape, dtype

    def __getitem__(self, key: str) -> np.ndarray:
        (shape, dtype), where = self.headers[key], f"{self.path}: '{key}'"
        if dtype.hasobject:
            raise UserError(f"{where} holds pickled objects, which are unsafe. Save plain arrays.")
        require_memory(math.prod(shape) * dtype.itemsize, where, "Save fewer or smaller images.")
        message = "{name} is damaged ({cause})."
        with blamed_on(where, message), np.load(self.path, allow_pickle=False) as archive:
            return archive[key]

    def chunks(self, key: str, rows: int) -> Iterator[np.ndarray]:
        """An array, some rows at a time. Only one that is not stored by rows is read whole."""
        where = f"{self.path}: '{key}'"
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


def find_keys(archive: Archive) -> dict[tuple[str, str], str]:
    """(split, "x" or "y") -> key: x_train, X_test, train_images, trainY, labels, and so on."""
    keys: dict[tuple[str, str], str] = {}
    for key in archive.headers:
        words = re.findall(r"[a-z]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", key).lower())
        splits = [SPLIT_WORDS[word] for word in words if word in SPLIT_WORDS]
        rest = {word for word in words if word not in SPLIT_WORDS}
        is_images = rest <= IMAGE_WORDS or len(archive.headers) == 1
        if not (is_images or rest <= LABEL_WORDS) or len(splits) > 1:
            continue
        slot = (splits[0] if splits else "train"), ("x" if is_images else "y")
        if slot in keys:
            raise UserError(f"{archive.path}: '{keys[slot]}' and '{key}' claim the same role.")
        keys[slot] = key
    if not any(role == "x" for _, role in keys):
        raise UserError(
            f"{archive.path} has no images under a known key, only {list(archive.headers)}. "
            "Use x_train, y_train, x_test and y_test."
        )
    return keys


def _labels(archive: Archive, keys: dict[tuple[str, str], str], split: str) -> list:
    """One for each of the split's images."""
    x, y = keys.get((split, "x")), keys[split, "y"]
    labels = plain_labels(archive[y], f"{archive.path}: '{y}'").tolist()
    if x and (n := (*archive.headers[x][0], 0)[0]) != len(labels):
        raise UserError(f"{archive.path}: '{x}' has {n} images, but '{y}' {len(labels)} labels.")
    return labels


def _names_key(archive: Archive) -> str:
    plain = [key for key, (_, dtype) in archive.headers.items() if not dtype.hasobject]
    return next((key for key in CLASS_KEYS if key in plain), "")


def class_names(archive: Archive, values: list, trained: Mapping | None = None) -> list[str]:
    """Names for the sorted label values: one for each, or else by position in the list.

    If the list is the one that a model was `trained` with, each value keeps the name that it had.
    """
    if not (key := _names_key(archive)) or isinstance(values[0], str):
        return [str(value) for value in values]
    listed = archive[key].ravel().tolist()
    names = [n.decode("utf-8", "replace") if isinstance(n, bytes) else str(n) for n in listed]
    if len(names) == len(values):
        return names
    if trained and names == [*trained.values()] and {*values} <= {*trained}:
        return [trained[value] for value in values]
    if values[0] >= 0 and values[-1] < len(names):
        if values[0] > 0:  # they could also count from 1
            print(f"warning: {archive.path}: we count its labels from 0, so 1 means {names[1]!r}.")
        return [names[value] for value in values]
    raise UserError(f"{archive.path}: '{key}' has {len(names)} names for {len(values)} classes.")


def open_split(
    archive: Archive, keys: dict[tuple[str, str], str], split: str, labelled: bool
) -> Split:
    key = keys[split, "x"]
    where = f"{archive.path}: '{key}'"
    x = channels_last(archive[key], where)
    read = partial(array_reader, x, white_level(x, where))
    files, side = [f"{key}[{i}]" for i in range(len(x))], min(x.shape[1:3])
    if not (labelled and (split, "y") in keys and ("train", "y") in keys):
        return Split(files, side, read)
    y, values = _labels(archive, keys, split), sorted(set(_labels(archive, keys, "train")))
    index = {value: i for i, value in enumerate(values)}
    if strangers := sorted(set(y) - set(values)):
        raise UserError(f"{where} has the class {strangers[0]!r}, which the train split lacks.")
    labels = torch.tensor([index[value] for value in y])
    return Split(files, side, read, labels, class_names(archive, values), values)


def _unused(archive: Archive, keys: dict[tuple[str, str], str]) -> list[str]:
    used = [key for (split, _), key in keys.items() if (split, "x") in keys]
    return [key for key in archive.headers if key not in (*used, _names_key(archive))]


def read_npz(path: Path) -> Collection:
    archive = Archive(path)
    keys = find_keys(archive)
    found = Collection({s: partial(open_split, archive, keys, s) for s, r in keys if r == "x"})
    if skipped := _unused(archive, keys):
        found.notes.append(f"skipped the arrays {', '.join(skipped)}")
    return found
