import io
import math
import shutil
from pathlib import Path

import fsspec
import numpy as np
import pytest
import torch
from PIL import Image

import vstream
from tests.media import make_image
from tests.recipes import layouts
from tests.recipes.batches import layout, plain, run, slots
from tests.transforms.samples import assert_shares
from vstream import recipes


def number(sample):
    return int(Path(sample["source_path"]).stem)


def cropped(n):
    """The crop to 16 pixels of sample n, with its steps worked out by hand."""
    source, halved, resized, (top, left) = [
        ((70, 101), [(35, 50), (17, 25)], (16, 24), (0, 4)),
        ((50, 33), [(25, 16)], (25, 16), (4, 0)),
        ((16, 16), [], (16, 16), (0, 0)),
        ((10, 12), [], (16, 19), (0, 1)),
    ][n % 4]
    image = Image.open(io.BytesIO(make_image(*source, seed=n)))
    for size in halved:
        image = image.resize(size[::-1], Image.Resampling.BOX)
    pixels = np.array(image.resize(resized[::-1], Image.Resampling.BICUBIC))
    return torch.tensor(pixels[top : top + 16, left : left + 16]).permute(2, 0, 1) / 127.5 - 1


def test_pixel_batches(imagenet):
    batches = run(recipes.dit_imagenet(imagenet, batch_size=5, image_size=16), epochs=15)
    assert len(batches) == 15 * 4
    want = {
        "input": ((5, 3, 16, 16), torch.float32),
        "label": ((5,), torch.int32),
        "timestep": ((5,), torch.int32),
        "diffusion_noise": ((5, 4, 2, 2), torch.float32),
        "vae_noise": ((5, 4, 2, 2), torch.float32),
    }
    assert layout(batches[0], *want) == want
    found, crops, flipped = slots(batches), [cropped(n) for n in range(24)], []
    for sample in found:
        assert sample["source_path"].startswith("train/")
        assert sample["label"] in (number(sample) % 3, 3)
        crop = crops[number(sample)]
        flipped.append(torch.allclose(sample["input"], crop.flip(-1), atol=1e-6))
        assert flipped[-1] or torch.allclose(sample["input"], crop, atol=1e-6)
    assert_shares(flipped, {True: 0.5, False: 0.5})
    assert_shares([int(sample["label"]) == 3 for sample in found], {True: 0.1, False: 0.9})
    assert_shares(
        [int(sample["timestep"]) // 250 for sample in found], dict.fromkeys(range(4), 0.25)
    )
    noises = [torch.cat([b[key] for b in batches]).flatten() for key in list(want)[-2:]]
    torch.testing.assert_close(torch.stack(noises).cov(), torch.eye(2), atol=0.07, rtol=0)


@pytest.mark.parametrize("exact_resize", [True, False])
def test_validation_is_whole_unflipped_and_keeps_its_labels(imagenet, exact_resize):
    options = {"image_size": 16, "label_dropout_rate": 1, "exact_resize": exact_resize}
    dataset = recipes.dit_imagenet(imagenet, batch_size=2, split="val", dtype=torch.half, **options)
    batches = run(dataset)
    assert plain(run(dataset, epochs=2)) == plain(batches * 2)
    assert sorted(map(number, slots(batches))) == list(range(5))
    for sample in slots(batches):
        assert sample["label"] == number(sample) % 3
        assert {sample[key].dtype for key in ("input", "diffusion_noise", "vae_noise")} == {
            torch.half
        }
        error = (sample["input"] - cropped(number(sample))).abs().mean()
        assert error < (0.001 if exact_resize else 0.08)


def test_latents_are_resampled_at_every_read(imagenet_latents):
    options = {"image_size": 64, "num_classes": 1000, "label_dropout_rate": 0.5}
    batches = run(recipes.dit_imagenet(imagenet_latents, batch_size=24, **options), epochs=4)
    assert layout(batches[0], "input") == {"input": ((24, 4, 8, 8), torch.float32)}
    assert "vae_noise" not in batches[0]
    found = slots(batches)
    assert {int(s["label"]) for s in found if number(s) % 3 == 1} == {1, 1000}
    spread = torch.stack([s["input"] / 0.18215 - (number(s) + 1) for s in found])
    assert spread[:, 0].abs().max() < 1e-4
    assert spread[:, 1:].std((0, 2, 3)).tolist() == pytest.approx([1, math.e, math.e**10], rel=0.05)
    assert len(spread[:, 3, 0, 0].unique()) == len(found)
    noise = torch.stack([sample["diffusion_noise"] for sample in found])
    assert abs((noise[:, 1] * spread[:, 1]).mean()) < 0.05


def test_roots_share_an_epoch_as_long_as_the_largest(imagenet_latents, tmp_path):
    mirrored = layouts.imagenet_latents(tmp_path / "mirrored", count=6, sign=-1)
    roots = [imagenet_latents, mirrored]
    batches = run(recipes.dit_imagenet(roots, batch_size=24, image_size=64), epochs=2)
    assert [int((batch["input"][:, 0, 0, 0] > 0).sum()) for batch in batches] == [12, 12]
    assert len({number(s) for s in slots(batches) if s["input"][0, 0, 0] > 0}) == 24


def test_cache_dir_keeps_the_shards(imagenet, tmp_path):
    copy = shutil.copytree(imagenet, tmp_path / "copy")
    url, memory = f"memory://{tmp_path.name}", fsspec.filesystem("memory")
    memory.put(str(copy), url, recursive=True)
    dataset = recipes.dit_imagenet(url, batch_size=4, image_size=16, cache_dir=tmp_path / "cache")
    first = run(dataset)
    memory.rm(memory.glob(f"{url}/*.tar"))
    assert plain(run(dataset)) == plain(first)
    memory.rm(url, recursive=True)


def test_checks(imagenet, imagenet_latents, t2v):
    both = vstream.Dataset([imagenet, imagenet_latents])
    for source, options, message in [
        (imagenet, {"split": "test"}, "split must be one of 'train', 'val'"),
        (t2v, {}, "no split 'train'"),
        (t2v, {"split": None}, "no labels"),
        (imagenet, {"num_classes": 2}, "labels reach 2"),
        (imagenet, {"dtype": torch.int32}, "float type"),
        (imagenet_latents, {}, r"latents of size \(8, 8\), and latent_size is \(32, 32\)"),
        (both, {}, "either images or latents"),
        ([imagenet, t2v], {}, "different class folders"),
        (vstream.Dataset(imagenet), {"cache_dir": "cache"}, "give it the cache_dir"),
    ]:
        with pytest.raises(ValueError, match=message):
            recipes.dit_imagenet(source, batch_size=1, **options)


def test_npy_latents_without_splits(tmp_path):
    for label, name in enumerate("ab"):
        (folder := tmp_path / "in" / name).mkdir(parents=True)
        np.save(folder / "0.npy", np.array([label, -30.0]).reshape(2, 1, 1))
    options = {"split": None, "image_size": 8, "latent_channels": 1, "label_dropout_rate": 0}
    [batch] = run(recipes.dit_imagenet(layouts.packed(tmp_path / "in"), batch_size=2, **options))
    assert sorted(batch["label"].tolist()) == [0, 1]
    assert torch.allclose(batch["input"].flatten(), 0.18215 * batch["label"], atol=1e-5)
