import json

import pytest

from tests.foreign.tars import write_tar
from tests.media import make_image, make_video


@pytest.fixture(scope="session")
def pattern(tmp_path_factory):
    """Three tars with the same keys: six images and two videos each. Some have no caption."""
    folder = tmp_path_factory.mktemp("tars")
    for shard in range(3):
        files = []
        for n in range(8):
            number, size = 8 * shard + n, (48, 80) if n % 2 else (64, 64)
            if n % 4 == 3:
                files.append((f"{n:03d}.mp4", make_video(12, *size, first=12 * number)))
            else:
                files.append((f"{n:03d}.jpg", make_image(*size, seed=number)))
            files.append((f"{n:03d}.json", json.dumps({"number": number}).encode()))
            if n % 3:
                files.append((f"{n:03d}.txt", f"caption {number}".encode()))
        write_tar(folder / f"train-{shard:03d}.tar", files)
    return f"{folder}/train-{{000..002}}.tar"
