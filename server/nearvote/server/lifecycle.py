"""Starting a server, keeping its health current, and stopping it."""

import asyncio
import contextvars
import logging
import signal
import sys
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection
from prometheus_client import start_http_server

from nearvote.contract import LIMITS, UnavailableError, wire
from nearvote.server.catalog import Catalog, Source
from nearvote.server.logs import log
from nearvote.server.metrics import Metrics
from nearvote.server.options import ServerOptions
from nearvote.server.scheduler import Scheduler
from nearvote.server.security import TokenGuard, tls_credentials
from nearvote.server.service import Service

if sys.platform == "win32":
    from asyncio import new_event_loop
else:
    from uvloop import new_event_loop

LIVENESS = "liveness"
"""The health service that is SERVING for as long as the process responds, ready or not."""

_HEALTH_SECONDS = 0.2
_CLOSING_SECONDS = 0.5  # for the last replies to leave, before idle streams and health watches are cut

_GRPC_OPTIONS = (
    ("grpc.so_reuseport", 0),  # or a second server would silently take a share of the calls
    ("grpc.max_receive_message_length", LIMITS.message_bytes),
    ("grpc.enable_channelz", 0),  # bookkeeping on every call, which nothing reads
    # gRPC cancels calls that the loop has yet to pick up from 1,000 on. Refusing is the queue's job.
    ("grpc.server.max_pending_requests", 1 << 14),
    ("grpc.server.max_pending_requests_hard_limit", 1 << 15),
)


@dataclass(frozen=True, slots=True)
class Server:
    """Where a running server listens, each as HOST:PORT."""

    address: str
    health_address: str | None
    metrics_address: str | None


def serve(indexes: Mapping[str, Source], options: ServerOptions, on_ready: Callable[[Server], object]) -> None:
    """Serve until SIGTERM or Ctrl-C, and then finish the calls in progress."""

    async def main() -> None:
        loop, stopping = asyncio.get_running_loop(), asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: loop.call_soon_threadsafe(stopping.set))
        async with _serving(indexes, options) as server:
            if not stopping.is_set():
                on_ready(server)
            await stopping.wait()

    with asyncio.Runner(loop_factory=new_event_loop) as runner:
        runner.run(main(), context=contextvars.Context())  # without the caller's progress reporter


@contextmanager
def running(indexes: Mapping[str, Source], **options: Any) -> Iterator[Server]:
    """Serve in the background of this process, by default on a free loopback port. Takes `ServerOptions`' fields.

    A folder is reloaded when it changes. An `Index` is served as it is on entry, and stays the caller's to close.
    """
    serving, loop = _serving(indexes, ServerOptions(**{"port": 0, **options})), _background_loop()
    server = asyncio.run_coroutine_threadsafe(serving.__aenter__(), loop).result()
    try:
        yield server
    finally:
        asyncio.run_coroutine_threadsafe(serving.__aexit__(None, None, None), loop).result()


@cache
def _background_loop() -> asyncio.AbstractEventLoop:
    """One for all of a process's servers, since gRPC wakes every loop for each event."""
    loop = new_event_loop()
    threading.Thread(target=loop.run_forever, name="nearvote-server", daemon=True).start()
    return loop


@asynccontextmanager
async def _serving(indexes: Mapping[str, Source], options: ServerOptions) -> AsyncIterator[Server]:
    metrics = Metrics()
    catalog, scheduler = Catalog(indexes, options, metrics), Scheduler(options, metrics)
    service = Service(catalog, scheduler, metrics)
    status = health.aio.HealthServicer()
    await status.set(LIVENESS, health_pb2.HealthCheckResponse.SERVING)
    await _report(status, is_ready=False)

    async with AsyncExitStack() as stack:
        stack.push_async_callback(asyncio.to_thread, catalog.close)
        stack.push_async_callback(asyncio.to_thread, scheduler.close)
        # Ports come first: one in use fails at once, and probes are answered during a long load.
        server = await _listen(stack, options, service, status, metrics)
        await catalog.load()
        service.loaded.set()
        await _report(status, is_ready=True)
        watches = [asyncio.create_task(watch) for watch in (catalog.follow(), _follow_health(catalog, status))]
        names = list(catalog.served)
        log(logging.INFO, "ready", f"Serving {', '.join(names)} on {server.address}.", indexes=names, **_ports(server))
        try:
            yield server
        finally:
            for watch in watches:
                watch.cancel()
        await _report(status, is_ready=False)
        await _drain(service, options.drain_seconds)


def _ports(server: Server) -> dict[str, Any]:
    return {name: address for name in server.__slots__ if (address := getattr(server, name))}


async def _listen(
    stack: AsyncExitStack, options: ServerOptions, service: Service, status: Any, metrics: Metrics
) -> Server:
    # gRPC would bind whichever of localhost's addresses is free, beside another server on the other.
    host = "127.0.0.1" if options.host.lower() == "localhost" else options.host.strip("[]")
    prefix = f"[{host}]:" if ":" in host else f"{host}:"

    async def start(server: grpc.aio.Server, port: int, credentials: grpc.ServerCredentials | None) -> str:
        health_pb2_grpc.add_HealthServicer_to_server(status, server)
        address = f"{prefix}{port}"
        with _binding(address):
            port = server.add_secure_port(address, credentials) if credentials else server.add_insecure_port(address)
        await server.start()
        stack.push_async_callback(server.stop, _CLOSING_SECONDS)
        return f"{prefix}{port}"

    credentials = tls_credentials(options)
    guards = [] if options.token is None else [TokenGuard(options.token, metrics)]
    main = grpc.aio.server(handlers=[service], interceptors=guards, options=_GRPC_OPTIONS)
    reflection.enable_server_reflection([wire.SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME], main)
    address = await start(main, options.port, credentials)

    health_address = metrics_address = None
    if options.health_port is not None:
        health_address = await start(grpc.aio.server(options=_GRPC_OPTIONS[:1]), options.health_port, None)
    if options.metrics_port is not None:
        with _binding(f"{prefix}{options.metrics_port}"):
            exporter, _ = start_http_server(options.metrics_port, host, metrics.registry)
        stack.callback(exporter.server_close)
        stack.push_async_callback(asyncio.to_thread, exporter.shutdown)
        metrics_address = f"{prefix}{exporter.server_port}"
    return Server(address, health_address, metrics_address)


@contextmanager
def _binding(address: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, OSError) as error:
        raise UnavailableError(
            f"Can't listen on {address}: the port is in use, or the host is not this machine's. Choose another."
        ) from error


async def _report(status: Any, *, is_ready: bool) -> None:
    for name in ("", wire.SERVICE):
        await status.set(
            name, health_pb2.HealthCheckResponse.ServingStatus.Value("SERVING" if is_ready else "NOT_SERVING")
        )


async def _follow_health(catalog: Catalog, status: Any) -> None:
    was_healthy = True
    while True:
        await asyncio.sleep(_HEALTH_SECONDS)
        if (is_healthy := catalog.healthy()) != was_healthy:
            await _report(status, is_ready=is_healthy)
            message = "Every shard answers again." if is_healthy else "A shard is lost, and has no replica left."
            log(logging.INFO if is_healthy else logging.ERROR, "health", message, serving=is_healthy)
            was_healthy = is_healthy


async def _drain(service: Service, seconds: float) -> None:
    """Refuse new work, and wait for what was admitted. The ports stay open, so that probes see NOT_SERVING."""
    service.is_draining = True
    log(logging.INFO, "draining", "Stopping, once the calls in progress are answered.", calls=service.scheduler.calls)
    deadline = time.monotonic() + seconds
    while (service.scheduler.calls or service.open_batches) and time.monotonic() < deadline:
        await asyncio.sleep(0.01)
