"""The client for asyncio."""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Mapping
from contextlib import closing, suppress
from typing import Any, Self, Unpack, cast

import grpc

from nearvote.client import changes
from nearvote.client.base import BaseClient
from nearvote.client.bundles import Ticket
from nearvote.client.changes import Change
from nearvote.client.exchanges import Classifying, Exchange, Result, Searching
from nearvote.client.lines import MOST_BYTES, AsyncLine
from nearvote.client.retries import Attempts, Outbox
from nearvote.contract import (
    Array,
    DefaultOptions,
    Form,
    IndexInfo,
    Neighbors,
    Queries,
    SearchOptions,
    VoteOptions,
    Votes,
    Where,
    as_batch,
    needs_form,
    wire,
)
from nearvote.v1 import classifier_pb2 as pb


class AsyncClient(BaseClient):
    """`Client`, awaited. Create it on the event loop that will use it. Files are read off that loop."""

    _grpc = grpc.aio
    _line_type = AsyncLine

    async def search(self, queries: Queries, k: int | None = None, **options: Unpack[SearchOptions]) -> Neighbors:
        """Find each query's k nearest references."""
        return await self._ask(Searching(self.index, self._memory, k, options), queries)

    async def classify(self, queries: Queries, k: int | None = None, **options: Unpack[VoteOptions]) -> Votes:
        """Label each query by the vote of its k nearest references."""
        return await self._ask(Classifying(self.index, self._memory, k, options), queries)

    async def classify_stream(
        self, batches: Iterable[Queries] | AsyncIterable[Queries], k: int | None = None, **options: Unpack[VoteOptions]
    ) -> AsyncIterator[Votes]:
        """Classify each image or batch in order, without waiting for one answer before sending the next.

        The stream has no deadline unless the client has a `timeout`.
        """
        self._check_stream(batches)
        exchange = Classifying(self.index, self._memory, k, options)
        whole = self._attempts(self.timeout)
        async for votes in self._stream(exchange, batches, await self._describe(self.index), whole.seconds_left):
            yield votes

    async def add(
        self,
        images: Queries,
        labels: Any = None,
        *,
        names: Any = None,
        attributes: Mapping[str, Any] | None = None,
        request_id: str | None = None,
    ) -> Array:
        """Add references, of old or new classes, and return their ids.

        Like every change, it is whole or not at all, and on the server's disk when this returns. It is made once,
        however often the client has to try. To repeat one whose outcome is unknown, give both the same `request_id`.
        """
        info = await self.info() if changes.needs_info(images) else None
        return await self._write(changes.add(self.index, info, images, labels, names, attributes, request_id))

    async def remove(
        self, references: Any = None, *, classes: Any = None, where: Where | None = None, request_id: str | None = None
    ) -> Array:
        """Remove references by id (integers), by name (strings) or by a filter, all or none, and return their ids."""
        return await self._write(changes.remove(self.index, references, classes, where, request_id))

    async def relabel(self, references: Any, labels: Any, *, request_id: str | None = None) -> Array:
        """Give references, by id or name, one label or each its own, and return their ids."""
        return await self._write(changes.relabel(self.index, references, labels, request_id))

    async def rename(self, mapping: Mapping[Any, Any], *, request_id: str | None = None) -> None:
        """Rename classes. One that gets the name of another is merged with it."""
        await self._write(changes.rename(self.index, mapping, request_id))

    async def set(self, *, request_id: str | None = None, **defaults: Unpack[DefaultOptions]) -> None:
        """Change the stored defaults. `reject=0` or an infinite `max_distance` makes every vote known again."""
        await self._write(changes.set_defaults(self.index, defaults, request_id))

    async def info(self) -> IndexInfo:
        """Describe the index."""
        return wire.decode_info((await self._describe(self.index)).indexes[0])

    async def indexes(self) -> dict[str, IndexInfo]:
        """Describe all of the server's indexes, by name."""
        return self._by_name(await self._describe(None))

    async def close(self) -> None:
        """Close the connection, and cancel the calls in progress."""
        self._closed = True
        if self._line:
            await self._line.close()
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def _replace_line(self, line: Any) -> None:
        if self._line:
            self._line.retire()
        self._line = line

    async def _describe(self, index: str | None) -> pb.DescribeResponse:
        request = pb.DescribeRequest(index=index)
        description: pb.DescribeResponse = await self._unary("Describe", request, self._attempts(self._seconds()))
        return description

    async def _ask(self, exchange: Exchange[Result], queries: Queries) -> Result:
        batch = as_batch(queries, Form.of(await self.info()) if needs_form(queries) else None)
        attempts = self._attempts(self._seconds(batch))
        if exchange.is_slight(batch, MOST_BYTES) and (line := self._open_line()):
            if self._is_answer(outcome := await line.call(Ticket(exchange, batch))):
                return cast(Result, outcome)
            await asyncio.sleep(self._pause_after_line(outcome, attempts))
        request = await asyncio.to_thread(exchange.whole, batch) if isinstance(batch, list) else exchange.whole(batch)
        if request is None:
            description = await self._describe(self.index)
            (result,) = [one async for one in self._stream(exchange, [batch], description, attempts.seconds_left)]
        else:
            (result,) = exchange.receive(await self._unary(exchange.method, request, attempts, exchange))
        return result

    async def _write(self, change: Change) -> Array:
        attempts, request = self._write_attempts(change), change.whole
        if request and request.ByteSize() <= MOST_BYTES and (line := self._open_line()):
            if self._is_answer(outcome := await line.call(Ticket(None, request))):
                return changes.ids_in(outcome)
            await asyncio.sleep(self._pause_after_line(outcome, attempts))
        while True:
            try:
                reply = await self._write_parts(change, attempts)
            except grpc.RpcError as failure:
                await asyncio.sleep(self._pause(failure, attempts, change))
            else:
                self._throttle.succeeded()
                return changes.ids_in(reply)

    async def _write_parts(self, change: Change, attempts: Attempts) -> Any:
        async def send() -> None:
            with suppress(grpc.RpcError, grpc.aio.InternalError):
                await call.wait_for_connection()
                while part := next(parts, None) if change.whole else await asyncio.to_thread(next, parts, None):
                    await _send(call, part)
                await call.done_writing()

        call, parts = self._call("WriteStream", None, attempts.seconds_left), change.parts()
        sending = asyncio.create_task(send())
        try:
            return await call
        finally:
            sending.cancel()

    async def _unary(self, method: str, request: Any, attempts: Attempts, exchange: Exchange[Any] | None = None) -> Any:
        while True:
            try:
                reply = await self._call(method, request, attempts.seconds_left)
            except grpc.RpcError as failure:
                await asyncio.sleep(self._pause(failure, attempts, exchange))
            else:
                self._throttle.succeeded()
                return reply

    async def _stream(
        self,
        exchange: Exchange[Result],
        batches: Iterable[Queries] | AsyncIterable[Queries],
        description: pb.DescribeResponse,
        seconds: float | None,
    ) -> AsyncIterator[Result]:
        async def requests() -> AsyncIterator[wire.Request]:
            async for queries in batches if isinstance(batches, AsyncIterable) else _each(batches):
                batch = as_batch(queries, Form.of(description.indexes[0]))
                parts, reads_files = exchange.split(batch, description), isinstance(batch, list)
                while part := await asyncio.to_thread(next, parts, None) if reads_files else next(parts, None):
                    yield part

        attempts, source = self._attempts(seconds), _Source(requests())
        with closing(source):
            while True:
                call = self._call(f"{exchange.method}Stream", None, attempts.seconds_left)
                sending = asyncio.create_task(source.send(call))
                try:
                    async for reply in call:
                        source.outbox.commit()
                        for result in exchange.receive(reply):
                            yield result
                    break
                except grpc.RpcError as failure:
                    pause = self._pause(failure, attempts, exchange, source.outbox)
                finally:
                    sending.cancel()
                    call.cancel()
                await asyncio.sleep(pause)
        self._throttle.succeeded()
        if source.mishap:
            raise source.mishap


class _Source:
    """Makes a stream's requests once, for all attempts. An error in that is raised after the replies before it."""

    def __init__(self, requests: AsyncIterator[wire.Request]) -> None:
        self.outbox, self._requests = Outbox(), requests
        self.mishap: Exception | None = None
        self._reading: asyncio.Task[bool] | None = None

    async def send(self, call: Any) -> None:
        """Write one attempt's requests."""
        with suppress(grpc.RpcError, grpc.aio.InternalError):  # the call has ended, and its replies say why
            await call.wait_for_connection()
            while self.outbox.unsent or await self._more():
                await _send(call, self.outbox.unsent.popleft())
            await call.done_writing()

    def close(self) -> None:
        if self._reading:
            self._reading.cancel()

    async def _more(self) -> bool:
        if not self._reading or self._reading.done():
            if not self.outbox.can_rewind:
                return await self._read()
            # In a task of its own, since cancelling a failed attempt's sender would end the caller's iterator too.
            self._reading = asyncio.create_task(self._read())
        return await asyncio.shield(self._reading)

    async def _read(self) -> bool:
        try:
            self.outbox.add(await anext(self._requests))
        except StopAsyncIteration:
            return False
        except Exception as error:
            self.mishap = error
            return False
        return True


async def _send(call: Any, request: Any) -> None:
    # Not `call.write`: when that meets a call that the server has just ended, it replaces the server's status with
    # INTERNAL, and the caller never learns the cause.
    await call._cython_call.send_serialized_message(request.SerializeToString())


async def _each(batches: Iterable[Queries]) -> AsyncIterator[Queries]:
    for batch in batches:
        yield batch
