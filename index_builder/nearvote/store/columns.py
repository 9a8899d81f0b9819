"""Immutable columns that grow at their end without being copied."""

import json
import mmap
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, Self

import numpy as np
from xxhash import xxh3_64_intdigest

from nearvote.contract import Array

_LEAST_ROOM = 64  # rows
_MOST_SCANNED = 1 << 14
_MOST_IN_MEMORY = 1 << 24  # bytes of blobs that are being collected
_encode = json.JSONEncoder(ensure_ascii=False).encode


class Column:
    """An array, and spare room behind it. Of the columns that are extended from one, the first takes that room."""

    __slots__ = ("_room", "values")

    def __init__(self, values: Array, room: Array | None = None) -> None:
        self.values = values
        self._room = [] if room is None else [room]

    def __len__(self) -> int:
        return len(self.values)

    def __reduce__(self) -> tuple[object, ...]:
        return Column, (self.values,)

    def extended(self, more: Array) -> "Column":
        """These values and then `more`, in a type that holds both."""
        count = len(self.values)
        end, dtype = count + len(more), np.promote_types(self.values.dtype, more.dtype)
        try:
            room = self._room.pop()  # atomic, so two threads never share it
        except IndexError:
            room = None
        if room is None or len(room) < end or room.dtype != dtype:
            room = np.empty((end + max(count // 2, _LEAST_ROOM), *more.shape[1:]), dtype)
            room[:count] = self.values
        room[count:end] = more
        return Column(room[:end], room)


@dataclass(frozen=True, eq=False)
class Blobs:
    """A string of bytes for each row, laid end to end."""

    data: Column  # uint8
    ends: Column  # int64

    @classmethod
    def of(cls, blobs: Iterable[bytes | memoryview]) -> Self:
        """Collect them. If they are large they go to a temporary file, so pictures need not fit in memory."""
        with tempfile.SpooledTemporaryFile(_MOST_IN_MEMORY) as file:
            ends = np.cumsum(list(map(file.write, blobs)), dtype=np.int64)
            size = file.tell()
            file.seek(0)
            data = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ) if size > _MOST_IN_MEMORY else file.read()
        return cls(Column(np.frombuffer(data, np.uint8)), Column(ends))

    def __len__(self) -> int:
        return len(self.ends)

    def __getitem__(self, row: int) -> bytes:
        return self.span(row, row + 1).tobytes()

    def span(self, start: int, stop: int) -> memoryview:
        """The bytes of consecutive rows."""
        ends = self.ends.values
        return self.data.values[ends[start - 1] if start else 0 : ends[stop - 1] if stop else 0].data

    def extended(self, blobs: Sequence[bytes]) -> "Blobs":
        """These and then more."""
        ends = np.array([*accumulate(map(len, blobs), initial=len(self.data))][1:], np.int64)
        return Blobs(self.data.extended(np.frombuffer(b"".join(blobs), np.uint8)), self.ends.extended(ends))

    @staticmethod
    def gathered(parts: Sequence["Blobs"], owners: Array, rows: Array) -> "Blobs":
        """Row `rows[i]` of `parts[owners[i]]`, for each i. Runs of consecutive rows are copied whole."""
        sizes = gather([np.diff(part.ends.values, prepend=0) for part in parts], owners, rows)
        starts = np.flatnonzero((np.diff(rows, prepend=-2) != 1) | (np.diff(owners, prepend=-1) != 0))

        def runs() -> Iterator[memoryview]:
            lengths = np.diff(starts, append=len(rows)).tolist()
            for owner, row, length in zip(owners[starts].tolist(), rows[starts].tolist(), lengths, strict=True):
                yield parts[owner].span(row, row + length)

        return Blobs(Blobs.of(runs()).data, Column(np.cumsum(sizes, dtype=np.int64)))

    def export(self, name: str) -> dict[str, Array]:
        """The arrays that `restore` takes."""
        return {f"{name}-data": self.data.values, f"{name}-ends": self.ends.values}

    @classmethod
    def restore(cls, arrays: Any, name: str) -> Self:
        """The inverse of `export`."""
        return cls(Column(arrays[f"{name}-data"]), Column(arrays[f"{name}-ends"]))


NO_BLOBS = Blobs(Column(np.empty(0, np.uint8)), Column(np.empty(0, np.int64)))


@dataclass(frozen=True, eq=False)
class Field:
    """A value for each row, or None: the names, or one attribute. Rows are found by a 64-bit hash of their key.

    The values stay JSON text until they are shown, so merging or opening a million makes no Python object.
    """

    texts: Blobs  # each ends in a comma
    hashes: Column  # uint64
    _sorted: list[tuple[Array, Array]] = field(default_factory=list, init=False, repr=False)

    @classmethod
    def of(cls, values: Sequence[Any]) -> "Field":
        """A field whose keys are its values."""
        return NO_VALUES.extended(values)

    @classmethod
    def absent(cls, count: int) -> Self:
        """A field in which no row has a value."""
        text = np.frombuffer(b"null," * count, np.uint8)
        return cls(Blobs(Column(text), Column(np.arange(1, count + 1) * 5)), Column(np.zeros(count, np.uint64)))

    def __len__(self) -> int:
        return len(self.hashes)

    def extended(self, values: Sequence[Any], keys: Sequence[Any] | None = None) -> "Field":
        """These and then more."""
        texts = [f"{_encode(value)},".encode() for value in values]
        return Field(self.texts.extended(texts), self.hashes.extended(hashes_of(values if keys is None else keys)))

    def values(self, start: int = 0, stop: int | None = None) -> list[Any]:
        """The values of consecutive rows."""
        text = self.texts.span(start, len(self) if stop is None else stop)
        return list(json.loads(b"[" + text[:-1] + b"]"))

    def matching(self, hashes: Array) -> Array:
        """Whether each row's key is among these."""
        return np.isin(self.hashes.values, hashes)

    def find(self, hashes: Array) -> Iterator[tuple[int, Array]]:
        """The place of each of `hashes` that some rows have, and those rows."""
        if len(hashes) == 1 and not self._sorted and len(self) <= _MOST_SCANNED:  # a tail, which each add makes anew
            if len(rows := (self.hashes.values == hashes[0]).nonzero()[0]):
                yield 0, rows
            return
        order, ordered = self.sort()
        starts, stops = ordered.searchsorted(hashes), ordered.searchsorted(hashes, "right")
        for place in (starts != stops).nonzero()[0].tolist():
            yield place, order[starts[place] : stops[place]]

    def sort(self) -> tuple[Array, Array]:
        """The rows in the order of their hashes, and those hashes. The first `find` would wait for this."""
        if not self._sorted:
            order = self.hashes.values.argsort()
            self._sorted.append((order, self.hashes.values[order]))
        return self._sorted[0]

    def last(self, count: int) -> "Field":
        """At most so many of the last rows."""
        rows = np.arange(max(0, len(self) - count), len(self))
        return self if len(rows) == len(self) else Field.gathered([self], np.zeros_like(rows), rows)

    @staticmethod
    def gathered(parts: Sequence["Field"], owners: Array, rows: Array) -> "Field":
        """See `Blobs.gathered`."""
        hashes = gather([part.hashes.values for part in parts], owners, rows)
        return Field(Blobs.gathered([part.texts for part in parts], owners, rows), Column(hashes))

    def export(self, name: str) -> dict[str, Array]:
        """The arrays that `restore` takes."""
        return self.texts.export(name) | {f"{name}-hashes": self.hashes.values}

    @classmethod
    def restore(cls, arrays: Any, name: str) -> Self:
        """The inverse of `export`."""
        return cls(Blobs.restore(arrays, name), Column(arrays[f"{name}-hashes"]))


NO_VALUES = Field(NO_BLOBS, Column(np.empty(0, np.uint64)))


def hashes_of(keys: Sequence[Any]) -> Array:
    """The hash of each key as it is written, so that 7 and "7" are one. None has 0."""
    return np.array([0 if key is None else xxh3_64_intdigest(str(key).encode()) for key in keys], np.uint64)


def gather(parts: Sequence[Array], owners: Array, rows: Array) -> Array:
    """Row `rows[i]` of `parts[owners[i]]`, for each i."""
    result = np.empty((len(rows), *parts[0].shape[1:]), np.result_type(*parts))
    for owner, part in enumerate(parts):
        places = np.flatnonzero(owners == owner)
        result[places] = part[rows[places]]
    return result
