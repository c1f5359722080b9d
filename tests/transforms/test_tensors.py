from itertools import product

import numpy as np
import pytest
import torch
from PIL import Image

from tests.media import picture
from tests.transforms.samples import assert_shares, sample
from vstream import Geometry, Skip, transforms
from vstream.transforms.view import geometry_of


@pytest.mark.parametrize("fit", [Geometry.cover, Geometry.contain])
def test_the_geometry_can_be_read_back_from_the_crop_box(fit):
    for size, shape in np.random.randint(16, 4000, (300, 2, 2)).tolist():
        geometry = fit(tuple(size), tuple(shape))
        clip = {
            "pixel_values": torch.empty(0, 3, *shape),
            "original_size": torch.tensor(size),
            "crop_box": torch.tensor(geometry.crop_box(size), dtype=torch.float32),
        }
        assert geometry_of(clip) == geometry


@pytest.mark.parametrize(
    ("inner", "bars", "mode"),
    [
        ((12, 7), ((0, 0), (2, 3)), "reflect"),
        ((5, 12), ((3, 4), (0, 0)), "reflect"),
        ((4, 12), ((4, 4), (0, 0)), "edge"),
        ((12, 12), ((0, 0), (0, 0)), "reflect"),
    ],
)
def test_reflect_pad(inner, bars, mode):
    content, widths = np.random.randint(1, 256, (2, *inner, 3), np.uint8), ((0, 0), *bars, (0, 0))
    clip = sample(2, inner, Geometry.contain(inner, (12, 12)), pixels=np.pad(content, widths))
    padded = transforms.ReflectPad()(clip)
    assert np.array_equal(padded["pixel_values"].permute(0, 2, 3, 1), np.pad(content, widths, mode))
    assert np.array_equal(
        padded["padding_mask"][0], np.pad(np.zeros(inner), bars, constant_values=1)
    )
    assert padded["image_size"].tolist() == [12, 12, *inner]


def test_reference_frames():
    clip = sample(pixels=np.arange(4, dtype=np.uint8).repeat(192).reshape(4, 8, 8, 3))
    picks = [transforms.ReferenceFrame(0.4)(clip) for _ in range(2000)]
    assert_shares([pick["clip_idx"] for pick in picks], {0: 0.4, 1: 0.2, 2: 0.2, 3: 0.2})
    assert all(pick["ref_pixel_values"].max() == pick["clip_idx"] for pick in picks)


def test_subjects():
    images = [picture(9, 16, n) for n in range(3)]
    subject = [torch.tensor(image).permute(2, 0, 1)[None] for image in images]
    wanted = {}
    for n, image in enumerate(images):
        resized = np.asarray(Image.fromarray(image).resize((30, 16)))
        padded = np.pad(resized, ((2, 3), (0, 0), (0, 0)), constant_values=255)
        wanted |= {padded.tobytes(): (n, False), padded[:, ::-1].tobytes(): (n, True)}
    clip = sample(1, (21, 30), subject=subject)
    pairs = [transforms.Subjects(limit=2)(clip)["subject_image"].numpy() for _ in range(300)]
    pairs = [[wanted[image.tobytes()] for image in pair] for pair in pairs]
    assert all(first[0] != second[0] for first, second in pairs)
    assert_shares([pair[0] for pair in pairs], dict.fromkeys(wanted.values(), 1 / 6))
    [large] = transforms.Subjects(1, area=1024**2)(clip)["subject_image"]
    assert large.shape == (768, 1376, 3)


def test_patchify_element_by_element():
    channels, (q, p, r), grid = 3, (2, 2, 3), (2, 3, 2)
    latent = torch.randn(channels, 5, 6, 6)
    found = transforms.Patchify("x", (q, p, r), max_frames=4)({"x": latent})
    assert found["latent_shape"].tolist() == [3, 4, 6, 6]
    assert found["x"].shape == (12, 36)
    for t, y, x, k, i, j, c in product(*map(range, (*grid, q, p, r, channels))):
        token, feature = (t * grid[1] + y) * grid[2] + x, ((i * r + j) * q + k) * channels + c
        assert found["x"][token, feature] == latent[c, t * q + k, y * p + i, x * r + j]
        assert found["pos_ids"][token].tolist() == [t, y, x]


@pytest.mark.parametrize(
    ("transform", "value", "message"),
    [
        (transforms.SkipExtremes("x"), torch.tensor([0, float("nan")]), "nan"),
        (transforms.SkipExtremes("x"), torch.tensor([0, float("inf")]), "inf"),
        (transforms.SkipExtremes("x"), torch.tensor([-1001.0, 0]), "-1001"),
        (transforms.Patchify("x"), torch.ones(1, 1, 3, 2), "do not tile"),
        (transforms.SampleLatent("x"), torch.ones(3, 2, 2), r"not \[2C"),
        (transforms.PadEmbedding("x"), torch.ones(2, 2, 2), r"not \[L, D\]"),
        (transforms.PadEmbedding("x"), None, "it has no 'x'"),
        (transforms.DropLabel(0, 3), None, "from 0 to 2; got 3"),
    ],
)
def test_bad_samples_ask_for_a_stand_in(transform, value, message):
    with pytest.raises(Skip, match=message):
        transform({"x": value, "meta": {"label": 3}})


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("DropText", [1.5]),
        ("DropEmbedding", ["x", -1]),
        ("InpaintMask", ["circle"]),
        ("Edges", ["edge", "strong"]),
        ("Normalize", ["pixel_values"]),
        ("Noise", ["noise", (0, 2)]),
        ("Patchify", ["x", (2, 2)]),
    ],
)
def test_bad_options_are_refused_at_once(name, arguments):
    with pytest.raises((ValueError, TypeError), match=r"must be .*; got"):
        getattr(transforms, name)(*arguments)
