import asyncio
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from nearvote.client import AsyncClient, Client, Tls, channels, retries
from nearvote.contract import DeadlineError, InvalidInputError, NearvoteError, NotFoundError, UnavailableError
from nearvote.server import running
from tests.server.support import LABELS, REFERENCES, Gate, metric, small_index, stalling, wait_for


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
def test_a_deadline(connect, monkeypatch, queries):
    gate = Gate(monkeypatch)
    with running({"held": small_index()}) as server:
        with pytest.raises(DeadlineError):
            connect(server.address, timeout=0.2).classify(queries)
        gate.open()


@pytest.mark.parametrize("count", [1, 300], ids=["one request", "a stream"])
def test_a_refusal_is_retried(connect, monkeypatch, count):
    gate = Gate(monkeypatch)
    with running({"held": small_index()}, queue_calls=1, metrics_port=0) as server, ThreadPoolExecutor() as pool:

        def open_after_a_refusal():
            wait_for(lambda: metric(server, "nearvote_errors_total", reason="OVERLOADED"))
            gate.open()

        with Client(server.address) as other:
            waits = [pool.submit(other.classify, REFERENCES[0]), pool.submit(open_after_a_refusal)]
            wait_for(lambda: gate.batches)
            assert (connect(server.address).classify(REFERENCES[:count], 1).labels == LABELS[:count]).all()
            for wait in waits:
                wait.result()


def refusing(monkeypatch, seconds):
    """Make servers drain for this long, as if a slow call were in progress."""

    async def drain(service, _):
        service.is_draining = True
        await asyncio.sleep(seconds)

    monkeypatch.setattr("nearvote.server.lifecycle._drain", drain)


def test_calls_that_start_while_the_server_drains_end_when_it_exits(monkeypatch):
    async def awaited(address):
        async with AsyncClient(address, timeout=3) as client:
            await client.search(REFERENCES)

    def call(number, address):
        time.sleep(0.05 + 0.02 * number)
        with suppress(UnavailableError, DeadlineError):
            if number == 5:  # one loop is enough: gRPC wakes every loop for each event
                return asyncio.run(awaited(address))
            with Client(address, timeout=3) as client:
                return client.search(REFERENCES)

    refusing(monkeypatch, 0.3)
    with running({"digits": small_index()}) as server:
        callers = [threading.Thread(target=call, args=(number, server.address), daemon=True) for number in range(12)]
        for caller in callers:
            caller.start()
    wait_for(lambda: not any(caller.is_alive() for caller in callers))


def shy(monkeypatch, refused):
    """Make the engine unavailable at the batches whose numbers are in `refused`."""

    def holds(_):
        if len(gate.batches) in refused:
            raise UnavailableError("Not now.")

    gate = Gate(monkeypatch, holds)
    return gate


def paced(client, batches):
    """Either client's stream of batches that take their time."""

    async def awaited():
        while (batch := await asyncio.to_thread(next, batches, None)) is not None:
            yield batch

    return client.classify_stream(batches if isinstance(client, Client) else awaited(), 1)


def test_a_retried_stream_sends_every_batch_once_and_waits_for_no_more(connect, monkeypatch):
    answered = threading.Event()

    def batches():
        yield REFERENCES[:2]
        assert answered.wait(30)  # as a camera might: the failed attempts are all still waiting for this
        yield from (REFERENCES[2:5], REFERENCES[5:6])

    shy(monkeypatch, {1, 2})
    with running({"shy": small_index()}) as server:
        found = []
        for votes in paced(connect(server.address), batches()):
            answered.set()
            found.append(votes.neighbors.ids[:, 0].tolist())
    assert found == [[0, 1], [2, 3, 4], [5]]


def test_a_stream_that_has_had_a_reply_is_not_retried(connect, monkeypatch):
    answered = threading.Event()

    def batches():
        yield REFERENCES[:2]
        assert answered.wait(30)
        yield REFERENCES[2:5]

    shy(monkeypatch, {2})
    with running({"shy": small_index()}) as server:
        stream = paced(connect(server.address), batches())
        next(stream)
        answered.set()
        with pytest.raises(UnavailableError, match="at present"):
            next(stream)


@pytest.mark.parametrize(("failures_before", "attempts"), [(0, 5), (60, 1)])
def test_five_attempts_unless_most_calls_fail(connect, monkeypatch, failures_before, attempts):
    monkeypatch.setattr("nearvote.client.retries._PAUSES", [pause / 100 for pause in retries._PAUSES])
    gate = shy(monkeypatch, range(999))
    with running({"shy": small_index()}) as server:
        client = connect(server.address)
        for _ in range(failures_before + 1):
            gate.batches.clear()
            with pytest.raises(UnavailableError, match="at present"):
                client.classify(REFERENCES[0])
    assert len(gate.batches) == attempts


def test_a_machine_that_vanishes_ends_a_stream_that_has_no_deadline(connect, monkeypatch):
    for name in ("keepalive_time_ms", "keepalive_timeout_ms", "http2.ping_timeout_ms"):
        assert channels._OPTIONS[f"grpc.{name}"] <= 30_000
        monkeypatch.setitem(channels._OPTIONS, f"grpc.{name}", 1500)
    with running({"a": small_index()}) as server, stalling(server.address, 10_000) as address:
        stream = connect(address).classify_stream(REFERENCES)
        next(stream)
        with pytest.raises(UnavailableError):
            list(stream)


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
