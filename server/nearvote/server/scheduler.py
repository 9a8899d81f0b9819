"""Moves each job through its stages, in the lane that suits its cost.

No work waits behind a slower kind, nor behind another index's. Each index has a light and a heavy lane for preparing,
and the same for answering. Two lanes are the whole server's: the event loop, for answers that have proved to take
microseconds, and one for giant pictures, since the memory that they take allows only one at a time.
"""

import asyncio
import math
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from nearvote.contract import DeadlineError, LimitError, NearvoteError
from nearvote.runtime import give_way
from nearvote.server.jobs import Job, Piece, Work, answer, prepare, weigh
from nearvote.server.lanes import Lane, LoopLane, Pace, Step
from nearvote.server.metrics import Metrics
from nearvote.server.served import Served

_LIGHT_PIXELS = 1 << 20
_GIANT_PIXELS = 1 << 24
_LIGHT_ROWS = 16
_LIGHT_BYTES = 1 << 20

_TURN_ROWS = 4096
_TURN_REPLY_BYTES = 8 << 20
_FIRST_NEIGHBORS = 4096  # in a job's first slice, which shows how long its labels and names are
_MOST_THREADS = 256  # each starts only when a lane finds all the others busy


def late() -> DeadlineError:
    """The error of a call whose deadline has passed."""
    return DeadlineError("The call ran out of time. Raise the timeout.")


class Scheduler:
    """Runs the jobs that have been given room."""

    def __init__(self, metrics: Metrics, replicas: int) -> None:
        self._metrics, self._replicas, self._loop = metrics, replicas, asyncio.get_running_loop()
        self._urgent = ThreadPoolExecutor(_MOST_THREADS, "nearvote-lane")
        self._patient = ThreadPoolExecutor(_MOST_THREADS, "nearvote-lane", give_way)
        self._pace = Pace()
        self._lane = partial(Lane, self._pace, self._finish)
        self._instant, self._giant = LoopLane(self._pace, self._finish, None), self._lane(self._patient)
        self._lanes: WeakKeyDictionary[Served, dict[tuple[bool, bool], Lane]] = WeakKeyDictionary()
        self.hurry = self._instant.take_turn

    def submit(self, job: Job) -> None:
        """Start a job. It must end or be cancelled."""
        job.version.served.users += 1
        self._route(job)

    def cancel(self, job: Job) -> None:
        """Drop whatever of a job's work is not done. Its room stays its owner's to release."""
        if not job.is_over:
            job.is_over = True
            job.version.served.users -= 1
            job.room.dequeue()
            job.lane.discard(job)
            job.queries = job.vectors = None
            if job.timer:
                job.timer.cancel()

    def close(self) -> None:
        """Wait for the batches in progress."""
        self._urgent.shutdown()
        self._patient.shutdown()

    def _end(self, job: Job, error: Exception | None = None) -> None:
        self.cancel(job)
        if error:
            job.error, job.parts = error, []
        job.room.resize(min(job.room.size, 0 if error else job.reply_bytes))
        job.on_end(job)

    def _route(self, job: Job) -> None:
        step, version = _next_step(job), job.version
        is_answer = step.work is answer
        is_light = job.count <= _LIGHT_ROWS and job.room.size <= _LIGHT_BYTES and job.pixels <= _LIGHT_PIXELS
        if step.kind in version.proven and job.count <= _LIGHT_ROWS and self._instant.suits(step):
            self._instant.add(job, step)
            return
        if job.deadline < math.inf and not job.timer:
            job.timer = self._loop.call_later(job.deadline - time.monotonic(), self._end, job, late())
        if step.work is prepare and job.most_pixels > _GIANT_PIXELS:
            self._giant.add(job, step._replace(content=step.content[:1], key=job))
            return
        lanes = self._lanes.setdefault(version.served, {})
        if (is_answer, is_light) not in lanes:
            threads = self._urgent if is_answer and is_light else self._patient
            lanes[is_answer, is_light] = self._lane(threads, self._replicas if is_answer else 1)
        lanes[is_answer, is_light].add(job, step)

    def _finish(self, work: Work, pieces: list[Piece], outcomes: list[Any], started: float, seconds: float) -> None:
        for piece, outcome in zip(pieces, outcomes, strict=True):
            job = piece.job
            if job.is_over:
                continue
            if isinstance(outcome, Exception):
                self._end(job, job.version.served.public(outcome))
                continue
            try:
                _advance(job, work, piece.rows, outcome)
            except NearvoteError as error:
                self._end(job, error)
                continue
            if job.answered == job.count:
                self._end(job)
            else:
                self._route(job)
        if work is not weigh:
            self._loop.call_soon(self._record, work, pieces, started, seconds)  # after the replies have left

    def _record(self, work: Work, pieces: list[Piece], started: float, seconds: float) -> None:
        metrics = self._metrics
        if work is prepare:
            metrics.prepare_seconds.observe(seconds)
        else:
            metrics.search_seconds.observe(seconds)
            metrics.batch_size.observe(sum(piece.rows for piece in pieces))
        for job, first, _ in pieces:
            if not first and (work is prepare) == job.needs_preparing:
                metrics.queue_seconds.observe(started - job.arrived)


def _next_step(job: Job) -> Step:
    version, first = job.version, job.answered
    kind: tuple[object, ...]
    if job.has_pictures and job.weighed < job.count:
        return Step(weigh, weigh, 0, job.weighed, job.queries[job.weighed : job.weighed + _TURN_ROWS], _LIGHT_ROWS)
    if job.needs_preparing and job.vectors is None:
        kind = (version.served.name, job.form, job.most_pixels.bit_length() // 2)  # pictures of about one size
        return Step(prepare, (version, kind), hash(kind), first, job.queries[first : first + _TURN_ROWS], 4)
    rows = max(1, _TURN_REPLY_BYTES // job.row_bytes if first else _FIRST_NEIGHBORS // job.entries)
    if job.vectors is None:
        content, kind = job.queries[first : first + rows], (version.served.name, job.request, job.form)
    else:
        content, kind = job.vectors[:rows], (version.served.name, job.request, job.vectors.dtype.num)
    return Step(answer, (version, kind), hash(kind), first, content, _LIGHT_ROWS)


def _advance(job: Job, work: Work, rows: int, result: Any) -> None:
    """Take a stage's result for the job's next rows."""
    if work is weigh:
        job.weighed += rows
        job.pixels += sum(result)
        job.most_pixels = max(job.most_pixels, *result)
        if job.pixels > job.limits.pixels:
            raise LimitError(f"The request's images hold more than {job.limits.pixels:,} pixels in all. Split it.")
        return
    if work is prepare:
        job.vectors = result
    else:
        part, job.classes = result
        job.parts.append(part)
        job.answered += rows
        job.reply_bytes += len(part)
        job.vectors = None if job.vectors is None or rows == len(job.vectors) else job.vectors[rows:]
    job.fit_room()
