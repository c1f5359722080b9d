"""torch.distributed.checkpoint: torchrun with_distributed_checkpoint.py SHARDS RUN_FOLDER"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import vstream


def main(shards, folder, stop_after=None):
    dataset = vstream.Dataset(shards).shuffle(seed=0).bucket(size=32, frames=5).decode().batch(4)
    loader = vstream.WebLoader(dataset, num_workers=1, dtype=torch.float32)
    model = torch.nn.Conv2d(3, 3, 3, padding=1)
    trained = torch.nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    # The loader's state is the same on all ranks, so it loads on any number of them.
    state = {"model": model, "loader": loader}
    if Path(folder).exists():
        dcp.load(state, checkpoint_id=folder)

    seen = []
    for step, batch in enumerate(loader, 1):
        frames = batch["pixel_values"].flatten(0, 1)
        torch.nn.functional.mse_loss(trained(frames + torch.randn_like(frames)), frames).backward()
        optimizer.step()
        optimizer.zero_grad()
        seen += batch["__key__"]
        if step == stop_after:
            break
    dcp.save(state, checkpoint_id=folder)
    return seen


if __name__ == "__main__":
    dist.init_process_group("gloo")
    main(*sys.argv[1:])
    dist.destroy_process_group()
