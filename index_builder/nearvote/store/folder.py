"""Writing to an index's folder: its two locks, the commit of a manifest, and clearing what no version needs."""

import fcntl
import logging
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

from nearvote.contract import ConflictError, InvalidInputError, NearvoteError, NotFoundError, StorageError
from nearvote.store.changes import Change
from nearvote.store.files import OWNED, Descriptor, file_errors, write_atomically
from nearvote.store.log import Log
from nearvote.store.manifest import MANIFEST, Location, Manifest, OpenManifest, as_folder, encode_manifest, files_of

LOCK = "nearvote.lock"
COMPACTION_LOCK = "nearvote-compaction.lock"

_MOST_HELD_OPEN = 64

_log = logging.getLogger("nearvote")
_held = threading.local()  # the lock files that this thread has locked, by process and inode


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
        log, path = Log.create(self.folder, changes), self.folder / MANIFEST
        if followed:
            followed.read()
            followed.append([])
        with file_errors("write", path):
            _sync(self.folder)  # the files' names reach the disk before a manifest that needs them
            write_atomically(path, [encode_manifest({**manifest, "log": log.path.name})])
            _sync(self.folder)
        return log

    def clear(self) -> list[Descriptor]:
        """Delete the files that the manifest does not name, unless a compaction is writing some.

        Freeing a large file takes long, and happens only as the caller drops the result, after the lock.
        """
        try:
            manifest = OpenManifest(self.folder).content
            needed = {manifest["log"], *(file["name"] for file in files_of(manifest))}
        except NotFoundError:
            needed = set()
        except NearvoteError:  # a damaged or a newer manifest, whose files may be all that there is to recover from
            return []
        held: list[Descriptor] = []
        with (
            compacting(self.folder, wait=False)
            if (self.folder / COMPACTION_LOCK).exists()
            else nullcontext(True) as free
        ):
            for path in self.folder.iterdir() if free else ():
                if OWNED.fullmatch(path.name) and path.name not in needed:
                    with suppress(OSError):  # the next write tries again
                        held += [Descriptor(path)] if len(held) < _MOST_HELD_OPEN else []
                        path.unlink()
        return held


@contextmanager
def locked(folder: Path, *, announce: bool = False) -> Iterator[None]:
    """Wait for the writers' lock, which the system releases if this process dies. A thread may take it twice."""
    held = vars(_held).setdefault(str(os.getpid()), set())
    try:
        file = os.open(f"{folder}/{LOCK}", os.O_RDWR | os.O_CREAT, 0o666)
    except OSError as error:
        raise StorageError(f"Can't write to {folder}: {error.strerror}.") from error
    try:
        if (inode := os.fstat(file)[1:3]) in held:
            yield
            return
        if not _lock(file, wait=not announce):
            _log.warning("Waiting for another writer to finish with %s.", folder)
            _lock(file, wait=True)
        held.add(inode)
        try:
            yield
        finally:
            held.remove(inode)
            fcntl.flock(file, fcntl.LOCK_UN)  # closing would not do, if a forked child shares the file
    finally:
        os.close(file)


@contextmanager
def compacting(folder: Path, *, wait: bool) -> Iterator[bool]:
    """Whether this is the folder's one compaction. It writes data files while others go on writing to the log."""
    with file_errors("write to", folder):
        file = Descriptor(folder / COMPACTION_LOCK, os.O_RDWR | os.O_CREAT)
    try:
        yield _lock(file.number, wait)
    finally:
        fcntl.flock(file.number, fcntl.LOCK_UN)


@contextmanager
def writing(folder: Path) -> Iterator[Writer]:
    """Hold the lock of a folder that may not exist yet, and clear it before and after."""
    while True:
        with file_errors("write to", folder):
            created = _absent(folder)
            folder.mkdir(parents=True, exist_ok=True)
            for made in created:
                _sync(made.parent)
        with locked(folder, announce=True):
            if not (folder / LOCK).exists():  # the writer before this one failed, and took its new folder away
                continue
            writer = Writer(folder)
            try:
                writer.clear()  # first, since what a killed writer left may be what fills the disk
                yield writer
            finally:
                writer.clear()
                if created and not (folder / MANIFEST).exists():  # a first write that failed leaves nothing
                    with suppress(OSError):
                        (folder / LOCK).unlink()
                        for made in created:
                            made.rmdir()
            return


def _lock(file: int, wait: bool) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _sync(folder: Path) -> None:
    opened = Descriptor(folder)
    os.fsync(opened.number)


def _absent(folder: Path) -> list[Path]:
    """The folders that making this one would create, the innermost first."""
    return [path for path in (folder, *folder.parents) if not path.exists()]
