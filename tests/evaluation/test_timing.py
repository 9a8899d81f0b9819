"""The passes, against a clock that only the timed call moves."""

import itertools

import numpy as np
import pytest

from nearvote.contract import OverloadedError
from nearvote.evaluation import timing


class Engine:
    def __init__(self, monkeypatch, seconds_a_query):
        self.now, self.batches, self.seconds_a_query = 0.0, [], seconds_a_query
        monkeypatch.setattr(timing, "perf_counter", lambda: self.now)

    def __call__(self, batch):
        self.now += len(batch) * self.seconds_a_query + (60 if not self.batches else 0)  # the first call is cold
        self.batches.append(batch.tolist())
        return batch


@pytest.mark.parametrize("seconds_a_query", [1e-5, 1 / 30])
def test_every_query_is_answered_in_order_and_the_warm_up_is_not_timed(monkeypatch, seconds_a_query):
    engine = Engine(monkeypatch, seconds_a_query)
    answers, seconds = zip(*timing.in_batches(engine, np.arange(1000)), strict=True)
    assert np.concatenate(answers).tolist() == list(range(1000))
    assert max(seconds) <= 3.1
    assert timing.steady_seconds(engine, np.arange(1000), sum(seconds)) == pytest.approx(1000 * seconds_a_query)


def test_a_slow_pass_is_not_repeated(monkeypatch):
    engine = Engine(monkeypatch, 1)
    assert timing.steady_seconds(engine, np.arange(10), 10.0) == 10
    assert not engine.batches


def test_latency_is_of_distinct_queries_after_a_warm_up_and_stops_in_time(monkeypatch):
    engine = Engine(monkeypatch, 1 / 32)
    latency = timing.latency(engine, np.arange(1000))
    assert (latency.calls, latency.p50_ms, latency.p99_ms, latency.per_second) == (49, 31.25, 31.25, 32)
    sent = [query for (query,) in engine.batches]
    assert len(set(sent)) == len(sent) > latency.calls
    assert min(sent) < 100 and max(sent) > 900  # noqa: PT018


def test_refused_calls_are_counted_and_not_timed(monkeypatch):
    engine, turns = Engine(monkeypatch, 1 / 8), itertools.count()
    engine(np.arange(1))

    def call(batch):
        if next(turns) % 2:
            raise OverloadedError("full")
        engine(batch)

    load = timing.under_load(call, np.arange(5), callers=1)
    assert (load.calls, load.refused, load.p50_ms, load.per_second) == (16, 15, 125, 8)
