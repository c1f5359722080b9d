"""How a tar's files make samples, by webdataset's rules."""

import re
import tarfile
from typing import Any

from vstream.errors import FormatError
from vstream.format.members import IMAGE_EXTENSIONS, TENSOR_EXTENSIONS, VIDEO_EXTENSIONS, extension
from vstream.storage.urls import display

TAR_SUFFIXES = (".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")
MEDIA_EXTENSIONS = IMAGE_EXTENSIONS | VIDEO_EXTENSIONS | {"jfif", "jpe", "3gp", "m2ts"}
MAIN_EXTENSIONS = MEDIA_EXTENSIONS | TENSOR_EXTENSIONS

# The key runs to the first dot of the file's own name.
_NAME = re.compile(r"((?:.*/)?[^./]+)\.([^/]*)", re.DOTALL)
_METADATA = re.compile(r"__[^/]*__($|/)|(.*/)?__MACOSX/")


def split_name(name: str) -> tuple[str, str] | None:
    """`a/1.Mask.png` gives `("a/1", "mask.png")`; a file that is part of no sample gives None."""
    match = _NAME.fullmatch(name)
    return (match[1], match[2].lower()) if match and not _METADATA.match(name) else None


def claim_to_be_main(member: str) -> tuple[bool, bool, bool]:
    """Lowest wins: `jpg` before `mask.png`, and media before tensors."""
    kind = extension(member)
    is_named = "." in member.removesuffix(".gz")
    return kind not in MAIN_EXTENSIONS, is_named, kind not in MEDIA_EXTENSIONS


def compressed(url: str) -> FormatError:
    return FormatError(
        f"{display(url)} is compressed, so it can only be read from end to end. Repack it with "
        "`vstream-pack SOURCE OUT`, or stream it through webdataset with vstream.stages."
    )


class StrictEntry(tarfile.TarInfo):
    """`tarfile` takes a damaged or missing header for the end, and so loses the rest in silence."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Any:
        try:
            entry = super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":
                raise
            raise tarfile.ReadError(f"{error} at byte {archive.offset:,}") from None
        except ValueError as error:
            raise tarfile.ReadError(f"a header holds nonsense ({error})") from None
        if entry.size < 0:  # `tarfile` would go round in a circle
            raise tarfile.ReadError(f"{entry.name} has a negative size")
        return entry
