"""Staying awake for a caller that calls again at once.

A core that has gone idle, or to another process, takes longer to come back to a call than the search itself takes.
So, like a kernel's halt polling, the loop spins for a moment after a reply, as long as that has lately paid.
"""

import asyncio
import os
import time

from nearvote.runtime import cpu_budget
from nearvote.server.room import Ledger

_SECONDS = 0.0005


class Polling:
    """For one stream. It spins only while the server has nothing else to do, and stops when a call comes."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self._loop = ledger, asyncio.get_running_loop()
        self._is_possible = hasattr(os, "sched_yield") and cpu_budget() > 1
        self._ends = 0.0
        self._pays = False

    def called(self, is_lone: bool) -> None:
        """Note a message, and whether it holds just one query."""
        self._pays = self._is_possible and is_lone and time.perf_counter() < self._ends
        self._ends = 0.0

    def replying(self) -> None:
        """Note that replies are leaving."""
        was_spinning, self._ends = self._ends, time.perf_counter() + _SECONDS
        if self._pays and not was_spinning:
            self._loop.call_soon(self._spin)

    def _spin(self) -> None:
        if time.perf_counter() < self._ends and not self._ledger.calls:
            os.sched_yield()  # to gRPC's own threads
            self._loop.call_soon(self._spin)
