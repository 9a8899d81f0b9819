"""An index's latest snapshot, and the work of making the next: changes in turn, and compaction beside them."""

import logging
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from typing import Protocol, TypeAlias

import numpy as np

from nearvote.contract import Array, NearvoteError
from nearvote.runtime import give_way
from nearvote.store import compaction
from nearvote.store.applying import applied, replayed
from nearvote.store.changes import Change, new_version
from nearvote.store.snapshot import Shown, Snapshot

Plan: TypeAlias = Callable[[Snapshot], Change | Array]
"""Checks a change against the latest snapshot. Where there is nothing to change, it gives just the caller's ids."""

# What has failed, as on a full disk, waits ten times as long as it took, within these bounds.
_RETRY_SECONDS, _MOST_RETRY_SECONDS = 5, 300
_PAUSE_SECONDS = 0.02  # without a change, which ends a burst
_BURST = 16  # times its usual size, to which a tail may grow in a burst
_FEW_CHANGES = 8  # that writers wait for while a compaction catches up
_RECEIPTS = 1 << 15  # the latest request ids that a compaction keeps

COMPACTION_FAILED = "A compaction failed, and no change is lost: %s"

_log = logging.getLogger("nearvote")
_stores: "weakref.WeakSet[Store]" = weakref.WeakSet()


class Upkeep(Protocol):
    """Keeps what was fitted to the references in step with them."""

    def is_stale(self, snapshot: Snapshot) -> bool:
        """Whether something that shapes the answers must be fitted again."""

    def renewed(self, snapshot: Snapshot, threads: int) -> Snapshot:
        """The same references, with all that was stale fitted again."""

    def is_incomplete(self, snapshot: Snapshot) -> bool:
        """Whether something that is costly to work out is missing or old."""

    def completed(self, snapshot: Snapshot, threads: int) -> Snapshot:
        """The same with that among its parts, to be stored."""


class Attempts:
    """Work that no caller asked for. Its failure is only logged, and puts the next attempt off."""

    def __init__(self, warning: str) -> None:
        self._warning, self._next = warning, 0.0

    def is_due(self) -> bool:
        """Whether the pause after the last failure is over."""
        return time.monotonic() >= self._next

    def put_off(self, seconds: float) -> None:
        """Pause for so long."""
        self._next = time.monotonic() + seconds

    def make(self, work: Callable[[], object]) -> None:
        """Try once."""
        start = time.monotonic()
        try:
            work()
        except Exception as error:
            self.put_off(min(max(_RETRY_SECONDS, 10 * (time.monotonic() - start)), _MOST_RETRY_SECONDS))
            _log.warning(self._warning, str(error), exc_info=not isinstance(error, NearvoteError))


class Store:
    """An index in memory. Any number of threads may read and change it."""

    def __init__(self, snapshot: Snapshot, upkeep: Upkeep, threads: int) -> None:
        self.snapshot, self.upkeep, self.threads = snapshot, upkeep, threads
        self._merges = Attempts(COMPACTION_FAILED)
        self._reset()
        _stores.add(self)

    def _reset(self) -> None:
        self._changing = threading.RLock()  # guards `snapshot`, `_journal` and `_compactor`
        self._compacting = threading.Lock()
        self._compactor: threading.Thread | None = None
        self._journal: list[Change] | None = None  # the changes since the running compaction began

    def current(self) -> Snapshot:
        """The latest snapshot."""
        return self.snapshot

    def change(self, plan: Plan, request_id: str | None = None) -> Array:
        """Make a change, once for each request id, and return the ids that it concerns."""
        with self._changing:
            changes: list[Change] = []
            snapshot, ids = self._planned(self.snapshot, plan, request_id, changes)
            self._publish(snapshot, changes)
        self._after_change()
        return ids

    def change_each(self, plans: Sequence[tuple[Plan, str | None]]) -> "list[Future[Array]]":
        """Make several changes, each with its request id, in order. One that is refused fails alone."""
        answers: list[Future[Array]] = [Future() for _ in plans]
        for answer, (plan, request_id) in zip(answers, plans, strict=True):
            try:
                answer.set_result(self.change(plan, request_id))
            except Exception as error:
                answer.set_exception(error)
        return answers

    def compact(self) -> None:
        """Merge the small segments into the shards, and drop all that was removed."""
        self._run(self.threads, fully=True)

    def close(self) -> None:
        """Wait for the compaction that is under way."""
        while (compactor := self._compactor) and compactor is not threading.current_thread():
            compactor.join()

    def _planned(
        self, snapshot: Snapshot, plan: Plan, request_id: str | None, changes: list[Change]
    ) -> tuple[Snapshot, Array]:
        """The snapshot after `plan`, and its answer. Its change, if it makes one, is put in `changes`."""
        if request_id is not None and (ids := snapshot.receipt(request_id)) is not None:
            return snapshot, ids
        change = plan(snapshot)
        if not isinstance(change, Change):
            if request_id is None:
                return snapshot, change
            # Another change may come before the repeat, which must then still do nothing.
            change = Change("set", change.tolist())
        change = change._replace(request_id=request_id, version=new_version())
        snapshot = applied(snapshot, change, self.threads)
        changes.append(change)
        return snapshot, np.array(change.ids, np.int64)

    def _publish(self, snapshot: Snapshot, changes: list[Change]) -> None:
        self.snapshot = snapshot
        if self._journal is not None:
            self._journal += changes

    def _after_change(self) -> None:
        if self.upkeep.is_stale(self.snapshot) and self._owns_stored:
            self._run(self.threads)  # at once, so that the same calls always give the same answers
        self._wake()

    def _is_due(self, fullness: float = 1) -> bool:
        snapshot = self.snapshot
        is_worn = compaction.has_worn_segment(snapshot) and self._owns_stored
        return is_worn or compaction.tail_fullness(snapshot) >= fullness

    @property
    def _owns_stored(self) -> bool:
        """Whether it merges the segments that were read from a folder. Those on a cluster would not fit here."""
        return not any(member.segment.remote for member in self.snapshot.members)

    def _wake(self) -> None:
        """Start a compaction if one is due and none is running."""
        if self._compactor is None and self._is_due() and self._merges.is_due():
            with self._changing:
                if self._compactor is None:
                    self._merges.make(self._start)

    def _start(self) -> None:
        compactor = threading.Thread(target=self._in_background, name="nearvote-compaction")
        compactor.start()
        self._compactor = compactor  # only now can `close` wait for it

    def _in_background(self) -> None:
        give_way()
        try:
            while self._is_due() and self._merges.is_due():
                seen = None  # amid a burst of changes, one merge of a longer tail does for many
                while seen is not self.snapshot and not self._is_due(_BURST):
                    seen = self.snapshot
                    time.sleep(_PAUSE_SECONDS)
                self._merges.make(lambda: self._run(1))  # the other cores are the callers'
        finally:
            with self._changing:
                self._compactor = None

    def _run(self, threads: int, *, fully: bool = False) -> None:
        with self._compacting:
            self._compact(threads, fully)

    def _compact(self, threads: int, fully: bool) -> None:
        with self._journalling() as (base, journal):
            merged = self._merged(base, threads, self._owns_stored, fully)
            result, done = self._caught_up(merged, journal, threads)
            with self._changing:
                if self._journal is journal:
                    result = replayed(result, journal[done:], threads)
                    version = result.version if merged.version == base.version else new_version()
                    self.snapshot = replace(result, shown=self.snapshot.shown, version=version)

    @contextmanager
    def _journalling(self) -> Iterator[tuple[Snapshot, list[Change]]]:
        """The snapshot to compact, and the changes that are made meanwhile, to be replayed on the result."""
        try:
            with self._changing:
                base = self.snapshot
                self._journal = journal = list[Change]()
            yield base, journal
        finally:
            with self._changing:
                self._journal = None

    def _merged(self, base: Snapshot, threads: int, stored: bool, fully: bool) -> Snapshot:
        if stored and self.upkeep.is_stale(base):
            base = replace(self.upkeep.renewed(base, threads), version=new_version())
        merged = compaction.compacted(base, compaction.plan(base, stored=stored, fully=fully), threads)
        return replace(merged, receipts=merged.receipts.last(_RECEIPTS))

    @staticmethod
    def _caught_up(snapshot: Snapshot, journal: list[Change], threads: int) -> tuple[Snapshot, int]:
        """The snapshot after all but the last few of a growing journal, and how many changes that was."""
        snapshot, done = replace(snapshot, shown=Shown()), 0
        behind = len(journal) + 1
        while _FEW_CHANGES < len(journal) - done < behind:  # for as long as it gains on the writers
            behind = len(changes := journal[done:])
            snapshot, done = replayed(snapshot, changes, threads), done + behind
        return snapshot, done


class Draft(Store):
    """Changes that will be committed together, or not at all."""

    def __init__(self, snapshot: Snapshot, upkeep: Upkeep, threads: int) -> None:
        super().__init__(snapshot, upkeep, threads)
        self.changes: list[Change] = []
        self.wants_compaction = False

    def compact(self) -> None:
        self.wants_compaction = True

    def _publish(self, snapshot: Snapshot, changes: list[Change]) -> None:
        self.snapshot = snapshot
        self.changes += changes

    def _after_change(self) -> None:
        """The folder's store does the upkeep, after the commit."""


def _after_fork() -> None:
    """The child has none of the threads that held the locks."""
    for store in _stores:
        store._reset()


os.register_at_fork(after_in_child=_after_fork)
