"""How a delimited file is laid out, from its first rows: the delimiter, the header, the columns, the decimal mark."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import compress, pairwise
from pathlib import Path
from typing import NamedTuple

from nearvote.contract import DatasetError, LimitError
from nearvote.datasets.files import is_picture
from nearvote.datasets.tables.table import MISSING, Column, Kind

MOST_COLUMNS = 1 << 18
_MOST_LINES = 64
_ENOUGH_CHARACTERS = 1 << 14

# Possessive throughout: a pattern that can cut digits in two ways takes for ever to refuse a long cell.
_DIGITS = r"[-+\u2212]?+(?:\d++\.?+\d*+|\.\d++)(?:[eE][-+]?+\d++)?+"
_NUMBER = re.compile(_DIGITS.replace(r"\.", "[.,]") + r"|nan|-?\d{1,3}(?:[,.']\d{3})+[.,]\d++")
_VECTOR = re.compile(rf"[\[(]++\s*+{_DIGITS}[\s,].*|(?:{_DIGITS}[\s,]++){{3}}.*\d", re.DOTALL)
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2},\d{3}")
_DATA: tuple[Kind, ...] = ("number", "path", "vector")


class Dialect(NamedTuple):
    """`skipped` counts the lines before the first row of data, and `header` is that row as it was written."""

    delimiter: str
    decimal: str
    fractional: bool  # whether the first row has a number that is not plain digits
    skipped: int
    width: int
    header: list[str] | None
    columns: list[Column]
    notes: list[str]  # the lines that are neither header nor data


class _Row(NamedTuple):
    lines_before: int
    cells: list[str]
    kinds: list[Kind]


def sniff(path: Path, lines: Iterable[str], has_header: bool | None, if_in_doubt: bool | None) -> Dialect:
    """Find the first row of data, then the header above it. Titles, notes and blank rows are passed over."""
    sample = _sample(lines)
    delimiters = [mark for mark in "\t;|," if sum(mark in line for line in sample) > (len(sample) > 1)] or [" "]
    delimiter, rows = max(((mark, _rows(path, sample, mark)) for mark in delimiters), key=lambda one: _score(one[1]))
    if not rows:
        raise DatasetError(f"{path} has 0 rows of data.")
    width = _width(rows)
    kinds = _column_kinds([row for row in rows if len(row.cells) == width])
    if not _data(kinds) and "\n" in rows[-1].cells[-1]:
        raise DatasetError(f"On line {rows[-1].lines_before + 1} of {path}, a quote is never closed.")
    for row in (row for row in rows if not MISSING.isdisjoint(row.cells)):  # lest it pass for a header or for units
        for at, (cell, kind) in enumerate(zip(row.cells, kinds, strict=False)):
            row.kinds[at] = kind if cell in MISSING else row.kinds[at]
    start = _first_data(rows, kinds)
    above = [row for row in rows[:start] if _is_full(row, kinds)]
    header = next((row for row in above if _names_labels(row)), above[-1] if above else None)
    if has_header is False and above:
        start, header = rows.index(above[0]), None
    elif has_header is not False and not any(map(_names_labels, above)):
        is_said = has_header and not above
        if is_said or _is_header(path, rows[start:], kinds, False if above else if_in_doubt):
            header = rows[start]
    if header:
        start = rows.index(header) + 1
        start += start + 1 < len(rows) and _is_units(rows[start], kinds)
    if not (data := rows[start:]):
        raise DatasetError(f"{path} has 0 rows of data.")
    full = [row for row in data if len(row.cells) == width]
    if len(full) < 3:  # then the header has had a say in the kinds
        kinds = _column_kinds(full) or kinds
    samples = list(zip(*(row.cells for row in full), strict=True)) or [()] * width
    headers: Sequence[str | None] = [*header.cells, *[""] * width][:width] if header else [None] * width
    if header and len(header.cells) == width - 1 and kinds[-1] != "other" and _starts_with_names(path, header, samples):
        headers = ["", *header.cells]
    columns = [Column(at, *column) for at, column in enumerate(zip(headers, kinds, samples, strict=True))]
    return Dialect(
        delimiter,
        _decimal(path, data, kinds),
        not "".join(compress(data[0].cells, (kind == "number" for kind in kinds))).isdecimal(),
        data[0].lines_before,
        width,
        header and header.cells,
        [column for column in columns if column.header or column.kind != "other"],
        [f"line {row.lines_before + 1}" for row in rows[:start] if row is not header],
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


def _rows(path: Path, sample: list[str], delimiter: str) -> list[_Row]:
    kind = cache(kind_of)
    rows, before = [], 0
    reader = csv.reader(sample, delimiter=delimiter, skipinitialspace=True)
    for row in reader:
        if len(row) > MOST_COLUMNS:
            raise LimitError(f"Line {before + 1} of {path} has {len(row):,} cells. The limit is {MOST_COLUMNS:,}.")
        if any(cells := list(map(str.strip, row))):
            rows.append(_Row(before, cells, list(map(kind, cells))))
        before = reader.line_num
    return rows


def kind_of(cell: str) -> Kind:
    """What a cell holds, by its looks."""
    if not cell:
        return "other"
    if _NUMBER.fullmatch(cell):
        return "number"
    return "path" if is_picture(cell) else "vector" if _VECTOR.fullmatch(cell) else "text"


def _data(kinds: list[Kind]) -> int:
    return sum(map(kinds.count, _DATA))


def _width(rows: list[_Row]) -> int:
    """The width of the rows that hold most of the data."""
    weights: Counter[int] = Counter()
    for row in rows:
        weights[len(row.cells)] += 1 + 2 * _data(row.kinds) if len(row.cells) > 1 or "path" in row.kinds else 0
    return max(weights, key=weights.__getitem__, default=0)


def _score(rows: list[_Row]) -> tuple[int, int]:
    """The right delimiter leaves the most cells that make sense, in rows of one width."""
    width = _width(rows)
    even = [row for row in rows if len(row.cells) == width > 1]
    return sum(_data(row.kinds) for row in even), len(even)


def _column_kinds(rows: list[_Row]) -> list[Kind]:
    @cache
    def commonest(seen: tuple[Kind, ...]) -> Kind:
        return max((*_DATA, "text"), key=seen.count) if set(seen) != {"other"} else "other"

    return list(map(commonest, zip(*(row.kinds for row in rows), strict=True)))


def _first_data(rows: list[_Row], kinds: list[Kind]) -> int:
    """The first row that lists a picture, or has most of the table's numbers and vectors in their columns."""
    wanted = _data(kinds)
    for at, row in enumerate(rows):
        fits = [own for own, usual in zip(row.kinds, kinds, strict=False) if own == usual and own in _DATA]
        cut_short = "text" not in row.kinds[len(fits) > 2 :]  # damaged data, which must not pass for a title
        if "path" in fits or "vector" in fits or cut_short or ("path" not in kinds and 2 * len(fits) > wanted > 0):
            return at
    # All is text, as ids and labels may be. Then this is the header, if there is one.
    full = [at for at, row in enumerate(rows) if len(row.cells) == len(kinds) and _is_full(row, kinds)] or [0]
    headers = ((at, Column(0, cell, "text")) for at in full[:3] for cell in rows[at].cells if cell.isidentifier())
    return next((at for at, one in headers if one.says_picture or one.key in ("id", "label")), full[0])


def _names_labels(row: _Row) -> bool:
    return any(Column(0, cell, "text").says_label for cell in row.cells[:3] + row.cells[-3:] if len(cell) > 1)


def _is_header(path: Path, rows: list[_Row], kinds: list[Kind], if_in_doubt: bool | None) -> bool:
    """Whether the first row that fits the columns is their header all the same, as `label,400,410,420` is."""
    first, *rest = rows
    words = [at for at, kind in enumerate(first.kinds) if kind == "text"]
    others = [row.cells for row in rest if row.cells != first.cells]
    recurs = any(cells[at : at + 1] == [first.cells[at]] for at in words for cells in others)
    if not _data(first.kinds):
        return not recurs or _data(kinds) > 0
    if recurs or {"path", "vector"} & set(first.kinds):
        return False
    steps = _steps(first)
    counts = set(steps) == {1} and first.cells[first.kinds.index("number")] in ("0", "1")  # as a data frame's does
    if (words and _names_labels(first)) or (counts and (len(steps) >= 7 or not first.cells[0])):
        return True
    rises = [bool(own) and (min(own) > 0 or max(own) < 0) for own in map(_steps, rows[:8])]
    fractions = ["." in "".join(row.cells) for row in rows[:8]]
    stands_out = (
        any(kinds[at : at + 1] == ["number"] for at in words)
        or (len(rest) > 2 and all(fractions[1:]) and not fractions[0])
        or (len(steps) > 3 and not any(rises[1:]))
        or (len(steps) > 1 and len(set(steps)) == 1 and all(len(set(_steps(row))) > 1 for row in rest[:7]))
    )
    in_doubt = counts or (bool(rest) and rises[0] and stands_out)
    if in_doubt and if_in_doubt is None:
        raise DatasetError(
            f"Line {first.lines_before + 1} of {path} ({', '.join(first.cells[:6])}) could be a header or data. "
            "Say which with --header or --no-header."
        )
    return in_doubt and bool(if_in_doubt)


def _steps(row: _Row) -> list[float]:
    """The differences between a row's numbers. A header of wavelengths or positions runs one way."""
    numbers = compress(row.cells, (kind == "number" for kind in row.kinds))
    values = [float(cell) for cell in numbers if cell.removeprefix("-").replace(".", "", 1).isdecimal()]
    return [round(after - before, 6) for before, after in pairwise(values)]


def _starts_with_names(path: Path, header: _Row, samples: Sequence[Sequence[str]]) -> bool:
    """Whether the cell that a header lacks is the first. R writes none above the rows' names, by default 1, 2, 3."""
    cells = samples[0]
    if len(set(cells)) < len(cells) or not all(cell.isdecimal() or kind_of(cell) == "text" for cell in cells):
        return False
    is_headed = Column(0, header.cells[0], "text").says_identifier and not any(map(is_picture, samples[1]))
    if is_headed or [*cells] != [*map(str, range(1, len(cells) + 1))]:
        raise DatasetError(f"The header of {path} is one cell short, and it could be the first or the last. Add it.")
    return True


def _is_full(row: _Row, kinds: list[Kind]) -> bool:
    """Whether a row fills the table's columns. One may be blank, as a data frame's index is in the header."""
    return len(row.cells) - row.kinds.count("other") >= max(min(2, len(kinds)), len(kinds) - kinds.count("other") - 1)


def _is_units(row: _Row, kinds: list[Kind]) -> bool:
    """Whether a row has words wherever the others have numbers, as a row of units does."""
    over_numbers = {own for own, usual in zip(row.kinds, kinds, strict=False) if usual == "number"}
    return "text" in over_numbers and not _data(row.kinds)


def _decimal(path: Path, rows: list[_Row], kinds: list[Kind]) -> str:
    commas = [
        (row, cell)
        for row in rows
        if "," in "".join(row.cells)
        for cell, own, usual in zip(row.cells, row.kinds, kinds, strict=False)
        if own == usual == "number" and "," in cell
    ]
    mixed = [(row, cell) for row, cell in commas if "." in cell]
    if mixed or (commas and all(_THOUSANDS.fullmatch(cell) for _, cell in commas)):
        row, cell = (mixed or commas)[0]
        raise DatasetError(
            f"On line {row.lines_before + 1} of {path}, the comma in {cell} could mark decimals or thousands. "
            "Save the numbers with a decimal point and without separators."
        )
    return "," if commas else "."
