"""Writing to an index's folder: its two locks, the commit of a manifest, and clearing what no version needs."""

import fcntl
import logging
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from nearvote.contract import ConflictError, InvalidInputError, NearvoteError, NotFoundError, StorageError
from nearvote.store.changes import Change
from nearvote.store.files import OWNED, Descriptor, file_errors, flush_folder, write_atomically
from nearvote.store.log import Log
from nearvote.store.manifest import MANIFEST, Location, Manifest, OpenManifest, as_folder, encode_manifest, files_of

LOCK = "nearvote.lock"
COMPACTION_LOCK = "nearvote-compaction.lock"
"""Its holder writes data files while others go on writing to the log. Whoever waits for both takes this one first."""

_MOST_HELD_OPEN = 64

_log = logging.getLogger("nearvote")
_lock_files: set[int] = set()  # the descriptors that any thread has open


class _Held(threading.local):
    """The lock files that a thread has locked."""

    def __init__(self) -> None:
        self.inodes: set[tuple[int, ...]] = set()


_held = _Held()


def check_destination(path: Location, force: bool = False) -> None:
    """Refuse a path that can't be a folder and, without `force`, one that holds an index."""
    folder = as_folder(path)
    with file_errors("write to", folder):
        nearest = (folder, *folder.parents)[len(_absent(folder))]
        if not nearest.is_dir():
            raise InvalidInputError(f"{nearest} is a file, and an index is a folder. Choose another path.")
        if not os.access(nearest, os.W_OK):
            raise StorageError(f"Can't write to {folder}: {nearest} is read-only. Choose another path.")
        if not force and (folder / MANIFEST).exists():
            raise ConflictError(f"{folder} already holds an index. Pass force (--force) to replace it.")


class Writer:
    """What the holder of a folder's lock may do."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def commit(self, manifest: Manifest, changes: Sequence[Change] = (), followed: Log | None = None) -> Log:
        """Make this the index, with a new log that holds `changes`. Its data files must be written.

        The readers of a `followed` log are told first, since a writer may die before it can tell them after.
        """
        log, path = Log.create(self.folder, manifest["version"], changes), self.folder / MANIFEST
        if followed:
            followed.read()
            followed.append([])
        with file_errors("write", path):
            flush_folder(self.folder)  # the files' names reach the disk before a manifest that needs them
            write_atomically(path, [encode_manifest({**manifest, "log": log.path.name})])
            flush_folder(self.folder)
        return log


def clear(folder: Path, *, wait: bool = True) -> None:
    """Delete the files that the manifest does not name, unless another's compaction is writing some."""
    held: list[Descriptor] = []  # freeing a large file takes long, and so happens only as these close, after the locks
    with (
        suppress(NearvoteError, OSError),  # a damaged or a newer manifest's files may be all there is to recover from
        locked(folder, wait=wait) as is_writer,
        locked(folder, COMPACTION_LOCK, wait=False) as is_alone,
    ):
        if is_writer and is_alone and (litter := _litter(folder)):
            flush_folder(folder)  # or a power cut could bring back a manifest that needs them
            for path in litter:
                with suppress(OSError):  # the next writer tries again
                    held += [Descriptor(path)] if len(held) < _MOST_HELD_OPEN else []
                with suppress(OSError):
                    path.unlink()


@contextmanager
def locked(folder: Path, name: str = LOCK, *, wait: bool = True, announce: bool = False) -> Iterator[bool]:
    """Whether it got a lock, which the system releases if this process dies. A thread may take one twice."""
    try:
        file = os.open(f"{folder}/{name}", os.O_RDWR | os.O_CREAT, 0o666)
    except OSError as error:
        raise StorageError(f"Can't write to {folder}: {error.strerror}.") from error
    try:
        _lock_files.add(file)
        if (inode := os.fstat(file)[1:3]) in _held.inodes:
            yield True
            return
        if not (is_locked := _lock(file, wait and not announce)) and wait:
            _log.warning("Waiting for another writer to finish with %s.", folder)
            is_locked = _lock(file, wait=True)
        try:
            if is_locked:
                _held.inodes.add(inode)
            yield is_locked
        finally:
            _held.inodes.discard(inode)
            fcntl.flock(file, fcntl.LOCK_UN)  # closing would not do, while a new child still shares the file
    finally:
        try:
            _lock_files.discard(file)
        finally:
            os.close(file)


@contextmanager
def writing(folder: Path) -> Iterator[Writer]:
    """Hold the lock of a folder that may not exist yet, and clear it before and after."""
    while True:
        with file_errors("write to", folder):
            created = _absent(folder)
            folder.mkdir(parents=True, exist_ok=True)
            for made in created:
                flush_folder(made.parent)
        with locked(folder, announce=True):
            if not _holds(folder / LOCK):  # the writer before this one failed, and took its new folder away
                continue
            try:
                clear(folder)  # first, since what a killed writer left may be what fills the disk
                yield Writer(folder)
            finally:
                clear(folder)
                if created and not (folder / MANIFEST).exists():  # a first write that failed leaves nothing
                    with suppress(OSError):
                        (folder / COMPACTION_LOCK).unlink(missing_ok=True)
                        (folder / LOCK).unlink()
                        for made in created:
                            made.rmdir()
            return


def _litter(folder: Path) -> list[Path]:
    try:
        manifest = OpenManifest(folder).content
        needed = {manifest["log"], *(file["name"] for file in files_of(manifest))}
    except NotFoundError:
        needed = set()
    return [path for path in folder.iterdir() if OWNED.fullmatch(path.name) and path.name not in needed]


def _lock(file: int, wait: bool) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _holds(lock: Path) -> bool:
    with suppress(OSError):
        return lock.stat()[1:3] in _held.inodes
    return False


def _absent(folder: Path) -> list[Path]:
    """The folders that making this one would create, the innermost first."""
    return [path for path in (folder, *folder.parents) if not path.exists()]


def _after_fork() -> None:
    """The child lets go of its parent's locks, which it could otherwise release, or hold after the parent's death."""
    _held.inodes.clear()
    for file in _lock_files:
        nothing = Descriptor(Path(os.devnull))
        os.dup2(nothing.number, file, inheritable=False)


os.register_at_fork(after_in_child=_after_fork)
