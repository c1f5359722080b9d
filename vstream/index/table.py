"""One dataset's Parquet index, read a few row groups at a time."""

import os
import threading
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from vstream.base.arrays import Ints, bounds, change_points, locate
from vstream.errors import FormatError
from vstream.format.index_writer import FINGERPRINT_KEY
from vstream.format.manifest import Manifest
from vstream.format.schema import META, SCHEMA
from vstream.storage.store import Store
from vstream.storage.urls import display, join

# Runs end at the edge of a chunk, so this number is part of the order.
CHUNK_ROWS = 1 << 18
_CACHED_GROUPS = 16
_READER_COLUMNS = [
    *("key", "shard", "members", "type", "main", "height", "width", "frames", "fps"),
    *("source_path", "tensors.list.element.name"),
]
_join_often = lru_cache(4096)(join)  # asked for at each read


class Index:
    """The index of one packed folder. It may be pickled, forked and shared between threads."""

    def __init__(self, folder: str, manifest: Manifest, store: Store) -> None:
        self.folder, self.manifest, self.store = join(folder, ""), manifest, store
        self.shard_bounds = bounds([shard.samples for shard in manifest.shards])
        self.rows = int(self.shard_bounds[-1])
        self._file: _OpenFile | None = None
        stored = self._open().parquet.schema_arrow
        self.user_columns: list[pa.Field] = (
            list(stored.field(META).type) if META in stored.names else []
        )
        # A user's column goes by its own name unless one of ours has it.
        self.schema = pa.schema(
            [*SCHEMA, *(f for f in self.user_columns if f.name not in {*SCHEMA.names, META})]
            + ([stored.field(META)] if self.user_columns else [])
        )

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_file": None}

    def shard_url(self, shard: int) -> str:
        return _join_often(self.folder, self.manifest.shards[shard].path)

    def chunks(self) -> Iterator["Chunk"]:
        for start in range(0, self.rows, CHUNK_ROWS):
            yield Chunk(self, start, min(start + CHUNK_ROWS, self.rows))

    def read(self, name: str, start: int, stop: int) -> pa.ChunkedArray:
        """Rows `start` to `stop` of a column of `self.schema`."""
        file = self._open()
        first, last = locate(file.group_bounds, np.array([start, stop - 1])).tolist()
        is_ours = name in SCHEMA.names or name == META
        with file.lock:
            table = file.read(range(first, last + 1), [name if is_ours else f"{META}.{name}"])
        column = table[name] if is_ours else pc.struct_field(table[META], [name])
        return column.slice(start - int(file.group_bounds[first]), stop - start)

    def take(self, rows: Ints) -> pa.Table:
        """What the reader needs to know of `rows`, which are sorted."""
        file = self._open()
        groups = locate(file.group_bounds, rows)
        return pa.concat_tables(
            file.group(int(groups[a])).take(rows[a:b] - file.group_bounds[groups[a]])
            for a, b in pairwise(change_points(groups))
        )

    def _open(self) -> "_OpenFile":
        if self._file is None or self._file.process != os.getpid():
            self._file = _OpenFile(join(self.folder, self.manifest.index), self)
        return self._file


class _OpenFile:
    def __init__(self, url: str, index: Index) -> None:
        self.process, self.lock, self._name = os.getpid(), threading.Lock(), display(url)
        self._recent: OrderedDict[int, pa.Table] = OrderedDict()
        try:
            self.parquet = pq.ParquetFile(
                index.store.local_copy(url, index.manifest.fingerprint),
                page_checksum_verification=True,
            )
        except (OSError, pa.ArrowException) as error:
            raise self._unreadable(error) from error
        footer = self.parquet.metadata
        found = (footer.metadata or {}).get(FINGERPRINT_KEY.encode(), b"").decode()
        if found != index.manifest.fingerprint or footer.num_rows != index.rows:
            raise FormatError(
                f"{self._name} does not belong to the manifest beside it: one of the two is stale. "
                "Copy the whole dataset again."
            )
        self.group_bounds = bounds(
            [footer.row_group(n).num_rows for n in range(footer.num_row_groups)]
        )

    def read(self, groups: Sequence[int], columns: list[str]) -> pa.Table:
        try:
            return self.parquet.read_row_groups(groups, columns, use_threads=False)
        except (OSError, pa.ArrowException) as error:
            raise self._unreadable(error) from error

    def group(self, number: int) -> pa.Table:
        with self.lock:
            if number not in self._recent:
                self._recent[number] = self.read([number], _READER_COLUMNS)
                if len(self._recent) > _CACHED_GROUPS:
                    self._recent.popitem(last=False)
            self._recent.move_to_end(number)
            return self._recent[number]

    def _unreadable(self, error: Exception) -> FormatError:
        return FormatError(f"Cannot read the index {self._name}: {error}. Restore it from a copy.")


class Chunk(Mapping[str, NDArray[Any]]):
    """Consecutive index rows, as NumPy columns that are read when first asked for."""

    def __init__(self, index: Index, start: int, stop: int) -> None:
        self.index, self.start, self.stop = index, start, stop
        self._columns: dict[str, pa.ChunkedArray] = {}

    @property
    def rows(self) -> int:
        return self.stop - self.start

    def arrow(self, name: str) -> pa.ChunkedArray:
        if name not in self.index.schema.names:
            raise KeyError(f"no column {name!r}; the columns are {', '.join(self)}")
        if name not in self._columns:
            self._columns[name] = self.index.read(name, self.start, self.stop)
        return self._columns[name]

    def __getitem__(self, name: str) -> NDArray[Any]:
        return np.asarray(self.arrow(name).to_numpy())

    def __iter__(self) -> Iterator[str]:
        yield from self.index.schema.names

    def __len__(self) -> int:
        return len(self.index.schema)
