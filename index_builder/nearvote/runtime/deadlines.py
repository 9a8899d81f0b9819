"""The deadline of the call that a thread works for, so that a wait far below it can end in time."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_deadline = ContextVar("deadline", default=math.inf)


@contextmanager
def until(deadline: float) -> Iterator[None]:
    """Set the deadline, on the clock of `time.monotonic`, for the work in this block."""
    token = _deadline.set(deadline)
    try:
        yield
    finally:
        _deadline.reset(token)


def seconds_left() -> float | None:
    """The time until the deadline, or None if there is none."""
    return None if (deadline := _deadline.get()) == math.inf else max(0.0, deadline - time.monotonic())
