"""Decode a still image."""

import io

import numpy as np
from PIL import Image, ImageOps

from vstream.decode.geometry import Geometry
from vstream.decode.interface import Bytes, Pixels
from vstream.errors import SampleError


def image_size(data: Bytes) -> tuple[int, int]:
    try:
        image = Image.open(io.BytesIO(data))
    except OSError as error:
        raise SampleError(str(error)) from error
    return image.size if image.getexif().get(274, 1) > 4 else image.size[::-1]


def decode_image(data: Bytes, geometry: Geometry, out: Pixels) -> None:
    try:
        image = ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB")
    except OSError as error:
        raise SampleError(str(error)) from error
    kept, placed = geometry.overlap()
    out.fill(0)
    pixels = np.asarray(image.resize(geometry.resized[::-1], Image.Resampling.BILINEAR))
    out[:, *placed] = pixels[kept].transpose(2, 0, 1)
