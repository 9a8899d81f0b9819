import json
import socket
import time
import tracemalloc
from contextlib import ExitStack

import pytest

from nearvote.contract import LIMITS, InvalidInputError
from nearvote.index import Index
from nearvote.server import running
from nearvote.server.http import bodies, connections, exchange
from nearvote.server.http.messages import Addition
from tests.server.http.support import CLASSIFY, PICTURE, call, connected, form, head, is_closed, receive, tensor
from tests.server.support import LABELS, REFERENCES, Gate, metric, noise, small_index, wait_for

MEGABYTE = bytes(1 << 20)


@pytest.fixture(scope="module")
def server():
    with running({"small": small_index()}, http_port=0, metrics_port=0) as server:
        yield server
        wait_for(lambda: held(server) == 0)


def held(server):
    return metric(server, "nearvote_queued_bytes")


def test_an_oversized_body_is_refused_in_any_framing(server):
    with connected(server, head(content_length=LIMITS.message_bytes + 1, expect="100-continue")) as sock:
        assert sock.recv(12, socket.MSG_PEEK) == b"HTTP/1.1 413"  # and not an invitation to send it
    # This client reads nothing until it has sent everything.
    for body in (MEGABYTE * 65, (MEGABYTE for _ in range(70))):
        assert call(server, "POST", CLASSIFY, body, connection="close").refusal == (413, "LIMIT_EXCEEDED")
    assert "Content-Encoding" in call(server, "POST", CLASSIFY, PICTURE, content_encoding="gzip").message


@pytest.mark.parametrize(
    ("request_bytes", "status"),
    [
        (b"\x16\x03\x01 a TLS greeting", 400),
        (b"GET /health HTTP/1.1\r\n\r\n", 400),
        (b"CONNECT localhost:1 HTTP/1.1\r\nhost: localhost\r\n\r\n", 400),
        (head(content_length=3, transfer_encoding="chunked") + b"0\r\n\r\n", 400),
        (head(transfer_encoding="chunked") + b"1\r\na\r\nzz\r\n", 400),
        (head() + b"", 400),
        (b"GET /" + b"a" * 200_000, 431),
        (head()[:-2] + b"cookie: " + b"a" * 200_000, 431),
        (head()[:-2] + b"a:\r\n" * 200, 431),
        (head(transfer_encoding="chunked") + b"0\r\n" + b"trailer: a\r\n" * 20_000, 431),
        (head(transfer_encoding="chunked") + b"1\r\na\r\n" * 70_000, 413),
    ],
    ids=range(11),
)
def test_what_is_no_reasonable_request_is_refused_in_json(server, request_bytes, status, caplog):
    with connected(server, request_bytes) as sock:
        assert receive(sock).refusal == (status, "INVALID_INPUT" if status == 400 else "LIMIT_EXCEEDED")
    assert call(server, "POST", CLASSIFY, PICTURE, cookie="a" * 30_000).status == 200
    assert not caplog.records


def test_requests_sent_ahead_are_not_hoarded(server):
    with connected(server, (head(content_length=len(PICTURE)) + PICTURE) * 100) as sock:
        reply = receive(sock)
        assert (reply.status, reply.headers["connection"]) == (200, "close")
        assert is_closed(sock)


def test_stalled_uploads_hold_only_what_they_sent_and_only_for_a_time(monkeypatch):
    monkeypatch.setattr(exchange, "LINGER_SECONDS", 0.1)
    with (
        running({"small": small_index()}, http_port=0, metrics_port=0, upload_seconds=2) as server,
        ExitStack() as stack,
    ):
        start = head(content_length=LIMITS.message_bytes) + bytes(1000)
        stalled = [stack.enter_context(connected(server, start)) for _ in range(8)]
        wait_for(lambda: held(server) == 8000)
        assert len(call(server, "POST", CLASSIFY, tensor(noise(2000))).labels) == 2000
        for sock in stalled:
            assert receive(sock).refusal == (408, "DEADLINE_EXCEEDED")
            assert is_closed(sock)
        assert held(server) == 0


def test_uploads_share_the_queues_memory():
    with running({"small": small_index()}, http_port=0, metrics_port=0, queue_megabytes=4) as server:
        with connected(server, head(content_length=4 << 20) + MEGABYTE * 2):
            wait_for(lambda: held(server) == 2 << 20)
            refused = call(server, "POST", CLASSIFY, (MEGABYTE for _ in range(3)))
            assert (*refused.refusal, refused.headers["retry-after"]) == (503, "OVERLOADED", "1")
            assert call(server, "POST", CLASSIFY, PICTURE).status == 200
        wait_for(lambda: held(server) == 0)


def test_a_reply_that_nobody_takes_is_counted_and_then_dropped():
    index = Index.build(REFERENCES, LABELS, names=[f"{row:4000}" for row in range(300)])
    body = json.dumps(tensor(noise(25))).encode()
    with running({"small": index}, http_port=0, metrics_port=0, upload_seconds=2) as server:
        with connected(server, head(f"{CLASSIFY}?k=300", content_length=len(body)) + body) as sock:
            sock.recv(1)
            assert held(server) > 25 * 300 * 4000
            wait_for(lambda: held(server) == 0)
        too_long = call(server, "POST", f"{CLASSIFY}?k=300", tensor(noise(300)))
        assert too_long.refusal == (413, "LIMIT_EXCEEDED")


def test_a_caller_who_leaves_in_the_middle_of_a_reply_is_no_fault(server, caplog):
    body = json.dumps(tensor(noise(100))).encode()
    for _ in range(5):
        with connected(server, head(f"{CLASSIFY}?k=300", content_length=len(body)) + body) as sock:
            sock.recv(1)
    wait_for(lambda: held(server) == 0)
    assert not caplog.records


def test_an_old_connection_is_closed_by_a_reply():
    with running({"small": small_index()}, http_port=0, connection_seconds=1) as server, connected(server) as sock:

        def is_told_to_close():
            sock.sendall(head("/health", "GET"))
            return receive(sock).headers["connection"] == "close"

        wait_for(is_told_to_close)
        assert is_closed(sock)


def test_silent_connections_are_closed(server, monkeypatch):
    monkeypatch.setattr(connections, "HEAD_SECONDS", 0.5)
    monkeypatch.setattr(connections, "IDLE_SECONDS", 0.5)
    with connected(server) as mute, connected(server, head("/health", "GET")) as idle:
        assert receive(idle).status == 200
        with connected(server, head()[:-2]) as dripping, pytest.raises(ConnectionError):  # noqa: PT012
            for _ in range(600):
                dripping.sendall(b"a")
                time.sleep(0.05)
        assert is_closed(mute)
        assert is_closed(idle)


def test_the_quietest_connection_makes_way_but_never_one_that_awaits_an_answer(monkeypatch):
    monkeypatch.setattr(connections, "MOST_CONNECTIONS", 6)
    monkeypatch.setattr(connections, "HEAD_SECONDS", 600)
    gate, body = Gate(monkeypatch), json.dumps(tensor(REFERENCES[0])).encode()
    with running({"small": small_index()}, http_port=0) as server, ExitStack() as stack:
        waiting = stack.enter_context(connected(server, head(content_length=len(body)) + body))
        wait_for(lambda: gate.batches)
        idle = [stack.enter_context(connected(server)) for _ in range(30)]
        assert call(server, "GET", "/health").status == 200
        assert all(map(is_closed, idle[:26]))
        gate.open()
        assert receive(waiting).status == 200


def test_work_is_dropped_when_its_caller_leaves_or_its_time_is_up(monkeypatch, caplog):
    gate, body = Gate(monkeypatch), json.dumps(tensor(REFERENCES[0])).encode()
    with running({"small": small_index()}, http_port=0, metrics_port=0) as server:
        with connected(server, head(content_length=len(body)) + body) as first:
            wait_for(lambda: gate.batches)
            with connected(server, head(content_length=len(body)) + body):
                wait_for(lambda: metric(server, "nearvote_queued_calls") == 2)
            wait_for(lambda: metric(server, "nearvote_queued_calls") == 1)
            assert call(server, "POST", f"{CLASSIFY}?timeout=0.05", body).refusal == (504, "DEADLINE_EXCEEDED")
            gate.open()
            assert receive(first).status == 200
        assert gate.batches == [1]
    assert not [record for record in caplog.records if record.levelname != "INFO"]


@pytest.mark.parametrize(
    ("start", "unit", "end", "words"),
    [
        (b'{"images": [', b'"",', b'""]}', "values"),
        (b'{"labels": [', b"999,", b'0], "vectors": [[0]]}', "values"),
        (b'{"attributes": {"a": [', b"999,", b'0]}, "vectors": [[0]]}', "values"),
        (b'{"vectors": [', b"0,", b"0]}", "numbers"),
        (b'{"vectors": [[], ', b"0.5,", b"0]}", "numbers"),
        (b'{"vectors": [', b"[], ", b"[]]}", "queries"),
        (b'{"vectors": ', b"[", b"", "nested"),
        (form([("images", b"")])[:-9], form([("images", b"")])[:-9], b"--cut--", "parts"),
        (b'--cut\r\nContent-Disposition: form-data; name="labels"\r\n\r\n', b"a", b"\r\n--cut--", "text"),
    ],
    ids=range(9),
)
def test_a_body_that_would_swell_is_refused_before_it_does(start, unit, end, words):
    body = start + unit * ((20 << 20) // len(unit)) + end
    tracemalloc.start()
    try:
        with pytest.raises(InvalidInputError, match=words):
            bodies.parse_upload(body, b"multipart/form-data; boundary=cut", Addition)
        assert tracemalloc.get_traced_memory()[1] < len(body) / 3
    finally:
        tracemalloc.stop()
