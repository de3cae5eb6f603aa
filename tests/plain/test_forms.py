"""Every accepted form of the same pixels gives the same features, and likewise for labels."""

import numpy as np
import pytest
import torch
from helpers import load
from PIL import Image
from torch import nn

from ssl_harness import embed
from ssl_harness.data.batches import batches_of
from ssl_harness.inputs import as_labels, as_pixels

hypothesis, st = pytest.importorskip("hypothesis"), pytest.importorskip("hypothesis.strategies")
arrays = pytest.importorskip("hypothesis.extra.numpy").arrays
given, settings = hypothesis.given, hypothesis.settings
repeatable = settings(max_examples=60, deadline=None, derandomize=True, database=None)
VALUES = {
    "bytes": lambda x: x,
    "int64": np.int64,
    "floats to 255": np.float32,
    "floats to 1": lambda x: x / 255,
    "half precision": lambda x: np.float16(x / 255),
    "uint16": lambda x: x * np.uint16(257),
    "big-endian": lambda x: (x * np.uint16(257)).astype(">u2"),
    "overshoot": lambda x: x / 255 + 0.08 * (x == 255) - 0.08 * (x == 0),
}
LAYOUTS = {
    "channels last": lambda x: x,
    "channels first": lambda x: x.transpose(0, 3, 1, 2),
    "Fortran": np.asfortranarray,
    "reversed in memory": lambda x: x[::-1].copy()[::-1],
}
HOLDERS = {
    "array": lambda x: x,
    "list": list,
    "tensor": lambda x: torch.tensor(x.astype(x.dtype.newbyteorder("="))),
}


@st.composite
def images(draw, square=True):
    """uint8 [N, H, W, 3], and the same with as few or as many channels as can hold it."""
    n, height = draw(st.sampled_from([1, 2, 4])), draw(st.integers(5, 9))
    width = height if square else draw(st.integers(5, 9))
    x = draw(arrays(np.uint8, (n, height, width, draw(st.sampled_from([1, 3])))))
    x[0, height // 2, width // 2] = 255  # or 0 to 255 could not be told from 0 to 1
    rgb = np.broadcast_to(x, (n, height, width, 3)).copy()
    opaque = np.concatenate([rgb, np.full_like(rgb[..., :1], 255)], axis=3)
    return rgb, draw(st.sampled_from([x, rgb, opaque]))


def one_of(table):
    return st.sampled_from([*table]).map(table.get)


def features(x):
    return embed(nn.Flatten(), x)  # every pixel counts


@repeatable
@given(images(), one_of(VALUES), one_of(LAYOUTS), one_of(HOLDERS))
def test_any_array_gives_the_features_of_the_clean_one(pair, values, layout, holder):
    clean, x = pair
    assert features(holder(layout(values(x)))).equal(features(torch.tensor(clean)))


@repeatable
@given(images(square=False), one_of(VALUES), one_of(LAYOUTS), st.integers(8, 12))
@pytest.mark.filterwarnings("ignore:.*nearly black")
def test_arrays_files_and_pil_images_agree_at_any_size(
    tmp_path_factory, pair, values, layout, size
):
    (clean, x), folder = pair, tmp_path_factory.mktemp("forms")
    x, pictures = layout(values(x)), [*map(Image.fromarray, clean)]
    np.savez(folder / "a.npz", x=x)
    (folder / "files").mkdir()
    for i, picture in enumerate(pictures):
        picture.save(folder / f"files/{i}.png")
    expected = features(as_pixels(pictures, size))
    assert features(as_pixels(x, size)).equal(expected)
    for source in folder / "files", folder / "a.npz":
        (batch,) = batches_of(source, size, [])
        assert features(batch.pixels).equal(expected)


@pytest.mark.parametrize("mode", ["P", "1", "L", "LA", "RGBA", "CMYK", "I;16"])
def test_a_pil_image_of_any_mode_and_orientation_gives_its_files_pixels(tmp_path, mode):
    noise = np.random.default_rng(0).integers(0, 256, (9, 12, 4), np.uint8)
    image = Image.fromarray(noise[..., 0] * np.uint16(257) if mode == "I;16" else noise)
    exif, path = Image.Exif(), tmp_path / ("a.jpg" if mode == "CMYK" else "a.png")
    exif[274] = 6  # it was taken on its side
    image.convert(mode).save(path, exif=exif)
    (batch,) = batches_of(path, 8, [])
    with Image.open(path) as opened:
        assert as_pixels(opened, 8).equal(batch.pixels)
        assert not as_pixels(image.convert(mode), 8).equal(batch.pixels)


LABELS = {
    "column": lambda y: y[:, None],
    "floats": np.float32,
    "uint16": np.uint16,
    "one-hot": lambda y: np.eye(3)[y],
}


@settings(repeatable, max_examples=20)
@given(st.permutations([0, 1, 2] * 4), one_of(LABELS), one_of(HOLDERS))
def test_labels_mean_the_same_in_a_file_and_in_python(tmp_path_factory, labels, form, holder):
    x, y = np.full((12, 8, 8), 99, np.uint8), form(np.array(labels))
    path = tmp_path_factory.mktemp("labels") / "a.npz"
    np.savez(path, x_train=x, y_train=y, x_test=x + 1, y_test=y)
    assert as_labels(holder(y), 12).tolist() == load(path)[0].y.tolist() == labels
