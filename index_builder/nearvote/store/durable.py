"""An index that follows its folder and, if it is writable, keeps every change there."""

import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from nearvote.contract import Array, ConflictError, DamagedIndexError, NearvoteError, StorageError
from nearvote.store import compaction
from nearvote.store.applying import replayed
from nearvote.store.changes import Change, new_version
from nearvote.store.folder import COMPACTION_LOCK, Writer, check_destination, clear, locked, writing
from nearvote.store.layout import Loader, stored_state, write_snapshot
from nearvote.store.log import UNSURE, Log
from nearvote.store.manifest import Manifest, OpenManifest
from nearvote.store.memory import COMPACTION_FAILED, Attempts, Draft, Plan, Store, Upkeep
from nearvote.store.snapshot import Snapshot

# Every opening replays the log, so a checkpoint is due once it holds this much.
_LOG_CHANGES, _LOG_BYTES = 2048, 1 << 25
_LOG_CHANGES_AT_REST = 256
_BUSY_SECONDS = 1  # before another try, while another process compacts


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
        self._checkpoints = Attempts(COMPACTION_FAILED)
        self._readings = Attempts("Answering from the last version that could be read: %s")
        if writable:
            clear(self.folder, wait=False)
        if loader.access != "lazy" and compaction.tail_fullness(snapshot) >= 1:
            super()._compact(self.threads, False)

    def _reset(self) -> None:
        super()._reset()
        self._waiting: dict[Future[Array], tuple[Plan, str | None]] = {}
        self._leading = threading.Lock()
        self._is_locked = False  # so that what is new in the log is its own, and not yet acknowledged

    def current(self) -> Snapshot:
        """The latest snapshot in the folder. Where that can't be read, the last one that could."""
        if self.is_behind():
            self._readings.make(self.refresh)
        return self.snapshot

    def is_behind(self) -> bool:
        """Whether `current` has something to read. That takes one system call to tell."""
        log, manifest = self._log, self._manifest
        # In this order, since another thread may be taking a record from the log to the snapshot.
        is_behind = (
            (log is not None and log.has_news())
            or ((log is None or log.is_sealed) and not self._is_orphaned and not manifest.is_current())
            or (log is not None and log.version != self.snapshot.version)
        )
        return is_behind and not self._is_locked and self._readings.is_due()

    def refresh(self) -> None:
        """Catch up with the folder."""
        with self._changing:
            self._follow()
        self._wake()

    def is_replaced(self) -> bool:
        """Whether the folder now holds another index. If it holds a restored copy of this one, that is read."""
        if self._manifest.is_current():
            return False
        with suppress(ConflictError):
            self.refresh()
        return self._is_orphaned

    def change(self, plan: Plan, request_id: str | None = None) -> Array:
        """Make a change, and return once it is on disk. Threads that wait here meanwhile share the next flush."""
        return self.change_each([(plan, request_id)])[0].result()

    def change_each(self, plans: Sequence[tuple[Plan, str | None]]) -> "list[Future[Array]]":
        answers: list[Future[Array]] = [Future() for _ in plans]
        try:
            self._waiting.update(zip(answers, plans, strict=True))
            with self._leading:
                if not self._waiting.keys().isdisjoint(answers):
                    self._lead()
        finally:
            for answer in answers:
                self._waiting.pop(answer, None)
        if not all(map(Future.done, answers)):
            raise StorageError(f"The write to {self.folder} was interrupted. {UNSURE}")
        self._wake()
        return answers

    @contextmanager
    def drafting(self) -> Iterator[Draft]:
        """Commit all the changes of a block in one record. The caller holds the folder's lock."""
        base = self.snapshot
        draft = Draft(base, self.upkeep, self.threads)
        yield draft
        versions = [base.version, *(change.version for change in draft.changes)]
        with self._exclusively():
            if self.snapshot is base:
                self._commit(draft.snapshot, draft.changes)
            elif self.snapshot.version in versions:  # the block has saved some of them itself
                changes = draft.changes[versions.index(self.snapshot.version) :]
                self._commit(replayed(self.snapshot, changes, self.threads), changes)
            elif draft.changes:
                raise ConflictError(f"{self.folder} was changed in another way during the edit. Repeat it.")

    def compact(self) -> None:
        self.refresh()
        super().compact()

    def close(self) -> None:
        """Leave the folder quick to open. Every change is on disk already, so a failure here loses nothing."""
        super().close()
        with self._compacting:
            if self._needs_checkpoint(at_rest=True):
                self._checkpoints.make(lambda: self._checkpoint(self.threads, warm=False))

    # Following

    def _load(self, previous: Snapshot | None) -> tuple[OpenManifest, Log | None, Snapshot]:
        """Read the folder. If a writer commits meanwhile, and clears old files, read its version."""
        while True:
            manifest = OpenManifest(self.folder)
            if previous and manifest.identity != previous.identity:
                self._is_orphaned, self._has_old_segments = True, False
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
        is_current = self._manifest.is_current()  # asked first: if it is not, the old log is complete
        if self._log and self._log.version != self.snapshot.version:  # Ctrl-C or a fork came between the two
            self._adopt(*self._load(self.snapshot))
            return
        if self._log and self._log.has_news():
            self._take(self._log.read())
        if is_current:
            return
        # After a checkpoint the new log suits the old segments too, so no caller waits for the new ones to load.
        with suppress(NearvoteError):
            manifest = OpenManifest(self.folder)
            if manifest.identity == self.snapshot.identity and (log := manifest.open_log()):
                changes = log.read()
                versions = [manifest.content["version"], *(change.version for change in changes)]
                if self.snapshot.version in versions:
                    self._take(changes[versions.index(self.snapshot.version) :])
                    self._adopt(manifest, log, self.snapshot, has_old_segments=True)
                    return
        self._adopt(*self._load(self.snapshot))

    def _take(self, changes: list[Change]) -> None:
        self._publish(replayed(self.snapshot, changes, self.threads), changes)

    def _load_new_segments(self, warm: bool) -> None:
        """Exchange the segments for those that another's checkpoint has made of them."""
        if self._has_old_segments:
            manifest, log, snapshot = self._load(self.snapshot)
            if warm:
                snapshot.warm()
            with self._changing:
                if manifest.is_current():
                    self._adopt(manifest, log, replayed(snapshot, log.read() if log else [], self.threads))

    def _adopt(
        self, manifest: OpenManifest, log: Log | None, snapshot: Snapshot, has_old_segments: bool = False
    ) -> None:
        old = self.snapshot
        if snapshot.version == old.version or self._manifest.is_current():  # in a restored copy, ids may differ
            snapshot = replace(snapshot, shown=old.shown.after(old.next_id, snapshot.next_id))
        closing = self._manifest, self._log  # only afterwards: with no call between, no other thread sees a mixture
        self._manifest, self._log, self.snapshot = manifest, log, snapshot
        self._is_orphaned, self._has_old_segments = False, has_old_segments
        self._journal = None  # a compaction of the old segments is of no use now
        del closing

    # Writing

    @contextmanager
    def _exclusively(self) -> Iterator[None]:
        with locked(self.folder), self._changing:
            self._follow()
            try:
                self._is_locked = True
                yield
            finally:
                self._is_locked = False

    def _lead(self) -> None:
        """Commit all that waits, in one record. A change that is refused fails alone."""
        with self._exclusively():
            snapshot, changes, answers = self.snapshot, list[Change](), []
            for answer, (plan, request_id) in self._waiting.copy().items():
                self._waiting.pop(answer, None)
                try:
                    snapshot, ids = self._planned(snapshot, plan, request_id, changes)
                    answers.append((answer, ids))
                except Exception as error:
                    answer.set_exception(error)
            try:
                self._commit(snapshot, changes)
            except Exception as error:
                for answer, _ in answers:
                    answer.set_exception(error)
            else:
                for answer, ids in answers:
                    answer.set_result(ids)

    def _commit(self, snapshot: Snapshot, changes: list[Change]) -> None:
        log = self._log
        if not changes:
            if log:  # a repeat vouches for the change that it repeats
                log.settle()
        elif log and not log.is_shared():
            log.append(changes)
            self._publish(snapshot, changes)
        else:  # the same segments get a new manifest, with a log of this folder's own
            with writing(self.folder) as writer:
                if shared := self._manifest.open_log():
                    writer.commit(self._manifest.content, [*shared.read(), *changes], shared)
                else:  # format 1
                    writer.commit(write_snapshot(self.snapshot, self.folder, self.threads, reuse=True), changes)
            self._follow()

    # Compacting

    def _needs_checkpoint(self, at_rest: bool = False) -> bool:
        log, snapshot = self._log, self.snapshot
        if not (self.is_writable and log and log.changes) or self._is_orphaned:
            return False
        return (
            log.changes >= (_LOG_CHANGES_AT_REST if at_rest else _LOG_CHANGES)
            or log.end >= _LOG_BYTES
            or self.upkeep.is_stale(snapshot)
            or self.upkeep.is_incomplete(snapshot)
            or compaction.has_worn_segment(snapshot)
        )

    def _is_due(self, fullness: float = 1) -> bool:
        is_full = compaction.tail_fullness(self.snapshot) >= fullness
        return is_full or self._has_old_segments or (self._needs_checkpoint() and self._checkpoints.is_due())

    @property
    def _owns_stored(self) -> bool:
        return False  # but in a checkpoint

    def _compact(self, threads: int, fully: bool) -> None:
        self._load_new_segments(warm=True)
        if fully:
            self._checkpoint(threads, fully=True)
        elif self._needs_checkpoint() and self._checkpoints.is_due():
            self._checkpoints.make(lambda: self._checkpoint(threads))
        if compaction.tail_fullness(self.snapshot) >= 1:  # also on a full disk, so that searches stay quick
            super()._compact(threads, False)

    def _checkpoint(self, threads: int, *, fully: bool = False, warm: bool = True) -> None:
        """Leave it to another process that is at it, unless it must be done `fully`."""
        with locked(self.folder, COMPACTION_LOCK, wait=fully) as is_free:
            if not is_free:
                self._checkpoints.put_off(_BUSY_SECONDS)
                return
            try:
                clear(self.folder)
                while not self._write_checkpoint(threads, fully, warm):
                    pass
            finally:
                clear(self.folder)

    def _write_checkpoint(self, threads: int, fully: bool, warm: bool) -> bool:
        """Write the new segments, then a manifest whose log holds only the changes made meanwhile.

        False if another writer has saved the index whole meanwhile.
        """
        with self._changing:
            self._follow()
        self._load_new_segments(warm)
        with self._journalling() as (base, journal):
            if self._has_old_segments:  # whose files may be gone
                return False
            merged = self.upkeep.completed(self._merged(base, threads, True, fully), threads)
            manifest = write_snapshot(merged, self.folder, threads, reuse=True)
            is_renewed = merged.version != base.version
            del merged
            loaded = replace(self._loader, threads=threads).snapshot(manifest, base)
            if warm:
                loaded.warm()
            result, done = self._caught_up(loaded, journal, threads)
            with self._exclusively():
                if self._journal is not journal:
                    return False
                result = replayed(result, journal[done:], threads)
                if is_renewed and journal:  # those changes' versions stood for other answers
                    journal = [change._replace(version=new_version()) for change in journal]
                    result = replace(result, version=journal[-1].version)
                log = Writer(self.folder).commit(manifest, journal, self._log)
                self._adopt(OpenManifest(self.folder), log, replace(result, shown=self.snapshot.shown))
        return True


def save(snapshot: Snapshot, folder: Path, threads: int, force: bool, expected: str | None) -> Manifest:
    """Write a snapshot whole. Without `force` it may only replace the version `expected`."""
    check_destination(folder, force=True)
    with writing(folder) as writer:
        identity = _identity_at(folder, expected, force)
        # Readers follow an index only through its own history, in which an id always means the same reference.
        snapshot = replace(snapshot, identity=identity or new_version())
        manifest = write_snapshot(snapshot, folder, threads, reuse=False)
        writer.commit(manifest, [], OpenManifest(folder).open_log() if identity else None)
        return manifest


def _identity_at(folder: Path, expected: str | None, force: bool) -> str | None:
    """The identity of the folder's index, if that has the version `expected`. Any other may only go by `force`."""
    try:
        identity, version = stored_state(folder) if expected else (None, None)
    except NearvoteError:
        if force:
            return None
        raise
    if version is None:
        check_destination(folder, force)
    elif version != expected and not force:
        raise ConflictError(
            f"Another writer has changed {folder} since this index was opened or saved. "
            "Open it again and repeat the change, or pass force to discard the other's."
        )
    return identity if version == expected else None
