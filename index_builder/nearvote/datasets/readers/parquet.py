"""Parquet: pictures as Hugging Face exports them, a column of embeddings, columns of pixels, or picture paths."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from nearvote.datasets.naming import by_split, foremost
from nearvote.datasets.source import Listing, Source
from nearvote.datasets.tables.opening import Table
from nearvote.datasets.tables.splitting import TableOpener

# train-00000-of-00002-5f3a.parquet from Hugging Face, and 0000.parquet or part-0-abc.parquet from others.
_SHARD = re.compile(r"-\d+-of-(\d+)(-[0-9a-f]+)?(?=\.)|^(part[-.])?\d[-0-9a-fc]*(?=\.)")

_log = logging.getLogger("nearvote")


def find(listing: Listing) -> Iterator[Source]:
    """Files that differ only in their shard numbers are one split."""
    shards: defaultdict[Path, list[Path]] = defaultdict(list)
    for file in listing.files:
        if file.suffix.lower() in (".parquet", ".pq"):
            shards[Path(_SHARD.sub("_", file.name))].append(file)
    for names in by_split(shards):
        splits = {split: TableOpener(partial(_table, shards[name], listing.path)) for split, name in names.items()}
        yield Source(shards[foremost(names)][0], dict(splits))


def _table(files: list[Path], asked_for: Path) -> Table:
    from nearvote.datasets.tables.shards import Shards  # loads pyarrow

    if (shard := _SHARD.search(files[0].name)) and shard[1] and int(shard[1]) != len(files):
        _log.warning("Reading %d of the %d shards of this split, from %s.", len(files), int(shard[1]), asked_for)
    return Shards(sorted(files, key=lambda file: (len(file.name), file.name)))
