"""`Multiplex`, as a caller in another language meets it."""

import queue

import pytest

from nearvote.contract import wire
from nearvote.v1 import classifier_pb2 as pb
from tests.server.support import REFERENCES, assert_same, encoded, metric, noise, refusal, request, tensor, wait_for


class Stream:
    def __init__(self, stub):
        self.outbox, self.replies = queue.Queue(), {}
        self.call = stub.Multiplex(iter(self.outbox.get, None), timeout=60)

    def send(self, *calls):
        self.outbox.put(pb.Calls(calls=calls))

    def reply(self, number):
        while number not in self.replies:
            self.replies |= {reply.id: reply for reply in next(self.call).replies}
        return self.replies.pop(number)


def test_each_call_has_its_own_outcome_and_the_stream_ends_after_the_last(start):
    held = start(holds=lambda queries: False)
    stream = Stream(held.stub)
    stream.send(
        {"id": 2**64 - 1, "classify": request(REFERENCES[1], k=3)},
        {"id": 1, "classify": request(REFERENCES[1], k=0)},
        {"id": 2, "classify": request(REFERENCES[1], "absent")},
        {"id": 3},
        {"id": 4, "search": {"tensor": tensor(REFERENCES[2:60])}, "timeout_seconds": float("inf")},
        {"id": 5, "search": {"images": [encoded(REFERENCES[5]), b"junk"]}},
        {"id": 6, "write": {"set": {"reject": 0}}},
        {"id": 7, "classify": request(REFERENCES[1]), "timeout_seconds": float("nan")},
    )
    stream.outbox.put(None)
    votes = wire.decode_votes(stream.reply(2**64 - 1).classify, held.index.classes)
    assert_same(votes, held.index.classify(REFERENCES[1], 3))
    assert_same(wire.decode_neighbors(stream.reply(4).search), held.index.search(REFERENCES[2:60]))
    assert wire.decode_failure(stream.reply(5).failure).rows == (1,)
    reasons = [stream.reply(number).failure.reason for number in (1, 2, 3, 6, 7)]
    assert reasons == ["INVALID_INPUT", "NOT_FOUND", "INVALID_INPUT", "PERMISSION_DENIED", "INVALID_INPUT"]
    assert list(stream.call) == []
    assert metric(held.server, "nearvote_queued_bytes") == 0


def test_quick_calls_that_come_together_share_a_batch_on_the_event_loop(start):
    held = start(holds=lambda queries: False)
    stream = Stream(held.stub)

    def shared_one():
        stream.send(*({"id": row, "classify": request(REFERENCES[row])} for row in range(4)))
        assert [stream.reply(row).classify.neighbors.ids[0] for row in range(4)] == [0, 1, 2, 3]
        return (held.gate.batches[-1], held.gate.threads[-1]) == (4, "nearvote-server")

    wait_for(shared_one)


def test_a_slow_call_meets_its_own_deadline_and_holds_up_no_other(start):
    held = start(holds=lambda queries: len(queries) > 1)
    stream = Stream(held.stub)
    stream.send({"id": 1, "classify": request(noise(17))}, {"id": 2, "classify": request(REFERENCES[2])})
    stream.send({"id": 3, "classify": request(noise(17), k=1), "timeout_seconds": 0.05})
    assert stream.reply(2).classify.neighbors.ids[0] == 2
    assert (stream.reply(3).failure.code, stream.replies) == (4, {})
    held.gate.open()
    assert len(stream.reply(1).classify.known) == 17
    assert sum(held.gate.batches) == 18


def test_calls_past_the_callers_share_wait_and_are_dropped_with_the_stream(start):
    held = start(queue_calls=8)
    patient, gone = Stream(held.stub), Stream(held.caller())
    patient.send(*({"id": row, "classify": request(REFERENCES[row])} for row in range(50)))
    held.queued(4)
    gone.send(*[{"classify": request(REFERENCES[0])}] * 50)
    held.queued(6)
    gone.call.cancel()
    held.queued(4)
    held.gate.open()
    assert [patient.reply(row).classify.neighbors.ids[0] for row in range(50)] == list(range(50))
    wait_for(lambda: metric(held.server, "nearvote_queued_bytes") == 0)


@pytest.mark.parametrize(("message", "reason"), [(b"\x0a\xff", "INVALID_INPUT"), (b"\x0a\0" * 1025, "LIMIT_EXCEEDED")])
def test_a_bad_message_ends_the_stream(start, message, reason):
    assert refusal(start().channel().stream_stream(f"/{wire.SERVICE}/Multiplex"), iter([message]))[1] == reason
