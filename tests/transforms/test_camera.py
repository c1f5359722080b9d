import numpy as np
import pytest
import torch

from tests.transforms.samples import pose_text, reference_rays, sample
from vstream import Geometry, Skip
from vstream.transforms import CameraPoses, PluckerRays


def rays(clip):
    posed = CameraPoses()(clip)
    batch = {key: posed[key][None] for key in ("pixel_values", "intrinsics", "camera_to_world")}
    return PluckerRays()(batch)["control_camera_values"][0]


def test_the_worked_example():
    clip = sample(2, (384, 672), control=pose_text([(0, 0, 0), (1 / 54, 0, 0)]))
    clip |= {
        "original_size": torch.tensor([720, 1280]),
        "crop_box": torch.tensor([10, 0, 1270, 720]),
    }
    intrinsics = CameraPoses()(clip)["intrinsics"][0].tolist()
    assert intrinsics == pytest.approx([363.274, 363.274, 336, 192], abs=1e-3)
    want = [0, 0.012686, 0.006688, -0.632680, -0.361128, 0.685057]
    assert rays(clip)[1, :, 0, 0].tolist() == pytest.approx(want, abs=1e-6)


def test_three_frames_of_a_turning_camera_under_an_off_centre_crop():
    rotations = np.linalg.qr(np.random.normal(size=(5, 3, 3))).Q
    rotations *= np.linalg.det(rotations)[:, None, None]
    shifts = np.random.normal(size=(5, 3))
    geometry = Geometry((12, 9), (5, 1), (6, 7))
    clip = sample(3, (48, 36), geometry, first=2, control=pose_text(shifts, rotations))
    extrinsics = np.concatenate([rotations, shifts[..., None]], 2)[2:]
    want = reference_rays((0.532139961 * 9, 0.946026558 * 12, 4.5, 6), extrinsics, 12, 9)
    np.testing.assert_allclose(rays(clip), want[:, :, 5:11, 1:8], atol=1e-5)


def test_poses_are_stretched_over_the_video_and_stay_rotations():
    quarter_turn = [[0, -1, 0], [1, 0, 0], [0, 0, 1]]
    text = pose_text([(0, 0, 0), (0, 0, 4)], [np.eye(3), quarter_turn])
    poses = CameraPoses()(sample(5, control=text))["camera_to_world"]
    assert poses[:, 2, 3].tolist() == pytest.approx([0, -1, -2, -3, -4])
    half = 0.5**0.5
    np.testing.assert_allclose(poses[2, :2, :2], [[half, half], [-half, half]], atol=1e-6)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n", "no poses"),
        ("\n1 2 3", "line 2 .* 19 finite numbers"),
        ("\n\n" + "nan " * 19, "line 3 .* 19 finite numbers"),
        ("\n1,2", "line 2 .*'1,2'"),
        ("\n0 1 1" + " 0" * 16, "no rotation"),
    ],
)
def test_bad_poses(text, message):
    with pytest.raises(Skip, match=message):
        CameraPoses()(sample(control=text))
