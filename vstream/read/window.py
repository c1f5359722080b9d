"""Samples that are read together, because they lie together and are needed close in time."""

import time
from collections.abc import Collection, Sequence
from concurrent.futures import Future
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow.compute as pc

from vstream.base.arena import Block
from vstream.base.arrays import Ints, bounds, change_points
from vstream.index.catalog import Catalog
from vstream.plan.buckets import Bucket
from vstream.plan.plan import Refs
from vstream.read.fetcher import Fetcher
from vstream.read.members import file_numbers, group_reads, list_members, sample_bounds, split_file
from vstream.read.record import Record
from vstream.storage.extent import Extent
from vstream.storage.urls import display

_FACTS = ("type", "main", "height", "width", "frames", "fps", "source_path")


class Window:
    """Holds as many leading items of `refs` as fit in `max_bytes`, and one at least.

    Making one reads the index only. Samples are numbered in the order of need.
    """

    def __init__(
        self,
        catalog: Catalog,
        shapes: Sequence[Bucket],
        refs: Refs,
        only: Collection[str] | None,
        max_bytes: int,
    ) -> None:
        table = catalog.take(refs.rows)
        members = list_members(table, only)
        edges = sample_bounds(members, len(table))
        used = bounds(members.sizes)[edges]
        items = change_points(refs.slots)
        self.items = max(1, int(np.searchsorted(used[items], max_bytes, side="right")) - 1)
        samples = int(items[self.items])
        self.refs, self._table = refs.part(slice(samples)), table.slice(0, samples)
        self.item_bounds: list[int] = items[: self.items + 1].tolist()
        self.byte_bounds: list[int] = used[: samples + 1].tolist()
        self._catalog, self._shapes = catalog, shapes
        self._members = members = members.part(slice(edges[samples]))
        self._member_bounds: list[int] = edges[: samples + 1].tolist()
        self._keys = self._table["key"].to_numpy()
        self._reads: list[Future[Block]] = []
        self._arrange_reads(min(self.byte_bounds[-1], max_bytes - self.byte_bounds[-1]))

    def _arrange_reads(self, spare_bytes: int) -> None:
        members = self._members
        order, edges = group_reads(members, spare_bytes)
        first_need = np.minimum.reduceat(members.owners[order], edges[:-1])
        by_need = np.argsort(first_need, kind="stable")
        self._first_need: Ints = first_need[by_need]
        self._read_members = [order[edges[n] : edges[n + 1]] for n in by_need]
        self._read_offsets = members.offsets[order[edges[:-1]]][by_need]
        ends = np.maximum.reduceat((members.offsets + members.sizes)[order], edges[:-1])
        self.read_sizes: Ints = ends[by_need] - self._read_offsets
        read_of = np.empty(len(order), np.int64)
        read_of[order] = np.repeat(np.argsort(by_need), np.diff(edges))
        self._starts = members.offsets - self._read_offsets[read_of]
        self._read_of: list[int] = read_of.tolist()

    @property
    def requested(self) -> int:
        return len(self._reads)

    def request(self, fetcher: Fetcher, count: int, due: Sequence[float]) -> None:
        """Start the first `count` reads. `due` gives the times of the first and last sample."""
        for number in range(len(self._reads), min(count, len(self.read_sizes))):
            when = due[0] + (due[1] - due[0]) * self._first_need[number] / len(self._keys)
            part, extent = self._extent(number)
            store = self._catalog.parts[part].index.store
            self._reads.append(fetcher.submit(when, partial(fetcher.read, store, extent)))

    def _extent(self, number: int) -> tuple[int, Extent]:
        mine = self._read_members[number]
        part, shard = split_file(int(self._members.files[mine[0]]))
        index = self._catalog.parts[part].index
        return part, Extent(
            index.shard_url(shard),
            index.manifest.shards[shard].size,
            int(self._read_offsets[number]),
            int(self.read_sizes[number]),
            self._starts[mine],
            self._members.sizes[mine],
            self._members.checksums[mine],
            self._keys[self._members.owners[mine]].tolist(),
        )

    def blocks(self, start: int, stop: int, fetcher: Fetcher) -> dict[int, Block]:
        """Wait for the reads that hold these samples."""
        numbers = set(self._read_of[self._member_bounds[start] : self._member_bounds[stop]])
        began = time.perf_counter()
        blocks = {number: self._reads[number].result() for number in sorted(numbers)}
        fetcher.tally.add(read_wait=time.perf_counter() - began)
        return blocks

    def records(self, start: int, stop: int, blocks: dict[int, Block]) -> list[Record]:
        names, starts, stops = self._member_columns
        records = []
        for facts, (a, b) in zip(
            self._facts[start:stop], pairwise(self._member_bounds[start : stop + 1]), strict=True
        ):
            members = {
                names[m]: blocks[self._read_of[m]].array[starts[m] : stops[m]] for m in range(a, b)
            }
            records.append(Record(members, *facts))
        return records

    def raw(self, start: int, stop: int, blocks: dict[int, Block]) -> dict[str, list[Any]]:
        """Undecoded samples as a list for each key, with None where a sample lacks the member.

        They are what `batch.sample.undecoded` gives, at a third of the cost of a record each.
        """
        columns = {name: values[start:stop] for name, values in self._labels.items()}
        memory = {number: block.array.data for number, block in blocks.items()}
        for name, (reads, starts, stops) in self._by_name.items():
            places = zip(reads[start:stop], starts[start:stop], stops[start:stop], strict=True)
            columns[name] = [None if n < 0 else memory[n][a:b].tobytes() for n, a, b in places]
        return columns

    @cached_property
    def padding_bounds(self) -> list[int]:
        counts: list[int] = bounds(self.refs.is_padding.astype(np.int64)).tolist()
        return counts

    @cached_property
    def _member_columns(self) -> tuple[list[str], list[int], list[int]]:
        stops = self._starts + self._members.sizes
        return self._members.names.tolist(), self._starts.tolist(), stops.tolist()

    @cached_property
    def _by_name(self) -> dict[str, list[list[int]]]:
        """For each member name, each sample's read (-1 for none), start and stop."""
        members, found = self._members, {}
        places = np.stack([self._read_of, self._starts, self._starts + members.sizes])
        for name in dict.fromkeys(members.names.tolist()):
            mine, table = members.names == name, np.full((3, len(self._keys)), -1)
            table[:, members.owners[mine]] = places[:, mine]
            found[name] = table.tolist()
        return found

    @cached_property
    def _labels(self) -> dict[str, list[Any]]:
        files, which = np.unique(file_numbers(self._table), return_inverse=True)
        shards = [(self._catalog.parts[n], shard) for n, shard in map(split_file, files.tolist())]
        urls = [display(part.index.shard_url(shard)) for part, shard in shards]
        return {
            "__key__": self._keys.tolist(),
            "__url__": np.array(urls, object)[which].tolist(),
            "source_name": np.array([part.name for part, _ in shards], object)[which].tolist(),
            "is_padding": self.refs.is_padding.tolist(),
            "is_replacement": [False] * len(which),
        }

    @cached_property
    def _facts(self) -> list[tuple[Any, ...]]:
        """The fields of each sample's `Record`, after its members."""
        columns = (
            *(self._labels[name] for name in ("__key__", "__url__", "source_name")),
            [self._shapes[shape] for shape in self.refs.shapes.tolist()],
            self.refs.entropy.tolist(),
            self._labels["is_padding"],
            *(self._table[name].to_pylist() for name in _FACTS),
            map(_name, pc.list_slice(self._table["tensors"], 0, 1).to_pylist()),
        )
        return list(zip(*columns, strict=True))


def _name(tensors: list[dict[str, str]] | None) -> str | None:
    return tensors[0]["name"] if tensors else None
