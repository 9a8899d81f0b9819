"""The client for ordinary code."""

import time
from collections.abc import Iterable, Iterator
from typing import Self, Unpack

import grpc

from nearvote.client.base import BaseClient
from nearvote.client.exchanges import Classifying, Exchange, Result, Searching
from nearvote.contract import IndexInfo, Neighbors, Queries, SearchOptions, VoteOptions, Votes, as_batch, wire
from nearvote.v1 import classifier_pb2 as pb


class Client(BaseClient):
    """An index behind a server. Threads may share one client."""

    _grpc = grpc

    def search(self, queries: Queries, k: int | None = None, **options: Unpack[SearchOptions]) -> Neighbors:
        """Find each query's k nearest references."""
        return self._ask(Searching(self.index, self._memory, k, options), queries)

    def classify(self, queries: Queries, k: int | None = None, **options: Unpack[VoteOptions]) -> Votes:
        """Label each query by the vote of its k nearest references."""
        return self._ask(Classifying(self.index, self._memory, k, options), queries)

    def classify_stream(
        self, batches: Iterable[Queries], k: int | None = None, **options: Unpack[VoteOptions]
    ) -> Iterator[Votes]:
        """Classify each image or batch in order, without waiting for one answer before sending the next.

        Another thread iterates over `batches`. The stream has no deadline unless the client has a `timeout`.
        """
        self._check_stream(batches)
        exchange = Classifying(self.index, self._memory, k, options)
        return self._stream(exchange, batches, self._describe(self.index), self.timeout)

    def info(self) -> IndexInfo:
        """Describe the index."""
        return wire.decode_info(self._describe(self.index).indexes[0])

    def indexes(self) -> dict[str, IndexInfo]:
        """Describe all of the server's indexes, by name."""
        return self._by_name(self._describe(None))

    def close(self) -> None:
        """Close the connection, and cancel the calls in progress."""
        self._closed = True
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _describe(self, index: str | None) -> pb.DescribeResponse:
        try:
            description: pb.DescribeResponse = self._call("Describe", pb.DescribeRequest(index=index), self._seconds())
        except grpc.RpcError as failure:
            raise self._error(failure) from None
        return description

    def _ask(self, exchange: Exchange[Result], queries: Queries) -> Result:
        batch = as_batch(queries)
        seconds = self._seconds(batch)
        if (request := exchange.whole(batch)) is None:
            deadline = time.monotonic() + seconds
            description = self._describe(self.index)
            (result,) = self._stream(exchange, [batch], description, deadline - time.monotonic())
            return result
        try:
            (result,) = exchange.receive(self._call(exchange.method, request, seconds, exchange.picture_bytes))
        except grpc.RpcError as failure:
            raise self._error(failure, exchange) from None
        return result

    def _stream(
        self,
        exchange: Exchange[Result],
        batches: Iterable[Queries],
        description: pb.DescribeResponse,
        seconds: float | None,
    ) -> Iterator[Result]:
        mishaps: list[Exception] = []

        def requests() -> Iterator[wire.Request]:
            try:
                for queries in batches:
                    yield from exchange.split(as_batch(queries), description)
            except Exception as error:  # gRPC would log it and cancel the call; the caller should get it
                mishaps.append(error)

        call = self._call(f"{exchange.method}Stream", requests(), seconds)
        try:
            for reply in call:
                yield from exchange.receive(reply)
        except grpc.RpcError as failure:
            raise self._error(failure, exchange) from None
        finally:
            call.cancel()
        if mishaps:
            raise mishaps[0]
