"""From a folder of real clips and photos to batches, where those files are at hand."""

import io
import shutil
import subprocess
import sys
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

import vstream
from tests.loader.batches import keys

DATA = Path(__file__).parents[3] / "shared/data"


def plain_decode(data, indices):
    with av.open(io.BytesIO(data)) as container:
        for number, frame in zip(range(indices[-1] + 1), container.decode(video=0), strict=False):
            if number in indices:
                yield frame.to_image()


@pytest.mark.skipif(not DATA.is_dir(), reason="needs the real files")
def test_real_files_pack_and_stream(tmp_path):
    (source := tmp_path / "media").mkdir()
    for path in [*DATA.glob("clips/*"), *DATA.glob("photos/*")]:
        shutil.copyfile(path, source / path.name)
        (source / path.name).with_suffix(".txt").write_text(path.stem)
    pack = [sys.executable, "-m", "shard_tools", "pack", source, tmp_path / "shards"]
    subprocess.run([*pack, "--shard-size=8MB", "--strict"], check=True)
    dataset = (
        vstream.Dataset(tmp_path / "shards")
        .shuffle()
        .bucket(size=256, frames=4, stride=3, span=(0, 0.4))
    )
    with vstream.WebLoader(dataset.decode().batch(2), num_workers=2) as loader:
        batches = list(loader)
    assert len(keys(batches)) == len(set(keys(batches))) == 25
    for batch in batches:
        for row, clip in enumerate(batch["pixel_values"]):
            path = source / batch["source_path"][row]
            assert batch["text"][row] == path.stem
            frames = (
                [Image.open(path).convert("RGB")]
                if len(clip) == 1
                else plain_decode(path.read_bytes(), batch["frame_indices"][row].tolist())
            )
            for ours, frame in zip(clip, frames, strict=True):
                box = np.minimum(batch["crop_box"][row].numpy(), frame.size * 2).tolist()
                expected = frame.resize(ours.shape[:0:-1], Image.Resampling.BILINEAR, box)
                error = np.abs(ours.permute(1, 2, 0).numpy() - np.asarray(expected, int)).mean()
                assert error < 2, path.name
