"""The standard health service. It needs no credentials, so it keeps nothing that a caller sends."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from grpc_health.v1 import health, health_pb2

from nearvote.contract import NearvoteError, wire

LIVENESS = "liveness"
"""The health service that is SERVING for as long as the process responds, ready or not."""

MOST_BYTES = 4096
"""In a request."""

_MOST_WATCHES = 4096


class Health:
    """Tells every port whether the server is ready."""

    def __init__(self) -> None:
        self._is_ready = False
        self._changed = asyncio.Event()
        self._watches = 0

    def report(self, is_ready: bool) -> None:
        """Set the status."""
        if is_ready != self._is_ready:
            self._is_ready = is_ready
            self._changed.set()
            self._changed = asyncio.Event()

    def register(self, server: grpc.aio.Server, receive: Callable[[Any], Awaitable[Any]]) -> None:
        """Add the methods to a server, on which `receive` reads a call's short message."""

        async def name_of(context: Any) -> str:
            with suppress(NearvoteError, DecodeError):
                if isinstance(message := await receive(context), bytes) and len(message) <= MOST_BYTES:
                    return str(health_pb2.HealthCheckRequest.FromString(message).service)
            message = None
            return str(await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "That is no short HealthCheckRequest."))

        async def check(_: object, context: Any) -> bytes:
            if (status := self._status(await name_of(context))) == "SERVICE_UNKNOWN":
                await context.abort(grpc.StatusCode.NOT_FOUND, "There is no such service.")
            return _reply(status)

        async def watch(_: object, context: Any) -> None:
            await self._watch(await name_of(context), context)

        handlers: dict[str, Any] = {
            "Check": grpc.stream_unary_rpc_method_handler(check),
            "Watch": grpc.stream_stream_rpc_method_handler(watch),
        }
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(health.SERVICE_NAME, handlers)])

    async def _watch(self, name: str, context: Any) -> None:
        if self._watches >= _MOST_WATCHES:
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "There are too many watches. Use Check.")
        self._watches += 1
        try:
            told = None
            while True:
                changed = self._changed
                if (status := self._status(name)) != told:
                    await context.write(_reply(told := status))
                await changed.wait()
        finally:
            self._watches -= 1

    def _status(self, name: str) -> str:
        if name in ("", wire.SERVICE):
            return "SERVING" if self._is_ready else "NOT_SERVING"
        return "SERVING" if name == LIVENESS else "SERVICE_UNKNOWN"


def _reply(status: str) -> bytes:
    return bytes(health_pb2.HealthCheckResponse(status=status).SerializeToString())
