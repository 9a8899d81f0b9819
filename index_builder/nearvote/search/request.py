"""One search, from the caller's queries to the arrays that a kernel fills."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from nearvote.contract import Array
from nearvote.runtime import run_parts
from nearvote.search.mask import Mask
from nearvote.search.results import Found
from nearvote.search.space import Space

_LEAST_PART, _PART = 8, 128  # queries that a thread takes at a time; fewer would not repay waking it


class Queries:
    """(n, d) vectors that several searchers of one space answer in turn. They are checked and projected only once."""

    __slots__ = ("projected", "values")

    def __init__(self, vectors: Array, space: Space) -> None:
        self.values = space.values(vectors)
        self.projected: dict[bytes, tuple[Array, Array]] = {}  # coordinates and slack, by the projection's digest

    def __len__(self) -> int:
        return len(self.values)


class Request(NamedTuple):
    """A checked search."""

    values: Array  # of the queries
    k: int
    threads: int
    ladder: Array | None = None  # of efforts, as `calibration.ladder` makes it. None is exact.
    allowed: Mask | None = None
    best: Found | None = None
    projected: dict[bytes, tuple[Array, Array]] | None = None  # see `Queries`
    skip_copies: bool = False  # leave out the references that equal the query

    def part(self, chosen: Array | slice) -> "Request":
        """The same for some of the queries."""
        best = self.best and Found(self.best.ids[chosen], self.best.distances[chosen])
        return self._replace(values=self.values[chosen], best=best, projected=None)

    def run(self, kernel: Callable[..., object], shared: tuple[object, ...], by_query: tuple[Array, ...]) -> Found:
        """Call `kernel(*shared, *by_query, ids, distances, resume, skip_copies)` on parts of the queries."""
        values, k, threads, _, _, best, _, skip_copies = self
        count, resume = len(values), best is not None
        if best is None:
            ids, distances = np.empty((count, k), np.int64), np.empty((count, k))
        else:
            ids, distances = np.array(best.ids, np.int64, order="C"), np.array(best.distances, float, order="C")
        if count <= _LEAST_PART:
            kernel(*shared, *by_query, ids, distances, resume, skip_copies)
        else:
            arrays, size = (*by_query, ids, distances), min(_PART, max(_LEAST_PART, -(-count // threads)))
            _run_parts(kernel, shared, arrays, (resume, skip_copies), size, threads)
        return tuple.__new__(Found, (ids, distances))  # a named tuple's own constructor is a Python call


def _run_parts(
    kernel: Callable[..., object],
    shared: tuple[object, ...],
    arrays: tuple[Array, ...],
    flags: tuple[bool, ...],
    size: int,
    threads: int,
) -> None:
    run_parts(lambda part: kernel(*shared, *(array[part] for array in arrays), *flags), len(arrays[-1]), size, threads)
