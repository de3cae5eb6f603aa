"""Reads an .npz of images and labels, under the key names and in the shapes that people use."""

import math
import re
import zipfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ..errors import UserError
from ..progress import progress
from .images import Collection, Split, require_memory
from .layouts import SPLIT_WORDS
from .pictures import blamed_on, square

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


def channels_last(x: np.ndarray, where: str) -> np.ndarray:
    """N×H×W, N×H×W×C or N×C×H×W -> N×H×W×C, as a view."""
    shape = x.shape
    if x.ndim == 3:
        x = x[..., None]
    elif x.ndim == 4 and x.shape[1] <= 4:
        x = x.transpose(0, 2, 3, 1)
    if x.ndim != 4 or not len(x) or not 1 <= x.shape[3] <= 4 or min(x.shape[1:3]) <= 4:
        raise UserError(
            f"{where} has shape {shape}. Images must be N x H x W, N x H x W x C or N x C x H x W, "
            "with N above 0, H and W above 4, and C at most 4."
        )
    if x.shape[3] == 2:
        raise UserError(f"{where} has two channels, which is neither gray nor colour.")
    return x


def white_level(x: np.ndarray, where: str) -> float:
    """The value that means white: 1, 255 or 65535."""
    if x.dtype.kind not in "buif":
        raise UserError(f"{where} holds {x.dtype}, not pixels.")
    low, high = float(x.min()), float(x.max())
    if low >= -0.001 and high <= 1.001:
        return 1
    # Floats that reach 3, say, are more likely standardised than very dark.
    if low >= 0 and high <= 255.001 and (x.dtype.kind != "f" or high > 32):
        return 255
    if x.dtype.kind == "u" and x.dtype.itemsize == 2:
        return 65535
    raise UserError(f"{where} runs from {low:g} to {high:g}. Pixels must lie in 0-1 or 0-255.")


def array_reader(x: np.ndarray, white: float, index: Tensor, size: int) -> Tensor:
    """The chosen rows of N×H×W×C as uint8 [n, size, size, 3], converted one at a time."""
    if x.shape[1:] == (size, size, 3) and x.dtype == np.uint8 and white == 255:
        whole = len(index) == len(x) and bool((index == torch.arange(len(x))).all())
        return torch.from_numpy(np.ascontiguousarray(x if whole else x[index.numpy()]))
    pixels = np.empty((len(index), size, size, 3), np.uint8)
    for row, i in enumerate(progress(index.tolist(), "loading images", len(index))):
        values = (x[i].astype(np.float32) * (255 / white)).round().clip(0, 255).astype(np.uint8)
        pixels[row] = square(Image.fromarray(values.squeeze()), size)
    return torch.from_numpy(pixels)


def plain_labels(y: np.ndarray, where: str) -> np.ndarray:
    """N, N×1 or one-hot N×C -> N integers or strings."""
    if y.ndim == 2 and y.shape[1] == 1:
        y = y[:, 0]
    if y.ndim == 2 and y.dtype.kind in "buif" and np.isin(y, (0, 1)).all():
        y = y.argmax(axis=1) if (y.sum(axis=1) == 1).all() else y
    if y.ndim != 1:
        raise UserError(f"{where} has shape {y.shape}, and is not one class for each image.")
    if y.dtype.kind in "US":
        return np.char.decode(y, "utf-8", "replace") if y.dtype.kind == "S" else y
    if y.dtype.kind not in "buif" or not (np.isfinite(y) & (y == np.round(y * 1.0))).all():
        raise UserError(f"{where} must hold whole numbers or class names.")
    if (y < 0).any() and set(np.unique(y)) - {-1, 1}:
        raise UserError(f"{where} has negative labels. Give unlabelled images as --pretrain-data.")
    return y.astype(np.int64)


def _labels(archive: Archive, key: str) -> list:
    return plain_labels(archive[key], f"{archive.path}: '{key}'").tolist()


def class_names(archive: Archive, values: list) -> list[str]:
    """Names for the sorted label values: by position in the list, or else one for each value."""
    key = next((key for key in CLASS_KEYS if key in archive.headers), None)
    if key is None or archive.headers[key][1].hasobject or isinstance(values[0], str):
        return [str(value) for value in values]
    listed = archive[key].ravel().tolist()
    names = [n.decode("utf-8", "replace") if isinstance(n, bytes) else str(n) for n in listed]
    if len(names) == len(values):
        return names
    if values[0] >= 0 and values[-1] < len(names):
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
    y, y_train = _labels(archive, keys[split, "y"]), _labels(archive, keys["train", "y"])
    if len(y) != len(x):
        raise UserError(f"{where} has {len(x)} images, but '{keys[split, 'y']}' {len(y)} labels.")
    values = sorted(set(y_train))
    index = {value: i for i, value in enumerate(values)}
    if strangers := sorted(set(y) - set(values)):
        raise UserError(f"{where} has the class {strangers[0]!r}, which the train split lacks.")
    labels = torch.tensor([index[value] for value in y])
    return Split(files, side, read, labels, class_names(archive, values))


def read_npz(path: Path) -> Collection:
    archive = Archive(path)
    keys = find_keys(archive)
    found = Collection({s: partial(open_split, archive, keys, s) for s, r in keys if r == "x"})
    names = [k for k in CLASS_KEYS if k in archive.headers and not archive.headers[k][1].hasobject]
    if skipped := [key for key in archive.headers if key not in (*keys.values(), *names)]:
        found.notes.append(f"skipped the arrays {', '.join(skipped)}")
    return found
