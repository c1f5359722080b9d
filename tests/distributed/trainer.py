"""A small DDP job for the tests: trainer.py SHARDS FOLDER MODE."""

import json
import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import xxhash

import vstream

KILLED_AT, SAVED_AT = 5, 3


def build(shards, seed=0):
    dataset = (
        vstream.Dataset(shards).shuffle(seed=seed).bucket(size=128, frames=3, fit="random-crop")
    )
    return dataset.decode().map(add_noise)


def add_noise(sample):
    return sample | {"noise": torch.randn(4)}


def train(shards, folder, mode):
    """`mode` "first" is killed two steps after its checkpoint; "second" goes on from there."""
    rank, world_size = dist.get_rank(), dist.get_world_size()
    loader = vstream.WebLoader(
        build(shards).batch(6 // world_size), num_workers=1, dtype=torch.float32
    )
    model = torch.nn.Conv2d(3, 3, 1)
    state = {"model": model, "loader": loader}
    if mode == "second":
        dcp.load(state, checkpoint_id=folder / "checkpoint")
    parallel = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with (folder / f"{mode}-{rank}.jsonl").open("w", buffering=1) as log:
        for step, batch in enumerate(loader, 1):
            frames = batch["pixel_values"].flatten(0, 1)
            (parallel(frames) - frames).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            real = [
                k for k, pad in zip(batch["__key__"], batch["is_padding"], strict=True) if not pad
            ]
            print(json.dumps([list(batch["pixel_values"].shape[1:]), real]), file=log)
            if mode == "first" and step == SAVED_AT:
                dcp.save(state, checkpoint_id=folder / "checkpoint")
            if mode == "first" and step == KILLED_AT:
                dist.barrier()
                os.kill(os.getpid(), signal.SIGKILL)


def sequence_parallel(shards, folder):
    """Ranks 0 and 1 share a data-parallel place, as do 2 and 3."""
    rank = dist.get_rank()
    groups = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])]
    dataset = build(shards).batch(3).split(group=groups[rank % 2])
    if rank == 0:  # a loader that the other ranks do not make
        next(iter(vstream.WebLoader(build(shards, 9).split(rank=0, world_size=1), num_workers=0)))
    digests = [
        xxhash.xxh3_64_hexdigest(
            batch["pixel_values"].numpy().tobytes() + batch["noise"].numpy().tobytes()
        )
        for batch in vstream.WebLoader(dataset, num_workers=rank % 2)
    ]
    half_loaded = vstream.WebLoader(vstream.Dataset(shards))
    if rank == 0:
        half_loaded.load_state_dict(half_loaded.state_dict())
    batches = iter(half_loaded)
    next(batches)
    dist.barrier()  # as a training step would
    mistakes = [
        lambda: next(iter(vstream.WebLoader(build(shards, seed=rank), num_workers=0))),
        lambda: build(shards, seed=rank).set_epoch(0),
        lambda: next(batches),
    ]
    (folder / f"{rank}.json").write_text(json.dumps([digests, " ".join(map(refusal, mistakes))]))
    dist.barrier()


def refusal(mistake):
    try:
        mistake()
    except vstream.StateError as error:
        return str(error)
    return ""


if __name__ == "__main__":
    dist.init_process_group("gloo")
    if sys.argv[3] == "sequence-parallel":
        sequence_parallel(sys.argv[1], Path(sys.argv[2]))
    else:
        train(sys.argv[1], Path(sys.argv[2]), sys.argv[3])
    dist.destroy_process_group()
