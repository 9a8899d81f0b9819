"""Several processes on one port, and a server that is killed while it is taught."""

import os
import signal
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import grpc
import pytest

from benchmarks.endurance import endure
from nearvote.client import Client
from nearvote.index import Index
from tests.server.support import LABELS, REFERENCES, Process, health, metric, noise, serving, small_index, wait_for

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="workers need Linux")


def workers_of(server):
    children = Path(f"/proc/{server.pid}/task/{server.pid}/children").read_text().split()
    return [int(pid) for pid in children if b"spawn_main" in Path(f"/proc/{pid}/cmdline").read_bytes()]


def is_alive(pid):
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


def test_workers_share_the_port_the_files_the_writes_health_and_metrics(tmp_path):
    Index.build(noise(300, (64, 64)), LABELS).save(tmp_path)
    ports = ("--port", 0, "--metrics-port", 0, "--health-port", 0)
    with serving(f"a={tmp_path}", "--workers", 2, "--writable", *ports) as server, ExitStack() as stack:
        assert health(server.health_address) == health(server.address) == "SERVING"
        clients = [stack.enter_context(Client(server.address)) for _ in range(24)]
        for number, image in enumerate(noise(24, (64, 64), seed=1)):  # each is seen at once, through whichever worker
            assert clients[number].add(image, 100 + number).tolist() == [300 + number]
            assert clients[number - 1].classify(image, 1).labels[0] == 100 + number
        calls = [metric(server, "nearvote_calls_total", method="Classify", worker=worker) for worker in "01"]
        assert (sum(calls), min(calls) > 0) == (24, True)
        first, second = workers_of(server)
        assert all(str(tmp_path) in Path(f"/proc/{pid}/maps").read_text() for pid in (first, second))

        with Process(tmp_path, "--workers", 2, "--port", server.address.rpartition(":")[2]) as rival:
            assert rival.wait(60) == 1
            rival.reader.join()
        assert "the port is in use" in rival.lines[-1]

        os.kill(first, signal.SIGKILL)
        assert all(client.info().count == 324 for client in clients)
        wait_for(lambda: server.events("worker_lost") and len(server.events("loaded")) == 3, 90)
        assert health(server.health_address) == "SERVING"

        workers = workers_of(server)
        server.terminate()
        assert server.wait(60) == 0
        assert not any(map(is_alive, workers))


def test_workers_end_with_their_supervisor(tmp_path):
    small_index().save(tmp_path)
    with serving(tmp_path, "--workers", 2, "--port", 0) as server:
        workers = workers_of(server)
        server.kill()
        wait_for(lambda: len(workers) == 2 and not any(map(is_alive, workers)))
        with pytest.raises(grpc.RpcError):
            health(server.address)


def test_no_acknowledged_write_is_lost_or_doubled_when_the_server_is_killed(tmp_path):
    Index.build(REFERENCES, LABELS).save(tmp_path)
    report = endure(tmp_path, noise(1000, seed=3), spell_seconds=1, kills=2, teachers=2, askers=2)
    assert report.writes > 10
    assert report.reads > 10
    assert not report.faults
