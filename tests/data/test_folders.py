"""Folders of images as people keep them."""

import io
import os
import random
import re
import shutil
import zipfile
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from helpers import load, plan_of, scenes, write_folder
from PIL import Image, ImageDraw, ImageOps

from ssl_harness.data.batches import batches_of
from ssl_harness.data.folders import masks_among
from ssl_harness.data.sources import Sources
from ssl_harness.errors import UserError

JUNK = [".DS_Store", "._a.jpg", "Thumbs.db", ".ipynb_checkpoints/a.png", "__MACOSX/a/b.png"]


def tree(splits=("train", "test"), classes=("cat", "dog"), each=3):
    return [f"{s}/{c}/{i}.png".lstrip("/") for s in splits for c in classes for i in range(each)]


def contents(images):
    pairs = zip(images.x, images.y, strict=True)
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


@pytest.mark.parametrize("twin", [" cat", "Cat"])
def test_classes_that_differ_only_in_case_or_spaces_are_refused(tmp_path, twin):
    write_folder(tmp_path, [*tree(classes=("cat", "dog")), f"train/{twin}/9.png"])
    if len([*(tmp_path / "train").iterdir()]) == 3:  # some file systems ignore the case
        with pytest.raises(UserError, match=f"are '{twin}', 'cat' one class"):
            load(tmp_path)


def test_an_unlabelled_split_is_pre_trained_on_when_asked_and_test_images_never(run, tmp_path):
    write_folder(tmp_path / "a", [*tree(), *(f"unlabelled/{i}.png" for i in range(5))])
    run("p1 --dry-run --data", tmp_path / "a", "--pretrain-data", tmp_path / "a")
    assert "a: 5 pre-training images" in run.printed
    write_folder(tmp_path / "b", tree([""], each=10))
    both = run.arguments("p1 --data", tmp_path / "b", "--pretrain-data", tmp_path / "b")
    inputs = plan_of(both).jobs[0]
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
        ([*tree(("train",)), "extra/cat/0.png"], "'extra'"),
        ([*tree(("val", "test")), "extra/cat/0.png"], "'extra'"),
        (["train/1.png", "test/1.png"], "Labels in a table"),
        (["images/train/1.png", "images/train/2.png"], "Labels in a table"),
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


@pytest.mark.slow
def test_sixty_unbalanced_images_get_through_the_quick_tour(run, tmp_path):
    counts = {"common": 50, "rare": 7, "pair": 2, "lone": 1}
    write_folder(tmp_path / "few", [f"{c}/{i}.png" for c, n in counts.items() for i in range(n)])
    rows = run("--folds 5 --batch-size 128 --fold-batch-size 128 --data", tmp_path / "few")
    assert np.isfinite([row["value"] for row in rows]).all()
    assert {row["labels"] for row in rows if row["metric"] == "accuracy"} == {1.0}


@pytest.mark.parametrize("splits", [[""], ["train", "test"]])
@pytest.mark.parametrize("mask", ["masks/{}.png", "{}_mask.png", "GT/m{}.png", "{}-seg_1.png"])
def test_masks_are_left_out_and_counted_but_a_class_may_be_called_so(tmp_path, splits, mask):
    write_folder(tmp_path, names := tree(splits, ("mask", "no_mask"), 5))
    clean = [images.key for images in load(tmp_path)[:2]]
    for name in map(Path, names):
        (path := tmp_path / name.parent / mask.format(name.stem)).parent.mkdir(exist_ok=True)
        Image.fromarray(np.tri(8, dtype=np.uint8)).save(path)
    *sets, notes = load(tmp_path)
    assert [images.key for images in sets] == clean and "left out 10 masks" in notes
    assert len(Sources(tmp_path).unlabelled(str(tmp_path), "pre-training", 8)) == 10


def test_a_table_beside_the_folders_is_named_and_a_closed_folder_is_refused(tmp_path, monkeypatch):
    write_folder(tmp_path, tree([""], ("part_1", "part_2"), 5))
    (tmp_path / "metadata.csv").touch()
    assert re.search("warning: .*part_1, part_2.*metadata.csv", load(tmp_path)[2])

    def closed(path, scandir=os.scandir):
        if Path(path).name == "part_2":
            raise PermissionError(13, "Permission denied")
        return scandir(path)

    monkeypatch.setattr(os, "scandir", closed)
    with pytest.raises(UserError, match=r"cannot read part_2 \(Permission"):
        load(tmp_path)


@pytest.mark.parametrize(
    "stray", ["seg_pred/seg_pred/0.png", "extra/cat/0.png", "banner.png", "seg_pred/0.png"]
)
def test_what_lies_beside_two_splits_is_skipped_with_a_note(tmp_path, stray):
    write_folder(tmp_path, [*tree(("seg_train/seg_train", "seg_test/seg_test")), stray])
    train, test, notes = load(tmp_path)
    assert (len(train), len(test)) == (6, 6)
    assert f"skipped 1 images that belong to no split: {stray.removesuffix('0.png')}" in notes


@pytest.mark.parametrize("inside", ["", "unknown/", "images/", "test/"])
@pytest.mark.parametrize("splits", [["train"], ["train", "val"]])
def test_a_test_split_with_no_labels_is_what_ood_scores(run, tmp_path, inside, splits):
    loose, source = [f"test/{inside}{i}.png" for i in range(3)], tmp_path / "photos"
    write_folder(source, [*tree(splits, each=5), *loose])
    plan = plan_of(run.arguments("p1 --data", source, "--ood", source))
    inputs = plan.jobs[0]
    assert inputs.ood[0].files == loose and not {*loose} & {*inputs.test.files}
    assert f"skipped the test split: {loose[0]} has no label" in "".join(plan.sources.notes)


def test_no_test_image_is_also_learned_from(run, tmp_path):
    write_folder(tmp_path / "a", tree())
    shutil.copytree(tmp_path / "a/test/dog", tmp_path / "more")
    shutil.copytree(tmp_path / "a/train/cat", tmp_path / "more/others")
    plan = plan_of(run.arguments("p1 --data", tmp_path / "a", "--pretrain-data", tmp_path / "more"))
    assert plan.jobs[0].unlabelled.files == [f"others/{i}.png" for i in range(3)]
    for i in (0, 2):
        with Image.open(tmp_path / f"a/test/cat/{i}.png") as image:
            image.save(tmp_path / f"a/train/dog/copy{i}.bmp")
    _, test, notes = load(tmp_path / "a")
    assert (
        len(test) == 4
        and "left out 2 test images that have a twin in training, such as test/cat/0" in notes
    )


def test_classes_that_are_too_small_to_be_tested_are_named(tmp_path):
    write_folder(tmp_path, [*tree([""], each=5), "lone/0.png", "pair/0.png", "pair/1.png"])
    assert re.search("2 of its 4 classes have no test image.*'lone', 'pair'", load(tmp_path)[2])


@pytest.mark.parametrize("out", ["runs/quick-cpu", ".", "cat/results"])
def test_our_own_output_is_never_data(run, tmp_path, monkeypatch, out):
    write_folder(tmp_path / "photos", tree([""], ("cat", "figures", "reports"), 10))
    monkeypatch.chdir(tmp_path / "photos")
    clean = [images.key for images in load(".")[:2]]
    for seed in 0, 1:
        run(f"p1 --methods Random --seeds {seed} --data .", out=Path(out))
    write_folder(Path(out), ["figures/pairs.png", "reports/0001/figures/pairs.png"])
    for folder, table, picture in ("a", "predictions", "certainty"), ("b", *["comparison"] * 2):
        write_folder(Path(folder), [f"{picture}.png"])
        Path(folder, f"{table}.csv").touch()
    for source in ".", shutil.make_archive(tmp_path / "zipped", "zip", "."):
        assert [images.key for images in load(source)[:2]] == clean


def test_an_archive_with_a_password_is_refused_and_a_corrupt_note_is_skipped(tmp_path):
    write_folder(tmp_path / "photos", tree())
    path = Path(shutil.make_archive(tmp_path / "photos", "zip", tmp_path / "photos"))
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("train/notes.txt", "to do")
    path.write_bytes(content := path.read_bytes().replace(b"to do", b"to go"))
    assert "not images: train/notes.txt" in load(path)[2]
    path.write_bytes(re.sub(rb"(?s)(PK\x01\x02....)\0", b"\\1\1", content))  # the encrypted flag
    with pytest.raises(UserError, match="has a password"):
        load(path)


def test_an_exact_name_wins_and_two_flat_folders_of_one_kind_are_classes(tmp_path):
    write_folder(tmp_path / "a", tree(("Training", "train_aug", "Test", "test-multiple_fruits")))
    train, test, notes = load(tmp_path / "a")
    assert (len(train), len(test)) == (
        6,
        6,
    ) and "skipped 12 images that belong to no split" in notes
    write_folder(tmp_path / "b", tree([""], ("freight_train", "passenger_train"), 5))
    assert load(tmp_path / "b")[0].classes == ["freight_train", "passenger_train"]


@pytest.mark.parametrize(
    "paths, named",
    [
        ([*tree(), "train/unlabeled/0.png"], "unlabeled"),
        (tree(classes=("images", "masks")), "images, masks"),
        (tree(("", "cells"), each=5), "cells"),
    ],
)
def test_a_folder_that_is_hardly_a_class_is_refused(tmp_path, paths, named):
    write_folder(tmp_path, paths)
    with pytest.raises(UserError, match=named):
        load(tmp_path)


def test_a_zip_from_macos_keeps_its_accents(tmp_path):
    write_folder(
        tmp_path / "new", [f"{c}/{i}.png" for c in ("cafeXX", "dog", "fox") for i in range(5)]
    )
    path = tmp_path / shutil.make_archive(tmp_path / "mac", "zip", tmp_path / "new")
    path.write_bytes(path.read_bytes().replace(b"cafeXX", "cafe\u0301".encode()))
    assert load(path)[0].classes == ["caf\u00e9", "dog", "fox"]


def test_deflate64_is_not_blamed_on_an_image(tmp_path):
    with zipfile.ZipFile(tmp_path / "big.zip", "w") as archive:
        archive.writestr("cat/0.png", "packed")
        archive.filelist[0].compress_type = 9
    with pytest.raises(UserError, match="unpack it"):
        load(tmp_path / "big.zip")


@pytest.mark.parametrize("classes", [("with_mask", "without_mask"), ("with_mask", "labels", "cat")])
def test_photos_in_a_folder_that_is_named_like_masks_are_kept(tmp_path, classes):
    names = [f"{name}/{name}/{i}.png" for name in classes for i in range(5)]
    write_folder(tmp_path, [*names, f"{classes[0]}/{classes[0]}/man_with_mask.png"])
    train, test, notes = load(tmp_path)
    assert len(train) + len(test) == len(names) + 1 and "left out" not in notes
    assert len(Sources(tmp_path).unlabelled(str(tmp_path), "pre-training", 8)) == len(names) + 1


def test_a_mask_is_known_by_its_flat_colours(tmp_path):
    write_folder(tmp_path, [*tree([""], each=5), "cat/masks/photo.png"])
    Image.fromarray(np.tri(40, dtype=np.uint8) * 255).save(tmp_path / "cat/masks/outline.png")
    assert "left out 1 masks, such as cat/masks/outline.png" in load(tmp_path)[2]


@pytest.mark.parametrize("top", ["Dataset", "archive/Dataset"])
def test_class_folders_beside_a_flat_folder_are_refused_and_clips_in_every_class_are_not(
    tmp_path, top
):
    write_folder(tmp_path / "a", [*tree([top], each=5), "Examples/0.png", "Examples/1.png"])
    with pytest.raises(UserError, match="Examples, .*which are cat, dog|Examples, or .* cat, dog"):
        load(tmp_path / "a")
    write_folder(tmp_path / "b", tree(("cat", "dog"), ("clip1", "clip2")))
    assert "the classes are cat, dog, and not" in load(tmp_path / "b")[2]


def test_the_test_images_of_a_source_in_parts_are_not_pre_trained_on(tmp_path):
    splits = "part1/train", "part1/test", "part2/Train", "part2/val", "part3/test"
    write_folder(tmp_path, tree(splits))
    images = (sources := Sources(tmp_path)).unlabelled(str(tmp_path), "pre-training", 8)
    assert sorted(images.files) == tree(("part1/train", "part2/Train", "part3/test"))
    assert "12 other images are left out" in sources.notes[0]


@pytest.mark.parametrize("name", ["Tracer GT/{}.png", "Trail/{}_mask.png", "Labels/{}.jpg"])
@pytest.mark.parametrize("kind", ["colour", "gray", "on white"])
def test_a_photo_is_never_a_mask_whatever_its_name(tmp_path, name, kind):
    photos = iter(scenes(12, 40).byte().numpy())
    for top, each, i in product(("Bikes", "Cars"), ("Trail/{}.png", name), range(3)):
        photo = Image.fromarray(next(photos)).convert("L" if kind == "gray" else "RGB")
        (path := tmp_path / top / each.format(i)).parent.mkdir(parents=True, exist_ok=True)
        ImageOps.expand(photo, 50 * (kind == "on white"), "white").save(path)
    assert "masks" not in load(tmp_path)[2]
    assert sum(len(batch.files) for batch in batches_of(tmp_path, 8, ["Bikes", "Cars"])) == 12


@pytest.mark.parametrize("file, colours", [("a.jpg", 1), ("a.png", 25)])
def test_compressed_masks_and_those_of_many_objects_are_left_out(tmp_path, file, colours):
    write_folder(tmp_path, [*tree([""], each=5), "cat/masks/photo.png"])
    mask = Image.new("L", (200, 200))
    for i in range(colours):
        ImageDraw.Draw(mask).circle((30 + i % 5 * 35, 30 + i // 5 * 35), 28, 255 - 9 * i)
    mask.save(tmp_path / "cat/masks" / file)
    assert f"left out 1 masks, such as cat/masks/{file}" in load(tmp_path)[2]


@pytest.mark.parametrize("quality", [75, 95])
def test_a_mask_of_several_colours_is_recognised_through_jpeg(quality):
    mask, file = Image.new("RGB", (500, 375)), io.BytesIO()
    for i, colour in enumerate([(128, 0, 0), (0, 128, 0), (192, 128, 128)]):
        ImageDraw.Draw(mask).ellipse(
            [30 + 150 * i, 40 + 60 * i, 160 + 150 * i, 190 + 60 * i], colour
        )
    mask.save(file, "JPEG", quality=quality)
    files = {("1.jpg",): None, ("masks", "1.jpg"): lambda: io.BytesIO(file.getvalue())}
    assert masks_among({path: path for path in files}, files) == {("masks", "1.jpg")}
