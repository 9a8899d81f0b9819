"""One request's input and output, in ASGI's terms. Whatever it holds is counted in the service's queue."""

import asyncio
import io
import math
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import Any, TypeAlias

from nearvote.contract import InvalidInputError, LimitError
from nearvote.server.http.connections import LINGER_SECONDS, Connection
from nearvote.server.http.failures import StalledError
from nearvote.server.http.origins import FOR_BROWSERS, Headers
from nearvote.server.room import Room

Receive: TypeAlias = Callable[[], Awaitable[dict[str, Any]]]
Send: TypeAlias = Callable[[dict[str, Any]], Awaitable[None]]

_SLICE = 64 << 10  # of a reply: the most that a connection holds after its call has left the queue
_JSON = (b"content-type", b"application/json")


class Exchange:
    """A request, and the way back. A caller has `seconds` to send the body, and as many to take the reply."""

    __slots__ = ("_receive", "_seconds", "_send", "connection", "headers", "reply_headers")

    def __init__(self, scope: dict[str, Any], receive: Receive, send: Send, seconds: float) -> None:
        self._receive, self._send, self._seconds = receive, send, seconds
        self.connection: Connection = scope["state"]["connection"]
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        self.reply_headers: Headers = FOR_BROWSERS

    async def read(self, room: Room, most_bytes: int) -> bytes:
        """The body. It takes room as it arrives, so a stalled upload holds only what it has sent."""
        if self.headers.get(b"content-encoding", b"identity").lower() != b"identity":
            raise InvalidInputError("The server takes no Content-Encoding. Send the body as it is.")
        connection = self.connection
        if connection.has_whole_request:
            body: bytes = (await self._receive())["body"]
            room.resize(len(body))
            return body
        _check_size(int(self.headers.get(b"content-length", b"").lstrip(b"0") or 0), most_bytes)
        connection.is_busy, connection.expires = False, math.inf
        buffer, is_more = io.BytesIO(), True
        try:
            async with asyncio.timeout(self._seconds):
                while is_more:
                    message = await self._receive()
                    size, is_more = buffer.tell() + len(message["body"]), message["more_body"]
                    _check_size(size, most_bytes)
                    room.resize(size)
                    buffer.write(message["body"])
        except TimeoutError:
            raise StalledError(f"The body did not arrive within {self._seconds:g} seconds.") from None
        connection.is_busy = True
        return buffer.getvalue()

    async def reply(self, status: int, parts: list[bytes]) -> None:
        """Send JSON, which comes in parts so that a large reply is never copied whole."""
        connection, send, size = self.connection, self._send, sum(map(len, parts))
        connection.is_busy, connection.heard = False, monotonic()
        connection.expires = connection.heard + self._seconds
        headers = [_JSON, (b"content-length", b"%d" % size), *self.reply_headers] if size else [*self.reply_headers]
        if is_early := not connection.has_whole_request:
            headers.append((b"connection", b"close"))
        await send({"type": "http.response.start", "status": status, "headers": headers})
        if size <= _SLICE and not is_early:
            await send({"type": "http.response.body", "body": b"".join(parts)})
            return
        for part in parts:
            for start in range(0, len(part), _SLICE):
                await send({"type": "http.response.body", "body": part[start : start + _SLICE], "more_body": True})
                connection.heard = monotonic()
        if is_early:  # many clients read nothing until they have sent everything
            connection.expires = monotonic() + LINGER_SECONDS
            while (await self._receive()).get("more_body"):
                pass
        await send({"type": "http.response.body"})


def _check_size(size: int, most_bytes: int) -> None:
    if size > most_bytes:
        raise LimitError(f"The body is larger than the limit of {most_bytes:,} bytes. Split it.")
