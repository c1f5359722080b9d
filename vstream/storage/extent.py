"""One forward read of a shard, and the members that it must contain."""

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
    keys: list[str]

    def part(self, members: Ints) -> "Extent":
        """The shortest extent that holds these members."""
        starts, sizes = self.starts[members], self.sizes[members]
        first, last = int(starts[0]), int((starts + sizes).max())
        place = self.url, self.shard_size, self.offset + first, last - first
        keys = [self.keys[number] for number in members.tolist()]
        return Extent(*place, starts - first, sizes, self.checksums[members], keys)

    def mismatches(self, data: memoryview) -> Ints:
        """The members whose bytes in `data` are not the ones that the index describes."""
        members = zip(self.starts.tolist(), (self.starts + self.sizes).tolist(), strict=True)
        found = np.array([checksum(data[start:stop]) for start, stop in members], np.uint64)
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
            f"Cannot read sample {self.keys[bad]!r} of {shard}: {cause}. "
            "Restore the shard; `vstream verify` lists all that is affected."
        )
