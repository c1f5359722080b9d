"""One queue's samples for one rank, read a window ahead."""

import math
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from vstream.base.arrays import Mask
from vstream.index.catalog import Catalog
from vstream.plan.plan import Plan, Position
from vstream.read.fetcher import Fetcher
from vstream.read.window import Window

READ_AHEAD_BYTES = 1 << 30
_MAX_WINDOW_ITEMS = 65536
# The next window's reads are all under way when this much of the current one is used.
_PACE = 0.6


class Slice(NamedTuple):
    """Samples `start` to `stop` of a window."""

    window: Window
    start: int
    stop: int


def windows(
    catalog: Catalog,
    plan: Plan,
    position: Position,
    queue: int,
    only: Collection[str] | None = None,
    read_ahead: int = READ_AHEAD_BYTES,
    batches: Mask | None = None,
    head_start: bool = False,
) -> Iterator[Window]:
    """What this rank reads of `queue`, in order. `batches` picks some of the rank's batches.

    A window is the rank's part of the lanes' shuffle windows at one depth. Where that is more
    than the queue's share of `read_ahead`, it is cut, and the reads get shorter. With
    `head_start`, the first batch is a window of its own, and so waits for no other sample.
    """
    own, line = plan.own_slots(position, queue), plan.line(position, queue)
    stripe = plan.window(position, queue) * position.lanes
    max_bytes = _allowance(plan, position, queue, read_ahead)
    source = plan.layout.queues[queue]
    most = min(_MAX_WINDOW_ITEMS, 2 + max_bytes * source.items * 5 // (4 * source.size))
    done = 0
    while done < len(own):
        stripe_end = (own[done] // stripe + 1) * stripe
        if stripe_end >= line.count:  # padding is read with the last window
            stripe_end = own.stop
        count = min(most, len(range(own[done], min(stripe_end, own.stop), own.step)))
        numbers = np.arange(done, done + count)
        if batches is not None:
            numbers = numbers[batches[numbers // plan.batch_sizes[queue]]]
        if not len(numbers):
            done += count
            continue
        if head_start:
            numbers, head_start = numbers[: plan.batch_sizes[queue]], False
        refs = plan.refs(position.epoch, queue, line, own.start + numbers * own.step)
        window = Window(catalog, plan.layout.shapes, refs, only, max_bytes)
        done = int(numbers[window.items - 1]) + 1
        yield window


def _allowance(plan: Plan, position: Position, queue: int, read_ahead: int) -> int:
    sizes = [
        plan.window(position, number) * source.size / source.items
        for number, source in enumerate(plan.layout.queues)
    ]
    return int(read_ahead / 2 * sizes[queue] / sum(sizes))  # two windows are held at a time


class Stream:
    def __init__(self, source: Iterator[Window], count: int, fetcher: Fetcher) -> None:
        """`count` is the queue's items in an epoch, which turns a slot into a time."""
        self._fetcher, self._count = fetcher, count
        self._advance: Callable[[], Window | None] = partial(next, source, None)
        self._current: Window | None = None
        self._next: Future[Window | None] | None = None
        self._used = 0

    def take(self, items: int) -> tuple[list[Slice], list[int]]:
        """The next `items`, whose reads are then under way, and the samples in each item."""
        slices, lengths = [], []
        while items:
            if self._current is None or self._used == self._current.items:
                self._current, self._used = self._turn(), 0
            window, first = self._current, self._used
            self._used = min(window.items, first + items)
            items -= self._used - first
            edges = window.item_bounds[first : self._used + 1]
            slices.append(Slice(window, edges[0], edges[-1]))
            lengths += [b - a for a, b in pairwise(edges)]
        self._read_ahead()
        return slices, lengths

    def _turn(self) -> Window:
        window = self._next.result() if self._next else self._advance()
        assert window is not None
        self._request(window, 1.0)
        self._next = self._fetcher.submit(window.refs.slots[-1] / self._count, self._advance)
        return window

    def _read_ahead(self) -> None:
        if self._current and self._next and self._next.done() and (ahead := self._next.result()):
            self._request(ahead, self._used / self._current.items / _PACE)

    def _request(self, window: Window, share: float) -> None:
        count = math.ceil(share * len(window.reads.sizes))
        if count > window.reads.requested:
            due = (window.refs.slots[[0, -1]] / self._count).tolist()
            window.reads.request(self._fetcher, count, due)
