"""Stored tensors as torch tensors. No format here can run code."""

import io
import json
import math
from typing import Any

import numpy as np
import torch

from vstream.base.arena import ByteArray

_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I16": torch.int16,
    "U16": torch.uint16,
    "I32": torch.int32,
    "U32": torch.uint32,
    "I64": torch.int64,
    "U64": torch.uint64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}

# The bytes of a tensor, still inside its member, with their meaning.
Stored = tuple[ByteArray, torch.dtype, tuple[int, ...]]


def from_bytes(data: ByteArray, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    """A tensor over `data`, without a copy."""
    if not len(data):
        return torch.empty(shape, dtype=dtype)
    return torch.frombuffer(data, dtype=dtype).view(shape)


def to_bytes(tensor: torch.Tensor) -> ByteArray:
    """The bytes of a CPU tensor, copied only if they are not contiguous."""
    flat = tensor.resolve_conj().resolve_neg().contiguous().view(-1)
    data: ByteArray = flat.as_strided((flat.numel(),), (1,)).view(torch.uint8).numpy()
    return data


def locate_safetensors(data: ByteArray) -> dict[str, Stored]:
    """Find the tensors in place: the library's own reader would copy each one twice."""
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:start].tobytes())
    header.pop("__metadata__", None)
    found = {}
    for name, entry in header.items():
        dtype, shape = _DTYPES[entry["dtype"]], tuple(entry["shape"])
        first, last = entry["data_offsets"]
        body = data[start:][first:last]
        if len(body) != math.prod(shape) * dtype.itemsize:
            raise ValueError(f"tensor {name!r} of shape {shape} has {len(body)} bytes")
        found[name] = body, dtype, shape
    return found


def load_other(data: ByteArray, extension: str) -> Any:
    """The tensor, or the dict of them, in an `npy`, `npz`, `pt` or `pth` member."""
    file = io.BytesIO(data.data)
    if extension in ("pt", "pth"):
        return torch.load(file, map_location="cpu", weights_only=True)
    loaded = np.load(file, allow_pickle=False)
    return _tensor(loaded) if extension == "npy" else {k: _tensor(v) for k, v in loaded.items()}


def _tensor(array: np.typing.NDArray[Any]) -> Any:
    if array.dtype.kind not in "biufc":  # torch has no strings or dates
        return array
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), copy=False))
