"""Captions."""

import random
from dataclasses import dataclass
from typing import Any

from vstream import checks


@dataclass(frozen=True)
class DropText:
    """Make `text` empty with probability `p`, for classifier-free guidance."""

    p: float

    def __post_init__(self) -> None:
        checks.fraction("p", self.p)

    def __call__(self, sample: dict[str, Any]) -> dict[str, Any]:
        text = sample["text"]
        if isinstance(text, str):
            return sample | {"text": self._draw(text)}
        return sample | {"text": [self._draw(caption) for caption in text]}

    def _draw(self, text: str) -> str:
        return "" if random.random() < self.p else text
