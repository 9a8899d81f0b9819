"""Mistakes that are caught before Ray starts."""

import socket
import subprocess
import sys

import numpy as np
import pytest

from nearvote.cluster import connection, open_on_ray
from nearvote.contract import InvalidInputError, NotFoundError, UnavailableError, UnsupportedError
from nearvote.index import Index


@pytest.fixture
def folder(tmp_path):
    Index.build(np.eye(6), range(6), shards=2).save(tmp_path)
    return tmp_path


@pytest.fixture(autouse=True)
def without_ray(monkeypatch):
    """Ray must never start outside the namespace, should one of these checks break."""
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.setattr(connection, "find_spec", lambda name: True)


def test_a_missing_extra_is_named(folder, monkeypatch):
    monkeypatch.setattr(connection, "find_spec", lambda name: None)
    with pytest.raises(UnsupportedError, match=r"install .\.\[ray\]"):
        open_on_ray(folder, "local")


def test_a_wrong_path_or_count_is_named(folder):
    with pytest.raises(NotFoundError, match="typo"):
        open_on_ray(folder / "typo", "local")
    with pytest.raises(InvalidInputError, match="replicas"):
        open_on_ray(folder, "local", replicas=0)


@pytest.mark.parametrize("address", ["", "localhost", "ray://localhost:10001", "localhost:http", "localhost:70000"])
def test_a_malformed_address_is_named(folder, address):
    with pytest.raises(InvalidInputError, match="host:port, 'auto' or 'local'"):
        open_on_ray(folder, address)


def test_an_address_where_nothing_listens_fails_at_once(folder):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        with pytest.raises(UnavailableError, match=f"No Ray answers at {address}"):
            open_on_ray(folder, address)


def test_importing_the_package_does_not_load_ray():
    subprocess.run([sys.executable, "-c", "import sys, nearvote.cluster; sys.exit('ray' in sys.modules)"], check=True)
