"""One range of a remote object, as far as it has come. It outlives the attempts to read it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Self


class Refusal(Exception):
    """A failure that another attempt would not cure."""


class BadStatus(Exception):
    def __init__(self, status: int) -> None:
        super().__init__(status)
        self.status = status


@dataclass
class Transfer:
    url: str = field(repr=False)
    position: int
    stop: int | None  # None for the end of the object
    write: Callable[[bytes], object]
    size: int | None = None  # of the object
    # The server's tag for the content. Left None where checksums guard the bytes.
    version: str | None = ""

    @classmethod
    def into(cls, out: memoryview, url: str, offset: int, size: int, version: str | None) -> Self:
        def write(chunk: bytes) -> None:
            nonlocal out
            out[: len(chunk)] = chunk
            out = out[len(chunk) :]

        return cls(url, offset, offset + len(out), write, size, version)

    @property
    def end(self) -> int | None:
        return min((n for n in (self.stop, self.size) if n is not None), default=None)

    @property
    def is_done(self) -> bool:
        return self.end is not None and self.position >= self.end

    @property
    def range_header(self) -> str:
        return f"bytes={self.position}-{'' if self.end is None else self.end - 1}"

    def observe(self, size: int | None, version: str | None) -> None:
        """Refuse to go on with another object than the one that was expected."""
        if size is not None:
            if self.size not in (None, size):
                raise Refusal(
                    f"it has {size:,} bytes in place of {self.size:,}, so it was replaced or cut "
                    "short. Restore it, or start again on the new data"
                )
            self.size = size
        if version and self.version is not None:
            if self.version not in ("", version):
                raise Refusal("it was replaced while it was being read. Start again")
            self.version = version

    def begin(self, content_range: str | None, length: int | None, version: str | None) -> int:
        """Check the headers of an HTTP response, and give the offset at which its body starts."""
        if content_range:
            span, _, total = content_range.removeprefix("bytes").strip().partition("/")
            self.observe(int(total) if total.isdigit() else None, version)
            if (start := int(span.partition("-")[0])) > self.position:
                raise Refusal(f"the server answers {self.range_header} with {content_range}")
            return start
        if self.position and self.stop is not None:
            raise Refusal(
                "the server ignores Range requests and sends the whole file. Use a server that "
                "supports them, or download the dataset"
            )
        self.observe(length, version)
        return 0

    def take(self, chunk: bytes, offset: int) -> None:
        """Keep what is wanted of the bytes that lie at `offset`."""
        stop = None if self.end is None else self.end - offset
        if wanted := chunk[self.position - offset : stop]:
            self.write(wanted)
            self.position += len(wanted)
