"""The log: the changes made since the manifest was written, in checksummed records.

A record holds all the changes of one commit, so they are there together or not at all. Each is flushed before the next
is written. So only the last can be torn, and is then dropped; a bad record with a sound one behind it is damage.
"""

import os
import secrets
import struct
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import xxhash

from nearvote.contract import StorageError
from nearvote.store.changes import Change, decode_changes, encode_changes
from nearvote.store.files import OWNED, Descriptor, damaged, file_errors, flush_folder, missing

_MARK = b"\xf7nvl"
_HEADER = struct.Struct("<4sQQ")  # the mark, the length of what follows, and its XXH3 seeded with the record's offset
# Zeros are written ahead of the records. Flushing over them changes no size, and so spares the file system's journal.
_AHEAD = 1 << 18
_BLOCK = 1 << 24

UNSURE = "The change may or may not have been made."

flush = getattr(os, "fdatasync", os.fsync)


class Log:
    """An open log, read as far as `end`. Only the holder of the folder's lock may append."""

    def __init__(self, path: Path, version: str) -> None:
        self.path = path
        if not OWNED.fullmatch(path.name) or not path.is_file():
            raise missing(path)
        with file_errors("read", path):
            self._file = Descriptor(path)
        self._is_link = path.is_symlink()
        self._writing: Descriptor | None = None
        self.end = self.changes = 0
        self.version = version  # of the index, after the changes before `end`
        self.is_sealed = False  # its last record says that a new manifest is coming
        self._flushed: int | None = None  # how far this process knows it to be on disk
        self._is_clean = False  # whether only zeros follow the end
        self._zeros_end = 0  # how far this process has written those

    @classmethod
    def create(cls, folder: Path, version: str, changes: Sequence[Change]) -> "Log":
        """A new log, which no manifest names yet."""
        path = folder / f"nearvote-{secrets.token_hex(8)}.log"
        with file_errors("write", path):
            path.touch(exist_ok=False)
        log = cls(path, version)
        log._flushed = 0
        if changes:
            log.append(changes)
        return log

    def has_news(self) -> bool:
        """Whether a record has been begun since the last `read`. One system call."""
        return os.pread(self._file.number, 4, self.end) == _MARK

    def is_shared(self) -> bool:
        """Whether another folder has the same file, as after `cp -l`, and would get whatever is appended."""
        return self._is_link or os.fstat(self._file.number).st_nlink > 1

    def read(self) -> list[Change]:
        """The changes in the whole records after `end`."""
        changes: list[Change] = []
        with file_errors("read", self.path):
            while (record := self._record(self.end)) is not None:
                found = decode_changes(record)
                changes += found
                self._advance(len(record), found)
        return changes

    def check_end(self) -> None:
        """After `read`: raise if what stopped it was damage, and not the end or a torn last record."""
        with file_errors("read", self.path):
            size = os.fstat(self._file.number).st_size
            for start in range(self.end + 1, size, _BLOCK):
                block, at = os.pread(self._file.number, min(_BLOCK + len(_MARK) - 1, size - start), start), -1
                while (at := block.find(_MARK, at + 1)) >= 0:
                    # A writer may have finished both records meanwhile, so the first is read again.
                    if self._record(start + at) is not None and self._record(self.end) is None:
                        raise damaged(self.path, f"its record at byte {self.end:,} does not match its checksum")

    def append(self, changes: Sequence[Change]) -> None:
        """Write one record after `read`, and wait until it is on disk. One without changes seals the log."""
        pieces, digest = encode_changes(changes), xxhash.xxh3_64(seed=self.end)
        for piece in pieces:
            digest.update(piece)
        length = sum(map(len, pieces))
        record = b"".join([_HEADER.pack(_MARK, length, digest.intdigest()), *pieces])
        self.settle()
        with file_errors("write", self.path):
            self._writing = self._writing or Descriptor(self.path, os.O_WRONLY)
            file = self._writing.number
            if not self._is_clean or self.has_news():  # a killed writer may have left a part of a record
                self.check_end()
                self._zeros_end = 0
                os.ftruncate(file, self.end)
            self._is_clean = False
            try:
                self._write(file, record)
            except OSError:
                with suppress(OSError):
                    os.ftruncate(file, self.end)
                raise
        # The record is whole, and others may have read it, so it must stay whatever happens now.
        try:
            if (end := self.end + len(record)) >= self._zeros_end:
                with suppress(OSError):  # a disk with room for the record alone
                    self._zeros_end = end + os.pwrite(file, bytes(_AHEAD), end)
            flush(file)
        except OSError as error:
            with suppress(OSError):  # the system takes the pages for written, and the next flush would pass them over
                self._write(file, record)
            raise StorageError(f"Can't write {self.path}: {error.strerror}. {UNSURE}") from error
        self._advance(length, changes)
        self._flushed, self._is_clean = self.end, True

    def settle(self) -> None:
        """Wait until all that was read is on disk, since whoever wrote it may have died before its own flush."""
        if self._flushed != self.end:
            with file_errors("write", self.path):
                if self._flushed is None:  # the same goes for the manifest that names this log
                    flush_folder(self.path.parent)
                flush(self._file.number)
            self._flushed = self.end

    def _write(self, file: int, record: bytes) -> None:
        done = 0
        while done < len(record):
            done += os.pwrite(file, memoryview(record)[done:], self.end + done)

    def _advance(self, length: int, changes: Sequence[Change]) -> None:
        end, count = self.end + _HEADER.size + length, self.changes + len(changes)
        version = changes[-1].version if changes else self.version
        self.end, self.changes, self.version, self.is_sealed = end, count, version, not changes

    def _record(self, offset: int) -> bytes | None:
        header = os.pread(self._file.number, _HEADER.size, offset)
        if len(header) < _HEADER.size or not header.startswith(_MARK):
            return None
        _, length, checksum = _HEADER.unpack(header)
        start = offset + _HEADER.size
        if start + length > os.fstat(self._file.number).st_size:
            return None
        starts = range(start, start + length, _BLOCK)
        data = b"".join(os.pread(self._file.number, min(_BLOCK, start + length - at), at) for at in starts)
        return data if xxhash.xxh3_64_intdigest(data, offset) == checksum else None
