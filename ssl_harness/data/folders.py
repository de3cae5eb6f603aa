"""Reads a folder of images, or a zip archive of one, into its splits and classes."""

import statistics
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ..errors import UserError, unknown
from ..progress import progress
from ._listing import Listing, _sort_out, list_source, only_pictures
from .images import Collection, Split
from .layouts import Tree, doubtful_classes, find_classes, find_splits, too_deep
from .pictures import blamed_on, opened, read_picture, refuse_unreadable


def keep_pictures(source: str, listing: Listing, skipped: list[str]) -> Listing:
    pictures = only_pictures(listing, skipped)
    if not pictures:
        raise UserError(f"{source} holds no images. {some(_sort_out(skipped)[0])}".strip())
    for parts in pictures:
        refuse_unreadable(f"{source}/{'/'.join(parts)}")
    return pictures


def tiny_imagenet_val(source: str, listing: Listing, val: Tree) -> Tree:
    """Tiny-ImageNet's val/ is flat, with the classes in a table. Treat it as class folders."""
    tables = [parts for parts in listing if parts[-1] == "val_annotations.txt"]
    if not tables:
        return val
    with blamed_on(f"{source}/{'/'.join(tables[0])}"), listing[tables[0]]() as file:
        lines = [line.split() for line in file.read().decode("utf-8", "replace").splitlines()]
    class_of = {line[0]: line[1] for line in lines if len(line) > 1}
    for path in val:
        if path[-1] not in class_of:
            raise UserError(f"{source}: val_annotations.txt gives no class for '{path[-1]}'.")
    return {path: (class_of[path[-1]], path[-1]) for path in val}


def open_split(
    source: str,
    pictures: Listing,
    tree: Tree,
    classes: list[str],
    labelled: bool,
    measure: bool = True,
) -> Split:
    """To `measure` the images' typical side, it reads every header. Without that, the side is 0."""
    class_of = find_classes(source, tree, classes) if labelled else None
    names = sorted(set(class_of.values())) if class_of else []
    if len(names) == 1 and names[0] not in classes:
        class_of = None  # a lone folder such as test/images/ or test/unknown/ is not a class
    paths = sorted(tree, key=lambda path: (class_of[path] if class_of else "", path))
    labels = None
    if class_of:
        index = {name: i for i, name in enumerate(classes)}
        if strangers := [name for name in names if name not in index]:
            hint = unknown("class", strangers[0], classes[:1000])
            raise UserError(f"{source} has a class that its train split lacks: {hint}")
        labels = torch.tensor([index[class_of[path]] for path in paths])
    files, sides = ["/".join(path) for path in paths], []
    for i in progress(range(len(paths)), "checking images", len(paths)) if measure else ():
        with opened(f"{source}/{files[i]}", pictures[paths[i]]) as image:
            sides.append(min(image.size))

    def read(index: Tensor, size: int) -> Tensor:
        pixels = np.empty((len(index), size, size, 3), np.uint8)
        for row, i in enumerate(progress(index.tolist(), "loading images", len(index))):
            pixels[row] = read_picture(f"{source}/{files[i]}", pictures[paths[i]], size)
        return torch.from_numpy(pixels)

    side = statistics.median_low(sides or [0])
    return Split(files, side, read, labels, classes if class_of else ())


def some(names: Iterable[str], most: int = 3) -> str:
    names = [*dict.fromkeys(names)]
    return ", ".join(names[:most]) + (", ..." if len(names) > most else "")


def layout_notes(pictures: Listing, trees: dict[str, Tree], classes: list[str]) -> Iterator[str]:
    """What the layout leaves out, and what it takes although it did not expect it."""
    if left := [path for path in pictures if not any(path in tree for tree in trees.values())]:
        homes = ("/".join(path[:-1]) + "/" if path[1:] else path[0] for path in left)
        yield f"skipped {len(left)} images that belong to no split: {some(homes)}"
    if len(classes) > 1 and (doubtful := doubtful_classes(trees["train"])):
        yield f"warning: these folders are taken as classes, and may not be: {some(doubtful)}"
    if deeper := sum((too_deep(tree, classes) for tree in trees.values()), Counter[str]()):
        yield depth_warning(deeper)


def depth_warning(counts: Counter[str]) -> str:
    ranked = counts.most_common()
    listed = (f"{n} in {name}/" if name else f"{n} outside them" for name, n in ranked)
    return (
        f"warning: some images lie in folders inside their class's folder ({some(listed, 6)}), "
        "and all are used. If some are masks, thumbnails or copies, move those away."
    )


def read_listing(
    source: str, listing: Listing, skipped: list[str], labelled: bool, measure: bool = True
) -> Collection:
    pictures = keep_pictures(source, listing, skipped)
    trees = find_splits(source, pictures, labelled)
    if "val" in trees:
        trees["val"] = tiny_imagenet_val(source, listing, trees["val"])
    class_of = find_classes(source, trees["train"]) if labelled and "train" in trees else None
    classes = sorted(set(class_of.values())) if class_of else []
    opener = partial(open_split, source, pictures, measure=measure)
    found = Collection({kind: partial(opener, tree, classes) for kind, tree in trees.items()})
    found.notes += layout_notes(pictures, trees, classes)
    lost, others = _sort_out(skipped)
    found.notes += [f"warning: skipped {len(lost)} entries: {some(lost)}"] * bool(lost)
    if count := len(skipped) - len(lost):
        listed = some(others or skipped)
        found.notes.append(f"skipped {count} entries that are not images: {listed}")
    return found


def read_folder(path: Path, labelled: bool, measure: bool = True) -> Collection:
    skipped: list[str] = []
    return read_listing(str(path), list_source(path, skipped), skipped, labelled, measure)
