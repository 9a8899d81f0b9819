"""How the queue's room is shared: nobody may hold more than they leave free.

This is the dynamic threshold of network switches. A caller that is alone gets half of the queue, and n busy callers
get 1/(n + 1) each, so some room always awaits the next one and nobody has to be evicted.
"""

from collections.abc import Hashable
from typing import NamedTuple, Self
from weakref import WeakValueDictionary

from nearvote.contract import OverloadedError

_FULL = "The server's queue is full, or this caller has its share of it. Try again shortly."
_ASSURED_BYTES = 256 << 10  # to every caller: no more than its connection costs anyway
_INDEX_WEIGHT = 4  # an index may hold this many times what it leaves free for the others


class Share:
    """What one connection, or one index, holds of the queue."""

    __slots__ = ("__weakref__", "bytes", "calls")

    def __init__(self) -> None:
        self.calls = self.bytes = 0


class Caller(NamedTuple):
    """Who makes a call."""

    share: Share
    may_write: bool


class Ledger:
    """Counts the calls that await an answer, and the bytes of requests and replies until they have been sent."""

    def __init__(self, most_calls: int, most_bytes: int) -> None:
        self.calls = self.bytes = 0
        self._most_calls, self._most_bytes = most_calls, most_bytes
        self._shares: WeakValueDictionary[Hashable, Share] = WeakValueDictionary()

    def share_of(self, peer: Hashable) -> Share:
        """The share of a connection."""
        if (share := self._shares.get(peer)) is None:
            share = self._shares[peer] = Share()
        return share

    def has_bytes(self, share: Share, more: int, own: int = 0, *, is_promised: bool = False) -> bool:
        """Whether a call that holds `own` bytes may take `more`. An empty queue takes any call."""
        held, free = share.bytes + more, self._most_bytes - self.bytes - more
        return (0 if is_promised else held) <= free or held <= _ASSURED_BYTES or self.bytes - own <= _ASSURED_BYTES

    def has_place(self, share: Share) -> bool:
        """Whether one more call may wait."""
        return share.calls < self._most_calls - self.calls

    def has_index_room(self, index: Share, size: int) -> bool:
        """Whether an index that has neighbours may take one more call."""
        return not index.calls or (
            index.calls < _INDEX_WEIGHT * (self._most_calls - self.calls)
            and index.bytes + size <= _INDEX_WEIGHT * (self._most_bytes - self.bytes)
        )


class Room:
    """The memory of one call, from its upload to the sending of its reply.

    A call that `is_promised` belongs to a stream which waited for room, so it may pass its caller's share.
    """

    __slots__ = ("_index", "_is_promised", "_ledger", "_queued_bytes", "caller", "size")

    def __init__(self, ledger: Ledger, caller: Caller, size: int, is_promised: bool = False) -> None:
        self._ledger, self.caller, self._is_promised = ledger, caller, is_promised
        self._index: Share | None = None
        self.size = self._queued_bytes = 0
        self.resize(size)

    def resize(self, size: int) -> None:
        """Hold this many bytes from now on, or raise `OverloadedError`."""
        ledger, share, more = self._ledger, self.caller.share, size - self.size
        if more > 0 and not ledger.has_bytes(share, more, self.size, is_promised=self._is_promised):
            raise OverloadedError(_FULL)
        ledger.bytes += more
        share.bytes += more
        self.size = size

    def enqueue(self, index: Share, has_neighbours: bool) -> None:
        """Take a place among the calls that await an answer, or raise `OverloadedError`."""
        ledger, share = self._ledger, self.caller.share
        fits = ledger.has_place(share) and (not has_neighbours or ledger.has_index_room(index, self.size))
        if not (fits or self._is_promised):
            raise OverloadedError(_FULL)
        self._index, self._queued_bytes = index, self.size
        ledger.calls += 1
        share.calls += 1
        index.calls += 1
        index.bytes += self.size

    def dequeue(self) -> None:
        """Give the place up. The bytes stay, since the reply has still to be sent."""
        if index := self._index:
            self._index = None
            self._ledger.calls -= 1
            self.caller.share.calls -= 1
            index.calls -= 1
            index.bytes -= self._queued_bytes

    def release(self) -> None:
        """Hold nothing any more."""
        self.dequeue()
        self.resize(0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()
