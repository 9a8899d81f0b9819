"""No caller, index or kind of work holds up another."""

import queue
from itertools import repeat

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nearvote.contract import OverloadedError
from nearvote.server.room import Caller, Ledger, Room
from tests.server.support import (
    REFERENCES,
    encoded,
    health,
    metric,
    noise,
    png_header,
    refusal,
    request,
    small_index,
    wait_for,
)

OVERLOADED = ("UNAVAILABLE", "OVERLOADED")


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 40 << 20), st.booleans()), max_size=60))
def test_the_ledger_keeps_its_bound_and_always_has_room_for_a_modest_newcomer(events):
    ledger, rooms = Ledger(8, 64 << 20), []
    for peer, size, releases in events:
        if releases and rooms:
            rooms.pop(0).release()
        try:
            rooms.append(Room(ledger, Caller(ledger.share_of(peer), False), size))
        except OverloadedError:
            assert rooms
        assert ledger.bytes == sum(room.size for room in rooms) <= (64 << 20) + 6 * (256 << 10)
        Room(ledger, Caller(ledger.share_of("newcomer"), False), 100_000).release()


@pytest.mark.parametrize(("bound", "share"), [({"queue_calls": 8}, 4), ({}, 256), ({"queue_megabytes": 4}, 2)])
def test_a_caller_gets_its_share_of_the_queue_and_the_rest_is_for_others(start, bound, share):
    rows = 4000 if share == 2 else 17  # 4,000 take 0.9 MB, with their reply
    held, large = start(**bound), request(noise(rows))
    calls = held.send(*[large] * share, queued_then=share)
    assert refusal(held.stub.Classify, large)[:2] == OVERLOADED
    assert refusal(held.stub.ClassifyStream, iter([large]))[:2] == OVERLOADED
    calls += held.send(large, queued_then=share + 1, by=held.caller())
    assert health(held.server.address) == "SERVING"
    held.gate.open()
    assert all(len(call.result().known) == rows for call in calls)
    assert refusal(held.stub.Classify, large)[0] == "OK"
    wait_for(lambda: metric(held.server, "nearvote_queued_bytes") == 0)


def test_callers_take_turns_however_many_calls_each_has(start):
    held = start()
    greedy = held.send(*(request(noise(2), k=k) for k in range(1, 21)), queued_then=20)
    (modest,) = held.send(request(noise(3)), queued_then=21, by=held.caller())
    held.gate.open()
    for call in (*greedy, modest):
        call.result()
    assert held.gate.batches.index(3) == 1


def test_consumers_that_pause_slow_only_themselves(start):
    held, batch = start(holds=lambda queries: False, queue_calls=64, queue_megabytes=32), request(noise(200), k=100)
    paused = [held.caller().ClassifyStream(repeat(batch, 2000), timeout=60) for _ in range(8)]
    seen = [None]

    def have_stalled():
        assert len(held.stub.Classify(request(noise(3000)), timeout=30).known) == 3000
        seen.append(metric(held.server, "nearvote_calls_total", method="ClassifyStream"))
        return len(set(seen[-8:])) == 1 and not metric(held.server, "nearvote_queued_calls")

    wait_for(have_stalled, 60)
    assert 8 << 20 < metric(held.server, "nearvote_queued_bytes") < 32 << 20
    assert metric(held.server, "nearvote_errors_total") == 0
    assert all(len(next(paused[0]).known) == 200 for _ in range(60))  # and it goes on where it was
    for stream in paused:
        stream.cancel()
    wait_for(lambda: metric(held.server, "nearvote_queued_bytes") == 0)


def test_healthy_pipelines_leave_room_for_a_batch_and_are_slowed_not_broken(start):
    held = start(holds=lambda queries: queries[0, 0, 0] == 0, queue_calls=32)
    parts, streams = [queue.Queue() for _ in range(4)], []
    for part in parts:
        part.put(request(REFERENCES[1] | 1))
        streams.append(held.caller().ClassifyStream(iter(part.get, None), timeout=60))
        next(streams[-1])
    for part in parts:
        for message in [*[request(np.zeros((17, 8, 8), np.uint8))] * 100, None]:
            part.put(message)
    wait_for(lambda: metric(held.server, "nearvote_queued_calls") >= 16)
    other = held.stub.Classify.future(request(noise(500)), timeout=60)
    wait_for(lambda: metric(held.server, "nearvote_calls_total", method="Classify"))
    held.gate.open()
    assert len(other.result().known) == 500
    assert [len(list(stream)) for stream in streams] == [100] * 4


def test_an_index_under_load_holds_up_no_other_and_leaves_it_room(start):
    indexes = {"slow": small_index(), "quick": small_index()}
    held = start(holds=lambda queries: queries[0, 0, 0] == 0, indexes=indexes, queue_calls=10)
    slow = request(np.zeros((8, 8), np.uint8), "slow")
    calls = [held.send(slow, queued_then=number + 1, by=held.caller()) for number in range(8)]
    assert refusal(held.caller().Classify, slow)[:2] == OVERLOADED
    for queries in (REFERENCES[1] | 1, REFERENCES | 1):
        assert refusal(held.stub.Classify, request(queries, "quick"))[0] == "OK"
    assert not any(call.done() for (call,) in calls)


def test_slow_decoding_holds_up_neither_searches_nor_smaller_pictures(start):
    small, large, giant = encoded(REFERENCES[5]), png_header(2000), png_header(8000)
    held = start(holds=lambda pictures: pictures[0] != small, stage="prepare")
    calls = held.send(request([giant] * 3), request([giant]), queued_then=2)
    calls += held.send(request([large]), queued_then=3)
    wait_for(lambda: len(held.gate.batches) == 2)
    for queries in ([small], REFERENCES[5], REFERENCES[5:]):
        assert held.stub.Classify(request(queries), timeout=20).neighbors.ids[0] == 5
    assert held.gate.batches == [1, 1, 1]  # one giant at a time
    assert not any(call.done() for call in calls)
