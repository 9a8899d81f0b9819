"""An index that follows its folder and, if it is writable, keeps every change there."""

import threading
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from nearvote.contract import Array, ConflictError, DamagedIndexError, NearvoteError, StorageError
from nearvote.store import compaction
from nearvote.store.applying import replayed
from nearvote.store.changes import Change, new_version
from nearvote.store.folder import Writer, check_destination, compacting, locked, writing
from nearvote.store.layout import Loader, stored_state, write_snapshot
from nearvote.store.log import Log
from nearvote.store.manifest import Manifest, OpenManifest
from nearvote.store.memory import Draft, Plan, Store, Upkeep
from nearvote.store.snapshot import Snapshot

# Every opening replays the log, so a checkpoint is due once it holds this much.
_LOG_CHANGES, _LOG_BYTES = 2048, 1 << 25
_LOG_CHANGES_AT_REST = 256
_RECEIPTS = 1 << 15  # the latest request ids that a checkpoint keeps
_BUSY_SECONDS = 1  # before another try, while another process compacts

_Ticket = tuple[Plan, str | None, "Future[Array]"]


class FolderStore(Store):
    """Several stores, in several processes, may write to one folder: each commit takes its lock and catches up."""

    def __init__(self, loader: Loader, upkeep: Upkeep, *, writable: bool = False) -> None:
        self.folder, self.is_writable, self._loader = loader.folder, writable, loader
        self.real_folder = self.folder.resolve()
        if writable:
            check_destination(self.folder, force=True)
        self._is_orphaned = False  # the folder holds another index
        self._has_old_segments = False  # which the folder's manifest no longer names
        self._manifest, self._log, snapshot = self._load(None)
        super().__init__(snapshot, upkeep, loader.threads)
        if loader.access != "lazy" and compaction.tail_fullness(snapshot) >= 1:
            Store._compact(self, self.threads, False, False)
            self._journal = None

    def _reset(self) -> None:
        super()._reset()
        self._waiting: deque[_Ticket] = deque()
        self._leading = threading.Lock()
        self._is_locked = False  # so that what is new in the log is its own, and not yet acknowledged

    def current(self) -> Snapshot:
        """The latest snapshot in the folder. Where that can't be read, the last one that could."""
        if self.is_behind():
            with suppress(NearvoteError):
                self.refresh()
        return self.snapshot

    def is_behind(self) -> bool:
        """Whether `current` has something to read. That takes one system call to tell."""
        log = self._log
        is_moved = (log is None or log.is_sealed) and not self._is_orphaned and not self._manifest.is_current()
        return (is_moved or (log is not None and log.has_news())) and not self._is_locked

    def refresh(self) -> None:
        """Catch up with the folder."""
        with self._changing:
            self._follow()
        self._wake()

    def is_replaced(self) -> bool:
        """Whether the folder now holds another index, which this store does not follow."""
        return not self._manifest.is_current() and OpenManifest(self.folder).identity != self.snapshot.identity

    def change(self, plan: Plan, request_id: str | None = None) -> Array:
        """Make a change, and return once it is on disk. Threads that wait here meanwhile share the next flush."""
        ticket: _Ticket = (plan, request_id, Future())
        self._waiting.append(ticket)
        try:
            with self._leading:
                if not ticket[2].done():
                    self._lead()
        finally:
            if not ticket[2].done():
                with suppress(ValueError):
                    self._waiting.remove(ticket)
        self._wake()
        return ticket[2].result()

    @contextmanager
    def drafting(self) -> Iterator[Draft]:
        """Commit all the changes of a block in one record. The caller holds the folder's lock."""
        base = self.snapshot
        draft = Draft(base, self.upkeep, self.threads)
        yield draft
        versions = [base.version, *(change.version for change in draft.changes)]
        if draft.changes:
            with self._exclusively():
                if self.snapshot.version not in versions:
                    raise ConflictError(f"{self.folder} was changed in another way during the edit. Repeat it.")
                # The block may have saved some of them itself.
                changes = draft.changes[versions.index(self.snapshot.version) :]
                is_whole = self.snapshot is base
                self._commit(draft.snapshot if is_whole else replayed(self.snapshot, changes, self.threads), changes)

    def compact(self) -> None:
        self.refresh()
        super().compact()

    def close(self) -> None:
        """Leave the folder quick to open. Every change is on disk already, so a failure here loses nothing."""
        super().close()
        if self.is_writable and self._log and self._log.changes and self._needs_checkpoint(_LOG_CHANGES_AT_REST):
            with self._reporting_failure():
                self._run(self.threads, checkpoint=True)

    # Following

    def _load(self, previous: Snapshot | None) -> tuple[OpenManifest, Log | None, Snapshot]:
        """Read the folder. If a writer commits meanwhile, and clears old files, read its version."""
        while True:
            manifest = OpenManifest(self.folder)
            if previous and manifest.identity != previous.identity:
                self._is_orphaned = True
                raise ConflictError(f"{self.folder} now holds another index. Open it again.")
            try:
                log = manifest.open_log()
                snapshot = self._loader.snapshot(manifest.content, previous)
                if log:
                    snapshot = replayed(snapshot, log.read(), self._loader.threads)
                    log.check_end()
                return manifest, log, snapshot
            except (DamagedIndexError, StorageError):
                if manifest.is_current():
                    raise

    def _follow(self) -> None:
        if self._log and self._log.has_news():
            self._take(self._log.read())
        if self._manifest.is_current():
            return
        # After a checkpoint the new log suits the old segments too, so no caller waits for the new ones to load.
        with suppress(NearvoteError):
            manifest = OpenManifest(self.folder)
            if manifest.identity == self.snapshot.identity and (log := manifest.open_log()):
                changes = log.read()
                versions = [manifest.content["version"], *(change.version for change in changes)]
                if self.snapshot.version in versions:
                    self._take(changes[versions.index(self.snapshot.version) :])
                    self._manifest, self._log, self._journal = manifest, log, None
                    self._is_orphaned, self._has_old_segments = False, True
                    return
        self._adopt(*self._load(self.snapshot))

    def _take(self, changes: list[Change]) -> None:
        self._publish(replayed(self.snapshot, changes, self.threads), changes)

    def _load_new_segments(self) -> None:
        """Exchange the segments for those that another's checkpoint has made of them."""
        manifest, log, snapshot = self._load(self.snapshot)
        snapshot.warm()
        with self._changing:
            if log and manifest.is_current():
                self._adopt(manifest, log, replayed(snapshot, log.read(), self.threads))

    def _adopt(self, manifest: OpenManifest, log: Log | None, snapshot: Snapshot) -> None:
        old = self.snapshot
        self.snapshot = replace(snapshot, shown=old.shown.after(old.next_id, snapshot.next_id))
        self._manifest, self._log, self._journal = manifest, log, None  # a compaction of the old ones is of no use now
        self._is_orphaned = self._has_old_segments = False

    # Writing

    @contextmanager
    def _exclusively(self) -> Iterator[None]:
        with locked(self.folder), self._changing:
            self._follow()
            self._is_locked = True
            try:
                yield
            finally:
                self._is_locked = False

    def _lead(self) -> None:
        """Commit all that waits, in one record. A change that is refused fails alone."""
        with self._exclusively():
            tickets = [self._waiting.popleft() for _ in range(len(self._waiting))]
            snapshot, changes, answers = self.snapshot, list[Change](), []
            try:
                for plan, request_id, future in tickets:
                    try:
                        snapshot, ids = self._planned(snapshot, plan, request_id, changes)
                        answers.append((future, ids))
                    except Exception as error:
                        future.set_exception(error)
                self._commit(snapshot, changes)
                for future, ids in answers:
                    future.set_result(ids)
            except BaseException as error:
                unsure = StorageError("The write was interrupted, and may or may not have been made.")
                for *_, future in tickets:
                    if not future.done():
                        future.set_exception(error if isinstance(error, Exception) else unsure)
                raise

    def _commit(self, snapshot: Snapshot, changes: list[Change]) -> None:
        if not changes:
            return
        if self._log:
            self._log.append(changes)
            self._publish(snapshot, changes)
        else:  # format 1, which has no log: its segments go into a new manifest as they are
            with writing(self.folder) as writer:
                writer.commit(write_snapshot(self.snapshot, self.folder, self.threads, reuse=True), changes)
            self._adopt(*self._load(self.snapshot))

    # Compacting

    def _needs_checkpoint(self, most_changes: int = _LOG_CHANGES) -> bool:
        log, snapshot = self._log, self.snapshot
        return bool(self.is_writable and log and log.changes) and (
            (log is not None and (log.changes >= most_changes or log.end >= _LOG_BYTES))
            or self.upkeep.is_stale(snapshot)
            or self.upkeep.is_incomplete(snapshot)
            or compaction.has_worn_segment(snapshot)
        )

    def _is_due(self, fullness: float = 1) -> bool:
        is_full = compaction.tail_fullness(self.snapshot) >= fullness
        return is_full or (self._has_old_segments and not self._is_orphaned) or self._needs_checkpoint()

    @property
    def _owns_stored(self) -> bool:
        return False  # but in a checkpoint

    def _compact(self, threads: int, fully: bool, checkpoint: bool) -> None:
        if self._has_old_segments and not self._is_orphaned:
            self._load_new_segments()
        if fully or checkpoint or self._needs_checkpoint():
            with compacting(self.folder, wait=fully) as is_free:
                while is_free and not self._checkpoint(threads, fully) and fully:
                    pass  # another writer saved the index whole meanwhile
            if is_free:
                with locked(self.folder):
                    leftovers = Writer(self.folder).clear()
                del leftovers
                return
            self._retry_at = time.monotonic() + _BUSY_SECONDS
        if compaction.tail_fullness(self.snapshot) >= 1:
            super()._compact(threads, False, False)

    def _checkpoint(self, threads: int, fully: bool) -> bool:
        """Write the snapshot's new segments, and then a manifest whose log holds only the changes made meanwhile."""
        with self._changing:
            self._follow()
            if self._has_old_segments:
                self._adopt(*self._load(self.snapshot))
            base, journal = self._begin()
        merged = self.upkeep.completed(self._merged(base, threads, True, fully), threads)
        merged = replace(merged, receipts=merged.receipts.last(_RECEIPTS))
        manifest = write_snapshot(merged, self.folder, threads, reuse=True)
        is_renewed = merged.version != base.version
        del merged
        loaded = self._loader.snapshot(manifest, base)
        loaded.warm()
        result, done = self._caught_up(loaded, journal, threads)
        with self._exclusively():
            if self._journal is not journal:
                return False
            result = replayed(result, journal[done:], threads)
            if is_renewed and journal:  # those changes' versions stood for other answers
                journal = [change._replace(version=new_version()) for change in journal]
                result = replace(result, version=journal[-1].version)
            self._log = Writer(self.folder).commit(manifest, journal, self._log)
            self._manifest, self.snapshot = OpenManifest(self.folder), replace(result, shown=self.snapshot.shown)
        return True


def save(snapshot: Snapshot, folder: Path, threads: int, force: bool, expected: str | None) -> Manifest:
    """Write a snapshot whole. Without `force` it may only replace the version `expected`."""
    check_destination(folder, force=True)
    with writing(folder) as writer:
        identity, version = (None, None) if force or expected is None else stored_state(folder)
        if version is None:
            check_destination(folder, force)
        elif version != expected:
            raise ConflictError(
                f"Another writer has changed {folder} since this index was opened or saved. "
                "Open it again and repeat the change, or pass force to discard the other's."
            )
        # Readers follow an index only through its own history, in which an id always means the same reference.
        snapshot = replace(snapshot, identity=identity or new_version())
        manifest = write_snapshot(snapshot, folder, threads, reuse=False)
        writer.commit(manifest, [], OpenManifest(folder).open_log() if identity else None)
        return manifest
