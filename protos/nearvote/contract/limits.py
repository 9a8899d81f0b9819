"""The most that one request may hold or ask for. A server enforces these, and `Client` splits a batch to fit them."""

from dataclasses import dataclass

from nearvote.contract.errors import LimitError


@dataclass(frozen=True, slots=True)
class Limits:
    """One request's limits."""

    message_bytes: int = 64 << 20
    queries: int = 1 << 16
    k: int = 1 << 12
    neighbors: int = 1 << 20  # queries x k
    pixels: int = 1 << 31  # in all of its pictures together, once decoded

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
