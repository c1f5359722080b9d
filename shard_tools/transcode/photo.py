"""Shrink an oversized image."""

import io

import numpy as np
from PIL import Image

from shard_tools.transcode.psnr import Difference
from shard_tools.transcode.settings import Settings
from shard_tools.transcode.tone import tone_map
from vstream.decode.image_file import flatten, hdr_transfer, image_orientation, open_image
from vstream.decode.interface import MediaInfo

_LOSSY = frozenset(["jpeg", "webp", "avif", "heif"])


def transcode_photo(
    data: bytes, info: MediaInfo, settings: Settings, *, lossless: bool
) -> tuple[bytes, str, float]:
    """The upright, resized image, its extension and its PSNR. Only lossy files become JPEG."""
    size = settings.size_for((info.height, info.width))
    with open_image(data) as file:
        orientation, transfer = image_orientation(file, data), hdr_transfer(file, data)
        image = flatten(file).resize(orientation.turn(size)[::-1], Image.Resampling.BILINEAR)
        profile = file.info.get("icc_profile") if file.mode == image.mode and not transfer else None
    planes = orientation.upright(np.atleast_3d(np.asarray(image)).transpose(2, 0, 1))
    if transfer:
        planes = tone_map(np.broadcast_to(planes, (3, *size)).astype(np.uint16) * 257, transfer)
    pixels = planes[0] if len(planes) == 1 else planes.transpose(1, 2, 0)

    result = io.BytesIO()
    if lossless or info.codec not in _LOSSY:
        extension = "png"
        Image.fromarray(pixels).save(result, "PNG", icc_profile=profile)
    else:
        extension, quality = "jpg", round(100 - settings.quality / 4)
        Image.fromarray(pixels).save(
            result, "JPEG", quality=quality, subsampling="4:4:4", icc_profile=profile
        )
    difference = Difference()
    difference.add(pixels, np.asarray(Image.open(result)))
    return result.getvalue(), extension, difference.psnr
