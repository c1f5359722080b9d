"""Byte counts as people write them."""

import re

_PREFIXES = "kmgt"
_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])(i)?)?b?")


def parse_size(size: int | str, name: str) -> int:
    """Bytes in `500MB` (decimal), `2GiB` (binary) or a plain number. `name` is for the error."""
    match = _SIZE.fullmatch(str(size).strip().lower())
    if match:
        number, prefix, binary = match.groups()
        power = _PREFIXES.index(prefix) + 1 if prefix else 0
        if count := int(float(number) * (1024 if binary else 1000) ** power):
            return count
    raise ValueError(f"{name} must be a size above zero, such as 500MB or 2GiB; got {size!r}")


def format_size(size: float) -> str:
    """A byte count in decimal units, such as `1.5 GB`."""
    for unit in ("B", "KB", "MB", "GB"):
        if size < 1000:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1000
    return f"{size:.1f} TB"
