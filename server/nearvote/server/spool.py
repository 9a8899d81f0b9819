"""One write from its parts. Their images wait on disk, so a data set need not fit the queue, or even memory."""

import mmap
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np

from nearvote.contract import Array, InvalidInputError, LimitError, Limits, StorageError
from nearvote.images import Pictures
from nearvote.server.calls import Write
from nearvote.server.jobs import pixels_of
from nearvote.server.writing import check_shared

_MOST_ROWS = 10_000_000
_CHUNK_BYTES = 16 << 20
_COLUMNS = ("labels", "names", "references")


class Spool:
    """Takes the parts in order. Its file has no name, so nothing is left of it, however the process ends."""

    def __init__(self, folder: Path | None, limits: Limits) -> None:
        self._folder, self._limits = folder, limits  # beside the index, since the usual place may be memory
        self._first: Write | None = None
        self._form: object = None
        self._file: IO[bytes] | None = None
        self._ends = [0]  # of the pictures in the file
        self._rows = 0
        self._columns: dict[str, list[Any]] = {}
        self._attributes: dict[str, list[Any]] = {}

    def add(self, part: Write) -> None:
        """Take the next part."""
        arguments, images = part.arguments, part.arguments.get("images")
        given = [name for name in _COLUMNS if arguments.get(name) is not None]
        form = part.method, given, (images.dtype, images.shape[1:]) if isinstance(images, np.ndarray) else None
        rows = arguments.get("references") if images is None else images
        if rows is None or getattr(rows, "ndim", 2) < 2:
            raise InvalidInputError("Only a batch of images, or a list of references, can be written in parts.")
        if self._first is None:
            self._first, self._form = part, form
        if form != self._form:
            raise InvalidInputError("The parts of one write must hold the same change and fields, in the same form.")
        if self._rows + len(rows) > _MOST_ROWS:
            raise LimitError(f"One write may hold {_MOST_ROWS:,} references at most. Split it.")
        check_shared(part, self._limits)
        for name in given:
            self._columns.setdefault(name, []).extend(_column(arguments[name], len(rows), name))
        for name, values in (arguments.get("attributes") or {}).items():
            column = self._attributes.setdefault(name, [])
            column += [None] * (self._rows - len(column)) + _column(values, len(rows), f"values of {name!r:.60}")
        if images is not None:
            self._keep(images)
        self._rows += len(rows)

    def whole(self) -> Write:
        """The write, which stays usable after `close`."""
        assert self._first
        arguments = {**self._first.arguments, **self._columns}
        if self._attributes:
            arguments["attributes"] = {
                name: column + [None] * (self._rows - len(column)) for name, column in self._attributes.items()
            }
        if self._file:
            kept = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_COPY) if self._file.tell() else b""
            if isinstance(first := arguments["images"], list):
                arguments["images"] = Pictures(
                    lambda rows: partial(_chunks, kept, self._ends, rows), np.arange(self._rows), lambda _: None
                )
            else:
                arguments["images"] = np.frombuffer(kept, first.dtype).reshape(self._rows, *first.shape[1:])
        return self._first._replace(arguments=arguments)

    def close(self) -> None:
        """Let go of the file."""
        if self._file:
            self._file.close()

    def _keep(self, images: Array | list[bytes]) -> None:
        if isinstance(images, list):
            try:
                pixels_of(images, self._limits)
            except LimitError as error:
                raise error.within(self._rows) from None
            self._ends += np.cumsum([self._ends[-1], *map(len, images)])[1:].tolist()
        try:
            self._file = self._file or tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
            self._file.writelines(images if isinstance(images, list) else [images.tobytes()])
            self._file.flush()
        except OSError as error:
            raise StorageError(f"The server can't hold the write's parts: {error.strerror}.") from error


def _column(values: Any, rows: int, what: str) -> list[Any]:
    if not isinstance(values, list):
        return [values] * rows
    if len(values) != rows:
        raise InvalidInputError(f"A part has {rows:,} rows and {len(values):,} {what}. Give one for each row.")
    return values


def _chunks(kept: Any, ends: list[int], rows: Array) -> Iterator[list[bytes]]:
    chunk: list[bytes] = []
    size = 0
    for row in rows.tolist():
        chunk.append(kept[ends[row] : ends[row + 1]])
        size += len(chunk[-1])
        if size >= _CHUNK_BYTES:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk
