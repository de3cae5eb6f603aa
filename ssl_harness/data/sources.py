"""From a name or a path to images: which split serves which purpose, at what size, how many."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from ..errors import UserError, some, unknown
from ..inputs import NEARLY_BLACK
from ..randomness import generator_for, keep_together, split_by_class
from .arrays import read_npz
from .downloads import NAMED, Download, download_of, is_here, read_named
from .folders import read_folder
from .images import Images, Split, Splits, fingerprint, if_any, require_memory
from .listing import Listing
from .shapes import BUILT_IN
from .twins import find_twins, has_near_copy

DATA_DIR, LARGEST_OWN_SIZE, TEST_SHARE = "~/.cache/bayesiam", 96, 0.2
IN_A_TABLE = "If the labels are in a CSV file, see 'Labels in a table' in docs/own-images.md."
AS_ARGUMENTS = {
    "--train-limit 0": "limit=0",
    "--train-limit": "limit",
    "--image-size": "size",
    "as --pretrain-data or --ood": "through load_unlabelled",
    "is also --pretrain-data": "is given to load_unlabelled",
    "--data": "load_images",
    ", or pass --as-found": "",
    " unless you pass --as-found": "",
    "--imagenet DIR": "a folder of its ten classes",
}


def resolve(source: str) -> str:
    """A data set's name as we spell it, or an absolute path. Write ./cifar10 to mean a folder."""
    names = {name.replace("-", ""): name for name in (*NAMED, *BUILT_IN)}
    path, name = Path(source).expanduser(), names.get(source.lower().replace("-", ""))
    if name and path.is_dir():
        print(f"note: '{source}' is taken as a data set's name. For the folder, write ./{source}")
    if name:
        return name
    if not source or not path.exists():
        if path.suffix or len(path.parts) > 1:
            raise UserError(f"{source} does not exist.")
        raise unknown("data set or folder", source, names.values())
    if not path.is_dir() and path.suffix.lower() not in (".npz", ".zip"):
        raise UserError(f"{source} is not a folder, an .npz or a .zip.")
    return str(path.resolve())


def is_local(source: str) -> bool:
    return source not in NAMED and source not in BUILT_IN


def census(train: Images) -> str:
    """The first classes with their sizes."""
    counts = train.y.bincount(minlength=len(train.classes)).tolist()
    listed = [f"{name!r} {count}" for name, count in zip(train.classes, counts, strict=True)]
    return some(listed, 10)


class Sources:
    """Loads each source once, and says what it found.

    In a dry run, a data set that is known by name becomes a stand-in with no pixels. Its key is
    the same, since checksums pin its contents.
    """

    def __init__(
        self,
        data_dir: Path,
        imagenet: Path | None = None,
        dry: bool = False,
        as_found: bool = False,
    ) -> None:
        self.data_dir, self.imagenet, self.dry, self.as_found = data_dir, imagenet, dry, as_found
        self.notes: list[str] = []
        self.downloads: dict[Download, bool] = {}  # -> is it here already?
        self.names: dict[str, str] = {}
        self.with_unlabelled = {"stl10"}  # the sources that have such a split
        self.with_spare_split: set[str] = set()  # and those whose test images have no labels
        self.loaded: dict[tuple, tuple[Images, ...]] = {}

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def name(self, source: str) -> str:
        """A source's name in tables: its last part, numbered if that is taken."""
        if source not in self.names:
            path = Path(source)
            name = base = path.stem if is_local(source) and not path.is_dir() else path.name
            count = 1
            while name in self.names.values():
                name = f"{base} ({(count := count + 1)})"
            self.names[source] = name
        return self.names[source]

    def splits(self, source: str, labelled: bool) -> Splits:
        def note(text: str) -> None:
            self.note(f"{self.name(source)}: {text}")

        if source in BUILT_IN:
            return BUILT_IN[source]
        if source in NAMED:
            return read_named(source, self.data_dir, self.imagenet, labelled, note)
        if Path(source).is_file() and source.lower().endswith(".npz"):
            return read_npz(Path(source), note)
        return read_folder(source, Listing().add(Path(source)), labelled, note, self.as_found)

    def pinned(self, source: str, split: str, size: int, limit: int) -> Images | None:
        """The stand-in for a data set that is known by name, with the key that it loads under."""
        if not (download := download_of(source, split)):
            return None
        self.downloads[download] = is_here(source, download, self.data_dir)
        side, classes, sizes = NAMED[source]
        n, size = min(sizes[split], limit or 10**9), size or side
        x = torch.empty(n, size, size, 3, dtype=torch.uint8, device="meta")
        names = [*map(str, range(classes))]
        return Images(self.name(source), f"{source}/{split}/{n}/{size}", x, None, names)

    def limited(self, source: str, split: Split, index: Tensor, limit: int) -> Tensor:
        """About `limit` of these images, with the same mix of classes."""
        if not 0 < limit < (n := len(index)):
            return index
        self.note(
            f"{self.name(source)}: using about {limit} of {n} images; --train-limit 0 uses all"
        )
        strata = torch.zeros(n) if split.labels is None else split.labels[index]
        return index[split_by_class(strata, limit / n, generator_for("limit"))[0]]

    def read(self, source: str, split: Split, index: Tensor, size: int) -> Images:
        name, labels = self.name(source), split.labels
        held = sum(images.x.nbytes for group in self.loaded.values() for images in group)
        what = f"with {len(index)} of {name} at {size} x {size}, the images"
        needed = len(index) * size * size * 3
        require_memory(held + needed, what, "Lower --image-size or --train-limit.")
        pixels, labels = split.read(index, size), None if labels is None else labels[index]
        files = [split.files[i] for i in index.tolist()]
        key = fingerprint(pixels, labels)
        return Images(name, key, pixels, labels, split.classes, files, split.values)

    def labelled(self, source: str, size: int, limit: int) -> tuple[Images, ...]:
        """The training and the test images of --data. A size of 0 keeps their own, up to 96."""
        slot = source, "labelled", size, limit
        if slot not in self.loaded:
            pins = self.pinned(source, "train", size, limit), self.pinned(source, "test", size, 0)
            if self.dry and pins[0] and pins[1]:
                train, test = pins[0], pins[1]
            else:
                train, test = map(rekey, self.read_labelled(source, size, limit), pins)
            side = train.x.shape[1]
            self.note(
                f"{train.name}: {len(train)} train images, {len(test)} test images, "
                f"{len(train.classes)} classes, at {side} x {side} pixels"
            )
            if is_local(source):
                self.note(f"{train.name}: {census(train)}")
                tested = {*test.y.tolist()}
                if missing := [repr(c) for i, c in enumerate(test.classes) if i not in tested]:
                    count = f"{len(missing)} of its {len(test.classes)} classes"
                    self.note(f"{test.name}: {count} have no test image: {some(missing)}")
            self.loaded[slot] = train, test
        return self.loaded[slot]

    def without_test_images(self, images: Images, test: Images) -> Images:
        """Unlabelled images, less those that are copies of a test image."""
        if self.as_found or test.x.is_meta:
            return images
        is_copy = has_near_copy(images.x, test.x)
        if (~is_copy).sum() < 2:
            raise UserError(f"{images.name}: {images.files[0]} and the rest are test images.")
        return self.leave_out(images, is_copy, "copies of test images")

    def leave_out(self, images: Images, is_left_out: Tensor, what: str) -> Images:
        if not is_left_out.any():
            return images
        first = images.files[int(is_left_out.byte().argmax())]
        self.note(f"{images.name}: left out {is_left_out.sum()} {what}, such as {first}")
        return chosen_of(images, ~is_left_out)

    def with_twins(self, train: Images, test: Images, both: Images | None) -> tuple[Images, Images]:
        """Find the twins, once, and see to it that no test image has one in training.

        If we have made the split, `both` holds the two in one tensor, and may be split anew.
        """
        y = torch.cat([train.y, test.y])
        twins, is_test = find_twins([train.x, test.x], y), torch.arange(len(y)) >= len(train)
        if if_any(twins) is None:
            return train, test
        for label in test.y.unique():
            if len(twins[y == label].unique()) == 1 and label in train.y:
                raise UserError(
                    f"{train.name}: all images of '{train.classes[label]}' are twins, such as the "
                    "frames of one video, so none is left to test on. Add other images of it"
                    ", or pass --as-found."
                )
        count = (twins.bincount()[twins] > 1).sum()
        self.note(f"{train.name}: {count} images have twins, and every split keeps those together")

        if both is not None:
            return split_in_place(replace(both, twins=twins), keep_together(is_test, y, twins))
        train = replace(train, twins=if_any(twins[~is_test]))
        test = replace(test, twins=if_any(twins[is_test]))
        is_known = torch.isin(twins[is_test], twins[~is_test])
        return train, self.leave_out(test, is_known, "test images that have a twin in training")

    def read_labelled(self, source: str, size: int, limit: int) -> tuple[Images, Images]:
        name, splits = self.name(source), self.splits(source, True)
        if "unlabelled" in splits and is_local(source):
            self.with_unlabelled.add(source)
            self.note(f"{name}: its unlabelled split is used only if it is also --pretrain-data")
        if "train" not in splits:
            raise UserError(f"{source} has no train split, only {' and '.join(splits)}.")
        train = splits["train"](True)
        if train.labels is None:
            seen = [f"found the splits {' and '.join(splits)}"] * (len(splits) > 1)
            seen += [text.partition(": ")[2] for text in self.notes if text.startswith(f"{name}: ")]
            raise UserError(
                f"{source} has no labels ({'; '.join([f'none for {train.files[0]}', *seen])}). "
                "--data needs a folder for each class, or an .npz with y_train. Unlabelled images "
                f"can serve as --pretrain-data or --ood. {IN_A_TABLE}"
            )
        if len(train.classes) < 2:
            only = train.classes[0]
            raise UserError(f"{source} has one class, '{only}'; --data needs two. {IN_A_TABLE}")
        plain = Counter(text.strip().casefold() for text in train.classes)
        if alike := [repr(text) for text in train.classes if plain[text.strip().casefold()] > 1]:
            raise UserError(f"{source}: are {some(alike)} one class? Merge or rename them.")
        size = size or max(8, min(train.side(), LARGEST_OWN_SIZE))
        used, fit, test, held = "", torch.arange(len(train.files)), train, None
        for kind in (kind for kind in ("test", "val") if kind in splits):
            if used:
                self.note(f"{name}: skipped the {kind} split: test is the test set")
            elif (split := splits[kind](True)).labels is None:
                self.note(f"{name}: skipped the {kind} split: {split.files[0]} has no label")
                self.with_spare_split.add(source)
            else:
                used, test, held = kind, split, torch.arange(len(split.files))
        if used == "val":
            self.note(f"{name}: the validation split is the test set")
        if held is None:
            self.note(f"{name}: no test split, so a seeded {TEST_SHARE:.0%} of each class is one")
            fit, held = split_by_class(train.labels, 1 - TEST_SHARE, generator_for("split"))
        if len(fit) >= 4 and len(held) >= 2:
            fit, both = self.limited(source, train, fit, limit), None
            if used:
                sets = self.read(source, train, fit, size), self.read(source, test, held, size)
            else:
                both = self.read(source, train, torch.cat([fit, held]), size)
                sets = split_in_place(both, torch.arange(len(both)) >= len(fit))
            for images in (images for images in sets if images.x.max() < NEARLY_BLACK):
                raise UserError(
                    f"{source}: {images.files[0]} and the rest of its split are nearly black. If "
                    "they use only part of their type's range, such as 12 bits of 16, rescale them."
                )
            if is_local(source) and not self.as_found:  # the papers' data sets stay whole
                sets = self.with_twins(*sets, both)
            if len(sets[0]) >= 4 and len(sets[1]) >= 2:
                return sets
        raise UserError(
            f"{source} has too few images for a training and a test set. Twins, such as copies or "
            "the frames of one video, count as one unless you pass --as-found."
        )

    def unlabelled(self, source: str, purpose: str, size: int, limit: int = 0) -> Images:
        """Images for the purpose "pre-training" or "OOD", from the first split that suits it."""
        slot = source, purpose, size, limit
        if slot not in self.loaded:
            order = ["unlabelled", "train", "val", "test"]
            order = ["test", "val", "train", "unlabelled"] if purpose == "OOD" else order
            listed = [kind for kind in order if source in NAMED and kind in NAMED[source][2]]
            pin = self.pinned(source, listed[0], size, limit) if listed else None
            if self.dry and pin:
                images, kind, others = pin, listed[0], True
            else:
                splits = self.splits(source, False)
                kind, others = next(kind for kind in order if kind in splits), len(splits) > 1
                split = replace(splits[kind](False), labels=None)
                size = size or max(8, min(split.side(), LARGEST_OWN_SIZE))
                index = self.limited(source, split, torch.arange(len(split.files)), limit)
                images = self.read(source, split, index, size)
            which = f" (its {kind} split only)" if others else ""
            if others and is_local(source) and purpose != "OOD":
                count = sum(len(splits[other](False).files) for other in splits if other != kind)
                which = f" (its {kind} split only; {count} other images are left out)"
            built_in = ", built in" if source in BUILT_IN else ""
            self.note(f"{images.name}: {len(images)} {purpose} images{which}{built_in}")
            self.loaded[slot] = (rekey(images, pin and replace(pin, key=f"{pin.key}/unlabelled")),)
        return self.loaded[slot][0]


def chosen_of(images: Images, is_chosen: Tensor) -> Images:
    """Some of the images, under a key of their own."""
    part = images.part(is_chosen.nonzero()[:, 0], "")
    return replace(part, key=fingerprint(part.x, part.labels))


def split_in_place(both: Images, is_test: Tensor) -> tuple[Images, Images]:
    """The training and the test images. They are sorted within `both.x`, to save a copy of it."""
    order, count = is_test.byte().argsort(stable=True), int((~is_test).sum())
    for row in both.x.unbind(dim=1):  # one row of pixels, in all the images
        row.copy_(row[order])

    def part(place: slice) -> Images:
        no_pixels = replace(both, x=both.x[:, :0]).part(order[place], "")
        return replace(no_pixels, x=both.x[place], key=fingerprint(both.x[place], no_pixels.labels))

    return part(slice(count)), part(slice(count, None))


def rekey(images: Images, pin: Images | None) -> Images:
    return replace(images, key=pin.key) if pin else images


def load_images(
    source: str | Path, size: int = 0, limit: int = 0, data_dir: str | Path = DATA_DIR
) -> tuple[Images, Images]:
    """The training and the test images of a data set's name, a folder, a .zip or an .npz.

    Each has `x`, uint8 [N, S, S, 3], `y`, int64 [N], and the names of its `classes`. A `size` of 0
    keeps the images' own, up to 96. `limit` caps the training images. A named data set is
    downloaded to `data_dir` once.
    """
    with _sources(data_dir) as sources:
        train, test = sources.labelled(resolve(str(source)), size, limit)
    return train, test


def load_unlabelled(
    source: str | Path,
    size: int = 0,
    limit: int = 0,
    data_dir: str | Path = DATA_DIR,
    ood: bool = False,
) -> Images:
    """Images that need no labels: a source's pre-training images, or with `ood` its test images."""
    purpose = "OOD" if ood else "pre-training"
    with _sources(data_dir) as sources:
        return sources.unlabelled(resolve(str(source)), purpose, size, limit)


@contextmanager
def _sources(data_dir: str | Path) -> Iterator[Sources]:
    """What they say speaks of arguments, and not of flags."""

    def reworded(text: str) -> str:
        return re.sub("|".join(AS_ARGUMENTS), lambda flag: AS_ARGUMENTS[flag[0]], text)

    try:
        yield (sources := Sources(Path(data_dir).expanduser()))
    except UserError as error:
        raise type(error)(reworded(str(error))) from None
    print(*map(reworded, sources.notes), sep="\n")
