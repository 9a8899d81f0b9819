"""What searchers return and store."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from nearvote.contract import Array


class Found(NamedTuple):
    """Each query's neighbours, ordered by distance and then by id: int64 and float64, both (n, k)."""

    ids: Array
    distances: Array


class Stored(NamedTuple):
    """An object's state: JSON settings, and arrays by name. A name that ends in `.faiss` holds that file's bytes."""

    settings: dict[str, Any]
    arrays: dict[str, Array]


def merge(parts: Sequence[Found], k: int) -> Found:
    """The k nearest among the answers that several shards gave to the same queries."""
    ids = np.concatenate([part.ids for part in parts], axis=1)
    distances = np.concatenate([part.distances for part in parts], axis=1)
    order = np.lexsort((ids, distances))[:, :k]
    return Found(np.take_along_axis(ids, order, axis=1), np.take_along_axis(distances, order, axis=1))
