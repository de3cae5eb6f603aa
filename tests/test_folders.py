"""Folders of images as people keep them."""

import random
import shutil
import zipfile

import numpy as np
import pytest
from helpers import load, write_folder

from ssl_harness.data.sources import Sources
from ssl_harness.errors import UserError
from ssl_harness.options.cli import parse
from ssl_harness.work.plan import make_plan

JUNK = [".DS_Store", "._a.jpg", "Thumbs.db", ".ipynb_checkpoints/a.png", "__MACOSX/a/b.png"]


def tree(splits=("train", "test"), classes=("cat", "dog"), each=3):
    return [f"{s}/{c}/{i}.png".lstrip("/") for s in splits for c in classes for i in range(each)]


def contents(images):
    pairs = zip(images.pixels, images.y, strict=True)
    return sorted((images.classes[label], pixels.numpy().tobytes()) for pixels, label in pairs)


@pytest.mark.parametrize("seed", range(12))
def test_any_ordinary_folder_gives_each_image_once_under_its_own_class(tmp_path, seed):
    r = random.Random(seed)
    names = ["a b", "café", "猫", "$x$", "=1+1", "10", "9", "train station", "images", "Zebra"]
    classes = r.sample(names, r.randint(2, 5))
    top = r.choice(["", "archive/", "a/b/"])
    splits = r.choice(["train", "Train", "TRAINING"]), r.choice(["test", "VAL", "valid", "Test"])
    truth = [{}, {}]
    for found, split, present in zip(
        truth, splits, (classes, classes[1:] + classes[-1:]), strict=True
    ):
        for name in present:
            for i in range(r.randint(2, 4)):
                inner, suffix = r.choice(["", "2019/"]), r.choice([".png", ".PNG", ".JPG", ""])
                found[f"{top}{split}/{name}/{inner}{i}{suffix}"] = name
    source = tmp_path / "photos"
    written = write_folder(source, [*truth[0], *truth[1]])
    for folder in [source, *(path for path in source.rglob("*") if path.is_dir())]:
        write_folder(folder, r.sample(JUNK, 2))
        (folder / "notes.txt").write_bytes(b"to do")
    if seed % 2:
        source = shutil.make_archive(source, "zip", source)
    *loaded, notes = load(source)
    for images, found in zip(loaded, truth, strict=True):
        assert list(images.classes) == sorted(classes)
        assert contents(images) == sorted((c, written[p].tobytes()) for p, c in found.items())
    assert "skipped" in notes and f"{len(truth[0])} train images" in notes


def test_class_folders_get_a_seeded_stratified_split_and_train_may_be_a_class(tmp_path):
    write_folder(tmp_path, tree([""], ("bus", "car", "train"), 10))
    train, test, notes = load(tmp_path)
    assert train.y.bincount().tolist() == [8] * 3 and test.y.bincount().tolist() == [2] * 3
    assert not set(train.files) & set(test.files) and test.files == load(tmp_path)[1].files
    assert "no test split" in notes


def test_a_flat_test_split_gives_way_to_a_labelled_val_and_both_are_announced(tmp_path):
    write_folder(tmp_path, [*tree(("train", "val")), "test/1.png", "test/2.png"])
    _, test, notes = load(tmp_path)
    assert len(test) == 6 and "skipped the test split" in notes and "validation split" in notes


def test_classes_are_listed_and_near_twins_get_a_warning(tmp_path):
    write_folder(tmp_path, tree(classes=("cat", " cat", "dog")))
    assert "' cat' 3, 'cat' 3, 'dog' 3. warning: [' cat', 'cat']" in load(tmp_path)[2]


def test_an_unlabelled_split_is_pre_trained_on_when_asked_and_test_images_never(run, tmp_path):
    write_folder(tmp_path / "a", [*tree(), *(f"unlabelled/{i}.png" for i in range(5))])
    run("p1 --dry-run --data", tmp_path / "a", "--pretrain-data", tmp_path / "a")
    assert "a: 5 pre-training images" in run.printed
    write_folder(tmp_path / "b", tree([""], each=10))
    both = run.arguments("p1 --data", tmp_path / "b", "--pretrain-data", tmp_path / "b")
    inputs = make_plan(parse(both)).jobs[0].inputs
    assert len(inputs.unlabelled) == 16 and not {*inputs.unlabelled.files} & {*inputs.test.files}


def test_a_scan_with_no_suffix_is_not_skipped(tmp_path):
    write_folder(tmp_path, tree())
    (tmp_path / "train/cat/IM0001").write_bytes(bytes(128) + b"DICM")
    with pytest.raises(UserError, match="IM0001"):
        load(tmp_path)


def test_a_flat_folder_is_unlabelled(tmp_path):
    write_folder(tmp_path, [f"{i}.png" for i in range(5)])
    for purpose in ("pre-training", "OOD"):
        assert len(Sources(tmp_path).unlabelled(str(tmp_path), purpose, 8)) == 5
    with pytest.raises(UserError, match="has no labels"):
        load(tmp_path)


@pytest.mark.parametrize(
    "paths, named",
    [
        ([*tree(), "test/dogs/0.png"], "'dogs'. Did you mean 'dog'"),
        ([*tree(), "train/stray.png"], "train/stray.png"),
        ([*tree(), "extra/cat/0.png"], "'extra'"),
        (tree(("train", "Training", "test")), "both 'Training' and 'train'"),
        (tree(("cat", "dog"), ("train", "test")), "'cat' would be a class"),
        (tree(("val", "test")), "no train split"),
        (tree(classes=("cat",)), "one class, 'cat'"),
        ([*tree(), "train/cat/IMG_1.HEIC"], "IMG_1.HEIC"),
        ([*tree([""]), "test/0.png"], "'test' looks like a split"),
        ([*tree([""]), "unlabelled/0.png"], "'unlabelled' looks like a split"),
        (tree([""], ("test_tube", "train_station")), "found the splits test and train"),
        ([*tree(), "train/cat/1.RAF"], "1.RAF"),
        ([".DS_Store"], "holds no images"),
    ],
)
def test_an_ambiguous_folder_is_refused_by_name(tmp_path, paths, named):
    write_folder(tmp_path, paths)
    with pytest.raises(UserError, match=named):
        load(tmp_path)


@pytest.mark.parametrize("kept", [0, 100])
def test_an_empty_or_truncated_image_is_named_before_training(run, tmp_path, kept):
    write_folder(tmp_path / "photos", tree())
    broken = tmp_path / "photos/test/dog/1.png"
    broken.write_bytes(broken.read_bytes()[:kept])
    assert "test/dog/1.png" in run.fails("--data", tmp_path / "photos")
    assert not run.out.exists()


def test_an_archive_is_read_in_place_and_writes_nothing(tmp_path):
    write_folder(tmp_path / "photos", tree())
    path = shutil.make_archive(tmp_path / "in" / "photos", "zip", tmp_path / "photos")
    with zipfile.ZipFile(path, "a") as archive:
        archive.write(tmp_path / "photos/train/cat/0.png", "../escaped.png")
    before = sorted(tmp_path.rglob("*"))
    assert len(load(path)[0]) == 6 and sorted(tmp_path.rglob("*")) == before


def test_sixty_unbalanced_images_get_through_the_quick_tour(run, tmp_path):
    counts = {"common": 50, "rare": 7, "pair": 2, "lone": 1}
    write_folder(tmp_path / "few", [f"{c}/{i}.png" for c, n in counts.items() for i in range(n)])
    rows = run("--folds 5 --batch-size 128 --fold-batch-size 128 --data", tmp_path / "few")
    assert np.isfinite([row["value"] for row in rows]).all()
    assert {row["labels"] for row in rows if "labels" in row} == {1.0}
