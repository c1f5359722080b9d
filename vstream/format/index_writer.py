"""Writes the Parquet index and fingerprints its content."""

from collections import defaultdict
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import xxhash

# The loader reads a whole group to find one run, so groups are small.
ROW_GROUP_ROWS = 8192
FINGERPRINT_KEY = "vstream.fingerprint"


class IndexWriter:
    """Takes index rows in shard order. The file's bytes do not depend on how they were batched."""

    def __init__(self, target: Path | BinaryIO, schema: pa.Schema) -> None:
        self._writer = pq.ParquetWriter(
            target,
            schema,
            compression="zstd",
            write_statistics=False,
            write_page_checksum=True,
            use_dictionary=["shard", "type", "main", "codec", "members.list.element.name"],
        )
        self._waiting = schema.empty_table()
        self._hashes: dict[str, xxhash.xxh3_128] = defaultdict(xxhash.xxh3_128)

    def add(self, rows: pa.Table) -> None:
        self._waiting = pa.concat_tables([self._waiting, rows])
        while self._waiting.num_rows >= ROW_GROUP_ROWS:
            self._write_group()

    def close(self) -> str:
        """Finish the file and return the fingerprint, which covers content and not paths."""
        if self._waiting.num_rows:
            self._write_group()
        digests = b"".join(hasher.digest() for _, hasher in sorted(self._hashes.items()))
        fingerprint = xxhash.xxh3_128_hexdigest(digests)
        self._writer.add_key_value_metadata({FINGERPRINT_KEY: fingerprint})
        self._writer.close()
        return fingerprint

    def _write_group(self) -> None:
        group = self._waiting.slice(0, ROW_GROUP_ROWS).combine_chunks()
        self._waiting = self._waiting.slice(ROW_GROUP_ROWS)
        self._writer.write_table(group)
        members = pc.list_flatten(group["members"])
        # The user's columns are covered through the checksum of the `.json` member.
        for name in ("key", "type", "shard", "size", "width", "height", "frames", "fps", "row"):
            self._hash(name, group[name])
        for name in ("name", "checksum"):
            self._hash(f"members.{name}", pc.struct_field(members, name))

    def _hash(self, name: str, column: pa.ChunkedArray) -> None:
        if pa.types.is_string(column.type):
            self._hashes[name].update("\0".join([*column.to_pylist(), ""]).encode())
        else:
            self._hashes[name].update(np.ascontiguousarray(column.to_numpy()).tobytes())
