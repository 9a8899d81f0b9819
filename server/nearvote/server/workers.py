"""The server as a program: one process, or a supervisor and its workers.

Workers are whole servers that share a port, over which the kernel spreads the connections. They map the same files,
the folder's lock orders their writes, and each follows the folder's log before every read. The supervisor only starts
them again when they die, and gathers their health and metrics.
"""

import asyncio
import contextvars
import gc
import logging
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any

from prometheus_client import Metric

from nearvote.contract import InvalidInputError, NearvoteError, UnavailableError
from nearvote.server import grpc, ports
from nearvote.server.lifecycle import HEALTH_SECONDS, Process, Server, listen_aside, new_event_loop
from nearvote.server.logs import log, log_as_json
from nearvote.server.options import ServerOptions
from nearvote.server.sources import Source, Sources

_EXIT_SECONDS = 2.0  # after the drain, for the ports to close and the threads to end
_RESTART_SECONDS = 1.0
_SILENT_SECONDS = 5.0  # a worker that does not answer its supervisor for this long counts as not ready
_GIL_SECONDS = 0.0002  # the loop gives the GIL up many times in a call, and by default may wait 5 ms to get it back


def serve(indexes: Mapping[str, Source], options: ServerOptions, on_ready: Callable[[Server], object]) -> None:
    """Serve until SIGTERM or Ctrl-C, and then finish the calls in progress.

    If a thread outlasts the drain, as one that compiles or decodes can, the process exits without it.
    """
    sources = Sources(indexes)
    if options.workers > 1 and not sources.are_stored:
        raise InvalidInputError("Workers serve folders. Save the index, and name its folder.")

    def ready(server: Server) -> None:
        server.announce()
        on_ready(server)

    if options.workers == 1:
        _run(lambda _: Process(sources, options).serving(), ready, options.drain_seconds)
    else:
        _run(lambda _: _supervising(sources, options), ready, options.drain_seconds + _EXIT_SECONDS)


def _run(
    start: Callable[[Callable[[], None]], AbstractAsyncContextManager[Server]],
    on_ready: Callable[[Server], object],
    drain_seconds: float,
) -> None:
    """Be a process's main loop. `start` is given a function that stops the server."""
    last_resorts: list[threading.Timer] = []

    async def main() -> None:
        loop, task, stopping = asyncio.get_running_loop(), asyncio.current_task(), asyncio.Event()
        is_up = False

        def stop() -> None:
            if task and not stopping.is_set():
                stopping.set()
                last_resorts.append(threading.Timer(is_up * drain_seconds + _EXIT_SECONDS, os._exit, [0]))
                last_resorts[0].start()
                if not is_up:
                    task.cancel()

        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: loop.call_soon_threadsafe(stop))
        with suppress(asyncio.CancelledError):
            async with start(stop) as server:
                is_up = True
                gc.freeze()  # a full collection would walk all of numba's objects, with every caller waiting
                on_ready(server)
                await stopping.wait()

    gc.set_threshold(700)  # unlike in a short command: a refused request stays in memory until it is collected
    sys.setswitchinterval(_GIL_SECONDS)
    try:
        with asyncio.Runner(loop_factory=new_event_loop) as runner:
            runner.run(main(), context=contextvars.Context())  # without the caller's progress reporter
    finally:
        for timer in last_resorts:
            timer.cancel()


def _work(sources: Sources, options: ServerOptions, supervisor: Connection) -> None:
    """A worker's main function."""
    log_as_json()

    @asynccontextmanager
    async def serving(stop: Callable[[], None]) -> AsyncIterator[Server]:
        process, loop = Process(sources, options), asyncio.get_running_loop()
        names: tuple[str, ...] = ()

        async def status(are_all_ready: bool, wants_metrics: bool) -> object:
            process.others_are_ready = are_all_ready
            process.report()
            return names, process.is_healthy, await process.metrics() if wants_metrics else []

        def converse() -> None:
            with suppress(EOFError, OSError, RuntimeError):
                while True:
                    supervisor.send(asyncio.run_coroutine_threadsafe(status(*supervisor.recv()), loop).result())
            with suppress(RuntimeError):
                loop.call_soon_threadsafe(stop)  # the supervisor is dead

        threading.Thread(target=converse, name="nearvote-supervised", daemon=True).start()
        async with process.serving() as server:
            names = server.indexes
            yield server

    try:
        _run(serving, lambda _: None, options.drain_seconds)
    except NearvoteError as error:
        log(logging.ERROR, "worker_failed", f"A worker could not start: {error}")
        sys.exit(1)


class _Worker:
    """A worker as its supervisor sees it."""

    def __init__(self, sources: Sources, options: ServerOptions) -> None:
        self._arguments, self._asking = (sources, options), threading.Lock()
        self.start()

    def start(self) -> None:
        spawning = multiprocessing.get_context("spawn")  # gRPC's threads don't survive a fork
        self._pipe, theirs = spawning.Pipe()
        self.process = spawning.Process(target=_work, args=(*self._arguments, theirs), name="nearvote-worker")
        self.process.start()
        theirs.close()
        self.indexes: tuple[str, ...] = ()  # none until it has loaded them
        self.is_healthy, self._unanswered = False, 0

    def ask(self, are_all_ready: bool, wants_metrics: bool = False) -> list[Metric]:
        """Exchange news of health, in a thread."""
        metrics: list[Metric] = []
        with self._asking, suppress(EOFError, OSError):
            if not self._unanswered:
                self._pipe.send((are_all_ready, wants_metrics))
                self._unanswered = 1
            if self._pipe.poll(_SILENT_SECONDS):
                self.indexes, self.is_healthy, metrics = self._pipe.recv()
                self._unanswered = 0
            else:
                self.is_healthy = False
        return metrics


class _Supervisor:
    """Is ready once all its workers have been, and for as long as one is, and none that has loaded is unhealthy."""

    def __init__(self) -> None:
        self.workers: list[_Worker] = []
        self.health, self.is_ready = grpc.Health(), False

    async def start(self) -> None:
        while not all(worker.is_healthy for worker in self.workers):
            await asyncio.sleep(HEALTH_SECONDS / 4)
            await self._ask()
            if not all(worker.process.is_alive() for worker in self.workers):
                raise UnavailableError("A worker could not start. The log above has the cause.")
        await self._report(True)

    async def watch(self) -> None:
        while True:
            await asyncio.sleep(HEALTH_SECONDS)
            loaded = [worker for worker in self.workers if worker.indexes and worker.process.is_alive()]
            await self._report(bool(loaded) and all(worker.is_healthy for worker in loaded))
            for number, worker in enumerate(self.workers):
                if (status := worker.process.exitcode) is not None:
                    message = f"Worker {number} ended with status {status}, and is started again."
                    log(logging.ERROR, "worker_lost", message, worker=number, status=status)
                    await asyncio.sleep(0 if worker.indexes else _RESTART_SECONDS)
                    worker.start()

    async def stop(self, seconds: float) -> None:
        self.is_ready = False
        self.health.report(False)
        for worker in self.workers:
            worker.process.terminate()
        await asyncio.gather(*(asyncio.to_thread(worker.process.join, seconds) for worker in self.workers))
        for worker in self.workers:
            worker.process.kill()

    async def metrics(self) -> list[Metric]:
        """Every worker's. They keep a label of their own, so that one's restart does not look like a fall in a sum."""
        merged: dict[str, Metric] = {}
        for number, families in enumerate(await self._ask(wants_metrics=True)):
            for family in families:
                own = [sample._replace(labels=sample.labels | {"worker": str(number)}) for sample in family.samples]
                merged.setdefault(family.name, Metric(family.name, family.documentation, family.type)).samples += own
        return list(merged.values())

    async def _report(self, is_ready: bool) -> None:
        self.is_ready = is_ready
        self.health.report(is_ready)
        await self._ask()

    def _ask(self, wants_metrics: bool = False) -> Awaitable[list[list[Metric]]]:
        return asyncio.gather(*(asyncio.to_thread(worker.ask, self.is_ready, wants_metrics) for worker in self.workers))


@asynccontextmanager
async def _supervising(sources: Sources, options: ServerOptions) -> AsyncIterator[Server]:
    supervisor, host = _Supervisor(), options.address
    async with AsyncExitStack() as stack:
        shared: dict[str, Any] = {
            name: stack.enter_context(ports.reserved(host, port)).getsockname()[1]
            for name, port in (("port", options.port), ("http_port", options.http_port))
            if port is not None
        }
        addresses = {name.replace("port", "address"): ports.join(host, port) for name, port in shared.items()}
        addresses |= await listen_aside(stack, options, supervisor.health, supervisor.metrics)
        stack.push_async_callback(supervisor.stop, options.drain_seconds + _EXIT_SECONDS)
        own = replace(options, **shared, health_port=None, metrics_port=None)
        supervisor.workers.extend(_Worker(sources, own) for _ in range(options.workers))
        await supervisor.start()
        stack.callback(asyncio.create_task(supervisor.watch()).cancel)
        yield Server(**addresses, indexes=supervisor.workers[0].indexes)
