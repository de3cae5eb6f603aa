"""Images for a notebook or a script, read just as the command line reads them."""

from pathlib import Path

from .images import Images
from .sources import Sources, resolve

DATA_DIR = "~/.cache/bayesiam"


def load_images(
    source: str | Path, size: int = 0, limit: int = 0, data_dir: str | Path = DATA_DIR
) -> tuple[Images, Images]:
    """The training and the test images of a data set's name, a folder, a .zip or an .npz.

    Each has `x`, uint8 [N, S, S, 3], `y`, int64 [N], and the names of its `classes`. A `size` of 0
    keeps the images' own, up to 96. `limit` caps the training images. A named data set is
    downloaded to `data_dir` once.
    """
    sources = Sources(Path(data_dir).expanduser())
    train, test = sources.labelled(resolve(str(source)), size, limit)
    print(*sources.notes, sep="\n")
    return train, test


def load_unlabelled(
    source: str | Path,
    size: int = 0,
    limit: int = 0,
    data_dir: str | Path = DATA_DIR,
    ood: bool = False,
) -> Images:
    """Images that need no labels: a source's pre-training images, or with `ood` its test images."""
    sources, purpose = Sources(Path(data_dir).expanduser()), "OOD" if ood else "pre-training"
    images = sources.unlabelled(resolve(str(source)), purpose, size, limit)
    print(*sources.notes, sep="\n")
    return images
