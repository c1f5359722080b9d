"""What probing reports, and what a video decoder must offer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from vstream.decode.geometry import Geometry

Bytes = bytes | memoryview
Pixels = NDArray[np.uint8]


@dataclass(frozen=True, slots=True)
class MediaInfo:
    """The facts about an image or video that the index stores."""

    type: Literal["image", "video"]
    extension: str  # the usual one for the content, whatever the file was called
    width: int  # as displayed: upright, in square pixels
    height: int
    frames: int  # that a player shows
    fps: float  # mean rate; 0 for an image
    codec: str
    keyframes: int
    hdr: bool


class DecoderFault(RuntimeError):
    """A decoder failed for a reason that is not in the file, so no stand-in may hide it."""


class VideoDecoder(Protocol):
    """Pass an object with this method as `.decode(decoder=...)` to use a decoder of your own."""

    def decode(self, data: Bytes, frames: Sequence[int], geometry: Geometry, out: Pixels) -> None:
        """Fill `out`, uint8 RGB `[T, 3, H, W]`, with the shown frames at rising positions `frames`.

        Raise `vstream.SampleError` if the file cannot give them.
        """
