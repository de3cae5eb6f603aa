"""Reads a folder of images, or a zip archive of one. An archive is read in place, not unpacked."""

import os
import statistics
import zipfile
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np
import torch
from torch import Tensor

from ..errors import UserError, unknown
from ..progress import progress
from .images import Collection, Split
from .layouts import Parts, Tree, find_classes, find_splits
from .pictures import SUFFIXES, UNREADABLE, Opener, is_picture, opened, read_picture

Listing = dict[Parts, Opener]


def is_junk(name: str) -> bool:
    """What operating systems and tools leave behind."""
    leftovers = ("__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin")
    return name.startswith(".") or name.lower() in leftovers


def open_file(path: Path) -> IO[bytes]:
    return path.open("rb")


def list_folder(folder: Path, skipped: list[str], above: tuple[Path, ...] = ()) -> Listing:
    """Every file below `folder`. Links are followed, unless they lead back up."""
    listing: Listing = {}
    above = (*above, folder.resolve())
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        path = Path(entry.path)
        if is_junk(entry.name) or (entry.is_dir() and path.resolve() in above):
            skipped.append(entry.name)
        elif entry.is_dir():
            inner = list_folder(path, skipped, above)
            listing |= {(entry.name, *parts): opener for parts, opener in inner.items()}
            skipped += [] if inner else [f"{entry.name}/"]
        elif entry.is_file() or not path.exists():  # a broken link is named when it is read
            listing[entry.name,] = partial(open_file, path)
        else:
            skipped.append(entry.name)
    return listing


def list_archive(path: Path, skipped: list[str]) -> Listing:
    try:
        archive = zipfile.ZipFile(path)
    except zipfile.BadZipFile:
        raise UserError(f"{path} is damaged, or only half downloaded. Fetch it again.") from None
    listing: Listing = {}
    for entry in archive.infolist():
        parts = tuple(part for part in entry.filename.replace("\\", "/").split("/") if part != ".")
        if entry.is_dir():
            continue
        if any(map(is_junk, parts)):
            skipped.append(entry.filename)
        else:
            listing[parts] = partial(archive.open, entry)
    return listing


def keep_pictures(source: str, listing: Listing, skipped: list[str]) -> Listing:
    pictures = {}
    for parts in sorted(listing):
        suffix = os.path.splitext(parts[-1])[1].lower()
        if suffix in UNREADABLE:
            raise UserError(
                f"{source}: cannot read '{'/'.join(parts)}'. Convert it to JPEG or PNG."
            )
        if suffix in SUFFIXES or is_picture(listing[parts]):
            pictures[parts] = listing[parts]
        else:
            skipped.append("/".join(parts))
    if not pictures:
        raise UserError(f"{source} holds no images.")
    return pictures


def tiny_imagenet_val(source: str, listing: Listing, val: Tree) -> Tree:
    """Tiny-ImageNet's val/ is flat, with the classes in a table. Treat it as class folders."""
    tables = [parts for parts in listing if parts[-1] == "val_annotations.txt"]
    if not tables:
        return val
    with listing[tables[0]]() as file:
        lines = [line.split() for line in file.read().decode("utf-8", "replace").splitlines()]
    class_of = {line[0]: line[1] for line in lines if len(line) > 1}
    for path in val:
        if path[-1] not in class_of:
            raise UserError(f"{source}: val_annotations.txt gives no class for '{path[-1]}'.")
    return {path: (class_of[path[-1]], path[-1]) for path in val}


def open_split(
    source: str, pictures: Listing, tree: Tree, classes: list[str], labelled: bool
) -> Split:
    """Reads every header, so that an empty or oversized file is named before any is decoded."""
    class_of = find_classes(source, tree, classes) if labelled else None
    names = sorted(set(class_of.values())) if class_of else []
    if len(names) == 1 and names[0].lower() == "images" and names[0] not in classes:
        class_of = None  # test/images/ is a flat folder, and no class
    paths = sorted(tree, key=lambda path: (class_of[path] if class_of else "", path))
    labels = None
    if class_of:
        index = {name: i for i, name in enumerate(classes)}
        for name in names:
            if name not in index:
                hint = unknown("class", name, classes[:1000])
                raise UserError(f"{source} has a class that its train split lacks: {hint}")
        labels = torch.tensor([index[class_of[path]] for path in paths])
    files, sides = ["/".join(path) for path in paths], []
    for path, file in progress(zip(paths, files, strict=True), "checking images", len(paths)):
        with opened(f"{source}/{file}", pictures[path]) as image:
            sides.append(min(image.size))

    def read(index: Tensor, size: int) -> Tensor:
        pixels = np.empty((len(index), size, size, 3), np.uint8)
        for row, i in enumerate(progress(index.tolist(), "loading images", len(index))):
            pixels[row] = read_picture(f"{source}/{files[i]}", pictures[paths[i]], size)
        return torch.from_numpy(pixels)

    return Split(files, statistics.median_low(sides), read, labels, classes if class_of else ())


def read_listing(source: str, listing: Listing, skipped: list[str], labelled: bool) -> Collection:
    pictures = keep_pictures(source, listing, skipped)
    trees = find_splits(source, pictures, labelled)
    if "val" in trees:
        trees["val"] = tiny_imagenet_val(source, listing, trees["val"])
    class_of = find_classes(source, trees["train"]) if labelled and "train" in trees else None
    classes = sorted(set(class_of.values())) if class_of else []
    found = Collection({k: partial(open_split, source, pictures, trees[k], classes) for k in trees})
    if skipped:
        examples = ", ".join([*dict.fromkeys(skipped)][:3]) + (", ..." if len(skipped) > 3 else "")
        found.notes.append(f"skipped {len(skipped)} entries that are no images: {examples}")
    return found


def read_folder(path: Path, labelled: bool) -> Collection:
    skipped: list[str] = []
    listing = list_folder(path, skipped) if path.is_dir() else list_archive(path, skipped)
    return read_listing(str(path), listing, skipped, labelled)
