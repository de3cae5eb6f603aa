"""The one door for images and labels, whether they come from a file, an array or PIL.

Each is turned into our one form, or refused.
"""

import warnings
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from .errors import Refused
from .progress import progress

NEARLY_BLACK = 32
FOR_VECTORS = " For a table of numbers, see 'Data that are no images' in docs/python.md."
BITS_PER_SAMPLE, PHOTOMETRIC, MAX_SAMPLE_VALUE = 258, 262, 281  # TIFF tags
_OVERSHOOT = 0.25  # a bicubic resize leaves floats up to this far beyond black and white


def as_pixels(images: Any, size: int = 0) -> Tensor:
    """An array, or PIL images -> uint8 [N, S, S, 3], on the device that they came on.

    With a `size` they are cropped and resized, as files are. Without, they must be square.
    """
    is_ours = isinstance(images, Tensor) and images.dtype == torch.uint8 and images.dim() == 4
    if is_ours and len(images) and images.shape[1:] == (size or images.shape[-2],) * 2 + (3,):
        if images.max() == 1:
            warnings.warn("bytes run to 255, so these, which reach 1, are black", stacklevel=3)
        return images.contiguous()
    images = [images] if isinstance(images, Image.Image) else images
    if isinstance(images, list | tuple) and any(isinstance(x, Image.Image) for x in images):
        require(all(isinstance(x, Image.Image) for x in images), "PIL images or arrays, not both")
        size = size or _only_side({side for image in images for side in image.size})
        pixels = torch.from_numpy(np.stack([as_shown(image, size) for image in images]))
    else:
        x = _as_array(images, "images")
        advice = "For one image, pass x[None], and for three gray ones x[..., None]"
        require(x.shape[:-2] != (3,), f"a batch. {advice}")
        x = channels_last(x, "the batch")
        white, size = white_level(x, "the batch"), size or _only_side({*x.shape[1:3]})
        if x.dtype.kind in "ui" and x.max() == 1:
            warnings.warn("these integers are all 0 or 1, so 1 is taken as white", stacklevel=3)
        pixels = array_reader(x, white, torch.arange(len(x)), size)
    if pixels.max() < NEARLY_BLACK:
        warnings.warn(f"these images are nearly black, at most {pixels.max()} of 255", stacklevel=3)
    return pixels.to(images.device if isinstance(images, Tensor) else "cpu")


def as_labels(labels: Any, n: int, what: str = "labels") -> Tensor:
    """Whole numbers from 0 up, or one-hot rows -> int64 [n], on the CPU."""
    y = plain_labels(_as_array(labels, what), f"the array of {what}")
    require(len(y) == n, f"{n} {what}, one for each image, not {len(y)}")
    require(y.min() >= 0, f"{what} from 0 up")
    return torch.from_numpy(y)


def _as_array(values: Any, what: str) -> np.ndarray:
    if isinstance(values, Tensor):
        values = (values.float() if values.dtype == torch.bfloat16 else values).detach().cpu()
    array = np.asarray(values)
    if array.dtype.kind not in "buif":
        raise Refused(
            f"expected {what} as a tensor or an array of numbers, not a {type(values).__name__} "
            f"of {array.dtype}. What load_images returns has them as .x and .y."
        )
    return array


def _only_side(sides: set[int]) -> int:
    require(len(sides) == 1, "square images of one size. load_images crops and resizes files")
    return min(sides)


def channels_last(x: np.ndarray, where: str) -> np.ndarray:
    """N×H×W, N×H×W×C or N×C×H×W -> N×H×W×C, as a view."""
    shape = x.shape
    if x.ndim == 3:
        x = x[..., None]
    elif x.ndim == 4 and x.shape[1] < min(5, x.shape[3]):
        x = x.transpose(0, 2, 3, 1)
    is_a_strip = min(x.shape[1:3], default=0) < min(5, max(x.shape[1:3], default=0))
    if x.ndim != 4 or not x.size or x.shape[3] not in (1, 3, 4) or is_a_strip:
        advice = FOR_VECTORS if len(shape) == 2 else ""
        raise Refused(
            f"{where} has shape {shape}. Images must be N x H x W, N x H x W x C or N x C x H x W, "
            "with H and W above 4, and 1, 3 or 4 channels. For one image, add a first axis."
            f"{advice}"
        )
    return x


def white_level(x: np.ndarray, where: str) -> float:
    """The value that means white: 1, 255 or 65535."""
    if x.dtype.kind not in "buif":
        raise Refused(f"{where} holds {x.dtype}, not pixels.")
    low, high, is_float = float(x.min()), float(x.max()), x.dtype.kind == "f"
    slack = _OVERSHOOT * is_float
    if low >= -slack * high - 0.001:
        if high <= 1 + slack:
            return 1
        # Floats that reach 3, say, are more likely standardised than very dark.
        if high <= 255 * (1 + slack) and (high > NEARLY_BLACK or not is_float):
            return 255
    if x.dtype.kind == "u" and x.dtype.itemsize == 2 and high >= 2**14:  # or it may be 12 bits
        return 65535
    raise Refused(
        f"{where} runs from {low:g} to {high:g}. Pixels must run from 0 to 255, 1 or 65535, "
        "before any normalising: that is done for you."
    )


def array_reader(x: np.ndarray, white: float, index: Tensor, size: int) -> Tensor:
    """The chosen rows of N×H×W×C as uint8 [n, size, size, 3], converted one at a time."""
    if x.shape[1:] == (size, size, 3) and x.dtype == np.uint8 and white == 255:
        whole = len(x) > 1 and index.equal(torch.arange(len(x)))  # then it needs no copy
        return torch.from_numpy(np.require(x if whole else x[index.numpy()], None, ["C", "W"]))
    pixels = np.empty((len(index), size, size, 3), np.uint8)
    for row, i in enumerate(progress(index.tolist(), "loading images")):
        values = (x[i].astype(np.float32) * (255 / white)).round().clip(0, 255).astype(np.uint8)
        pixels[row] = square(Image.fromarray(values[..., 0] if x.shape[3] == 1 else values), size)
    return torch.from_numpy(pixels)


def as_shown(image: Image.Image, size: int) -> np.ndarray:
    """As a viewer would show it, by its own tags."""
    if image.format == "TIFF" and image.mode.startswith("I"):
        image.info["levels"] = tiff_levels(image.getexif())
    return square(ImageOps.exif_transpose(image), size)


def to_rgb(image: Image.Image) -> Image.Image:
    """Eight bits a channel, with white behind whatever is transparent."""
    if image.mode.startswith("I") or image.mode == "F":  # `convert` would clip these at 255
        values = np.asarray(image, np.float32)
        black, white = image.info.get("levels", (0, 1 if image.mode == "F" else 65535))
        if not (values.min() >= 0 and values.max() <= max(black, white)):
            raise ValueError(f"its values should lie between 0 and {max(black, white)}")
        values = np.where(values == image.info.get("transparency", np.nan), white, values)
        image = Image.fromarray(((values - black) * (255 / (white - black))).round().astype("u1"))
    if image.mode in ("RGBA", "LA", "PA") or "transparency" in image.info:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def tiff_levels(tags: Any) -> tuple[int, int]:
    """The values of black and of white, by a deep gray TIFF's own tags."""
    bits, largest = (int(np.max(tags.get(tag, 0))) for tag in (BITS_PER_SAMPLE, MAX_SAMPLE_VALUE))
    top = 2 ** min(bits, 16) - 1
    top = largest if 255 < largest < top else top
    return (top, 0) if tags.get(PHOTOMETRIC) == 0 else (0, top)


def square(image: Image.Image, size: int) -> np.ndarray:
    """The central square, resized: uint8 [size, size, 3]. Files and arrays both pass here."""
    return np.asarray(ImageOps.fit(to_rgb(image), (size, size), Image.Resampling.BICUBIC))


def plain_labels(y: np.ndarray, where: str) -> np.ndarray:
    """N, N×1 or one-hot N×C -> N integers or strings."""
    if y.ndim == 2 and y.shape[1] == 1:
        y = y[:, 0]
    if y.ndim == 2 and y.dtype.kind in "buif" and np.isin(y, (0, 1)).all():
        y = y.argmax(axis=1) if (y.sum(axis=1) == 1).all() else y
    if y.ndim != 1:
        raise Refused(f"{where} has shape {y.shape}, and is not one class for each image.")
    if y.dtype.kind in "US":
        return np.char.decode(y, "utf-8", "replace") if y.dtype.kind == "S" else y
    if y.dtype.kind not in "buif" or not (np.isfinite(y) & (y == np.round(y * 1.0))).all():
        raise Refused(f"{where} must hold whole numbers or class names.")
    if (y < 0).any() and set(np.unique(y)) - {-1, 1}:
        raise Refused(f"{where} has negative labels. Unlabelled images are for pre-training.")
    return y.astype(np.int64)


def count_classes(y: Tensor, classes: int | None) -> int:
    found = int(y.max()) + 1
    if found > (classes or found) or (classes or len(y.unique())) < 2:
        raise Refused(f"need two classes or more, and room for the largest label, {found - 1}")
    return classes or found


def require(condition: bool, rule: str) -> None:
    if not condition:
        raise Refused(f"expected {rule}")
