"""Which bucket each step takes, and which samples of it fall to this rank."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from vstream.base.arrays import Floats, Hashes, Ints, Mask, ranges
from vstream.base.hashing import Purpose, hash_each, hash_ints, permute, uniform
from vstream.plan.layout import Layout
from vstream.plan.order import Line, Shuffle, items_per_part, window_items
from vstream.plan.packing import Packing

TAILS = ("pad", "drop", "keep")
_LANES_PER_RANK = 2
_STEPS_AT_A_TIME = 1024
# Passes count up from 0, so padding and stand-ins take their draws from numbers far above.
_PADDING_PASS, _STAND_IN_PASS = 1 << 40, 1 << 60


@dataclass
class Position:
    """A place in an epoch, the same on all ranks."""

    epoch: int
    lanes: int
    step: int
    cursors: list[int]  # slots handed out, for each queue; padding takes one past the end

    def copy(self) -> "Position":
        return Position(self.epoch, self.lanes, self.step, list(self.cursors))


class Refs(NamedTuple):
    """References to samples; each field has one entry a sample."""

    rows: Ints
    shapes: Ints  # places in `Layout.shapes`
    slots: Ints  # the samples of a pack share one
    entropy: Hashes  # the seed of all the sample's draws
    is_padding: Mask

    def part(self, where: slice | Ints) -> "Refs":
        return Refs(*(field[where] for field in self))  # type: ignore[arg-type]


@dataclass(frozen=True)
class Plan:
    layout: Layout
    repeats: Sequence[float]
    batch_sizes: Sequence[int]  # for each queue, per rank
    tail: str
    seed: int | None  # None if not shuffled
    lanes: int | None
    packing: Packing | None
    rank: int
    world_size: int

    @cached_property
    def counts(self) -> list[int]:
        """Items of each queue in an epoch, before padding."""
        return [sum(items_per_part(queue, self.repeats)) for queue in self.layout.queues]

    @cached_property
    def global_sizes(self) -> list[int]:
        return [size * self.world_size for size in self.batch_sizes]

    @cached_property
    def shares(self) -> list[float]:
        """Each queue's part of the bytes of an epoch."""
        queues = zip(self.layout.queues, self.counts, strict=True)
        sizes = [queue.size * count // queue.items for queue, count in queues]
        total = max(1, sum(sizes))
        return [size / total for size in sizes]

    def start(self, epoch: int, lanes: int | None = None) -> Position:
        """The start of `epoch`. `lanes` is the number in use so far, kept unless one is set."""
        default = self.world_size * (1 if self.seed is None else _LANES_PER_RANK)
        return Position(epoch, self.lanes or lanes or default, 0, [0] * len(self.counts))

    def advance(self, position: Position, queue: int) -> None:
        position.cursors[queue] += self.global_sizes[queue]
        position.step += 1

    def batches_left(self, position: Position, queue: int) -> int:
        """Global batches that `queue` still gives."""
        rest, size = max(0, self.counts[queue] - position.cursors[queue]), self.global_sizes[queue]
        return rest // size if self.tail == "drop" else -(-rest // size)

    def steps_left(self, position: Position) -> int:
        return sum(self.batches_left(position, queue) for queue in range(len(self.counts)))

    def own_slots(self, position: Position, queue: int) -> range:
        """The slots of `queue` that this rank still hands out."""
        cursor = position.cursors[queue]
        stop = cursor + self.batches_left(position, queue) * self.global_sizes[queue]
        if self.tail == "keep":
            stop = min(stop, self.counts[queue])
        return range(self._first_own(cursor), stop, self.world_size)

    def own_steps_left(self, position: Position) -> int:
        sizes = enumerate(self.batch_sizes)
        return sum(-(-len(self.own_slots(position, queue)) // size) for queue, size in sizes)

    def own_steps_done(self, position: Position) -> int:
        """`position.step`, less the short last batches that held nothing for this rank."""
        if self.tail != "keep":
            return position.step
        queues = zip(position.cursors, self.global_sizes, self.counts, strict=True)
        return position.step - sum(
            cursor >= count and cursor > 0 and self._first_own(cursor - size) >= count
            for cursor, size, count in queues
        )

    def _first_own(self, cursor: int) -> int:
        return cursor + (self.rank - cursor) % self.world_size

    def schedule(self, position: Position) -> Iterator[int]:
        """The queue of each step from `position` on.

        Every batch has a due time: its place in its queue as a fraction, jittered within its own
        width. Steps go by due time, so the sequence follows from the cursors alone.
        """
        at = position.copy()
        while left := {q: n for q in range(len(self.counts)) if (n := self.batches_left(at, q))}:
            total = sum(left.values())
            times = [
                self._due(at, q, min(n, 2 + n * _STEPS_AT_A_TIME // total)) for q, n in left.items()
            ]
            queues = np.repeat(list(left), [len(due) for due in times])
            # The order is known only up to the last listed batch of a queue that has more.
            horizon = min(
                (due[-1] for due, n in zip(times, left.values(), strict=True) if len(due) < n),
                default=np.inf,
            )
            due = np.concatenate(times)
            order = np.argsort(due, kind="stable")
            for queue in queues[order[due[order] <= horizon]].tolist():
                self.advance(at, queue)
                yield queue

    def _due(self, position: Position, queue: int, batches: int) -> Floats:
        size, count = self.global_sizes[queue], self.counts[queue]
        cursors = position.cursors[queue] + size * np.arange(batches)
        jitter = np.full(batches, 0.5)
        if self.seed is not None:
            key = hash_ints(Purpose.SCHEDULE, self.seed, position.epoch, queue)
            jitter = uniform(hash_each(key, cursors))
        due: Floats = (cursors + jitter * np.minimum(size, count - cursors)) / count
        return due

    def window(self, position: Position, queue: int) -> int:
        """Items in a shuffle window of one lane."""
        return window_items(
            self.layout.queues[queue], self.shares[queue], self.counts[queue], position.lanes
        )

    def line(self, position: Position, queue: int) -> Line:
        shuffle = None if self.seed is None else Shuffle(self.seed, position.epoch, queue)
        window = self.window(position, queue)
        return Line(self.layout.queues[queue], self.repeats, position.lanes, window, shuffle)

    def refs(self, epoch: int, queue: int, line: Line, slots: Ints) -> Refs:
        """The samples in `slots`. Slots past the end repeat the start of the line."""
        items, passes = line.lookup(slots % line.count)
        is_padding = slots >= line.count
        passes = np.where(is_padding, _PADDING_PASS + slots, passes)
        if (packs := self.layout.queues[queue].packs) is not None:
            lengths = packs[items + 1] - packs[items]
            items = ranges(packs[items], lengths)
            slots, passes = slots.repeat(lengths), passes.repeat(lengths)
            is_padding = is_padding.repeat(lengths)
        return self._refs(epoch, queue, items, slots, passes, is_padding)

    def stand_ins(self, epoch: int, queue: int, failed: Refs, limit: int) -> Refs:
        """Up to `limit` other samples, in the order in which they stand in for one that failed."""
        source = self.layout.queues[queue]
        size, row, slot = len(source.rows), int(failed.rows[0]), int(failed.slots[0])
        tries = min(size, limit + 1 if source.shapes is None else 64 * limit)
        key = hash_ints(Purpose.STAND_IN, *self._draw_key(epoch), queue, slot, row)
        places = permute(np.full(tries, key, np.uint64), np.arange(tries), np.full(tries, size))
        usable = source.rows[places] != row
        if self.packing and source.shapes is not None:
            tokens = np.array([shape.tokens(self.packing.patch) for shape in self.layout.shapes])
            usable &= tokens[source.shapes[places]] <= tokens[failed.shapes[0]]
        places = places[usable][:limit]
        slots, is_padding = failed.slots.repeat(len(places)), failed.is_padding.repeat(len(places))
        return self._refs(epoch, queue, places, slots, _STAND_IN_PASS + slots, is_padding)

    def sample_entropy(self, epoch: int, rows: Ints, passes: Ints) -> Hashes:
        return hash_each(hash_each(hash_ints(Purpose.SAMPLE, *self._draw_key(epoch)), rows), passes)

    def _draw_key(self, epoch: int) -> tuple[int, int]:
        return (0, 0) if self.seed is None else (self.seed, epoch)

    def _refs(
        self, epoch: int, queue: int, places: Ints, slots: Ints, passes: Ints, is_padding: Mask
    ) -> Refs:
        source = self.layout.queues[queue]
        rows = source.rows[places]
        shapes = np.full(len(rows), queue) if source.shapes is None else source.shapes[places]
        return Refs(rows, shapes, slots, self.sample_entropy(epoch, rows, passes), is_padding)
