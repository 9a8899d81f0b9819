"""The client for ordinary code."""

import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from threading import Lock
from typing import Any, Self, Unpack, cast

import grpc

from nearvote.client import changes
from nearvote.client.base import BaseClient
from nearvote.client.bundles import Ticket
from nearvote.client.changes import Change
from nearvote.client.exchanges import Classifying, Exchange, Result, Searching
from nearvote.client.lines import MOST_BYTES, Line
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


class Client(BaseClient):
    """An index behind a server. Threads may share one client."""

    _grpc = grpc
    _line_type = Line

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
        whole = self._attempts(self.timeout)
        return self._stream(exchange, batches, self._describe(self.index), whole.seconds_left)

    def add(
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
        info = self.info() if changes.needs_info(images) else None
        return self._write(changes.add(self.index, info, images, labels, names, attributes, request_id))

    def remove(
        self, references: Any = None, *, classes: Any = None, where: Where | None = None, request_id: str | None = None
    ) -> Array:
        """Remove references by id (integers), by name (strings) or by a filter, all or none, and return their ids."""
        return self._write(changes.remove(self.index, references, classes, where, request_id))

    def relabel(self, references: Any, labels: Any, *, request_id: str | None = None) -> Array:
        """Give references, by id or name, one label or each its own, and return their ids."""
        return self._write(changes.relabel(self.index, references, labels, request_id))

    def rename(self, mapping: Mapping[Any, Any], *, request_id: str | None = None) -> None:
        """Rename classes. One that gets the name of another is merged with it."""
        self._write(changes.rename(self.index, mapping, request_id))

    def set(self, *, request_id: str | None = None, **defaults: Unpack[DefaultOptions]) -> None:
        """Change the stored defaults. `reject=0` or an infinite `max_distance` makes every vote known again."""
        self._write(changes.set_defaults(self.index, defaults, request_id))

    def info(self) -> IndexInfo:
        """Describe the index."""
        return wire.decode_info(self._describe(self.index).indexes[0])

    def indexes(self) -> dict[str, IndexInfo]:
        """Describe all of the server's indexes, by name."""
        return self._by_name(self._describe(None))

    def close(self) -> None:
        """Close the connection, and cancel the calls in progress."""
        self._closed = True
        self._replace_line(None)
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _describe(self, index: str | None) -> pb.DescribeResponse:
        description: pb.DescribeResponse = self._unary(
            "Describe", pb.DescribeRequest(index=index), self._attempts(self._seconds())
        )
        return description

    def _ask(self, exchange: Exchange[Result], queries: Queries) -> Result:
        batch = as_batch(queries, Form.of(self.info()) if needs_form(queries) else None)
        attempts = self._attempts(self._seconds(batch))
        if exchange.is_slight(batch, MOST_BYTES) and (line := self._open_line()):
            if self._is_answer(outcome := line.call(Ticket(exchange, batch))):
                return cast(Result, outcome)
            time.sleep(self._pause_after_line(outcome, attempts))
        if (request := exchange.whole(batch)) is None:
            (result,) = self._stream(exchange, [batch], self._describe(self.index), attempts.seconds_left)
        else:
            (result,) = exchange.receive(self._unary(exchange.method, request, attempts, exchange))
        return result

    def _write(self, change: Change) -> Array:
        attempts, request = self._write_attempts(change), change.whole
        if request and request.ByteSize() <= MOST_BYTES and (line := self._open_line()):
            if self._is_answer(outcome := line.call(Ticket(None, request))):
                return changes.ids_in(outcome)
            time.sleep(self._pause_after_line(outcome, attempts))
        while True:
            try:
                reply = self._call("WriteStream", change.parts(), attempts.seconds_left)
            except grpc.RpcError as failure:
                time.sleep(self._pause(failure, attempts, change))
            else:
                self._throttle.succeeded()
                return changes.ids_in(reply)

    def _unary(self, method: str, request: Any, attempts: Attempts, exchange: Exchange[Any] | None = None) -> Any:
        while True:
            try:
                reply = self._call(method, request, attempts.seconds_left)
            except grpc.RpcError as failure:
                time.sleep(self._pause(failure, attempts, exchange))
            else:
                self._throttle.succeeded()
                return reply

    def _stream(
        self,
        exchange: Exchange[Result],
        batches: Iterable[Queries],
        description: pb.DescribeResponse,
        seconds: float | None,
    ) -> Iterator[Result]:
        attempts = self._attempts(seconds)
        form = Form.of(description.indexes[0])
        source = _Source(part for queries in batches for part in exchange.split(as_batch(queries, form), description))
        while True:
            call = self._call(f"{exchange.method}Stream", source.requests(source.outbox.unsent), attempts.seconds_left)
            try:
                for reply in call:
                    source.outbox.commit()
                    yield from exchange.receive(reply)
                break
            except grpc.RpcError as failure:
                time.sleep(self._pause(failure, attempts, exchange, source.outbox))
            finally:
                call.cancel()
        self._throttle.succeeded()
        if source.mishap:
            raise source.mishap


class _Source:
    """Makes a stream's requests once, for all attempts. gRPC reads them on a new thread for each."""

    def __init__(self, requests: Iterator[wire.Request]) -> None:
        self.outbox, self._requests, self._reading = Outbox(), requests, Lock()
        self.mishap: Exception | None = None

    def requests(self, unsent: deque[wire.Request]) -> Iterator[wire.Request]:
        """One attempt's requests."""
        while unsent is self.outbox.unsent:
            if unsent:
                yield unsent.popleft()
                continue
            with self._reading:
                if not unsent and unsent is self.outbox.unsent and not self._read():
                    return

    def _read(self) -> bool:
        try:
            self.outbox.add(next(self._requests))
        except StopIteration:
            return False
        except Exception as error:  # gRPC would log it and cancel the call; the caller should get it
            self.mishap = error
            return False
        return True
