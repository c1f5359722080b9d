"""Runs a chain in the trainer's process: with no workers, for tensors, or for NVDEC."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch

from vstream.base.arena import Arena, Block
from vstream.base.tally import Tally
from vstream.batch.chain import Chain, Done, Outcome, Runner
from vstream.batch.collate import collate
from vstream.batch.decoders import GpuDecoder
from vstream.batch.memory import Memory
from vstream.batch.seeding import generators_kept
from vstream.batch.work import Policy, Work
from vstream.device.courier import claim
from vstream.device.tree import map_tensors
from vstream.plan.buckets import Bucket
from vstream.read.feed import Step
from vstream.read.record import Record
from vstream.run.engine import Engine, Ticket


class Local(Engine):
    """Threads may decode, but user code runs on the caller's: it draws from global generators."""

    def __init__(
        self,
        chain: Chain,
        reads: Arena,
        outputs: Arena,
        tally: Tally,
        threads: int = 0,
        device: torch.device | None = None,
        on_batch: Callable[[Any], Any] = lambda batch: batch,
    ) -> None:
        super().__init__(chain, reads, outputs, tally)
        self._on_batch, self._runners, self._gpu = on_batch, threading.local(), None
        if chain.on_gpu:
            self._gpu = GpuDecoder(device or torch.device("cuda"), tally)
        self._threads = ThreadPoolExecutor(threads, "vstream-decode") if threads else None

    def submit(self, step: Step, bucket: Bucket, policy: Policy) -> Ticket:
        work = self._begin(step, bucket, policy)
        size = step.size + work.slot_size * step.samples
        futures = []
        if self._threads:
            futures = [self._threads.submit(self._decode, work, n) for n in range(step.samples)]
        if self._gpu and bucket.data_type == "video":
            size += 3 * bucket.frames * bucket.height * bucket.width * step.samples
        return Ticket(work, size, futures, partial(self._finish, work, futures))

    def close(self) -> None:
        if self._threads:
            self._threads.shutdown(cancel_futures=True)
        if self._gpu:
            self._gpu.close()

    def run_one(self, record: Record) -> Outcome:
        with self._user_code():
            return self._runner().samples([record], Memory())[0]

    def _runner(self) -> Runner:
        if not hasattr(self._runners, "own"):
            self._runners.own = Runner(self.chain, self._gpu)
        runner: Runner = self._runners.own
        return runner

    def _user_code(self) -> Any:
        device = self._gpu.device if self._gpu else None
        return generators_kept(device) if self.chain.has_user_code else nullcontext()

    def _decode(self, work: Work, number: int) -> tuple[Record, Outcome]:
        [record], _ = work.step.records(number, number + 1)
        runner, memory = self._runner(), self._memory(work)
        outcome = runner.decode(record, memory, number)
        self._main_sizes[work.step.queue] = memory.main_size
        self.tally.add(**runner.seconds())
        return record, outcome

    def _finish(self, work: Work, futures: "list[Future[tuple[Record, Outcome]]]") -> Any:
        if self.chain.only_copies:
            columns = work.step.raw()
            if not self.chain.batched:
                return {name: value for name, [value] in columns.items()}
            return self._on_batch(
                {name: collate(values, Memory()) for name, values in columns.items()}
            )
        runner = self._runner()
        with self._user_code():
            for number in range(work.step.samples):
                record, decoded = (
                    futures[number].result() if futures else self._decode(work, number)
                )
                if self._gpu and isinstance(decoded, Done):
                    map_tensors(decoded.sample, claim)
                work.settle(
                    number, [record], [runner.map(record, decoded)], partial(self._run, work)
                )
            batch = runner.join(work.done, work.step.item_lengths, self._memory(work))
        self.tally.add(**runner.seconds())
        return self._on_batch(batch)

    def _run(
        self, work: Work, records: Sequence[Record], blocks: Sequence[Block], first: int
    ) -> list[Outcome]:
        outcomes = self._runner().samples(records, self._memory(work, first))
        if self._gpu:
            map_tensors([done.sample for done in outcomes if isinstance(done, Done)], claim)
        return outcomes
