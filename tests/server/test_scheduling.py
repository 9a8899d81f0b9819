"""Merging, slicing and dropping work, with the engine held up at chosen moments."""

import threading

import numpy as np
import pytest

from nearvote.contract import wire
from nearvote.runtime import seconds_left
from nearvote.server import running
from nearvote.v1 import classifier_pb2 as pb
from nearvote.v1.classifier_pb2_grpc import ClassifierStub
from tests.server.support import (
    REFERENCES,
    Gate,
    assert_same,
    connection,
    encoded,
    health,
    metric,
    noise,
    refusal,
    request,
    small_index,
    wait_for,
)


def test_calls_that_wait_are_merged_and_each_gets_its_own_answer(start):
    held = start()
    waiting = [(REFERENCES[row], {}) for row in range(8)] + [(REFERENCES[8:11], {})]
    waiting += [(REFERENCES[row], {"k": 2}) for row in range(4)]
    calls = held.send(request(REFERENCES[0], k=1), queued_then=1)
    calls += held.send(*(request(queries, **options) for queries, options in waiting), queued_then=14)
    held.gate.open()
    replies = [call.result() for call in calls[1:]]
    assert sorted(held.gate.batches) == [1, 4, 11]
    for reply, (queries, options) in zip(replies, waiting, strict=True):
        assert_same(wire.decode_votes(reply, held.index.classes), held.index.classify(queries, **options))


def test_a_bad_request_does_not_fail_those_merged_with_it(start):
    held = start()
    images = REFERENCES[:6].astype(np.float32)
    images[3, 0, 0] = np.nan
    calls = held.send(request(REFERENCES[0]), queued_then=1) + held.send(*map(request, images), queued_then=7)
    held.gate.open()
    bad = calls.pop(4)
    assert [call.result().neighbors.ids[0] for call in calls[1:]] == [0, 1, 2, 4, 5]
    assert (bad.code().name, "row 0" in bad.details()) == ("INVALID_ARGUMENT", True)
    assert 6 in held.gate.batches


def test_pictures_are_merged_for_decoding_and_a_bad_one_fails_alone(start):
    held = start(stage="prepare")
    pictures = [encoded(image) for image in REFERENCES[:4]]
    pictures[2] = pictures[2][:60]
    first = held.send(request([pictures[0]]), queued_then=1)
    calls = held.send(*(request([picture]) for picture in pictures), queued_then=5)
    held.gate.open()
    assert calls.pop(2).code().name == "INVALID_ARGUMENT"
    assert [call.result().neighbors.ids[0] for call in first + calls] == [0, 0, 1, 3]
    assert held.gate.batches[:2] == [1, 4]


def test_a_kind_of_call_that_has_proved_quick_runs_on_the_event_loop(start):
    held = start(holds=lambda queries: False)
    wait_for(lambda: held.stub.Classify(request(REFERENCES[0])) and held.gate.threads[-1] == "nearvote-server")
    assert held.gate.threads[0].startswith("nearvote-lane")
    held.stub.Classify(request(REFERENCES[0], k=2))
    assert held.gate.threads[-1].startswith("nearvote-lane")


def test_a_modest_batch_overtakes_a_huge_one(start):
    held = start()
    calls = held.send(request(noise(30_000), k=1), queued_then=1) + held.send(request(noise(17), k=2), queued_then=2)
    held.gate.open()
    assert [len(call.result().known) for call in calls] == [30_000, 17]
    assert held.gate.batches[1] == 16
    assert held.gate.batches.index(1) <= 4 < len(held.gate.batches) - 4


@pytest.mark.parametrize("stage", ["prepare", "ask"])
@pytest.mark.parametrize("ends", ["cancelled", "expired"])
def test_work_for_an_ended_call_is_dropped(start, ends, stage):
    held, pictures = start(stage=stage), [encoded(REFERENCES[0])] * 200
    calls = held.send(
        request(pictures), request(pictures, k=1), queued_then=2, timeout=30 if ends == "cancelled" else 2
    )
    for call in calls if ends == "cancelled" else []:
        call.cancel()
    held.queued(0)
    held.gate.open()
    held.stub.Classify(request(pictures[:21]))
    assert sum(held.gate.batches[1:]) == 21
    assert metric(held.server, "nearvote_queued_bytes") == 0


def test_the_engine_knows_the_deadline(start):
    left = []
    held = start(holds=lambda queries: left.append(seconds_left()))
    held.stub.Classify(request(noise(17), k=1), timeout=1000)
    held.stub.Classify(request(noise(17), k=2))
    assert 900 < left[0] < 1100
    assert left[-1] is None
    list(held.stub.ClassifyStream(iter([request(noise(17), k=3)]), timeout=1000))
    assert 900 < left[-1] < 1100
    list(held.stub.Multiplex(iter([pb.Calls(calls=[{"classify": request(noise(17), k=4)}])]), timeout=500))
    assert 400 < left[-1] < 600


def test_a_stream_is_read_only_so_far_ahead_and_dropped_when_cancelled(start):
    held = start(holds=lambda queries: len(queries) > 1)
    replies = held.stub.ClassifyStream(map(request, [REFERENCES[0], *[noise(17)] * 200]), timeout=30)
    held.queued(64)
    assert metric(held.server, "nearvote_calls_total", method="ClassifyStream") == 65
    replies.cancel()
    held.queued(0)


def test_stopping_reports_not_serving_refuses_new_calls_and_answers_the_old(monkeypatch):
    gate, serving = Gate(monkeypatch), running({"held": small_index()})
    server = serving.__enter__()
    with connection(server.address) as channel:
        stub = ClassifierStub(channel)
        old = stub.Classify.future(request(REFERENCES[3]))
        wait_for(lambda: gate.batches)
        stopping = threading.Thread(target=serving.__exit__, args=(None, None, None))
        stopping.start()
        wait_for(lambda: health(server.address) == "NOT_SERVING")
        assert refusal(stub.Classify, request(REFERENCES[0]))[:2] == ("UNAVAILABLE", "UNAVAILABLE")
        assert health(server.address, "liveness") == "SERVING"
        gate.open()
        assert old.result().neighbors.ids[0] == 3
    stopping.join()
