"""Which files are tables, and which of them are the splits of one."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from nearvote.datasets.naming import by_split
from nearvote.datasets.readers.delimited import Delimited
from nearvote.datasets.readers.records import Records
from nearvote.datasets.source import Options
from nearvote.datasets.tables.table import Table

_PARQUET, _JSON = (".parquet", ".pq"), (".json", ".jsonl", ".ndjson")
SURE = (".csv", ".tsv", ".tab", *_PARQUET)
POSSIBLE = (*SURE, *_JSON, ".txt", ".lst", ".list")
"""Files with the further suffixes are more often notes or settings."""

# train-00000-of-00002-5f3a.parquet from Hugging Face, and 0000.parquet or part-0-abc.parquet from others.
_SHARD = re.compile(r"-\d+-of-\d+(-[0-9a-f]+)?(?=\.)|^(part[-.])?\d[-0-9a-fc]*(?=\.)")


def suffix(file: Path) -> str:
    """In lower case, and from before `.gz`."""
    return "." + file.name.lower().removesuffix(".gz").rpartition(".")[2]


def tables(files: Iterable[Path], options: Options) -> list[dict[str, Table]]:
    """The tables of one folder, as sets of splits. Parquet files that differ only in their shard numbers are one."""
    shards: defaultdict[Path, list[Path]] = defaultdict(list)
    for file in files:
        shards[Path(_SHARD.sub("_", file.name)) if suffix(file) in _PARQUET else file].append(file)
    return [{split: _table(shards[name], options) for split, name in names.items()} for names in by_split(shards)]


def _table(files: list[Path], options: Options) -> Table:
    if suffix(files[0]) in _PARQUET:
        from nearvote.datasets.readers.parquet import Parquet  # loads pyarrow

        return Parquet(sorted(files, key=lambda file: (len(file.name), file.name)), options)
    return (Records if suffix(files[0]) in _JSON else Delimited)(files, options)
