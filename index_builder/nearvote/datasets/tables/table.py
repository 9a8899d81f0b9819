"""What the formats of tables have in common: columns, and what a header says of its column."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, TypeAlias

from nearvote.contract import Array, DatasetError
from nearvote.datasets.naming import words
from nearvote.datasets.source import Options, Split

Kind: TypeAlias = Literal["number", "text", "path", "vector", "encoded", "other"]
Cells: TypeAlias = list[Any]
"""A column's values, with "" for each that is missing."""

_LABEL_WORDS = {"label", "labels", "class", "classes", "category", "target", "digit"}
_QUALIFIERS = {"id", "idx", "index", "name", "fine", "coarse"}
_PICTURE_WORDS = {"image", "img", "photo", "picture", "file", "filename", "filepath", "path", "imageid", "imgid"}


@dataclass(eq=False)
class Column:
    """`header` is None in a table without headers, and `sample` has the first values as text."""

    position: int
    header: str | None
    kind: Kind
    sample: Sequence[str] = ()

    def __str__(self) -> str:
        return repr(self.header) if self.header else f"column {self.position}"

    @cached_property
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
    def columns(self) -> list[Column]:
        return self._columns()

    @abstractmethod
    def _columns(self) -> list[Column]: ...

    @abstractmethod
    def read(self, cells: Sequence[Column], numbers: Sequence[Column] = ()) -> tuple[list[Cells], Array]:
        """Each of `cells`, and `numbers` as one array of n rows. A vector column comes alone."""

    def place(self, row: int) -> str:
        """Where a row is, to start a sentence."""
        return f"In row {row} of {self.path}"

    def encoded(self, column: Column, split: Split) -> Split:
        """The split, with the pictures in that column."""
        raise DatasetError(f"{self.path} holds no pictures.")
