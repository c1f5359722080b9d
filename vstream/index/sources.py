"""From what a user passes to `Dataset` to open indexes."""

import os
from collections.abc import Sequence
from itertools import islice

from braceexpand import braceexpand

from vstream.errors import FormatError
from vstream.format.manifest import MANIFEST_NAME, WORK_FOLDER, Manifest
from vstream.index.table import Index
from vstream.storage.store import Store, display, join

Source = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

MAX_EXPANSION = 1_000_000


def expand(pattern: str) -> list[str]:
    """The names that a brace pattern such as `train-{000..127}.tar` stands for."""
    try:
        names = list(islice(braceexpand(pattern, escape=False), MAX_EXPANSION + 1))
    except ValueError as error:
        raise FormatError(f"Cannot expand {display(pattern)!r}: {error}") from error
    if len(names) > MAX_EXPANSION:
        raise FormatError(
            f"{display(pattern)!r} expands to more than {MAX_EXPANSION:,} names. Check its ranges."
        )
    return names


def open_indexes(source: Source, store: Store) -> list[Index]:
    patterns = [source] if isinstance(source, str | os.PathLike) else list(source)
    if not patterns:
        raise ValueError("source is an empty list; pass at least one packed folder")
    return [
        open_folder(folder, store) for pattern in patterns for folder in expand(os.fspath(pattern))
    ]


def open_folder(folder: str, store: Store) -> Index:
    url = join(folder, MANIFEST_NAME)
    if store.exists(url):
        return Index(folder, Manifest.from_bytes(store.read_file(url), display(url)), store)
    if store.exists(join(folder, WORK_FOLDER)):
        raise FormatError(
            f"{display(folder)} is unfinished: it is still being written, or its writer stopped. "
            "Run the same vstream-pack command again to finish it."
        )
    raise FormatError(
        f"{display(folder)} is not a packed dataset: it has no {MANIFEST_NAME}. "
        "Check the path, or make one with `vstream-pack SOURCE OUT`."
    )
