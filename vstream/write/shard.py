"""Writes one tar shard, and beside it the receipt that holds its rows of the index."""

import json
import tarfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import IO, Any, Self

import pyarrow as pa

from vstream.format.members import COLUMNS
from vstream.format.schema import SCHEMA, checksum
from vstream.write.columns import ColumnKinds
from vstream.write.sample import Facts

TAR = ".tar"
RECEIPT = ".arrow"
BLOCK = 512
# Bounds the memory that a shard's rows take, whatever the size of its samples.
MAX_SHARD_SAMPLES = 20_000

_END = bytes(2 * BLOCK)
_OWNER = b"0000644\0" + b"0000000\0" * 2
_TIME = b"00000000000\0"
_REST = (b"0" + bytes(100) + tarfile.POSIX_MAGIC).ljust(BLOCK - 156, b"\0")
_FIXED_SUM = sum(_OWNER + _TIME + b" " * 8 + _REST)
_RECEIPT_SCHEMA = SCHEMA.append(pa.field(COLUMNS, pa.large_binary()))


def tar_header(name: str, size: int) -> bytes:
    """The header of a plain file with no owner or time, many times faster than `tarfile`'s."""
    if len(name) > 100 or not name.isascii():
        info = tarfile.TarInfo(name)
        info.size = size
        return info.tobuf(tarfile.PAX_FORMAT, "utf-8")
    path, length = name.encode(), b"%011o\0" % size
    # The low half of Adler-32 is one more than the sum of the bytes.
    total = _FIXED_SUM + (zlib.adler32(path + length) & 0xFFFF) - 1
    return b"%b%b%b%b%06o\0 %b" % (path.ljust(100, b"\0"), _OWNER, length, _TIME, total, _REST)


def stored_size(size: int) -> int:
    """The bytes that a member takes in a shard."""
    return BLOCK + size + -size % BLOCK


@dataclass(frozen=True)
class Receipt:
    """Proof that a shard is complete, with all that the index and manifest need from it."""

    rows: pa.Table  # the index's own columns, and the user's as JSON
    size: int
    kinds: dict[str, str]
    notes: dict[str, Any]  # for whoever wrote the shard

    def to_bytes(self) -> bytes:
        header = json.dumps([self.size, self.kinds, self.notes])
        sink = pa.BufferOutputStream()
        with pa.ipc.new_file(sink, self.rows.schema.with_metadata({"shard": header})) as writer:
            writer.write_table(self.rows)
        return bytes(sink.getvalue())

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        rows = pa.ipc.open_file(data).read_all()
        return cls(rows.replace_schema_metadata(), *json.loads(rows.schema.metadata[b"shard"]))


class ShardFile:
    """Appends samples to an open file."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._rows: list[tuple[Any, ...]] = []
        self._kinds = ColumnKinds()
        self.size = 0

    def __len__(self) -> int:
        return len(self._rows)

    def add(
        self, key: str, members: Mapping[str, bytes], facts: Facts, row: int, source_path: str
    ) -> None:
        places, total = [], 0
        for name, data in members.items():
            size = len(data)
            header, padding = tar_header(f"{key}.{name}", size), bytes(-size % BLOCK)
            self._file.writelines((header, data, padding))
            places.append((name, self.size + len(header), size, checksum(data)))
            self.size += len(header) + size + len(padding)
            total += size
        columns = members[COLUMNS]
        self._kinds.observe(json.loads(columns.decode()))
        printable_path = source_path.encode(errors="backslashreplace")
        self._rows.append((key, 0, total, places, *facts, row, printable_path, columns))

    def finish(self, notes: dict[str, Any] | None = None) -> Receipt:
        self._file.write(_END)
        rows = pa.array(self._rows, pa.struct(_RECEIPT_SCHEMA))
        table = pa.Table.from_arrays(rows.flatten(), schema=_RECEIPT_SCHEMA)
        return Receipt(table, self.size + len(_END), self._kinds.kinds, notes or {})
