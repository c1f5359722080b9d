"""`vstream index`: makes other tools' tars a dataset, without copying or changing them."""

import json
import os
import signal
import threading
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from shard_tools.terminal import (
    StorageOptions,
    count,
    friendly_errors,
    progress,
    say,
    storage_options,
    warn,
)
from vstream.base.machine import usable_cores
from vstream.base.units import format_size
from vstream.errors import VstreamError

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

    from vstream.foreign.build import Tar
    from vstream.format.manifest import Manifest
    from vstream.storage.store import Store

_SHOWN = 5


def index(
    tars: Annotated[
        list[str], typer.Argument(help="Paths, URLs or brace patterns: 'train-{000..127}.tar'.")
    ],
    out: Annotated[str, typer.Argument(help="The folder for the index; pass it to Dataset.")],
    workers: Annotated[
        int | None, typer.Option(min=1, help="Tars read at once.", show_default="one a core")
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace the index that OUT holds.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
    storage_option: StorageOptions = None,
) -> None:
    """Index WebDataset tars where they lie. If it is stopped, run it again to go on."""
    with friendly_errors():
        from vstream.foreign.build import find_tars, finished_index
        from vstream.index.sources import readable_names
        from vstream.storage.store import Store

        folder, store = _checked_out(out), Store(options=storage_options(storage_option))
        found = list(find_tars([name for each in tars for name in readable_names(each)], store))
        manifest = None if overwrite else finished_index(folder, found)
        if manifest is None:
            _refuse_to_destroy(folder, overwrite)
            manifest = _build(found, folder, store, workers)
        _report(manifest, found, folder, as_json)


def _checked_out(out: str) -> Path:
    from vstream.foreign.rules import TAR_SUFFIXES
    from vstream.storage.urls import display

    if "://" in out:
        raise ValueError(
            f"OUT must be a folder on this machine; got {display(out)}. Upload it afterwards."
        )
    if Path(out).is_file() or out.endswith(TAR_SUFFIXES):
        raise ValueError(f"the last argument must be the folder for the index; got {out}")
    return Path(out)


def _refuse_to_destroy(out: Path, overwrite: bool) -> None:
    from vstream.foreign.build import INFO_KEY, PROBLEMS_NAME, RECEIPTS
    from vstream.format.manifest import INDEX_NAME, WORK_FOLDER
    from vstream.write.folder import LocalFolder
    from vstream.write.publish import read_manifest

    manifest = read_manifest(LocalFolder(out))
    packing = [path for path in (out / WORK_FOLDER).glob("*") if path != out / RECEIPTS]
    if packing or (manifest and INFO_KEY not in manifest.info):
        raise ValueError(f"{out} holds a packed dataset, which needs no other index")
    if manifest and not overwrite:
        raise ValueError(
            f"{out} holds the index of other tars, or they have changed. Add --overwrite."
        )
    for name in (INDEX_NAME, PROBLEMS_NAME):
        if not manifest and not (out / RECEIPTS).exists() and (out / name).exists():
            raise ValueError(f"{out / name} is not ours and would be replaced. Choose another OUT.")


def _build(tars: Sequence["Tar"], out: Path, store: "Store", workers: int | None) -> "Manifest":
    import multiprocessing
    from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor

    from filelock import FileLock, Timeout

    from vstream.foreign.build import RECEIPTS, build_index

    context = multiprocessing.get_context("spawn")
    stopped, stop = context.Pipe(duplex=False)
    pool = ProcessPoolExecutor(workers or usable_cores(), context, _serve_until, (stopped,))
    (out / RECEIPTS).mkdir(parents=True, exist_ok=True)
    try:
        with (
            FileLock(out / RECEIPTS / "lock", timeout=0),
            progress("Indexing", sum(tar.stat.size for tar in tars)) as advance,
        ):
            manifest = build_index(tars, out, store, pool, advance)
        pool.shutdown()
        return manifest
    except Timeout:
        raise VstreamError(f"Another vstream index is writing to {out}. Let it finish.") from None
    except BrokenProcessPool:
        waiting = (tar for tar in tars if not (out / RECEIPTS / tar.identity).exists())
        names = ", ".join(map(str, islice(waiting, workers or usable_cores())))
        raise VstreamError(
            f"A worker process ended while reading one of {names}. Run it again, with fewer "
            "--workers if memory ran out; vstream-pack gets past a file that crashes a decoder."
        ) from None
    finally:
        stop.close()
        pool.shutdown(cancel_futures=True)


def _serve_until(stopped: "Connection") -> None:
    """End this worker, even in mid-tar, once the parent gives up or dies."""

    def watch() -> None:
        stopped.poll(None)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()


def _report(manifest: "Manifest", tars: Sequence["Tar"], out: Path, as_json: bool) -> None:
    from vstream.foreign.build import INFO_KEY, PROBLEMS_NAME

    size, problems = sum(tar.stat.size for tar in tars), manifest.info[INFO_KEY]["problems"]
    if as_json:
        totals = {"shards": len(tars), "samples": manifest.samples, "bytes": size}
        print(json.dumps({"out": str(out), **totals, "problems": problems}, indent=2))
    else:
        held = f"{count(manifest.samples, 'sample')} in {count(len(tars), 'tar')}"
        say(f"Indexed {held} ({format_size(size)}). Read them with Dataset({str(out)!r}).", "green")
    if problems and (out / PROBLEMS_NAME).exists():
        with (out / PROBLEMS_NAME).open() as lines:
            for line in map(json.loads, islice(lines, _SHOWN)):
                warn(": ".join(filter(None, line.values())))
        warn(f"{out / PROBLEMS_NAME} lists {count(problems, 'problem')}.")
    if any(str(tar) != tar.url for tar in tars):
        warn("The URLs are stored without their query and login. Give those in storage_options.")
