"""What a caller can make the server hold, or do."""

import socket
import sys
import threading
import time
from contextlib import ExitStack, contextmanager, suppress

import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageFile

from nearvote.client import Client
from nearvote.contract import LimitError, wire
from nearvote.index import Index
from nearvote.server import running
from nearvote.server.grpc.census import MALFORMED, count_entries
from nearvote.v1 import classifier_pb2 as pb
from nearvote.v1.classifier_pb2_grpc import ClassifierStub
from tests.server.support import (
    REFERENCES,
    assert_same,
    connection,
    encoded,
    health,
    metric,
    noise,
    refusal,
    request,
    small_index,
    stalling,
    wait_for,
)

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="uploads are measured through Linux's TCP_INFO")
UPLOAD = request([bytes(30 << 20)])


@contextmanager
def stalled(server, after_bytes, method=f"/{wire.SERVICE}/Classify", message=UPLOAD):
    """A call whose upload stops partway."""
    with stalling(server.address, after_bytes) as address, connection(address) as channel:
        yield channel.stream_stream(method)(iter([message.SerializeToString()]), timeout=60)


@on_linux
@pytest.mark.parametrize("method", ["Classify", "ClassifyStream", "Multiplex"])
def test_a_stalled_upload_counts_for_what_it_sent_and_is_ended(method):
    with (
        running({"a": small_index()}, metrics_port=0, upload_seconds=2) as server,
        stalled(server, 9 << 20, f"/{wire.SERVICE}/{method}") as call,
    ):
        wait_for(lambda: 7 << 20 < metric(server, "nearvote_queued_bytes") < 9 << 20)
        assert (call.code().name, "did not arrive" in call.details()) == ("DEADLINE_EXCEEDED", True)
        wait_for(lambda: metric(server, "nearvote_queued_bytes") == 0)


@on_linux
def test_uploads_find_no_room_past_the_queue_and_those_that_only_announce_take_none():
    with running({"a": small_index()}, metrics_port=0, queue_megabytes=40) as server, ExitStack() as stack:
        announced = [stack.enter_context(stalled(server, 10_000)) for _ in range(3)]
        with Client(server.address) as client:
            assert client.search(encoded(REFERENCES[4]) + bytes(15 << 20)).ids[0, 0] == 4
            sent = [stack.enter_context(stalled(server, 15 << 20)) for _ in range(6)]
            wait_for(lambda: sum(call.done() for call in sent) >= 4)
            assert {call.code().name for call in sent if call.done()} == {"UNAVAILABLE"}
            assert metric(server, "nearvote_queued_bytes") < 40 << 20
            assert client.search(REFERENCES[4]).ids[0, 0] == 4
        assert not any(call.done() for call in announced)


def test_a_stream_may_idle_past_the_time_for_an_upload():
    def slowly():
        for image in REFERENCES[:2]:
            yield request(image)
            time.sleep(1.2)

    with running({"a": small_index()}, upload_seconds=1) as server, connection(server.address) as channel:
        assert len(list(ClassifierStub(channel).ClassifyStream(slowly(), timeout=30))) == 2


@on_linux
def test_nothing_is_held_for_a_caller_without_credentials():
    name = health_pb2.HealthCheckRequest(service="x" * (30 << 20))
    with running({"a": small_index()}, token="secret") as server, connection(server.address) as channel:
        for method in ("Check", "Watch"):
            with stalled(server, 5 << 20, f"/grpc.health.v1.Health/{method}", name) as call:
                assert call.code().name == "INVALID_ARGUMENT"
        with stalled(server, 5 << 20) as call:
            assert call.code().name == "UNAUTHENTICATED"
        stub = health_pb2_grpc.HealthStub(channel)
        assert refusal(stub.Watch, name)[0] == "INVALID_ARGUMENT"
        assert refusal(stub.Check, health_pb2.HealthCheckRequest(service="other"))[0] == "NOT_FOUND"
        watches = [stub.Watch(health_pb2.HealthCheckRequest(service=one), timeout=30) for one in ("", "other")]
        assert [next(watch).status for watch in watches] == [1, health_pb2.HealthCheckResponse.SERVICE_UNKNOWN]


def nested(*numbers, content):
    for number in reversed(numbers):
        length, digits = len(content), []
        while length > 127:
            digits.append(length & 127 | 128)
            length >>= 7
        content = bytes([number << 3 | 2, *digits, length]) + content
    return content


@pytest.mark.parametrize(
    ("method", "path", "entry"),
    [
        ("Classify", (), b"\x1a\x00"),
        ("Search", (2, 2), b"\x01"),
        ("SearchStream", (4, 14), b"\x0a\x00"),
        ("Multiplex", (), b"\x0a\x00"),
        ("Multiplex", (1, 3), b"\x1a\x00"),
    ],
    ids=["images", "axes", "classes", "calls", "images of a call"],
)
def test_a_message_of_millions_of_nothings_is_refused_unparsed(monkeypatch, method, path, entry):
    monkeypatch.setattr("nearvote.server.grpc.messages.parse", lambda *_: pytest.fail("it was parsed"))
    with running({"a": small_index()}) as server, connection(server.address) as channel:
        call = channel.stream_stream(f"/{wire.SERVICE}/{method}")
        assert refusal(call, iter([nested(*path, content=entry * 2_000_000)]))[1] == "LIMIT_EXCEEDED"


@given(st.lists(st.binary(max_size=200), max_size=9), st.lists(st.integers(0, 127), min_size=1), st.integers(0, 9))
def test_entries_are_counted_at_every_depth(images, shape, classes):
    options = {"classes": {"values": [{"string": "\n\0"}] * classes}, "recall": 0.5}
    message = pb.SearchRequest(images=images, tensor={"shape": shape}, options=options).SerializeToString()
    assert count_entries(message, pb.SearchRequest.DESCRIPTOR, 10**6) == len(images) + len(shape) + 2 * classes + 5
    assert count_entries(message[:-1], pb.SearchRequest.DESCRIPTOR, 10**6) == MALFORMED


@given(st.binary(max_size=60))
def test_counting_stays_inside_any_bytes(garbage):
    assert MALFORMED <= count_entries(garbage, pb.Calls.DESCRIPTOR, 10**6) <= len(garbage)


def test_a_picture_is_judged_by_its_header_under_the_operators_limit(monkeypatch):
    palette = encoded(Image.new("P", (1100, 1000)))
    with running({"a": small_index()}, max_megapixels=1) as server, Client(server.address) as client:
        monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("it was decoded"))
        with pytest.raises(LimitError, match="row 20: 1,100,000 pixels, past the server's limit of 1,000,000"):
            client.classify([*[encoded(REFERENCES[0])] * 20, palette])


def test_replies_are_counted_truly():
    references = noise(4096, (4,))
    index = Index.build(references, np.arange(4096) % 3, names=[f"{n:04096}" for n in range(4096)], kind="flat")
    with running({"a": index}, metrics_port=0, queue_megabytes=100) as server, ExitStack() as stack:
        stub = ClassifierStub(stack.enter_context(connection(server.address)))
        _, reason, text = refusal(stub.Classify, request(references[:16], k=4096))
        assert (reason, "reply would take about 2" in text) == ("LIMIT_EXCEEDED", True)
        assert metric(server, "nearvote_batch_size_sum") == 1

        with stalling(server.address, 1 << 20, replies=True) as address, connection(address) as deaf:
            unread = ClassifierStub(deaf).Classify.future(request(references[:3], k=4096), timeout=60)
            wait_for(lambda: metric(server, "nearvote_batch_size_sum") == 4)
            wait_for(lambda: 50e6 < metric(server, "nearvote_queued_bytes") < 51e6)
            assert refusal(stub.Classify, request(references[:3], k=4096))[1] == "OVERLOADED"
            assert not unread.done()
        wait_for(lambda: metric(server, "nearvote_queued_bytes") == 0)

    with running({"a": index}) as server, Client(server.address) as client:
        assert_same(client.search(references[:9], 4096), index.search(references[:9], 4096))


def test_idle_connections_to_the_metrics_port_cost_no_threads_and_lock_nobody_out():
    with running({"a": small_index()}, metrics_port=0) as server, ExitStack() as stack:
        host, port = server.metrics_address.split(":")
        threads = threading.active_count()
        idle = [stack.enter_context(socket.create_connection((host, int(port)), 20)) for _ in range(200)]
        assert metric(server, "nearvote_index_info") == 1
        assert threading.active_count() < threads + 5
        with suppress(ConnectionResetError):
            assert idle[0].recv(1) == b""


def test_connections_grow_old_and_no_call_suffers(monkeypatch):
    peers = set()
    monkeypatch.setattr("nearvote.server.grpc.sockets.address_of", lambda peer: peers.add(peer) or peer)
    with running({"a": small_index()}, connection_seconds=0.2) as server, Client(server.address) as client:
        wait_for(lambda: client.search(REFERENCES[7]).ids[0, 0] != 7 or len(peers) > 2)
        assert len(peers) > 2
        assert health(server.address) == "SERVING"
