"""Re-encode a sample once, so that reading random clips from it is cheap ever after."""

from shard_tools.transcode.sample import Transcoded, transcode_sample
from shard_tools.transcode.settings import Settings

__all__ = ["Settings", "Transcoded", "transcode_sample"]
