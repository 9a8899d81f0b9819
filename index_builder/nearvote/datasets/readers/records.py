"""JSON and JSON Lines, as a table with a row for each record. Nested fields become columns such as `data.image`."""

import json
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from nearvote.contract import DatasetError, LimitError
from nearvote.datasets.naming import split_called
from nearvote.datasets.readers.delimited import Delimited
from nearvote.datasets.source import reading
from nearvote.datasets.tables.dialect import kind_of
from nearvote.datasets.tables.table import Column
from nearvote.datasets.text import check_expansion, lines, whole

_MOST_FIELDS = 1 << 12


class Records(Delimited):
    """Each value becomes the text that a CSV cell would hold."""

    unit = "In record"

    @cached_property
    def _records(self) -> list[dict[str, str]]:
        with reading(self.path):
            check_expansion(self.path)
            if ".json" in map(str.lower, self.path.suffixes) and (document := _document(whole(self.path))) is not None:
                return [dict(_fields(record, "")) for record in self._listed(document)]
            found = []
            for number, line in enumerate(lines(self.path), 1):
                try:
                    found += [dict(_fields(json.loads(line), ""))] if line.strip() else []
                except json.JSONDecodeError as error:
                    raise DatasetError(f"On line {number} of {self.path}, this is not JSON: {error.msg}.") from error
            return found

    def _listed(self, document: Any) -> list[Any]:
        """A list of records, alone or under one key; a label or a record for each picture; or each class's pictures."""
        if not isinstance(document, dict):
            return document if isinstance(document, list) else []
        if "images" in document and "annotations" in document:
            raise DatasetError(f"{self.path} is in COCO's format, for finding objects and not for classifying.")
        if "label" in document and all(isinstance(one, dict | list) for one in document.values()):  # a data frame
            columns = [[*one.values()] if isinstance(one, dict) else one for one in document.values()]
            if not any(isinstance(cell, dict) for cell in columns[0]) and len(set(map(len, columns))) == 1:
                return [dict(zip(document, row, strict=True)) for row in zip(*columns, strict=True)]
        lists = [value for value in document.values() if isinstance(value, list)]
        if len(lists) == 1 and all(isinstance(record, dict | list) for record in lists[0]):
            return lists[0]
        if len(lists) == len(document) and all(kind_of(key) != "path" for key in document):
            role = "split" if all(map(split_called, document)) else "label"
            return [{"image": name, role: key} for key, names in document.items() for name in names]
        return [{"id": key} | (one if isinstance(one, dict) else {"label": one}) for key, one in document.items()]

    @cached_property
    def columns(self) -> list[Column]:
        headers = dict.fromkeys(header for record in self._records for header in record)
        if not headers:
            raise DatasetError(f"{self.path} has 0 rows of data.")
        if len(headers) > max(_MOST_FIELDS, len(self._records[0])):
            raise LimitError(f"The records of {self.path} have over {_MOST_FIELDS:,} different fields.")
        columns = []
        for at, header in enumerate(headers):
            sample = [record.get(header, "") for record in self._records[:64]]
            kind = kind_of(next(filter(None, sample), ""))
            columns.append(Column(at, None if header.isdecimal() else header, kind, sample))
        return columns

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        headers = [column.header or str(column.position) for column in self.columns]
        return enumerate(([record.get(header, "") for header in headers] for record in self._records), 1)

    def _read_clean(self, *_: object) -> None:
        return None


def _document(text: str) -> Any:
    """None for JSON Lines, which pandas and Hugging Face also write under `.json`."""
    document, end = json.JSONDecoder().raw_decode(text := text.strip())
    return document if end == len(text) else None


def _fields(value: Any, name: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict) or (isinstance(value, list) and not name):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _fields(inner, f"{name}.{key}" if name else str(key) or "''")
    elif isinstance(value, list) and len(value) == 1:
        yield from _fields(value[0], name)
    elif isinstance(value, list) and value and not isinstance(value[0], float | list) and "label" in name.lower():
        raise ValueError(f"{name!r} holds {value!r:.60}, but an image has one class")
    elif value not in (None, []):
        yield name or "0", value if isinstance(value, str) else json.dumps(value)
