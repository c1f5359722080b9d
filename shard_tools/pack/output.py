"""OUT as the packer sees it: who may write there, what is done, and the final step.

Shards are made in a subfolder of the work folder that is named after the plan, so runs with other
input or options never mix. Once all are there, a journal records the dataset to be. From then on
any run completes that dataset before it does anything else.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq
import xxhash
from filelock import FileLock, Timeout

from shard_tools.pack.options import Running
from shard_tools.pack.summary import REJECTED_NAME, Summary
from vstream.errors import StorageError
from vstream.format.manifest import INDEX_NAME, WORK_FOLDER, Manifest, shard_name
from vstream.storage.urls import local_path, scheme
from vstream.write.columns import ColumnKinds
from vstream.write.folder import PARTIAL, Folder, LocalFolder, write_file
from vstream.write.publish import (
    SHARD_NAME,
    draft,
    foreign_files,
    publish,
    read_manifest,
    read_receipt,
)
from vstream.write.shard import RECEIPT, TAR

_JOURNAL = f"{WORK_FOLDER}/journal.json"
_LOCK = "lock"
_SPILLS = "spills"


class Output:
    def __init__(self, out: str, storage_options: Mapping[str, Any]) -> None:
        self.folder: Folder
        if scheme(out):
            from shard_tools.pack.remote import RemoteFolder
            from vstream.base.machine import user_cache_folder

            self.folder = RemoteFolder(out, storage_options)
            name = xxhash.xxh3_64_hexdigest(out.rstrip("/").encode())
            self.scratch = user_cache_folder().absolute() / "pack" / name
        else:
            path = local_path(out)
            if path.exists() and not path.is_dir():
                raise ValueError(f"OUT must be a folder, and {out} is a file. SOURCE comes first.")
            self.folder = LocalFolder(path.resolve())
            self.scratch = self.folder.path / WORK_FOLDER
        self.spills = self.scratch / _SPILLS

    @contextmanager
    def locked(self) -> Iterator[None]:
        self.scratch.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.scratch / _LOCK)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            raise StorageError(
                f"another vstream-pack is writing {self.folder}. Wait for it, or name another "
                "folder. To share one job between machines, use --part."
            ) from None
        try:
            LocalFolder(self.scratch).remove(_SPILLS)
            yield
        finally:
            # Whoever locks next makes a new file, so this is safe only with nothing else left.
            with suppress(OSError):
                self.spills.rmdir()
            with suppress(OSError):
                if [path.name for path in self.scratch.iterdir()] == [_LOCK]:
                    (self.scratch / _LOCK).unlink()
                    self.scratch.rmdir()
            lock.release()

    def existing(self, running: Running) -> Manifest | None:
        """The dataset that is there, if the user has allowed changing it."""
        manifest = read_manifest(self.folder)
        if manifest and not (running.append or running.overwrite):
            raise FileExistsError(
                f"{self.folder} already holds a dataset of {manifest.samples:,} samples. "
                "Pass --append or --overwrite, or name another folder."
            )
        if not manifest and not running.overwrite and (names := foreign_files(self.folder)):
            raise FileExistsError(
                f"{self.folder} holds {names[0]}, which packing would replace. "
                "Pass --overwrite, or name another folder."
            )
        return manifest

    def rows_used(self, base: Manifest) -> int:
        """The first row number that is free, counting rejected rows too."""
        with self.folder.open(base.index) as file:
            rows = pq.ParquetFile(file).read(["row"])["row"].to_numpy()
        return max(int(rows.max(initial=-1)) + 1, int(base.info.get("input_rows", 0)))

    def finished(self, run: str, sweep: bool) -> set[str]:
        """The stems of the shards that are complete. `sweep` removes what dead runs half wrote."""
        sizes = self.folder.sizes(run)
        for name in sizes:
            if sweep and name.endswith(PARTIAL):
                self.folder.remove(f"{run}/{name}")
        stems = [f"{run}/{name.removesuffix(RECEIPT)}" for name in sizes if name.endswith(RECEIPT)]
        done = set()
        for stem in stems:
            with suppress(ValueError, OSError):  # cut short by a power failure: made again
                if read_receipt(self.folder, stem).size == sizes.get(Path(stem).name + TAR):
                    done.add(stem)
        return done

    def commit(
        self,
        identity: str,
        run: str,
        stems: Sequence[str],
        info: dict[str, Any],
        old: Manifest | None,
        append: bool,
    ) -> Summary:
        """Make a dataset of the shards at `stems`, unless they hold no sample."""
        summary, kinds, rejections = Summary(), ColumnKinds(), []
        for stem in stems:
            receipt = read_receipt(self.folder, stem)
            summary.add(receipt.rows.num_rows, receipt.size, receipt.notes)
            kinds.merge(receipt.kinds)
            rejections += [(row["row"], _json_line(row)) for row in receipt.notes["rejected"]]
        summary.mixed_columns = kinds.mixed()
        rejected = b"".join(line for _, line in sorted(rejections))
        if append and old:
            rejected = (self.folder.read(REJECTED_NAME) or b"") + rejected
        if rejected:
            write_file(self.folder, f"{run}/{REJECTED_NAME}", rejected)
        summary.rejections_saved = bool(summary.samples) or not old
        if not summary.samples:
            if rejected and not old:
                self.folder.copy([(f"{run}/{REJECTED_NAME}", REJECTED_NAME)])
            self.folder.remove(run)
            return summary
        drafted = draft(self.folder, stems, f"{run}/{INDEX_NAME}", info, old if append else None)
        kept = {shard.path for shard in drafted.shards}
        made = {shard_name(n) for n, shard in enumerate(drafted.shards) if run in shard.path}
        if clashes := sorted(kept & made):
            raise StorageError(f"cannot append to {self.folder}: the name {clashes[0]} is taken")
        if read_manifest(self.folder) != old or self.is_committing():
            raise StorageError(f"another packer changed {self.folder} during this run")
        replaced = {shard.path for shard in old.shards} - kept - made if old else set()
        journal = {
            "identity": identity,
            "manifest": drafted.to_bytes().decode(),
            "extras": [(f"{run}/{REJECTED_NAME}", REJECTED_NAME)] if rejected else [],
            "obsolete": sorted(filter(SHARD_NAME.fullmatch, replaced))
            + ([] if rejected else [REJECTED_NAME]),
            "summary": asdict(summary),
        }
        write_file(self.folder, _JOURNAL, json.dumps(journal).encode())
        self.complete()
        self.clean()
        return summary

    def is_committing(self) -> bool:
        return self.folder.read(_JOURNAL) is not None

    def complete(self) -> tuple[str, Summary] | None:
        """Carry out the journal, if there is one, and say which plan it came from."""
        data = self.folder.read(_JOURNAL)
        if data is None:
            return None
        journal = json.loads(data)
        drafted = Manifest.from_bytes(journal["manifest"].encode(), _JOURNAL)
        # The draft's index is removed last, and shows whether anything is left to do.
        if INDEX_NAME in self.folder.sizes(drafted.index.rpartition("/")[0]):
            publish(self.folder, drafted, journal["extras"])
            for name in journal["obsolete"]:
                self.folder.remove(name)
            self.folder.remove(drafted.index)
        return journal["identity"], Summary(**journal["summary"])

    def forget_journal(self) -> None:
        self.folder.remove(_JOURNAL)

    def clean(self) -> None:
        """Remove the work. The journal goes last, so that a repeated --append is still known."""
        for path in self.scratch.iterdir():
            if path.name not in (_LOCK, Path(_JOURNAL).name):
                LocalFolder(self.scratch).remove(path.name)
        self.folder.remove(_JOURNAL if isinstance(self.folder, LocalFolder) else WORK_FOLDER)


def _json_line(value: dict[str, Any]) -> bytes:
    return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"
