"""Fetches a file once, checks it, and gives up quickly when there is no network."""

import contextlib
import http.client
import io
import socket
import sys
import threading
import urllib.request
from dataclasses import dataclass
from pathlib import Path

from torchvision.datasets.utils import check_integrity, download_url

from ..errors import UserError
from ..work.files import locked

START_SECONDS, STALL_SECONDS = 15.0, 60.0


class Unreachable(UserError):
    """A download could not start."""


@dataclass(frozen=True)
class Download:
    url: str
    filename: str
    md5: str | None
    megabytes: int


def why_unreachable(url: str) -> str | None:
    """Ask in a thread, because a name lookup that hangs heeds no timeout."""
    answer: list[str | None] = [f"no answer in {START_SECONDS:.0f} seconds"]

    def ask() -> None:
        try:
            with urllib.request.urlopen(url, timeout=START_SECONDS) as response:
                response.read(1)
            answer[0] = None
        except (OSError, http.client.HTTPException) as error:
            answer[0] = str(getattr(error, "reason", error))

    thread = threading.Thread(target=ask, daemon=True)
    thread.start()
    thread.join(START_SECONDS)
    return answer[0]


def fetch(download: Download, folder: Path) -> Path:
    """The file's path, after downloading it if need be. It gets its name only when it is whole."""
    path = folder / download.filename
    if path.exists():
        if not check_integrity(str(path), download.md5):
            raise UserError(
                f"{path} is damaged, or only half downloaded. Delete it, and run again."
            )
        return path
    by_hand = f"Fetch {download.url} by hand, and save it as {path}."
    if reason := why_unreachable(download.url):
        raise Unreachable(f"cannot download {download.filename} ({reason}). {by_hand}")
    with locked(path):
        if path.exists():  # another job has fetched it meanwhile
            return path
        print(f"Downloading {download.url} ({download.megabytes} MB) to {folder}")
        partial, timeout = path.with_name(path.name + ".part"), socket.getdefaulttimeout()
        socket.setdefaulttimeout(STALL_SECONDS)
        try:
            partial.unlink(missing_ok=True)
            with contextlib.redirect_stderr(sys.stderr if sys.stderr.isatty() else io.StringIO()):
                download_url(download.url, folder, partial.name, download.md5)
            partial.replace(path)
        except (OSError, RuntimeError, http.client.HTTPException) as error:
            raise UserError(f"the download failed ({error}). Run again, or: {by_hand}") from None
        finally:
            socket.setdefaulttimeout(timeout)
            partial.unlink(missing_ok=True)
    return path
