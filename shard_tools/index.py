"""`vstream index`: makes other tools' tars a dataset, without copying or changing them."""

import json
from collections.abc import Sequence
from contextlib import closing
from functools import partial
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
    from vstream.foreign.build import Tar
    from vstream.format.manifest import Manifest
    from vstream.storage.store import Store

_SHOWN = 5


def index(
    tars: Annotated[
        list[str],
        typer.Argument(help="Tars, their folder, URLs or a pattern: 'train-{000..127}.tar'."),
    ],
    out: Annotated[str, typer.Argument(help="The folder for the index; pass it to Dataset.")],
    workers: Annotated[
        int | None, typer.Option(min=1, help="Tars read at once.", show_default="one a core")
    ] = None,
    timeout: Annotated[
        float, typer.Option(min=1, max=86_400, help="Seconds that probing one file may take.")
    ] = 60,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace the index that OUT holds.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
    storage_option: StorageOptions = None,
) -> None:
    """Index WebDataset tars where they lie. If it is stopped, run it again to go on."""
    with friendly_errors():
        from vstream.foreign.build import find_tars, finished_index
        from vstream.storage.store import Store

        folder, store = _checked_out(out), Store(options=storage_options(storage_option))
        found = list(find_tars([name for each in tars for name in _tar_names(each)], store))
        manifest = None if overwrite else finished_index(folder, found)
        if manifest is None:
            _refuse_to_destroy(folder, overwrite)
            manifest = _build(
                found, folder, store, min(workers or usable_cores(), len(found)), timeout
            )
        _report(manifest, found, folder, as_json)


def _tar_names(given: str) -> list[str]:
    """A local folder stands for the tars in it."""
    from shard_tools.pack.sources.folders import entries
    from vstream.foreign.rules import TAR_SUFFIXES
    from vstream.index.sources import readable_names

    if not Path(given).is_dir():
        return list(readable_names(given))
    names = [e.path for e in entries(Path(given)) if e.name.lower().endswith(TAR_SUFFIXES)]
    if not names:
        raise ValueError(f"{given} holds no tar. To pack other files, use vstream-pack.")
    return names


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


def _build(
    tars: Sequence["Tar"], out: Path, store: "Store", at_once: int, timeout: float
) -> "Manifest":
    from concurrent.futures import ThreadPoolExecutor

    from filelock import FileLock, Timeout

    from shard_tools import index_tasks
    from shard_tools.pack.workers import Workers
    from vstream.foreign.build import RECEIPTS, build_index

    (out / RECEIPTS).mkdir(parents=True, exist_ok=True)
    try:
        with (
            FileLock(out / RECEIPTS / "lock", timeout=0),
            progress("Indexing", sum(tar.stat.size for tar in tars)) as advance,
            ThreadPoolExecutor(at_once) as threads,
            closing(Workers(at_once, index_tasks.__name__)) as workers,
        ):
            scanner = partial(index_tasks.scan_guarded, workers, timeout)
            return build_index(tars, out, store, threads, advance, scanner)
    except Timeout:
        raise VstreamError(f"Another vstream index is writing to {out}. Let it finish.") from None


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
