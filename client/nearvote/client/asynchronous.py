"""The client for asyncio."""

import asyncio
import time
from collections.abc import AsyncIterable, AsyncIterator, Iterable
from contextlib import suppress
from typing import Any, Self, Unpack

import grpc

from nearvote.client.base import BaseClient
from nearvote.client.exchanges import Classifying, Exchange, Result, Searching
from nearvote.contract import IndexInfo, Neighbors, Queries, SearchOptions, VoteOptions, Votes, as_batch, wire
from nearvote.v1 import classifier_pb2 as pb


class AsyncClient(BaseClient):
    """`Client`, awaited. Create it on the event loop that will use it. Files are read off that loop."""

    _grpc = grpc.aio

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
        async for votes in self._stream(exchange, batches, await self._describe(self.index), self.timeout):
            yield votes

    async def info(self) -> IndexInfo:
        """Describe the index."""
        return wire.decode_info((await self._describe(self.index)).indexes[0])

    async def indexes(self) -> dict[str, IndexInfo]:
        """Describe all of the server's indexes, by name."""
        return self._by_name(await self._describe(None))

    async def close(self) -> None:
        """Close the connection, and cancel the calls in progress."""
        self._closed = True
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _describe(self, index: str | None) -> pb.DescribeResponse:
        request = pb.DescribeRequest(index=index)
        try:
            description: pb.DescribeResponse = await self._call("Describe", request, self._seconds())
        except grpc.RpcError as failure:
            raise self._error(failure) from None
        return description

    async def _ask(self, exchange: Exchange[Result], queries: Queries) -> Result:
        batch = as_batch(queries)
        seconds = self._seconds(batch)
        request = await asyncio.to_thread(exchange.whole, batch) if isinstance(batch, list) else exchange.whole(batch)
        if request is None:
            deadline = time.monotonic() + seconds
            description = await self._describe(self.index)
            (result,) = [one async for one in self._stream(exchange, [batch], description, deadline - time.monotonic())]
            return result
        try:
            (result,) = exchange.receive(await self._call(exchange.method, request, seconds, exchange.picture_bytes))
        except grpc.RpcError as failure:
            raise self._error(failure, exchange) from None
        return result

    async def _stream(
        self,
        exchange: Exchange[Result],
        batches: Iterable[Queries] | AsyncIterable[Queries],
        description: pb.DescribeResponse,
        seconds: float | None,
    ) -> AsyncIterator[Result]:
        async def requests() -> AsyncIterator[wire.Request]:
            async for queries in batches if isinstance(batches, AsyncIterable) else _each(batches):
                batch = as_batch(queries)
                parts, reads_files = exchange.split(batch, description), isinstance(batch, list)
                while part := await asyncio.to_thread(next, parts, None) if reads_files else next(parts, None):
                    yield part

        call = self._call(f"{exchange.method}Stream", None, seconds)
        sending = asyncio.create_task(_send(call, requests()))
        try:
            async for reply in call:
                for result in exchange.receive(reply):
                    yield result
            if mishap := await sending:
                raise mishap
        except grpc.RpcError as failure:
            raise self._error(failure, exchange) from None
        finally:
            sending.cancel()
            call.cancel()


async def _send(call: Any, requests: AsyncIterator[wire.Request]) -> Exception | None:
    """Write the requests until they end or fail. The error is returned, to be raised after the replies before it."""
    try:
        await call.wait_for_connection()
        async for request in requests:
            # Not `call.write`: when that meets a call that the server has just ended, it replaces the server's
            # status with INTERNAL, and the caller never learns the cause.
            await call._cython_call.send_serialized_message(request.SerializeToString())
    except Exception as error:
        return error
    finally:
        with suppress(grpc.aio.InternalError):
            await call.done_writing()
    return None


async def _each(batches: Iterable[Queries]) -> AsyncIterator[Queries]:
    for batch in batches:
        yield batch
