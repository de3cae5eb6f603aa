"""Puts a report's files into --out."""

from pathlib import Path

from ..work.files import InUse, write_atomically
from ..work.store import Store


def replace_copy(path: Path, content: bytes) -> None:
    """A spreadsheet that has the last predictions open should not cost the rest of the report."""
    try:
        write_atomically(path, content)
    except InUse as error:
        print(f"warning: {path.name} is still the old one: {error}")


def publish(store: Store, files: dict[str, bytes]) -> None:
    """Keep the report in a numbered folder for good, and put a copy at the top of --out."""
    archive = store.root / "reports"
    earlier = sorted(path for path in archive.glob("[0-9]" * 4) if path.is_dir())
    latest = earlier[-1] if earlier else archive / "0000"
    if not all((latest / n).exists() and (latest / n).read_bytes() == files[n] for n in files):
        for name, content in files.items():
            write_atomically(archive / f"{int(latest.name) + 1:04}" / name, content)
    for name, content in files.items():
        replace_copy(store.root / name, content)
    for figure in (figure for folder in earlier for figure in folder.glob("figures/*.png")):
        if f"figures/{figure.name}" not in files:
            (store.root / "figures" / figure.name).unlink(missing_ok=True)
