"""A table as a source of splits: one split whole, or several where a column says which each row belongs to."""

import logging
from collections.abc import Callable
from functools import cached_property, partial

import numpy as np

from nearvote.contract import Array, DatasetError
from nearvote.datasets.naming import name_and_split
from nearvote.datasets.source import Opener, Options, Source, Split, reading
from nearvote.datasets.tables.columns import Column, header_key
from nearvote.datasets.tables.opening import Table, open_table

# The second group may mean other things, so there the values decide.
_SURE_HEADERS = {"split", "datasplit", "partition", "istrain", "istraining", "istest", "isval", "isvalid"}
_POSSIBLE_HEADERS = {"set", "dataset", "subset", "usage", "phase"}

_log = logging.getLogger("nearvote")


class TableOpener:
    """Opens all of a table's rows. `create` reads the head of the table, and is not called until that is needed."""

    def __init__(self, create: Callable[[], Table]) -> None:
        self._create = create

    @cached_property
    def _table(self) -> Table:
        return self._create()

    @cached_property
    def _marks(self) -> tuple[Column, Array] | None:
        """The column of splits, and each row's split."""
        for column in self._table.columns:
            key = header_key(column.header)
            if key not in _SURE_HEADERS and not (key in _POSSIBLE_HEADERS and column.kind == "text"):
                continue
            values, places = np.unique(self._table.read([column], [])[0][0].astype(str), return_inverse=True)
            splits = [name_and_split(value)[1] for value in values.tolist()]
            if all(splits):
                return column, np.array(splits, str)[places]
            if key in _SURE_HEADERS or any(splits):
                raise DatasetError(
                    f"In {self._table.path}, {column} seems to give each row's split, but holds "
                    f"{values.item(splits.index(None)):.40}. Write train, val or test there, or rename the column."
                )
        return None

    def __call__(self, options: Options) -> Split:
        with reading(self._table.path):
            return open_table(self._table, options, self._marks[0] if self._marks else None)

    def parts(self) -> dict[str, Opener]:
        """The splits that a column marks, if it marks several."""
        with reading(self._table.path):
            if not self._marks or len(present := np.unique(self._marks[1]).tolist()) < 2:
                return {}
        return {split: partial(self._part, *self._marks, split) for split in present}

    def _part(self, column: Column, marks: Array, split: str, options: Options) -> Split:
        whole, rows = self(options), np.flatnonzero(marks == split)
        _log.info("%s: %s puts %d of its %d rows in %s.", self._table.path.name, column, len(rows), len(marks), split)
        return whole._replace(
            labels=whole.labels[rows],
            fetch=lambda wanted: whole.fetch(rows[wanted]),
            names=None if whole.names is None else whole.names[rows],
        )


def with_marked_splits(source: Source) -> Source:
    """The source, with each table that marks several splits giving way to those."""
    splits: dict[str, Opener] = {}
    for split, opener in source.splits.items():
        parts = (opener.parts() if isinstance(opener, TableOpener) else {}) or {split: opener}
        if twice := splits.keys() & parts.keys():
            raise DatasetError(
                f"Both a column and the files' names divide {source.path} into splits, and two tables hold "
                f"{min(twice)} rows. Pass one of the tables, or remove the column."
            )
        splits |= parts
    return Source(source.path, splits)
