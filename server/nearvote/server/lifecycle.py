"""Starting one process's server, keeping its health current, and stopping it."""

import asyncio
import logging
import sys
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import asdict, dataclass
from functools import cache
from typing import Any

from prometheus_client import Metric

from nearvote.contract import InvalidInputError
from nearvote.server import grpc, ports
from nearvote.server.catalog import Catalog
from nearvote.server.exporter import exporting
from nearvote.server.logs import log
from nearvote.server.metrics import Metrics
from nearvote.server.options import ServerOptions
from nearvote.server.service import Service
from nearvote.server.sources import Source, Sources

if sys.platform == "win32":
    from asyncio import new_event_loop as new_event_loop
else:
    from uvloop import new_event_loop as new_event_loop

HEALTH_SECONDS = 0.2


@dataclass(frozen=True, slots=True)
class Server:
    """Where a running server listens, each as HOST:PORT, and the indexes that it began with."""

    address: str
    health_address: str | None = None
    metrics_address: str | None = None
    http_address: str | None = None
    indexes: tuple[str, ...] = ()

    def announce(self) -> None:
        """Log that it is ready."""
        fields = {name: value for name, value in asdict(self).items() if value}
        log(logging.INFO, "ready", f"Serving {', '.join(self.indexes)} on {self.address}.", **fields)


class Process:
    """One process's service, with its ports."""

    def __init__(self, sources: Sources, options: ServerOptions) -> None:
        self._options, metrics = options, Metrics()
        self._catalog = Catalog(sources, options, metrics)
        self._service, self._health = Service(self._catalog, options, metrics), grpc.Health()
        self.is_healthy = False
        self.others_are_ready = options.workers == 1

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[Server]:
        """Listen and load on entry. On exit, finish the calls in progress."""
        service = self._service
        async with AsyncExitStack() as stack:
            stack.push_async_callback(asyncio.to_thread, self._catalog.close)
            stack.push_async_callback(asyncio.to_thread, service.close)
            # Ports come first: one in use fails at once, and probes are answered during a long load.
            addresses = await self._listen(stack)
            await self._catalog.load()
            await asyncio.to_thread(grpc.warm)
            service.loaded.set()
            self.is_healthy = True
            self.report()
            watches = [asyncio.create_task(watch) for watch in (self._catalog.follow(), self._follow_health())]
            try:
                yield Server(**addresses, indexes=tuple(self._catalog.served))
            finally:
                for watch in watches:
                    watch.cancel()
            self.is_healthy = False
            self.report()
            await _drain(service, self._options.drain_seconds)

    async def metrics(self) -> list[Metric]:
        """The present values of the metrics."""
        return list(self._service.metrics.registry.collect())

    def report(self) -> None:
        """Tell the transports whether the server is ready."""
        self._service.is_ready = self.is_healthy and self.others_are_ready
        self._health.report(self._service.is_ready)

    async def _listen(self, stack: AsyncExitStack) -> dict[str, str]:
        options = self._options
        addresses = {"address": await stack.enter_async_context(grpc.listen(self._service, self._health, options))}
        if options.http_port is not None:
            from nearvote.server import http  # here, so that other servers start without its libraries

            listener = ports.listening(options.address, options.http_port, is_shared=options.workers > 1)
            await stack.enter_async_context(http.listen(self._service, options, stack.enter_context(listener)))
            addresses["http_address"] = ports.join(options.address, listener.getsockname()[1])
        return addresses | await listen_aside(stack, options, self._health, self.metrics)

    async def _follow_health(self) -> None:
        while True:
            await asyncio.sleep(HEALTH_SECONDS)
            if (is_healthy := self._catalog.healthy()) != self.is_healthy:
                self.is_healthy = is_healthy
                self.report()
                message = "Every shard answers again." if is_healthy else "A shard is lost, and has no replica left."
                log(logging.INFO if is_healthy else logging.ERROR, "health", message, serving=is_healthy)


async def listen_aside(
    stack: AsyncExitStack,
    options: ServerOptions,
    health: grpc.Health,
    collect: Callable[[], Awaitable[Iterable[Metric]]],
) -> dict[str, str]:
    """Open the ports for health and metrics that are asked for, and give their addresses."""
    listeners = {}
    if options.health_port is not None:
        listeners["health_address"] = grpc.listen_for_health(health, options.address, options.health_port)
    if options.metrics_port is not None:
        listeners["metrics_address"] = exporting(options.address, options.metrics_port, collect)
    return {name: await stack.enter_async_context(listener) for name, listener in listeners.items()}


@contextmanager
def running(indexes: Mapping[str, Source], **options: Any) -> Iterator[Server]:
    """Serve in the background of this process, by default on a free loopback port. Takes `ServerOptions`' fields.

    A folder is followed as it changes. An `Index` stays the caller's to close. It is served as it is on entry, unless
    the server is `writable`: then writes change that very index.
    """
    settings = ServerOptions(**{"port": 0, **options})
    if settings.workers > 1:
        raise InvalidInputError("Workers are processes of their own. Start them with `nearvote serve`.")
    sources, stack, loop = Sources(indexes), AsyncExitStack(), _background_loop()

    async def start() -> Server:
        return await stack.enter_async_context(Process(sources, settings).serving())

    server = asyncio.run_coroutine_threadsafe(start(), loop).result()
    server.announce()
    try:
        yield server
    finally:
        asyncio.run_coroutine_threadsafe(stack.aclose(), loop).result()


@cache
def _background_loop() -> asyncio.AbstractEventLoop:
    """One for all of a process's servers, since gRPC wakes every loop for each event."""
    loop = new_event_loop()
    threading.Thread(target=loop.run_forever, name="nearvote-server", daemon=True).start()
    return loop


async def _drain(service: Service, seconds: float) -> None:
    """Refuse new work, and wait for what was admitted. The ports stay open, so that probes see NOT_SERVING."""
    service.is_draining, ledger = True, service.ledger
    log(logging.INFO, "draining", "Stopping, once the calls in progress are answered.", calls=ledger.calls)
    deadline = time.monotonic() + seconds
    while (ledger.calls or ledger.bytes or service.open_batches) and time.monotonic() < deadline:
        await asyncio.sleep(0.01)
