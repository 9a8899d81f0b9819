"""Keeping each query's k nearest, by (distance, id).

A query's rows of the result arrays are a max-heap while it is searched, so `distances[query, 0]` is the k-th best.
"""

from typing import Any, NamedTuple

import numpy as np

from nearvote.contract import Array
from nearvote.runtime import simd
from nearvote.runtime.jit import inlined, kernel, subroutine, whole
from nearvote.search.kernels import screening
from nearvote.search.kernels.distance import Formula, distance_sum, finished, greatest_sum, inverse_length

MISSING = -1  # the id, at distance infinity, that fills a result with fewer than k neighbours
LINE = 64  # bytes in a cache line
RUN = 64  # references whose verdicts make one word of bits
_TILE = 16  # queries that share one read of a piece of a run
_PIECE_BYTES = 16_384  # which stays in the nearest cache


class Nearest(NamedTuple):
    """The arrays that a search fills, both (queries, k), and what it fills them from."""

    ids: Array
    distances: Array
    resume: bool  # whether they hold an earlier result, which the search goes on from
    skip_copies: bool  # whether references at distance 0 are left out
    id_of: Array  # by row; empty if the ids are the rows


@subroutine
def begin(nearest: Nearest, query: int) -> None:
    """Start a query's heap. An earlier result, reversed, is one already."""
    ids, distances, k = nearest.ids, nearest.distances, nearest.ids.shape[1]
    if nearest.resume:
        for low in range(k // 2):
            high = k - 1 - low
            ids[query, low], ids[query, high] = ids[query, high], ids[query, low]
            distances[query, low], distances[query, high] = distances[query, high], distances[query, low]
    else:
        for place in range(k):
            ids[query, place], distances[query, place] = MISSING, np.inf


@inlined
def offer(nearest: Nearest, query: int, row: int, exact: float) -> None:
    """Keep the reference if it comes before the k-th best."""
    kth_best = nearest.distances[query, 0]
    if exact <= kth_best and (exact > 0 or not nearest.skip_copies):
        offered = nearest.id_of[row] if len(nearest.id_of) else row
        if _before(exact, offered, kth_best, nearest.ids[query, 0]):
            _replace_top(nearest.ids, nearest.distances, query, nearest.ids.shape[1], offered, exact)


@inlined
def first_bits(count: int) -> int:
    """A word whose lowest `count` bits are set, or all of them."""
    return -1 if count >= RUN else (1 << count) - 1


@inlined
def prefetch_row(table: Array, row: int, offset: int, size: int) -> None:
    """Start to fetch `size` bytes of a row of bytes."""
    start = row * table.shape[1] + offset
    for at in range(start & -LINE, start + size, LINE):
        simd.prefetch(table, at)


@subroutine
def finish(nearest: Nearest, query: int) -> None:
    """Sort a query's heap, nearest first."""
    ids, distances = nearest.ids, nearest.distances
    for size in range(ids.shape[1] - 1, 0, -1):
        item, exact = ids[query, size], distances[query, size]
        ids[query, size], distances[query, size] = ids[query, 0], distances[query, 0]
        _replace_top(ids, distances, query, size, item, exact)


@inlined
def _before(exact: float, item: int, other_exact: float, other_item: int) -> bool:
    return (exact < other_exact) | ((exact == other_exact) & (item < other_item))


@subroutine
def _replace_top(ids: Array, distances: Array, query: int, size: int, item: int, exact: float) -> None:
    simd.never_inline()
    place = 0
    while 2 * place + 1 < size:
        child = 2 * place + 1
        if child + 1 < size:
            child += _before(
                distances[query, child], ids[query, child], distances[query, child + 1], ids[query, child + 1]
            )
        if not _before(exact, item, distances[query, child], ids[query, child]):
            break
        ids[query, place], distances[query, place] = ids[query, child], distances[query, child]
        place = child
    ids[query, place], distances[query, place] = item, exact


@kernel
def scan(
    fields: tuple[Any, ...],
    references: Array,
    id_of: Array,
    allowed: Array,
    stream: bool,
    queries: Array,
    ids: Array,
    distances: Array,
    resume: bool,
    skip_copies: bool,
) -> None:
    """Offer every reference whose bit is set in `allowed`, or all if that is empty.

    With `stream`, the others are read too: gaps defeat the processor's prefetching. `fields` are those of a `Formula`,
    since numba takes longer to recognise a named tuple than to measure a few references.
    """
    formula = Formula(*fields)
    nearest, inverses = Nearest(ids, distances, resume, skip_copies, id_of), np.empty(_TILE)
    piece = min(_PIECE_BYTES // references.shape[1] + 1, RUN)
    screened = screening.applies(formula, references, queries)
    padded = formula.width + -formula.width % screening.STEP if screened else 0
    room = np.zeros((1 + min(_TILE, len(queries)), padded), np.float32)
    screen = screening.Screen(room[1:], room[0], screening.round_offset(formula, room[0]) if screened else 0.0)
    for first in range(0, len(queries), _TILE):
        last = min(first + _TILE, len(queries))
        for query in range(first, last):
            begin(nearest, query)
            inverses[query - first] = inverse_length(formula, queries, query)
            if screened:
                screening.hold(formula, screen, query - first, queries, query, inverses[query - first])
        for start in range(0, len(references), RUN):
            present = first_bits(len(references) - start)
            wanted = simd.load_one(allowed, start // 8, np.int64) if len(allowed) else present
            left = present if stream else wanted
            while left:
                chosen = left & first_bits(simd.lowest_bit(left) + piece)
                if not stream:
                    _prefetch_run(references, start, chosen)
                for query in range(first, last):
                    near, member = chosen, query - first
                    if screened:
                        limit = greatest_sum(formula, distances[query, 0])
                        near = wanted & screening.passing(formula, screen, member, references, start, chosen, limit)
                    if near:
                        _offer_run(formula, references, start, near, wanted, queries, query, inverses[member], nearest)
                left ^= chosen
        for query in range(first, last):
            finish(nearest, query)


@inlined
def _prefetch_run(references: Array, start: int, chosen: int) -> None:
    while chosen:
        prefetch_row(references, start + simd.lowest_bit(chosen), whole(0), references.shape[1])
        chosen &= chosen - 1


@subroutine
def _offer_run(
    formula: Formula,
    references: Array,
    start: int,
    chosen: int,
    wanted: int,
    queries: Array,
    query: int,
    inverse: float,
    nearest: Nearest,
) -> None:
    """Measure the `chosen` rows from `start` on, and offer the `wanted`. Most are too far, as their sums show."""
    simd.never_inline()
    limit = greatest_sum(formula, nearest.distances[query, 0])
    while chosen:
        row = start + simd.lowest_bit(chosen)
        summed = distance_sum(formula, queries, query, inverse, references, row)
        if summed <= limit and wanted >> (row - start) & 1:
            offer(nearest, query, row, finished(formula, summed))
            limit = greatest_sum(formula, nearest.distances[query, 0])
        chosen &= chosen - 1


@kernel
def rerank(
    formula: Formula,
    references: Array,
    id_of: Array,
    queries: Array,
    shortlists: Array,
    ids: Array,
    distances: Array,
    resume: bool,
    skip_copies: bool,
) -> None:
    """Measure each query's shortlist of rows, (queries, any number). Negative ones are passed over."""
    nearest = Nearest(ids, distances, resume, skip_copies, id_of)
    for query in range(len(queries)):
        begin(nearest, query)
        inverse = inverse_length(formula, queries, query)
        for place in range(shortlists.shape[1]):
            row = shortlists[query, place]
            if row >= 0:
                _offer_run(formula, references, row, whole(1), whole(1), queries, query, inverse, nearest)
        finish(nearest, query)
