"""One forward read of a shard, and the members that it must contain."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from vstream.base.arrays import Hashes, Ints
from vstream.errors import StorageError
from vstream.format.schema import checksum


@dataclass(frozen=True, slots=True)
class Extent:
    url: str = field(repr=False)  # it may be signed
    shard_size: int  # as the manifest has it
    offset: int
    size: int
    # One entry a member, in shard order.
    starts: Ints  # counted from `offset`
    sizes: Ints
    checksums: Hashes
    key_of: Callable[[int], str]  # a member's sample, for errors

    def part(self, members: Ints) -> "Extent":
        """The shortest extent that holds these members."""
        starts, sizes = self.starts[members], self.sizes[members]
        first, last = int(starts[0]), int((starts + sizes).max())
        place = self.url, self.shard_size, self.offset + first, last - first
        contents = starts - first, sizes, self.checksums[members]
        return Extent(*place, *contents, lambda number: self.key_of(members[number]))

    def mismatches(self, data: memoryview) -> Ints:
        """The members whose bytes in `data` are not the ones that the index describes."""
        places = map(slice, self.starts.tolist(), (self.starts + self.sizes).tolist())
        found = np.fromiter(map(checksum, map(data.__getitem__, places)), np.uint64)
        return np.flatnonzero(found != self.checksums)

    def verify(self, data: memoryview, shard: str) -> None:
        """Raise unless `data`, as far as it could be read, is what the index describes."""
        if not len(wrong := self.mismatches(data)):
            return
        bad = int(wrong[0])
        if self.starts[bad] + self.sizes[bad] > len(data):
            cause = f"the shard is cut short; the manifest gives it {self.shard_size:,} bytes"
        else:
            cause = "its bytes do not match their checksum, so the shard is damaged or has changed"
        raise StorageError(
            f"Cannot read sample {self.key_of(bad)!r} of {shard}: {cause}. "
            "Restore the shard; `vstream verify` lists all that is affected."
        )
