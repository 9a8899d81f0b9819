"""Trying a call again when the server is UNAVAILABLE.

gRPC can do this itself, but a stream that it is retrying as the connection closes may never end, deadline or not.
"""

import random
import time
from collections import deque
from threading import Lock

from nearvote.contract import LIMITS, wire

_PAUSES = (0.1, 0.2, 0.4, 0.8)  # seconds, before each further attempt
_JITTER = 0.2
_MOST_TOKENS, _SUCCESS_TOKENS = 100, 0.1


class Throttle:
    """After 50 failures, each retry must be earned by ten successes, so that retries don't feed an overload.

    Threads share it without a lock: a lost update only moves that point by one call.
    """

    def __init__(self) -> None:
        self._tokens: float = _MOST_TOKENS

    def succeeded(self) -> None:
        self._tokens = min(self._tokens + _SUCCESS_TOKENS, _MOST_TOKENS)

    def failed(self) -> bool:
        """Count a failure, and say whether it may be retried."""
        self._tokens = max(self._tokens - 1, 0)
        return self._tokens > _MOST_TOKENS / 2


class Attempts:
    """The attempts at one call, which share its deadline."""

    def __init__(self, throttle: Throttle, seconds: float | None) -> None:
        self._throttle, self._pauses = throttle, iter(_PAUSES)
        self._deadline = None if seconds is None else time.monotonic() + seconds

    @property
    def seconds_left(self) -> float | None:
        return None if self._deadline is None else self._deadline - time.monotonic()

    def pause(self) -> float | None:
        """The seconds to wait after finding the server unavailable, or None if there is to be no further attempt."""
        if not self._throttle.failed():
            return None
        pause, left = next(self._pauses, 0) * random.uniform(1 - _JITTER, 1 + _JITTER), self.seconds_left
        return pause if pause and (left is None or pause < left) else None


class Outbox:
    """A stream's requests, kept for another attempt until one is answered or they outgrow one message's limit."""

    def __init__(self) -> None:
        self.unsent: deque[wire.Request] = deque()  # by the latest attempt
        self._kept: list[wire.Request] | None = []
        self._bytes = 0
        self._lock = Lock()  # a failed attempt's sender may still bring a request

    @property
    def can_rewind(self) -> bool:
        return self._kept is not None

    def add(self, request: wire.Request) -> None:
        with self._lock:
            self.unsent.append(request)
            if self._kept is not None:
                self._kept.append(request)
                self._bytes += request.ByteSize()
                if self._bytes > LIMITS.message_bytes:
                    self._kept = None

    def commit(self) -> None:
        """There will be no further attempt."""
        with self._lock:
            self._kept = None

    def rewind(self) -> bool:
        """Make every request unsent again, if they are all still here."""
        with self._lock:
            if self._kept is not None:
                self.unsent = deque(self._kept)
            return self._kept is not None
