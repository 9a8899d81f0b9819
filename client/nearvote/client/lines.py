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
from queue import Empty, SimpleQueue
from typing import Any

import grpc

from nearvote.client.bundles import Bundler, Ticket

MOST_BYTES = 32 << 10
"""In a request that takes a line. Larger ones, and pictures, cost a server far more than a call of their own."""

_MESSAGE_CALLS = 32
_GATHERING_SECONDS = 0.002
_CLOSING_SECONDS = 0.5


class Line:
    """For threads. One of those that wait reads for all, so that a lone call wakes no further thread.

    The stream ends when the last of them lets go of it.
    """

    def __init__(self, start: Callable[[Any], Any]) -> None:
        self._bundler, self._outbox = Bundler(), _Outbox()
        self._stream = start(map(self._bundler.pack, self._outbox.bundles()))
        weakref.finalize(self, self._outbox.close)
        self._lock = threading.Lock()
        self._waiting: dict[Ticket, None] = {}
        self._reader: Ticket | None = None
        self.is_broken = self.is_unknown = False

    def call(self, ticket: Ticket) -> Any:
        """The ticket's outcome."""
        ticket.waker = threading.Lock()
        ticket.waker.acquire()
        try:
            with self._lock:
                if self.is_broken:
                    return None
                self._waiting[ticket] = None
                reader = self._reader = self._reader or ticket
            self._outbox.add(ticket, len(self._waiting))
            if reader is not ticket:
                ticket.waker.acquire()
            while not (ticket.is_done or self.is_broken):
                self._read()
            return ticket.outcome
        finally:
            if not ticket.is_done or self._reader is ticket:
                self._leave(ticket)

    def _read(self) -> None:
        try:
            answered = self._bundler.unpack(next(self._stream))
        except BaseException as error:  # after Ctrl-C, too, the stream can't be read again
            self.is_unknown = _is_unknown(error)
            self.is_broken = True
            self._stream.cancel()
            if not isinstance(error, Exception):
                raise
            return
        with self._lock:
            for ticket in answered:
                self._waiting.pop(ticket, None)
                ticket.waker.release()

    def _leave(self, ticket: Ticket) -> None:
        """Hand the reading on. On a broken line, each thread thus wakes the next."""
        with self._lock:
            self._waiting.pop(ticket, None)
            if self._reader is ticket:
                self._reader = next(iter(self._waiting), None)
                if self._reader:
                    self._reader.waker.release()


class _Outbox:
    """Gathers threads' calls into messages, for gRPC's own thread to send.

    A message costs both sides as much as several calls do. So it waits a moment for half of the threads that have
    lately been calling at once: the server then works on one half's calls while the other half takes its replies.
    """

    def __init__(self) -> None:
        self._calls: deque[Ticket] = deque()
        self._wakes: SimpleQueue[None] = SimpleQueue()
        self._callers = self._wanted = 1
        self._is_closed = False

    def add(self, call: Ticket, callers: int) -> None:
        self._callers = max(self._callers, callers)
        self._calls.append(call)
        if len(self._calls) >= self._wanted and self._wakes.empty():
            self._wakes.put(None)

    def close(self) -> None:
        self._is_closed = True
        self._wakes.put(None)

    def bundles(self) -> Iterator[list[Ticket]]:
        calls = self._calls
        while not self._is_closed:
            if not self._gather(min(self._callers // 2, _MESSAGE_CALLS), _GATHERING_SECONDS):
                self._callers //= 2
            if self._gather(1, None):
                yield _bundle(calls, _MESSAGE_CALLS)

    def _gather(self, wanted: int, seconds: float | None) -> bool:
        self._wanted = max(wanted, 1)
        with suppress(Empty):
            while len(self._calls) < wanted and not self._is_closed:
                self._wakes.get(timeout=seconds)
        return len(self._calls) >= wanted


class AsyncLine:
    """For tasks. The stream ends once it is retired and every call has its reply."""

    def __init__(self, start: Callable[[Any], Any]) -> None:
        self._outbox: deque[Ticket] = deque()
        self._bundler, self._filled = Bundler(), asyncio.Event()
        self._waiting: set[Ticket] = set()
        self._is_retired = self.is_broken = self.is_unknown = False
        self._reading = asyncio.create_task(self._read(start(self._messages())))

    def call(self, ticket: Ticket) -> asyncio.Future[Any]:
        """The ticket's outcome."""
        if ticket.exchange:
            ticket.content = ticket.content.copy()  # another task may fill the array again before it is sent
        ticket.waker = outcome = self._reading.get_loop().create_future()
        self._waiting.add(ticket)
        self._outbox.append(ticket)
        self._filled.set()
        return outcome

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
            if self._outbox:  # at most half of the callers in one message, for the reason that `_Outbox` gives
                yield self._bundler.pack(_bundle(self._outbox, max(4, (len(self._waiting) + 1) // 2)))
            else:
                self._filled.clear()
                await self._filled.wait()

    async def _read(self, stream: Any) -> None:
        try:
            async for message in stream:
                self._wake(self._bundler.unpack(message))
        except grpc.RpcError as error:
            self.is_unknown = _is_unknown(error)
        finally:
            self.is_broken = True
            self.retire()
            stream.cancel()
            self._wake(list(self._waiting))

    def _wake(self, tickets: list[Ticket]) -> None:
        self._waiting.difference_update(tickets)
        for ticket in tickets:
            if not ticket.waker.done():  # or its caller was cancelled
                ticket.waker.set_result(ticket.outcome)


def _bundle(tickets: deque[Ticket], most: int) -> list[Ticket]:
    return [tickets.popleft() for _ in range(min(len(tickets), most, _MESSAGE_CALLS))]


def _is_unknown(error: Any) -> bool:
    """Whether the server has no such method."""
    return isinstance(error, grpc.RpcError) and error.code() == grpc.StatusCode.UNIMPLEMENTED
