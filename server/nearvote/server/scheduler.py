"""The bounded queue, and the order in which the engine works through it.

A job waits in one of three lanes, so that no kind of work holds up a quicker kind:

- large requests take turns on a thread of their own, a slice at a time;
- small requests have another thread;
- small requests of a kind that has proved to take microseconds run on the event loop itself, since waking a thread
  would cost more than they do.

No lane ever waits for company. A batch is whatever gathered while the lane was busy.
"""

import asyncio
import time
from collections.abc import Hashable
from concurrent.futures import ThreadPoolExecutor

from nearvote.contract import OverloadedError
from nearvote.server.jobs import Job, Piece, run
from nearvote.server.metrics import Metrics
from nearvote.server.options import ServerOptions

_SMALL_ROWS = 16
_SMALL_BYTES = 1 << 20
_LARGE_SHARE = 0.75  # of the queue; the rest is kept for small requests

_INSTANT_SECONDS = 0.0005  # the most that a job on the loop is expected to take
_LOOP_TURN_SECONDS = 0.004
_THREAD_TURN_SECONDS = 0.1  # bounds the wait for a turn, and the work that a cancelled call wastes
_FIRST_ROWS = 32  # in a batch of a kind not yet timed
_MOST_ROWS = 4096
_MOST_KINDS = 1024


class Pace:
    """The seconds that a query takes, for each kind of job."""

    def __init__(self) -> None:
        self._seconds: dict[Hashable, float] = {}

    def rows_within(self, seconds: float, key: Hashable) -> int | None:
        """How many queries of this kind fit that time. None if there has been none."""
        return int(seconds / self._seconds[key]) if key in self._seconds else None

    def record(self, key: Hashable, seconds: float) -> None:
        """Noise only ever adds time, so the estimate falls at once and rises by steps."""
        if len(self._seconds) >= _MOST_KINDS:
            self._seconds.clear()
        self._seconds[key] = min(seconds, 1.5 * self._seconds.get(key, seconds))


class Lane:
    """Runs its jobs one batch at a time, on `thread` or else on the loop."""

    def __init__(self, pace: Pace, metrics: Metrics, thread: ThreadPoolExecutor | None = None) -> None:
        self.waiting: dict[Job, None] = {}  # a queue that a cancelled job can leave at once
        self._pace, self._metrics, self._thread = pace, metrics, thread
        self._turn_seconds = _THREAD_TURN_SECONDS if thread else _LOOP_TURN_SECONDS
        self._loop = asyncio.get_running_loop()
        self._is_busy = False

    def add(self, job: Job) -> None:
        """Queue a job. Its batch starts once the loop has taken in the requests that arrived together with it."""
        self.waiting[job] = None
        if not self._is_busy:
            self._is_busy = True
            self._loop.call_soon(self._start)

    def _start(self) -> None:
        started = time.perf_counter()
        if not (pieces := self._take(started)):
            self._is_busy = False
        elif self._thread:
            batch = self._loop.run_in_executor(self._thread, run, pieces)
            batch.add_done_callback(lambda _: self._finish(pieces, batch.result(), started))
        else:
            self._finish(pieces, run(pieces), started)

    def _take(self, now: float) -> list[Piece]:
        """One turn's worth of rows, from the first job and those that can share its batch."""
        pieces: list[Piece] = []
        key, room = None, 0
        for job in self.waiting:
            if job.answer.done():
                continue
            if not pieces:
                key, fit = job.key, self._pace.rows_within(self._turn_seconds, job.key)
                room = _FIRST_ROWS if fit is None else min(max(fit, _SMALL_ROWS), _MOST_ROWS)
            elif job.key != key or job.count - job.taken > room:
                continue
            if not job.taken:
                self._metrics.queue_seconds.observe(now - job.arrived)
            rows = min(job.count - job.taken, room)
            pieces.append(Piece(job, job.taken, rows))
            job.taken += rows
            room -= rows
        return pieces

    def _finish(self, pieces: list[Piece], outcomes: list[bytes | Exception], started: float) -> None:
        seconds, rows = time.perf_counter() - started, sum(piece.rows for piece in pieces)
        self._metrics.search_seconds.observe(seconds)
        self._metrics.batch_size.observe(rows)
        if all(isinstance(outcome, bytes) for outcome in outcomes):
            self._pace.record(pieces[0].job.key, seconds / rows)
        for (job, _, _), outcome in zip(pieces, outcomes, strict=True):
            self.waiting.pop(job, None)
            if job.answer.done():
                continue
            if isinstance(outcome, Exception):
                job.answer.set_result(outcome)
                continue
            job.replies.append(outcome)
            if job.taken == job.count:
                job.answer.set_result(b"".join([*job.replies, job.suffix]))
            else:
                self.waiting[job] = None
        if self.waiting:
            self._loop.call_soon(self._start)
        else:
            self._is_busy = False


class Scheduler:
    """Admits jobs while there is room, and gives each to its lane."""

    def __init__(self, options: ServerOptions, metrics: Metrics) -> None:
        self.calls = self.bytes = 0
        self._most_calls, self._most_bytes = options.queue_calls, options.queue_megabytes << 20
        self._threads = [ThreadPoolExecutor(1, f"nearvote-{lane}") for lane in ("small", "large")]
        self._small_pace = Pace()
        self._instant = Lane(self._small_pace, metrics)
        self._small = Lane(self._small_pace, metrics, self._threads[0])
        self._large = Lane(Pace(), metrics, self._threads[1])
        metrics.queued_calls.set_function(lambda: self.calls)
        metrics.queued_bytes.set_function(lambda: self.bytes)

    def has_room(self, job: Job) -> bool:
        """Whether the queue can take the job. An empty one takes any."""
        share = 1 if _is_small(job) else _LARGE_SHARE
        return not self.calls or (
            self.calls < share * self._most_calls and self.bytes + job.size <= share * self._most_bytes
        )

    def submit(self, job: Job, *, is_promised: bool = False) -> None:
        """Queue the job or refuse it. Whoever submits a job must `release` it."""
        if not (is_promised or self.has_room(job)):
            raise OverloadedError("The server's queue is full. Try again shortly.")
        self.calls += 1
        self.bytes += job.size
        self._lane(job).add(job)

    def release(self, job: Job) -> None:
        """Free the job's room, and drop whatever of its work is not done."""
        self.calls -= 1
        self.bytes -= job.size
        job.answer.cancel()
        for lane in (self._instant, self._small, self._large):
            lane.waiting.pop(job, None)

    def close(self) -> None:
        """Wait for the batches in progress."""
        for thread in self._threads:
            thread.shutdown()

    def _lane(self, job: Job) -> Lane:
        if not _is_small(job):
            return self._large
        # A picture's cost can't be told from those before it.
        is_predictable = job.served.is_in_memory and not isinstance(job.queries, list)
        if is_predictable and job.count <= (self._small_pace.rows_within(_INSTANT_SECONDS, job.key) or 0):
            return self._instant
        return self._small


def _is_small(job: Job) -> bool:
    return job.count <= _SMALL_ROWS and job.size <= _SMALL_BYTES
