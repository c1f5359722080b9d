import numpy as np
import pytest

import vstream


@pytest.fixture(scope="session")
def latents(tmp_path_factory):
    """40 latents, large enough for shared memory. Each is filled with its number."""
    folder = tmp_path_factory.mktemp("latents")
    with vstream.ShardWriter(folder, shard_size="1MB") as writer:
        for n in range(40):
            tensors = {
                "latent": np.full((4, 2 + n % 2, 32, 32), n, np.float32),
                "embedding": np.full((9, 1024), -n, np.float32),
                "tokens": np.arange(n),
            }
            writer.write({"safetensors": tensors}, meta={"n": n})
    return folder


@pytest.fixture
def dataset(media):
    return vstream.Dataset(media).shuffle(seed=3).bucket(size=128, frames=5, stride=2).decode()
