"""What the index says about a sample that we did not write."""

import io
import zipfile
from collections.abc import Sequence
from typing import IO, NamedTuple

import numpy as np

from vstream.decode.interface import MediaInfo
from vstream.decode.members import gunzip
from vstream.decode.probe import probe
from vstream.errors import SampleError
from vstream.foreign.rules import MEDIA_EXTENSIONS, claim_to_be_main
from vstream.format.members import VIDEO_EXTENSIONS, extension
from vstream.format.schema import tensor_extent
from vstream.write.sample import TENSORS, Facts
from vstream.write.tensors import TensorInfo, list_tensors

# `.pt` and `.pth` are pickles, whose shapes cannot be told without loading them.
_ARRAYS = (TENSORS, "npy", "npz")
_MAX_SIDE = 2**31 - 1


class Content(NamedTuple):
    """What one member holds. Its bytes need not be kept."""

    member: str
    media: MediaInfo | None = None
    tensors: Sequence[TensorInfo] = ()
    problem: str = ""


def _can_be_main(member: str) -> bool:
    return extension(member) in MEDIA_EXTENSIONS or extension(member) in _ARRAYS


def unzipped(member: str, data: bytes) -> bytes:
    return gunzip(data) if member.endswith(".gz") else data


def examine(member: str, data: bytes) -> Content:
    kind = extension(member)
    try:
        if kind in MEDIA_EXTENSIONS:
            return Content(member, media=probe(unzipped(member, data)))
        if kind in _ARRAYS:
            return Content(member, tensors=_tensors(unzipped(member, data), kind))
    except (ImportError, MemoryError):
        raise
    except SampleError as error:
        return Content(member, problem=str(error))
    except Exception as error:  # gzip, zipfile and NumPy each have errors of their own
        return Content(member, problem=f"{type(error).__name__}: {error}")
    return Content(member)


def describe(contents: Sequence[Content]) -> Facts:
    """A sample whose main member has a problem keeps its type, and has no size and no frames."""
    tensors = [(content.member, *tensor) for content in contents for tensor in content.tensors]
    candidates = [content for content in contents if _can_be_main(content.member)]
    if not candidates:
        return Facts()
    main = min(candidates, key=lambda content: claim_to_be_main(content.member))
    if media := main.media:
        measures = media.width, media.height, media.frames, media.fps
        coding = media.codec, media.keyframes, media.hdr
        return Facts(media.type, main.member, *measures, *coding, tuple(tensors))
    if not main.tensors:
        kind = extension(main.member)
        guess = "tensor" if kind in _ARRAYS else "video" if kind in VIDEO_EXTENSIONS else "image"
        return Facts(guess, main.member)
    first = (main.member, *max(main.tensors, key=lambda tensor: len(tensor.shape)))
    tensors.remove(first)
    frames, height, width = tensor_extent(first[2])
    return Facts("tensor", main.member, width, height, frames, tensors=(first, *tensors))


def _tensors(data: bytes, kind: str) -> list[TensorInfo]:
    if kind == TENSORS:
        tensors = list_tensors(data)
    elif kind == "npy":
        tensors = [_array(io.BytesIO(data), kind)]
    else:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            tensors = [_array(archive.open(n), n.removesuffix(".npy")) for n in archive.namelist()]
    if not tensors:
        raise SampleError("it holds no tensor")
    return tensors


def _array(file: IO[bytes], name: str) -> TensorInfo:
    formats = np.lib.format
    old = formats.read_magic(file) == (1, 0)
    shape, _, dtype = (formats.read_array_header_1_0 if old else formats.read_array_header_2_0)(
        file
    )
    if not all(0 <= side <= _MAX_SIDE for side in shape):
        raise SampleError(f"an array has the impossible shape {list(shape)}")
    return TensorInfo(name, shape, dtype.name)
