"""`vstream verify`: reads every shard and compares it with the index."""

import io
import json
import tarfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import IO, TYPE_CHECKING, Annotated, Any, NamedTuple

import typer

from shard_tools.terminal import (
    StorageOptions,
    count,
    friendly_errors,
    progress,
    say,
    storage_options,
)
from vstream.base.units import format_size
from vstream.errors import FormatError, StorageError

if TYPE_CHECKING:
    from vstream.index.table import Index

_SHARDS_AT_ONCE = 4
_SHOWN = 20


class Problem(NamedTuple):
    shard: str
    key: str | None
    member: str | None
    problem: str


def verify(
    dataset: Annotated[str, typer.Argument(help="A packed folder, brace pattern or URL.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
    storage_option: StorageOptions = None,
) -> None:
    """Check every shard against the index. Exits with 1, naming shard and key, if one differs."""
    with friendly_errors():
        from vstream.index.sources import open_indexes
        from vstream.storage.store import Store

        indexes = open_indexes(dataset, Store(options=storage_options(storage_option)))
        for index in indexes:
            _check_fingerprint(index)
        places = [(index, n) for index in indexes for n in range(len(index.manifest.shards))]
        shards = [index.manifest.shards[number] for index, number in places]
        size, samples = sum(s.size for s in shards), sum(s.samples for s in shards)
        problems: list[Problem] = []
        with progress("Verifying", size) as advance, ThreadPoolExecutor(_SHARDS_AT_ONCE) as threads:
            results = threads.map(lambda at: list(_check_shard(*at)), places)
            for shard, found in zip(shards, results, strict=True):
                problems += found
                advance(shard.size)
        if as_json:
            totals = {"shards": len(shards), "samples": samples, "bytes": size}
            listed = [problem._asdict() for problem in problems]
            print(json.dumps({"ok": not problems, **totals, "problems": listed}, indent=2))
        elif problems:
            _show(problems)
        else:
            checked = f"{count(samples, 'sample')} in {count(len(shards), 'shard')}"
            say(f"Intact: {checked} ({format_size(size)}).", "green")
    if problems:
        raise typer.Exit(1)


def _show(problems: list[Problem]) -> None:
    for shard, key, member, problem in problems[:_SHOWN]:
        say(f"{shard}, key {key}, member {member}: {problem}" if key else f"{shard}: {problem}")
    more = " --json lists them all." if len(problems) > _SHOWN else ""
    shards = count(len({problem.shard for problem in problems}), "shard")
    say(f"{count(len(problems), 'problem')} in {shards}. Restore from a copy.{more}", "red")


class _Discard(io.RawIOBase):
    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        return len(data)


def _check_fingerprint(index: "Index") -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    from vstream.format.index_writer import IndexWriter
    from vstream.storage.urls import display, join

    url = join(index.folder, index.manifest.index)
    path = index.store.local_copy(url, index.manifest.fingerprint)
    file = pq.ParquetFile(path, page_checksum_verification=True)
    writer = IndexWriter(io.BufferedWriter(_Discard()), file.schema_arrow)
    try:
        for group in range(file.num_row_groups):
            writer.add(file.read_row_group(group))
    except (OSError, pa.ArrowException) as error:
        raise FormatError(f"{display(url)} is damaged: {error}") from error
    finally:
        fingerprint = writer.close()
    if fingerprint != index.manifest.fingerprint:
        raise FormatError(f"{display(url)} was changed after packing. Restore it from a copy.")


def _check_shard(index: "Index", number: int) -> Iterator[Problem]:
    from vstream.storage.urls import display

    shard, url = index.manifest.shards[number], index.shard_url(number)
    start, stop = index.shard_bounds[number : number + 2].tolist()
    keys = index.read("key", start, stop).to_pylist() if shard.samples else []
    members = index.read("members", start, stop).to_pylist() if shard.samples else []
    places = [(key, member) for key, own in zip(keys, members, strict=True) for member in own]
    name = display(url)
    try:
        stat = index.store.stat(url)
        if stat.size != shard.size:
            yield Problem(name, None, None, f"has {stat.size:,} bytes, not {shard.size:,}")
        with index.store.open(url, stat) as file:
            for key, member in sorted(places, key=lambda place: place[1]["offset"]):
                if problem := _check_member(file, member, stat.size):
                    yield Problem(name, key, member["name"], problem)
    except StorageError as error:
        lost = f"{count(len(keys), 'sample')}, the first with key {keys[0] if keys else None}"
        yield Problem(name, None, None, f"cannot be read ({lost}): {error}")


def _check_member(file: IO[bytes], member: dict[str, Any], shard_size: int) -> str | None:
    from vstream.format.schema import checksum

    offset, size = member["offset"], member["size"]
    if size < 0 or not tarfile.BLOCKSIZE <= offset <= shard_size - size:
        return "lies past the end of the shard"
    file.seek(offset - tarfile.BLOCKSIZE)
    header = file.read(tarfile.BLOCKSIZE)
    if checksum(file.read(size)) != member["checksum"]:
        return "its bytes do not match their checksum"
    try:
        tarfile.TarInfo.frombuf(header, "utf-8", "replace")
    except tarfile.HeaderError:
        return "its tar header is damaged"
    return None
