"""Writes. Each has a thread until it is on disk, so that those which come together share one flush."""

import asyncio
import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from threading import Semaphore
from typing import Any, TypeAlias

from nearvote.contract import LimitError, Limits
from nearvote.images import Pictures
from nearvote.runtime import cpu_budget
from nearvote.server.calls import Write, Written
from nearvote.server.jobs import pixels_of
from nearvote.server.room import Room
from nearvote.server.scheduler import LIGHT_PIXELS, late
from nearvote.server.served import Served

OnEnd: TypeAlias = Callable[[Written | Exception], None]

_THREADS = 32  # for each index, so that none holds up another
_VALUE_BYTES = 64


class Commit:
    """One write. `on_end` is called once, unless it is cancelled. A write that has begun is finished all the same."""

    def __init__(self, room: Room, served: Served, deadline: float, on_end: OnEnd) -> None:
        self._room, self._on_end, self.served, self.is_over = room, on_end, served, False
        loop, seconds = asyncio.get_running_loop(), deadline - time.monotonic()
        self._timer = loop.call_later(seconds, self.end, late()) if deadline < math.inf else None

    def end(self, outcome: Written | Exception) -> None:
        """Report the outcome, if anybody still waits for it."""
        if not self.is_over:
            self.cancel()
            self._on_end(outcome)

    def cancel(self) -> None:
        """Drop the write, unless it has begun."""
        self.is_over = True
        self._room.dequeue()
        if self._timer:
            self._timer.cancel()


class Writer:
    """Runs the writes that have been given room."""

    def __init__(self, limits: Limits) -> None:
        self._limits, self._loop = limits, asyncio.get_running_loop()
        self._threads: dict[str, ThreadPoolExecutor] = {}
        self._decoding = Semaphore(cpu_budget())  # large pictures take memory, and more at once would be no quicker

    def submit(self, commit: Commit, write: Write) -> None:
        """Start a write."""
        name = commit.served.name
        if name not in self._threads:
            self._threads[name] = ThreadPoolExecutor(_THREADS, "nearvote-write")
        commit.served.users += 1
        self._threads[name].submit(self._run, commit, write)

    def close(self) -> None:
        """Wait for the writes that have begun."""
        for threads in list(self._threads.values()):
            threads.shutdown()

    def _run(self, commit: Commit, write: Write) -> None:
        outcome: Written | Exception
        try:
            check_shared(write, self._limits)
            with self._turn(write.arguments.get("images")):
                outcome = late() if commit.is_over else commit.served.write(write)
        except Exception as error:
            outcome = commit.served.public(error)
        self._loop.call_soon_threadsafe(self._end, commit, outcome)

    def _turn(self, images: Any) -> AbstractContextManager[Any]:
        is_heavy = isinstance(images, list) and sum(pixels_of(images, self._limits)) > LIGHT_PIXELS
        return self._decoding if is_heavy or isinstance(images, Pictures) else nullcontext()

    @staticmethod
    def _end(commit: Commit, outcome: Written | Exception) -> None:
        commit.served.users -= 1
        commit.end(outcome)


def check_shared(write: Write, limits: Limits) -> None:
    """Refuse an add that is small only because its rows share their label or attributes: the index spells those out."""
    arguments = write.arguments
    if write.method == "add" and getattr(arguments["images"], "ndim", 2) > 1:
        values = [arguments.get("labels"), *(arguments.get("attributes") or {}).values()]
        row_bytes = sum(_VALUE_BYTES + len(str(value)) for value in values if not isinstance(value, list))
        if len(arguments["images"]) * row_bytes > limits.message_bytes:
            raise LimitError(f"The images' labels and attributes take over {limits.message_bytes:,} bytes. Split it.")
