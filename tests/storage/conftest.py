import shutil

import pytest

from tests.storage import data
from tests.storage.server import Server
from vstream.storage import remote


@pytest.fixture(autouse=True)
def loopback_only(monkeypatch, tmp_path):
    data.isolate_aws(monkeypatch)
    monkeypatch.setenv("VSTREAM_CACHE", str(tmp_path / "user-cache"))
    monkeypatch.setattr(remote, "FIRST_DELAY_SECONDS", 0.005)


@pytest.fixture(scope="session")
def packed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packed")
    return folder, data.write(folder)


@pytest.fixture
def contents(packed):
    return packed[1]


@pytest.fixture
def folder(packed, tmp_path):
    return shutil.copytree(packed[0], tmp_path / "www/bucket/set")


@pytest.fixture
def server(folder):
    with Server(folder.parent.parent) as server:
        yield server
