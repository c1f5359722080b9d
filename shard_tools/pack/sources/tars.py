"""Tar shards, with members grouped into samples by webdataset's rules."""

import bz2
import gzip
import lzma
import shutil
import tarfile
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from shard_tools.pack.options import Reading
from shard_tools.pack.rows import File, Row
from shard_tools.pack.sources.staging import Stage, staged, version_of
from vstream.errors import FormatError, SampleError
from vstream.foreign.rules import MAIN_EXTENSIONS, StrictEntry, claim_to_be_main, split_name
from vstream.format.members import extension
from vstream.storage.urls import display
from vstream.write.sample import check_member

_COMPRESSORS: list[tuple[bytes, Any]] = [
    (b"\x1f\x8b", gzip.open),
    (b"BZh9", bz2.open),
    (b"\xfd7zXZ", lzma.open),
]


def tar_rows(name: str, reading: Reading, scratch: Path) -> Iterator[Row]:
    if "://" in name:
        return _remote_rows(name, reading, scratch)
    path = Path(name)
    with path.open("rb") as file:
        is_plain = file.read(tarfile.BLOCKSIZE)[257:262] == b"ustar"

    def unpack(stage: Stage) -> Iterator[Row]:
        with path.open("rb") as file:
            yield from _stream(file, name, stage)

    return _in_place(path) if is_plain else staged(scratch, version_of(path), unpack)


def _in_place(path: Path) -> Iterator[Row]:
    full, modified = str(path.resolve()), path.stat().st_mtime_ns

    def locate(archive: tarfile.TarFile, entry: tarfile.TarInfo, member: str) -> File:
        if entry.issparse():
            raise SampleError(f"{entry.name} is a sparse file; make the tar without --sparse")
        return File(member, full, entry.offset_data, entry.size, modified)

    with path.open("rb") as file:
        yield from _samples(file, str(path), locate)


def _remote_rows(url: str, reading: Reading, scratch: Path) -> Iterator[Row]:
    from vstream.storage.store import Store

    store = Store(options=reading.storage_options)
    stat = store.stat(url)

    def unpack(stage: Stage) -> Iterator[Row]:
        with tempfile.TemporaryFile(dir=scratch) as file:
            with store.open(url, stat) as remote:
                shutil.copyfileobj(remote, file, 2**20)
            file.seek(0)
            yield from _stream(file, display(url), stage)

    return staged(scratch, f"{display(url)} {stat}", unpack)


def _stream(file: IO[bytes], name: str, stage: Stage) -> Iterator[Row]:
    def unpack(archive: tarfile.TarFile, entry: tarfile.TarInfo, member: str) -> File:
        content = archive.extractfile(entry)
        assert content
        return stage.add(member, content)

    return _samples(file, name, unpack)


@contextmanager
def _open_tar(file: IO[bytes]) -> Iterator[tarfile.TarFile]:
    start = file.read(tarfile.BLOCKSIZE)
    file.seek(0)
    opener = next((opener for mark, opener in _COMPRESSORS if start.startswith(mark)), None)
    stream = opener(file) if opener else file
    with tarfile.open(fileobj=stream, mode="r:", tarinfo=StrictEntry) as archive:
        yield archive
    # The checksum of a compressed file is at its end, where `tarfile` never looks.
    while opener and stream.read(2**20):
        pass


def _samples(
    file: IO[bytes],
    name: str,
    place: Callable[[tarfile.TarFile, tarfile.TarInfo, str], File],
) -> Iterator[Row]:
    """Members with one key are one sample even if they lie apart."""
    files: dict[str, list[File]] = {}
    problems: dict[str, str] = {}
    try:
        with _open_tar(file) as archive:
            for entry in archive:
                if entry.isdir() or not (names := split_name(entry.name)):
                    continue
                key, member = names[0], names[1].lstrip(".")
                found = files.setdefault(key, [])
                try:
                    if not entry.isreg():
                        raise SampleError(f"{entry.name} is a link; make the tar with the files")
                    if any(other.member == member for other in found):
                        raise SampleError(f"{entry.name} is in the tar twice")
                    check_member(member, entry.size)
                    found.append(place(archive, entry, member))
                except SampleError as error:
                    problems[key] = str(error)
    except (tarfile.TarError, EOFError, zlib.error, lzma.LZMAError, ValueError, OSError) as error:
        if getattr(error, "errno", None):  # the disk's fault, not the tar's
            raise
        raise FormatError(f"{name} is damaged, cut short or not a tar: {error}") from error
    last_name = name.rpartition("/")[2]
    for key, found in files.items():
        main = min(found, key=lambda file: claim_to_be_main(file.member), default=None)
        has_main = main is not None and extension(main.member) in MAIN_EXTENSIONS
        if has_main:
            found.sort(key=lambda file: file is not main)
        problem = problems.get(key, "")
        yield Row(
            f"{last_name}, key {key}", f"{last_name}/{key}", None, {}, found, has_main, problem
        )
