import os

import pytest
from hypothesis import HealthCheck, settings

import vstream
from tests.media import make_image, make_video

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["VSTREAM_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def media(tmp_path_factory):
    """30 images and 12 videos, each in two shapes. A video's frames show 40 * its number + n."""
    folder = tmp_path_factory.mktemp("media")
    with vstream.ShardWriter(folder, shard_size="40KB") as writer:
        for n in range(42):
            size = (48, 80) if n % 2 else (64, 64)
            if n < 12:
                members = {"mp4": make_video(20 + n, *size, first=40 * n)}
            else:
                members = {"jpg": make_image(*size, seed=n)}
            writer.write(members, text=f"caption {n}", meta={"n": n}, source_path=f"in/{n}")
    return folder
