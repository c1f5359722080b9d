"""Comparing batches."""

import torch


def same(a, b):
    if isinstance(a, torch.Tensor):
        return a.dtype == b.dtype and torch.equal(a, b)
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(same(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(same, a, b))
    return a == b


def keys(batches):
    """The keys handed out, but for padding."""
    return [
        key
        for batch in batches
        for key, is_padding in zip(batch["__key__"], batch["is_padding"], strict=True)
        if not is_padding
    ]
