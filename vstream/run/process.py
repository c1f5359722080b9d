"""The trainer's hold on one worker process: start it, watch it, end it."""

import pickle
import signal
import threading
import time
from collections.abc import Sequence
from multiprocessing.reduction import send_handle
from typing import Any

import numpy as np

from vstream.base.arena import Arena, Block
from vstream.batch.chain import Chain
from vstream.run.transport import Parcel
from vstream.run.worker import Answer, Job, Place, Raised, serve

DEFAULT_TIMEOUT = 120.0
# User code may be slow by right, so it gets several decoder time-outs before it counts as stuck.
_USER_CODE_FACTOR = 4
_START_SECONDS = 300.0
_POLL_SECONDS = 0.25
# One at a time, so that no worker inherits another's end of a pipe and hides its death.
_starting = threading.Lock()


class WorkerLost(Exception):
    def __init__(self, cause: str, began: float, in_user_code: float) -> None:
        super().__init__(cause)
        self.stage = "user" if in_user_code else "decode" if began else "start"


def _place(block: Block) -> Place:
    return block.file, block.offset, len(block.array)


class WorkerProcess:
    """Use it from one thread, which must outlive it: Linux ends a worker with that thread."""

    def __init__(self, chain: Chain, arenas: Sequence[Arena], context: Any) -> None:
        self._timeout = chain.decoding.timeout if chain.decoding else DEFAULT_TIMEOUT
        status = arenas[0].allocate(16)
        self._stage = status.array.view(np.float64)
        self._stage[:] = 0
        self._sent, self._lock = 0.0, threading.RLock()
        self._held: dict[Place, Block] = {}
        files = [arena.file for arena in arenas]
        with _starting:
            self._connection, theirs = context.Pipe()
            arguments = theirs, chain, files, _place(status)
            self._process = context.Process(
                target=serve, args=arguments, name="vstream-worker", daemon=True
            )
            with theirs:
                self._process.start()
        for file in files:
            send_handle(self._connection, file, self._process.pid)

    def call(
        self, method: str, arguments: Parcel, blocks: Sequence[Block], slot_size: int
    ) -> Answer:
        """Raise what the job raised, or `WorkerLost` after ending a worker that died or hung."""
        job = Job(method, arguments, list(map(_place, blocks)), slot_size)
        self._sent = time.monotonic()
        if self._stage[0]:
            self._stage[:] = self._sent, False
        try:
            self._connection.send(job)
            while not self._connection.poll(_POLL_SECONDS):
                self._check_progress()
            answer: Answer | Raised = self._connection.recv()
        except (EOFError, OSError):
            raise self._death() from None
        if isinstance(answer, Raised):
            error = pickle.loads(answer.pickled) if answer.pickled else RuntimeError(answer.trace)
            error.add_note(f"In a vstream worker:\n{answer.trace}")
            raise error
        known = dict(zip(job.shared, blocks, strict=True)) | self._held
        self._held = {where: known[where] for where in answer.held if where in known}
        return answer

    def kill(self) -> None:
        """May be called from any thread."""
        with self._lock:
            self._process.kill()
            self._process.join()

    def _check_progress(self) -> None:
        began, in_user_code = self._stage.tolist()
        limit = self._timeout if began else _START_SECONDS
        if in_user_code:
            limit = _USER_CODE_FACTOR * max(limit, DEFAULT_TIMEOUT)
        if time.monotonic() - max(began, self._sent) > limit:
            self.kill()
            raise WorkerLost(f"its worker made no progress for {limit:g} s", began, in_user_code)
        if not self._process.is_alive() and not self._connection.poll():
            raise self._death()  # a child of the worker still holds the pipe open

    def _death(self) -> WorkerLost:
        with self._lock:
            self._process.join(1)
        self.kill()
        code = self._process.exitcode or 0
        how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"
        hint = " (out of memory?)" if code == -signal.SIGKILL else ""
        return WorkerLost(f"its worker {how}{hint}", *self._stage.tolist())
