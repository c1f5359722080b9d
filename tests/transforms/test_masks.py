import random

import numpy as np
import pytest
import torch

import vstream
from tests.transforms.samples import assert_shares, sample
from vstream.transforms import InpaintMask

KINDS = ["box", "all", "end", "middle", "passing-box", "noise", "patches", "ellipse", "disc"]
KINDS += ["frames", "all-but-first"]


def draw(kind, count, frames, *size):
    clip, transform = sample(frames, size), InpaintMask(kind)
    return [transform(clip)["mask"][:, 0].numpy().astype(bool) for _ in range(count)]


def extent(frame):
    rows, columns = (np.flatnonzero(frame.any(axis)) for axis in (1, 0))
    return rows[-1] - rows[0] + 1, columns[-1] - columns[0] + 1


def is_inside(frame):
    return not (frame[[0, -1]].any() or frame[:, [0, -1]].any())


def recognise(mask):
    """The kind, from the mask alone. A clipped ellipse can pass for a disc, so both are round."""
    shares = mask.mean((1, 2))
    if set(shares) <= {0, 1}:
        shown = np.flatnonzero(shares == 0).tolist()
        ends = {"end": [], "middle": []}
        for k in range(1, 5):
            ends["end"].append(list(range(k)))
            ends["middle"].append([*range(k), *range(len(mask) - k, len(mask))])
        return next((n for n in ends if shown in ends[n]), "frames") if shown else "all"
    used = mask[shares > 0]
    is_box = np.prod(extent(used[0])) == used[0].sum()
    if (mask == mask[0]).all():
        return "box" if is_box else "round"
    if not is_box:
        return "noise"
    is_large = max(extent(used[0])) > mask.shape[1] // 4
    return "passing-box" if (used == used[0]).all() and (len(used) > 1 or is_large) else "patches"


def test_frequencies():
    video = {"box": 5, "all": 20, "end": 20, "middle": 20, "passing-box": 5, "noise": 5}
    video |= {"patches": 5, "round": 15, "frames": 5}
    for frames, shares in ((17, video), (1, {"box": 20, "all": 70, "round": 10})):
        found = [recognise(mask) for mask in draw("random", 4000, frames, 40, 40)]
        assert_shares(found, {kind: share / 100 for kind, share in shares.items()})


def test_ellipses_are_twice_as_common_as_discs_in_video():
    for frames, ellipses in ((2, 2 / 3), (1, 1 / 2)):
        masks = [m[0] for m in draw("random", 6000, frames, 64, 64) if is_inside(m[0])]
        sides = [extent(m) for m in masks if m.any() and np.prod(extent(m)) > m.sum()]
        uneven = ellipses * 7 / 8  # an ellipse draws its two radii from eight
        assert_shares([a != b for a, b in sides], {True: uneven, False: 1 - uneven})


def test_sizes():
    def sides(kind, count=1500):
        frames = [frame for mask in draw(kind, count, 1, 32, 48) for frame in mask]
        found = [extent(frame) for frame in frames if is_inside(frame)]
        return [sorted({side[axis] for side in found}) for axis in (0, 1)]

    assert sides("box") == [list(range(8, 23, 2)), list(range(12, 35, 2))]
    assert sides("patches") == [list(range(1, 9)), list(range(1, 13))]
    assert sides("ellipse", 200) == sides("disc", 200) == [[7, 9, 11, 13]] * 2


def test_times():
    def hidden(kind):
        return [tuple(np.flatnonzero(m.any((1, 2)))) for m in draw(kind, 800, 9, 8, 8)]

    assert_shares(hidden("end"), {tuple(range(k, 9)): 1 / 4 for k in range(1, 5)})
    assert_shares(hidden("middle"), {tuple(range(k, 9 - k)): 1 / 4 for k in range(1, 5)})
    spans = {tuple(range(p, q)): 1 / 20 for p in range(4) for q in range(4, 9)}
    assert_shares(hidden("passing-box"), spans)
    assert_shares(list(map(len, hidden("patches"))), dict.fromkeys(range(1, 5), 1 / 4))
    assert set(hidden("ellipse") + hidden("disc")) == {tuple(range(9))}
    for kind in ("frames", "noise"):
        assert np.mean(draw(kind, 800, 9, 8, 8)) == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize("kind", KINDS)
def test_something_is_hidden_however_small_the_clip(kind):
    for _ in range(200):
        [mask] = draw(kind, 1, *(random.randint(1, 9) for _ in range(3)))
        assert mask.any()


def test_a_stored_image_hides_every_frame():
    stored = torch.tensor([0, 127, 128, 255], dtype=torch.uint8).expand(1, 3, 1, 4)
    mask = InpaintMask("stored")(sample(2, (1, 4), mask=stored))["mask"]
    assert (mask.dtype, mask.tolist()) == (torch.uint8, [[[[0, 0, 1, 1]]]] * 2)
    for bad in ({}, {"mask": "text"}, {"mask": stored[..., :2]}):
        with pytest.raises(vstream.Skip, match="mask"):
            InpaintMask("stored")(sample(2, (1, 4), **bad))
