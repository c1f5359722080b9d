"""Samples of several megabytes are read ahead from a disk, and on demand from the page cache."""

import os
import shutil

import pytest
import torch

import vstream
from tests.loader.batches import same
from vstream import WebLoader

COUNT = 12


def latent(n):
    return torch.rand(4, 9, 128, 128, generator=torch.Generator().manual_seed(n))


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    folder = tmp_path_factory.mktemp("large")
    with vstream.ShardWriter(folder) as writer:
        for n in range(COUNT):
            spare = {"spare": torch.ones(25_000 * n)}
            members = {"safetensors": {"latent": latent(n)}, "spare.safetensors": spare}
            writer.write(members, text=f"caption {n}", meta={"n": n})
    return folder


@pytest.fixture(params=[True, False], ids=["in memory", "on disk"])
def in_memory(request, monkeypatch):
    """The answer to a read that must not wait, whatever the file system under the test."""
    read = os.preadv

    def preadv(file, buffers, offset, flags=0):
        if flags and not request.param:
            raise BlockingIOError
        return read(file, buffers, offset)

    monkeypatch.setattr(os, "RWF_NOWAIT", 8, raising=False)
    monkeypatch.setattr(os, "preadv", preadv)
    return request.param


@pytest.mark.parametrize("only", [None, ["safetensors"]])
def test_they_arrive_whole(large, in_memory, only):
    dataset = vstream.Dataset(large).shuffle().bucket().decode(only=only).batch(5)
    with WebLoader(dataset, num_workers=2) as loader:
        batches = list(loader)
    for batch in batches:
        numbers = [meta["n"] for meta in batch["meta"]]
        assert torch.equal(batch["latent"], torch.stack([latent(n) for n in numbers]))
        assert batch["text"] == [f"caption {n}" for n in numbers]
    assert same(batches, list(dataset))
    if not only:
        assert (loader.stats()["reads"] >= COUNT) == in_memory


def test_they_are_read_ahead_where_the_trainer_would_do_the_reading(large, in_memory):
    with WebLoader(vstream.Dataset(large).batch(4), num_workers=2) as loader:
        assert sum(len(batch["safetensors"]) for batch in loader) == COUNT
    assert loader.stats()["reads"] < COUNT


def test_damage_is_found(large, in_memory, tmp_path):
    [shard] = shutil.copytree(large, tmp_path / "copy").glob("*.tar")
    with shard.open("r+b") as file:
        file.seek(1_000_000)
        file.write(b"damage")
    loader = WebLoader(vstream.Dataset(shard.parent).bucket().decode().batch(4), num_workers=2)
    with pytest.raises(vstream.StorageError, match=r"sample '0+' of .* do not match"):
        list(loader)
