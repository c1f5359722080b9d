import random

import numpy as np
import pyarrow.compute as pc
import pytest
import torch

import vstream
from tests.recipes.batches import layout, plain, run, slots
from tests.recipes.layouts import fastvideo_row
from tests.transforms.samples import assert_shares
from vstream import recipes

KEYS = ("latents", "embeds", "mask", "captions")


def expected(rows, length, cfg_rate=0, seed=42, **options):
    """A batch, made from the arrays that went into the Parquet files."""
    embeds = np.zeros((len(rows), length, 5), np.float32)
    mask, latents = np.zeros(embeds.shape[:2], np.float32), []
    for slot, row in enumerate(rows):
        tensors = fastvideo_row(row, **options)
        latents.append(tensors["vae_latent"].astype(np.float32))
        if (text := tensors["text_embedding"]) is not None:
            mask[slot, : len(text)] = 1
            if random.Random(seed ^ row).random() >= cfg_rate:
                embeds[slot, : len(text)] = text[:length]
    arrays = map(torch.from_numpy, (np.stack(latents), embeds, mask))
    return dict(zip(KEYS, [*arrays, [f"caption {row}" for row in rows]], strict=True))


def upstream_part(batch):
    return plain({key: batch[key] for key in KEYS})


@pytest.mark.parametrize(
    "options",
    [{}, {"drop_last": False}, {"drop_first_row": True}, {"cfg_rate": 0.5}],
    ids=str,
)
def test_exact_order_byte_for_byte(t2v, options):
    order = torch.randperm(23, generator=torch.Generator().manual_seed(42)).tolist()
    order = [row for row in order if row or "drop_first_row" not in options]
    order = (order * 2)[: 24 if "drop_last" in options else 20]
    dataset = recipes.fastvideo(
        t2v, batch_size=4, seed=42, text_padding_length=6, exact_order=True, **options
    )
    rate = options.get("cfg_rate", 0)
    want = [expected(order[n : n + 4], 6, rate) for n in range(0, len(order), 4)]
    assert list(map(upstream_part, run(dataset))) == plain(want)


def test_exact_order_drops_the_same_captions(t2v):
    """Seed 42 draws 0.6394, 0.0386 and 0.4586 for rows 0, 1 and 2."""
    for rate, dropped in ((0.038, []), (0.039, [1]), (0.639, [1]), (0.64, [0, 1])):
        dataset = recipes.fastvideo(t2v, batch_size=23, seed=42, cfg_rate=rate, exact_order=True)
        found = {int(sample["__key__"]): sample["embeds"] for sample in slots(run(dataset))}
        assert [row for row in (0, 1) if not found[row].any()] == dropped


def test_exact_order_across_shapes(i2v):
    order = torch.randperm(12, generator=torch.Generator().manual_seed(5)).tolist()
    batches = run(recipes.fastvideo(i2v, batch_size=1, seed=5, exact_order=True))
    want = [expected([row], 512, frames=2 + row % 2) for row in order]
    assert list(map(upstream_part, batches)) == plain(want)
    with pytest.raises(ValueError, match="Use batch_size=1"):
        recipes.fastvideo(i2v, batch_size=2, exact_order=True)
    with pytest.raises(ValueError, match="each of the 12 Parquet rows once"):
        some = vstream.Dataset(i2v).filter(pc.field("row") < 11)
        recipes.fastvideo(some, batch_size=1, exact_order=True)


def test_each_epoch_has_its_own_order_tail_and_dropped_text(t2v):
    dataset = recipes.fastvideo(t2v, batch_size=20, cfg_rate=0.3, text_padding_length=8)
    batches = run(dataset, epochs=20)
    assert len({tuple(batch["__key__"]) for batch in batches}) == 20
    found = [sample for sample in slots(batches) if int(sample["__key__"]) != 2]
    assert_shares([bool(sample["embeds"].any()) for sample in found], {False: 0.3, True: 0.7})
    assert len({sample["__key__"] for sample in found if sample["embeds"].any()}) == 22
    assert all(sample["mask"].any() and sample["captions"] for sample in found)


def test_i2v_under_the_parquet_names(i2v):
    batches = run(recipes.fastvideo(i2v, batch_size=3, parquet_names=True))
    assert len(batches) == 4
    assert layout(batches[0], "text_embedding", "text_attention_mask") == {
        "text_embedding": ((3, 512, 5), torch.float32),
        "text_attention_mask": ((3, 512), torch.float32),
    }
    for sample in slots(batches):
        row = int(sample["__key__"])
        stored = fastvideo_row(row, frames=2 + row % 2, i2v=True)
        for name in ("vae_latent", "clip_feature", "first_frame_latent"):
            assert plain(sample[name]) == plain(torch.from_numpy(stored[name]).float())
        text = f"caption {row}"
        info = {"id": "same", "file_name": f"{row}.mp4", "fps": 16, "caption": text, "prompt": text}
        assert (sample["caption_text"], sample["info_list"]) == (text, info)


def test_sequence_parallel_groups(t2v, monkeypatch):
    def rank_of(rank, world_size):
        monkeypatch.setenv("RANK", str(rank))
        monkeypatch.setenv("WORLD_SIZE", str(world_size))
        return run(recipes.fastvideo(t2v, batch_size=2, sp_world_size=2, cfg_rate=0.5))

    ranks = [rank_of(rank, 4) for rank in range(4)]
    assert plain(ranks[::2]) == plain(ranks[1::2])
    assert len({sample["__key__"] for sample in slots(ranks[0] + ranks[2])}) == 20
    with pytest.raises(ValueError, match=r"must divide the world size \(3\)"):
        rank_of(0, 3)


def test_other_tensors_are_refused(nemo):
    with pytest.raises(ValueError, match="needs the tensor 'text_embedding'"):
        recipes.fastvideo(nemo, batch_size=1)
