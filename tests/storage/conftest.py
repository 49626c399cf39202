import os

import pytest

from tests.cli.commands import succeed
from tests.storage.servers import Bucket, Proxy, environment_for, moto_server


@pytest.fixture(scope="session")
def server():
    with moto_server() as port:
        yield port


@pytest.fixture
def proxy(server, monkeypatch, tmp_path):
    """The product reaches the server through it."""
    monkeypatch.delenv("AWS_PROFILE", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    with Proxy(server) as found:
        for name, value in environment_for(found.port).items():
            monkeypatch.setenv(name, value)
        yield found


@pytest.fixture
def bucket(server, proxy):
    return Bucket(server, f"faces-{os.urandom(4).hex()}")


@pytest.fixture(scope="session")
def packed(faces, tmp_path_factory):
    folder = tmp_path_factory.mktemp("packed") / "set"
    succeed("data", "pack", faces, folder, "--workers", 0)
    return folder
