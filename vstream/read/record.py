"""A sample after reading and before decoding."""

from typing import NamedTuple

from vstream.base.arena import ByteArray
from vstream.plan.buckets import Bucket


class Record(NamedTuple):
    members: dict[str, ByteArray]
    key: str
    url: str  # of the shard, safe to show
    source_name: str | None  # as given to `mix`
    bucket: Bucket
    entropy: int
    is_padding: bool
    # As in the index.
    data_type: str
    main: str
    height: int
    width: int
    frames: int
    fps: float
    source_path: str
    main_tensor: str | None
    is_replacement: bool = False

    def __str__(self) -> str:
        origin = f" (packed from {self.source_path!r})" if self.source_path else ""
        return f"sample {self.key!r} of {self.url}{origin}"
