"""The pictures in a folder or a zip archive, and what is left out. An archive is not unpacked."""

import os
import re
import warnings
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image

from ..errors import UserError, blamed_on, some
from ..inputs import as_shown

Parts = tuple[str, ...]  # a path
Opener = Callable[[], IO[bytes]]
MAX_PIXELS = 250_000_000  # above a 200-megapixel phone's
FORMATS = "JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF", "JPEG2000"
PICTURES = r"(?i).*\.(jpe?g|jpe|jfif|png|webp|tiff?|bmp|gif|p[pgbn]m|avif|jp2)"
# Pillow cannot read these, or takes their small preview. Skipping them would drop part of the data.
UNREADABLE = (
    r"(?i).*\.(hei[cf]|hif|jxl|dcm|dicom|exr|hdr|psd|fits|dng|cr[23w]|nef|arw|raf|orf|rw2|pef|raw)"
)
MARKS = rb"(?s)\xff\xd8\xff|\x89PNG|GIF8|II\*\0|MM\0\*|.{8}(WEBP|heic|avif)|.{128}DICM"
ARCHIVES = r"(?i).*\.(zip|np[yz]|tar|t?gz|bz2|xz|7z|rar)"
LITTER = (  # what operating systems and tools leave behind
    r"(?i)\._.*|\.ds_store|__macosx|__pycache__|thumbs\.db|desktop\.ini|@eadir|\$recycle\.bin"
    r"|lost\+found|system volume information"
)
SHEETS = {"predictions.csv": "certainty.png", "comparison.csv": "comparison.png"}


def opener_of(path: Path) -> Opener:
    return lambda: path.open("rb")


def is_junk(name: str) -> bool:
    return name.startswith(".") or bool(re.fullmatch(LITTER, name))


class Listing:
    """`lost` says why entries that may hold images are left out, and `others` names the rest."""

    def __init__(self) -> None:
        self.files: dict[Parts, Opener] = {}
        self.lost: list[str] = []
        self.others: list[str] = []

    def add(self, path: Path, under: Parts = ()) -> "Listing":
        if path.is_dir():
            self.add_folder(path, under, ())
        else:
            self.add_archive(path)
        return self

    def skip(self, parts: Parts) -> None:
        if not any(re.fullmatch(f"{LITTER}|\\.locks|\\.written", name) for name in parts):
            self.others.append("/".join(parts) + " (hidden)" * any(map(is_junk, parts)))

    def add_folder(self, folder: Path, under: Parts, above: tuple[Path, ...]) -> None:
        """Links are followed, unless they lead back up."""
        above = (*above, folder.resolve())
        for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
            path, parts, count = Path(entry.path), (*under, entry.name), len(self.files)
            try:
                if not is_junk(entry.name) and entry.is_dir() and path.resolve() not in above:
                    self.add_folder(path, parts, above)
                elif not is_junk(entry.name) and (entry.is_file() or not os.path.exists(path)):
                    self.files[parts] = opener_of(path)  # a broken link is named when it is read
                if len(self.files) == count:
                    self.skip(parts)
            except OSError as error:
                self.lost.append(f"cannot read {'/'.join(parts)} ({error.strerror}).")

    def add_archive(self, path: Path) -> None:
        with blamed_on(path, "Is it only half downloaded?"):
            archive = zipfile.ZipFile(path)
        for entry in (entry for entry in archive.infolist() if not entry.is_dir()):
            name = entry.filename
            with suppress(UnicodeError):  # macOS writes UTF-8, without the flag that says so
                name = name if entry.flag_bits & 0x800 else name.encode("cp437").decode()
            parts = tuple(p for p in name.replace("\\", "/").split("/") if p not in (".", ".."))
            if any(map(is_junk, parts)):
                self.skip(parts)
                continue
            if not self.files:  # a password, or a packing that Python lacks, shows here
                with blamed_on(path, "If it has a password, or is in Deflate64, unpack it."):
                    archive.open(entry).close()
            if parts in self.files:
                self.lost.append(f"{name} is in the zip again, and the later counts.")
            self.files[parts] = partial(archive.open, entry)

    def our_figures(self) -> Iterator[Parts]:
        """The pictures that a report of ours shows, and what `predict` or `compare` wrote."""
        for *folder, name in self.files:
            if name in SHEETS:
                yield from ((*folder, ours) for ours in (SHEETS[name], "embeddings.npy"))
            elif name == "report.md":
                with suppress(Exception), self.files[*folder, name]() as file:
                    yield from ((*folder, *link.split("/")) for link in figures_in(file.read()))

    def pictures(self) -> dict[Parts, Opener]:
        """All of them, even those that we cannot read. Our own output is never data."""
        found, ours = {}, {*self.our_figures()}
        for parts, opener in sorted(self.files.items()):
            name = "/".join(parts)
            if parts not in ours and is_picture(name, opener):
                found[parts] = opener
            elif parts not in ours and re.fullmatch(ARCHIVES, name):
                self.lost.append(f"{name} is an archive. Unpack it, or pass it by itself.")
            else:
                self.others.append(name + " (ours)" * (parts in ours))
        return found

    def on_others(self) -> list[str]:
        text = f"{len(self.others)} entries that are not images: {some(self.others)}"
        return [text] if self.others else []


def figures_in(report: bytes) -> list[str]:
    """The files that a report.md shows, and their copies as PDF, if it is ours."""
    is_ours = report.startswith(b"# Bayesiam report")
    names = re.findall(r"\]\((figures/[\w.-]+)\.png\)", report.decode()) if is_ours else []
    return [f"{name}.{kind}" for name in names for kind in ("png", "pdf")]


def is_picture(name: str, opener: Opener) -> bool:
    """Is a file named like an image? If its name gives nothing away, does it start as one does?"""
    if re.fullmatch(PICTURES, name, re.S) or re.fullmatch(UNREADABLE, name, re.S):
        return True
    with suppress(Exception), opener() as file:  # it may be a damaged entry of an archive
        return bool(re.match(MARKS, file.read(132)))
    return False


@contextmanager
def opened(name: str, opener: Opener) -> Iterator[Image.Image]:
    """The image with only its header read. Any failure in the block is blamed on the file."""
    if re.fullmatch(UNREADABLE, name):
        raise UserError(f"cannot read {name}. Convert it to JPEG or PNG.")
    Image.init()
    pillows_limit, Image.MAX_IMAGE_PIXELS = (
        Image.MAX_IMAGE_PIXELS,
        MAX_PIXELS // 2,
    )  # it allows twice
    try:
        with blamed_on(name), warnings.catch_warnings(action="ignore"), opener() as file:
            try:
                yield Image.open(file, formats=[kind for kind in FORMATS if kind in Image.OPEN])
            except Image.UnidentifiedImageError:
                raise ValueError("empty, or no image") from None
    finally:
        Image.MAX_IMAGE_PIXELS = pillows_limit


def read_picture(name: str, opener: Opener, size: int) -> np.ndarray:
    with opened(name, opener) as image:
        image.draft(None, (4 * size, 4 * size))  # a large JPEG decodes at up to an eighth the size
        return as_shown(image, size)
