"""The service as every transport sees it."""

import asyncio
import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, TypeVar

from nearvote.contract import (
    LIMITS,
    IndexInfo,
    LimitError,
    NearvoteError,
    PermissionDeniedError,
    UnavailableError,
)
from nearvote.server.calls import Answer, Read, Write, Written
from nearvote.server.catalog import Catalog
from nearvote.server.jobs import Job
from nearvote.server.logs import log
from nearvote.server.metrics import Metrics
from nearvote.server.options import ServerOptions
from nearvote.server.room import Caller, Ledger, Room
from nearvote.server.scheduler import Scheduler
from nearvote.server.security import Tokens
from nearvote.server.served import Version
from nearvote.server.writing import Commit, OnEnd, Writer

Result = TypeVar("Result")


class Service:
    """Admits calls, and answers them. Every method runs on the event loop, and refuses with a `NearvoteError`.

    A transport asks for the `caller`, and has it `admit`ted before it reads the upload. It keeps that room while it
    awaits `read` or `write`, and until it has sent the reply. Whatever is raised goes through `failure`.
    """

    def __init__(self, catalog: Catalog, options: ServerOptions, metrics: Metrics) -> None:
        self.catalog, self.metrics, self.is_writable = catalog, metrics, options.writable
        self.limits = replace(LIMITS, picture_pixels=round(options.max_megapixels * 1e6))
        self.tokens = Tokens(options)
        self.ledger = Ledger(options.queue_calls, options.queue_megabytes << 20)
        self.scheduler = Scheduler(metrics, options.replicas)
        self._writers: defaultdict[str, Writer] = defaultdict(lambda: Writer(self.limits))
        self._parser = ThreadPoolExecutor(1, "nearvote-parse")  # parsing holds the GIL, so more would be no quicker
        self.loaded = asyncio.Event()
        self.is_ready = self.is_draining = False
        self.open_batches = 0  # streams between two parts of one batch
        metrics.queued_calls.set_function(lambda: self.ledger.calls)
        metrics.queued_bytes.set_function(lambda: self.ledger.bytes)

    # Admission

    def caller(self, peer: Hashable, authorization: str) -> Caller:
        """Who is calling, given a name for the connection and the `authorization` header."""
        may_write = self.tokens.check(authorization)
        return Caller(self.ledger.share_of(peer), may_write)

    def check_writer(self, caller: Caller) -> None:
        """Refuse a caller that may not write."""
        if not self.is_writable:
            raise PermissionDeniedError("The server takes no writes. Start it with --writable.")
        if not caller.may_write:
            raise PermissionDeniedError("Writes need the server's write token, and the call's is missing or another.")

    def check_open(self) -> None:
        """Refuse new work once the server is stopping."""
        if self.is_draining:
            raise UnavailableError("The server is shutting down. Try again.")

    def admit(self, caller: Caller, size: int) -> Room:
        """Room for a new call's upload, which can be resized as that arrives."""
        self.check_open()
        if size > self.limits.message_bytes:
            raise LimitError(f"The request takes {size:,} bytes, and the limit is {self.limits.message_bytes:,}.")
        return Room(self.ledger, caller, size)

    async def offload(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Do some long parsing off the event loop."""
        return await asyncio.get_running_loop().run_in_executor(self._parser, function, *arguments)

    # Calls

    async def read(
        self, room: Room, read: Read, seconds: float | None = None, version: Version | None = None
    ) -> Answer:
        """Search or vote, by default on the present version. Cancelling this drops the work."""
        deadline, ended = deadline_in(seconds), asyncio.get_running_loop().create_future()
        version = version or await self.version(read.name)
        job = self.start_read(room, version, read, deadline, lambda _: _resolve(ended, None))
        try:
            await ended
        finally:
            self.scheduler.cancel(job)
        if job.error:
            raise job.error
        return Answer(job.parts, version.name, job.classes)

    async def write(self, room: Room, write: Write, seconds: float | None = None) -> Written:
        """Change an index, and return once that is on disk."""
        deadline = deadline_in(seconds)
        ended: asyncio.Future[Written | Exception] = asyncio.get_running_loop().create_future()
        await self.loaded.wait()
        commit = self.start_write(room, write, deadline, lambda outcome: _resolve(ended, outcome))
        try:
            outcome = await ended
        finally:
            commit.cancel()
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    async def describe(self, name: str | None) -> dict[str, IndexInfo]:
        """The named index, or all of them."""
        return {version.served.name: await version.info() for version in await self.versions(name)}

    def failure(self, error: Exception) -> NearvoteError:
        """Count an error, and return what the caller may learn of it."""
        if not isinstance(error, NearvoteError):
            log(logging.ERROR, "call_failed", f"A call failed: {error!r}", exc_info=error, reason=NearvoteError.reason)
            error = NearvoteError("The server failed to answer. Its log has the cause.")
        self.metrics.errors.labels(error.reason).inc()
        return error.with_traceback(None)  # whose frames would keep the refused request in memory

    # The same in steps, for streams, which pin a version and can't afford a task for each call

    async def version(self, name: str) -> Version:
        """The index's present version, which holds every write that has been acknowledged."""
        if not self.loaded.is_set():
            await self.loaded.wait()
        return await self.catalog.find(name).latest()

    async def versions(self, name: str | None) -> list[Version]:
        """The present version of the named index, or of all."""
        await self.loaded.wait()
        chosen = list(self.catalog.served.values()) if name is None else [self.catalog.find(name)]
        return [await served.latest() for served in chosen]

    def start_read(
        self, room: Room, version: Version, read: Read, deadline: float, on_end: Callable[[Job], None]
    ) -> Job:
        """Queue a read. `scheduler.cancel` drops it."""
        job = Job(room, version, read, self.limits, deadline, on_end)
        room.enqueue(version.served.share, len(self.catalog.served) > 1)
        self.scheduler.submit(job)
        return job

    def start_write(self, room: Room, write: Write, deadline: float, on_end: OnEnd) -> Commit:
        """Queue a write, once the indexes are `loaded`."""
        self.check_writer(room.caller)
        served = self.catalog.find(write.name)
        room.enqueue(served.share, len(self.catalog.served) > 1)
        commit = Commit(room, served, write, deadline, on_end)
        self._writers[served.name].submit(commit)
        return commit

    def close(self) -> None:
        """Wait for the work in progress. This one method is called off the loop."""
        self._parser.shutdown()
        self.scheduler.close()
        for writer in list(self._writers.values()):
            writer.close()


def deadline_in(seconds: float | None) -> float:
    """The time on the monotonic clock at which a call ends."""
    return math.inf if seconds is None else time.monotonic() + seconds


def _resolve(future: asyncio.Future[Result], result: Result) -> None:
    if not future.done():
        future.set_result(result)
