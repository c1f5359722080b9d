"""Turns finished shards in the work folder into a dataset.

A reader sees the old dataset or the new one at every moment. `draft` writes the index and a
manifest that point into the work folder. `publish` then gives the files their final names, and can
be repeated if it is cut short.
"""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, BinaryIO, cast

import pyarrow as pa
import pyarrow.parquet as pq

from vstream.errors import StorageError
from vstream.format.index_writer import ROW_GROUP_ROWS, IndexWriter
from vstream.format.manifest import (
    INDEX_NAME,
    MANIFEST_NAME,
    WORK_FOLDER,
    Manifest,
    Shard,
    shard_name,
)
from vstream.format.members import COLUMNS
from vstream.format.schema import META, SCHEMA, index_schema
from vstream.write.columns import ColumnKinds
from vstream.write.folder import Folder, write_file
from vstream.write.shard import RECEIPT, TAR, Receipt

SHARD_NAME = re.compile(r"shard-\d{6,}\.tar")


def read_manifest(folder: Folder, name: str = MANIFEST_NAME) -> Manifest | None:
    data = folder.read(name)
    return None if data is None else Manifest.from_bytes(data, f"{folder}/{name}")


def read_receipt(folder: Folder, stem: str) -> Receipt:
    data = folder.read(stem + RECEIPT)
    if data is None:
        raise StorageError(f"{folder}/{stem}{RECEIPT} was removed during the run. Run it again.")
    return Receipt.from_bytes(data)


def draft(
    folder: Folder,
    stems: Sequence[str],
    index: str,
    info: dict[str, Any],
    base: Manifest | None = None,
) -> Manifest:
    """Write the index of `base`'s shards and those at `stems`, and return its manifest."""
    kinds = ColumnKinds()
    for _, columns in _base_rows(folder, base):
        for row in columns:
            kinds.observe(row)
    for stem in stems:
        kinds.merge(read_receipt(folder, stem).kinds)
    schema = index_schema(kinds.fields())
    shards = list(base.shards) if base else []

    def add(rows: pa.Table, columns: list[dict[str, Any]]) -> None:
        own = [rows[name] for name in SCHEMA.names]
        user = [kinds.array(columns)] if kinds.kinds else []
        writer.add(pa.Table.from_arrays([*own, *user], schema=schema))

    with folder.create(index) as file:
        writer = IndexWriter(cast(BinaryIO, file), schema)
        for rows, columns in _base_rows(folder, base):
            add(rows, columns)
        for stem in stems:
            receipt = read_receipt(folder, stem)
            if count := receipt.rows.num_rows:
                number = pa.repeat(pa.scalar(len(shards), pa.int32()), count)
                rows = receipt.rows.drop_columns("shard").append_column("shard", number)
                add(rows, json.loads(b"[%b]" % b",".join(rows[COLUMNS].to_pylist())))
                shards.append(Shard(stem + TAR, receipt.size, count))
        fingerprint = writer.close()
    return Manifest(tuple(shards), fingerprint, index, info)


def _base_rows(
    folder: Folder, base: Manifest | None
) -> Iterator[tuple[pa.Table, list[dict[str, Any]]]]:
    if base is None:
        return
    with folder.open(base.index) as file:
        for batch in pq.ParquetFile(file).iter_batches(ROW_GROUP_ROWS):
            columns = batch[META].to_pylist() if META in batch.schema.names else [{}] * len(batch)
            yield pa.Table.from_batches([batch]), [row or {} for row in columns]


def publish(folder: Folder, drafted: Manifest, extras: Sequence[tuple[str, str]] = ()) -> None:
    """Give the drafted files, and `extras`, their final names. The manifest comes last."""
    copies = [*extras, (drafted.index, INDEX_NAME)]
    shards = []
    for number, shard in enumerate(drafted.shards):
        if shard.path.startswith(f"{WORK_FOLDER}/"):
            copies.append((shard.path, shard_name(number)))
            shard = shard._replace(path=shard_name(number))
        shards.append(shard)
    if folder.read(MANIFEST_NAME) is not None:
        # The old dataset's files are about to be replaced, so readers move to the draft first.
        folder.flush([source for source, _ in copies])
        _set_manifest(folder, drafted)
    folder.copy(copies)
    _set_manifest(folder, replace(drafted, shards=tuple(shards), index=INDEX_NAME))


def _set_manifest(folder: Folder, manifest: Manifest) -> None:
    write_file(folder, f"{WORK_FOLDER}/{MANIFEST_NAME}", manifest.to_bytes())
    folder.copy([(f"{WORK_FOLDER}/{MANIFEST_NAME}", MANIFEST_NAME)])


def foreign_files(folder: Folder) -> list[str]:
    """Files that publishing would replace in a folder that holds no dataset of ours."""
    return sorted(
        name for name in folder.sizes("") if name == INDEX_NAME or SHARD_NAME.fullmatch(name)
    )
