"""The life of a worker process: take a job, run it, answer."""

import ctypes
import gc
import os
import pickle
import signal
import sys
import time
import traceback
import weakref
from contextlib import suppress
from multiprocessing import parent_process
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import Any, NamedTuple

import numpy as np
import torch

from vstream.base.arena import ArenaView, ByteArray
from vstream.batch.chain import Chain, Runner
from vstream.batch.memory import Memory, Scratch
from vstream.run.transport import Parcel, unwrap, wrap

Place = tuple[int, int, int]  # (arena, offset, size)

_PR_SET_PDEATHSIG = 1


class Job(NamedTuple):
    method: str  # of `Runner`
    arguments: Parcel
    shared: list[Place]  # first the scratch, then the slots, then what the arguments lie in
    slot_size: int


class Answer(NamedTuple):
    result: Parcel
    seconds: dict[str, float]
    scratch_wanted: int
    main_size: int
    held: list[Place]  # what user code still has a view of, and so must not be reused


class Raised(NamedTuple):
    pickled: bytes | None  # of the exception, if it can be rebuilt
    trace: str


def serve(connection: Connection, chain: Chain, arenas: list[int], status: Place) -> None:
    """`status` is two floats: when the present stage began, and whether it is user code."""
    _settle_in()
    views = {arena: ArenaView(recv_handle(connection)) for arena in arenas}
    stage = views[status[0]].array(*status[1:]).view(np.float64)

    def on_stage(is_user_code: bool) -> None:
        stage[:] = time.monotonic(), is_user_code

    runner, lent = None, list[tuple[Place, weakref.ref[Any]]]()
    while True:
        try:
            job = connection.recv()
        except (EOFError, OSError):
            return
        answer: Answer | Raised
        try:
            runner = runner or Runner(chain, on_stage=on_stage)
            shared = [views[arena].array(offset, size) for arena, offset, size in job.shared]
            lent += zip(job.shared, map(weakref.ref, shared), strict=True)
            answer = _run(runner, job, shared)
            del shared
            lent = [(place, array) for place, array in lent if array() is not None]
            answer.held.extend(place for place, _ in lent)
        except Exception as error:
            answer = Raised(_portable(error), traceback.format_exc())
        for stream in (sys.stdout, sys.stderr):  # a worker is killed, and never flushes by itself
            with suppress(AttributeError, OSError, ValueError):
                stream.flush()
        connection.send(answer)
        del job, answer


def _run(runner: Runner, job: Job, shared: list[ByteArray]) -> Answer:
    scratch = Scratch(shared[0])
    memory = Memory(scratch.allocate, shared[1], job.slot_size)
    result = getattr(runner, job.method)(*unwrap(job.arguments, shared), memory)
    parcel = wrap(result, shared, scratch)
    return Answer(parcel, runner.seconds(), scratch.wanted, memory.main_size, held=[])


def _portable(error: Exception) -> bytes | None:
    try:
        pickle.loads(pickled := pickle.dumps(error))
    except Exception:
        return None
    return pickled


def _settle_in() -> None:
    # What a fork inherits (CUDA tensors, open clients) must not be finalised here.
    gc.freeze()
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the trainer, which then ends us
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if sys.platform == "linux":  # so that even a worker stuck in native code ends with its parent
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
        _keep_freed_memory()
    if (parent := parent_process()) and not parent.is_alive():
        os._exit(1)
    torch.set_num_threads(1)


def _keep_freed_memory() -> None:
    """Stop glibc from returning each decoded frame to the system, only to fault it in again."""
    mallopt: Any = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt:
        trim_threshold, top_pad, mmap_threshold = -1, -2, -3
        mallopt(mmap_threshold, 32 << 20)
        mallopt(trim_threshold, 256 << 20)
        mallopt(top_pad, 64 << 20)
