"""The calls that share a message on a line. Single queries of one kind become one request, and share its result."""

from collections.abc import Hashable
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np

from nearvote.client.exchanges import Classes, Exchange
from nearvote.contract import Array, NearvoteError, wire
from nearvote.v1 import classifier_pb2 as pb

_MERGED = 16  # a server takes a request of more queries for a batch, and puts it behind other batches


@dataclass(slots=True, eq=False)
class Ticket:
    """One call. It ends with its result, its error, or None if it has to be made again on its own."""

    exchange: Exchange[Any] | None  # None for a write
    content: Any  # the queries, or the write's request
    outcome: Any = None
    is_done: bool = False
    waker: Any = None


class Bundler:
    """One thread packs and one unpacks, and they share only a dictionary."""

    def __init__(self) -> None:
        self._numbers = count()
        self._sent: dict[int, tuple[list[Ticket], Classes | None]] = {}

    def pack(self, tickets: list[Ticket]) -> bytes:
        """The `Calls` message for these."""
        if len(tickets) == 1:
            return self._call(tickets)
        groups: dict[Hashable, list[Ticket]] = {}
        for ticket in tickets:
            key = ticket.exchange and ticket.exchange.merging_key(ticket.content)
            groups.setdefault(key or ticket, []).append(ticket)
        runs = (group[at : at + _MERGED] for group in groups.values() for at in range(0, len(group), _MERGED))
        return b"".join(map(self._call, runs))

    def unpack(self, message: pb.Replies) -> list[Ticket]:
        """Give the tickets that a message answers their outcomes, and return them."""
        answered = []
        for reply in message.replies:
            tickets, classes = self._sent.pop(reply.id)
            for ticket, outcome in zip(tickets, _outcomes(reply, tickets, classes), strict=True):
                ticket.outcome, ticket.is_done = outcome, True
            answered += tickets
        return answered

    def _call(self, tickets: list[Ticket]) -> bytes:
        number, exchange, content = next(self._numbers), tickets[0].exchange, tickets[0].content
        if exchange is None:
            self._sent[number] = tickets, None
            return wire.encode_call(number, "write", content.SerializeToString())
        classes = exchange.known_classes()
        request = exchange.request(False, classes)
        wire.encode_tensor(content if len(tickets) == 1 else _stacked(tickets), request.tensor)
        self._sent[number] = tickets, classes
        return wire.encode_call(number, exchange.method.lower(), request.SerializeToString())


def _stacked(tickets: list[Ticket]) -> Array:
    queries = [ticket.content for ticket in tickets]
    return np.concatenate(queries) if queries[0].ndim > 1 and len(queries[0]) == 1 else np.array(queries)


def _outcomes(reply: pb.Reply, tickets: list[Ticket], classes: Classes | None) -> list[Any]:
    field, exchange = reply.WhichOneof("outcome"), tickets[0].exchange
    if field == "failure":  # of several, each finds out alone whether the fault was its own
        return [wire.decode_failure(reply.failure)] if len(tickets) == 1 else [None] * len(tickets)
    if exchange is None or classes is None:
        return [reply.write]
    try:
        result = exchange.decode(getattr(reply, field or ""), classes)
    except NearvoteError:
        return [None] * len(tickets)
    if len(tickets) == 1:
        exchange.note(tickets[0].content, result)
        return [result]
    rows = exchange.rows(result)
    return rows if len(rows) == len(tickets) else [None] * len(tickets)
