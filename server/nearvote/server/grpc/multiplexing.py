"""`Multiplex`: many small calls on one stream, each with its own room, deadline and outcome."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, NamedTuple

import grpc

from nearvote.contract import InvalidInputError, LimitError, NearvoteError, wire
from nearvote.server.calls import Write, Written
from nearvote.server.grpc.messages import Asked, as_asked, as_write, decode, written_reply
from nearvote.server.grpc.pipelines import POLL_SECONDS, signalled, stream_deadline
from nearvote.server.grpc.polling import Polling
from nearvote.server.jobs import Job
from nearvote.server.room import Caller, Room
from nearvote.server.service import Service, deadline_in
from nearvote.v1 import classifier_pb2 as pb

_UNSENT_REPLIES = 1024  # with more, the caller is not taking them, and its calls are left unread
_LONGEST_SECONDS = 1e9


class _Call(NamedTuple):
    number: int
    deadline: float
    method: str
    request: Asked | Write | NearvoteError


class Multiplex:
    """One stream. The calls that arrive together share a batch, and the replies that are ready leave together."""

    def __init__(self, service: Service, caller: Caller, receive: Callable[[], Awaitable[Any]]) -> None:
        self._service, self._caller, self._receive = service, caller, receive
        self._running: dict[Room, Callable[[], None]] = {}  # each with what cancels it
        self._replies: list[bytes] = []
        self._answered: list[Room] = []  # of those replies
        self._is_reading, self._polling = True, Polling(service.ledger)
        self._deadline, self._queries = math.inf, 0  # those of the last message
        self._readable, self._writable = asyncio.Event(), asyncio.Event()
        self._counters = {name: service.metrics.calls.labels(name.title()) for name in ("classify", "search", "write")}

    async def run(self, context: Any) -> None:
        """Answer until the calls end."""
        self._deadline = stream_deadline(context)
        reader, sending = asyncio.create_task(self._read()), list[Room]()
        try:
            while self._is_reading or self._running or self._replies:
                if not self._replies:
                    await signalled(self._writable)
                    continue
                message, sending = b"".join(self._replies), self._answered
                self._replies, self._answered = [], []
                self._polling.replying()
                await context.write(message)
                for room in sending:
                    room.release()
                self._readable.set()
            if error := await reader:
                raise error
        finally:
            reader.cancel()
            for cancel in self._running.values():
                cancel()
            for room in (*self._running, *self._answered, *sending):
                room.release()

    async def _read(self) -> Exception | None:
        service = self._service
        try:
            while (message := await self._receive()) is not grpc.aio.EOF:
                await self._take(message)
                del message
                # A lone query is answered before the next read is set up. Others' next message arrives meanwhile.
                self._polling.called(self._queries == 1)
                if self._queries == 1:
                    service.scheduler.hurry()
                    await asyncio.sleep(0)
                while len(self._replies) >= _UNSENT_REPLIES:
                    await signalled(self._readable)
        except Exception as error:
            return error
        finally:
            self._is_reading = False
            self._writable.set()
        return None

    async def _take(self, message: bytes) -> None:
        service, share = self._service, self._caller.share
        with Room(service.ledger, self._caller, len(message)) as unstarted:
            calls = await decode(service, unstarted, pb.Calls, message, _as_calls)
            self._queries = 0
            size = unstarted.size // max(1, len(calls))
            for call in calls:
                while share.calls and not service.ledger.has_place(share):  # its own calls will make room
                    await asyncio.sleep(POLL_SECONDS)
                unstarted.resize(unstarted.size - size)
                room = None
                try:
                    room = service.admit(self._caller, size)
                    await self._start(call, room)
                except BaseException as error:
                    if room:
                        room.release()
                    if not isinstance(error, Exception):
                        raise
                    self._fail(call.number, error)

    async def _start(self, call: _Call, room: Room) -> None:
        service, (number, deadline, method, request) = self._service, call
        deadline = min(deadline, self._deadline)
        if method:
            self._counters[method].inc()
        if isinstance(request, Asked):
            version = await service.version(request.read.name)
            job = service.start_read(room, version, request.read, deadline, partial(self._end_read, call, request))
            self._queries += job.count
            self._running[room] = partial(service.scheduler.cancel, job)
        elif isinstance(request, Write):
            await service.loaded.wait()
            commit = service.start_write(room, request, deadline, partial(self._end_write, number, room))
            self._running[room] = commit.cancel
        else:
            raise request

    def _end_read(self, call: _Call, asked: Asked, job: Job) -> None:
        self._end(job.room)
        if job.error:
            self._fail(call.number, job.error)
        else:
            self._reply(call.number, call.method, asked.reply(job.parts, job.version, job.classes))

    def _end_write(self, number: int, room: Room, outcome: Written | Exception) -> None:
        self._end(room)
        if isinstance(outcome, Exception):
            self._fail(number, outcome)
        else:
            self._reply(number, "write", written_reply(outcome))

    def _end(self, room: Room) -> None:
        del self._running[room]
        self._answered.append(room)

    def _fail(self, number: int, error: Exception) -> None:
        self._reply(number, "failure", wire.encode_failure(self._service.failure(error)).SerializeToString())

    def _reply(self, number: int, field: str, outcome: bytes) -> None:
        self._replies.append(wire.encode_reply(number, field, outcome))
        self._writable.set()


def _as_calls(message: pb.Calls) -> list[_Call]:
    if len(message.calls) > wire.MOST_CALLS:
        raise LimitError(f"The message holds {len(message.calls):,} calls, and the limit is {wire.MOST_CALLS:,}.")
    return list(map(_as_call, message.calls))


def _as_call(call: pb.Call) -> _Call:
    method, seconds = call.WhichOneof("request"), call.timeout_seconds
    try:
        if not method or not seconds >= 0:
            raise InvalidInputError("A call needs a request, and its timeout_seconds can't be below 0.")
        request = as_write(call.write) if method == "write" else as_asked(getattr(call, method))
    except NearvoteError as error:
        return _Call(call.id, 0, method or "", error)
    return _Call(call.id, deadline_in(seconds if 0 < seconds < _LONGEST_SECONDS else None), method, request)
