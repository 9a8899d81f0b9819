"""Data files: written once under a name that holds their checksum, and verified whenever they are read."""

import io
import math
import mmap
import os
import re
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypedDict

import numpy as np
import xxhash
from numpy.lib import format as npy

from nearvote.contract import Array, DamagedIndexError, StorageError

OWNED = re.compile(r"nearvote-[\w.-]*[0-9a-f]{16}\.(npy|faiss|partial)")
"""The names that data files take. No file by any other name is ever deleted."""

_ALIGNMENT = 64  # which numpy also pads its headers to
_BLOCK = 1 << 20  # small enough to be hashed while it is still in cache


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
    partial = scratch_file(path.parent)
    try:
        with partial.open("xb") as file:
            file.writelines(pieces)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def scratch_file(folder: Path) -> Path:
    """A fresh name that the next writer will clear, should this one be killed."""
    return folder / f"nearvote-{secrets.token_hex(8)}.partial"


def read_array(folder: Path, record: File, mapped: bool) -> Array:
    """Verify a file and return its read-only array, whose data starts on a multiple of 64 bytes."""
    path = folder / record["name"]
    with file_errors("read", path):
        if not OWNED.fullmatch(record["name"]) or not path.is_file():
            raise DamagedIndexError(f"{path} is missing. Restore the index from a copy, or build it again.")
        if (size := path.stat().st_size) != record["bytes"]:
            raise damaged(path, f"it has {size:,} bytes where {record['bytes']:,} were written")
        data = None if mapped else _aligned(size)
        if _checksum(path, data) != record["xxh3"]:
            raise damaged(path, "it does not match its checksum")
        if data is None:
            with path.open("rb") as file:
                data = np.frombuffer(mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ), np.uint8)
    data.flags.writeable = False
    # The manifest repeats the header, since numpy parses that with `ast`, which is not thread-safe in 3.11.7.
    dtype, shape = np.dtype(record["dtype"]), record["shape"]
    return data[size - math.prod(shape) * dtype.itemsize :].view(dtype).reshape(shape)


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
