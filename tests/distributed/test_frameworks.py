import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import vstream
from examples import with_accelerate, with_distributed_checkpoint, with_lightning
from tests.loader.batches import keys
from vstream.lightning import DataModule

pytestmark = pytest.mark.filterwarnings("error:The last loop")
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}


class Recorder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.batches, self.validated = [], []

    def training_step(self, batch):
        self.batches.append((self.current_epoch, keys([batch])))
        return self.weight.square()

    def validation_step(self, batch):
        self.validated += keys([batch])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def fit(media, size=6, resume=None, save_to=None, every=1, validation=None, **options):
    """An epoch has 7 batches of 6."""
    model, saver = (
        Recorder(),
        ModelCheckpoint(save_to, "{step}", save_top_k=-1, every_n_train_steps=every),
    )
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=3,
        callbacks=[saver] if save_to else [],
        enable_checkpointing=bool(save_to),
        **QUIET | options,
    )
    train = vstream.Dataset(media).shuffle().batch(size)
    trainer.fit(model, DataModule(train, validation), ckpt_path=resume)
    if save_to:
        trainer.save_checkpoint(save_to / "after.ckpt")
    return model


def test_lightning_resumes_at_any_step(media, tmp_path):
    whole = fit(media, save_to=tmp_path).batches
    loader = vstream.WebLoader(vstream.Dataset(media).shuffle().batch(6))
    assert whole == [(epoch, keys([batch])) for epoch in range(3) for batch in loader]
    for step in (1, 6, 7, 8, 14, 17):
        assert fit(media, resume=tmp_path / f"step={step}.ckpt").batches == whole[step:], step


def test_lightning_resumes_from_the_end_of_an_epoch(media, tmp_path):
    whole = fit(media, save_to=tmp_path, every=None).batches
    assert fit(media, resume=tmp_path / "step=7.ckpt").batches == whole[7:]


@pytest.mark.parametrize("steps", [4, 7, 9])
def test_lightning_resumes_after_max_steps(media, tmp_path, steps):
    first = fit(media, save_to=tmp_path, max_steps=steps).batches
    assert first + fit(media, resume=tmp_path / "after.ckpt").batches == fit(media).batches


@pytest.mark.parametrize("size", [2, 15])
def test_lightning_resumes_with_another_batch_size(media, tmp_path, size):
    batches = fit(media, save_to=tmp_path).batches[:3]
    batches += fit(media, size, resume=tmp_path / "step=3.ckpt").batches
    for epoch in range(3):
        seen = [key for number, batch in batches if number == epoch for key in batch]
        assert sorted(seen) == [f"{n:09d}" for n in range(42)], epoch


def test_limit_train_batches_and_validation(media, tmp_path):
    whole = fit(media).batches
    validation = vstream.Dataset(media).subset(range(12, 22)).batch(4, tail="keep")
    limited = fit(media, save_to=tmp_path, limit_train_batches=3, validation=validation)
    assert limited.batches == whole[:3] + whole[7:10] + whole[14:17]
    assert limited.validated[8:] == keys(validation) * 3  # after the sanity check's two batches
    for step in (3, 4):
        resumed = fit(media, resume=tmp_path / f"step={step}.ckpt", limit_train_batches=3)
        assert resumed.batches == limited.batches[step:]


def test_the_lightning_example_trains(media, tmp_path):
    assert with_lightning.main(media, tmp_path) == with_lightning.main(media, tmp_path) >= 22


@pytest.mark.parametrize("example", [with_accelerate, with_distributed_checkpoint])
def test_an_example_goes_on_from_its_checkpoint(example, media, tmp_path):
    whole = example.main(media, tmp_path / "unbroken")
    assert example.main(media, tmp_path / "run", 4) + example.main(media, tmp_path / "run") == whole
    assert len(set(whole)) == 42
