"""Connections: uvicorn's HTTP/1.1, with a bound on everything that a caller could make it hold or wait for."""

import asyncio
import logging
import math
import os
import re
import socket
import ssl
import string
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from email.utils import formatdate
from http import HTTPStatus
from time import monotonic
from typing import Any
from urllib.parse import quote

import httptools
from uvicorn import Config
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.server import ServerState

from nearvote.contract import InvalidInputError, LimitError, NearvoteError
from nearvote.server.http.failures import encode_failure

MOST_CONNECTIONS = 1024
MOST_HEAD_BYTES = 32 << 10
MOST_HEADERS = 128
MOST_CHUNKS = 1 << 16  # each costs a call, however short it is

HEAD_SECONDS = 10.0  # for a new connection's handshake and first request line and headers
IDLE_SECONDS = 75.0  # above the minute for which proxies reuse a connection
LINGER_SECONDS = 5.0  # closing with input unread resets the connection, and the caller would lose the refusal

_SWEEP_SECONDS = 0.25
_CLOSING_SECONDS = 0.5
_SLICE = 16 << 10  # parsed between two checks of the bounds
_RAW_URL = re.compile(rb"[A-Z]+ /[!-~]*[\x80-\xff][!-~\x80-\xff]*")

# The app logs its own faults. uvicorn would add a line for each thing that a stranger sends wrong.
_SILENT = logging.Logger("uvicorn", logging.CRITICAL)


class _PipelinedError(Exception):
    """A request came before the one ahead of it was answered."""


class _Outlet:
    """The transport as one reply sees it. The head waits for the body, which spares a packet and a system call."""

    __slots__ = ("_head", "_transport")

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._head: bytes | None = None

    def write(self, data: bytes) -> None:
        if self._transport.is_closing():  # the caller has left, which the loop has yet to report
            return
        if self._head is not None:
            self._transport.write(self._head + data)
            self._head = b""
        elif data.startswith(b"HTTP/1.1 100 "):
            self._transport.write(data)
        else:
            self._head = data

    def flush(self) -> None:
        if self._head:
            self.write(b"")

    def close(self) -> None:
        self.flush()
        self._transport.close()

    def is_closing(self) -> bool:
        return self._transport.is_closing()


class Connection(HttpToolsProtocol):
    """One caller's connection, with one request at a time. The app finds it in its scope's `state`."""

    def __init__(self, config: Config, state: ServerState, sock: socket.socket) -> None:
        super().__init__(config, state, {"connection": self})
        self.logger, self.access_log = _SILENT, False
        self._socket = sock
        self.heard = monotonic()
        self.expires = self.heard + HEAD_SECONDS
        self.is_busy = False  # the caller is waiting for the server, and not the reverse
        self.has_whole_request = False
        self.task: asyncio.Task[Any] | None = None  # cancelled if the caller leaves
        self.known_as: tuple[bytes, Any] | None = None  # the last credential that was accepted, and its caller
        self._pending_bytes = self._chunks = 0  # the first counts what the parser holds back: a head, or trailers
        self._is_deaf = False

    def drop(self) -> None:
        """Close at once, whatever is unsent."""
        if self.transport:
            self.transport.abort()
        else:
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)  # which ends the TLS handshake

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._abandon()
        # These refer back to the connection, and the last holds unread input.
        self.app_state.clear()
        self.scope = self.cycle = None  # type: ignore[assignment]

    def data_received(self, data: bytes | memoryview) -> None:
        self.heard = monotonic()
        for start in range(0, len(data), _SLICE):
            if self._is_deaf:
                return
            self._parse(data[start : start + _SLICE])

    def _parse(self, data: bytes | memoryview) -> None:
        self._pending_bytes += len(data)
        starts_request = self.has_whole_request or self.scope is None
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._decline_upgrade(data[upgrade.args[0] :])
        except httptools.HttpParserError as error:
            if starts_request and (line := _RAW_URL.match(data)) and not self._is_answering:
                # curl sends a query string as it was typed.
                self._parse_again(quote(line[0], string.punctuation + " ").encode() + data[line.end() :])
            elif isinstance(error.__context__, _PipelinedError):
                self._is_deaf = True
                self.shutdown()  # type: ignore[no-untyped-call, unused-ignore]
            elif isinstance(error.__context__, LimitError):
                self._refuse(413, error.__context__)
            else:
                cause = "Its Host or its URL is wrong" if error.__context__ else error
                self._refuse(400, InvalidInputError(f"The request is no valid HTTP/1.1. {cause}."))
        else:
            if self._pending_bytes > MOST_HEAD_BYTES or len(self.headers or ()) > MOST_HEADERS:
                limit = f"{MOST_HEAD_BYTES:,} bytes and {MOST_HEADERS} headers"
                self._refuse(431, LimitError(f"A request's URL and headers may have {limit} at most."))

    def _decline_upgrade(self, rest: bytes | memoryview) -> None:
        """Parse the request again without its offer of HTTP/2, which Java makes by default. It hid the body."""
        kept = [b"%s: %s" % header for header in self.headers if header[0] != b"upgrade"]
        if len(kept) == len(self.headers):
            self._refuse(400, InvalidInputError("This server is no proxy."))
            return
        line = b"%s %s HTTP/1.1" % (self.parser.get_method(), self.url)
        self._parse_again(b"\r\n".join([line, *kept, b"", rest]))

    def _parse_again(self, request: bytes) -> None:
        self.parser, self._pending_bytes = httptools.HttpRequestParser(self), 0
        self._parse(request)

    def _refuse(self, status: int, error: NearvoteError) -> None:
        self._is_deaf = True
        self._abandon()
        if not (self._is_answering and self.cycle.response_started):
            body = encode_failure(error)
            head = f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\ncontent-type: application/json\r\n"
            self.transport.write(f"{head}content-length: {len(body)}\r\nconnection: close\r\n\r\n".encode() + body)
        self.flow.resume_reading()
        self.is_busy, self.expires = False, monotonic() + LINGER_SECONDS

    def _abandon(self) -> None:
        if self.cycle:
            self.cycle.disconnected = True
        if self.task:
            self.task.cancel()

    @property
    def _is_answering(self) -> bool:
        return bool(self.cycle) and not self.cycle.response_complete

    @property
    def is_open(self) -> bool:
        """Whether a reply could still reach the caller."""
        return bool(self.cycle) and not self.cycle.disconnected

    # What the parser and uvicorn call

    def on_message_begin(self) -> None:
        if self._is_answering:
            raise _PipelinedError  # the reply will close the connection, which tells the caller to send the rest again
        self.has_whole_request, self._chunks = False, 0
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        if not self.parser.should_upgrade():
            self._pending_bytes = 0
            super().on_headers_complete()
            self.cycle.transport = self._outlet = _Outlet(self.transport)  # type: ignore[assignment]

    def on_chunk_header(self) -> None:
        self._chunks += 1
        if self._chunks > MOST_CHUNKS:
            raise LimitError(f"The body comes in more than {MOST_CHUNKS:,} chunks. Send larger ones.")

    def on_body(self, body: bytes) -> None:
        self._pending_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            self.has_whole_request = True
            super().on_message_complete()

    def on_response_complete(self) -> None:
        self._outlet.flush()
        self.flow.resume_reading()
        self.heard = monotonic()
        self.expires = self.heard + IDLE_SECONDS


@asynccontextmanager
async def accepting(
    app: Callable[..., Any], listener: socket.socket, tls: ssl.SSLContext | None, age_seconds: float
) -> AsyncIterator[None]:
    """Serve an ASGI app. A connection older than `age_seconds` is closed by its next reply.

    Accepting is done here, and not by the loop, so that TLS handshakes count as connections.
    """
    config = Config(app, interface="asgi3", ws="none", workers=1, proxy_headers=False, log_config=None)
    config.limit_connection_max_age = math.ceil(age_seconds)
    config.load()
    loop, state = asyncio.get_running_loop(), ServerState()
    connections: set[Any] = state.connections  # a connection takes itself out when it is lost
    # The indexes and gRPC need files too.
    most = MOST_CONNECTIONS if sys.platform == "win32" else min(MOST_CONNECTIONS, os.sysconf("SC_OPEN_MAX") // 2)

    async def connect(connection: Connection, sock: socket.socket) -> None:
        try:
            await loop.connect_accepted_socket(lambda: connection, sock, ssl=tls)
        except OSError:
            connections.discard(connection)
            sock.close()

    async def accept() -> None:
        while True:
            try:
                sock, _ = await loop.sock_accept(listener)
            except OSError:  # the process is out of files, or the caller has left already
                await asyncio.sleep(0.01)
                continue
            while len(connections) >= most:
                quietest = min(connections, key=lambda one: math.inf if one.is_busy else one.heard)
                if quietest.is_busy:
                    await asyncio.sleep(0.01)
                else:
                    connections.remove(quietest)
                    quietest.drop()
            connections.add(connection := Connection(config, state, sock))
            state.tasks.add(task := loop.create_task(connect(connection, sock)))
            task.add_done_callback(state.tasks.discard)

    async def sweep() -> None:
        while True:
            state.default_headers = [(b"date", formatdate(usegmt=True).encode())]
            now = monotonic()
            for connection in [one for one in connections if one.expires < now and not one.is_busy]:
                connection.drop()
            await asyncio.sleep(_SWEEP_SECONDS)

    listener.setblocking(False)
    chores = [loop.create_task(sweep()), loop.create_task(accept())]
    try:
        yield
    finally:
        for chore in chores:
            chore.cancel()
        await asyncio.wait(chores)
        for connection in list(connections):
            connection.shutdown() if connection.transport else connection.drop()
        deadline = monotonic() + _CLOSING_SECONDS
        while connections and monotonic() < deadline:
            await asyncio.sleep(0.01)
        for connection in list(connections):
            connection.drop()
        if state.tasks:
            await asyncio.wait(state.tasks, timeout=_CLOSING_SECONDS)
