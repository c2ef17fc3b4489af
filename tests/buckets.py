"""Buckets for tests. Import the fixtures by name, and use gs:// and s3:// only under them.

The real clients would look for credentials on the network, and then call the real services.
"""

import logging
import os
from uuid import uuid4

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from fsspec.registry import _registry

from jaxmodels.locations import locks


@pytest.fixture
def _bucket_settings(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(locks, "RENEWAL_SECONDS", 0.1)
    monkeypatch.setattr(locks, "RENEWALS_MISSED", 1000)  # a busy machine must not look dead


@pytest.fixture(scope="module")
def _s3_server():
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    settings = {  # in the environment, so that the processes that a test starts have them too
        "AWS_ENDPOINT_URL": endpoint,
        "FSSPEC_S3_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": "testing",
        "AWS_SECRET_ACCESS_KEY": "testing",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_S3"))]:
            patch.delenv(name)
        for name, value in settings.items():
            patch.setenv(name, value)
        patch.setitem(fsspec.config.conf, "s3", {"endpoint_url": endpoint})
        yield
    server.stop()


@pytest.fixture
def s3(_s3_server, _bucket_settings):
    """The address of an empty bucket on a local S3 server."""
    fsspec.filesystem("s3").mkdir(name := uuid4().hex)
    return f"s3://{name}"


@pytest.fixture
def gs(_bucket_settings, monkeypatch):
    """The address of an empty bucket in this process's memory."""

    class InMemory(MemoryFileSystem):
        protocol, cachable = "gs", False
        store, pseudo_dirs = {}, [""]

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix("gs://"))

    monkeypatch.setitem(_registry, "gs", InMemory)
    return "gs://bucket"


def names_in(address):
    """The files under an address, as a client that isn't ours lists them."""
    client, root = fsspec.url_to_fs(address, use_listings_cache=False)
    return sorted(path.removeprefix(f"{root}/") for path in client.find(root))


def copy_to_disk(address, folder):
    client, root = fsspec.url_to_fs(address, use_listings_cache=False)
    for name in names_in(address):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(client.cat_file(f"{root}/{name}"))
    return folder


def copy_to_bucket(folder, address):
    for file in filter(os.path.isfile, folder.rglob("*")):
        write(f"{address}/{file.relative_to(folder).as_posix()}", file.read_bytes())
    return address


def write(address, data):
    client, path = fsspec.url_to_fs(address)
    client.pipe_file(path, data)
    return address
