"""What the loader will do with a dataset, worked out by the loader's own code from the index."""

from collections.abc import Iterator
from itertools import islice, pairwise
from typing import Any

import numpy as np

from vstream import WebLoader
from vstream.base.arrays import Ints
from vstream.dataset.spec import Spec
from vstream.plan import report
from vstream.plan.buckets import Bucket
from vstream.read.stream import windows

# A rank with more samples than this has only the first windows of each bucket laid out.
_EXACT_SAMPLES = 20_000
_SAMPLED_WINDOWS = 2


def stored_sizes(spec: Spec) -> Iterator[tuple[int, Ints, Ints]]:
    """The stored heights and widths of each queue's images or videos, a chunk at a time."""
    queues = spec.layout.queues
    pictures = [n for n, q in enumerate(queues) if q.bucket.data_type in ("image", "video")]
    for part, chunk, _ in spec.catalog.scan() if pictures else ():
        first = int(spec.catalog.part_bounds[part]) + chunk.start
        heights, widths = chunk["height"], chunk["width"]
        for number in pictures:
            rows = queues[number].rows
            start, stop = np.searchsorted(rows, np.array([first, first + chunk.rows], rows.dtype))
            if stop > start:
                yield number, heights[rows[start:stop] - first], widths[rows[start:stop] - first]


def epoch(spec: Spec) -> dict[str, Any]:
    """Each bucket's figures, summed over the ranks, and their totals."""
    plan = spec.plan()
    figures = report.figures(plan)
    lost, upscaled = np.zeros(len(figures)), np.zeros(len(figures), np.int64)
    for number, heights, widths in stored_sizes(spec):
        bucket = figures[number].bucket
        less, more = np.sort([bucket.height / heights, bucket.width / widths], axis=0)
        lost[number] += (1 - less / more).sum()
        upscaled[number] += ((less if spec.chain.fit == "pad" else more) > 1).sum()
    buckets = [
        {
            **each._asdict(),
            "bucket": str(each.bucket),
            "crop_loss": float(lost[number]) / each.samples,
            "upscaled": int(upscaled[number]) / each.samples,
        }
        for number, each in enumerate(figures)
    ]
    resized = max(1, sum(f.samples for f in figures if f.bucket.data_type in ("image", "video")))
    return {
        **{
            name: sum(getattr(each, name) for each in figures)
            for name in ("samples", "steps", "padding", "dropped")
        },
        "crop_loss": float(lost.sum()) / resized,
        "upscaled": int(upscaled.sum()) / resized,
        "buckets": buckets,
        "left_out": report.left_out(plan),
    }


def rank(loader: WebLoader) -> dict[str, Any]:
    """The reads of this loader's first epoch, and the memory that its data takes at most."""
    spec, settings = loader.dataset._spec, loader._settings
    plan = spec.plan()
    start = plan.start(0)
    own = [len(plan.own_slots(start, queue)) for queue in range(len(plan.counts))]
    limit = None if sum(own) <= _EXACT_SAMPLES else _SAMPLED_WINDOWS
    first = next(queue for queue in plan.schedule(start) if own[queue])
    reads = read = used = 0.0
    held, largest_batch, is_estimate = 0, 0, False
    for queue in np.flatnonzero(own).tolist():
        head_start = spec.catalog.is_remote and queue == first
        source = windows(
            spec.catalog, plan, start, queue, spec.only, settings.read_ahead, head_start=head_start
        )
        items, counts, sizes, wanted = zip(
            *(
                (w.items, len(w.reads.sizes), int(w.reads.sizes.sum()), w.byte_bounds[-1])
                for w in islice(source, limit and limit + head_start)
            ),
            strict=True,
        )
        scale = own[queue] / sum(items)
        is_estimate |= scale != 1
        reads += sum(counts) * scale
        read += sum(sizes) * scale
        used += sum(wanted) * scale
        held += max(a + b for a, b in pairwise([0, *sizes]))  # one in use, and one read ahead
        sample = _decoded_bytes(plan.layout.queues[queue].bucket) or sum(wanted) // sum(items)
        largest_batch = max(largest_batch, sample * plan.batch_sizes[queue])
    # Beside those in the making, one batch is being handed over and one is with the trainer.
    making = max(1, settings.workers * settings.prefetch_factor) * largest_batch
    return {
        "reads": round(reads),
        "bytes_read": round(read),
        "bytes_used": round(used),
        "mean_read_bytes": round(read) // max(1, round(reads)),
        "reads_are_estimated": is_estimate,
        "read_ahead_bytes": held,
        "batch_bytes": min(making, settings.prefetch_bytes) + 2 * largest_batch,
    }


def _decoded_bytes(bucket: Bucket) -> int:
    """Of a sample's main pixels; 0 for the types that stay as large as they are stored."""
    is_pixels = bucket.data_type in ("image", "video")
    return 3 * bucket.frames * bucket.height * bucket.width if is_pixels else 0
