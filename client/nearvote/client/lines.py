"""A standing stream that small calls share. It saves each most of what gRPC costs, and more when they come together.

A line is only ever a call's first attempt: whatever goes wrong with it, the call is made again on its own. It takes
new calls for a moment, so that they still spread over a host's addresses, and its deadline is that of its first call,
so that none outlives its own.
"""

import asyncio
import threading
import weakref
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import suppress
from itertools import count
from queue import Empty, SimpleQueue
from typing import Any

import grpc

from nearvote.contract import wire
from nearvote.v1 import classifier_pb2 as pb

MOST_BYTES = 32 << 10
"""In a request that takes a line."""

_MESSAGE_CALLS = 32
_GATHERING_SECONDS = 0.002
_CLOSING_SECONDS = 0.5


class _Waiter:
    __slots__ = ("is_asleep", "reply", "woken")

    def __init__(self) -> None:
        self.reply: pb.Reply | None = None
        self.is_asleep = False
        self.woken = threading.Lock()
        self.woken.acquire()


class Line:
    """For threads. One of those that wait reads for all, so that a lone call wakes no further thread.

    The stream ends when the last of them lets go of it.
    """

    def __init__(self, start: Callable[[Any], Any]) -> None:
        self._outbox = _Outbox()
        self._stream = start(self._outbox.messages())
        weakref.finalize(self, self._outbox.close)
        self._numbers, self._lock = count(), threading.Lock()
        self._waiting: dict[int, _Waiter] = {}
        self._reader: _Waiter | None = None
        self.is_broken = self.is_unknown = False

    def call(self, field: str, request: bytes) -> pb.Reply | None:
        """The reply, or None if the stream ended first."""
        number, waiter = next(self._numbers), _Waiter()
        try:
            with self._lock:
                if self.is_broken:
                    return None
                self._waiting[number] = waiter
                waiter.is_asleep = self._reader is not None
                self._reader = self._reader or waiter
            self._outbox.add(wire.encode_call(number, field, request), len(self._waiting))
            if waiter.is_asleep:
                waiter.woken.acquire()
            while waiter.reply is None and not self.is_broken:
                self._read()
            return waiter.reply
        finally:
            if waiter.reply is None or self._reader is waiter:
                self._leave(number, waiter)

    def _read(self) -> None:
        try:
            replies = next(self._stream).replies
        except BaseException as error:  # after Ctrl-C, too, the stream can't be read again
            self.is_unknown = _is_unknown(error)
            self.is_broken = True
            self._stream.cancel()
            if not isinstance(error, Exception):
                raise
            return
        with self._lock:
            for reply in replies:
                if waiter := self._waiting.pop(reply.id, None):
                    waiter.reply = reply
                    waiter.woken.release()

    def _leave(self, number: int, waiter: _Waiter) -> None:
        """Hand the reading on. On a broken line, each thread thus wakes the next."""
        with self._lock:
            self._waiting.pop(number, None)
            if self._reader is waiter:
                self._reader = next(iter(self._waiting.values()), None)
                if self._reader:
                    self._reader.woken.release()


class _Outbox:
    """Gathers threads' calls into messages, for gRPC's own thread to send.

    A message costs both sides as much as several calls do. So it waits a moment for half of the threads that have
    lately been calling at once: the server then works on one half's calls while the other half takes its replies.
    """

    def __init__(self) -> None:
        self._calls: deque[bytes] = deque()
        self._wakes: SimpleQueue[None] = SimpleQueue()
        self._callers = self._wanted = 1
        self._is_closed = False

    def add(self, call: bytes, callers: int) -> None:
        self._callers = max(self._callers, callers)
        self._calls.append(call)
        if len(self._calls) >= self._wanted and self._wakes.empty():
            self._wakes.put(None)

    def close(self) -> None:
        self._is_closed = True
        self._wakes.put(None)

    def messages(self) -> Iterator[bytes]:
        calls = self._calls
        while not self._is_closed:
            if not self._gather(min(self._callers // 2, _MESSAGE_CALLS), _GATHERING_SECONDS):
                self._callers //= 2
            if self._gather(1, None):
                yield b"".join([calls.popleft() for _ in range(min(len(calls), _MESSAGE_CALLS))])

    def _gather(self, wanted: int, seconds: float | None) -> bool:
        self._wanted = max(wanted, 1)
        with suppress(Empty):
            while len(self._calls) < wanted and not self._is_closed:
                self._wakes.get(timeout=seconds)
        return len(self._calls) >= wanted


class AsyncLine:
    """For tasks. The stream ends once it is retired and every call has its reply."""

    def __init__(self, start: Callable[[Any], Any]) -> None:
        self._outbox: deque[bytes] = deque()
        self._filled, self._numbers = asyncio.Event(), count()
        self._waiting: dict[int, asyncio.Future[pb.Reply | None]] = {}
        self._is_retired = self.is_broken = self.is_unknown = False
        self._reading = asyncio.create_task(self._read(start(self._messages())))

    def call(self, field: str, request: bytes) -> asyncio.Future[pb.Reply | None]:
        """The reply, or None if the stream ends first."""
        number = next(self._numbers)
        self._waiting[number] = reply = self._reading.get_loop().create_future()
        self._outbox.append(wire.encode_call(number, field, request))
        self._filled.set()
        return reply

    def retire(self) -> None:
        """There will be no further call."""
        self._is_retired = True
        self._filled.set()

    async def close(self) -> None:
        """Let an idle stream end by itself: gRPC reports a cancelled one late, when the event loop may be gone."""
        self.retire()
        if not self._waiting:
            await asyncio.wait([self._reading], timeout=_CLOSING_SECONDS)

    async def _messages(self) -> AsyncIterator[bytes]:
        while self._outbox or not self._is_retired:
            if self._outbox:
                yield b"".join([self._outbox.popleft() for _ in range(min(len(self._outbox), _MESSAGE_CALLS))])
            else:
                self._filled.clear()
                await self._filled.wait()

    async def _read(self, stream: Any) -> None:
        try:
            async for message in stream:
                for reply in message.replies:
                    with suppress(KeyError, asyncio.InvalidStateError):  # its caller was cancelled
                        self._waiting.pop(reply.id).set_result(reply)
        except grpc.RpcError as error:
            self.is_unknown = _is_unknown(error)
        finally:
            self.is_broken = True
            self.retire()
            stream.cancel()
            for waiting in self._waiting.values():
                if not waiting.done():
                    waiting.set_result(None)


def _is_unknown(error: Any) -> bool:
    """Whether the server has no such method."""
    return isinstance(error, grpc.RpcError) and error.code() == grpc.StatusCode.UNIMPLEMENTED
