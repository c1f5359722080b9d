"""Reads one tar from end to end, and gives its rows of the index."""

import json
import tarfile
import zlib
from collections.abc import Callable, Iterator
from itertools import groupby
from typing import IO, Any, NamedTuple

import pyarrow as pa

from vstream.errors import FormatError, SampleError
from vstream.foreign.describe import Content, describe, examine, unzipped
from vstream.foreign.rules import StrictEntry, compressed, split_name
from vstream.format.members import COLUMNS
from vstream.format.schema import SCHEMA, checksum
from vstream.storage.store import Stat, Store
from vstream.storage.urls import display, split
from vstream.write.columns import ColumnKinds, to_json
from vstream.write.sample import MAX_MEMBER_BYTES
from vstream.write.shard import Receipt

_ROWS = SCHEMA.append(pa.field(COLUMNS, pa.large_binary()))
_COMPRESSED = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")
_NO_COLUMNS = b"{}"

# Takes a member's offset in the tar, its name and its bytes.
Examiner = Callable[[int, str, bytes], Content]


class _Member(NamedTuple):
    key: str
    place: tuple[str, int, int, int]  # as in the index: name, offset, size, checksum
    content: Content
    columns: bytes | None


def scan(url: str, stat: Stat, store: Store, examiner: Examiner | None = None) -> Receipt:
    """The receipt's notes list, under `problems`, each file that is left out or unusable."""
    problems: list[tuple[str, str]] = []
    examiner = examiner or (lambda offset, member, data: examine(member, data))
    with store.open(url, stat) as file:
        try:
            samples = _group(_members(file, examiner, problems))
        except tarfile.TarError as error:
            file.seek(0)
            if file.read(8).startswith(_COMPRESSED):
                raise compressed(url) from None
            raise FormatError(
                f"{display(url)} is damaged, cut short or not a tar: {error}. "
                "Restore it, or leave it out."
            ) from None
    tar, kinds, rows = _text(split(display(url))[1]), ColumnKinds(), []
    for members in samples:
        key, places = members[0].key, [member.place for member in members]
        facts = describe([member.content for member in members])
        columns = next((m.columns for m in members if m.columns), _NO_COLUMNS)
        kinds.observe(json.loads(columns))
        size = sum(place[2] for place in places)
        rows.append((key, 0, size, places, *facts, 0, f"{tar}/{key}", columns))
    if not rows:
        problems.append(("", "the tar holds no sample"))
    table = pa.Table.from_arrays(pa.array(rows, pa.struct(_ROWS)).flatten(), schema=_ROWS)
    return Receipt(table, stat.size, kinds.kinds, {"problems": problems})


def _members(
    file: IO[bytes], examiner: Examiner, problems: list[tuple[str, str]]
) -> Iterator[_Member]:
    with tarfile.open(fileobj=file, mode="r:", tarinfo=StrictEntry, encoding="utf-8") as archive:
        while entry := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]
            name = _text(entry.name)
            if entry.isdir():
                continue
            if (parts := split_name(name)) is None:
                problems.append((name, "left out: it is not named KEY.EXTENSION"))
                continue
            if reason := _unfit(entry, parts[1]):
                problems.append((name, f"left out: {reason}"))
                continue
            key, member = parts
            file.seek(entry.offset_data)
            if len(data := file.read(entry.size)) < entry.size:
                raise tarfile.ReadError(f"it ends inside {name}")
            content, columns = examiner(entry.offset_data, member, data), None
            if member.removesuffix(".gz") == COLUMNS:
                columns, content = _columns(member, data)
            if content.problem:
                problems.append((name, f"cannot be decoded: {_text(content.problem)}"))
            place = member, entry.offset_data, entry.size, checksum(data)
            yield _Member(key, place, content, columns)
        # Tars joined with `cat` go on after the first one's end.
        while block := file.read(1 << 20):
            if block.strip(b"\0"):
                raise tarfile.ReadError(f"there is data after its end at byte {archive.offset:,}")


def _unfit(entry: tarfile.TarInfo, member: str) -> str | None:
    if not entry.isreg():
        return "it is a link or a device; make the tar with --dereference --hard-dereference"
    if entry.issparse():
        return "it is a sparse file; make the tar without --sparse"
    if entry.size > MAX_MEMBER_BYTES:
        return f"it has {entry.size:,} bytes, and the limit is {MAX_MEMBER_BYTES:,}"
    return "its extension is reserved" if member in ("__key__", "__url__") else None


def _columns(member: str, data: bytes) -> tuple[bytes | None, Content]:
    """A `.json` member that holds an object gives the user's columns."""
    try:
        value: Any = json.loads(unzipped(member, data))
    except (ValueError, RecursionError, OSError, EOFError, zlib.error, SampleError) as error:
        return None, Content(member, problem=f"{type(error).__name__}: {error}")
    try:
        return to_json(value) if isinstance(value, dict) else None, Content(member)
    except SampleError as error:
        return None, Content(member, problem=f"its values give no columns: {error}")


def _group(members: Iterator[_Member]) -> list[list[_Member]]:
    """Files with one key are one sample even if they lie apart, until a name comes again."""
    samples: list[list[_Member]] = []
    latest: dict[str, list[_Member]] = {}
    for key, adjacent in groupby(members, lambda member: member.key):
        for run in _without_repeats(adjacent):
            earlier = latest.get(key)
            if earlier and not {m.place[0] for m in earlier} & {m.place[0] for m in run}:
                earlier += run
            else:
                samples.append(run)
                latest[key] = run
    return samples


def _without_repeats(members: Iterator[_Member]) -> Iterator[list[_Member]]:
    run: dict[str, _Member] = {}
    for member in members:
        if member.place[0] in run:
            yield list(run.values())
            run = {}
        run[member.place[0]] = member
    yield list(run.values())


def _text(name: str) -> str:
    """Bytes that are not UTF-8 are spelled out, since Parquet cannot hold them."""
    return name.encode(errors="backslashreplace").decode()
