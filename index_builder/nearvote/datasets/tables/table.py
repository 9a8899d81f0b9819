"""What the formats of tables have in common: columns, and what a header says of its column."""

import re
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, TypeAlias

from nearvote.contract import Array, DatasetError, InvalidInputError
from nearvote.datasets.naming import words
from nearvote.datasets.source import Options, Split

Kind: TypeAlias = Literal["number", "text", "path", "vector", "encoded", "other"]
Cells: TypeAlias = list[Any]
"""A column's values, with "" for each that is missing."""

MISSING = frozenset({"?", "NA", "N/A", "n/a", "#N/A", "NaN", "null", "NULL", "None"})
"""What people and programs write in place of a number."""

_FEWEST_NUMBERED = 8
_DIGITS = re.compile(r"(\d+)")
_LABEL_WORDS = {"label", "labels", "class", "classes", "category", "target", "digit"}
_QUALIFIERS = {"id", "idx", "index", "name", "fine", "coarse"}
_PICTURE_WORDS = {"image", "img", "photo", "picture", "file", "filename", "filepath", "path", "imageid", "imgid"}


@dataclass(eq=False, slots=True)
class Column:
    """`header` is None in a table without headers, and `sample` has the first values as text."""

    position: int
    header: str | None
    kind: Kind
    sample: Sequence[str] = ()

    def __str__(self) -> str:
        return repr(self.header) if self.header else f"column {self.position}"

    @property
    def words(self) -> tuple[str, ...]:
        return words(self.header or "")

    @property
    def key(self) -> str:
        """What headers are compared by."""
        return "".join(self.words)

    @property
    def says_label(self) -> bool:
        """`class`, `Category ID` and the like."""
        return bool(rest := set(self.words) - _QUALIFIERS) and rest <= _LABEL_WORDS

    @property
    def says_picture(self) -> bool:
        """`file`, `image_id` and the like."""
        return bool(rest := set(self.words) - _QUALIFIERS) and rest <= _PICTURE_WORDS

    @property
    def says_identifier(self) -> bool:
        """`name`, `sample_id` and the like, or what a data frame calls its index."""
        plain = self.key in ("", "name", "uid", "uuid", "index", "idx", "unnamed0", "indexlevel0")
        return self.header is not None and not self.says_label and (plain or "id" in self.words or self.says_picture)

    @property
    def is_whole(self) -> bool:
        """Whether it starts with whole numbers."""
        return self.kind == "number" and not any(cell.partition(".")[2].strip("0e+") for cell in self.sample)


class Table(ABC):
    """A file of rows. Nothing is read until its columns are asked for."""

    is_text = True  # the format has no types, so a label may stand for an integer
    notes: Sequence[str] = ()  # the lines that were passed over

    def __init__(self, files: list[Path], options: Options) -> None:
        self.files, self.path, self.options = files, files[0], options

    @cached_property
    @abstractmethod
    def columns(self) -> list[Column]: ...

    @cached_property
    def outline(self) -> list[Column]:
        """The columns, or none if the file is no table. For weighing files that nobody asked for."""
        try:
            return self.columns
        except InvalidInputError:
            return []

    @cached_property
    def series(self) -> list[Column]:
        """The columns whose headers differ only in their numbers, such as pixel0 to pixel783, in that order."""
        groups: defaultdict[str, list[tuple[list[str], Column]]] = defaultdict(list)
        for column in self.columns:
            # Among the headers 0, 1, 2 that a data frame gives an array, a column of text is the labels.
            if column.header and not (column.kind == "text" and column.header.isdecimal()):
                parts = _DIGITS.split(column.header.casefold())
                groups["#".join(parts[::2])].append((parts[1::2], column))
        found = max((group for pattern, group in groups.items() if "#" in pattern), key=len, default=[])
        numbers = sum(column.kind == "number" for column in self.columns)
        if len(found) < max(_FEWEST_NUMBERED, 0.75 * numbers) or not any(one.kind == "number" for _, one in found):
            return []
        return [column for _, column in sorted(found, key=lambda pair: [*map(float, pair[0])])]

    @abstractmethod
    def read(self, cells: Sequence[Column], numbers: Sequence[Column] = ()) -> tuple[list[Cells], Array]:
        """Each of `cells`, and `numbers` as one array of n rows. A vector column comes alone."""

    def place(self, row: int) -> str:
        """Where a row is, to start a sentence."""
        return f"In row {row} of {self.path}"

    def encoded(self, column: Column, split: Split) -> Split:
        """The split, with the pictures in that column."""
        raise DatasetError(f"{self.path} holds no pictures.")
