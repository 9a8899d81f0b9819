"""CSV and TSV: rows of pixels or vectors, or a list of pictures, with labels.

`_read_rows` defines what a file means, and names the line of any fault. Arrow reads tables of numbers far faster,
and gives way to it at the first thing that is out of the ordinary.
"""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import islice
from operator import itemgetter
from pathlib import Path
from typing import TextIO

import numpy as np

from nearvote.contract import Array, DatasetError
from nearvote.datasets.files import open_bytes
from nearvote.datasets.naming import by_split, foremost
from nearvote.datasets.source import Listing, Source, reading
from nearvote.datasets.tables.columns import Column
from nearvote.datasets.tables.dialect import sniff
from nearvote.datasets.tables.splitting import TableOpener

_SUFFIXES = (".csv", ".tsv", ".tab")
_SEPARATORS = re.compile(r"[\s,]+")


def find(listing: Listing) -> Iterator[Source]:
    """A `.txt` file counts only where it was asked for."""
    suffixes = (*_SUFFIXES, ".txt") if listing.files == [listing.path] else _SUFFIXES
    for files in by_split(file for file in listing.files if file.name.lower().removesuffix(".gz").endswith(suffixes)):
        yield Source(foremost(files), {split: TableOpener(partial(_Table, file)) for split, file in files.items()})


def lists_pictures(path: Path) -> bool:
    """Whether a file is a table with a column of picture paths."""
    try:
        return any(find(Listing(path.parent, [path], []))) and any(one.kind == "path" for one in _Table(path).columns)
    except DatasetError:
        return False


class _Table:
    is_text = True

    def __init__(self, path: Path) -> None:
        self.path, self.threads = path, 1
        with reading(path), self._text() as lines:
            self.dialect = sniff(path, lines)
        self.columns = self.dialect.columns

    def read(self, cells: Sequence[Column], numbers: Sequence[Column]) -> tuple[list[Array], Array]:
        if len(numbers) > 1:
            from nearvote.datasets.tables.arrow import read_clean_csv

            if result := read_clean_csv(self.path, self.dialect, cells, numbers, self.threads):
                return result
        return self._read_rows(cells, numbers)

    @contextmanager
    def _text(self) -> Iterator[TextIO]:
        try:
            with io.TextIOWrapper(open_bytes(self.path), encoding="utf-8-sig", newline="") as lines:
                yield lines
        except UnicodeDecodeError as error:
            raise DatasetError(f'{self.path} is not UTF-8 text. Save it again as "CSV UTF-8".') from error

    def _read_rows(self, cells: Sequence[Column], numbers: Sequence[Column]) -> tuple[list[Array], Array]:
        texts: list[list[str]] = [[] for _ in cells]
        vectors: list[Array] = []
        pick = itemgetter(*(column.position for column in numbers)) if numbers else None
        for line, row in self._rows():
            for column, found in zip(cells, texts, strict=True):
                found.append(cell := row[column.position].strip())
                if not cell or (not cell.isprintable() and any(mark in cell for mark in "\r\n\0")):
                    raise self._fault(
                        line, f"{column} {f'holds a line break or a NUL: {cell[:40]!r}' if cell else 'is empty'}"
                    )
            if pick:
                vectors.append(self._numbers(line, pick(row), numbers))
                if len(vectors[-1]) != len(vectors[0]):
                    raise self._fault(
                        line, f"the vector has {len(vectors[-1]):,} values, the first {len(vectors[0]):,}"
                    )
        return [np.array(found, str) for found in texts], np.array(vectors)

    def _rows(self) -> Iterator[tuple[int, list[str]]]:
        """The rows of data, with the number of the line that each starts on."""
        delimiter, _, _, skipped, width, header, _ = self.dialect
        needed = self.dialect.columns[-1].position + 1
        with self._text() as lines:
            reader = csv.reader(islice(lines, skipped, None), delimiter=delimiter, skipinitialspace=True, strict=True)
            line = skipped + 1
            try:
                for row in reader:
                    if row != header and any(map(str.strip, row)):  # joined files repeat their header
                        if len(row) < needed or any(map(str.strip, row[needed:])):
                            raise self._fault(line, f"the number of cells is {len(row):,}, not {width:,}")
                        yield line, row
                    line = skipped + reader.line_num + 1
            except csv.Error as error:
                raise self._fault(line, f"a quote is out of place ({error})") from error

    def _numbers(self, line: int, picked: str | Sequence[str], columns: Sequence[Column]) -> Array:
        if isinstance(picked, str) and columns[0].kind != "number":
            cells: Sequence[str] = _SEPARATORS.split(picked.strip("[]() \t\r\n"))
            columns = [columns[0]] * len(cells)
        else:
            cells = [picked] if isinstance(picked, str) else picked
        if (values := self._parse(cells)) is not None:
            return values
        column, cell = next(pair for pair in zip(columns, cells, strict=True) if self._parse(pair[1:]) is None)
        mark = f" with the decimal mark {self.dialect.decimal!r}" if {",", "."} & set(cell) else ""
        raise self._fault(line, f"{column} holds {cell[:40]!r}, which is not a finite number{mark}")

    def _parse(self, cells: Sequence[str]) -> Array | None:
        text = "\0".join(cells).replace("\u2212", "-")
        if self.dialect.decimal == ",":
            text = text.replace(".", "?").replace(",", ".")
        try:
            values = np.fromiter(map(float, text.split("\0")), np.float64)
        except ValueError:
            return None
        return values if len(values) == len(cells) and np.isfinite(values).all() else None

    def _fault(self, line: int, what: str) -> DatasetError:
        return DatasetError(f"On line {line} of {self.path}, {what}.")
