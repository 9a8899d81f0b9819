"""`nearvote build --ray local` and `nearvote serve --ray local`, as a user runs them."""

import ipaddress
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from nearvote.client import Client
from nearvote.contract import UnavailableError
from nearvote.index import Index
from tests import oracle
from tests.cluster.sealed.waiting import wait_until

NEARVOTE = [sys.executable, "-m", "nearvote.cli"]
IMAGES = np.random.default_rng(0).integers(256, size=(110, 8, 8), dtype=np.uint8)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("local")
    np.savez(root / "data.npz", images=IMAGES[:101], labels=np.arange(101) % 3)
    options = ["--out", root / "index", "--kind", "sieve", "--shards", "2", "--ray", "local"]
    subprocess.run([*NEARVOTE, "build", root / "data.npz", *options], check=True)
    return root / "index"


@pytest.fixture(scope="module")
def server(folder):
    command = [*NEARVOTE, "serve", folder, "--ray", "local", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            process.address = process.stdout.readline().split()[-1]
            yield process
        finally:
            process.kill()


@pytest.fixture(scope="module")
def client(server):
    with Client(server.address) as client:
        yield client


def processes(title):
    """Those in this namespace whose command holds `title`."""
    found = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            if title in path.read_text():
                found.append(int(path.parent.name))
    return found


def test_the_client_gets_exact_answers(client):
    found = client.search(IMAGES[101:], 60)
    np.testing.assert_array_equal(found.ids, oracle.nearest(IMAGES[:101], IMAGES[101:], 60, "l2")[0])
    assert client.info().shards == len(processes("ray::ShardActor")) == 2


def test_nothing_listens_beyond_loopback(server):
    listing = subprocess.run(["ss", "-Hltun"], capture_output=True, text=True, check=True).stdout
    hosts = [line.split()[4].rpartition(":")[0].strip("[]").removeprefix("::ffff:") for line in listing.splitlines()]
    assert len(hosts) > 5
    assert all(host != "*" and ipaddress.ip_address(host).is_loopback for host in hosts), listing


def test_another_process_needs_the_token_to_join(server):
    listing = subprocess.run(["ss", "-Hltnp"], capture_output=True, text=True, check=True).stdout
    port = next(line for line in listing.splitlines() if "gcs_server" in line).split()[3].rpartition(":")[2]
    join = f"from nearvote.cluster.connection import *; keep_private(); connect('127.0.0.1:{port}')"
    result = subprocess.run([sys.executable, "-c", join], capture_output=True, text=True, timeout=90)
    assert "UnauthenticatedError" in result.stderr


def test_health_follows_a_lost_shard(server, client):
    with grpc.insecure_channel(server.address) as channel:

        def serving():
            reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
            return reply.status == reply.SERVING

        # While its files are away the restarted actor can't load, which holds the shard down for as long as needed.
        shard_files = {path: path.with_suffix(".away") for path in Path(server.args[4]).glob("*engine*")}
        for path, away in shard_files.items():
            path.rename(away)
        os.kill(processes("ray::ShardActor")[0], signal.SIGKILL)
        wait_until(lambda: not serving())
        with pytest.raises(UnavailableError):
            client.classify(IMAGES[0])
        for path, away in shard_files.items():
            away.rename(path)
        wait_until(serving)
    assert client.search(IMAGES[[0, 100]], 1).ids.tolist() == [[0], [100]]


def test_a_change_keeps_the_actors_and_a_new_build_ends_them(folder, client):
    old = set(processes("ray::ShardActor"))
    with Index.edit(folder) as index:
        index.set(k=3)
        index.add(IMAGES[101], 0)
    wait_until(lambda: client.search(IMAGES[101]).ids.shape == (1, 3))
    assert client.search(IMAGES[101]).ids[0, 0] == 101
    assert set(processes("ray::ShardActor")) == old

    Index.build(IMAGES[:50], np.arange(50) % 3, shards=2).save(folder, force=True)
    wait_until(lambda: client.info().count == 50)
    wait_until(lambda: not old & set(processes("ray::ShardActor")))


def test_sigterm_ends_the_server_and_its_ray(server):
    server.terminate()
    assert server.wait(40) == 0  # a Ray that is lost, and not shut down, holds its driver for a minute
    wait_until(lambda: not processes("ray::") + processes("raylet") + processes("gcs_server"))


def test_nothing_tried_to_reach_another_host(server):
    names, counts = (line.split() for line in Path("/proc/net/snmp").read_text().splitlines()[:2])
    assert counts[names.index("OutNoRoutes")] == "0"
