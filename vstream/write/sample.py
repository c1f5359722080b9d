"""What the index says about a sample, and the rules for its names."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from vstream.decode.interface import MediaInfo
from vstream.errors import SampleError
from vstream.format.members import extension
from vstream.format.schema import tensor_extent
from vstream.write.tensors import list_tensors

MAX_MEMBER_BYTES = 4 * 2**30
TENSORS = "safetensors"

# webdataset splits a name at its first dot and lowers the case of the rest.
_KEY = re.compile(r"(?!__)[^./\\\x00-\x1f\ud800-\udfff]+")
_MEMBER = re.compile(r"(?!__)[^./\\\x00-\x1f\ud800-\udfff][^/\\\x00-\x1f\ud800-\udfff]*")


class Facts(NamedTuple):
    """The columns of the index that describe a sample's content."""

    type: str = "text"
    main: str = ""
    width: int = 0
    height: int = 0
    frames: int = 0
    fps: float = 0.0
    codec: str = ""
    keyframes: int = 0
    hdr: bool = False
    tensors: tuple[tuple[str, str, tuple[int, ...], str], ...] = ()


def default_key(row: int) -> str:
    return f"{row:09d}"


def check_key(key: str) -> None:
    if not isinstance(key, str) or not _KEY.fullmatch(key):
        raise ValueError(
            f"a key must be text with no dot, slash, control character or leading __; got {key!r}"
        )


def check_member(name: str, size: int) -> None:
    if not _MEMBER.fullmatch(name) or name != name.lower():
        raise SampleError(
            f"a member's name must be in lower case with no slash and no leading dot, such as "
            f"'jpg' or 'control.mp4'; got {name!r}"
        )
    if size > MAX_MEMBER_BYTES:
        raise SampleError(
            f"the member {name!r} has {size:,} bytes, past the limit of {MAX_MEMBER_BYTES:,}; "
            "cut it into shorter clips"
        )


def describe(
    members: Mapping[str, bytes], main: str, media: MediaInfo | None, main_tensor: str | None = None
) -> Facts:
    """The facts of a sample. `main` is "" for text; `media` is None unless it was probed.

    Unless `main_tensor` names it, the main tensor is the first with the most dimensions.
    """
    tensors = [
        (member, *tensor)
        for member, data in members.items()
        if member.endswith(TENSORS) and extension(member) == TENSORS
        for tensor in list_tensors(data)
    ]
    if media:
        measures = (media.width, media.height, media.frames, media.fps)
        return Facts(
            media.type, main, *measures, media.codec, media.keyframes, media.hdr, tuple(tensors)
        )
    if not main:
        return Facts(tensors=tuple(tensors))
    own = [tensor for tensor in tensors if tensor[0] == main]
    if not own:
        raise SampleError(f"the member {main!r} holds no tensor")
    first = max(own, key=lambda tensor: (tensor[1] == main_tensor, len(tensor[2])))
    tensors.remove(first)
    frames, height, width = tensor_extent(first[2])
    return Facts("tensor", main, width, height, frames, tensors=(first, *tensors))
