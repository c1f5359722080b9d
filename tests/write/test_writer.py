import json
import subprocess
import sys
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import webdataset
from safetensors.torch import load

from tests.pack.helpers import JPEG, VIDEO, captions, contents, index, manifest
from vstream import SampleError, ShardWriter, StorageError
from vstream.write.shard import tar_header


@pytest.mark.parametrize("name", ["0.jpg", "z" * 100, "z" * 101, "猫.txt"])
@pytest.mark.parametrize("size", [0, 511, 2**32])
def test_headers_are_those_of_tarfile(name, size):
    entry = tarfile.TarInfo(name)
    entry.size = size
    assert tar_header(name, size) == entry.tobuf(tarfile.PAX_FORMAT, "utf-8")


def test_tar_and_webdataset_read_what_was_written(tmp_path):
    latent, long_key = torch.randn(4, 3, 6, 8).bfloat16().transpose(2, 3), "猫" * 60
    tensors = {"latent": latent, "steps": np.arange(3), "big": np.ones((1, 1, 1, 1, 1), "f2")}
    with ShardWriter(tmp_path, info={"vae": "mine"}) as writer:
        writer.write({"bin": b"\0", "mp4": VIDEO, "control.jpg": JPEG}, text="é", key=long_key)
        writer.write({"safetensors": tensors, "t5.safetensors": torch.ones(2)}, source_path="a/b")
        writer.write({}, text="only", meta={"score": np.float32(0.5)})
    shard = tmp_path / "shard-000000.tar"
    listing = subprocess.run(["tar", "tf", shard], capture_output=True, check=True)
    assert len(listing.stdout.splitlines()) == 11 and not listing.stderr
    clip, encoded, text = webdataset.WebDataset(str(shard), shardshuffle=False)
    assert (clip["__key__"], clip["mp4"], clip["txt"].decode()) == (long_key, VIDEO, "é")
    assert torch.equal(load(encoded["safetensors"])["latent"], latent)
    assert load(encoded["safetensors"])["steps"].tolist() == [0, 1, 2]
    assert list(load(encoded["t5.safetensors"])) == ["t5"]
    assert json.loads(text["json"]) == {"score": 0.5}
    names = ("type", "main", "frames", "height", "width")
    assert [tuple(row[name] for name in names) for row in index(tmp_path)] == [
        ("video", "mp4", 5, 32, 48),
        ("tensor", "safetensors", 3, 8, 6),
        ("text", "", 0, 0, 0),
    ]
    assert manifest(tmp_path)["info"] == {"vae": "mine"}


def test_columns_take_the_narrowest_type_over_all_shards(tmp_path):
    with ShardWriter(tmp_path, shard_size=1) as writer:
        writer.write({}, meta={"n": 1, "mixed": 1, "tags": [], "deep": {"a": 1}, "width": 2**70})
        writer.write({}, meta={"n": 2.5, "mixed": "x", "tags": ["a"], "nan": float("nan")})
    assert pq.read_schema(tmp_path / "index.parquet").field("meta").type["n"].type == pa.float64()
    assert [list(row["meta"].values()) for row in index(tmp_path)] == [
        [1.0, "1", [], '{"a":1}', str(2**70), None],
        [2.5, "x", ["a"], None, None, None],
    ]


def test_ranks_in_their_own_processes_make_one_dataset(tmp_path):
    code = (
        "import sys, vstream\n"
        "rank = int(sys.argv[2])\n"
        "with vstream.ShardWriter(sys.argv[1], shard_size='5KB', rank=rank, world_size=3) as w:\n"
        "    for n in range(4 * rank): w.write({}, text=f'{rank} {n}')\n"
    )
    ranks = [subprocess.Popen([sys.executable, "-c", code, tmp_path, str(r)]) for r in range(3)]
    assert [rank.wait() for rank in ranks] == [0, 0, 0]
    expected = [f"{rank} {n}" for rank in range(3) for n in range(4 * rank)]
    assert sorted(captions(tmp_path).values()) == expected
    assert all(contents(tmp_path).values()), "no work folder is left"


def test_shards_of_a_dead_run_never_enter_the_next(tmp_path):
    with ShardWriter(tmp_path, rank=1, world_size=2) as writer:
        writer.write({}, text="stale")
    with pytest.raises(KeyError), ShardWriter(tmp_path, rank=0, world_size=2) as writer:
        writer.write({}, text="half")
        raise KeyError
    for rank in (0, 1):
        assert not (tmp_path / "vstream.json").exists()
        with ShardWriter(tmp_path, rank=rank, world_size=2) as writer:
            writer.write({}, text=f"new {rank}")
    assert list(captions(tmp_path).values()) == ["new 0", "new 1"]


def test_a_rank_in_use_and_a_finished_dataset_are_refused(tmp_path):
    with ShardWriter(tmp_path) as writer:
        writer.write({}, text="mine")
        with pytest.raises(StorageError, match="own rank="):
            ShardWriter(tmp_path)
    with pytest.raises(FileExistsError):
        ShardWriter(tmp_path)
    with pytest.raises(ValueError, match="closed"):
        writer.write({})
    assert list(captions(tmp_path).values()) == ["mine"]


@pytest.mark.parametrize(
    "members, options, error, message",
    [
        ({}, {"key": "a.b"}, ValueError, "no dot"),
        ({}, {"key": "first"}, ValueError, "written already"),
        ({"txt": b""}, {}, ValueError, "pass text="),
        ({"x.npy": b""}, {}, ValueError, "stored as safetensors"),
        ({"../x": b""}, {}, SampleError, "no slash"),
        ({"jpg": "a.jpg"}, {}, TypeError, "must be bytes"),
        ({"jpg": b""}, {}, SampleError, "empty"),
        ({"safetensors": {}}, {}, SampleError, "no tensor"),
        ({"safetensors": {"a": np.ones(1, complex)}}, {}, SampleError, "complex128"),
        ({}, {"meta": {"a": object()}}, SampleError, "cannot be stored as JSON"),
    ],
)
def test_a_refused_sample_leaves_the_writer_usable(tmp_path, members, options, error, message):
    with ShardWriter(tmp_path) as writer:
        writer.write({}, key="first")
        with pytest.raises(error, match=message):
            writer.write(members, **options)
        writer.write({}, key="second")
    assert list(captions(tmp_path)) == ["first", "second"]
