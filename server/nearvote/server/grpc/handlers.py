"""The methods of `nearvote.v1.Classifier`, and the guard before them."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

import grpc
from grpc_health.v1 import health
from grpc_reflection.v1alpha import reflection, reflection_pb2

from nearvote.contract import InvalidInputError, LimitError, wire
from nearvote.server.calls import Write
from nearvote.server.grpc.messages import as_asked, as_write, decode, description, parse, written_reply
from nearvote.server.grpc.multiplexing import Multiplex
from nearvote.server.grpc.pipelines import Pipeline
from nearvote.server.grpc.uploads import Uploads
from nearvote.server.room import Caller, Room
from nearvote.server.service import Service
from nearvote.server.spool import Spool
from nearvote.v1 import classifier_pb2 as pb

_SHORT_BYTES = 64 << 10  # the most for a message that only names something; a longer reply is counted until sent


class _Call(NamedTuple):
    context: Any
    peer: str
    caller: Caller
    counter: Any


class Handlers:
    """Every method reads its own messages, as bytes, so that none is taken in before its caller is known."""

    def __init__(self, service: Service, uploads: Uploads) -> None:
        self._service, self._uploads = service, uploads
        self._reflection = reflection.aio.ReflectionServicer(
            [wire.SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME]
        )

    def register(self, server: grpc.aio.Server) -> None:
        """Add the methods to a server. On the wire, a unary call is a stream of one message."""
        one, many = grpc.stream_unary_rpc_method_handler, grpc.stream_stream_rpc_method_handler
        methods: dict[str, tuple[Any, Any]] = {
            "Classify": (one, partial(self._read, pb.ClassifyRequest)),
            "Search": (one, partial(self._read, pb.SearchRequest)),
            "Describe": (one, self._describe),
            "Write": (one, self._write),
            "WriteStream": (one, self._write_parts),
            "ClassifyStream": (many, partial(self._pipeline, pb.ClassifyRequest)),
            "SearchStream": (many, partial(self._pipeline, pb.SearchRequest)),
            "Multiplex": (many, self._multiplex),
        }
        reflecting = {"ServerReflectionInfo": (many, self._reflect)}
        for name, table in ((wire.SERVICE, methods), (reflection.SERVICE_NAME, reflecting)):
            handlers: dict[str, Any] = {
                method: kind(partial(self._guarded, handle, self._service.metrics.calls.labels(method)))
                for method, (kind, handle) in table.items()
            }
            server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(name, handlers)])

    async def _guarded(self, handle: Callable[[_Call], Awaitable[Any]], counter: Any, _: object, context: Any) -> Any:
        service, peer = self._service, context.peer()
        try:
            header = dict(context.invocation_metadata()).get("authorization", "") if service.tokens.are_used else ""
            return await handle(_Call(context, peer, service.caller(peer, header), counter))
        except Exception as error:
            if context.done() or isinstance(error, grpc.aio.InternalError):  # the caller has gone
                return None
            failure = wire.encode_error(service.failure(error))
        return await context.abort(*failure)  # out here, where its traceback holds no request

    async def _receive(self, call: _Call, *, may_idle: bool = False, most_bytes: int | None = None) -> Any:
        message = await self._uploads.read(call.context, call.peer, may_idle=may_idle, most_bytes=most_bytes)
        if message is not grpc.aio.EOF:
            call.counter.inc()
            if most_bytes and len(message) > most_bytes:
                raise LimitError(f"The request takes {len(message):,} bytes, and the limit is {most_bytes:,}.")
        elif not may_idle:
            raise InvalidInputError("The call ended before its request was whole.")
        return message

    async def _decoded(self, call: _Call, room: Room, kind: Any, convert: Callable[[Any], Any]) -> Any:
        message = await self._receive(call)
        room.resize(len(message))
        return await decode(self._service, room, kind, message, convert)

    async def _read(self, kind: type[wire.Request], call: _Call) -> bytes:
        service = self._service
        with service.admit(call.caller, 0) as room:
            asked = await self._decoded(call, room, kind, as_asked)
            version = await service.version(asked.read.name)
            # gRPC cancels this task at the deadline. The engine learns it too, so as not to wait for a shard past it.
            answer = await service.read(room, asked.read, call.context.time_remaining(), version)
        return self._sent(call, asked.reply(answer.parts, version, answer.classes))

    async def _describe(self, call: _Call) -> bytes:
        request = parse(pb.DescribeRequest, await self._receive(call, most_bytes=_SHORT_BYTES))
        versions = await self._service.versions(request.index if request.HasField("index") else None)
        limits = pb.DescribeResponse(limits=wire.encode_limits(self._service.limits)).SerializeToString()
        return self._sent(call, b"".join([*[await description(version) for version in versions], limits]))

    async def _write(self, call: _Call) -> bytes:
        service = self._service
        service.check_writer(call.caller)
        with service.admit(call.caller, 0) as room:
            write = await self._decoded(call, room, pb.WriteRequest, as_write)
            return written_reply(await service.write(room, write))

    async def _write_parts(self, call: _Call) -> bytes:
        def as_part(request: pb.WriteRequest) -> tuple[Write, bool]:
            return as_write(request), request.continued

        service = self._service
        service.check_writer(call.caller)
        with service.admit(call.caller, 0) as room:
            part, continued = await self._decoded(call, room, pb.WriteRequest, as_part)
            if not continued:
                return written_reply(await service.write(room, part))
            with closing(Spool((await service.version(part.name)).served.folder, service.limits)) as spool:
                await asyncio.to_thread(spool.add, part)
                while continued:
                    part, continued = await self._decoded(call, room, pb.WriteRequest, as_part)
                    await asyncio.to_thread(spool.add, part)
                write = await asyncio.to_thread(spool.whole)
            return written_reply(await service.write(room, write))

    async def _pipeline(self, kind: type[wire.Request], call: _Call) -> None:
        await Pipeline(self._service, call.caller, kind, partial(self._receive, call, may_idle=True)).run(call.context)

    async def _multiplex(self, call: _Call) -> None:
        await Multiplex(self._service, call.caller, partial(self._receive, call, may_idle=True)).run(call.context)

    async def _reflect(self, call: _Call) -> None:
        async def requests() -> AsyncIterator[Any]:
            while (message := await self._receive(call, may_idle=True, most_bytes=_SHORT_BYTES)) is not grpc.aio.EOF:
                yield parse(reflection_pb2.ServerReflectionRequest, message)

        async for reply in self._reflection.ServerReflectionInfo(requests(), call.context):
            await call.context.write(reply.SerializeToString())

    def _sent(self, call: _Call, reply: bytes) -> bytes:
        """gRPC holds a reply until the caller takes it, which may be never."""
        if len(reply) > _SHORT_BYTES:
            room = Room(self._service.ledger, call.caller, len(reply))
            call.context.add_done_callback(lambda _: room.release())
        return reply
