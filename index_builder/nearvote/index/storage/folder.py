"""Writing to an index's folder: the lock, the commit, and clearing what no version needs."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from nearvote.contract import ConflictError, InvalidInputError, NearvoteError, NotFoundError, StorageError
from nearvote.index.storage.files import OWNED, file_errors, write_atomically
from nearvote.index.storage.manifest import (
    MANIFEST,
    Location,
    Manifest,
    as_folder,
    encode_manifest,
    files_of,
    read_manifest,
)

LOCK = "nearvote.lock"

_log = logging.getLogger("nearvote")


def check_destination(path: Location, force: bool = False, version: str | None = None) -> None:
    """Refuse a path that can't be a folder and, without `force`, one that holds an index at other than `version`."""
    folder = as_folder(path)
    with file_errors("write to", folder):
        nearest = (folder, *folder.parents)[len(_absent(folder))]
        if not nearest.is_dir():
            raise InvalidInputError(f"{nearest} is a file, and an index is a folder. Choose another path.")
        if not os.access(nearest, os.W_OK):
            raise StorageError(f"Can't write to {folder}: {nearest} is read-only. Choose another path.")
        if force or not (folder / MANIFEST).exists():
            return
    if version is None:
        raise ConflictError(f"{folder} already holds an index. Pass force (--force) to replace it.")
    if read_manifest(folder)["version"] != version:
        raise ConflictError(
            f"Another writer has changed {folder} since this index was opened or saved. "
            "Open it again and repeat the change, or pass force to discard the other's."
        )


class Writer:
    """The right to write to one folder. `writing` hands it out."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def commit(self, manifest: Manifest) -> None:
        """Make this the index. Its data files must be written."""
        path = self.folder / MANIFEST
        with file_errors("write", path):
            self._sync()  # the data files' names reach the disk before a manifest that needs them
            write_atomically(path, [encode_manifest(manifest)])
            self._sync()

    def clear(self) -> None:
        """Delete the data files that the manifest does not name."""
        try:
            needed = {file["name"] for file in files_of(read_manifest(self.folder))}
        except NotFoundError:
            needed = set()
        except NearvoteError:  # a damaged or a newer manifest, whose files may be all that there is to recover from
            return
        for path in self.folder.iterdir():
            if OWNED.fullmatch(path.name) and path.name not in needed:
                with suppress(OSError):  # in use, on Windows; the next write tries again
                    path.unlink()

    def _sync(self) -> None:
        if os.name == "posix":
            descriptor = os.open(self.folder, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


@contextmanager
def writing(folder: Path) -> Iterator[Writer]:
    """Wait for the folder's lock, which the system releases if this process dies. A thread may take it twice."""
    from filelock import FileLock, Timeout

    with file_errors("write to", folder):
        lock = FileLock(folder.resolve() / LOCK, is_singleton=True)
        while True:
            created = _absent(folder)
            folder.mkdir(parents=True, exist_ok=True)
            with suppress(Timeout):
                lock.acquire(blocking=False)
                break
            _log.warning("Waiting for another writer to finish with %s.", folder)
            with suppress(FileNotFoundError):  # that writer failed, and took its new folder away
                lock.acquire()
                break
    writer = Writer(folder)
    try:
        writer.clear()  # first, since what a killed writer left may be what fills the disk
        yield writer
    finally:
        try:
            writer.clear()
            if created and not (folder / MANIFEST).exists():  # a first write that failed leaves nothing
                with suppress(OSError):
                    (folder / LOCK).unlink()
                    for made in created:
                        made.rmdir()
        finally:
            lock.release()


def _absent(folder: Path) -> list[Path]:
    """The folders that making this one would create, the innermost first."""
    return [path for path in (folder, *folder.parents) if not path.exists()]
