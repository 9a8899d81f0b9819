"""A table of any format -> a split."""

import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Protocol, cast

import numpy as np

from nearvote.contract import Array, DatasetError
from nearvote.datasets.arrays import take
from nearvote.datasets.files import pictures_at
from nearvote.datasets.source import Options, Split
from nearvote.datasets.tables.columns import Column, assign_roles
from nearvote.datasets.tables.paths import locate

_TOTALS = {"total", "totals", "sum", "grand total", "average", "mean"}
_WHOLE_FLOAT = re.compile(r"\d+\.0+(e\+\d+)?")

_log = logging.getLogger("nearvote")


class Table(Protocol):
    """A file of rows. Blank and ill-formed cells are errors of `read`, which names their place."""

    path: Path
    columns: list[Column]
    is_text: bool  # whether the format has no types, so that a label may stand for an integer
    threads: int

    def read(self, cells: Sequence[Column], numbers: Sequence[Column]) -> tuple[list[Array], Array]:
        """Each of `cells` as an (n,) array, and `numbers` as one array of n rows. A vector column comes alone."""


class PictureTable(Table, Protocol):
    """A table that may have columns of the kind `encoded`."""

    def encoded(self, column: Column, labels: Array, names: Array | None) -> Split:
        """The split whose pictures are in that column."""


def open_table(table: Table, options: Options, split: Column | None) -> Split:
    """Read the columns that matter. `split` is the one that marks each row's split."""
    table.threads = options.threads
    label, name, content, coordinates = assign_roles(
        table.path, table.columns, options, lambda ends: table.read([], ends)[1], split
    )
    first = content[0]
    listed = first.kind == "path"
    numbers = [] if listed or first.kind == "encoded" else content
    cells, values = table.read([label, *([name] if name else []), *([first] if listed else [])], numbers)
    labels = cells[0]
    if not len(labels):
        raise DatasetError(f"{table.path} has 0 rows of data.")
    if labels.dtype.kind == "U":
        _check_labels(table.path, labels)
    names = cells[1].astype(str) if name else None
    if names is not None and options.name_column is None and len(set(names.tolist())) < len(names):
        names = None  # the column was only a guess
    if first.kind == "encoded":
        return cast(PictureTable, table).encoded(first, labels, names)
    if listed:
        paths = locate(table.path, cells[-1].astype(str).tolist())
        names = np.array(paths, object) if names is None else names
        return Split(labels, partial(pictures_at, table.path.parent, paths), names, table.is_text)
    return Split(labels, partial(take, _as_bytes_if_pixels(values)), names, table.is_text, coordinates)


def _check_labels(path: Path, labels: Array) -> None:
    """Catch the slips that a spreadsheet invites, each of which would make a class of its own."""
    counts = Counter(labels.tolist())
    last = str(labels[-1])
    if last.casefold().rstrip(":") in _TOTALS and counts[last] == 1:
        raise DatasetError(f"The last row of {path} is labelled {last!r}, like a summary and not an image. Remove it.")
    spellings: dict[str, str] = {}
    for label in counts:
        other = spellings.setdefault(
            unicodedata.normalize("NFKC", label).casefold().rstrip(".") if len(label) > 2 else label, label
        )
        if other != label:
            _log.warning("%s: %r and %r count as two classes.", path.name, other, label)
            break
    odd = [label for label in counts if not label.isdecimal()]
    rare = sum(map(counts.__getitem__, odd)) < len(labels) / len(counts) / 2
    if odd and (rare or all(map(_WHOLE_FLOAT.fullmatch, odd))):
        _log.warning("%s: the labels count as text, not as numbers, because of %r.", path.name, odd[0])


def _as_bytes_if_pixels(values: Array) -> Array:
    """Whole numbers from 0 to 255 are the same images as in any other format, whatever type a table gave them."""
    if values.dtype != np.uint8 and values.size and _are_bytes(values[:1]) and _are_bytes(values):
        return values.astype(np.uint8)
    return values


def _are_bytes(values: Array) -> bool:
    return bool(values.min() >= 0 and values.max() <= 255 and (values == values.astype(np.uint8)).all())
