"""Parquet files as one table. Encoded pictures are streamed, so only a chunk of them is in memory at a time."""

import json
import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import parquet, types

from nearvote.contract import Array, DatasetError, Picture, text_array
from nearvote.datasets import labels as label_rules
from nearvote.datasets.files import is_picture
from nearvote.datasets.source import Split, reading
from nearvote.datasets.tables.arrow import arrow_threads, side_by_side
from nearvote.datasets.tables.table import Cells, Column, Kind, Table

_CHUNK_BYTES = 1 << 24

_log = logging.getLogger("nearvote")


class Parquet(Table):
    """The table that these files hold between them."""

    is_text = False

    @cached_property
    def footers(self) -> dict[Path, parquet.FileMetaData]:
        return {}

    @cached_property
    def columns(self) -> list[Column]:
        if (shard := re.search(r"-of-(\d+)", self.path.name)) and int(shard[1]) != len(self.files):
            _log.warning("Reading %d of the %d shards of %s.", len(self.files), int(shard[1]), self.path)
        with self._opened(self.path) as first:
            self.schema = first.schema_arrow
            kinds = dict(zip(self.schema.names, map(_kind, self.schema.types), strict=True))
            simple = [name for name, kind in kinds.items() if kind == "text" or (kind == "number" and name != "label")]
            rows = next(first.iter_batches(16, columns=simple, use_threads=False), None) if simple else None
            samples = {name: [*map(str, values)] for name, values in rows.to_pydict().items()} if rows else {}
        paths = {name for name, sample in samples.items() if any(map(is_picture, sample))}
        return [
            Column(at, name, "path" if name in paths else kinds[name], samples.get(name, ()))
            for at, name in enumerate(self.schema.names)
        ]

    def read(self, cells: Sequence[Column], numbers: Sequence[Column] = ()) -> tuple[list[Cells], Array]:
        table = self._read([*dict.fromkeys(str(column.header) for column in (*cells, *numbers))])
        found = [self._cells(column, table[column.header]) for column in cells]
        if not numbers or not len(table):
            return found, np.empty(0)
        for column in numbers:
            self._require(column.header, table[column.header])
        if numbers[0].kind == "vector":
            return found, self._vectors(numbers[0], table[numbers[0].header])
        if wrong := [column for column in numbers if column.kind != "number"]:
            raise DatasetError(f"In {self.path}, {wrong[0]} holds neither numbers, vectors nor pictures.")
        return found, side_by_side(table.select([column.header for column in numbers]), self.options.threads)

    def encoded(self, column: Column, split: Split) -> Split:
        """Hugging Face stores a picture as its bytes and the path that they came from. Either may be missing."""
        header, kind = str(column.header), self.schema.field(column.position).type
        paths: list[str | None] = [None] * len(split.labels)
        if types.is_struct(kind) and kind.get_field_index("path") >= 0:
            paths = self._read([f"{header}.path"]).flatten().column(0).to_pylist()
        if split.names is None and all(paths) and len(set(paths)) == len(paths):
            split = split._replace(names=np.array(paths, object))
        stored = f"{header}.bytes" if types.is_struct(kind) else header
        return split._replace(fetch=lambda rows: partial(self._chunks, stored, paths, rows))

    def _chunks(self, column: str, paths: list[str | None], rows: Array) -> Iterator[list[Picture]]:
        start, folder = 0, self.path.parent
        for batch in self._batches(column):
            if wanted := rows[slice(*np.searchsorted(rows, (start, start + len(batch))))].tolist():
                found = pa.table(batch).flatten().column(0).to_pylist()
                yield [found[row - start] or (folder / path if (path := paths[row]) else b"") for row in wanted]
            start += len(batch)
            if start > rows[-1]:
                return

    def _batches(self, column: str) -> Iterator[pa.RecordBatch]:
        for path in self.files:
            with self._opened(path) as file:
                for at in range(file.num_row_groups):
                    group = file.metadata.row_group(at)
                    size = max(2 * self.options.threads, _CHUNK_BYTES * group.num_rows // max(1, group.total_byte_size))
                    yield from file.iter_batches(size, [at], [column], use_threads=False)

    @contextmanager
    def _opened(self, path: Path) -> Iterator[parquet.ParquetFile]:
        with (
            reading(path),
            parquet.ParquetFile(path, metadata=self.footers.get(path), buffer_size=1 << 20, pre_buffer=False) as file,
        ):
            self.footers[path] = file.metadata
            yield file

    def _read(self, names: list[str]) -> pa.Table:
        tables = []
        for path in self.files:
            with arrow_threads(self.options.threads), self._opened(path) as file:
                tables.append(file.read(names, use_threads=self.options.threads > 1))
            if tables[-1].column_names != tables[0].column_names:
                raise DatasetError(f"{path} has other columns than {self.path}.")
        return pa.concat_tables(tables, promote_options="permissive") if len(tables) > 1 else tables[0]

    def _require(self, name: object, values: pa.ChunkedArray, per_row: int = 1) -> None:
        if values.null_count:
            row = int(np.argmax(values.is_null().to_numpy())) // per_row
            raise DatasetError(f"In {self.path}, row {row} lacks a value for {name!r}.")

    def _cells(self, column: Column, values: pa.ChunkedArray) -> Cells:
        if column.kind not in ("number", "text", "path"):
            raise DatasetError(f"In {self.path}, {column} holds {values.type}. Expected one integer or string a row.")
        if column.kind != "number" or values.null_count:
            return ["" if value is None else value for value in values.to_pylist()]
        info = json.loads((self.schema.metadata or {}).get(b"huggingface", "{}")).get("info", {})
        found = np.asarray(values.to_numpy())
        if classes := info.get("features", {}).get(column.header, {}).get("names"):
            found = label_rules.named(found, label_rules.from_text(text_array(classes)), self.path)
        return list(found.tolist())

    def _vectors(self, column: Column, values: pa.ChunkedArray) -> Array:
        """Lists of numbers, or lists of such lists, all of one length."""
        from pyarrow import compute

        shape = [len(values)]
        if isinstance(values.type, pa.BaseExtensionType):
            values = pa.chunked_array(chunk.storage for chunk in values.chunks)
        while types.is_nested(values.type):
            lengths, per_row = compute.list_value_length(values).to_numpy(), len(values) // shape[0]
            if (odd := np.flatnonzero((lengths != lengths[0]) | (lengths == 0))).size:
                raise DatasetError(
                    f"In {self.path}, row {odd[0] // per_row} of {column} has {lengths[odd[0]]:,} values, "
                    f"and the first has {lengths[0]:,}."
                )
            shape.append(int(lengths[0]))
            values = compute.list_flatten(values)
            self._require(column.header, values, per_row * shape[-1])
        return np.asarray(values.to_numpy()).reshape(shape)


def _kind(kind: pa.DataType) -> Kind:
    if isinstance(kind, pa.BaseExtensionType):
        return "vector" if _kind(kind.storage_type) == "vector" else "other"
    if types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind):
        return "number"
    if types.is_dictionary(kind):
        return _kind(kind.value_type)
    if kind in (pa.string(), pa.large_string(), pa.string_view()):
        return "text"
    if kind in (pa.binary(), pa.large_binary()) or (types.is_struct(kind) and kind.get_field_index("bytes") >= 0):
        return "encoded"
    if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        return "vector" if _kind(kind.value_type) in ("number", "vector") else "other"
    return "other"
