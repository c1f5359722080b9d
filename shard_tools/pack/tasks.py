"""The two tasks that run in a worker process: examine some rows, and write a shard."""

import math
import pickle
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from shard_tools.pack.examine import Sample, examine
from shard_tools.pack.options import Packing
from shard_tools.pack.rows import File, Row
from shard_tools.pack.workers import time_limit
from vstream.errors import SampleError, StorageError
from vstream.write.folder import Folder, write_file
from vstream.write.sample import Facts, default_key
from vstream.write.shard import RECEIPT, TAR, ShardFile

# A larger member that we made waits on disk for its shard, not in memory.
_INLINE_BYTES = 4096
_FACT_KEYS = frozenset(Facts._fields) - {"tensors"}


class _Ready(NamedTuple):
    order: tuple[Any, ...]
    row: int
    source_path: str
    members: dict[str, bytes | File]
    facts: Facts


@dataclass
class _Findings:
    ready: list[_Ready]
    rejected: list[dict[str, Any]]
    counts: Counter[str]
    psnrs: list[float]


def examine_rows(
    rows: Sequence[tuple[int, bytes]], packing: Packing, spill: Path, timeout: float
) -> bytes:
    """Findings for `write_shard`, pickled so that the parent passes them on unread."""
    findings = _Findings([], [], Counter(), [])
    with ExitStack() as stack:
        spilled = None
        for number, encoded in rows:
            row = Row.decode(encoded)
            sample = _examine_in_time(row, packing, timeout)
            if isinstance(sample, str):
                findings.rejected.append(_rejection(number, row, sample))
                continue
            members: dict[str, bytes | File] = {**sample.members, **sample.originals}
            for name, data in members.items():
                if isinstance(data, bytes) and len(data) > _INLINE_BYTES:
                    spilled = spilled or stack.enter_context(spill.open("wb"))
                    members[name] = File(name, str(spill), spilled.tell(), len(data), 0)
                    spilled.write(data)
            order = tuple(_sort_key(name, sample, number) for name in packing.sort_by)
            findings.ready.append(_Ready(order, number, row.source_path, members, sample.facts))
            findings.counts.update((sample.facts.type, *sample.remarks))
            findings.counts["input bytes"] += sum(file.size for file in row.files)
            if sample.psnr is not None and math.isfinite(sample.psnr):
                findings.psnrs.append(sample.psnr)
    return pickle.dumps(findings)


def reject_row(number: int, encoded: bytes, reason: str) -> bytes:
    """The findings for a row that took its worker down."""
    rejected = [_rejection(number, Row.decode(encoded), reason)]
    return pickle.dumps(_Findings([], rejected, Counter(), []))


def _rejection(number: int, row: Row, reason: str) -> dict[str, Any]:
    return {"row": number, "where": row.where, "source_path": row.source_path, "reason": reason}


def _examine_in_time(row: Row, packing: Packing, timeout: float) -> Sample | str:
    try:
        with time_limit(timeout):
            return examine(row, packing)
    except SampleError as error:
        return str(error)
    except (OSError, ImportError):  # the machine's fault, not the file's
        raise
    except Exception as error:
        return f"reading it failed with {type(error).__name__}: {error}"


def _sort_key(name: str, sample: Sample, row: int) -> tuple[int, Any]:
    """A rank that keeps values of different kinds apart, and the value."""
    facts = sample.facts
    if name == "aspect":
        if facts.type == "tensor":
            return 0, facts.tensors[0][2]
        return 1, facts.width / (facts.height or 1)
    if name == "row":
        return 0, row
    value = getattr(facts, name) if name in _FACT_KEYS else sample.columns.get(name)
    if value is None:
        sample.remarks.add("unsorted")
        return 2, 0
    is_number = isinstance(value, int) or (isinstance(value, float) and not math.isnan(value))
    return (0, value) if is_number else (1, str(value))


def write_shard(examined: Sequence[bytes], folder: Folder, stem: str) -> None:
    parts: list[_Findings] = [pickle.loads(data) for data in examined]
    # The sort is stable, so equal samples keep their shuffled order.
    samples = sorted((ready for part in parts for ready in part.ready), key=lambda s: s.order)
    notes = {
        "rejected": [rejection for part in parts for rejection in part.rejected],
        "counts": sum((part.counts for part in parts), Counter()),
        "psnrs": [psnr for part in parts for psnr in part.psnrs],
    }
    with folder.create(stem + TAR) as file:
        shard = ShardFile(file)
        for sample in samples:
            members = {name: _read(data) for name, data in sample.members.items()}
            shard.add(
                default_key(sample.row), members, sample.facts, sample.row, sample.source_path
            )
        receipt = shard.finish(notes)
    write_file(folder, stem + RECEIPT, receipt.to_bytes())


def _read(source: bytes | File) -> bytes:
    if isinstance(source, bytes):
        return source
    data = source.read()
    if data is None:
        raise StorageError(f"{source.path} changed while it was being packed. Run the pack again.")
    return data
