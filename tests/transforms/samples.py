"""Samples as `.decode` gives them, and references that share no code with the transforms."""

import math
import random
from collections import Counter

import numpy as np
import torch

from vstream import Geometry


def seed(number=0):
    random.seed(number)
    np.random.seed(number)
    torch.manual_seed(number)


def sample(frames=1, size=(8, 8), geometry=None, *, pixels=None, first=0, **others):
    """`size` is the source's, and `pixels` are `[T, H, W, 3]`."""
    geometry = geometry or Geometry.whole(size)
    if pixels is None:
        pixels = np.zeros((frames, *geometry.shape, 3), np.uint8)
    return {
        "pixel_values": torch.tensor(pixels).permute(0, 3, 1, 2).contiguous(),
        "frame_indices": torch.arange(first, first + len(pixels)),
        "original_frames": first + len(pixels),
        "original_size": torch.tensor(size),
        "crop_box": torch.tensor(geometry.crop_box(size), dtype=torch.float32),
        **others,
    }


def assert_shares(values, shares):
    """Just these values occur, each within four standard deviations of its share."""
    counts = Counter(values)
    assert counts.keys() == shares.keys()
    for value, share in shares.items():
        deviation = math.sqrt(len(values) * share * (1 - share))
        assert abs(counts[value] - len(values) * share) <= 4 * deviation, (value, counts)


def coco_text(volume):
    """COCO's compressed run lengths of a flattened volume."""
    flat = np.concatenate([[0], volume.ravel(), [2]])
    lengths, text = np.diff(np.flatnonzero(np.diff(flat)), prepend=0).tolist(), ""
    for n, length in enumerate(lengths):
        value, more = length - (lengths[n - 2] if n > 2 else 0), True
        while more:
            digit, value = value & 31, value >> 5
            more = value != (-1 if digit & 16 else 0)
            text += chr(48 + digit + 32 * more)
    return text


def pose_text(shifts, rotations=None):
    lines = [""]
    for n, shift in enumerate(shifts):
        matrix = np.c_[np.eye(3) if rotations is None else rotations[n], shift]
        row = [0, 0.532139961, 0.946026558, 0.5, 0.5, 0, 0, *matrix.ravel().tolist()]
        lines.append(" ".join(map(str, row)))
    return "\n".join(lines) + "\n"


def reference_rays(intrinsics, extrinsics, height, width):
    """`[T, 6, H, W]`, one pixel at a time."""
    fx, fy, cx, cy = intrinsics
    square = [np.vstack([matrix, [0, 0, 0, 1]]) for matrix in extrinsics]
    rays = np.zeros((len(square), 6, height, width))
    for frame, matrix in enumerate(square):
        pose = square[0] @ np.linalg.inv(matrix)
        for v, u in np.ndindex(height, width):
            q = np.array([(u + 0.5 - cx) / fx, (v + 0.5 - cy) / fy, 1])
            direction = pose[:3, :3] @ q / np.linalg.norm(q)
            rays[frame, :, v, u] = *np.cross(pose[:3, 3], direction), *direction
    return rays
