"""Scans a tar in a worker process, and gets past a file that hangs or crashes the prober."""

import os
from pathlib import Path

from shard_tools.pack.workers import WorkerDied, Workers, time_limit
from vstream.errors import VstreamError
from vstream.foreign.build import RECEIPTS, Tar, scan_to
from vstream.foreign.describe import Content, examine
from vstream.storage.store import Store
from vstream.write.folder import LocalFolder

_OFFSET_BYTES = 8


def scan_guarded(
    workers: Workers, timeout: float, folder: LocalFolder, tar: Tar, store: Store
) -> None:
    """A file that ends two workers becomes a problem. Once may be chance."""
    mark = folder.path / RECEIPTS / f"{tar.identity}.at"
    suspects: set[int] = set()
    culprits: dict[int, str] = {}
    while True:
        mark.write_bytes(b"")
        try:
            workers.submit("scan_marking", folder, tar, store, mark, culprits, timeout).result()
            return
        except WorkerDied as death:
            offset = int.from_bytes(mark.read_bytes())
            if offset in suspects:
                if not offset or death.status >= 0:  # no file is to blame
                    raise VstreamError(
                        f"While reading {tar}, {death}. Run it again, with fewer --workers if "
                        "memory ran out."
                    ) from None
                culprits[offset] = death.blame(timeout)
            suspects.add(offset)


def scan_marking(
    folder: LocalFolder,
    tar: Tar,
    store: Store,
    mark: Path,
    culprits: dict[int, str],
    timeout: float,
) -> None:
    """Runs in the worker. `mark` holds the offset of the file being probed, or else 0."""

    def examiner(offset: int, member: str, data: bytes) -> Content:
        if offset in culprits:
            return Content(member, problem=culprits[offset])
        os.pwrite(file.fileno(), offset.to_bytes(_OFFSET_BYTES), 0)
        with time_limit(timeout):
            content = examine(member, data)
        os.pwrite(file.fileno(), bytes(_OFFSET_BYTES), 0)
        return content

    with mark.open("wb") as file:
        scan_to(folder, tar, store, examiner)
