"""`ClassifyStream` and `SearchStream`: requests in order, replies in order."""

import asyncio
import math
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import grpc

from nearvote.contract import wire
from nearvote.server.grpc.messages import Asked, as_asked, decode
from nearvote.server.jobs import Job
from nearvote.server.room import Caller, Room
from nearvote.server.served import Version
from nearvote.server.service import Service, deadline_in

# How far a stream is read ahead of its replies. Beyond that, gRPC's flow control holds the caller back.
_AHEAD_REQUESTS = 64
_AHEAD_BYTES = 4 << 20
_PROMISED_BYTES = 2 << 20
POLL_SECONDS = 0.005  # for room that other calls hold


class Pipeline:
    """Reading runs ahead of writing, so that the engine always has the next request.

    A stream that is under way is slowed by a full queue, and not broken. While its caller takes no replies, it holds
    only their bytes, out of that caller's share.
    """

    def __init__(
        self, service: Service, caller: Caller, kind: type[wire.Request], receive: Callable[[], Awaitable[Any]]
    ) -> None:
        self._service, self._caller, self._kind, self._receive = service, caller, kind, receive
        self._jobs: deque[tuple[Job, Asked]] = deque()  # started, and not yet written
        self._pinned: Version | None = None
        self._is_reading, self._has_answered = True, False
        self._deadline = math.inf
        self._reply_bytes = 0  # of the latest
        self._readable, self._writable = asyncio.Event(), asyncio.Event()

    async def run(self, context: Any) -> None:
        """Answer until the requests end. A failure is raised after the replies before it."""
        self._deadline = stream_deadline(context)
        reader = asyncio.create_task(self._read())
        try:
            while self._jobs or self._is_reading:
                if self._jobs and self._jobs[0][0].is_over:
                    await self._write(context)
                else:
                    await signalled(self._writable)
            if error := await reader:
                raise error
        finally:
            reader.cancel()
            self._pin(None)
            while self._jobs:
                job, _ = self._jobs.pop()
                self._service.scheduler.cancel(job)
                job.room.release()

    async def _write(self, context: Any) -> None:
        job, asked = self._jobs[0]
        if job.error:
            raise job.error
        reply, job.parts = asked.reply(job.parts, job.version, job.classes), []
        await context.write(reply)
        self._jobs.popleft()
        job.room.release()
        self._has_answered, self._reply_bytes = True, len(reply)
        self._readable.set()

    async def _read(self) -> Exception | None:
        try:
            while (message := await self._receive()) is not grpc.aio.EOF:
                size = await self._start(message)
                del message
                while self._is_far_ahead(size):
                    await signalled(self._readable)
                while not self._has_room(size):
                    await self._next_room()
        except Exception as error:
            return error
        finally:
            self._is_reading = False
            self._writable.set()
        return None

    async def _start(self, message: bytes) -> int:
        service = self._service
        if not self._pinned:
            service.check_open()
        room = Room(service.ledger, self._caller, len(message), self._has_answered and len(message) <= _PROMISED_BYTES)
        try:
            asked = await decode(service, room, self._kind, message, as_asked)
            version = self._pinned or await service.version(asked.read.name)
            job = service.start_read(room, version, asked.read, self._deadline, lambda _: self._writable.set())
        except BaseException:
            room.release()
            raise
        self._pin(version if asked.continued else None)
        self._jobs.append((job, asked._replace(read=asked.read._replace(queries=[]))))
        return room.size

    def _is_far_ahead(self, size: int) -> bool:
        """The first reply is awaited, since it shows how large the others will be."""
        if not self._has_answered or len(self._jobs) >= _AHEAD_REQUESTS:
            return True
        return len(self._jobs) * max(size, self._reply_bytes) >= _AHEAD_BYTES

    def _has_room(self, size: int) -> bool:
        ledger, share = self._service.ledger, self._caller.share
        return ledger.has_place(share) and ledger.has_bytes(share, size)

    async def _next_room(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(None if self._jobs else POLL_SECONDS):
                await signalled(self._readable)

    def _pin(self, version: Version | None) -> None:
        for one, change in ((self._pinned, -1), (version, 1)):
            if one:
                one.served.users += change
                self._service.open_batches += change
        self._pinned = version


def stream_deadline(context: Any) -> float:
    """When the engine may stop waiting for a shard. That is just after gRPC has ended the stream itself."""
    return deadline_in(context.time_remaining()) + 1


async def signalled(event: asyncio.Event) -> None:
    """Wait until the event is next set."""
    event.clear()
    await event.wait()
