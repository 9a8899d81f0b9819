"""The queue, with the engine held up at chosen moments so that nothing depends on timing."""

import queue
import threading
from contextlib import ExitStack
from types import SimpleNamespace

import grpc
import numpy as np
import pytest

from nearvote.contract import wire
from nearvote.server import running
from nearvote.v1 import classifier_pb2 as pb
from nearvote.v1.classifier_pb2_grpc import ClassifierStub
from tests.server.support import (
    REFERENCES,
    GatedIndex,
    assert_same,
    health,
    metric,
    noise,
    refusal,
    small_index,
    tensor,
    wait_for,
)


def request(queries, **options):
    return pb.ClassifyRequest(tensor=tensor(queries), options=options)


@pytest.fixture
def start():
    with ExitStack() as stack:

        def start(holds=lambda queries: True, **options):
            index = GatedIndex.create(holds)
            server = stack.enter_context(running({"held": index}, metrics_port=0, **options))
            stack.callback(index.gate.set)
            stub = ClassifierStub(stack.enter_context(grpc.insecure_channel(server.address)))

            def send(*requests, queued, timeout=30):
                calls = [stub.Classify.future(one, timeout=timeout) for one in requests]
                wait_for(lambda: metric(server, "nearvote_queued_calls") == queued and index.batches)
                return calls

            return SimpleNamespace(index=index, server=server, stub=stub, send=send)

        yield start


def test_calls_that_wait_are_merged_and_each_gets_its_own_answer(start):
    held = start()
    waiting = [(REFERENCES[row], {}) for row in range(8)] + [(REFERENCES[8:11], {})]
    waiting += [(REFERENCES[row], {"k": 2}) for row in range(4)]
    calls = held.send(request(REFERENCES[0], k=1), queued=1)
    calls += held.send(*(request(queries, **options) for queries, options in waiting), queued=14)
    held.index.gate.set()
    replies = [call.result() for call in calls[1:]]
    assert sorted(held.index.batches) == [1, 4, 11]
    for reply, (queries, options) in zip(replies, waiting, strict=True):
        assert_same(wire.decode_votes(reply, held.index.classes), held.index.classify(queries, **options))


def test_a_bad_request_does_not_fail_those_merged_with_it(start):
    held = start()
    images = REFERENCES[:6].astype(np.float32)
    images[3, 0, 0] = np.nan
    calls = held.send(request(REFERENCES[0]), queued=1) + held.send(*map(request, images), queued=7)
    held.index.gate.set()
    bad = calls.pop(4)
    assert [call.result().neighbors.ids[0] for call in calls[1:]] == [0, 1, 2, 4, 5]
    assert (bad.code().name, "row 0" in bad.details()) == ("INVALID_ARGUMENT", True)
    assert 6 in held.index.batches


def test_a_queue_full_of_calls_refuses_at_once_and_recovers(start):
    held = start(queue_calls=4)
    calls = held.send(*[request(REFERENCES[0])] * 4, queued=4)
    assert refusal(held.stub.Classify, request(REFERENCES[0]))[:2] == ("UNAVAILABLE", "OVERLOADED")
    assert refusal(held.stub.ClassifyStream, iter([request(REFERENCES[0])]))[:2] == ("UNAVAILABLE", "OVERLOADED")
    assert health(held.server.address) == "SERVING"
    held.index.gate.set()
    assert all(call.result().neighbors.ids[0] == 0 for call in calls)
    assert refusal(held.stub.Classify, request(REFERENCES[0]))[0] == "OK"
    assert metric(held.server, "nearvote_queued_bytes") == 0


@pytest.mark.parametrize("bound", [{"queue_megabytes": 1}, {"queue_calls": 12}])
def test_large_requests_fill_only_their_share_and_starve_nothing(start, bound):
    held = start(holds=lambda queries: len(queries) > 1, **bound)
    large = request(noise(1000))
    calls = held.send(large, large, large, queued=3)
    assert refusal(held.stub.Classify, large)[:2] == ("UNAVAILABLE", "OVERLOADED")
    assert held.stub.Classify(request(REFERENCES[5]), timeout=20).neighbors.ids[0] == 5
    assert health(held.server.address) == "SERVING"
    assert not any(call.done() for call in calls)


def test_an_announced_request_holds_its_room_and_is_refused_before_it_is_sent(start):
    held = start(queue_megabytes=40)
    held.index.gate.set()
    announcement, unsent = [(wire.SIZE_HEADER, str(20 << 20))], queue.Queue()
    with grpc.insecure_channel(held.server.address) as channel:
        upload = channel.stream_unary(f"/{wire.SERVICE}/Classify")
        first = upload.future(iter(unsent.get, None), metadata=announcement, timeout=30)
        wait_for(lambda: metric(held.server, "nearvote_queued_bytes") == 20 << 20)
        never = threading.Event()
        assert refusal(upload, iter(never.wait, True), metadata=announcement)[:2] == ("UNAVAILABLE", "OVERLOADED")
        never.set()
        assert refusal(held.stub.Classify, request(REFERENCES[0]))[0] == "OK"
        unsent.put(request(REFERENCES[7]).SerializeToString())
        unsent.put(None)
        assert pb.ClassifyResponse.FromString(first.result()).neighbors.ids[0] == 7
        assert refusal(upload, iter([]), metadata=announcement)[0] == "INVALID_ARGUMENT"
    assert metric(held.server, "nearvote_queued_bytes") == 0


def test_a_modest_batch_overtakes_a_huge_one(start):
    held = start()
    calls = held.send(request(noise(30_000), k=1), queued=1) + held.send(request(noise(21), k=2), queued=2)
    held.index.gate.set()
    assert [len(call.result().known) for call in calls] == [30_000, 21]
    assert held.index.batches.index(21) <= 2 < len(held.index.batches) - 5


@pytest.mark.parametrize("ends", ["cancelled", "expired"])
def test_work_for_an_ended_call_is_dropped(start, ends):
    held = start()
    timeout = 30 if ends == "cancelled" else 1
    calls = held.send(request(noise(20_000)), request(noise(50), k=1), queued=2, timeout=timeout)
    for call in calls if ends == "cancelled" else []:
        call.cancel()
    wait_for(lambda: metric(held.server, "nearvote_queued_calls") == 0)
    held.index.gate.set()
    held.stub.Classify(request(noise(21)))
    assert sum(held.index.batches[1:]) == 21


def test_a_stream_under_way_is_slowed_by_a_full_queue_and_not_broken(start):
    held = start(queue_calls=2)
    replies = held.stub.ClassifyStream(map(request, REFERENCES[:100]), timeout=30)
    wait_for(lambda: metric(held.server, "nearvote_calls_total", method="ClassifyStream") == 3)
    assert metric(held.server, "nearvote_queued_calls") == 2
    held.index.gate.set()
    assert [reply.neighbors.ids[0] for reply in replies] == list(range(100))


def test_a_stream_is_read_only_so_far_ahead_and_dropped_when_cancelled(start):
    held = start()
    replies = held.stub.ClassifyStream(map(request, REFERENCES), timeout=30)
    wait_for(lambda: metric(held.server, "nearvote_queued_calls") == 64)
    assert metric(held.server, "nearvote_calls_total", method="ClassifyStream") == 64
    replies.cancel()
    wait_for(lambda: metric(held.server, "nearvote_queued_calls") == 0)


def test_stopping_reports_not_serving_refuses_new_calls_and_answers_the_old():
    index = GatedIndex.create()
    serving = running({"held": index})
    server = serving.__enter__()
    with grpc.insecure_channel(server.address) as channel:
        stub = ClassifierStub(channel)
        old = stub.Classify.future(request(REFERENCES[3]))
        wait_for(lambda: index.batches)
        stopping = threading.Thread(target=serving.__exit__, args=(None, None, None))
        stopping.start()
        wait_for(lambda: health(server.address) == "NOT_SERVING")
        assert refusal(stub.Classify, request(REFERENCES[0]))[:2] == ("UNAVAILABLE", "UNAVAILABLE")
        assert health(server.address, "liveness") == "SERVING"
        index.gate.set()
        assert old.result().neighbors.ids[0] == 3
    stopping.join()


def test_quick_calls_are_not_held_up_by_one_whose_message_never_comes():
    never = threading.Event()
    with running({"quick": small_index()}) as server, grpc.insecure_channel(server.address) as channel:
        stub, silent = ClassifierStub(channel), channel.stream_unary(f"/{wire.SERVICE}/Classify")
        for _ in range(20):
            calls = [stub.Classify.future(request(image), timeout=20) for image in REFERENCES[:6]]
            stalled = silent.future(iter(never.wait, True))
            assert [call.result().neighbors.ids[0] for call in calls] == list(range(6))
            stalled.cancel()
    never.set()
