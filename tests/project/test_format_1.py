"""What version 0.1 stored must open and resume in every later version.

The files in format_1/ and the digests here stand for users' data: never make them again.
"""

import json
import random
from pathlib import Path

import numpy as np
import pytest
import xxhash

import vstream
from tests.media import frame_number
from tests.plan.indexes import global_batches, images, index_only

STORED = Path(__file__).with_name("format_1")


def test_the_dataset_opens_whole():
    samples = {s["source_path"]: s for s in vstream.Dataset(STORED / "shards").decode()}
    assert len(samples) == 14
    for path, sample in samples.items():
        n = int(Path(path).stem)
        assert (sample["text"], sample["meta"]) == (
            f"caption {n}",
            {"score": n / 2, "width": f"mine {n}"},
        )
        if n < 4:
            assert [frame_number(f) for f in sample["pixel_values"]] == list(
                range(20 * n, 20 * n + 12)
            )
            assert frame_number(sample["control"][0]) == 200 + 20 * n
        elif n < 12:
            assert frame_number(sample["pixel_values"][0]) == n
        else:
            assert (sample["latent"].shape, sample["latent"].unique().tolist()) == (
                (2, 3, 4, 4),
                [n],
            )


def test_the_state_resumes_into_the_next_epoch():
    dataset = vstream.Dataset(STORED / "shards").shuffle(seed=7)
    dataset = dataset.bucket(size=16, frames=3, stride=2, multiple=4, fit="random-crop")
    loader = vstream.WebLoader(dataset.decode().batch(2), num_workers=0)
    loader.load_state_dict(json.loads((STORED / "state.json").read_text()))
    found = [
        [batch["__key__"], batch["frame_indices"].tolist() if "frame_indices" in batch else None]
        for batch in [*loader, *loader]
    ]
    assert found == json.loads((STORED / "after_the_state.json").read_text())


def test_draws_are_pinned():
    dataset = vstream.Dataset(STORED / "shards").shuffle(seed=7)
    assert next(iter(dataset.map(lambda _: random.getrandbits(32)))) == 1061703818


def test_a_newer_format_is_refused_and_unknown_fields_are_not(tmp_path):
    manifest = json.loads((STORED / "shards/vstream.json").read_text())
    manifest |= {"index": str(STORED / "shards/index.parquet"), "later": 1}
    (tmp_path / "vstream.json").write_text(json.dumps(manifest))
    assert len(vstream.Dataset(tmp_path)) == 14
    (tmp_path / "vstream.json").write_text(json.dumps(manifest | {"version": 99}))
    with pytest.raises(vstream.FormatError, match=r"format 99.*Upgrade"):
        vstream.Dataset(tmp_path)


def halves(columns, u):
    return np.where(u < 0.5, 0, 1)


DIGESTS = {
    "buckets": "81f826d3a552ebd1",
    "plain": "6de938bffed9d9a1",
    "mix": "8559d6682df83ff7",
    "packs": "304ad726bd7718d5",
    "assign": "d738089241c2bd95",
}
ORDERS = {
    "buckets": lambda d: d.shuffle(seed=1).bucket(size=64, multiple=2, min_count=200).batch(4),
    "plain": lambda d: d.holdout(0.2)[0].bucket().batch(4, tail="drop"),
    "mix": lambda d: vstream.mix([d, d], repeats=[0.3, 2]).shuffle(seed=2).batch(4),
    "packs": lambda d: d.shuffle(seed=3).pack(tokens=9000).batch(1),
    "assign": lambda d: (
        d.shuffle(seed=4)
        .bucket(table=[vstream.Bucket(1, n, n) for n in (8, 16)], assign=halves)
        .batch(4)
    ),
}


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Large enough for several shards, runs and windows."""
    samples = (images(900, 300, 20) + [("image", 1, 48, 85)] * 280) * 4
    return index_only(tmp_path_factory.mktemp("large"), samples, per_shard=1500, size=400_000)


def digest(dataset):
    steps = global_batches(dataset, 3, epoch=2)
    layout = steps[0][3]["layout"]
    return xxhash.xxh3_64_hexdigest(json.dumps([layout, [step[:3] for step in steps]]).encode())


@pytest.mark.parametrize("name", ORDERS)
def test_the_order_is_pinned(large, name):
    assert digest(ORDERS[name](large)) == DIGESTS[name]
