"""Bounds on the messages that gRPC is still receiving.

gRPC takes in a whole message before it tells its size. But it takes in next to nothing until it is asked to read, and
what a connection has received, less the messages that it has delivered, is what gRPC holds for it. So while a read
lasts, those bytes count as its caller's, and the read is broken off when they find no room or take too long.
"""

import asyncio
import time
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nearvote.contract import DeadlineError, LimitError, NearvoteError, OverloadedError
from nearvote.server.grpc import sockets
from nearvote.server.room import Caller, Room
from nearvote.server.service import Service

_TICK_SECONDS = 0.02
_SWEEP_SECONDS = 5.0
_FRAMING_BYTES = 1024  # allowed for the headers and frames that come with a message
_SLACK_BYTES = 1 << 20  # so much can lie in the buffers of a connection that uploads nothing


class _Reading(NamedTuple):
    since: float
    most_bytes: int
    may_idle: bool


@dataclass(eq=False, slots=True)
class _Connection:
    address: str
    room: Room
    readings: dict[asyncio.Task[Any], _Reading] = field(default_factory=dict)  # oldest first
    settled: int = 0  # of the bytes received, those that gRPC holds no longer
    most_held: int | None = None  # set when a read ends without its message, whose bytes so far are then unknown
    progressed: float = 0.0  # when it last delivered a message, or held nothing


class Uploads:
    """Reads the messages of one server."""

    def __init__(self, service: Service, seconds: float) -> None:
        self.port = 0
        self._service, self._seconds, self._loop = service, seconds, asyncio.get_running_loop()
        self._connections: dict[str, _Connection] = {}
        self._watched: set[_Connection] = set()
        self._descriptors: dict[str, int] = {}
        self._refusals: dict[asyncio.Task[Any], NearvoteError] = {}
        self._swept = time.monotonic()
        self._is_ticking = False

    async def read(self, context: Any, peer: str, *, may_idle: bool = False, most_bytes: int | None = None) -> Any:
        """A call's next message, or `EOF`. On a stream that `may_idle`, only a message that has begun has to end."""
        if (connection := self._connections.get(peer)) is None:
            room = Room(self._service.ledger, Caller(self._service.ledger.share_of(peer), False), 0)
            connection = self._connections[peer] = _Connection(sockets.address_of(peer), room)
        task, most_bytes = asyncio.current_task(), most_bytes or self._service.limits.message_bytes
        assert task
        connection.readings[task] = _Reading(time.monotonic(), most_bytes, may_idle)
        self._watched.add(connection)
        if not self._is_ticking:
            self._is_ticking = True
            self._loop.call_later(_TICK_SECONDS, self._tick)
        message = None
        try:
            message = await context.read()
        except asyncio.CancelledError:
            if task not in self._refusals or task.uncancel():
                raise
        finally:
            connection.readings.pop(task, None)
            refusal = self._refusals.pop(task, None)
            if isinstance(message, bytes):
                connection.settled += len(message) + _FRAMING_BYTES
                connection.progressed = 0
                connection.room.resize(max(0, connection.room.size - len(message)))  # the call's own room takes over
            else:
                connection.most_held = sum(reading.most_bytes for reading in connection.readings.values())
        if refusal:
            raise refusal
        return message

    def _tick(self) -> None:
        now = time.monotonic()
        slow = [one for one in self._watched if one.readings and _oldest(one).since < now - _TICK_SECONDS / 2]
        is_unknown = any(connection.address not in self._descriptors for connection in slow)
        if is_unknown or now > self._swept + _SWEEP_SECONDS:
            self._sweep(now)
        for connection in slow:
            self._judge(connection, self._held(connection), now)
        for connection in self._watched.difference(one for one in slow if one.readings):
            connection.room.release()
        self._watched = {connection for connection in self._watched if connection.readings}
        self._is_ticking = bool(self._watched)
        if self._is_ticking:
            self._loop.call_later(_TICK_SECONDS, self._tick)

    def _sweep(self, now: float) -> None:
        """Find the connections' sockets, and forget those that are closed."""
        self._swept, self._descriptors = now, dict(sockets.connections(self.port))
        for peer, connection in list(self._connections.items()):
            if connection.readings:
                self._descriptors.setdefault(connection.address, -1)
            elif connection.address not in self._descriptors:
                del self._connections[peer]

    def _held(self, connection: _Connection) -> int:
        found = sockets.inspect(self._descriptors[connection.address])
        if not found or found[1] != connection.address:
            return 0
        held = max(0, found[2] - connection.settled)
        if connection.most_held is not None:
            held, connection.most_held = min(held, connection.most_held), None
        connection.settled = found[2] - held
        return held

    def _judge(self, connection: _Connection, held: int, now: float) -> None:
        readings = connection.readings
        if held <= _SLACK_BYTES or not connection.progressed:
            connection.progressed = now
        for task, reading in list(readings.items()):
            if now - max(reading.since, connection.progressed if reading.may_idle else 0) > self._seconds:
                late = DeadlineError(f"The request did not arrive within {self._seconds:g} seconds.")
                self._refuse(connection, [task], late)
        if readings and held > (most := sum(reading.most_bytes for reading in readings.values())) + _SLACK_BYTES:
            self._refuse(connection, list(readings), LimitError(f"The request is past the limit of {most:,} bytes."))
        try:
            connection.room.resize(max(0, held - _SLACK_BYTES))
        except OverloadedError as error:  # the oldest gets a last chance alone, so that some upload always ends
            self._refuse(connection, list(readings)[len(readings) > 1 :], error.with_traceback(None))

    def _refuse(self, connection: _Connection, tasks: list[asyncio.Task[Any]], error: NearvoteError) -> None:
        for task in tasks:
            del connection.readings[task]
            self._refusals[task] = error
            task.cancel()


def _oldest(connection: _Connection) -> _Reading:
    return next(iter(connection.readings.values()))
