"""One pass over the index: each bucket's samples, cut into runs. No epoch changes this."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import xxhash

from vstream.base.arrays import Floats, Ints, bounds, change_points, locate
from vstream.base.hashing import Purpose, hash_each, hash_ints, uniform
from vstream.index.catalog import Catalog
from vstream.plan.assign import Bucketing, Fate, Sorter, fold_rare
from vstream.plan.buckets import Bucket
from vstream.plan.packing import Packing, pack

RUN_BYTES = 8 << 20
# A small dataset gets shorter runs, so that there are enough of them to shuffle.
_MIN_RUNS = 64
_HEADER_BYTES = 1024


@dataclass(frozen=True, eq=False)
class Queue:
    """The items that may share a batch. An item is a sample, or under `.pack` a pack of them."""

    bucket: Bucket
    rows: Ints
    runs: Ints  # bounds, counted in items
    part_runs: Ints  # bounds of each part of the catalog, counted in runs
    size: int  # bytes
    packs: Ints | None = None  # bounds, counted in `rows`
    shapes: Ints | None = None  # for each of `rows`, its place in `Layout.shapes`

    @property
    def items(self) -> int:
        return int(self.runs[-1])


@dataclass(frozen=True)
class Layout:
    queues: tuple[Queue, ...]
    shapes: tuple[Bucket, ...]
    left_out: dict[str, int]  # samples, by reason
    digest: str


class _Sorted(NamedTuple):
    part: int
    start: int
    codes: Ints
    sizes: Ints


class _Stretch(NamedTuple):
    """What one chunk adds to one queue."""

    part: int
    rows: Ints
    run_lengths: Ints
    size: int
    pack_lengths: Ints | None = None
    shapes: Ints | None = None


def build_layout(
    catalog: Catalog, bucketing: Bucketing | None, packing: Packing | None, seed: int
) -> Layout:
    chunks, fates, counts = _sort_rows(catalog, bucketing, seed)
    if bucketing and bucketing.min_count:
        fates = fold_rare(fates, counts, bucketing.min_count)
    if packing:
        fates = [_packable(fate, packing) for fate in fates]
    left_out: Counter[str] = Counter()
    used = set()
    for fate, count in zip(fates, counts.tolist(), strict=True):
        if count and isinstance(fate, str):
            left_out[fate] += count
        elif count and isinstance(fate, Bucket):
            used.add(fate)
    shapes = tuple(sorted(used, key=lambda bucket: (bucket.data_type, bucket)))
    numbers: dict[Fate, int] = {bucket: number for number, bucket in enumerate(shapes)}
    lookup = np.array([numbers.get(fate, -1) for fate in fates], _smallest_int(len(shapes)))

    total = sum(int(chunk.sizes.sum(where=lookup[chunk.codes] >= 0)) for chunk in chunks)
    run_bytes = max(1, min(RUN_BYTES, total // _MIN_RUNS))
    stretches = defaultdict(list)
    while chunks:
        chunk = chunks.pop(0)
        chunk = chunk._replace(codes=lookup[chunk.codes])
        for bucket, stretch in _cut(chunk, catalog, shapes, packing, run_bytes):
            stretches[bucket].append(stretch)
    keys = list(stretches) if packing else shapes
    queues = tuple(_join(bucket, stretches.pop(bucket), catalog) for bucket in keys)
    return Layout(queues, shapes, dict(left_out), _digest(queues))


def _sort_rows(
    catalog: Catalog, bucketing: Bucketing | None, seed: int
) -> tuple[list[_Sorted], list[Fate], Ints]:
    sorter, chunks = Sorter(bucketing), []
    for part, chunk, kept in catalog.scan():
        first = int(catalog.part_bounds[part]) + chunk.start
        codes = sorter.sort(chunk, kept, partial(_chances, seed, first, chunk.rows))
        sizes = chunk["size"] + _HEADER_BYTES
        codes, sizes = (values.astype(_smallest_int(values.max())) for values in (codes, sizes))
        chunks.append(_Sorted(part, chunk.start, codes, sizes))
    counts = np.zeros(len(sorter.fates), np.int64)
    for done in chunks:
        counts += np.bincount(done.codes, minlength=len(counts))
    return chunks, sorter.fates, counts


def _chances(seed: int, first: int, count: int) -> Floats:
    return uniform(hash_each(hash_ints(Purpose.ASSIGN, seed), np.arange(first, first + count)))


def _smallest_int(limit: int) -> type[np.integer[Any]]:
    return np.int16 if limit < 2**15 else np.int32 if limit < 2**31 else np.int64


def _packable(fate: Fate, packing: Packing) -> Fate:
    if isinstance(fate, Bucket) and fate.data_type == "text":
        return "text samples, which have no shape to pack"
    if isinstance(fate, Bucket) and fate.tokens(packing.patch) > packing.tokens:
        return f"longer than a pack of {packing.tokens:,} tokens (raise tokens)"
    return fate


def _cut(
    chunk: _Sorted,
    catalog: Catalog,
    shapes: Sequence[Bucket],
    packing: Packing | None,
    run_bytes: int,
) -> Iterator[tuple[Bucket, _Stretch]]:
    kept = np.flatnonzero(chunk.codes >= 0)
    if not len(kept):
        return
    if not packing:
        kept = kept[np.argsort(chunk.codes[kept], kind="stable")]
    codes, sizes = chunk.codes[kept], chunk.sizes[kept].astype(np.int64)
    shards = locate(catalog.parts[chunk.part].index.shard_bounds, kept + chunk.start)
    rows = kept + chunk.start + catalog.part_bounds[chunk.part]
    rows = rows.astype(_smallest_int(max(2**15, int(catalog.part_bounds[-1]))))
    if packing:
        tokens = np.array([bucket.tokens(packing.patch) for bucket in shapes])[codes]
        members, lengths = pack(tokens, shards, packing.tokens)
        sizes = np.add.reduceat(sizes[members], bounds(lengths)[:-1])
        runs = _run_lengths(sizes, np.zeros_like(sizes), run_bytes)
        packs = _Stretch(chunk.part, rows[members], runs, int(sizes.sum()), lengths, codes[members])
        yield Bucket(1, 1, packing.tokens, "tensor"), packs
        return
    for a, b in pairwise(change_points(codes)):
        runs = _run_lengths(sizes[a:b], shards[a:b], run_bytes)
        yield shapes[codes[a]], _Stretch(chunk.part, rows[a:b].copy(), runs, int(sizes[a:b].sum()))


def _run_lengths(sizes: Ints, shards: Ints, run_bytes: int) -> Ints:
    """Cut each shard's items into runs that are about equal and about `run_bytes`."""
    edges, before = change_points(shards), bounds(sizes)
    totals = np.diff(before[edges])
    per_run = -(-totals // np.maximum(1, (totals + run_bytes // 2) // run_bytes))
    lengths = np.diff(edges)
    runs = (before[:-1] - np.repeat(before[edges[:-1]], lengths)) // np.repeat(per_run, lengths)
    return np.diff(change_points(shards, runs))


def _join(bucket: Bucket, stretches: Sequence[_Stretch], catalog: Catalog) -> Queue:
    part_runs = [0] * len(catalog.parts)
    for stretch in stretches:
        part_runs[stretch.part] += len(stretch.run_lengths)
    queue = Queue(
        bucket,
        rows=np.concatenate([stretch.rows for stretch in stretches]),
        runs=bounds(np.concatenate([stretch.run_lengths for stretch in stretches])),
        part_runs=bounds(part_runs),
        size=sum(stretch.size for stretch in stretches),
    )
    if packs := [s.pack_lengths for s in stretches if s.pack_lengths is not None]:
        shapes = np.concatenate([s.shapes for s in stretches if s.shapes is not None])
        return replace(queue, packs=bounds(np.concatenate(packs)), shapes=shapes)
    if catalog.order is not None:
        return replace(queue, rows=queue.rows[catalog.sequence(queue.rows)])
    return queue


def _digest(queues: Sequence[Queue]) -> str:
    digest = xxhash.xxh3_64()
    for queue in queues:
        digest.update(f"{queue.bucket} {len(queue.rows)} {len(queue.runs)};".encode())
        for values in (queue.rows, queue.runs, queue.packs):
            if values is not None:
                digest.update(values.data)
    return digest.hexdigest()
