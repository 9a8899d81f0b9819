"""Tables of numbers through Arrow. Importing this loads pyarrow."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import csv

from nearvote.contract import Array
from nearvote.datasets.tables.dialect import Dialect
from nearvote.datasets.tables.table import Cells, Column
from nearvote.runtime import run_parts

# Arrow pays a fixed cost for each column of each block, so wide tables want large blocks.
_BLOCK_BYTES = 1 << 22
_FEWEST_ROWS_A_BLOCK = 256
_ROWS_A_PART = 2000


@contextmanager
def arrow_threads(threads: int) -> Iterator[None]:
    """Hold Arrow's pool, which knows nothing of a container's quota, to `threads` for a while."""
    before = pa.cpu_count()
    pa.set_cpu_count(threads)
    try:
        yield
    finally:
        pa.set_cpu_count(before)


def read_clean_csv(
    path: Path, dialect: Dialect, cells: Sequence[Column], numbers: Sequence[Column], threads: int
) -> tuple[list[Cells], Array] | None:
    """The text of `cells` and the values of `numbers`, or None if any row is neither plainly right nor blank."""
    numeric = [str(column.position) for column in numbers]
    for dtype in [pa.float64()] if dialect.fractional else [pa.uint8(), pa.float64()]:
        types = dict.fromkeys(map(str, range(dialect.width)), pa.string()) | dict.fromkeys(numeric, dtype)
        try:
            table = _parse(path, dialect, types, threads)
            break
        except pa.ArrowInvalid:
            continue
    else:
        return None
    wanted = table.select(numeric)
    blanks = {column.null_count for column in wanted.columns}
    if blanks != {0}:
        filled, table = _filled(table), table.filter(table[numeric[0]].is_valid())
        if len(blanks) > 1 or filled != _filled(table):
            return None
        wanted = table.select(numeric)
    texts = {name: table[name].to_pylist() for name, kind in types.items() if kind is not dtype}
    # A stray quote can swallow rows into any text column, so all of them are searched for line breaks.
    if any(mark in "".join(filter(None, text)) for text in texts.values() for mark in '"\r\n\0'):
        return None
    values = side_by_side(wanted, threads)
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        return None
    return [[(cell or "").strip() for cell in texts[str(column.position)]] for column in cells], values


def _filled(table: pa.Table) -> int:
    return sum(len(column) - column.null_count for column in table.columns)


def _parse(path: Path, dialect: Dialect, types: dict[str, pa.DataType], threads: int) -> pa.Table:
    def blank(row: csv.InvalidRow) -> str:
        return "error" if row.text.replace(dialect.delimiter, "").strip() else "skip"

    block = min(max(_BLOCK_BYTES, 4 * dialect.width * _FEWEST_ROWS_A_BLOCK), 1 << 30)
    with arrow_threads(threads), pa.input_stream(path) as stream:
        return csv.read_csv(
            stream,
            csv.ReadOptions(
                use_threads=threads > 1, block_size=block, skip_rows=dialect.skipped, column_names=[*types]
            ),
            csv.ParseOptions(delimiter=dialect.delimiter, invalid_row_handler=blank),
            csv.ConvertOptions(
                column_types=types, null_values=[""], strings_can_be_null=True, decimal_point=dialect.decimal
            ),
        )


def side_by_side(table: pa.Table, threads: int) -> Array:
    """Columns of numbers without nulls, as one (n, columns) array."""
    batches = [batch for batch in table.to_batches(_ROWS_A_PART) if len(batch)]
    starts, kinds = np.cumsum([0, *map(len, batches)]), set(table.schema.types)
    # Arrow's own `to_pandas_dtype` needs pandas.
    dtype = np.result_type(*(str(kind).replace("halffloat", "half").replace("float", "single") for kind in kinds))
    values = np.empty((len(table), table.num_columns), dtype)

    def work(part: slice) -> None:
        values[starts[part.start] : starts[part.stop]] = batches[part.start].to_tensor(row_major=False).to_numpy()

    run_parts(work, len(batches), 1, threads)
    return values
