"""Messages and progress, on standard error."""

import logging
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING

from nearvote.cli.printing import printable

if TYPE_CHECKING:
    from rich.progress import Progress

    from nearvote.runtime import Advance

_FIRST_LINE_SECONDS = 2.0
_NEXT_LINE_SECONDS = 15.0


def tell(message: str) -> None:
    """Print a message, which may have several lines."""
    # One write: `print` ends the line in a second, and another thread's message could come between the two.
    sys.stderr.write("".join(f"{printable(line)}\n" for line in message.split("\n")))


@contextmanager
def shown() -> Iterator[None]:
    """Show the library's log messages and its steps: as bars on a terminal, and elsewhere as lines now and then."""
    from nearvote.runtime import reporting

    logger = logging.getLogger("nearvote")
    handlers, level = logger.handlers, logger.level
    logger.handlers = [_Teller()]
    logger.setLevel(logging.INFO)
    try:
        with reporting(_Bars().step if sys.stderr.isatty() else _step_in_lines):
            yield
    finally:
        logger.handlers = handlers
        logger.setLevel(level)


class _Teller(logging.Handler):
    """Says each thing once. It looks standard error up every time, since the bars replace it while they show."""

    def __init__(self) -> None:
        super().__init__()
        self._said: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        is_routine_event = hasattr(record, "fields") and record.levelno < logging.WARNING  # of the demo's server
        message = record.getMessage()
        if not is_routine_event and message not in self._said:
            self._said.add(message)
            tell(message)


class _Bars:
    """One bar for each open step. They leave nothing behind."""

    @cached_property
    def _progress(self) -> "Progress":
        from rich import console, progress

        return progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            progress.TimeElapsedColumn(),
            console=console.Console(stderr=True),
            transient=True,
            redirect_stdout=False,
            refresh_per_second=2,  # seldom enough to leave a measured p99 alone
        )

    @contextmanager
    def step(self, description: str, total: int | None) -> Iterator["Advance"]:
        progress = self._progress
        task = progress.add_task(printable(description), total=total)
        try:
            progress.start()
            yield lambda units: progress.advance(task, units)
        finally:
            progress.remove_task(task)
            if not progress.tasks:
                progress.stop()


@contextmanager
def _step_in_lines(description: str, total: int | None) -> Iterator["Advance"]:
    """Say nothing of a short step."""
    advances: list[int] = []  # appending needs no lock
    ended = threading.Event()

    def report() -> None:
        pause = _FIRST_LINE_SECONDS
        while not ended.wait(pause):
            tell(f"{description}... {sum(advances) / total:.0%}" if total else f"{description}...")
            pause = _NEXT_LINE_SECONDS

    threading.Thread(target=report, daemon=True).start()
    try:
        yield advances.append
    finally:
        ended.set()
