"""What the benchmarks share: where the data is, fair timing, and a table of results."""

import os
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path


def data_dir() -> Path:
    """The folder that holds MNIST, FashionMNIST and cifar-10-batches-py."""
    if not os.environ.get("NEARVOTE_DATA"):
        sys.exit("Set NEARVOTE_DATA to the folder of data sets; docs/performance.md says what it holds.")
    return Path(os.environ["NEARVOTE_DATA"])


def seconds(call: Callable[[], object]) -> float:
    """The wall time of one call."""
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def in_turn(calls: Mapping[str, Callable[[], object]], rounds: int = 3) -> dict[str, float]:
    """Each call's median seconds. The calls take turns, so that a noisy spell slows them all alike."""
    times = [[seconds(call) for call in calls.values()] for _ in range(rounds)]
    return dict(zip(calls, map(statistics.median, zip(*times, strict=True)), strict=True))


class Table:
    """A Markdown table, printed row by row so that an interrupted run keeps what it measured."""

    def __init__(self, *columns: str) -> None:
        print()
        self.add(*columns)
        print("|" + "---|" * len(columns))

    def add(self, *cells: object) -> None:
        """Print one row."""
        print("| " + " | ".join(map(_cell, cells)) + " |", flush=True)


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return str(value)
