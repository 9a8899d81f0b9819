"""A map from labels to names, from a mapping or from a file whose one reading accounts for every label."""

import csv
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import permutations
from pathlib import Path
from typing import Any, NamedTuple

from nearvote.contract import DatasetError, InvalidInputError, NotFoundError
from nearvote.datasets.source import reading, some
from nearvote.datasets.text import check_expansion, lines, whole

_MOST_COLUMNS = 32
_NO_NAME = re.compile(r"[-+\d.]*|.*\.(txt|jpe?g|png)", re.IGNORECASE | re.DOTALL)
_KEY_AND_REST = re.compile(r"([^\s,;:]++)[\s,;:]++(.+)")


class _Reading(NamedTuple):
    what: str
    names: dict[str, str]
    is_whole: bool  # each row is a class of its own


class ClassNames:
    """The ways to read a file, in ranks: by columns, as `label rest of the line`, and as a name for each position."""

    def __init__(self, source: str | os.PathLike[str] | Mapping[Any, Any], title: str = "class_names") -> None:
        if isinstance(source, Mapping):
            self.title = title
            self._ranks = [[_Reading("", {str(label): str(name) for label, name in source.items()}, True)]]
            return
        if not isinstance(source, str | os.PathLike):
            raise InvalidInputError(f"class_names is a file or a mapping, not a {type(source).__name__}.")
        path = Path(source).expanduser()
        self.title = str(path)
        if not path.is_file():
            raise NotFoundError(f"There is no file {path} of class names.")
        with reading(path):
            check_expansion(path)
            self._ranks = _from_json(json.loads(whole(path))) if path.suffix.lower() == ".json" else _from_text(path)

    def are_all(self, labels: Iterable[object]) -> bool:
        """Whether these labels are exactly the classes that are listed."""
        distinct = set(map(str, labels))
        return any(one.is_whole and _is_exact(one, distinct) for one in self._rank(distinct))

    def resolve(self, labels: set[str]) -> dict[str, str]:
        """The one map that names all of these labels."""
        rank = self._rank(labels)
        covering = [one for one in rank if labels <= one.names.keys()]
        if len(self._ranks) > 1 and rank is self._ranks[-1] and "0" not in labels:
            covering = [one for one in covering if _is_exact(one, labels)] or covering[: 2 * (len(covering) > 1)]
        exact = [one for one in covering if _is_exact(one, labels)]
        found = [one for one in exact if one.is_whole] or exact or covering
        if len({tuple(one.names[label] for label in labels) for one in found}) == 1:
            return found[0].names
        if found:
            raise DatasetError(
                f"The names in {self.title} could be {' or '.join(one.what for one in found[:4])}. "
                "Give a file of two columns, label and name, with quotes around a name that has a comma."
            )
        best = max(rank, key=lambda one: len(labels & one.names.keys())).names if rank else {}
        raise DatasetError(
            f"{self.title} has no name for the label {some(map(repr, sorted(labels - best.keys() or labels)), 3)}."
        )

    def _rank(self, labels: set[str]) -> list[_Reading]:
        return next((rank for rank in self._ranks if any(not labels.isdisjoint(one.names) for one in rank)), [])


def _is_exact(reading: _Reading, labels: set[str]) -> bool:
    return reading.names.keys() == labels


def _from_text(path: Path) -> list[list[_Reading]]:
    filled = [line for line in map(str.strip, lines(path)) if line.strip(",;| \t")]
    columns = []
    for delimiter in ",;\t|":
        rows = [
            [cell.strip() for cell in row]
            for row in csv.reader((f"{line} " for line in filled), delimiter=delimiter, skipinitialspace=True)
        ]
        if rows and len(rows[-1]) > 1:
            rows = rows[next(at for at, row in enumerate(rows) if sum(map(bool, row)) > 1 or row is rows[-1]) :]
            columns += _by_columns(rows) if len(set(map(len, rows))) == 1 else []
    split = [list(match.groups()) for match in map(_KEY_AND_REST.fullmatch, filled) if match]
    counted = _by_position(filled)
    if path.suffix.lower() in (".csv", ".tsv"):  # then it must have one column, and that may have a header
        rows = list(csv.reader(filled, delimiter="\t" if path.suffix.lower() == ".tsv" else ","))
        names = [row[0] for row in rows] if all(len(row) == 1 and ";" not in row[0] for row in rows) else []
        counted = _by_position(names) + _by_position(names[1:])[:1]
    return [columns, _by_columns(split) if len(split) >= len(filled) - 1 else [], counted]


def _from_json(document: Any) -> list[list[_Reading]]:
    if isinstance(document, dict):
        document = document.get("id2label", document)
    if isinstance(document, list) and all(isinstance(name, str) for name in document):
        return [[], _by_position(document)]
    if not isinstance(document, dict | list):
        return []
    items = document.items() if isinstance(document, dict) else enumerate(document)
    rows = [
        [key, *(one.values() if isinstance(one, dict) else one if isinstance(one, list) else [one])]
        for key, one in items
    ]
    return [_by_columns([[*map(str, row[not isinstance(document, dict) :])] for row in rows])]


def _by_position(names: list[str]) -> list[_Reading]:
    return [
        _Reading(f"counted from {start} at {name!r}", {str(at): name for at, name in enumerate(names, start)}, True)
        for start in (0, 1)
        for name in names[:1]
        if not _NO_NAME.fullmatch(names[-1])
    ]


def _by_columns(rows: list[list[str]]) -> list[_Reading]:
    if len(rows) > 1 and any(b.isdecimal() and not a.isdecimal() for a, b in zip(*rows[:2], strict=False)):
        rows = rows[1:]  # a header
    return list(_pairs(list(zip(*rows, strict=False))[:_MOST_COLUMNS]))


def _pairs(columns: list[tuple[str, ...]]) -> Iterator[_Reading]:
    """Each column of names with each column that determines it. Among several, only those that tell classes apart."""
    worded = [not all(map(_NO_NAME.fullmatch, column)) and all(column) for column in columns]
    for (at, keys), (to, names) in permutations(enumerate(columns), 2):
        mapped = dict(zip(keys, names, strict=True))
        determined = len(mapped) == len(set(zip(keys, names, strict=True)))
        if worded[to] and determined and (len(set(names)) == len(mapped) or sum(map(any, columns)) == 2):
            yield _Reading(f"column {to} ({names[0]!r:.40}) by column {at}", mapped, len(mapped) == len(keys))
