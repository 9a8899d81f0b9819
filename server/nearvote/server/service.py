"""The calls of `nearvote.v1.Classifier`."""

import asyncio
import logging
import re
from collections import deque
from functools import partial
from typing import Any, TypeAlias, TypeVar

import grpc
from google.protobuf.message import DecodeError, Message

from nearvote.contract import LIMITS, InvalidInputError, NearvoteError, OverloadedError, UnavailableError, wire
from nearvote.server.catalog import Catalog, Served
from nearvote.server.jobs import Job
from nearvote.server.logs import log
from nearvote.server.metrics import Metrics
from nearvote.server.scheduler import Scheduler
from nearvote.v1 import classifier_pb2 as pb

Request = TypeVar("Request", bound=Message)
Failure: TypeAlias = tuple[Any, ...]  # the arguments of `context.abort`

_REQUESTS: dict[str, type[wire.Request]] = {"Classify": pb.ClassifyRequest, "Search": pb.SearchRequest}

# How far a stream is read ahead of its replies. Beyond that, gRPC's flow control holds the caller back.
_AHEAD_REQUESTS = 64
_AHEAD_BYTES = 4 << 20


class Service(grpc.GenericRpcHandler):
    """Takes and returns messages as bytes: a malformed one is then the caller's error, and replies can be joined."""

    def __init__(self, catalog: Catalog, scheduler: Scheduler, metrics: Metrics) -> None:
        self.catalog, self.scheduler, self._metrics = catalog, scheduler, metrics
        self.is_draining = False
        self.loaded = asyncio.Event()
        self.open_batches = 0  # streams between two parts of one batch

        unary, streaming = grpc.unary_unary_rpc_method_handler, grpc.stream_stream_rpc_method_handler
        calls = metrics.calls.labels
        self._handlers: dict[str, Any] = {"Describe": unary(partial(self._describe, calls("Describe")))}
        for name, kind in _REQUESTS.items():
            self._handlers[name] = unary(partial(self._unary, kind, calls(name)))
            self._handlers[f"{name}Stream"] = streaming(partial(self._stream, kind, calls(f"{name}Stream")))

    def service(self, handler_call_details: Any) -> Any:
        """The handler for a call that gRPC has just accepted, if the call is ours."""
        service, _, method = handler_call_details.method[1:].partition("/")
        if service != wire.SERVICE:
            return None
        if method in _REQUESTS:
            for key, value in handler_call_details.invocation_metadata:
                if key == wire.SIZE_HEADER and re.fullmatch("[0-9]{1,18}", value):
                    # On the wire this is the same call, but gRPC leaves the reading to the handler.
                    size = min(int(value), LIMITS.message_bytes)
                    return grpc.stream_unary_rpc_method_handler(partial(self._announced, method, size))
            self.scheduler.expect_call()
        return self._handlers.get(method)

    def check_open(self) -> None:
        """Refuse new work once the server is stopping."""
        if self.is_draining:
            raise UnavailableError("The server is shutting down. Try again.")

    async def _describe(self, calls: Any, message: bytes, context: Any) -> Any:
        calls.inc()
        try:
            await self.loaded.wait()
            request = _parse(pb.DescribeRequest, message)
            served = [self.catalog.find(request.index)] if request.HasField("index") else self.catalog.served.values()
            indexes = [one.description for one in served]
            return pb.DescribeResponse(indexes=indexes, limits=wire.encode_limits(LIMITS)).SerializeToString()
        except Exception as error:
            failure = self._failure(error, is_request_fault=True)
        return await context.abort(*failure)

    async def _unary(self, kind: type[wire.Request], calls: Any, message: bytes, context: Any) -> Any:
        calls.inc()
        outcome = await self._answer(kind, message)
        del message  # aborting leaves this frame in a reference cycle, which under overload would pile requests up
        return outcome if isinstance(outcome, bytes) else await context.abort(*outcome)

    async def _announced(self, method: str, size: int, _: object, context: Any) -> Any:
        self._metrics.calls.labels(method).inc()
        try:
            with self.scheduler.reserving(size):
                message = await context.read() or b""
        except OverloadedError as error:
            outcome: bytes | Failure = self._failure(error, is_request_fault=True)
        else:
            outcome = await self._answer(_REQUESTS[method], message)
            del message
        return outcome if isinstance(outcome, bytes) else await context.abort(*outcome)

    async def _answer(self, kind: type[wire.Request], message: bytes) -> bytes | Failure:
        if not self.loaded.is_set():
            await self.loaded.wait()
        try:
            self.check_open()
            request = _parse(kind, message)
            job = Job(self.catalog.find(request.index), request, len(message))
            del request  # a second copy of the pixels
            self.scheduler.submit(job)
        except Exception as error:
            return self._failure(error, is_request_fault=True)
        try:
            outcome = await job.answer
        finally:  # gRPC cancels this task when the call is cancelled or expires
            self.scheduler.release(job)
        return outcome if isinstance(outcome, bytes) else self._failure(outcome)

    async def _stream(self, kind: type[wire.Request], calls: Any, _: object, context: Any) -> None:
        if failure := await self._relay(kind, calls, context):
            await context.abort(*failure)

    async def _relay(self, kind: type[wire.Request], calls: Any, context: Any) -> Failure | None:
        await self.loaded.wait()
        stream = _Stream(self, context)
        reader = asyncio.create_task(stream.read(kind, calls))
        try:
            if error := await stream.write():
                return self._failure(error)
            return self._failure(error, is_request_fault=True) if (error := await reader) else None
        finally:
            reader.cancel()
            stream.close()

    def _failure(self, error: Exception, *, is_request_fault: bool = False) -> Failure:
        """The status for an error. Only one that speaks of the request keeps its text: others may hold paths."""
        if not isinstance(error, NearvoteError):
            log(logging.ERROR, "call_failed", f"A call failed: {error!r}", exc_info=error, reason=NearvoteError.reason)
            error = NearvoteError("The server failed to answer. Its log has the cause.")
        elif not (is_request_fault or isinstance(error, InvalidInputError)):
            log(logging.ERROR, "call_failed", f"A call failed: {error}", reason=error.reason)
            error = type(error)("The index can't answer at present. The server's log has the cause.")
        self._metrics.errors.labels(error.reason).inc()
        return wire.encode_error(error)


class _Stream:
    """One streaming call. Reading runs ahead of writing, so that the engine always has the next request."""

    def __init__(self, service: Service, context: Any) -> None:
        self._service, self._context = service, context
        self._jobs: deque[Job] = deque()  # submitted, and not yet written
        self._bytes = 0
        self._pinned: Served | None = None
        self._is_reading = True
        self._read, self._written = asyncio.Event(), asyncio.Event()

    async def read(self, kind: type[wire.Request], calls: Any) -> Exception | None:
        """Submit requests until they end, or one is refused."""
        try:
            while (message := await self._context.read()) is not grpc.aio.EOF:
                calls.inc()
                await self._submit(kind, message)
                del message
                while len(self._jobs) >= _AHEAD_REQUESTS or self._bytes >= _AHEAD_BYTES:
                    await _next(self._written)
        except NearvoteError as error:
            return error.with_traceback(None)  # which would keep the refused request alive
        except Exception as error:
            return error
        finally:
            self._is_reading = False
            self._read.set()
        return None

    async def _submit(self, kind: type[wire.Request], message: bytes) -> None:
        service, scheduler = self._service, self._service.scheduler
        if not self._pinned:
            service.check_open()
        request = _parse(kind, message)
        job = Job(self._pinned or service.catalog.find(request.index), request, len(message))
        # A stream that is under way is slowed by a full queue, not broken: it keeps one request's place.
        is_under_way = bool(self._jobs or self._pinned)
        is_continued = request.continued
        del request
        self._pin(job.served)
        while self._jobs and not scheduler.has_room(job):
            await _next(self._written)
        scheduler.submit(job, is_promised=is_under_way)
        self._pin(job.served if is_continued else None)
        self._jobs.append(job)
        self._bytes += job.size
        self._read.set()

    async def write(self) -> Exception | None:
        """Send the replies in order, until they end or a job fails."""
        while self._jobs or self._is_reading:
            if not self._jobs:
                await _next(self._read)
            elif error := await self._write_next():
                return error
        return None

    async def _write_next(self) -> Exception | None:
        job = self._jobs[0]
        if isinstance(outcome := await job.answer, Exception):
            return outcome
        await self._context.write(outcome)
        self._bytes -= job.size
        self._service.scheduler.release(self._jobs.popleft())
        self._written.set()
        return None

    def close(self) -> None:
        """Drop what is unanswered."""
        self._pin(None)
        while self._jobs:
            self._service.scheduler.release(self._jobs.pop())

    def _pin(self, served: Served | None) -> None:
        for one, change in ((self._pinned, -1), (served, 1)):
            if one:
                one.users += change
                self._service.open_batches += change
        self._pinned = served


async def _next(event: asyncio.Event) -> None:
    event.clear()
    await event.wait()


def _parse(kind: type[Request], message: bytes) -> Request:
    try:
        return kind.FromString(message)
    except DecodeError as error:
        raise InvalidInputError(f"The message is no valid {kind.__name__}.") from error
