"""How a delimited file is laid out, from its first rows: the delimiter, the header, the columns, the decimal mark."""

import csv
import logging
import re
from collections import Counter
from collections.abc import Iterable
from functools import cache
from itertools import compress, pairwise
from pathlib import Path
from typing import NamedTuple

from nearvote.contract import DatasetError
from nearvote.datasets.files import is_picture
from nearvote.datasets.tables.columns import Column, Kind, is_label_header

_MOST_LINES = 64
_ENOUGH_CHARACTERS = 1 << 14

_DIGITS = r"[-+\u2212]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_NUMBER = re.compile(_DIGITS.replace(r"\.", "[.,]") + "|nan")
_VECTOR = re.compile(rf"[\[(]\s*{_DIGITS}[\s,].*|(?:{_DIGITS}[\s,]+){{3}}.*\d", re.DOTALL)
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2},\d{3}")
_DATA: tuple[Kind, ...] = ("number", "path", "vector")

_log = logging.getLogger("nearvote")


class Dialect(NamedTuple):
    """`skipped` counts the lines before the first row of data, and `header` is that row as it was written."""

    delimiter: str
    decimal: str
    fractional: bool  # whether the first row has a number that is not plain digits
    skipped: int
    width: int
    header: list[str] | None
    columns: list[Column]


class _Row(NamedTuple):
    lines_before: int
    cells: list[str]
    kinds: list[Kind]


def sniff(path: Path, lines: Iterable[str]) -> Dialect:
    """Find the first row of data, then the header above it. Titles, notes and blank rows are passed over."""
    sample = _sample(lines)
    delimiters = [mark for mark in "\t;|," if sum(mark in line for line in sample) > (len(sample) > 1)] or [" "]
    delimiter, rows = max(((mark, _rows(sample, mark)) for mark in delimiters), key=lambda one: _score(one[1]))
    if not rows:
        raise DatasetError(f"{path} has 0 rows of data.")
    width = _width(rows)
    kinds = _column_kinds([row for row in rows if len(row.cells) == width])
    if not any(kind in _DATA for kind in kinds) and "\n" in rows[-1].cells[-1]:
        raise DatasetError(f"On line {rows[-1].lines_before + 1} of {path}, a quote is never closed.")
    start = _first_data(rows, kinds)
    header = _header(path, rows[: start + 1], kinds)
    if header:
        start = rows.index(header) + 1
        if start + 1 < len(rows) and _is_subheader(rows[start], kinds):
            _log.warning("%s: taking line %d for a part of the header.", path.name, rows[start].lines_before + 1)
            start += 1
    if not (data := rows[start:]):
        raise DatasetError(f"{path} has 0 rows of data.")
    headers = [*header.cells, *[""] * width][:width] if header else [None] * width
    columns = [Column(at, *column) for at, column in enumerate(zip(headers, kinds, strict=False))]
    columns = [column for column in columns if column.header or column.kind != "other"]
    fractional = not "".join(compress(data[0].cells, (kind == "number" for kind in kinds))).isdecimal()
    return Dialect(
        delimiter,
        _decimal(path, data, kinds),
        fractional,
        data[0].lines_before,
        width,
        header and header.cells,
        columns,
    )


def _sample(lines: Iterable[str]) -> list[str]:
    sample: list[str] = []
    filled = size = longest = 0
    for line in lines:
        sample.append(line)
        if line.strip(",;\t\r\n "):
            filled, size, longest = filled + 1, size + len(line), max(longest, len(line))
        if filled == _MOST_LINES or size > _ENOUGH_CHARACTERS + 3 * longest:
            break
    return sample


def _rows(sample: list[str], delimiter: str) -> list[_Row]:
    kind = cache(_kind)
    rows, before = [], 0
    reader = csv.reader(sample, delimiter=delimiter, skipinitialspace=True)
    for row in reader:
        if any(cells := list(map(str.strip, row))):
            rows.append(_Row(before, cells, list(map(kind, cells))))
        before = reader.line_num
    return rows


def _kind(cell: str) -> Kind:
    if not cell:
        return "other"
    if _NUMBER.fullmatch(cell):
        return "number"
    return "path" if is_picture(cell) else "vector" if _VECTOR.fullmatch(cell) else "text"


def _width(rows: list[_Row]) -> int:
    """The width of the rows that hold most of the data."""
    weights: Counter[int] = Counter()
    for row in rows:
        weights[len(row.cells)] += 1 + 2 * sum(map(row.kinds.count, _DATA)) if len(row.cells) > 1 else 0
    return max(weights, key=weights.__getitem__, default=0)


def _score(rows: list[_Row]) -> tuple[int, int]:
    """The right delimiter leaves the most cells that make sense, in rows of one width."""
    width = _width(rows)
    even = [row for row in rows if len(row.cells) == width > 1]
    return sum(row.kinds.count(kind) for row in even for kind in _DATA), len(even)


def _column_kinds(rows: list[_Row]) -> list[Kind]:
    @cache
    def commonest(seen: tuple[Kind, ...]) -> Kind:
        return max((*_DATA, "text"), key=seen.count) if set(seen) != {"other"} else "other"

    return list(map(commonest, zip(*(row.kinds for row in rows), strict=True)))


def _first_data(rows: list[_Row], kinds: list[Kind]) -> int:
    """The first row that lists a picture, or has most of the table's numbers and vectors in their columns."""
    wanted = sum(map(kinds.count, _DATA))
    for at, row in enumerate(rows):
        fits = [own for own, usual in zip(row.kinds, kinds, strict=False) if own == usual and own in _DATA]
        cut_short = "text" not in row.kinds[len(fits) > 2 :]  # damaged data, which must not pass for a title
        if "path" in fits or "vector" in fits or cut_short or ("path" not in kinds and 2 * len(fits) > wanted > 0):
            return at
    return next(at for at, row in enumerate(rows) if len(row.cells) == len(kinds))


def _header(path: Path, rows: list[_Row], kinds: list[Kind]) -> _Row | None:
    """Of the full rows up to the first of data: one that names the label, else the last before the data."""
    *above, first = rows
    above = [row for row in above if _is_full(row, kinds)]
    for row in above:
        if any(map(is_label_header, row.cells[:3] + row.cells[-3:])):
            return row
    if not any(kind in _DATA for kind in first.kinds) or (not above and _counts_up(path, first)):
        return first
    return above[-1] if above else None


def _is_full(row: _Row, kinds: list[Kind]) -> bool:
    """Whether a row fills the table's columns. One may be blank, as a data frame's index is in the header."""
    return len(row.cells) - row.kinds.count("other") >= max(2, len(kinds) - kinds.count("other") - 1)


def _is_subheader(row: _Row, kinds: list[Kind]) -> bool:
    """Whether a row has words wherever the others have numbers, as a row of units does."""
    over_numbers = {own for own, usual in zip(row.kinds, kinds, strict=False) if usual == "number"}
    return "text" in over_numbers and not set(row.kinds) & set(_DATA)


def _counts_up(path: Path, row: _Row) -> bool:
    """Whether a row is a header such as 0, 1, 2, as a data frame made from an array has."""
    numbers = [cell for cell, kind in zip(row.cells, row.kinds, strict=True) if kind == "number"]
    if len(numbers) < 2 or numbers[0] not in ("0", "1") or not all(map(str.isdecimal, numbers)):
        return False
    if any(int(after) != int(before) + 1 for before, after in pairwise(numbers)):
        return False
    if len(numbers) < 8 and row.cells[0] and not any(map(is_label_header, row.cells)):
        raise DatasetError(
            f"Line {row.lines_before + 1} of {path} ({', '.join(row.cells)}) could be a header or data. "
            "Give the file a header with a column named label."
        )
    return True


def _decimal(path: Path, rows: list[_Row], kinds: list[Kind]) -> str:
    commas = [
        (row, cell)
        for row in rows
        if "," in "".join(row.cells)
        for cell, own, usual in zip(row.cells, row.kinds, kinds, strict=False)
        if own == usual == "number" and "," in cell
    ]
    if commas and all(_THOUSANDS.fullmatch(cell) for _, cell in commas):
        row, cell = commas[0]
        raise DatasetError(
            f"On line {row.lines_before + 1} of {path}, the comma in {cell} could mark decimals or thousands. "
            "Save the numbers with a decimal point and without separators."
        )
    return "," if commas else "."
