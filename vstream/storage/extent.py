"""One forward read of a shard, and the members that it must contain."""

from dataclasses import dataclass

from vstream.arrays import Hashes, Ints
from vstream.errors import StorageError
from vstream.format.schema import checksum


@dataclass(frozen=True, slots=True)
class Extent:
    url: str
    shard_size: int  # as the manifest has it
    offset: int
    size: int
    # One entry a member, in shard order.
    starts: Ints  # counted from `offset`
    sizes: Ints
    checksums: Hashes
    keys: list[str]

    def verify(self, data: memoryview, shard: str) -> None:
        """Raise unless `data`, as far as it could be read, is what the index describes."""
        members = zip(self.starts.tolist(), (self.starts + self.sizes).tolist(), strict=True)
        found = [checksum(data[start:stop]) for start, stop in members]
        expected = self.checksums.tolist()
        if found == expected:
            return
        bad = next(n for n, value in enumerate(found) if value != expected[n])
        if self.starts[bad] + self.sizes[bad] > len(data):
            cause = f"the shard is cut short; the manifest gives it {self.shard_size:,} bytes"
        else:
            cause = "its bytes do not match their checksum, so the shard is damaged or has changed"
        raise StorageError(
            f"Cannot read sample {self.keys[bad]!r} of {shard}: {cause}. "
            "Restore the shard; `vstream verify` lists all that is affected."
        )
