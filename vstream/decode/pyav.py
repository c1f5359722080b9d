"""The default video decoder."""

from collections.abc import Sequence

import numpy as np
from av.video.reformatter import VideoReformatter

from vstream.decode.display import Orientation
from vstream.decode.frames import select_frames
from vstream.decode.geometry import Geometry
from vstream.decode.interface import Bytes, Pixels


class PyAVDecoder:
    """Decodes with FFmpeg on one thread."""

    def decode(self, data: Bytes, frames: Sequence[int], geometry: Geometry, out: Pixels) -> None:
        scaler = VideoReformatter()
        kept, placed = geometry.overlap()
        if geometry.pads:
            out.fill(0)
        for place, frame in select_frames(data, [int(frame) for frame in frames]):
            orientation = Orientation.of(frame)
            height, width = orientation.turn(geometry.resized)
            scaled = scaler.reformat(frame, width, height, "gbrp", threads=1)
            for channel, plane in zip((1, 2, 0), scaled.planes, strict=True):
                rows = np.frombuffer(plane, np.uint8).reshape(height, -1)[:, :width]
                out[place, channel][placed] = orientation.upright(rows)[kept]
