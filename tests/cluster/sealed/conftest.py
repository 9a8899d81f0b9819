import os
import shutil
import socket
import tempfile
from pathlib import Path

import pytest


@pytest.fixture(scope="session", autouse=True)
def sealed():
    routes = Path("/proc/net/route")
    if "second" not in dict(socket.if_nameindex()).values() or routes.read_text().splitlines()[1:]:
        pytest.skip("starts Ray, so it runs only in the namespace that test_on_ray.py makes")
    os.environ["RAY_TMPDIR"] = tempfile.mkdtemp()  # short, since Ray puts Unix sockets under it
    os.environ.pop("RAY_AUTH_TOKEN", None)
    yield
    shutil.rmtree(os.environ.pop("RAY_TMPDIR"), ignore_errors=True)
