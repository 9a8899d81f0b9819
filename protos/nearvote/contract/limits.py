"""The most that one request may hold or ask for. A server enforces these, and `Client` splits a batch to fit them."""

from dataclasses import dataclass

import numpy as np

from nearvote.contract.errors import LimitError

WIDE = 16
"""Equal vectors of so many values are copies of one image. Shorter ones can be equal by chance."""


@dataclass(frozen=True, slots=True)
class Limits:
    """One request's limits."""

    message_bytes: int = 64 << 20
    queries: int = 1 << 16
    k: int = 1 << 12
    neighbors: int = 1 << 20  # queries x k
    pixels: int = 1 << 31  # in all of its pictures together, once decoded
    picture_pixels: int = 65_000_000  # in one of them, unless the operator sets another limit
    reply_bytes: int = 128 << 20
    entries: int = 1 << 19  # fields and list entries of the message, each of which takes far more memory than bytes

    def check(self, queries: int, k: int) -> None:
        """Refuse a request for too much."""
        if k > self.k:
            raise LimitError(f"k is {k:,}, and a server's limit is {self.k:,}.")
        if queries > self.queries:
            raise LimitError(f"The request holds {queries:,} queries, and the limit is {self.queries:,}. Split it.")
        if queries * k > self.neighbors:
            raise LimitError(
                f"The request asks for {queries:,} x {k:,} neighbours, and the limit is {self.neighbors:,}. Split it."
            )


LIMITS = Limits()


def check_memory(size: int, what: str, remedy: str) -> None:
    """Refuse work whose result of `size` bytes could never be held. Asking for the room touches none of it."""
    try:
        np.empty(size, np.uint8)
    except (MemoryError, ValueError):
        raise LimitError(f"{what} would take {size / 1e9:,.1f} GB, more than there is memory for. {remedy}") from None
