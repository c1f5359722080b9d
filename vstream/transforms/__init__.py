"""Parts for `.map`, which seeds their draws by the sample and the epoch."""

from vstream.transforms.text import DropText

__all__ = ["DropText"]
