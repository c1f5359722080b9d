"""Pickles whose large arrays stay where they are, in memory that both processes have mapped."""

import io
import pickle
from bisect import bisect_right
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from vstream.base.arena import ByteArray
from vstream.batch.memory import LARGE_BYTES, Scratch, address, is_plain
from vstream.decode.tensors import from_bytes, to_bytes


class Parcel(NamedTuple):
    pickled: bytes
    buffers: list[tuple[int, int, int]]  # (which shared array, start, size)


def wrap(value: Any, shared: Sequence[ByteArray], scratch: Scratch | None = None) -> Parcel:
    """Large arrays outside `shared` are moved to `scratch`, which lies inside it, if they fit."""
    spans = sorted((address(array), len(array), n) for n, array in enumerate(shared) if len(array))
    starts = [span[0] for span in spans]
    buffers = []

    def refer(data: ByteArray) -> bool:
        start = address(data)
        if (found := bisect_right(starts, start) - 1) >= 0:
            first, size, number = spans[found]
            if start + len(data) <= first + size:
                buffers.append((number, start - first, len(data)))
                return True
        return False

    def stays_in_band(buffer: pickle.PickleBuffer) -> bool:
        view = buffer.raw()
        if view.nbytes < LARGE_BYTES:
            return True
        data = np.frombuffer(view, np.uint8)
        if refer(data):
            return False
        if scratch is None or (room := scratch.take(len(data))) is None:
            return True
        np.copyto(room, data)
        return not refer(room)

    file = io.BytesIO()
    _Pickler(file, protocol=5, buffer_callback=stays_in_band).dump(value)
    return Parcel(file.getvalue(), buffers)


def unwrap(parcel: Parcel, shared: Sequence[ByteArray]) -> Any:
    buffers = (shared[number][start : start + size] for number, start, size in parcel.buffers)
    return pickle.loads(parcel.pickled, buffers=buffers)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor) and is_plain(value):
            return _rebuild, (
                pickle.PickleBuffer(to_bytes(value).data),
                value.dtype,
                tuple(value.shape),
            )
        return NotImplemented


def _rebuild(data: Any, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    return from_bytes(np.frombuffer(data, np.uint8), dtype, shape)
