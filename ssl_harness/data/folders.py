"""What the paths in a folder of images mean: which are splits, and which are classes."""

import re
import statistics
import unicodedata
from collections import defaultdict
from collections.abc import Collection
from functools import partial

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ..errors import UserError, blamed_on, some, unknown
from ..progress import progress
from .images import Note, Split, Splits
from .listing import UNREADABLE, Listing, Opener, Parts, opened, read_picture

Tree = dict[Parts, Parts]  # each image's full path -> what is left of it below this level
SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev", "eval"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
    **dict.fromkeys(("unlabeled", "unlabelled"), "unlabelled"),
}
NEVER_A_CLASS = SPLIT_WORDS.keys() - {"train"}
IMAGES = r"(?i)images?|imgs?"
OUR_TABLES = "predictions.csv", "comparison.csv", "watch.csv"
MASKS = r"(?i)(.*[_ -])?(masks?|segs?|segmentations?|gt|ground.?truth|labels?|annotations?)"


def split_named(name: str) -> str | None:
    """'Train', 'seg_train', 'trainSet' and 'train2017' all name the training split."""
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    words = [re.sub(r"(set|data|images)$", "", word) for word in words]
    kinds = {SPLIT_WORDS[word] for word in words if word in SPLIT_WORDS}
    return kinds.pop() if len(kinds) == 1 else None


def branches(tree: Tree) -> tuple[dict[str, Tree], list[Parts]]:
    """The subfolders at this level, and the images that lie loose beside them."""
    folders: dict[str, Tree] = defaultdict(dict)
    for path, rest in tree.items():
        if len(rest) > 1:  # macOS spells accents its own way
            folders[unicodedata.normalize("NFC", rest[0])][path] = rest[1:]
    return dict(sorted(folders.items())), [path for path, rest in tree.items() if len(rest) == 1]


def is_nested(tree: Tree) -> bool:
    return any(len(rest) > 1 for rest in tree.values())


def unwrap(tree: Tree, classes: Collection[str] = ()) -> Tree:
    """Step into a lone folder of folders, such as unzipping leaves."""
    folders, loose = branches(tree)
    if loose or len(folders) != 1:
        return tree
    ((name, inner),) = folders.items()
    return unwrap(inner, classes) if is_nested(inner) and name not in classes else tree


def find_splits(source: str, paths: Collection[Parts], labelled: bool) -> dict[str, Tree]:
    """The images of each split. With no splits, all are "train".

    A training split and one more settle the layout, and whatever lies beside them is left out.
    """
    tree = unwrap({path: path for path in paths})
    folders, loose = branches(tree)
    kinds = {name: kind for name in folders if (kind := split_named(name))}
    exact = {kind for name, kind in kinds.items() if name.lower() in SPLIT_WORDS}
    if len(set(kinds.values())) > 1:  # train/ wins over train_aug/
        kinds = {n: k for n, k in kinds.items() if n.lower() in SPLIT_WORDS or k not in exact}
    elif len(kinds) > 1 and not any(is_nested(folders[name]) for name in kinds):
        kinds = {}  # classes, such as freight_train/ and passenger_train/
    others = [name for name in folders if name not in kinds]
    nested = [name for name in kinds if is_nested(folders[name])]
    plain = {SPLIT_WORDS.get(name.lower()) for name in kinds} - {None}
    no_class = any(name.lower() in NEVER_A_CLASS for name in kinds)
    if not kinds or (others and not nested and not no_class and len(plain) < 2):  # bus/, train/
        return {"train": tree} if labelled else splits_further_down(tree)
    is_settled = "train" in kinds.values() and len(set(kinds.values())) > 1
    if (others or loose) and not is_settled:
        if not labelled and len(set(kinds.values())) < 2:
            return splits_further_down(tree)
        stray = f"the folder '{others[0]}'" if others else f"the image '{'/'.join(loose[0])}'"
        raise UserError(
            f"{source}: '{(nested or list(kinds))[0]}' looks like a split, but {stray} beside it "
            "belongs to no split. Move it into one, or away; or, if these are classes, rename them."
        )
    for name, kind in kinds.items():
        twin = next(other for other in kinds if kinds[other] == kind)
        if twin != name:
            raise UserError(
                f"{source}: both '{twin}' and '{name}' look like the {kind} split. Call one of "
                f"them '{kind}', and the other something else."
            )
    return {kind: folders[name] for name, kind in kinds.items()}


def splits_further_down(tree: Tree) -> dict[str, Tree]:
    """Unlabelled images may come in parts, each with a train/ and a test/ or a val/ of its own."""
    folders = {path[:depth] for path in tree for depth in range(1, len(path))}
    kinds = {folder: split_named(folder[-1]) for folder in folders}
    parents = {folder[:-1] for folder in folders if kinds[folder] == "train"}
    held_out = {f for f in folders if kinds[f] in ("test", "val") and f[:-1] in parents}
    splits: dict[str, Tree] = defaultdict(dict)
    for path, rest in tree.items():
        is_held_out = any(path[:depth] in held_out for depth in range(1, len(path)))
        splits["test" if is_held_out else "train"][path] = rest
    return dict(splits)


def find_classes(source: str, tree: Tree, known: Collection[str] = ()) -> dict[Parts, str] | None:
    """Each image's class, which is its top folder in the split; None if the split is flat."""
    folders, loose = branches(unwrap(tree, known))
    if not folders:
        return None
    if loose:
        raise UserError(
            f"{source}: '{'/'.join(loose[0])}' lies beside the class folders, so it has no class. "
            "Move it into one, or away."
        )
    for name, inner in folders.items():
        if inside := [folder for folder in branches(inner)[0] if folder.lower() in SPLIT_WORDS]:
            raise UserError(
                f"{source}: '{name}' would be a class, but holds the split '{inside[0]}'. "
                "Put the splits outside the classes: train/CLASS/ and test/CLASS/."
            )
    return {path: name for name, inner in folders.items() for path in inner}


def tiny_imagenet_val(source: str, files: dict[Parts, Opener], val: Tree) -> Tree:
    """Tiny-ImageNet's val/ is flat, with the classes in a table. Treat it as class folders."""
    for table in (parts for parts in files if parts[-1] == "val_annotations.txt"):
        with blamed_on(f"{source}/{'/'.join(table)}"), files[table]() as file:
            class_of = dict(line.split()[:2] for line in file.read().decode().splitlines() if line)
            return {path: (class_of[path[-1]], path[-1]) for path in val}
    return val


def masks_among(below: dict[Parts, Parts], pictures: dict[Parts, Opener]) -> set[Parts]:
    """A mask is named like one, lies beside other images, and is painted in flat colours.

    `below` gives each path's part below its class, since a class may well be called "mask".
    """
    homes: dict[Parts, Parts] = {}  # for each that is named like one, where its photo would lie
    for path, rest in below.items():
        start = len(path) - len(rest)
        names = [*rest[:-1], re.sub(r"(_\d+)?\.\w+$", "", rest[-1])]
        for depth, name in enumerate(names, start):
            if re.fullmatch(MASKS, name):
                homes.setdefault(path, path[:depth])
    others = below.keys() - homes.keys() if homes else ()
    inhabited = {path[:depth] for path in others for depth in range(len(path))}
    return {p for p, home in homes.items() if home in inhabited and _is_painted(p, pictures[p])}


def _is_painted(path: Parts, opener: Opener) -> bool:
    """Is it painted in flat colours, as no photo is?"""
    try:
        with opened("/".join(path), opener) as image:
            size = min(image.width, 128), min(image.height, 128)
            small = image.resize(size, Image.Resampling.NEAREST)  # it blends no colours
    except UserError:  # it is named when it is read
        return False
    pixels = np.atleast_3d(np.asarray(small))  # [H, W, channels]
    return _has_flat_colours(pixels) or _is_two_toned(pixels)


def _has_flat_colours(pixels: np.ndarray) -> bool:
    """The commonest colour is the ground. It is left out, since a photo may be mostly white."""
    rows = pixels.reshape(-1, pixels.shape[2])
    colours, colour_at, counts = np.unique(rows, axis=0, return_inverse=True, return_counts=True)
    colour_at = colour_at.reshape(pixels.shape[:2])
    ground = counts.argmax()

    is_figure = colour_at != ground
    in_eight_colours = np.sort(counts)[-9:-1].sum()
    if in_eight_colours >= 0.9 * is_figure.sum():
        return True

    is_like_its_neighbour = colour_at == np.roll(colour_at, (1, 1), (0, 1))
    if (is_figure & is_like_its_neighbour).sum() >= 0.7 * is_figure.sum():
        return True

    # JPEG blurs the values near every edge, so all that is near the ground counts as ground.
    distances = np.abs(colours - colours[ground].astype(float)).max(axis=1)
    far_counts = counts[distances > 32]
    in_eight_far_colours = np.sort(far_counts)[-8:].sum()
    return in_eight_far_colours > max(0.6 * far_counts.sum(), 100)


def _is_two_toned(pixels: np.ndarray) -> bool:
    """Has it dark and bright parts, and next to nothing between? That survives any JPEG."""
    (dark, *between, bright), _ = np.histogram(pixels.mean(axis=2), bins=8)
    return sum(between) < 0.03 * min(dark, bright)


def open_split(
    source: str, pictures: dict[Parts, Opener], tree: Tree, classes: list[str], labelled: bool
) -> Split:
    class_of = find_classes(source, tree, classes) if labelled else None
    names = sorted(set(class_of.values())) if class_of else []
    if len(names) == 1 and names[0] not in classes:
        class_of = None  # a lone folder such as test/images/ or test/unknown/ is not a class
    elif strangers := sorted({*names} - {*classes}):
        hint = unknown("class", strangers[0], classes[:1000])
        raise UserError(f"{source} has a class that its train split lacks: {hint}")
    paths = sorted(tree, key=lambda path: (class_of[path] if class_of else "", path))
    files, number = ["/".join(path) for path in paths], {name: i for i, name in enumerate(classes)}

    def side() -> int:
        sides = []
        for i in progress(range(len(paths)), "checking images"):
            with opened(f"{source}/{files[i]}", pictures[paths[i]]) as image:
                sides.append(min(image.size))
        return statistics.median_low(sides)

    def read(index: Tensor, size: int) -> Tensor:
        pixels = np.empty((len(index), size, size, 3), np.uint8)
        for row, i in enumerate(progress(index.tolist(), "loading images")):
            pixels[row] = read_picture(f"{source}/{files[i]}", pictures[paths[i]], size)
        return torch.from_numpy(pixels)

    if not class_of:
        return Split(files, side, read)
    return Split(files, side, read, torch.tensor([number[class_of[p]] for p in paths]), classes)


def read_folder(
    source: str, listing: Listing, labelled: bool, note: Note, as_found: bool = False
) -> Splits:
    if not (pictures := listing.pictures()):
        raise UserError(f"{source} holds no images. {some(listing.lost)}".strip())
    for name in (name for name in map("/".join, pictures) if re.fullmatch(UNREADABLE, name)):
        raise UserError(f"cannot read {source}/{name}. Convert it to JPEG or PNG.")
    for cause in (cause for cause in listing.lost if cause.startswith("cannot read")):
        raise UserError(f"{source}: {cause} Its images would be missing.")
    trees = find_splits(source, pictures, labelled)
    if "val" in trees:
        trees["val"] = tiny_imagenet_val(source, listing.files, trees["val"])
    class_of = find_classes(source, trees["train"]) if labelled and "train" in trees else None
    classes = sorted(set(class_of.values())) if class_of else []

    if left := [path for path in pictures if not any(path in tree for tree in trees.values())]:
        homes = ("/".join(path[:-1]) + "/" if path[1:] else path[0] for path in left)
        note(f"skipped {len(left)} images that belong to no split: {some(homes)}")
    for kind, tree in () if as_found else trees.items():
        top = branches(inner := unwrap(tree, classes))[0]
        has_images = any(re.fullmatch(IMAGES, name) for name in top)  # then these are no classes
        below = {path: rest if has_images else rest[1:] or rest for path, rest in inner.items()}
        if labelled and has_images and any(re.fullmatch(MASKS, name) for name in top):
            raise UserError(f"{source}: {some(top)} hold images and masks, and are no classes.")
        if masks := masks_among(below, pictures):
            note(f"left out {len(masks)} masks, such as {'/'.join(min(masks))}")
            trees[kind] = {path: rest for path, rest in tree.items() if path not in masks}
    if len(classes) > 1:
        check_classes(source, branches(unwrap(trees["train"]))[0], note, as_found)
    tables = [name for name in listing.others if re.search(r"(?i)\.([ct]sv|xlsx?)$", name)]
    if classes and (tables := [name for name in tables if not name.endswith(OUR_TABLES)]):
        note(f"warning: the folders {some(classes)} are the classes, and not {some(tables)}")
    if listing.lost:
        note(f"warning: skipped {len(listing.lost)} entries: {some(listing.lost)}")
    for text in listing.on_others():
        note(f"skipped {text}")
    return {kind: partial(open_split, source, pictures, t, classes) for kind, t in trees.items()}


def check_classes(source: str, folders: dict[str, Tree], note: Note, as_found: bool) -> None:
    """Being a top folder does not make a class. The classes may well be the folders inside it."""
    inside = {name: [*branches(unwrap(tree))[0]] for name, tree in folders.items()}
    for name in folders:
        if name.lower() in NEVER_A_CLASS or len(folders.keys() & inside[name]) > 1:
            raise UserError(
                f"{source}: '{name}' would be a class, and is hardly one. Move it away."
            )
    divided = [name for name in folders if len(inside[name]) > 1]
    flat = [name for name in folders if len(inside[name]) < 2]
    if divided and flat and not as_found:
        raise UserError(
            f"{source}: are the classes {some(folders)}, or the folders in '{divided[0]}', which "
            f"are {some(inside[divided[0]])}? Name the folder that holds the classes. If that is "
            "this one, put each class's images directly in its folder, or pass --as-found."
        )
    if divided:
        note(f"the classes are {some(folders)}, and not the folders inside them")
