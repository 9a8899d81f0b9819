"""Throughput and latency as a caller sees them. Every pass but the first over the queries is bounded in time."""

import math
import statistics
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from time import perf_counter
from typing import TypeVar

import numpy as np

from nearvote.contract import Array, OverloadedError

Answer = TypeVar("Answer")

LATENCY_SECONDS = 1.5
LOAD_SECONDS = 2.0
_MOST_CALLS = 1000
_FEWEST_CALLS = 20
_WARM_UP_CALLS = 5
_PROBE_BATCH = 32
_LARGEST_BATCH = 10_000
_BATCH_SECONDS = 3.0  # long enough to hide a call's overhead; short enough for progress, deadlines and Ctrl-C
STEADY_SECONDS = 0.25  # a pass shorter than this is repeated
_MOST_PASSES = 7


@dataclass(frozen=True)
class Latency:
    """Calls of one query each."""

    calls: int
    per_second: float
    p50_ms: float
    p99_ms: float
    refused: int = 0  # by an overloaded server; not among `calls`


def in_batches(call: Callable[[Array], Answer], queries: Array) -> Iterator[tuple[Answer, float]]:
    """Warm up, and then send every query. Yields each batch's answer and the seconds that it took."""
    call(queries[:1])
    probe = queries[:_PROBE_BATCH]
    size = min(max(len(probe), len(probe) * _BATCH_SECONDS / _seconds(call, probe)), _LARGEST_BATCH)
    for batch in np.array_split(queries, math.ceil(len(queries) / size)):
        start = perf_counter()
        answer = call(batch)
        yield answer, perf_counter() - start


def steady_seconds(call: Callable[[Array], object], queries: Array, first_seconds: float) -> float:
    """The time that all the queries take: that of the first pass or, where it was brief, the median of several."""
    passes = [first_seconds]
    while sum(passes) < STEADY_SECONDS and len(passes) < _MOST_PASSES:
        passes.append(_seconds(call, queries))
    return statistics.median(passes)


def latency(call: Callable[[Array], object], queries: Array) -> Latency:
    """Time one call after another, each with another query, so that none profits from the one before."""
    singles = _singles(queries)
    for single in singles[-_WARM_UP_CALLS:]:
        call(single)
    times: list[float] = []
    start = perf_counter()
    for single in singles[:_MOST_CALLS]:
        times.append(_seconds(call, single))
        if len(times) >= _FEWEST_CALLS and perf_counter() - start > LATENCY_SECONDS:
            break
    return _summary(times, perf_counter() - start)


def under_load(call: Callable[[Array], object], queries: Array, callers: int) -> Latency:
    """Time `callers` threads that each send their next query as soon as the last is answered."""
    singles = _singles(queries)
    start = perf_counter()

    def keep_calling(turn: int) -> list[float | None]:
        times: list[float | None] = []
        while not times or perf_counter() - start < LOAD_SECONDS:
            try:
                times.append(_seconds(call, singles[turn % len(singles)]))
            except OverloadedError:
                times.append(None)
            turn += callers
        return times

    with ThreadPoolExecutor(callers) as pool:
        times = [time for own in pool.map(keep_calling, range(callers)) for time in own]
    answered = [time for time in times if time is not None]
    if not answered:
        raise OverloadedError(f"The server refused every call of {callers} callers. Try a lower concurrency.")
    return _summary(answered, perf_counter() - start, refused=len(times) - len(answered))


def _singles(queries: Array) -> list[Array]:
    """Batches of one, shuffled: a pass that is cut short must not see only the first class of a sorted set."""
    return [queries[row : row + 1] for row in np.random.default_rng(0).permutation(len(queries))]


def _seconds(call: Callable[[Array], object], batch: Array) -> float:
    start = perf_counter()
    call(batch)
    return perf_counter() - start


def _summary(times: list[float], elapsed: float, refused: int = 0) -> Latency:
    p50, p99 = np.percentile(times, [50, 99]) * 1000
    return Latency(len(times), len(times) / elapsed, float(p50), float(p99), refused)
