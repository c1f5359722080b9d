"""Find out what a file is from its content."""

import io

from PIL import Image

from vstream.decode.container import MAX_PIXELS, open_video
from vstream.decode.display import Colour, displayed_size
from vstream.decode.frames import all_frames
from vstream.decode.image import image_size
from vstream.decode.interface import Bytes, MediaInfo

__all__ = ["MAX_PIXELS", "check", "probe"]


def probe(data: Bytes) -> MediaInfo:
    try:
        name = (Image.open(io.BytesIO(data), formats=["JPEG", "PNG", "WEBP"]).format or "").lower()
    except OSError:
        with open_video(data) as video:
            frames = list(all_frames(video))
            height, width = displayed_size(video, frames[0])
            fps, hdr = float(video.stream.average_rate or 0), Colour.of(frames[0]).hdr
            keys = sum(frame.key_frame for frame in frames)
            return MediaInfo(
                "video", video.extension, width, height, len(frames), fps, video.codec, keys, hdr
            )
    height, width = image_size(data)
    return MediaInfo("image", name.replace("jpeg", "jpg"), width, height, 1, 0.0, name, 1, False)


def check(data: Bytes) -> None:
    probe(data)
