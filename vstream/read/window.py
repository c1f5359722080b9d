"""Samples that are read together, because they lie together and are needed close in time."""

from collections.abc import Collection, Sequence
from functools import cached_property
from itertools import islice, pairwise
from typing import Any

import numpy as np
import pyarrow.compute as pc

from vstream.base.arena import Block
from vstream.base.arrays import Ints, bounds, change_points
from vstream.index.catalog import Catalog
from vstream.plan.buckets import Bucket
from vstream.plan.plan import Refs
from vstream.read.fetcher import Fetcher
from vstream.read.members import file_numbers, list_members, sample_bounds, split_file
from vstream.read.reads import Reads
from vstream.read.record import Record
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
        members, self._names = list_members(table, only)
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
        spare_bytes = min(self.byte_bounds[-1], max_bytes - self.byte_bounds[-1])
        self.reads = Reads(catalog, members, self._keys, spare_bytes)

    def records(self, start: int, stop: int, fetcher: Fetcher) -> tuple[list[Record], list[Block]]:
        """Wait for these samples; give them and the memory that they lie in."""
        members = self._members_of(start, stop)
        data, blocks = self.reads.collect(members, fetcher)
        names = [self._names[name] for name in self._members.names[members].tolist()]
        named = zip(names, data, strict=True)
        counts = (b - a for a, b in pairwise(self._member_bounds[start : stop + 1]))
        records = [
            Record(dict(islice(named, count)), *facts)
            for count, facts in zip(counts, self._facts[start:stop], strict=True)
        ]
        return records, blocks

    def raw(self, start: int, stop: int, fetcher: Fetcher) -> dict[str, list[Any]]:
        """Undecoded samples as a list for each key, with None where a sample lacks the member.

        They are what `batch.sample.undecoded` gives, at a third of the cost of a record each.
        """
        columns = {name: values[start:stop] for name, values in self._labels.items()}
        blocks = self.reads.wait(self._members_of(start, stop), fetcher)
        memory = {number: block.array.data for number, block in blocks.items() if block}
        for name, table in self._by_name.items():
            places = zip(*table[:, start:stop].tolist(), strict=True)
            columns[name] = [None if n < 0 else memory[n][a:b].tobytes() for n, a, b in places]
        return columns

    def _members_of(self, start: int, stop: int) -> slice:
        return slice(self._member_bounds[start], self._member_bounds[stop])

    @cached_property
    def padding_bounds(self) -> list[int]:
        counts: list[int] = bounds(self.refs.is_padding.astype(np.int64)).tolist()
        return counts

    @cached_property
    def _by_name(self) -> dict[str, Ints]:
        """For each member name, each sample's read (-1 for none), start and stop."""
        members, reads, found = self._members, self.reads, {}
        places = np.stack([reads.numbers, reads.starts, reads.starts + members.sizes])
        for number, name in enumerate(self._names):
            if len(mine := np.flatnonzero(members.names == number)):
                found[name] = np.full((3, len(self._keys)), -1)
                found[name][:, members.owners[mine]] = places[:, mine]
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
