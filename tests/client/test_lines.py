"""Small calls that share a standing stream."""

import asyncio
import gc
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np

from nearvote.client import AsyncClient, Client
from nearvote.contract import DeadlineError, InvalidInputError, NearvoteError
from nearvote.server import running
from tests.server.support import REFERENCES, Gate, assert_same, metric, noise, small_index, stalling, wait_for

COLOUR = noise(120, (12, 10, 3), seed=3)


def mixed_calls():
    """Many of one kind, which are merged, among other forms and options, and mistakes."""
    spoilt = COLOUR[0].astype(np.float32)
    spoilt[0, 0, 0] = np.nan
    for row, image in enumerate(COLOUR):
        yield "classify", image, {}
        yield "search", image[None], {"k": 2}
        yield "classify", spoilt if row % 25 == 24 else image.astype(np.float32), {"weights": "distance"}
        if row % 10 == 0:
            yield "classify", COLOUR[row : row + 3], {}
            yield "search", image, {"k": 999}


def outcome(classifier, method, queries, options):
    try:
        return getattr(classifier, method)(queries, **options)
    except NearvoteError as error:
        return error


def assert_all_same(outcomes, index):
    for got, call in zip(outcomes, mixed_calls(), strict=True):
        if isinstance(expected := outcome(index, *call), NearvoteError):
            assert (type(got), str(got)) == (type(expected), str(expected))
        else:
            assert_same(got, expected)


def test_threads_each_get_their_own_answer_or_error(server, indexes):
    before = metric(server, "nearvote_calls_total", method="Multiplex")
    with Client(server.address, "colour") as client, ThreadPoolExecutor(32) as pool:
        assert_all_same(pool.map(lambda call: outcome(client, *call), mixed_calls()), indexes["colour"])
    assert 0 < metric(server, "nearvote_calls_total", method="Multiplex") - before < 300


def test_tasks_each_get_their_own_answer_or_error(server, indexes):
    async def main():
        async with AsyncClient(server.address, "colour") as client:
            for _ in range(2):
                await client.search(COLOUR[0])
            calls = (getattr(client, method)(queries, **options) for method, queries, options in mixed_calls())
            return await asyncio.gather(*calls, return_exceptions=True)

    before = metric(server, "nearvote_calls_total", method="Classify")
    assert_all_same(asyncio.run(main()), indexes["colour"])
    assert metric(server, "nearvote_calls_total", method="Classify") - before < 252


def test_thousands_of_tasks_wait_their_turn_and_one_may_reuse_its_array_or_give_up():
    async def main(address):
        async with AsyncClient(address) as client:
            frame = np.empty((8, 8), np.uint8)

            async def call(row):
                frame[:] = REFERENCES[row % 300]
                return (await client.search(frame, 1)).ids.item()

            calls = [asyncio.create_task(call(row)) for row in range(3000)]
            await asyncio.sleep(0)
            calls.pop().cancel()
            return await asyncio.gather(*calls)

    with running({"a": small_index()}, queue_calls=8) as server:
        assert asyncio.run(main(server.address)) == [row % 300 for row in range(2999)]


def test_what_is_no_query_alone_is_not_made_one_by_company(server):
    async def main():
        async with AsyncClient(server.address, "grey") as client:
            return await asyncio.gather(*map(client.search, [*REFERENCES[0]] * 8), return_exceptions=True)

    assert all(isinstance(error, InvalidInputError) for error in asyncio.run(main()))


def test_a_server_that_falls_silent_costs_each_call_only_its_deadline(connect):
    with running({"a": small_index()}) as server, stalling(server.address, 4000) as address:
        client, answered = connect(address, timeout=2), 0
        with suppress(DeadlineError):
            for image in REFERENCES:
                asked = time.monotonic()
                client.search(image)
                answered += 1
        assert 3 < answered < 100
        assert time.monotonic() - asked > 1.9  # and not just the rest of the stream's


def test_calls_on_a_line_that_breaks_are_made_again(monkeypatch):
    gate = Gate(monkeypatch, lambda queries: len(queries) > 1)
    with running({"a": small_index()}, metrics_port=0) as server, Client(server.address) as client:
        wait_for(lambda: client.search(REFERENCES[0]) and client._line)
        client._line_ends += 60
        with ThreadPoolExecutor(8) as pool:
            calls = [pool.submit(client.search, REFERENCES[row : row + 2], 2) for row in range(8)]
            wait_for(lambda: metric(server, "nearvote_queued_calls") == 8)
            client._line._stream.cancel()
            gate.open()
            assert [call.result().ids[0, 0] for call in calls] == list(range(8))


def test_a_client_that_is_dropped_or_never_closed_leaves_nothing_behind(server):
    threads, client = set(threading.enumerate()), Client(server.address, "grey")
    for image in REFERENCES[:5]:
        client.search(image)
    own = [thread for thread in set(threading.enumerate()) - threads if not thread.name.startswith("nearvote")]
    assert own
    del client
    gc.collect()
    wait_for(lambda: not any(thread.is_alive() for thread in own))

    code = f"from nearvote.client import Client; client = Client({server.address!r}, 'grey')"
    code += "; [client.search(list(range(64))) for _ in range(5)]"
    ended = subprocess.run([sys.executable, "-c", code], capture_output=True, timeout=25)
    assert (ended.returncode, ended.stderr) == (0, b"")
