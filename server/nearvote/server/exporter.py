"""The metrics port. It is served by the event loop, so a connection costs no thread."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager, closing, suppress
from types import SimpleNamespace
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, Metric, generate_latest

from nearvote.server.ports import join, listening

_MOST_CONNECTIONS = 64  # the oldest makes way, so that idle ones can't lock Prometheus out
_HEADER_BYTES = 16 << 10
_SECONDS = 10


@asynccontextmanager
async def exporting(host: str, port: int, collect: Callable[[], Awaitable[Iterable[Metric]]]) -> AsyncIterator[str]:
    """Answer every HTTP request with the metrics, and give the address."""
    connections: dict[asyncio.StreamWriter, None] = {}

    async def respond(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        connections[writer] = None
        if len(connections) > _MOST_CONNECTIONS:
            del connections[oldest := next(iter(connections))]
            oldest.transport.abort()
        with closing(writer), suppress(OSError, EOFError, asyncio.LimitOverrunError):
            async with asyncio.timeout(_SECONDS):
                await reader.readuntil(b"\r\n\r\n")
                writer.write(_response(await collect()))
                await writer.drain()
        connections.pop(writer, None)

    sock = listening(host, port)
    address = join(host, sock.getsockname()[1])
    server = await asyncio.start_server(respond, sock=sock, limit=_HEADER_BYTES)
    try:
        yield address
    finally:
        server.close()
        for writer in connections:
            writer.transport.abort()


def _response(families: Iterable[Metric]) -> bytes:
    registry: Any = SimpleNamespace(collect=lambda: families)
    body = generate_latest(registry)
    head = f"HTTP/1.0 200 OK\r\nContent-Type: {CONTENT_TYPE_LATEST}\r\nContent-Length: {len(body)}\r\n\r\n"
    return head.encode() + body
