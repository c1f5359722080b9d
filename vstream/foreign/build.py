"""Writes the index and manifest of some tars. Each scanned tar leaves a receipt, to resume from."""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor, as_completed
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple, cast

import numpy as np
import pyarrow as pa
import xxhash

from vstream.errors import FormatError, StorageError
from vstream.foreign.scan import Examiner, scan
from vstream.format.index_writer import IndexWriter
from vstream.format.manifest import INDEX_NAME, MANIFEST_NAME, WORK_FOLDER, Manifest, Shard
from vstream.format.members import COLUMNS
from vstream.format.schema import SCHEMA, index_schema
from vstream.storage.store import Stat, Store
from vstream.storage.urls import display, local_path, scheme
from vstream.write.columns import ColumnKinds
from vstream.write.folder import LocalFolder, write_file
from vstream.write.publish import read_manifest
from vstream.write.shard import Receipt

PROBLEMS_NAME = "problems.jsonl"
INFO_KEY = "indexed"  # in the manifest's `info`
RECEIPTS = f"{WORK_FOLDER}/index"
# Raise it when a scan's result changes, so that kept receipts and indexes are made again.
_SCAN_VERSION = 1
_STATS_AT_ONCE = 32
_SHOWN = 5


class Tar(NamedTuple):
    url: str
    stat: Stat

    def __repr__(self) -> str:
        return display(self.url)

    @property
    def identity(self) -> str:
        facts = _SCAN_VERSION, display(self.url), *self.stat
        return xxhash.xxh3_128_hexdigest(ascii(facts).encode())


def identity(tars: Sequence[Tar]) -> str:
    """Changes when a tar does, or the list."""
    return xxhash.xxh3_128_hexdigest("".join(tar.identity for tar in tars).encode())


def find_tars(names: Sequence[str], store: Store) -> Iterator[Tar]:
    """Looks up a few at a time, so that a caller may stop early."""
    urls = [name if scheme(name) else str(local_path(name).absolute()) for name in names]
    [(commonest, count)] = Counter(map(display, urls)).most_common(1)
    if count > 1:
        raise ValueError(f"{commonest} is given {count} times; to repeat data, use vstream.mix")
    with ThreadPoolExecutor(_STATS_AT_ONCE) as threads:
        for start in range(0, len(urls), _STATS_AT_ONCE):
            some = urls[start : start + _STATS_AT_ONCE]
            yield from map(Tar, some, threads.map(store.stat, some))


def finished_index(out: Path, tars: Sequence[Tar]) -> Manifest | None:
    """The manifest in `out`, if it describes these tars as they are now."""
    manifest = read_manifest(LocalFolder(out))
    if manifest and manifest.info.get(INFO_KEY, {}).get("tars") == identity(tars):
        return manifest if (out / manifest.index).exists() else None
    return None


def scan_to(folder: LocalFolder, tar: Tar, store: Store, examiner: Examiner | None = None) -> None:
    write_file(folder, f"{RECEIPTS}/{tar.identity}", scan(*tar, store, examiner).to_bytes())


def build_index(
    tars: Sequence[Tar],
    out: Path,
    store: Store,
    workers: Executor,
    advance: Callable[[int], None] = lambda size: None,
    scanner: Callable[[LocalFolder, Tar, Store], None] = scan_to,
) -> Manifest:
    """The caller sees to it that no one else writes to `out`."""
    folder = LocalFolder(out)
    (out / RECEIPTS).mkdir(parents=True, exist_ok=True)
    done = folder.sizes(RECEIPTS)
    advance(sum(tar.stat.size for tar in tars if tar.identity in done))
    jobs = {
        workers.submit(scanner, folder, tar, store): tar for tar in tars if tar.identity not in done
    }
    damaged = []
    try:
        for job in as_completed(jobs):
            try:
                job.result()
            except FormatError as error:  # go on, so that one run names all of them
                damaged.append(str(error))
            advance(jobs[job].stat.size)
    finally:
        for job in jobs:
            job.cancel()
    if damaged:
        more = [f"{len(damaged):,} tars cannot be indexed."] if len(damaged) > _SHOWN else []
        raise FormatError("\n".join(sorted(damaged)[:_SHOWN] + more))
    manifest = _merge(tars, folder)
    folder.flush([INDEX_NAME])
    write_file(folder, MANIFEST_NAME, manifest.to_bytes())
    folder.remove(RECEIPTS)
    with suppress(OSError):
        (out / WORK_FOLDER).rmdir()
    return manifest


def _receipts(tars: Sequence[Tar], folder: LocalFolder) -> Iterator[Receipt]:
    for tar in tars:
        name = f"{RECEIPTS}/{tar.identity}"
        try:
            yield Receipt.from_bytes(folder.read(name) or b"")
        except pa.ArrowException:  # as after a power failure
            folder.remove(name)
            raise StorageError(f"{folder}/{name} was damaged. Run it again.") from None


def _merge(tars: Sequence[Tar], folder: LocalFolder) -> Manifest:
    kinds, shards = ColumnKinds(), []
    for tar, receipt in zip(tars, _receipts(tars, folder), strict=True):
        kinds.merge(receipt.kinds)
        shards.append(Shard(_stored_path(tar.url, folder.path), tar.stat.size, len(receipt.rows)))
    if not any(shard.samples for shard in shards):
        raise FormatError(
            f"{display(tars[0].url)} holds no sample, and nor does any other tar given. "
            "A sample is the files named KEY.EXTENSION, such as 0001.jpg and 0001.txt."
        )
    schema, first_row, problems = index_schema(kinds.fields()), 0, 0
    with folder.create(INDEX_NAME) as file, folder.create(PROBLEMS_NAME) as report:
        writer = IndexWriter(cast(BinaryIO, file), schema)
        for number, receipt in enumerate(_receipts(tars, folder)):
            rows = receipt.rows
            ours = {name: rows[name] for name in SCHEMA.names} | {
                "shard": pa.array(np.full(len(rows), number, np.int32)),
                "row": pa.array(np.arange(first_row, first_row + len(rows))),
            }
            columns = [json.loads(text) for text in rows[COLUMNS].to_pylist()]
            users = [kinds.array(columns)] if kinds.kinds else []
            first_row += len(rows)
            writer.add(pa.Table.from_arrays([*ours.values(), *users], schema=schema))
            for name, problem in receipt.notes["problems"]:
                line = {"shard": display(tars[number].url), "file": name, "problem": problem}
                report.write(json.dumps(line).encode() + b"\n")
                problems += 1
        fingerprint = writer.close()
    if not problems:
        folder.remove(PROBLEMS_NAME)
    info = {INFO_KEY: {"tars": identity(tars), "problems": problems}}
    return Manifest(tuple(shards), fingerprint, info=info)


def _stored_path(url: str, out: Path) -> str:
    """Tars inside `out` move with it. A URL is stored without its credentials."""
    if scheme(url):
        return display(url)
    path = Path(url).parent.resolve() / Path(url).name
    return str(path.relative_to(out.resolve()) if path.is_relative_to(out.resolve()) else path)
