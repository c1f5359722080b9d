"""Checkpoint and resume under Accelerate: accelerate launch with_accelerate.py SHARDS RUN_FOLDER"""

import sys
from pathlib import Path

import torch
from accelerate import Accelerator

import vstream


def main(shards, folder, stop_after=None):
    accelerator = Accelerator()
    dataset = vstream.Dataset(shards).shuffle(seed=0).bucket(size=32, frames=5).decode().batch(4)
    loader = vstream.WebLoader(
        dataset, num_workers=1, device=accelerator.device, dtype=torch.float32
    )
    model = torch.nn.Conv2d(3, 3, 3, padding=1)
    # `prepare` leaves the loader as it is: it is split by rank already.
    model, optimizer, loader = accelerator.prepare(
        model, torch.optim.Adam(model.parameters()), loader
    )
    accelerator.register_for_checkpointing(loader)
    if Path(folder).exists():
        accelerator.load_state(folder)  # and no skip_first_batches

    seen = []
    for step, batch in enumerate(loader, 1):
        frames = batch["pixel_values"].flatten(0, 1)
        noisy = frames + torch.randn_like(frames)
        accelerator.backward(torch.nn.functional.mse_loss(model(noisy), frames))
        optimizer.step()
        optimizer.zero_grad()
        seen += batch["__key__"]
        if step == stop_after:
            break
    accelerator.save_state(folder)
    return seen


if __name__ == "__main__":
    main(*sys.argv[1:])
