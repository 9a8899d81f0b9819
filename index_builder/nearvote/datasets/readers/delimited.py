"""CSV, TSV and lists with spaces: rows of pixels or vectors, or a list of pictures, with labels.

`rows` and `read` define what a file means, and name the line of any fault. Arrow reads tables of numbers far faster,
and gives way to them at the first thing that is out of the ordinary.
"""

import csv
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import islice
from operator import itemgetter

import numpy as np

from nearvote.contract import Array, DatasetError
from nearvote.datasets.files import is_picture
from nearvote.datasets.source import reading
from nearvote.datasets.tables.dialect import Dialect, sniff
from nearvote.datasets.tables.table import Cells, Column, Table
from nearvote.datasets.text import LONGEST_LINE, check_expansion, lines

_SEPARATORS = re.compile(r"[\s,\[\]()]+")


class Delimited(Table):
    """A text file of rows."""

    decimal = "."
    unit = "On line"  # what `rows` counts

    @cached_property
    def dialect(self) -> Dialect:
        csv.field_size_limit(max(csv.field_size_limit(), LONGEST_LINE))  # a cell may hold a whole embedding
        with reading(self.path):
            check_expansion(self.path)
            return sniff(self.path, self._lines(), self.options.header, self.options.remembered.get("header"))

    @cached_property
    def columns(self) -> list[Column]:
        self.notes, self.decimal = self.dialect.notes, self.dialect.decimal
        return self.dialect.columns

    def _lines(self) -> Iterator[str]:
        """In a `path label` list, the path runs to the picture's suffix, whatever spaces it holds."""
        for line in lines(self.path):
            if " " in line and not any(mark in line for mark in ',;\t|"'):
                parts = line.split(" ")
                end = next((at for at, part in enumerate(parts[:-1]) if is_picture(part)), 0)
                if end and not parts[0].isdecimal():
                    line = " ".join([f'"{" ".join(parts[: end + 1])}"', *parts[end + 1 :]])
            yield line

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        """The rows of data, with the number of the line that each starts on."""
        dialect, needed = self.dialect, self.columns[-1].position + 1
        text = islice(self._lines() if dialect.delimiter == " " else lines(self.path), dialect.skipped, None)
        reader = csv.reader(text, delimiter=dialect.delimiter, skipinitialspace=True, strict=True)
        line = dialect.skipped + 1
        try:
            for row in reader:
                if row != dialect.header and any(map(str.strip, row)):  # joined files repeat their header
                    if len(row) < needed or (len(row) > needed and any(map(str.strip, row[needed:]))):
                        raise self._fault(line, f"the number of cells is {len(row):,}, not {dialect.width:,}")
                    yield line, row
                line = dialect.skipped + reader.line_num + 1
        except csv.Error as error:
            raise self._fault(line, f"a quote is out of place ({error})") from error

    def place(self, row: int) -> str:
        return f"{self.unit} {next(islice(self.rows(), row, None))[0]} of {self.path}"

    def read(self, cells: Sequence[Column], numbers: Sequence[Column] = ()) -> tuple[list[Cells], Array]:
        if not numbers and len(self.columns) == 2 and self.columns[0].kind != "vector" != self.columns[1].kind:
            return [self._both[self.columns.index(column)] for column in cells], np.empty(0)
        return self._read_clean(cells, numbers) or self._read_rows(cells, numbers)

    @cached_property
    def _both(self) -> list[Cells]:
        """A list of pictures is asked for its paths, and then for its labels."""
        return self._read_rows(self.columns, ())[0]

    def _read_rows(self, cells: Sequence[Column], numbers: Sequence[Column]) -> tuple[list[Cells], Array]:
        texts: list[Cells] = [[] for _ in cells]
        vectors: list[Array] = []
        pick = itemgetter(*(column.position for column in numbers)) if numbers else None
        for line, row in self.rows():
            for column, text in zip(cells, texts, strict=True):
                text.append(cell := row[column.position].strip())
                if not cell.isprintable() and any(mark in cell for mark in "\r\n\0"):
                    raise self._fault(line, f"{column} holds a line break or a NUL: {cell[:40]!r}")
            if pick:
                vectors.append(self._numbers(line, pick(row), numbers))
                if (size := len(vectors[-1])) != len(vectors[0]):
                    raise self._fault(line, f"the vector has {size:,} values, the first {len(vectors[0]):,}")
        return texts, np.array(vectors)

    def _read_clean(self, cells: Sequence[Column], numbers: Sequence[Column]) -> tuple[list[Cells], Array] | None:
        if not numbers and len(self.columns) > 32:  # Arrow reads a wide table whole sooner than Python splits it
            numbers = [column for column in self.columns if column.kind == "number" and column not in cells]
        if len(numbers) < 2 or not set(cells).isdisjoint(numbers):
            return None
        from nearvote.datasets.tables import arrow

        return arrow.read_clean_csv(self.path, self.dialect, cells, numbers, self.options.threads)

    def _numbers(self, line: int, picked: str | Sequence[str], columns: Sequence[Column]) -> Array:
        if isinstance(picked, str) and columns[0].kind != "number":
            cells: Sequence[str] = _SEPARATORS.split(picked.strip("[]() \t\r\n"))
            columns = [columns[0]] * len(cells)
        else:
            cells = [picked] if isinstance(picked, str) else picked
        if (values := self._parse(cells)) is not None:
            return values
        column, cell = next(pair for pair in zip(columns, cells, strict=True) if self._parse(pair[1:]) is None)
        if cell == "...":
            raise self._fault(line, f"{column} lacks values: NumPy prints ... for most of a long array. Use .tolist()")
        mark = f" with the decimal mark {self.decimal!r}" if {",", "."} & set(cell) else ""
        raise self._fault(line, f"{column} holds {cell[:40]!r}, which is not a finite number{mark}")

    def _parse(self, cells: Sequence[str]) -> Array | None:
        text = "\0".join(cells).replace("\u2212", "-")
        if self.decimal == ",":
            text = text.replace(".", "?").replace(",", ".")
        try:
            values = np.fromiter(map(float, text.split("\0")), np.float64)
        except ValueError:
            return None
        return values if len(values) == len(cells) and np.isfinite(values).all() else None

    def _fault(self, line: int, what: str) -> DatasetError:
        return DatasetError(f"{self.unit} {line} of {self.path}, {what}.")
