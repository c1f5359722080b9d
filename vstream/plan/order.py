"""The order of one queue's items in one epoch: runs on a line, cut into lanes and windows."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from vstream.base.arrays import Ints, bounds, locate
from vstream.base.hashing import Purpose, hash_each, hash_ints, permutation, permute
from vstream.plan.layout import RUN_BYTES, Queue

# What one lane shuffles at a time, shared between the queues by their size.
_LANE_BYTES = 64 << 20
_MAX_WINDOW_ITEMS = 16384


class Shuffle(NamedTuple):
    seed: int
    epoch: int
    queue: int


def items_per_part(queue: Queue, repeats: Sequence[float]) -> list[int]:
    """How many items each part gives to every epoch. A rare bucket still gets its turn."""
    stored = np.diff(queue.runs[queue.part_runs]).tolist()
    return [
        max(1, int(count * repeat + 0.5)) if count and repeat else 0
        for count, repeat in zip(stored, repeats, strict=True)
    ]


def window_items(queue: Queue, share: float, count: int, lanes: int) -> int:
    """Items in one window of one lane, for a queue that has `share` of an epoch's bytes."""
    wanted = max(RUN_BYTES, int(share * _LANE_BYTES)) * queue.items // queue.size
    lane = max(1, -(-count // lanes))
    windows = max(1, round(lane / min(max(wanted, 1), _MAX_WINDOW_ITEMS)))
    return -(-lane // windows)


class Line:
    """Maps the slots 0, 1, 2, … of an epoch to the queue's items. Slot `i` is in lane `i % L`."""

    def __init__(
        self,
        queue: Queue,
        repeats: Sequence[float],
        lanes: int,
        window: int,
        shuffle: Shuffle | None,
    ) -> None:
        self._lanes, self._window, self._shuffle = lanes, window, shuffle
        counts = items_per_part(queue, repeats)
        runs = np.concatenate(
            [
                _passes(queue.runs[a : b + 1], count, shuffle)
                for (a, b), count in zip(pairwise(queue.part_runs), counts, strict=True)
                if count
            ],
            axis=1,
        )
        if shuffle:
            runs = runs[:, permutation(hash_ints(Purpose.RUNS, *shuffle), runs.shape[1])]
        self._starts, self._bounds, self._passes = runs[0], bounds(runs[1]), runs[2]
        self.count = sum(counts)

    def lookup(self, slots: Ints) -> tuple[Ints, Ints]:
        """The item in each slot, and which pass over that item it is."""
        depth, lane = np.divmod(slots, self._lanes)
        short, longer = divmod(self.count, self._lanes)
        place = lane * short + np.minimum(lane, longer) + depth
        if self._shuffle:
            key = hash_ints(Purpose.WINDOW, *self._shuffle)
            inside = depth % self._window
            first = place - inside
            sizes = np.minimum(self._window, short + (lane < longer) - (depth - inside))
            place = first + permute(hash_each(key, first), inside, sizes)
            # Turning the line moves the cuts between lanes and windows in every epoch.
            place = (place + key % self.count) % self.count
        run = locate(self._bounds, place)
        return self._starts[run] + place - self._bounds[run], self._passes[run]


def _passes(runs: Ints, count: int, shuffle: Shuffle | None) -> Ints:
    """Rows of (start, length, pass) for the runs that give `count` items in this epoch."""
    starts, lengths = runs[:-1], np.diff(runs)
    stored = int(runs[-1] - runs[0])
    whole, rest = divmod(count, stored)
    found = [np.stack([starts, lengths, np.full_like(starts, n)]) for n in range(whole)]
    if rest:
        # A part of a pass goes on where the last epoch stopped, round a ring that never changes.
        begin = 0
        if shuffle:
            ring = permutation(
                hash_ints(Purpose.ROTATION, shuffle.seed, shuffle.queue), len(starts)
            )
            starts, lengths, begin = starts[ring], lengths[ring], shuffle.epoch * rest % stored
        edges = bounds(np.tile(lengths, 2))
        clipped = np.clip(edges, begin, begin + rest)
        starts, lengths = np.tile(starts, 2) + (clipped - edges)[:-1], np.diff(clipped)
        found.append(np.stack([starts, lengths, np.full_like(starts, whole)])[:, lengths > 0])
    return np.concatenate(found, axis=1)
