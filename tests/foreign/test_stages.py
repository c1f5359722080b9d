"""`vstream.stages` inside webdataset's own pipeline."""

import pickle
import random
from pathlib import Path

import pytest
import torch
import webdataset

import vstream
from tests.foreign.tars import stream, write_tar
from tests.media import frame_number, make_image
from vstream import stages

REAL = Path(__file__).parents[3] / "shared/data/shards/wds_sample.tgz"
SHAPES = {"size": 32, "frames": 5}


def numbers(batches):
    return sorted(meta["number"] for batch in batches for meta in batch["meta"])


def test_a_pipe_gives_the_samples_of_a_dataset(pattern):
    options = {**SHAPES, "stride": 2, "start": "center", "fit": "pad"}
    expected = {s["meta"]["number"]: s for s in vstream.Dataset(pattern).bucket(**options).decode()}
    for sample in stream(f"pipe:cat {pattern}").compose(stages.decode(**options)):
        twin = expected.pop(sample["meta"]["number"])
        assert sample.keys() - twin.keys() == {"__bucket__"} and sample["__url__"] == "pipe:"
        assert sample["text"] == twin["text"]
        for key in ("pixel_values", "frame_indices", "crop_box"):
            assert torch.equal(sample[key], twin[key])
    assert not expected


@pytest.mark.skipif(not REAL.exists(), reason="needs the shared data")
def test_a_real_gzipped_shard_gives_webdatasets_samples():
    ours, theirs = stream(str(REAL)).compose(stages.decode()), stream(str(REAL)).decode("torchrgb8")
    same = [
        (a["__key__"], a["cls"]) == (b["__key__"], b["cls"])
        and torch.equal(a["pixel_values"][0], b["png"])
        for a, b in zip(ours, theirs, strict=True)
    ]
    assert same == [True] * 90


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_workers_batch_every_sample_once_by_shape(pattern):
    steps = pickle.loads(pickle.dumps([stages.decode(**SHAPES), stages.batch(image=4, video=2)]))
    loader = webdataset.WebLoader(stream(pattern).compose(*steps), batch_size=None, num_workers=2)
    batches = list(loader)
    assert numbers(batches) == list(range(24))
    for batch in batches:
        is_video = set(batch["data_type"]) == {"video"}
        assert batch["pixel_values"].shape[1] == (5 if is_video else 1)
        assert len(batch["text"]) <= (2 if is_video else 4)
    assert max(len(batch["text"]) for batch in batches) == 4


def test_draws_follow_random(pattern):
    def starts(seed):
        random.seed(seed)
        samples = stream(pattern).compose(stages.decode(**SHAPES))
        return [frame_number(s["pixel_values"][0]) for s in samples if s["data_type"] == "video"]

    assert starts(1) == starts(1) != starts(2)


def test_the_bucketer_keeps_to_its_memory(pattern, caplog):
    held = {}

    def count(sample):
        assert sum(held.values()) <= 30_000
        held[sample["meta"]["number"]] = sample["pixel_values"].nbytes
        return sample

    batches = []
    pipeline = stream(pattern).compose(stages.decode(**SHAPES)).map(count)
    for batch in pipeline.compose(stages.batch(100, max_bytes="30KB")):
        batches.append(batch)
        for meta in batch["meta"]:
            del held[meta["number"]]
    assert numbers(batches) == list(range(24))
    assert caplog.text.count("Raise max_bytes") == 1


def test_what_fits_no_bucket_is_counted(pattern, caplog):
    assert len(list(stream(pattern).compose(stages.decode(size=32, frames=50)))) == 18
    assert "Left out 6 samples: videos too short" in caplog.text


def test_a_bad_sample_goes_to_the_handler(tmp_path):
    files = [("0.jpg", make_image(16, 16)), ("1.jpg", b"no"), ("2.jpg", make_image(16, 16))]
    tar = write_tar(tmp_path / "a.tgz", files, mode="w:gz")

    def keys(**options):
        return [sample["__key__"] for sample in stream(tar).compose(stages.decode(**options))]

    with pytest.raises(vstream.SampleError, match=r"sample '1' of .*a\.tgz: member 'jpg'"):
        keys()
    assert keys(handler=webdataset.ignore_and_continue) == ["0", "2"]
    assert keys(handler=webdataset.ignore_and_stop) == ["0"]


def test_stages_in_the_wrong_order_say_so(pattern):
    with pytest.raises(TypeError, match=r"before any \.decode"):
        list(stream(pattern).decode().compose(stages.decode(**SHAPES)))
    with pytest.raises(TypeError, match="decode before it"):
        list(stream(pattern).compose(stages.batch(2)))
    with pytest.raises(ValueError, match="add video="):
        list(stream(pattern).compose(stages.decode(**SHAPES), stages.batch(image=2)))
