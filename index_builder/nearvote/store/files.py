"""Data files: written once under a name that holds their checksum, and verified whenever they are read."""

import io
import math
import mmap
import os
import re
import secrets
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TypedDict

import numpy as np
import xxhash
from numpy.lib import format as npy

from nearvote.contract import Array, DamagedIndexError, StorageError

OWNED = re.compile(r"nearvote-[\w.-]*[0-9a-f]{16}\.(npy|faiss|log|partial)")
"""The names that data files take. No file by any other name is ever deleted."""

_ALIGNMENT = 64  # which numpy also pads its headers to
_BLOCK = 1 << 20  # small enough to be hashed while it is still in cache
_MAPPED_BLOCK = 1 << 24
_LEAST_MAPPED = 1 << 16  # a mapping costs a file descriptor, so smaller files are read


class File(TypedDict):
    """The manifest's record of one data file."""

    name: str
    bytes: int
    xxh3: str
    dtype: str
    shape: list[int]


@contextmanager
def file_errors(action: str, path: Path) -> Iterator[None]:
    """Report the operating system's refusal with the file's name."""
    try:
        yield
    except OSError as error:
        raise StorageError(f"Can't {action} {path}: {error.strerror or error}.") from error


def write_array(folder: Path, group: str, name: str, array: Array) -> File:
    """Store `array` as .npy, or as bare bytes if `name` ends in .faiss. A sound file that holds it already is kept."""
    pieces = _pieces(name, array)
    digest = xxhash.xxh3_64()
    for piece in pieces:
        digest.update(piece)
    stem = name.removesuffix(".faiss")
    path = folder / f"nearvote-{group}-{stem}-{digest.hexdigest()}{'.npy' if stem == name else '.faiss'}"
    with file_errors("write", path):
        if not (path.is_file() and _checksum(path) == digest.hexdigest()):
            write_atomically(path, pieces)
    size = sum(map(len, pieces))
    return File(name=path.name, bytes=size, xxh3=digest.hexdigest(), dtype=array.dtype.str, shape=list(array.shape))


def stored_bytes(name: str, array: Array) -> int:
    """The size of the file that `write_array` makes."""
    return len(_header(name, array)) + array.nbytes


def write_atomically(path: Path, pieces: Iterable[bytes | memoryview]) -> None:
    """Give `path` these bytes, or leave it as it was."""
    scratch = scratch_file(path.parent)
    try:
        with scratch.open("xb") as file:
            file.writelines(pieces)
            file.flush()
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def flush_folder(folder: Path) -> None:
    """Wait until the names that were given or taken in a folder are on disk."""
    opened = Descriptor(folder)
    os.fsync(opened.number)


def scratch_file(folder: Path) -> Path:
    """A fresh name that the next writer will clear, should this one be killed."""
    return folder / f"nearvote-{secrets.token_hex(8)}.partial"


def open_array(folder: Path, record: File, mapped: bool) -> Callable[[], Array]:
    """What verifies a file and gives its read-only array, whose data starts on a multiple of 64 bytes.

    A `mapped` file is opened at once, so that it can still be read after a writer has cleared it.
    """
    path = folder / record["name"]
    with file_errors("read", path):
        if not OWNED.fullmatch(record["name"]) or not path.is_file():
            raise missing(path)
        if (size := path.stat().st_size) != record["bytes"]:
            raise damaged(path, f"it has {size:,} bytes where {record['bytes']:,} were written")
        if not mapped:
            return partial(_read, path, record)
        if size < _LEAST_MAPPED:
            array = _read(path, record)
            return lambda: array
        with path.open("rb") as file:
            return partial(_verified, path, record, mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ))


def _read(path: Path, record: File) -> Array:
    data = _aligned(record["bytes"])
    with file_errors("read", path):
        return _as_array(path, record, data, _checksum(path, data))


def _verified(path: Path, record: File, mapping: mmap.mmap) -> Array:
    data, digest = np.frombuffer(mapping, np.uint8), xxhash.xxh3_64()
    for start in range(0, len(data), _MAPPED_BLOCK):
        digest.update(data[start : start + _MAPPED_BLOCK].data)
        mapping.madvise(mmap.MADV_DONTNEED, start, _MAPPED_BLOCK)  # or all would count as this process's memory
    return _as_array(path, record, data, digest.hexdigest())


def _as_array(path: Path, record: File, data: Array, checksum: str) -> Array:
    if checksum != record["xxh3"]:
        raise damaged(path, "it does not match its checksum")
    data.flags.writeable = False
    # The manifest repeats the header, since numpy parses that with `ast`, which is not thread-safe in 3.11.7.
    dtype, shape = np.dtype(record["dtype"]), record["shape"]
    return data[len(data) - math.prod(shape) * dtype.itemsize :].view(dtype).reshape(shape)


def missing(path: Path) -> DamagedIndexError:
    """The error for a file that the manifest names in vain."""
    return DamagedIndexError(f"{path} is missing. Restore the index from a copy, or build it again.")


def damaged(path: Path, why: str) -> DamagedIndexError:
    """The error for a file that is not as it was written."""
    return DamagedIndexError(f"{path} is damaged: {why}. Restore the index from a copy, or build it again.")


def _header(name: str, array: Array) -> bytes:
    header = io.BytesIO()
    if not name.endswith(".faiss"):
        npy.write_array_header_1_0(header, {**npy.header_data_from_array_1_0(array), "fortran_order": False})
    return header.getvalue()


def _pieces(name: str, array: Array) -> tuple[bytes, memoryview]:
    return _header(name, array), np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def _aligned(size: int) -> Array:
    buffer = np.empty(size + _ALIGNMENT, np.uint8)
    start = -buffer.ctypes.data % _ALIGNMENT
    return buffer[start : start + size]


def _checksum(path: Path, into: Array | None = None) -> str:
    """Hash a file, and keep its bytes in `into` if that is given."""
    digest = xxhash.xxh3_64()
    room = (np.empty(_BLOCK, np.uint8) if into is None else into).data
    with path.open("rb", buffering=0) as file:
        while count := file.readinto(room[:_BLOCK]):
            digest.update(room[:count])
            if into is not None:
                room = room[count:]
    return digest.hexdigest()


class Descriptor:
    """An open file that closes with its last user, since another thread may still poll one that was left behind."""

    def __init__(self, path: Path, flags: int = os.O_RDONLY) -> None:
        self.number = os.open(path, flags, 0o666)
        weakref.finalize(self, os.close, self.number).atexit = False
