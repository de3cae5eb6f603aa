"""Arrays as people keep them."""

import random
import zipfile

import numpy as np
import pytest
from helpers import load, pictures, write_folder, write_npz

from ssl_harness.data.batches import batches_of
from ssl_harness.errors import UserError

KEYS = [
    ("x_train", "y_train", "x_test", "y_test"),
    ("train_images", "train_labels", "test_images", "test_labels"),
    ("X_train", "Y_train", "X_val", "Y_val"),
    ("trainX", "trainY", "testX", "testY"),
]
PIXELS = [lambda x: x, lambda x: x / 255, np.float32, np.int64, lambda x: x * np.uint16(257)]
LABELS = [
    lambda y: y,
    lambda y: y[:, None].astype(np.uint8),
    lambda y: np.array([3, 7, 20])[y],
    lambda y: y + 1.0,
    lambda y: np.eye(3)[y],
    lambda y: np.array(["ant", "bee", "cat"])[y],
]


@pytest.mark.parametrize("seed", range(30))
def test_any_ordinary_form_equals_the_clean_one(tmp_path, seed):
    r = random.Random(seed)
    x, y = pictures(18, size=r.choice([8, 11]), seed=seed)
    y[12:] = 1 + y[12:] % 2  # the test split lacks a class
    forms = [x, x.transpose(0, 3, 1, 2), np.asfortranarray(x)]
    if seed % 2:
        x = x[..., :1].repeat(3, axis=3)
        forms = [x[..., 0], x[..., :1], x[:, None, :, :, 0]]
    loaded = []
    for keys, a, b in (
        (KEYS[0], x, y),
        (r.choice(KEYS), r.choice(PIXELS)(r.choice(forms)), r.choice(LABELS)(y)),
    ):
        np.savez(
            tmp_path / "a.npz", **dict(zip(keys, (a[:12], b[:12], a[12:], b[12:]), strict=True))
        )
        loaded.append(load(tmp_path / "a.npz")[:2])
    for clean, odd in zip(*loaded, strict=True):
        assert odd.x.equal(clean.x) and odd.y.equal(clean.y) and odd.key == clean.key
    assert loaded[1][1].y.tolist() == y[12:].tolist()


def test_a_folder_and_an_array_of_the_same_images_agree(tmp_path):
    written = write_folder(
        tmp_path / "f", [f"{c}/{i}.png" for c in "ab" for i in range(5)], size=20
    )
    np.savez(tmp_path / "a.npz", images=np.stack([*written.values()]), labels=[0] * 5 + [1] * 5)
    assert load(tmp_path / "f")[0].key == load(tmp_path / "a.npz")[0].key


def test_class_names_follow_the_label_values(tmp_path):
    labels = {"y_train": [0, 3] * 24, "y_test": [3] * 12}
    train, test, _ = load(write_npz(tmp_path / "a.npz", classes=list("abcd"), **labels))
    assert train.classes == ["a", "d"] and test.y.tolist() == [1] * 12
    with pytest.raises(UserError, match="4 names for the labels 1, 2, 3"):
        load(
            write_npz(
                tmp_path / "a.npz", classes=list("abcd"), y_train=[1, 2, 3] * 16, y_test=[3] * 12
            )
        )


@pytest.mark.parametrize(
    "change, named",
    [
        ({"y_test": [5] * 12}, "the class 5"),
        ({"y_train": [0, 1, 2]}, "48 images, but 'y_train' 3 labels"),
        ({"y_train": np.linspace(0, 1, 48)}, "whole numbers"),
        ({"y_train": np.ones((48, 3))}, "one class for each image"),
        ({"y_train": [-1, 0, 1] * 16}, "negative labels"),
        ({"x_train": np.zeros((48, 192))}, r"shape \(48, 192\)"),
        ({"x_train": np.full((48, 8, 8), -2.0)}, "runs from -2"),
        ({"x_train": np.full((48, 8, 8), np.nan)}, "runs from nan"),
        ({"train_images": np.zeros((48, 8, 8))}, "same role"),
    ],
)
def test_an_ambiguous_array_is_refused_by_name(tmp_path, change, named):
    with pytest.raises(UserError, match=named):
        load(write_npz(tmp_path / "a.npz", **change))


@pytest.mark.parametrize("factor", [4, 16, 64])
def test_fewer_bits_in_sixteen_are_refused(tmp_path, factor):
    with pytest.raises(UserError, match="runs from 0 to"):
        load(write_npz(tmp_path / "a.npz", x_train=pictures(48)[0] * np.uint16(factor)))


def test_nothing_is_unpickled(tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "wb")

    with pytest.raises(UserError, match="pickled"):
        load(write_npz(tmp_path / "a.npz", y_train=np.array([Trap()] * 48)))
    assert "skipped the arrays classes" in load(write_npz(tmp_path / "b.npz", classes=[Trap()]))[2]
    assert not (tmp_path / "ran").exists()


def test_half_a_file_is_named(run):
    run.data.write_bytes(run.data.read_bytes()[:5000])
    assert "toy.npz (File is not a zip" in run.fails()


def test_labels_without_their_images_are_named(tmp_path):
    x, y = pictures(30)
    np.savez(tmp_path / "half.npz", x_train=x, y_train=y, y_test=y)
    assert "skipped the arrays y_test" in load(tmp_path / "half.npz")[2]


@pytest.mark.parametrize(
    "shape, cause", [((1, 26000, 26000, 3), "megapixels"), ((9, 9000, 9000, 3), "GB")]
)
def test_images_that_are_too_large_to_unpack_are_refused_by_their_header(
    tmp_path, monkeypatch, shape, cause
):
    monkeypatch.setattr("ssl_harness.data.images.memory_limit", lambda: 10**9)
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive, archive.open("x.npy", "w") as file:
        header = {"descr": "|u1", "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
    with pytest.raises(UserError, match=f"{cause}.*Save smaller images"):
        next(batches_of(tmp_path / "a.npz", 8, ["a", "b"]))


def test_predict_reads_large_images_a_few_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr("ssl_harness.data.arrays.CHUNK_BYTES", 2 * 8 * 8 * 3)
    np.savez(tmp_path / "a.npz", x=pictures(3)[0])
    assert [batch.files for batch in batches_of(tmp_path / "a.npz", 8, [])] == [
        ["x[0]", "x[1]"],
        ["x[2]"],
    ]
