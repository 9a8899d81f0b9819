"""Writes. Images are decoded and encoded side by side, and then one thread commits all that wait, with one flush."""

import asyncio
import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeAlias

from nearvote.contract import LimitError, Limits
from nearvote.runtime import cpu_budget
from nearvote.server.calls import Write, Written
from nearvote.server.jobs import pixels_of
from nearvote.server.room import Room
from nearvote.server.scheduler import late
from nearvote.server.served import Planned, Served

OnEnd: TypeAlias = Callable[[Written | Exception], None]

_VALUE_BYTES = 64


class Commit:
    """One write. `on_end` is called once, unless it is cancelled. A write that has begun is finished all the same."""

    def __init__(self, room: Room, served: Served, write: Write, deadline: float, on_end: OnEnd) -> None:
        self._room, self._on_end, self.served, self.is_over = room, on_end, served, False
        self.write = write
        self.planned: Planned | None = None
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
    """Runs one index's writes, once they have been given room."""

    def __init__(self, limits: Limits) -> None:
        self._limits, self._loop = limits, asyncio.get_running_loop()
        # Each holds one large picture at a time. The extra one keeps a long add from holding up all others.
        self._planners = ThreadPoolExecutor(cpu_budget() + 1, "nearvote-plan")
        self._committer = ThreadPoolExecutor(1, "nearvote-commit")
        self._waiting: list[Commit] = []
        self._is_committing = False

    def submit(self, commit: Commit) -> None:
        """Start a write."""
        commit.served.users += 1
        if commit.served.is_slow_to_plan(commit.write):
            self._planners.submit(self._plan_aside, commit)
        else:
            self._queue(commit)

    def close(self) -> None:
        """Wait for the writes that have begun."""
        self._planners.shutdown()
        self._committer.shutdown()

    def _queue(self, commit: Commit) -> None:
        self._waiting.append(commit)
        if not self._is_committing:
            self._is_committing = True
            self._loop.call_soon(self._start)

    def _start(self) -> None:
        """The writes for an index that has been replaced go apart from those for the new one."""
        served = self._waiting[0].served
        group = [commit for commit in self._waiting if commit.served is served]
        self._waiting = [commit for commit in self._waiting if commit.served is not served]
        with suppress(RuntimeError):  # the server has stopped
            self._committer.submit(self._commit, served, group)

    def _plan_aside(self, commit: Commit) -> None:
        if error := self._plan(commit):
            self._loop.call_soon_threadsafe(_end, commit, error)
        else:
            self._loop.call_soon_threadsafe(self._queue, commit)

    def _plan(self, commit: Commit) -> Exception | None:
        if commit.is_over:
            return late()
        try:
            if not commit.planned:
                check_shared(commit.write, self._limits)
                if isinstance(images := commit.write.arguments.get("images"), list):
                    pixels_of(images, self._limits)
                commit.planned = commit.served.plan(commit.write)
        except Exception as error:
            return error
        return None

    def _commit(self, served: Served, group: list[Commit]) -> None:
        outcomes: dict[Commit, Any] = {commit: self._plan(commit) for commit in group}
        plans = {commit: commit.planned for commit in group if commit.planned and not outcomes[commit]}
        try:
            outcomes.update(zip(plans, served.commit(list(plans.values())) if plans else (), strict=True))
        except Exception as error:
            outcomes.update(dict.fromkeys(plans, error))
        self._loop.call_soon_threadsafe(self._committed, outcomes)

    def _committed(self, outcomes: dict[Commit, Any]) -> None:
        self._is_committing = bool(self._waiting)
        if self._waiting:
            self._start()
        for commit, outcome in outcomes.items():
            _end(commit, outcome)


def _end(commit: Commit, outcome: Written | Exception) -> None:
    commit.served.users -= 1
    commit.end(commit.served.public(outcome) if isinstance(outcome, Exception) else outcome)


def check_shared(write: Write, limits: Limits) -> None:
    """Refuse an add that is small only because its rows share their label or attributes: the index spells those out."""
    arguments = write.arguments
    if write.method == "add" and getattr(arguments["images"], "ndim", 2) > 1:
        values = [arguments.get("labels"), *(arguments.get("attributes") or {}).values()]
        row_bytes = sum(_VALUE_BYTES + len(str(value)) for value in values if not isinstance(value, list))
        if len(arguments["images"]) * row_bytes > limits.message_bytes:
            raise LimitError(f"The images' labels and attributes take over {limits.message_bytes:,} bytes. Split it.")
