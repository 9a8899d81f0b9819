"""Keeping each query's k nearest, by (distance, row).

A query's rows of the result arrays are a max-heap while it is searched, so `distances[query, 0]` is the k-th best.
"""

from typing import NamedTuple

import numpy as np

from nearvote.contract import Array
from nearvote.runtime.jit import inlined, kernel, subroutine
from nearvote.search.kernels import simd
from nearvote.search.kernels.distance import Key, distance_sum, finished, greatest_sum, inverse_length

MISSING = -1  # the row, at distance infinity, that fills a result with fewer than k neighbours
_TILE = 16  # queries that share one read of a run of references
_RUN_BYTES = 16_384  # which stays in the nearest cache


class Nearest(NamedTuple):
    """The arrays that a search fills, both (queries, k), and the distance that a neighbour must exceed."""

    rows: Array
    distances: Array
    beyond: float  # -1 takes every reference; 0 leaves out those equal to the query


@inlined
def clear(nearest: Nearest, query: int) -> None:
    """Start a query's heap."""
    for place in range(nearest.rows.shape[1]):
        nearest.rows[query, place], nearest.distances[query, place] = MISSING, np.inf


@inlined
def offer(nearest: Nearest, query: int, row: int, exact: float) -> None:
    """Keep the reference if it comes before the k-th best."""
    if _before(exact, row, nearest.distances[query, 0], nearest.rows[query, 0]) and exact > nearest.beyond:
        _replace_top(nearest.rows, nearest.distances, query, nearest.rows.shape[1], row, exact)


@subroutine
def finish(nearest: Nearest, query: int) -> None:
    """Sort a query's heap, nearest first."""
    rows, distances = nearest.rows, nearest.distances
    for size in range(rows.shape[1] - 1, 0, -1):
        row, exact = rows[query, size], distances[query, size]
        rows[query, size], distances[query, size] = rows[query, 0], distances[query, 0]
        _replace_top(rows, distances, query, size, row, exact)


@inlined
def _before(exact: float, row: int, other_exact: float, other_row: int) -> bool:
    return (exact < other_exact) | ((exact == other_exact) & (row < other_row))


@subroutine
def _replace_top(rows: Array, distances: Array, query: int, size: int, row: int, exact: float) -> None:
    simd.never_inline()
    place = 0
    while 2 * place + 1 < size:
        child = 2 * place + 1
        if child + 1 < size:
            child += _before(
                distances[query, child], rows[query, child], distances[query, child + 1], rows[query, child + 1]
            )
        if not _before(exact, row, distances[query, child], rows[query, child]):
            break
        rows[query, place], distances[query, place] = rows[query, child], distances[query, child]
        place = child
    rows[query, place], distances[query, place] = row, exact


@kernel
def scan(key: Key, references: Array, queries: Array, rows: Array, distances: Array, beyond: float) -> None:
    """Measure every reference. The last three arguments make a `Nearest`."""
    nearest = Nearest(rows, distances, beyond)
    inverses, run = np.empty(_TILE), _RUN_BYTES // references.shape[1] + 1
    for first in range(0, len(queries), _TILE):
        last = min(first + _TILE, len(queries))
        for query in range(first, last):
            clear(nearest, query)
            inverses[query - first] = inverse_length(key, queries, query)
        for start in range(0, len(references), run):
            for query in range(first, last):
                _offer_run(
                    key,
                    references,
                    start,
                    min(start + run, len(references)),
                    queries,
                    query,
                    inverses[query - first],
                    nearest,
                )
        for query in range(first, last):
            finish(nearest, query)


@subroutine
def _offer_run(
    key: Key, references: Array, start: int, end: int, queries: Array, query: int, inverse: float, nearest: Nearest
) -> None:
    """Most references are too far, which their sums show before any root is taken."""
    simd.never_inline()
    limit = greatest_sum(key, nearest.distances[query, 0])
    for row in range(start, end):
        summed = distance_sum(key, queries, query, inverse, references, row)
        if summed <= limit:
            offer(nearest, query, row, finished(key, summed))
            limit = greatest_sum(key, nearest.distances[query, 0])


@kernel
def rerank(key: Key, references: Array, queries: Array, proposed: Array, rows: Array, distances: Array) -> None:
    """Measure the rows proposed for each query, (queries, any number). Negative ones are passed over."""
    nearest = Nearest(rows, distances, -1.0)
    for query in range(len(queries)):
        clear(nearest, query)
        inverse = inverse_length(key, queries, query)
        for place in range(proposed.shape[1]):
            row = proposed[query, place]
            if row >= 0:
                _offer_run(key, references, row, row + 1, queries, query, inverse, nearest)
        finish(nearest, query)
