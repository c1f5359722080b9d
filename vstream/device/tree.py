"""Reaches the tensors inside a batch, whatever a user's functions have made of it."""

from collections.abc import Callable, Mapping
from typing import Any

import torch


def map_named_tensors(
    value: Any, function: Callable[[torch.Tensor, str], torch.Tensor], name: str = ""
) -> Any:
    """`function` also gets the nearest dict key above each tensor."""
    if isinstance(value, torch.Tensor):
        return function(value, name)
    if isinstance(value, Mapping):
        items = {key: map_named_tensors(item, function, str(key)) for key, item in value.items()}
        unchanged = type(value) is not dict and all(items[key] is value[key] for key in items)
        return value if unchanged else items
    if isinstance(value, list | tuple):
        if set(map(type, value)) <= {str, bytes}:
            return value
        mapped = [map_named_tensors(item, function, name) for item in value]
        return type(value)(*mapped) if hasattr(value, "_fields") else type(value)(mapped)
    return value


def map_tensors(value: Any, function: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    return map_named_tensors(value, lambda tensor, _: function(tensor))
