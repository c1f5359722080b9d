import numpy as np
import pytest

import vstream
from shard_tools.commands import demo

pytestmark = pytest.mark.filterwarnings("ignore:.*are padding")


def test_the_demo_leaves_shards_for_the_first_example(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(demo, "_IMAGES_A_SHAPE", 1)
    monkeypatch.setattr(demo, "_VIDEO_LENGTHS", sorted(set(demo._VIDEO_LENGTHS)))
    output = command("demo")
    assert "9 buckets" in output
    assert "in 9 batches with 2 workers" in output
    assert command("info", "demo/shards", "--json")["warnings"] == {}
    samples = list(
        vstream.Dataset("demo/shards").bucket(size=64, frames=(17, 33), stride=2).decode()
    )
    assert sorted(len(s["pixel_values"]) for s in samples) == [1] * 3 + [17] * 3 + [33] * 3
    for sample in samples:
        assert "over the hills" in sample["text"]
        first, last = sample["pixel_values"][[0, -1]].numpy().astype(int)
        assert sample["data_type"] == "image" or np.abs(first - last).mean() > 3

    monkeypatch.setattr(demo, "_VIDEO_LENGTHS", ())
    assert "Packed 3 images into" in command("demo")


def test_the_demo_replaces_nothing_of_the_users(command, tmp_path):
    (tmp_path / "metadata.jsonl").write_text("mine")
    assert "the demo did not make it" in command("demo", tmp_path, status=1)
    assert [(p.name, p.read_text()) for p in tmp_path.iterdir()] == [("metadata.jsonl", "mine")]
