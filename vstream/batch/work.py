"""One step on its way to being a batch, and what happens when a sample of it fails."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from vstream.base.arena import Block
from vstream.batch.chain import Done, Failure, Outcome
from vstream.errors import SampleError
from vstream.read.feed import Step
from vstream.read.record import Record

# Each of these costs two time-outs, and the other ranks are waiting.
_MAX_WORKER_FAILURES = 2

# Decodes and maps records into the slots from the given one on.
Run = Callable[[Sequence[Record], Sequence[Block], int], list[Outcome]]


class Incident(NamedTuple):
    """A sample that was not handed out."""

    kind: str
    shard: str
    key: str
    source_path: str
    cause: str


class Policy(NamedTuple):
    replace: bool
    shared_place: bool  # other ranks must get the very same batches


class Work:
    def __init__(self, step: Step, policy: Policy, slots: Block | None, slot_size: int) -> None:
        self.step, self._policy = step, policy
        self.slots, self.slot_size = slots, slot_size
        self._done: dict[int, Done] = {}
        self.incidents: dict[int, list[Incident]] = {}  # for each sample that was replaced

    @property
    def done(self) -> list[Done]:
        return [self._done[number] for number in range(self.step.samples)]

    def forget_samples(self) -> None:
        """Once they are joined, so that a waiting batch holds only its own memory."""
        self._done.clear()
        self.step.forget_reads()
        self.slots = None

    def settle(
        self, start: int, records: Sequence[Record], outcomes: Sequence[Outcome], run: Run
    ) -> None:
        """Take the outcomes of the samples from `start` on, finding a stand-in for each failure."""
        for number, (record, outcome) in enumerate(zip(records, outcomes, strict=True), start):
            if isinstance(outcome, Failure):
                outcome = self._stand_in(number, record, outcome, run)
            self._done[number] = outcome

    def _stand_in(self, number: int, record: Record, failure: Failure, run: Run) -> Done:
        incidents = self.incidents[number] = [self._judge(record, failure)]
        for candidate, blocks in self.step.stand_ins(number):
            [outcome] = run([candidate], blocks, number)
            if isinstance(outcome, Done):
                return outcome
            incidents.append(self._judge(candidate, outcome))
            if sum(incident.kind == "worker" for incident in incidents) >= _MAX_WORKER_FAILURES + 1:
                break
        tried = (
            f"{len(incidents) - 1} others were tried, and the last gave: {incidents[-1].cause}"
            if len(incidents) > 1
            else "it has no other sample that fits"
        )
        raise SampleError(
            f"Cannot use {record}: {failure.cause}. Bucket {record.bucket} has no good stand-in: "
            f"{tried}. Fix or .filter the data; `vstream-pack --check` finds bad files."
        )

    def _judge(self, record: Record, failure: Failure) -> Incident:
        if failure.kind != "skip" and not self._policy.replace:
            raise SampleError(f"Cannot use {record}: {failure.cause}.")
        if failure.kind == "worker" and self._policy.shared_place:
            raise SampleError(
                f"Cannot use {record}: {failure.cause}. It is not replaced, because ranks that "
                "share this data-parallel place might not fail alike. Raise .decode(timeout=...), "
                "or .filter it out."
            )
        return Incident(failure.kind, record.url, record.key, record.source_path, failure.cause)
