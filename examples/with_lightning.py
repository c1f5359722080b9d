"""Checkpoint and resume under Lightning: python examples/with_lightning.py SHARDS RUN_FOLDER"""

import sys
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import vstream
from vstream.lightning import DataModule


class Denoiser(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Conv2d(3, 3, 3, padding=1)

    def training_step(self, batch):
        frames = batch["pixel_values"].flatten(0, 1)
        return torch.nn.functional.mse_loss(self.net(frames + torch.randn_like(frames)), frames)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def main(shards, folder):
    dataset = vstream.Dataset(shards).shuffle(seed=0).bucket(size=32, frames=5).decode().batch(4)
    data = DataModule(dataset, num_workers=2, dtype=torch.float32)
    checkpoints = ModelCheckpoint(folder, every_n_train_steps=5, save_last=True)
    trainer = lightning.Trainer(max_epochs=2, callbacks=[checkpoints], logger=False)
    last = Path(folder, "last.ckpt")
    trainer.fit(Denoiser(), data, ckpt_path=last if last.exists() else None)
    return trainer.global_step


if __name__ == "__main__":
    main(*sys.argv[1:])
