"""One run of the packer, from SOURCE to a dataset."""

import json
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from typing import Any

import xxhash

from shard_tools.pack.jobs import Job, run_locally
from shard_tools.pack.options import Packing, Reading, Running
from shard_tools.pack.output import Output
from shard_tools.pack.plan import Plan
from shard_tools.pack.ray_cluster import run_on_ray
from shard_tools.pack.rows import Row
from shard_tools.pack.sources.detect import open_source
from shard_tools.pack.summary import Summary
from shard_tools.pack.workers import Workers
from shard_tools.terminal import count, progress, say
from vstream.errors import FormatError, StorageError, VstreamError
from vstream.format.manifest import WORK_FOLDER, Manifest


def pack(
    source: str,
    output: Output,
    reading: Reading,
    packing: Packing,
    running: Running,
    workers: Workers | None,
) -> Summary | None:
    """Pack on `workers`, or with None on Ray. One part of a larger run returns no summary."""
    if not output.is_committing():
        output.existing(running)
    found = open_source(source, reading, output.scratch)
    output.scratch.mkdir(parents=True, exist_ok=True)
    # Parts write only shards, which are the same whoever writes them, and so need no lock.
    with (
        nullcontext() if running.part else output.locked(),
        tempfile.TemporaryFile(dir=output.scratch) as spool,
    ):
        if running.part and output.is_committing():
            raise StorageError(f"{output.folder} is being finished. Run the --finish step again.")
        earlier = output.complete()
        with progress("Listing") as advance:
            plan = Plan(_counted(found.rows, advance), packing, spool)
        if earlier and earlier[0] == plan.identity:
            output.clean()
            return earlier[1]
        if earlier:
            output.forget_journal()
        if not plan.rows:
            raise FormatError(f"found nothing to pack in {found.name}")
        old = output.existing(running)
        base = old if running.append else None
        first_row = output.rows_used(base) if base else 0
        info = _info(found.info, packing, base) | {"input_rows": first_row + plan.rows}
        run = f"{WORK_FOLDER}/{xxhash.xxh3_64_hexdigest(f'{plan.identity} {first_row}'.encode())}"
        stems = [f"{run}/{shard}" for shard in range(plan.shards)]

        done = output.finished(run, sweep=not running.part)
        part, parts = running.part or (0, 1)
        left = [shard for shard in range(part, plan.shards, parts) if stems[shard] not in done]
        if left and running.finish:
            raise VstreamError(
                f"{len(left):,} of {count(plan.shards, 'shard')} are not packed, the first being "
                f"number {left[0]} (part I of N packs the numbers I, I+N, ...). Run that part with "
                "the same input and options, or leave out --finish to pack the rest here."
            )
        if done and not running.part and not running.finish:
            say(f"Continuing: {len(done):,} of {count(plan.shards, 'shard')} are packed already.")

        def job(shard: int) -> Job:
            rows = plan.read(shard, first_row), plan.sizes(shard)
            return Job(*rows, packing, running.timeout, output.folder, stems[shard], output.spills)

        try:
            with progress("Packing", sum(len(plan.sizes(shard)) for shard in left)) as advance:
                if workers:
                    run_locally(map(job, left), workers, advance)
                elif left:
                    run_on_ray(map(job, left), advance)
            if not running.part:
                return output.commit(plan.identity, run, stems, info, old, running.append)
        except (OSError, VstreamError) as error:
            error.add_note("Finished shards are kept. The same command continues from here.")
            raise
    say(f"Part {part}/{parts} is packed. After all parts, run the same command with --finish.")
    return None


def _counted(rows: Iterable[Row], advance: Callable[[float], None]) -> Iterator[Row]:
    for number, row in enumerate(rows, 1):
        if number % 1000 == 0:
            advance(1000)
        yield row


def _info(found: dict[str, Any], packing: Packing, base: Manifest | None) -> dict[str, Any]:
    """What the manifest says of the whole dataset, which must stay true when appending."""
    info = found | ({} if packing.transcode is None else {"transcode": packing.transcode})
    if base is None:
        return info
    if base.info.get("transcode") != info.get("transcode"):
        had = json.dumps(base.info["transcode"]) if "transcode" in base.info else "none"
        raise ValueError(f"--append needs the dataset's own transcode settings, which are: {had}")
    if "classes" in info and base.info.get("classes", info["classes"]) != info["classes"]:
        raise ValueError(
            "--append needs the dataset's own class folders, or labels would change their meaning. "
            "Add the missing ones as empty folders, or pack into another folder."
        )
    return base.info | info
