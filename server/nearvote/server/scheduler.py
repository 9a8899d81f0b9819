"""The bounded queue, and the order in which the engine works through it.

A job waits in one of three lanes, so that no kind of work holds up a quicker kind:

- large requests take turns on a thread of their own, a slice at a time;
- small requests have another thread;
- small requests of a kind that has proved to take microseconds run on the event loop itself, since waking a thread
  would cost more than they do.
"""

import asyncio
import time
from collections.abc import Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from nearvote.contract import OverloadedError
from nearvote.server.jobs import Job, Piece, run
from nearvote.server.metrics import Metrics
from nearvote.server.options import ServerOptions

_FULL = "The server's queue is full. Try again shortly."

_SMALL_ROWS = 16
_SMALL_BYTES = 1 << 20

# Large requests get only these shares of the queue. That keeps room for small ones, and their own wait short.
_LARGE_CALLS = 0.25
_LARGE_BYTES = 0.75

_INSTANT_SECONDS = 0.0005  # the most that a job on the loop is expected to take
_ACCEPTING_PASSES = 4  # of the loop, from gRPC's taking a call in to its asking for the handler
_READING_SECONDS = 0.002  # the longest wait for a call that is being read
_MOST_COMPANY = 8  # a larger batch saves little more, and leaves the callers idle meanwhile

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
    """Runs its jobs one batch at a time. A batch is whatever gathered during the one before."""

    _turn_seconds: float

    def __init__(self, pace: Pace, metrics: Metrics) -> None:
        self.waiting: dict[Job, None] = {}  # a queue that a cancelled job can leave at once
        self._pace, self._metrics = pace, metrics
        self._loop = asyncio.get_running_loop()
        self._is_busy = False

    def add(self, job: Job) -> None:
        """Queue a job."""
        self.waiting[job] = None
        self._wake()

    def _wake(self) -> None:
        """Start a batch, once the loop has taken in the requests that it has already received."""
        if not self._is_busy:
            self._is_busy = True
            self._loop.call_soon(self._start)

    def _start(self) -> None:
        if pieces := self._take():
            self._run(pieces, time.perf_counter())
        else:
            self._is_busy = False

    def _run(self, pieces: list[Piece], started: float) -> None:
        """Run a batch, and then `_finish` it."""
        raise NotImplementedError

    def _take(self) -> list[Piece]:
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
            rows = min(job.count - job.taken, room)
            pieces.append(Piece(job, job.taken, rows))
            job.taken += rows
            room -= rows
        return pieces

    def _finish(self, pieces: list[Piece], outcomes: list[bytes | Exception], started: float) -> None:
        seconds, has_failed = time.perf_counter() - started, False
        for (job, _, _), outcome in zip(pieces, outcomes, strict=True):
            self.waiting.pop(job, None)
            has_failed |= isinstance(outcome, Exception)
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
        self._loop.call_soon(self._record, pieces, started, seconds, has_failed)  # after the replies have left
        self._is_busy = False
        if self.waiting:
            self._wake()

    def _record(self, pieces: list[Piece], started: float, seconds: float, has_failed: bool) -> None:
        rows = sum(piece.rows for piece in pieces)
        if not has_failed:
            self._pace.record(pieces[0].job.key, seconds / rows)
        self._metrics.search_seconds.observe(seconds)
        self._metrics.batch_size.observe(rows)
        for piece in pieces:
            if not piece.first:
                self._metrics.queue_seconds.observe(started - piece.job.arrived)


class ThreadLane(Lane):
    """A lane with a thread of its own."""

    _turn_seconds = 0.1  # bounds the wait for a turn, and the work that a cancelled call wastes

    def __init__(self, pace: Pace, metrics: Metrics) -> None:
        super().__init__(pace, metrics)
        self.thread = ThreadPoolExecutor(1, "nearvote-lane")

    def _run(self, pieces: list[Piece], started: float) -> None:
        batch = self._loop.run_in_executor(self.thread, run, pieces)
        batch.add_done_callback(lambda _: self._finish(pieces, batch.result(), started))


class LoopLane(Lane):
    """A lane on the event loop.

    While the loop is busy, calls queue inside gRPC, which hands them over one at a time and a few passes of the loop
    apart. So while calls come that close, a batch waits out those passes, and the reading of any call that they turn
    up. A call that comes alone runs at once.
    """

    _turn_seconds = 0.004

    def __init__(self, pace: Pace, metrics: Metrics) -> None:
        super().__init__(pace, metrics)
        self._is_crowded = False
        self._is_call_coming = False
        self._passes_left = 0  # of those that follow the last batch
        self._pause: asyncio.TimerHandle | None = None

    def expect_call(self) -> None:
        """gRPC has accepted a call, and is reading it."""
        self._is_call_coming = True
        self._is_crowded |= self._passes_left > 0

    def call_came(self) -> None:
        """A call has been read, whichever lane takes it."""
        self._is_call_coming = False
        if self._pause:
            self._pause.cancel()
            self._pause = None
            self._loop.call_soon(self._start)

    def add(self, job: Job) -> None:
        if self._is_busy or self._is_crowded or self._passes_left:
            super().add(job)
        else:
            self.waiting[job] = None
            super()._start()

    def _start(self, passes: int = _ACCEPTING_PASSES) -> None:
        if len(self.waiting) >= _MOST_COMPANY or not (passes or self._is_call_coming):
            super()._start()
        elif self._is_call_coming:
            self._pause = self._loop.call_later(_READING_SECONDS, self.call_came)
        else:
            self._loop.call_soon(self._start, passes - 1)

    def _run(self, pieces: list[Piece], started: float) -> None:
        self._finish(pieces, run(pieces, on_one_thread=True), started)
        self._is_crowded = len(pieces) > 1
        if not self._passes_left:
            self._loop.call_soon(self._count_pass)
        self._passes_left = _ACCEPTING_PASSES

    def _count_pass(self) -> None:
        self._passes_left -= 1
        if self._passes_left:
            self._loop.call_soon(self._count_pass)


class Scheduler:
    """Admits jobs while there is room, and gives each to its lane."""

    def __init__(self, options: ServerOptions, metrics: Metrics) -> None:
        self.calls = self.bytes = 0
        self._most_calls, self._most_bytes = options.queue_calls, options.queue_megabytes << 20
        self._small_pace = Pace()
        self._instant = LoopLane(self._small_pace, metrics)
        self._small = ThreadLane(self._small_pace, metrics)
        self._large = ThreadLane(Pace(), metrics)
        metrics.queued_calls.set_function(lambda: self.calls)
        metrics.queued_bytes.set_function(lambda: self.bytes)

    def expect_call(self) -> None:
        """Note that gRPC has accepted a call, and will `submit` it once it is read."""
        self._instant.expect_call()

    def has_room(self, job: Job) -> bool:
        """Whether the queue can take the job. An empty one takes any."""
        calls, size = (1, 1) if _is_small(job) else (_LARGE_CALLS, _LARGE_BYTES)
        return not self.calls or (
            self.calls < calls * self._most_calls and self.bytes + job.size <= size * self._most_bytes
        )

    @contextmanager
    def reserving(self, size: int) -> Iterator[None]:
        """Keep room for a large request while it is read, or refuse it."""
        if self.bytes and self.bytes + size > _LARGE_BYTES * self._most_bytes:
            raise OverloadedError(_FULL)
        self.bytes += size
        try:
            yield
        finally:
            self.bytes -= size

    def submit(self, job: Job, *, is_promised: bool = False) -> None:
        """Queue the job or refuse it. Whoever submits a job must `release` it."""
        if not (is_promised or self.has_room(job)):
            raise OverloadedError(_FULL)
        self.calls += 1
        job.served.users += 1
        self.bytes += job.size
        self._instant.call_came()
        self._lane(job).add(job)

    def release(self, job: Job) -> None:
        """Free the job's room, and drop whatever of its work is not done."""
        self.calls -= 1
        job.served.users -= 1
        self.bytes -= job.size
        job.answer.cancel()
        for lane in (self._instant, self._small, self._large):
            lane.waiting.pop(job, None)

    def close(self) -> None:
        """Wait for the batches in progress."""
        self._small.thread.shutdown()
        self._large.thread.shutdown()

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
