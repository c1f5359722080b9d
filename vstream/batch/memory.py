"""Where a batch's large tensors are put, so that they are written once and never moved."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch

from vstream.base.arena import ByteArray
from vstream.decode.tensors import from_bytes

# Below this, a copy costs less than keeping track of shared memory.
LARGE_BYTES = 32 << 10
_ALIGNMENT = 64


def address(array: ByteArray) -> int:
    return int(array.__array_interface__["data"][0])


class Scratch:
    """Hands out parts of a fixed buffer, and tells how large it should have been."""

    def __init__(self, buffer: ByteArray) -> None:
        self._buffer, self._used, self.wanted = buffer, 0, 0

    def take(self, size: int) -> ByteArray | None:
        rounded = -(-size // _ALIGNMENT) * _ALIGNMENT
        self.wanted += rounded
        if self._used + size > len(self._buffer):
            return None
        self._used += rounded
        return self._buffer[self._used - rounded :][:size]

    def allocate(self, size: int) -> ByteArray:
        if self._used + size > len(self._buffer):
            return np.empty(size, np.uint8)  # counted when it is sent
        taken = self.take(size)
        assert taken is not None
        return taken


class Memory:
    """`slots` is room for the main tensors of some samples, side by side."""

    def __init__(
        self,
        allocate: Callable[[int], ByteArray] | None = None,
        slots: ByteArray | None = None,
        slot_size: int = 0,
    ) -> None:
        self._allocate, self._slots, self._slot_size = allocate, slots, slot_size
        self.main_size = 0  # of the last main tensor: a guess for the next ones

    def empty(self, size: int) -> ByteArray:
        if self._allocate is None or size < LARGE_BYTES:
            return np.empty(size, np.uint8)
        return self._allocate(size)

    def main(self, sample: int, size: int) -> ByteArray:
        self.main_size = size
        if self._slots is None or size != self._slot_size:
            return self.empty(size)
        return self._slots[sample * size : (sample + 1) * size]

    def stack(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        """Stack equal tensors; if they fill the slots in order, they are the batch already."""
        first, count = tensors[0], len(tensors)
        size = first.nbytes
        if size < LARGE_BYTES or not all(is_plain(tensor) for tensor in tensors):
            return torch.stack(list(tensors))
        shape = (count, *first.shape)
        if self._slots is not None and size == self._slot_size and count * size <= len(self._slots):
            start = address(self._slots)
            if all(
                tensor.data_ptr() == start + n * size and tensor.is_contiguous()
                for n, tensor in enumerate(tensors)
            ):
                batch, self._slots = self._slots[: count * size], None  # a second key gets a copy
                return from_bytes(batch, first.dtype, shape)
        stacked = from_bytes(self.empty(math.prod(shape) * first.itemsize), first.dtype, shape)
        # NumPy copies on this thread alone; torch would wake a team of threads for each caller.
        same_width = {1: torch.uint8, 2: torch.int16, 4: torch.int32}.get(
            first.itemsize, torch.int64
        )
        for out, tensor in zip(stacked.view(same_width).numpy(), tensors, strict=True):
            np.copyto(out, tensor.view(same_width).numpy())
        return stacked


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether a tensor is no more than its bytes, dtype and shape."""
    return (
        type(tensor) is torch.Tensor
        and tensor.is_cpu
        and tensor.layout == torch.strided
        and not (tensor.requires_grad or tensor.is_quantized or tensor.is_complex())
    )
