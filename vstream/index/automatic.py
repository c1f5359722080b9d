"""`Dataset("train-{000..127}.tar")`: small tars are indexed on the spot, once."""

import logging
import shlex
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from filelock import FileLock

from vstream.base.machine import usable_cores, user_cache_folder
from vstream.base.units import format_size
from vstream.errors import FormatError, StorageError
from vstream.foreign.build import (
    INFO_KEY,
    PROBLEMS_NAME,
    Tar,
    build_index,
    find_tars,
    finished_index,
    identity,
)
from vstream.index.table import Index
from vstream.storage.store import Store
from vstream.storage.urls import display

logger = logging.getLogger("vstream")

# About what can be read and probed while other ranks wait.
MAX_BYTES = 10**9
_MAX_THREADS = 8
_SHOWN_PATTERNS = 4


def open_tars(names: Sequence[str], patterns: Sequence[str], store: Store) -> Index:
    """`patterns` are what the user wrote for `names`."""
    tars: list[Tar] = []
    size = 0
    for tar in find_tars(names, store):
        tars.append(tar)
        if (size := size + tar.stat.size) > MAX_BYTES:
            raise _too_large(patterns)
    out = (user_cache_folder() / "indexes" / identity(tars)).absolute()
    try:
        if not (manifest := finished_index(out, tars)):
            out.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(out.with_suffix(".lock")):  # one rank builds it, and the others wait
                if not (manifest := finished_index(out, tars)):
                    logger.info("Indexing %s of tars into %s.", format_size(size), out)
                    with ThreadPoolExecutor(min(_MAX_THREADS, usable_cores())) as threads:
                        manifest = build_index(tars, out, store, threads)
    except OSError as error:
        raise StorageError(
            f"Cannot keep an index in {out.parent}: {error.strerror}. Set VSTREAM_CACHE to a "
            "folder with room, or run `vstream index TARS OUT`."
        ) from error
    if problems := manifest.info[INFO_KEY]["problems"]:
        report = out / PROBLEMS_NAME
        logger.warning("The tars have %s problem(s), listed in %s.", f"{problems:,}", report)
    # The stored URLs have no credentials.
    shards = (s._replace(path=tar.url) for s, tar in zip(manifest.shards, tars, strict=True))
    return Index(str(out), replace(manifest, shards=tuple(shards)), store)


def _too_large(patterns: Sequence[str]) -> FormatError:
    words = shlex.join(map(display, patterns)) if len(patterns) <= _SHOWN_PATTERNS else "TARS..."
    return FormatError(
        f"These tars have no index, and above {format_size(MAX_BYTES)} none is made on the spot. "
        f'Run `vstream index {words} OUT` once, then use Dataset("OUT").'
    )
