"""Lanes: queues in which callers take turns, and each turn is one batch of bounded length."""

import asyncio
import time
from collections.abc import Callable, Hashable
from concurrent.futures import Executor
from typing import Any, NamedTuple, TypeAlias

from nearvote.runtime import until
from nearvote.server.jobs import Job, Piece, Work, answer, run
from nearvote.server.room import Share

_MOST_KINDS = 4096
_MOST_ROWS = 4096


class Pace:
    """The seconds that a row takes, for each kind of work."""

    def __init__(self) -> None:
        self._seconds: dict[int, float] = {}

    def rows_within(self, seconds: float, kind: int) -> int | None:
        """How many rows of this kind fit that time. None if there has been none."""
        return int(seconds / self._seconds[kind]) if kind in self._seconds else None

    def record(self, kind: int, seconds: float) -> None:
        """Noise only ever adds time, so the estimate falls at once and rises by steps."""
        if len(self._seconds) >= _MOST_KINDS:
            self._seconds.clear()
        self._seconds[kind] = min(seconds, 1.5 * self._seconds.get(kind, seconds))


class Step(NamedTuple):
    """What a job needs next. Steps with equal keys can share a batch."""

    work: Work
    key: Hashable
    kind: int  # for `Pace`: the key without the version, as a hash since a filter may be long
    first: int
    content: Any  # the rows from `first` on, or as many of them as one turn may take
    least_rows: int  # in a batch, however slow: fewer would not show what batching saves


Finish: TypeAlias = Callable[[Work, list[Piece], list[Any], float, float], None]
"""Takes a batch's pieces, their outcomes, the time of its start and its seconds."""


class Lane:
    """Runs up to `width` batches at a time. A batch is whatever gathered during those before it."""

    _turn_seconds = 0.1  # bounds the wait for a turn, and the work that a cancelled call wastes

    def __init__(self, pace: Pace, finish: Finish, threads: Executor | None, width: int = 1) -> None:
        self._waiting: dict[Share, dict[Job, Step]] = {}  # both in the order of their turns
        self._pace, self._finish, self._threads, self._free = pace, finish, threads, width
        self._loop = asyncio.get_running_loop()
        self._is_due = False

    def add(self, job: Job, step: Step) -> None:
        """Queue a job's next step. It starts once the loop has taken in the requests that it has already received."""
        job.lane = self
        self._waiting.setdefault(job.room.caller.share, {})[job] = step
        self._wake()

    def discard(self, job: Job) -> None:
        """Take a job out of the queue, if it is there."""
        share = job.room.caller.share
        if (jobs := self._waiting.get(share)) and jobs.pop(job, None) and not jobs:
            del self._waiting[share]

    def _wake(self) -> None:
        if self._waiting and self._free and not self._is_due:
            self._is_due = True
            self._loop.call_soon(self._start)

    def _start(self) -> None:
        self._is_due = False
        while self._waiting and self._free:
            self._free -= 1
            step, pieces = self._take()
            assert self._threads
            self._threads.submit(self._run_in_thread, step, pieces)

    def _run_in_thread(self, step: Step, pieces: list[Piece]) -> None:
        started = time.perf_counter()
        with until(max(piece.job.deadline for piece in pieces)):
            outcomes = run(step.work, pieces)
        self._loop.call_soon_threadsafe(self._end, step, pieces, outcomes, started, time.perf_counter() - started)

    def _take(self) -> tuple[Step, list[Piece]]:
        """One turn's worth of rows, from the first caller's first job and those that can share its batch."""
        leader, lead = next(iter(next(iter(self._waiting.values())).items()))
        room = self._rows(lead)
        pieces = [Piece(leader, lead.first, lead.content[:room])]
        room -= pieces[0].rows
        self.discard(leader)
        for jobs in self._waiting.values():
            for job, step in jobs.items() if room else ():
                if step.key == lead.key and len(step.content) <= room:
                    pieces.append(Piece(job, step.first, step.content))
                    room -= len(step.content)
        for piece in pieces[1:]:
            self.discard(piece.job)
        self._send_back(leader)
        return lead, pieces

    def _rows(self, step: Step) -> int:
        return min(max(self._pace.rows_within(self._turn_seconds, step.kind) or 0, step.least_rows), _MOST_ROWS)

    def _end(self, step: Step, pieces: list[Piece], outcomes: list[Any], started: float, seconds: float) -> None:
        self._free += 1
        if not any(isinstance(outcome, Exception) for outcome in outcomes):
            self._pace.record(step.kind, seconds / sum(piece.rows for piece in pieces))
            if step.work is answer:
                pieces[0].job.version.prove(step.kind)
        self._finish(step.work, pieces, outcomes, started, seconds)
        self._send_back(pieces[0].job)  # behind those who came during its turn, too
        self._wake()

    def _send_back(self, job: Job) -> None:
        share = job.room.caller.share
        if share in self._waiting:
            self._waiting[share] = self._waiting.pop(share)


class LoopLane(Lane):
    """The lane on the event loop itself, for work so short that waking a thread would cost more."""

    _turn_seconds = 0.001

    def suits(self, step: Step) -> bool:
        """Whether such steps have proved to fit one turn."""
        return 0 < len(step.content) <= (self._pace.rows_within(self._turn_seconds, step.kind) or 0)

    def take_turn(self) -> None:
        """Run one batch now, if there is any."""
        if self._waiting:
            self._free -= 1
            step, pieces = self._take()
            started = time.perf_counter()
            outcomes = run(step.work, pieces, on_one_thread=True)
            self._end(step, pieces, outcomes, started, time.perf_counter() - started)

    def _start(self) -> None:
        self._is_due = False
        self.take_turn()

    def _rows(self, step: Step) -> int:
        return self._pace.rows_within(self._turn_seconds, step.kind) or 1
