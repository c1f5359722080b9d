"""What this machine offers."""

import os
from pathlib import Path


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def user_cache_folder() -> Path:
    """Where things that can be made again are kept: `$VSTREAM_CACHE`, else the user's cache."""
    if chosen := os.environ.get("VSTREAM_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "vstream"
