import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from nearvote.client import Client, Tls
from nearvote.contract import DeadlineError, InvalidInputError, NearvoteError, NotFoundError, UnavailableError
from nearvote.server import running
from tests.server.support import LABELS, REFERENCES, GatedIndex, metric, wait_for


def test_importing_it_loads_no_engine():
    code = "import sys, nearvote.client; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "grpc" in loaded
    assert not {"faiss", "numba", "PIL", "nearvote.index"} & set(loaded)


def test_no_server(connect):
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unanswered.getsockname()[1]}"
        with pytest.raises(UnavailableError, match=f"No server answers at {address}"):
            connect(address).classify(REFERENCES[0])


def test_a_wrong_or_missing_name_lists_the_indexes(connect, server):
    with pytest.raises(NotFoundError, match=r"'gray'.*grey, colour"):
        connect(server.address, "gray").classify(REFERENCES[0])
    with pytest.raises(InvalidInputError, match="name one: grey, colour"):
        connect(server.address).info()


@pytest.mark.parametrize("queries", [REFERENCES[0], REFERENCES], ids=["one request", "a stream"])
def test_a_deadline(connect, queries):
    index = GatedIndex.create()
    with running({"held": index}) as server:
        with pytest.raises(DeadlineError):
            connect(server.address, timeout=0.2).classify(queries)
        index.gate.set()


@pytest.mark.parametrize("count", [1, 300], ids=["one request", "a stream"])
def test_a_refusal_is_retried(connect, count):
    index = GatedIndex.create()
    with running({"held": index}, queue_calls=1, metrics_port=0) as server, ThreadPoolExecutor() as pool:

        def open_after_a_refusal():
            wait_for(lambda: metric(server, "nearvote_errors_total", reason="OVERLOADED"))
            index.gate.set()

        with Client(server.address) as other:
            waits = [pool.submit(other.classify, REFERENCES[0]), pool.submit(open_after_a_refusal)]
            wait_for(lambda: index.batches)
            assert (connect(server.address).classify(REFERENCES[:count], 1).labels == LABELS[:count]).all()
            for wait in waits:
                wait.result()


def test_threads_share_a_client(server):
    with Client(server.address, "grey") as client, ThreadPoolExecutor(16) as pool:
        found = pool.map(lambda image: client.search(image, 1).ids.item(), REFERENCES)
        assert list(found) == list(range(300))


def test_leaving_a_stream_stops_reading_its_source(server):
    ended = threading.Event()

    def endless():
        try:
            while True:
                yield REFERENCES[0]
        finally:
            ended.set()

    with Client(server.address, "grey") as client:
        for _ in client.classify_stream(endless()):
            break
        assert ended.wait(20)
    wait_for(lambda: metric(server, "nearvote_queued_calls") == 0)


def test_a_closed_client(connect, server):
    client = connect(server.address, "grey")
    client.close()
    with pytest.raises(NearvoteError, match="closed"):
        client.classify(REFERENCES[0])


@pytest.mark.parametrize(
    ("address", "options", "cause"),
    [
        ("localhost", {}, "HOST:PORT"),
        ("http://localhost:1", {}, "HOST:PORT"),
        ("localhost:99999", {}, "HOST:PORT"),
        ("localhost:1", {"timeout": 0}, "timeout"),
        ("localhost:1", {"token": ""}, "token"),
        ("localhost:1", {"token": "two\nlines"}, "token"),
        ("localhost:1", {"tls": Tls(ca="no-such.pem")}, "no-such.pem"),
        ("localhost:1", {"tls": Tls(ca=__file__)}, "PEM"),
        ("localhost:1", {"tls": Tls(cert=__file__)}, "both"),
        ("192.0.2.1:1", {"token": "secret"}, "in the clear"),
        ("localhost.example:1", {"token": "secret"}, "in the clear"),
    ],
)
def test_what_is_refused_before_any_channel_exists(connect, monkeypatch, address, options, cause):
    for api in ("grpc", "grpc.aio"):
        for kind in ("insecure", "secure"):
            monkeypatch.setattr(f"{api}.{kind}_channel", lambda *_: pytest.fail("a channel was opened"))
    with pytest.raises(InvalidInputError, match=cause):
        connect(address, **options)


def test_a_token_for_loopback_never_goes_through_a_proxy(server, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        monkeypatch.setenv("grpc_proxy", f"http://127.0.0.1:{proxy.getsockname()[1]}")
        monkeypatch.setenv("no_grpc_proxy", "none.example")
        with Client(server.address, "grey", token="secret", timeout=5) as client:
            assert client.info().count == 300
