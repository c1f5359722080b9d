"""Array types and the few array idioms that several stages share."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.integer[Any]]
Floats = NDArray[np.float64]
Hashes = NDArray[np.uint64]
Mask = NDArray[np.bool_]


def bounds(lengths: Ints | list[int]) -> Ints:
    """Where consecutive pieces of these lengths start, and where the last ends."""
    edges = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=edges[1:])
    return edges


def change_points(*keys: NDArray[Any]) -> Ints:
    """The bounds of the stretches over which all `keys` stay the same."""
    starts = np.zeros(len(keys[0]) + 1, bool)
    starts[[0, -1]] = True
    for key in keys:
        starts[1:-1] |= key[1:] != key[:-1]
    return np.flatnonzero(starts)


def locate(edges: Ints, positions: Ints) -> Ints:
    """The piece that holds each position, given the pieces' bounds."""
    return np.searchsorted(edges, positions, side="right") - 1


def ranges(starts: Ints, lengths: Ints) -> Ints:
    """`arange(start, start + length)` for each pair, joined."""
    edges = bounds(lengths)
    return np.repeat(starts - edges[:-1], lengths) + np.arange(edges[-1])
