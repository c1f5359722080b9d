"""Keeps a bounded number of steps in the making."""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from vstream.batch.work import Policy
from vstream.read.feed import Feed
from vstream.run.engine import Engine, Ticket

_PATIENCE_SECONDS = 0.02
_MAX_STRETCH = 16  # times `Limits.steps`, since tiny batches would never reach the cap on bytes


class Limits(NamedTuple):
    steps: int
    size: int  # bytes; the next step is made whatever its size


class Prefetcher:
    """Gives each step of `feed` as its queue and its ticket, which is None for an empty step."""

    def __init__(self, feed: Feed, engine: Engine, policy: Policy, limits: Limits) -> None:
        self._feed, self._engine, self._policy, self._limits = feed, engine, policy, limits
        self._steps = iter(feed)
        self._waiting: deque[tuple[int, Ticket | None]] = deque()
        self._count = self._size = 0

    def __iter__(self) -> Iterator[tuple[int, Ticket | None]]:
        return self

    def __next__(self) -> tuple[int, Ticket | None]:
        self._top_up(self._limits.steps)
        if not self._waiting:
            raise StopIteration
        queue, ticket = self._waiting.popleft()
        if ticket:
            self._work_ahead_of(ticket)
            self._count -= 1
            self._size -= ticket.size
        return queue, ticket

    def peek(self) -> Ticket | None:
        return self._waiting[0][1] if self._waiting else None

    def close(self) -> None:
        while self._waiting:
            if ticket := self._waiting.pop()[1]:
                ticket.cancel()
        self._steps = iter(())
        self._feed.fetcher.close()

    def _work_ahead_of(self, slow: Ticket) -> None:
        """While a slow step holds up the trainer, finished ones behind it make room for more."""
        steps = self._limits.steps
        while not slow.ends_within(_PATIENCE_SECONDS):
            behind = list(self._waiting)  # a signal handler may close the loader meanwhile
            finished = sum(ticket.has_succeeded() for _, ticket in behind if ticket)
            self._top_up(min(steps + finished, steps * _MAX_STRETCH))

    def _top_up(self, steps: int) -> None:
        while self._count <= steps and self._size < self._limits.size:
            if (step := next(self._steps, None)) is None:
                return
            ticket = None
            if step.samples:
                bucket = self._feed.plan.layout.queues[step.queue].bucket
                ticket = self._engine.submit(step, bucket, self._policy)
                self._count += 1
                self._size += ticket.size
            self._waiting.append((step.queue, ticket))
