"""The files of a folder or a zip archive, and what is left out. An archive is not unpacked."""

import os
import re
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO

from ..errors import UserError
from .layouts import Parts
from .pictures import SUFFIXES, Opener, is_picture, suffix_of

Listing = dict[Parts, Opener]
SHEETS = {"predictions.csv": "certainty.png", "comparison.csv": "comparison.png"}
_ARCHIVES = ".zip", ".npz", ".npy", ".tar", ".gz", ".tgz", ".bz2", ".xz", ".7z", ".rar"
_LITTER = (  # of operating systems and tools, and our own
    r"(?i)\._.*|\.ds_store|__macosx|__pycache__|thumbs\.db|desktop\.ini|@eadir|\$recycle\.bin"
    r"|\.written|\.locks"
)
_PACKINGS = zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA


def is_junk(name: str) -> bool:
    """What operating systems and tools leave behind."""
    return name.startswith(".") or bool(re.fullmatch(_LITTER, name))


def open_file(path: str | Path) -> IO[bytes]:
    return open(path, "rb")


class _Lost(str):
    """A skipped entry that may hold images, with the cause."""


def _sort_out(skipped: list[str]) -> tuple[list[str], list[str]]:
    """The entries that may hold images, and the others. What systems leave behind is in neither."""
    lost: list[str] = [entry for entry in skipped if isinstance(entry, _Lost)]
    others = (entry.split("/") for entry in skipped if not isinstance(entry, _Lost))
    kept = (parts for parts in others if not any(re.fullmatch(_LITTER, name) for name in parts))
    return lost, ["/".join(parts) + " (hidden)" * any(map(is_junk, parts)) for parts in kept]


def list_folder(folder: Path, skipped: list[str], above: tuple[Path, ...] = ()) -> Listing:
    """Every file below `folder`. Links are followed, unless they lead back up."""
    listing: Listing = {}
    above = (*above, folder.resolve())
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        path = entry.path
        try:
            if is_junk(entry.name) or (entry.is_dir() and Path(path).resolve() in above):
                skipped.append(entry.name)
            elif entry.is_dir():
                inner = list_folder(Path(path), skipped, above)
                listing |= {(entry.name, *parts): opener for parts, opener in inner.items()}
                skipped += [] if inner else [f"{entry.name}/"]
            elif entry.is_file() or not os.path.exists(path):  # a broken link is named when read
                listing[entry.name,] = partial(open_file, path)
            else:
                skipped.append(entry.name)
        except OSError as error:
            skipped.append(_Lost(f"cannot read {path} ({error.strerror})."))
    return listing


def list_archive(path: Path, skipped: list[str]) -> Listing:
    try:
        archive = zipfile.ZipFile(path)
    except zipfile.BadZipFile:
        raise UserError(f"{path} is damaged, or only half downloaded. Fetch it again.") from None
    listing: Listing = {}
    for entry in (entry for entry in archive.infolist() if not entry.is_dir()):
        name = entry.filename
        with suppress(UnicodeError):  # macOS writes UTF-8, without the flag that says so
            name = name if entry.flag_bits & 0x800 else name.encode("cp437").decode()
        parts = tuple(p for p in name.replace("\\", "/").split("/") if p not in (".", ".."))
        if any(map(is_junk, parts)):
            skipped.append("/".join(parts))
            continue
        if entry.flag_bits & 1:
            raise UserError(f"{path} has a password. Unpack it, and pass the folder.")
        if entry.compress_type not in _PACKINGS and suffix_of(name) in SUFFIXES:
            raise UserError(f"Python cannot read how {path} is packed. Unpack the zip first.")
        if parts in listing:
            skipped.append(_Lost(f"{name} is in the zip again, and the later counts."))
        listing[parts] = partial(archive.open, entry)
    return listing


def our_figures(listing: Listing) -> Iterator[Parts]:
    """The pictures that a report of ours shows, and what `predict` or `compare` wrote."""
    for *folder, name in listing:
        if name in SHEETS:
            yield from ((*folder, ours) for ours in (SHEETS[name], "embeddings.npy"))
        elif name == "report.md":
            with suppress(Exception), listing[*folder, name]() as file:
                if file.readline().strip() == b"# Bayesiam report":
                    for link in re.findall(r"\]\(figures/(.*?)\)", file.read().decode()):
                        yield *folder, "figures", link


def list_source(path: Path, skipped: list[str]) -> Listing:
    """The files of a folder or an archive. Our own output is never data, wherever it lies."""
    listing = list_folder(path, skipped) if path.is_dir() else list_archive(path, skipped)
    for parts in [*our_figures(listing)]:
        if listing.pop(parts, None):
            skipped.append(f"{'/'.join(parts)} (ours)")
    return listing


def only_pictures(listing: Listing, skipped: list[str]) -> Listing:
    """All that are pictures, even those that we cannot read."""
    pictures = {}
    for parts in sorted(listing):
        if is_picture(listing[parts], parts[-1]):
            pictures[parts] = listing[parts]
        elif suffix_of(name := "/".join(parts)) in _ARCHIVES:
            skipped.append(_Lost(f"{name} is an archive. Unpack it, or pass it by itself."))
        else:
            skipped.append(name)
    return pictures
