"""gRPC's ports."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import grpc

from nearvote.contract import LIMITS, wire
from nearvote.server.grpc.census import count_entries
from nearvote.server.grpc.handlers import Handlers
from nearvote.server.grpc.health import MOST_BYTES, Health
from nearvote.server.grpc.uploads import Uploads
from nearvote.server.options import ServerOptions
from nearvote.server.ports import binding, join
from nearvote.server.security import tls_context
from nearvote.server.service import Service
from nearvote.v1 import classifier_pb2 as pb

_CLOSING_SECONDS = 0.5  # for the last replies to leave, before idle streams and health watches are cut
_LEAST_STREAMS = 100  # on one connection

_OPTIONS = {
    "grpc.enable_channelz": 0,  # bookkeeping on every call, which nothing reads
    "grpc.max_concurrent_streams": _LEAST_STREAMS,
    # What a caller can send before the server asks for it. Left to itself, gRPC raises that to many megabytes.
    "grpc.http2.bdp_probe": 0,
    "grpc.http2.lookahead_bytes": 256 << 10,
    # Either side notices a machine that has vanished.
    "grpc.keepalive_time_ms": 60_000,
    "grpc.keepalive_timeout_ms": 20_000,
    "grpc.keepalive_permit_without_calls": 1,
    "grpc.http2.min_ping_interval_without_data_ms": wire.PING_SECONDS * 1000 // 2,
    # gRPC cancels calls that the loop has yet to pick up from 1,000 on. Refusing is the queue's job.
    "grpc.server.max_pending_requests": 1 << 14,
    "grpc.server.max_pending_requests_hard_limit": 1 << 15,
}


def warm() -> None:
    """Load the transport's kernel."""
    count_entries(b"\x08\x00", pb.Calls.DESCRIPTOR, 1)


@asynccontextmanager
async def listen(service: Service, health: Health, options: ServerOptions) -> AsyncIterator[str]:
    """Serve every method on the main port, and give its address."""
    own = {
        "grpc.so_reuseport": int(options.workers > 1),  # or a second server would silently take a share of the calls
        "grpc.max_receive_message_length": LIMITS.message_bytes,
        # More than a caller's share of the queue, so that an overload is refused, and does not pile up in the client.
        "grpc.max_concurrent_streams": min(_LEAST_STREAMS + options.queue_calls, 1 << 20),
        # Calls in progress go on. The client connects again, and so finds the servers that were added since.
        "grpc.max_connection_age_ms": min(round(options.connection_seconds * 1000), (1 << 31) - 1),
    }
    server, uploads = grpc.aio.server(options=[*(_OPTIONS | own).items()]), Uploads(service, options.upload_seconds)
    Handlers(service, uploads).register(server)
    health.register(server, lambda context: uploads.read(context, context.peer(), most_bytes=MOST_BYTES))
    address, credentials = join(options.address, options.port), _credentials(options)
    with binding(address):
        port = server.add_secure_port(address, credentials) if credentials else server.add_insecure_port(address)
    uploads.port = port
    async with _started(server):
        yield join(options.address, port)


@asynccontextmanager
async def listen_for_health(health: Health, host: str, port: int) -> AsyncIterator[str]:
    """Serve health checks alone, without TLS, and give the address."""
    own = {"grpc.so_reuseport": 0, "grpc.max_receive_message_length": MOST_BYTES}
    server = grpc.aio.server(options=[*(_OPTIONS | own).items()])
    health.register(server, lambda context: context.read())
    with binding(join(host, port)):
        port = server.add_insecure_port(join(host, port))
    async with _started(server):
        yield join(host, port)


@asynccontextmanager
async def _started(server: Any) -> AsyncIterator[None]:
    await server.start()
    try:
        yield
    finally:
        await server.stop(_CLOSING_SECONDS)


def _credentials(options: ServerOptions) -> grpc.ServerCredentials | None:
    # gRPC would report what is wrong with the files as a port that can't be bound.
    if not (tls_context(options) and options.tls_key and options.tls_cert):
        return None
    pair = wire.read_credential(options.tls_key, "PRIVATE KEY"), wire.read_credential(options.tls_cert, "CERTIFICATE")
    authority = wire.read_credential(options.tls_client_ca, "CERTIFICATE") if options.tls_client_ca else None
    return grpc.ssl_server_credentials([pair], authority, require_client_auth=authority is not None)
