"""The one door to stored bytes."""

import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vstream.errors import StorageError
from vstream.storage.extent import Extent

_RETRY_DELAYS = (0.05, 0.5)


def user_cache_folder() -> Path:
    """Where things that can be made again are kept: `$VSTREAM_CACHE`, else the user's cache."""
    if chosen := os.environ.get("VSTREAM_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "vstream"


def display(url: str) -> str:
    """The form of a URL that is safe in logs, errors and samples."""
    return url


def join(folder: str, path: str) -> str:
    return str(Path(folder, path).absolute())


class Store:
    """Reads files and extents. It may be pickled, forked and shared between threads."""

    def __init__(
        self,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_size: int | str | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        self.concurrency = 2

    def exists(self, url: str) -> bool:
        return Path(url).exists()

    def read_file(self, url: str) -> bytes:
        return Path(url).read_bytes()

    def local_copy(self, url: str, fingerprint: str) -> Path:
        """A file on this machine with the content of `url`, which `fingerprint` identifies."""
        return Path(url)

    def fetch(self, extent: Extent, out: memoryview) -> None:
        """Fill `out` with the verified bytes of `extent`, or raise `StorageError`."""
        for delay in _RETRY_DELAYS:
            try:
                return self._fetch_once(extent, out)
            except StorageError:
                time.sleep(delay)
        return self._fetch_once(extent, out)

    def _fetch_once(self, extent: Extent, out: memoryview) -> None:
        filled = 0
        try:
            with Path(extent.url).open("rb", buffering=0) as file:
                file.seek(extent.offset)
                while filled < len(out) and (count := file.readinto(out[filled:])):
                    filled += count
        except OSError as error:
            raise StorageError(
                f"Cannot read sample {extent.keys[0]!r} of {display(extent.url)}: {error.strerror}."
            ) from error
        extent.verify(out[:filled], display(extent.url))
