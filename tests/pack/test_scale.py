"""Parts, Ray and object storage give the bytes of a plain run."""

import subprocess

import pytest

from tests.pack.helpers import COMMAND, captions, check, contents, pack, run, write

SMALL = "--shard-size", "20KB"


def test_parts_at_once_then_finish(source, packed, tmp_path):
    command = [*COMMAND, source, tmp_path, *SMALL, "--workers", "1", "--part"]
    parts = [subprocess.Popen([*command, f"{part}/3"]) for part in (0, 2)]
    assert [part.wait() for part in parts] == [0, 0]
    assert "first being number 1" in pack(source, tmp_path, *SMALL, "--finish", status=1)
    assert not (tmp_path / "vstream.json").exists()
    pack(source, tmp_path, *SMALL, "--part", "1/3")
    pack(source, tmp_path, *SMALL, "--finish")
    assert contents(tmp_path) == contents(packed)


def test_ray(source, packed, tmp_path):
    pytest.importorskip("ray")
    # Without this file Ray asks the cloud's metadata address where it runs, even with usage
    # statistics off.
    home = write(tmp_path / "home", {"ray_bootstrap_config.yaml": "provider: {type: local}"})
    env = {
        "HOME": str(home),
        "RAY_ADDRESS": "local",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # binds to loopback
        "RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES": "100000000",
    }
    result = run(source, tmp_path / "out", *SMALL, "--executor", "ray", env=env)
    assert result.returncode == 0, result.stderr
    assert contents(tmp_path / "out") == contents(packed)


@pytest.fixture(scope="module")
def endpoint():
    server = pytest.importorskip("moto.server").ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    server.stop()


@pytest.fixture
def s3(endpoint, tmp_path, monkeypatch):
    """A client of the server, and the flags that lead the packer to it."""
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
    monkeypatch.setenv("VSTREAM_CACHE", str(tmp_path / "cache"))
    options = {"key": "dummy-key", "secret": "dummy-secret", "endpoint_url": endpoint}
    client = pytest.importorskip("s3fs").S3FileSystem(**options, use_listings_cache=False)
    return client, [f"--storage-option={name}={value}" for name, value in options.items()]


def test_s3_as_out_and_as_source(source, packed, tmp_path, s3):
    client, flags = s3
    client.mkdir("sets")
    output = pack(source, "s3://sets/a", *SMALL, *flags, "--part", "0/2")
    assert not client.exists("sets/a/vstream.json")
    output += pack(source, "s3://sets/a", *SMALL, *flags)
    stored = {name.removeprefix("sets/a/"): client.cat(name) for name in client.find("sets/a")}
    assert stored == contents(packed)
    assert "Continuing" in output and "dummy" not in output
    assert "already holds" in pack(source, "s3://sets/a", *flags, status=1)

    last = len(list(packed.glob("*.tar"))) - 1
    pack(f"s3://sets/a/shard-{{000000..{last:06d}}}.tar", tmp_path / "back", *flags)
    assert sorted(captions(tmp_path / "back").values()) == sorted(captions(packed).values())

    pack(source, "s3://sets/a", *flags, "--append")
    client.get("sets/a", str(tmp_path / "both"), recursive=True)
    assert "Intact: 48 samples" in check("s3://sets/a", *flags).output
    assert len(captions(tmp_path / "both")) == 48


def test_storage_errors_hold_no_credentials(source, s3):
    _, flags = s3
    missing = pack(source, "s3://no-such-bucket/a", *flags, status=1)
    assert "s3://no-such-bucket/a" in missing
    # The client refuses this region before it connects, and quotes it.
    leak = '--storage-option=client_kwargs={"region_name": "dummy-secret !"}'
    wrong = pack(source, "s3://sets/b", *flags, leak, status=1)
    assert "***" in wrong and "dummy" not in missing + wrong
