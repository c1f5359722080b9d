"""What streaming from object storage costs beside reading a local disk.

    python benchmarks/remote.py [--data DIR] [--protocol s3]

A server in a process of its own, on loopback, adds 50 ms to each request. For images and for
videos, whole decoded epochs are timed in turns from the folder and from the server, the wait for
the first batch included. Then 8 ranks read an epoch, and the server counts the bytes that it sends.
The targets are at least 0.90 of the local throughput, and at most 1.05 times the bytes used.
DIR holds `photos/` and `clips/`, which are repeated; without it, the media is drawn.
"""

import argparse
import itertools
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

import vstream

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.media import encode, picture
from tests.storage.server import Server

RANKS = 8
MAX_BYTES = 2 * 10**9
# Samples in the trial that sizes an epoch, the bucket options, and the batch size.
WORKLOADS = {
    "images": (192, {"size": 256}, 8),
    "videos": (24, {"size": 256, "frames": 16, "start": "first"}, 2),
}


def grainy(height, width, seed):
    noise = np.random.default_rng(seed).integers(-8, 9, (height, width, 1))
    return (picture(height, width, seed) + noise).clip(0, 255).astype(np.uint8)


def sources(kind, data, scratch):
    if data:
        return sorted((data / {"images": "photos", "videos": "clips"}[kind]).iterdir())
    paths = [scratch / f"{n}.{'jpg' if kind == 'images' else 'mp4'}" for n in range(3)]
    for path, (height, width) in zip(paths, [(720, 1280), (960, 960), (1280, 720)], strict=True):
        if kind == "images":
            Image.fromarray(grainy(height, width, 0)).save(path, quality=90)
        else:
            frames = (np.roll(grainy(height // 2, width // 2, 0), 3 * n, 1) for n in range(48))
            path.write_bytes(encode(frames))
    return paths


def pack(paths, count, out):
    """In the packer's order: each shard is a fair sample, sorted so that a shape lies together."""
    size = sum(path.stat().st_size for path in paths) * count // len(paths)
    shards = max(2, size // 200_000_000)
    chosen = list(itertools.islice(itertools.cycle(paths), count))
    with vstream.ShardWriter(out, shard_size=size // shards + 10**6) as writer:
        for shard in np.array_split(np.arange(count), shards):
            for path in sorted(chosen[n] for n in shard):
                writer.write({path.suffix[1:].lower(): path.read_bytes()}, text=path.stem)


def serve(root, latency, pipe):
    with Server(root, latency=latency) as server:
        pipe.send(server.url)
        while pipe.recv():
            pipe.send(server.sent)


def timed_epoch(loader):
    """Samples a second, and the seconds until the first batch."""
    began, samples, first = time.perf_counter(), 0, None
    for batch in loader:
        first = first or time.perf_counter() - began
        samples += len(batch["text"])
    return samples / (time.perf_counter() - began), first


def started_loader(dataset, buckets, batch):
    loader = vstream.WebLoader(dataset.shuffle().bucket(**buckets).decode().batch(batch))
    next(iter(loader))
    return loader


def epoch_samples(paths, workload, seconds, scratch):
    """How many samples make an epoch of about `seconds` on this machine."""
    trial, buckets, batch = workload
    pack(paths, trial, scratch)
    loader = started_loader(vstream.Dataset(scratch), buckets, batch)
    rate, _ = timed_epoch(loader)
    loader.close()
    most = MAX_BYTES / statistics.mean(path.stat().st_size for path in paths)
    return max(trial, int(min(rate * seconds, most)))


def compare_throughput(datasets, buckets, batch, rounds):
    loaders = [started_loader(dataset, buckets, batch) for dataset in datasets]
    results = [[timed_epoch(loader) for loader in loaders] for _ in range(rounds)]
    for loader in loaders:
        loader.close()
    ratios = sorted(remote[0] / local[0] for local, remote in results)
    (local, local_first), (remote, remote_first) = np.median(results, axis=0)
    print(
        f"  throughput {statistics.median(ratios):.3f} of local ({ratios[0]:.3f} to "
        f"{ratios[-1]:.3f}): {remote:.1f} beside {local:.1f} samples/s; "
        f"first batch {remote_first:.2f} beside {local_first:.2f} s"
    )


def compare_bytes(dataset, buckets, batch, sent):
    chain = dataset.shuffle().bucket(**buckets).batch(batch, tail="keep")
    before, used = sent(), 0
    for rank in range(RANKS):
        for samples in chain.split(rank=rank, world_size=RANKS):
            columns = [column for column in samples.values() if isinstance(column, list)]
            used += sum(len(v) for column in columns for v in column if isinstance(v, bytes))
    print(
        f"  {RANKS} ranks fetch {(sent() - before) / used:.3f} times the {used / 1e6:.0f} MB used"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--data", type=Path, metavar="DIR")
    parser.add_argument("--protocol", choices=("http", "s3"), default="s3")
    parser.add_argument("--latency", type=float, default=0.05, help="seconds a request")
    parser.add_argument("--seconds", type=float, default=6.0, help="of each epoch")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        os.environ.update(VSTREAM_CACHE=str(scratch / "cache"), AWS_EC2_METADATA_DISABLED="true")
        ours, theirs = multiprocessing.Pipe()
        server = multiprocessing.Process(
            target=serve, args=(scratch, arguments.latency, theirs), daemon=True
        )
        server.start()
        endpoint = ours.recv()
        root, options = endpoint + "/", None
        if arguments.protocol == "s3":
            root, options = "s3://", {"endpoint_url": endpoint, "key": "none", "secret": "none"}

        def sent():
            ours.send(True)
            return ours.recv()

        for kind, workload in WORKLOADS.items():
            paths, (_, buckets, batch) = sources(kind, arguments.data, scratch), workload
            count = epoch_samples(paths, workload, arguments.seconds, scratch / f"{kind}-trial")
            pack(paths, count, scratch / kind)
            print(f"{count} {kind} over {arguments.protocol}, {arguments.latency:g} s a request")
            remote = vstream.Dataset(root + kind, storage_options=options)
            compare_bytes(remote, buckets, batch, sent)
            local = vstream.Dataset(scratch / kind)
            compare_throughput([local, remote], buckets, batch, arguments.rounds)
        ours.send(False)
        server.join()


if __name__ == "__main__":
    main()
