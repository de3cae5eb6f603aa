"""What the paths in a folder of images mean: which are splits, and which are classes.

Nothing here touches the disk. A path is the tuple of its parts.
"""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection

from ..errors import UserError

Parts = tuple[str, ...]
Tree = dict[Parts, Parts]  # each image's full path -> what is left of it below this level
SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev", "eval"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
    **dict.fromkeys(("unlabeled", "unlabelled"), "unlabelled"),
}
NEVER_A_CLASS = SPLIT_WORDS.keys() - {"train"}
RARELY_A_CLASS = {*NEVER_A_CLASS, "images", "imgs", "mask", "masks", "labels", "annotations"}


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
        return {"train": tree}
    is_settled = "train" in kinds.values() and len(set(kinds.values())) > 1
    if (others or loose) and not is_settled:
        if not labelled and len(set(kinds.values())) < 2:
            return {"train": tree}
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


def too_deep(tree: Tree, known: Collection[str] = ()) -> Counter[str]:
    """How many images lie in each kind of folder inside the classes. "" is the class's own."""
    counts = Counter("/".join(rest[1:-1]) for rest in unwrap(tree, known).values())
    return counts if counts.keys() - {""} else Counter()


def doubtful_classes(tree: Tree) -> list[str]:
    """Folders in the place of classes that are probably something else."""
    folders = branches(unwrap(tree))[0]
    parents = {n for n, inner in folders.items() if len(folders.keys() & branches(inner)[0]) > 1}
    return sorted(parents | {name for name in folders if name.lower() in RARELY_A_CLASS})
