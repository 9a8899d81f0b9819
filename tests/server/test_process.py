"""`nearvote serve` as a process of its own."""

import json
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from nearvote.cli import main
from nearvote.client import Client
from nearvote.contract import UnauthenticatedError, UnavailableError
from nearvote.index import Index
from tests import oracle
from tests.server.support import (
    LABELS,
    REFERENCES,
    Process,
    encoded,
    health,
    metric,
    noise,
    serving,
    small_index,
    wait_for,
)


@pytest.fixture
def folder(tmp_path):
    small_index().save(tmp_path / "索引")
    return tmp_path / "索引"


def test_twenty_reloads_under_load_give_no_failed_or_mixed_answer(folder):
    """Each version has its own references and labels, so any row from another one would show."""
    queries, done = noise(60, seed=99), threading.Event()
    expected, seen = {}, {1: set(), 40: set(), 20_000: set()}

    def publish(number):
        references = noise(300, seed=number)
        index = Index.build(references, LABELS + 10 * number, k=1)
        ids = oracle.nearest(references, queries, 1, "l2")[0][:, 0]
        expected[index.version] = ids, LABELS[ids] + 10 * number
        index.save(folder, force=True)
        return index.version

    def load(client, count):
        rows = np.arange(count) % len(queries)
        while not done.is_set():
            votes = client.classify(queries[rows])
            ids, labels = expected[votes.neighbors.version]
            assert np.array_equal(votes.neighbors.ids[:, 0], ids[rows])
            assert np.array_equal(votes.labels, labels[rows])
            assert np.array_equal(votes.classes[votes.probabilities.argmax(axis=1)], labels[rows])
            seen[count].add(votes.neighbors.version)

    publish(0)
    with (
        serving(folder, "--port", 0, "--reload-seconds", 0.01) as server,
        Client(server.address, "索引") as client,
        ThreadPoolExecutor() as pool,
    ):
        loads = [pool.submit(load, client, count) for count in seen]
        try:
            for number in range(1, 21):
                version = publish(number)
                wait_for(lambda version=version: version in seen[1] or any(one.done() for one in loads))
        finally:
            done.set()
        for one in loads:
            one.result()
        wait_for(lambda: len(server.events("loaded")) == 21)
        assert len(seen[20_000]) > 1
        assert not server.events("reload_failed")


def test_sigterm_drains_and_a_client_outlives_the_restart(folder):
    queries = np.tile(REFERENCES, (300, 1, 1))
    with serving(folder, "--port", 0, "--metrics-port", 0) as first, Client(first.address) as client:
        with ThreadPoolExecutor() as pool:
            split = pool.submit(client.search, queries, 1)
            wait_for(lambda: metric(first, "nearvote_batch_size_count"))
            first.send_signal(signal.SIGTERM)
            assert np.array_equal(split.result().ids[:, 0], np.arange(len(queries)) % 300)
        assert first.wait(30) == 0
        first.reader.join()
        assert [json.loads(line).get("event") for line in first.lines[-3:]] == ["loaded", "ready", "draining"]

        with pytest.raises(UnavailableError):
            client.classify(REFERENCES[0])
        with serving(folder, "--port", first.address.rpartition(":")[2]):
            assert client.search(REFERENCES[8]).ids[0, 0] == 8


def test_options_from_the_environment_and_a_port_in_use(folder):
    variables = {
        "NEARVOTE_PORT": "tcp://192.0.2.1:50051",
        "NEARVOTE_SERVE_PORT": "0",
        "NEARVOTE_SERVE_INDEXES": f"one={folder} two={folder}",
        "NEARVOTE_SERVE_TOKEN": "from-the-environment",
    }
    with serving(**variables) as server:
        assert server.address.startswith("127.0.0.1:")
        with Client(server.address, token="from-the-environment") as client:
            assert list(client.indexes()) == ["one", "two"]
        with Client(server.address) as client, pytest.raises(UnauthenticatedError):
            client.indexes()

        with Process(folder, "--port", server.address.rpartition(":")[2]) as second:
            assert second.wait(60) == 1
            second.reader.join()
        assert len(second.lines) == 1
        assert "the port is in use" in second.lines[0]
        assert health(server.address) == "SERVING"
        server.send_signal(signal.SIGINT)
        assert server.wait(30) == 0


STUCK = """
import sys, time
from nearvote.cli import main
from nearvote.server.served import {0}
{0}.{1} = lambda *_, **__: print("stuck", flush=True) or time.sleep(600)
sys.exit(main(sys.argv[1:]))
"""


@pytest.mark.parametrize("stage", [("Served", "__init__"), ("Version", "prepare")], ids=["loading", "decoding"])
def test_sigterm_ends_it_though_a_thread_never_would(folder, stage):
    command = [sys.executable, "-c", STUCK.format(*stage), "serve", folder, "--port=0", "--drain-seconds=0.2"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as server:
        try:
            if (line := server.stdout.readline()) != "stuck\n":
                with Client(line.split()[-1], timeout=3) as client, ThreadPoolExecutor() as pool:
                    pool.submit(client.classify, encoded(REFERENCES[0]))
                    assert server.stdout.readline() == "stuck\n"
                    server.terminate()
            server.terminate()
            assert server.wait(60) == 0
        finally:
            server.kill()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["a/index", "b/index"], "two indexes are named 'index'"),
        (["index", "--host", "192.0.2.1"], "needs TLS"),
        (["index", "--replicas", "2"], "needs --ray"),
        (["index", "--workers", "2", "--ray", "local"], "use --replicas"),
        (["index", "--max-megapixels", "nan"], "above 0"),
        (["index", "--host", "192.0.2.1", "--insecure", "--writable"], "--write-token-file"),
        (["index", "--port", "70000"], "65535"),
        (["index", "--token-file", "absent"], "absent"),
    ],
)
def test_a_mistake_on_the_command_line(capsys, monkeypatch, arguments, cause):
    monkeypatch.setattr("nearvote.server.serve", lambda *_: pytest.fail("it went on to listen"))
    monkeypatch.setenv("GRPC_VERBOSITY", "NONE")
    assert main(["serve", *arguments]) != 0
    assert cause in capsys.readouterr().err
