"""The steps of one rank, in order, each with its reads under way."""

from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from vstream.base.arena import Block
from vstream.base.arrays import Mask
from vstream.index.catalog import Catalog
from vstream.plan.plan import Plan, Position, Refs
from vstream.read.fetcher import URGENT, Fetcher
from vstream.read.record import Record
from vstream.read.stream import Slice, Stream, windows
from vstream.read.window import Window

_STAND_INS = 32


class Step:
    """One rank's samples for one step. It has none where a short last batch passes it by."""

    def __init__(self, feed: "Feed", queue: int, slices: list[Slice], lengths: list[int]) -> None:
        self._feed, self._slices = feed, slices
        self.queue = queue
        self.item_lengths = lengths  # samples in each item: 1, unless items are packs
        self.samples = self.size = self.padding = 0
        for window, start, stop in slices:
            self.samples += stop - start
            self.size += window.byte_bounds[stop] - window.byte_bounds[start]
            self.padding += window.padding_bounds[stop] - window.padding_bounds[start]

    def records(self, start: int, stop: int) -> tuple[list[Record], list[Block]]:
        """Wait for samples `start` to `stop`; give them and the memory that they lie in."""
        records: list[Record] = []
        memory: list[Block] = []
        for window, first, last in self._within(start, stop):
            found, blocks = window.records(first, last, self._feed.fetcher)
            records += found
            memory += blocks
        return records, memory

    def raw(self) -> dict[str, list[Any]]:
        """The undecoded samples, as a list for each key that any of them has."""
        columns: dict[str, list[Any]] = {}
        before = 0
        for window, start, stop in self._slices:
            for name, values in window.raw(start, stop, self._feed.fetcher).items():
                if any(value is not None for value in values):
                    column = columns.setdefault(name, [None] * self.samples)
                    column[before : before + len(values)] = values
            before += stop - start
        return columns

    def stand_ins(self, sample: int) -> Iterator[tuple[Record, list[Block]]]:
        """Read, one by one, the samples that may take the place of this one."""
        feed = self._feed
        [(window, start, stop)] = self._within(sample, sample + 1)
        failed = window.refs.part(slice(start, stop))
        refs = feed.plan.stand_ins(feed.epoch, self.queue, failed, _STAND_INS)
        for number in range(len(refs.rows)):
            one = refs.part(slice(number, number + 1))
            record, blocks = read_one(feed.catalog, feed.plan, one, feed.only, feed.fetcher)
            yield record._replace(is_replacement=True), blocks

    def forget_reads(self) -> None:
        """Keep only the counts, so that the windows can be freed."""
        self._slices = []

    def _within(self, start: int, stop: int) -> Iterator[Slice]:
        before = 0
        for window, first, last in self._slices:
            low, high = max(first, first + start - before), min(last, first + stop - before)
            if low < high:
                yield Slice(window, low, high)
            before += last - first


def read_one(
    catalog: Catalog, plan: Plan, ref: Refs, only: Collection[str] | None, fetcher: Fetcher
) -> tuple[Record, list[Block]]:
    window = Window(catalog, plan.layout.shapes, ref, only, max_bytes=0)
    window.reads.request(fetcher, len(window.reads.sizes), (URGENT, URGENT))
    [record], blocks = window.records(0, 1, fetcher)
    return record, blocks


class Feed:
    """`share=(j, k)` gives every k-th batch from the j-th, for a worker of a `DataLoader`."""

    def __init__(
        self,
        catalog: Catalog,
        plan: Plan,
        position: Position,
        only: Collection[str] | None,
        fetcher: Fetcher,
        read_ahead: int,
        share: tuple[int, int] = (0, 1),
    ) -> None:
        self.catalog, self.plan, self.only, self.fetcher = catalog, plan, only, fetcher
        self.epoch, self._position = position.epoch, position.copy()
        self._read_ahead, self._share = read_ahead, share

    def __iter__(self) -> Iterator[Step]:
        plan, position = self.plan, self._position
        left = [len(plan.own_slots(position, queue)) for queue in range(len(plan.counts))]
        picked = self._pick_batches(left) if self._share[1] > 1 else None
        streams: dict[int, Stream] = {}
        seen = [0] * len(left)
        head_start = self.catalog.is_remote
        for queue in plan.schedule(position):
            items = min(plan.batch_sizes[queue], left[queue])
            left[queue] -= items
            seen[queue] += 1
            if not items or (picked and not picked[queue][seen[queue] - 1]):
                yield Step(self, queue, [], [])
                continue
            if queue not in streams:
                batches = picked[queue] if picked else None
                limits = self.only, self._read_ahead, batches, head_start
                source, head_start = windows(self.catalog, plan, position, queue, *limits), False
                streams[queue] = Stream(source, plan.counts[queue], self.fetcher)
            yield Step(self, queue, *streams[queue].take(items))
            if not left[queue]:
                del streams[queue]

    def _pick_batches(self, items: list[int]) -> list[Mask]:
        """For each queue, which of this rank's batches belong to this share."""
        queues = np.fromiter(self.plan.schedule(self._position), np.int32)
        for queue, count in enumerate(items):
            batches = -(-count // self.plan.batch_sizes[queue])
            queues[np.flatnonzero(queues == queue)[batches:]] = -1
        queues = queues[queues >= 0]
        worker, workers = self._share
        return [np.flatnonzero(queues == queue) % workers == worker for queue in range(len(items))]
