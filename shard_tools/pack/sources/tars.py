"""Tar shards, with members grouped into samples by webdataset's rules."""

import gzip
import re
import tarfile
import zlib
from collections.abc import Callable, Iterator
from lzma import LZMAError
from pathlib import Path
from typing import IO, Any

from shard_tools.pack.options import Reading
from shard_tools.pack.rows import MAIN_EXTENSIONS, MEDIA_EXTENSIONS, File, Row
from shard_tools.pack.sources.staging import Stage, staged, version_of
from vstream.errors import FormatError, SampleError
from vstream.format.members import extension
from vstream.write.sample import check_member

TAR_SUFFIXES = (".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")

# The key runs to the first dot of the file's own name.
_NAME = re.compile(r"((?:.*/)?[^./]+)\.([^/]*)", re.DOTALL)
_METADATA = re.compile(r"__[^/]*__($|/)|(.*/)?__MACOSX/")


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
        yield from _samples(file, "r:", str(path), locate)


def _remote_rows(url: str, reading: Reading, scratch: Path) -> Iterator[Row]:
    from shard_tools.pack.remote import connect, public_url

    def unpack(stage: Stage) -> Iterator[Row]:
        with connect(url, reading.storage_options) as (remote, path), remote.open(path) as file:
            yield from _stream(file, public_url(url), stage)

    with connect(url, reading.storage_options) as (remote, path):
        info = remote.info(path)
    version = [info.get(name) for name in ("size", "ETag", "etag", "mtime", "LastModified")]
    return staged(scratch, f"{public_url(url)} {version}", unpack)


def _stream(file: IO[bytes], name: str, stage: Stage) -> Iterator[Row]:
    def unpack(archive: tarfile.TarFile, entry: tarfile.TarInfo, member: str) -> File:
        content = archive.extractfile(entry)
        assert content
        return stage.add(member, content)

    return _samples(file, "r|*", name, unpack)


class _StrictEntry(tarfile.TarInfo):
    """`tarfile` takes a damaged or missing header for the end, and so loses the rest in silence."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Any:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":
                raise
            raise tarfile.ReadError(f"{error} at byte {archive.offset:,}") from None


def _samples(
    file: IO[bytes],
    mode: Any,
    name: str,
    place: Callable[[tarfile.TarFile, tarfile.TarInfo, str], File],
) -> Iterator[Row]:
    """Members with one key are one sample even if they lie apart."""
    files: dict[str, list[File]] = {}
    problems: dict[str, str] = {}
    try:
        with tarfile.open(fileobj=file, mode=mode, tarinfo=_StrictEntry) as archive:
            for entry in archive:
                match = _NAME.fullmatch(entry.name)
                if entry.isdir() or not match or _METADATA.match(entry.name):
                    continue
                key, member = match[1], match[2].lower().lstrip(".")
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
    except (tarfile.TarError, EOFError, zlib.error, LZMAError, gzip.BadGzipFile) as error:
        raise FormatError(f"{name} is damaged, cut short or not a tar: {error}") from error
    last_name = name.rpartition("/")[2]
    for key, found in files.items():
        main = min(found, key=_claim_to_be_main, default=None)
        has_main = main is not None and extension(main.member) in MAIN_EXTENSIONS
        if has_main:
            found.sort(key=lambda file: file is not main)
        problem = problems.get(key, "")
        yield Row(
            f"{last_name}, key {key}", f"{last_name}/{key}", None, {}, found, has_main, problem
        )


def _claim_to_be_main(file: File) -> tuple[bool, bool, bool]:
    """Lowest wins: `jpg` before `mask.png`, and media before tensors."""
    kind = extension(file.member)
    is_named = "." in file.member.removesuffix(".gz")
    return kind not in MAIN_EXTENSIONS, is_named, kind not in MEDIA_EXTENSIONS
