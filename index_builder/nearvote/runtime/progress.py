"""Long steps announce themselves here. Nothing is shown unless the caller installs a reporter."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import TypeAlias

Advance: TypeAlias = Callable[[int], None]
"""Marks that many more units of a step as done. Any thread may call it."""

Reporter: TypeAlias = Callable[[str, int | None], AbstractContextManager[Advance]]

_reporter: ContextVar[Reporter | None] = ContextVar("reporter", default=None)


def step(description: str, total: int | None = None) -> AbstractContextManager[Advance]:
    """Enter a step of `total` units, or of unknown length."""
    reporter = _reporter.get()
    return reporter(description, total) if reporter else nullcontext(lambda _: None)


@contextmanager
def reporting(reporter: Reporter | None) -> Iterator[None]:
    """Send the steps that this thread enters to `reporter`. None silences them."""
    token = _reporter.set(reporter)
    try:
        yield
    finally:
        _reporter.reset(token)
