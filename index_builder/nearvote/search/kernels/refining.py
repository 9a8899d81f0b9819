"""Deciding a query's candidates: through the finer levels, and then by exact distance, best first."""

from typing import NamedTuple

import numpy as np

from nearvote.contract import Array
from nearvote.runtime import simd
from nearvote.runtime.jit import inlined, subroutine, whole
from nearvote.search.kernels import bounds
from nearvote.search.kernels.bounds import Allowed, Quantised, Tables
from nearvote.search.kernels.distance import Formula, distance_sum, finished, inverse_length, span
from nearvote.search.kernels.nearest import LINE, Nearest, offer, prefetch_row
from nearvote.search.kernels.projection import FLOAT32_SLACK

BUCKETS = 64
_AHEAD = 32 * LINE  # bytes that prefetching keeps in flight
_WAVE, _WAVE_PER_NEIGHBOUR = 16, 3  # candidates that are decided first, while nothing prunes yet


class Scratch(NamedTuple):
    """A traversal's working memory."""

    items: Array  # int32, (queries + 1, room): each query's candidate rows; the last row lists cells
    scores: Array  # float32, likewise: their bounds
    counts: Array  # int64, (queries,): of candidates
    reaches: Array  # float32, (queries,): the k-th best distance, in the bounds' units and rounded up
    spare_items: Array  # int32
    spare_scores: Array  # float32
    sums: Array  # int32, (TILE, any)


class Job(NamedTuple):
    """Everything that one traversal reads and writes."""

    formula: Formula
    tables: Tables
    allowed: Allowed
    inverse_radius: float
    references: Array
    queries: Array
    efforts: Array  # float32, for the query in hand: the cells', then each level's
    nearest: Nearest
    quantised: Quantised
    scratch: Scratch


@subroutine
def settle(job: Job, query: int) -> None:
    """Decide all of the query's candidates, and empty its list."""
    simd.never_inline()
    scratch = job.scratch
    rows, scores, start, end = scratch.items[query], scratch.scores[query], 0, scratch.counts[query]
    wave = end
    if scratch.reaches[query] == np.inf:
        sort_roughly(scratch, rows, scores, end)
        wave = _WAVE + _WAVE_PER_NEIGHBOUR * job.nearest.ids.shape[1]
    while start < end:
        stop, count = min(start + wave, end), whole(0)
        limit = scratch.reaches[query] * job.efforts[1]
        for place in range(start, stop):
            rows[count], scores[count] = rows[place], scores[place]
            count += not scores[count] > limit
        for level in range(1, len(job.efforts) - 1):
            count = _sift(job, query, level, rows, scores, count)
        sort_roughly(scratch, rows, scores, count)
        _measure(job, query, rows, scores, count)
        start, wave = stop, end
    scratch.counts[query] = 0


@inlined
def _sift(job: Job, query: int, level: int, rows: Array, scores: Array, count: int) -> int:
    """Keep the candidates that pass one level, with their new bounds, and return how many there are."""
    tables, limit, kept = job.tables, job.scratch.reaches[query] * job.efforts[1 + level], 0
    offset, size = tables.starts[level] - tables.starts[1], tables.starts[level + 1] - tables.starts[level]
    ahead = _AHEAD // size + 1
    for place in range(-ahead, count):
        if place + ahead < count:
            prefetch_row(tables.records, rows[place + ahead], offset, size)
        if place >= 0:
            row = whole(rows[place])
            bound = bounds.record_bound(job.formula.metric, tables, row, level, job.quantised, query)
            rows[kept], scores[kept] = row, bound
            kept += not bound > limit
    return kept


@inlined
def _measure(job: Job, query: int, rows: Array, scores: Array, count: int) -> None:
    formula, reaches, effort = job.formula, job.scratch.reaches, job.efforts[-1]
    size = min(job.references.shape[1], _AHEAD)
    ahead, inverse = _AHEAD // max(size, LINE), inverse_length(formula, job.queries, query) if count else 0.0
    for place in range(-ahead, count):
        if place + ahead < count and not scores[place + ahead] > reaches[query] * effort:
            prefetch_row(job.references, rows[place + ahead], 0, size)
            if len(job.nearest.id_of):
                simd.prefetch(job.nearest.id_of, 8 * rows[place + ahead])
        if place >= 0 and not scores[place] > reaches[query] * effort:
            row = whole(rows[place])
            offer(
                job.nearest,
                query,
                row,
                finished(formula, distance_sum(formula, job.queries, query, inverse, job.references, row)),
            )
            update_reach(job, query)


@inlined
def update_reach(job: Job, query: int) -> None:
    """Bring the query's reach in line with its k-th best."""
    kth_best = job.nearest.distances[query, 0]
    job.scratch.reaches[query] = span(job.formula, kth_best) * job.inverse_radius * (1 + FLOAT32_SLACK)


@subroutine
def sort_roughly(scratch: Scratch, items: Array, scores: Array, count: int) -> None:
    """Order the first `count` entries by a counting sort of their scores. Only speed depends on the order."""
    simd.never_inline()
    spare, low, high = scratch.spare_items, np.float32(np.inf), np.float32(-np.inf)
    for place in range(count):
        low, high = min(low, scores[place]), max(high, scores[place])
    used = min(count, BUCKETS)
    scale = np.float32(used - 1) / (high - low)
    if not 0 < scale < np.inf:
        return
    for bucket in range(used):
        spare[bucket] = 0
    for place in range(count):
        spare[np.uint32(np.int32((scores[place] - low) * scale))] += 1
        spare[BUCKETS + place], scratch.spare_scores[place] = items[place], scores[place]
    filled = 0
    for bucket in range(used):
        spare[bucket], filled = filled, filled + spare[bucket]
    for place in range(count):
        score = scratch.spare_scores[place]
        slot = np.uint32(np.int32((score - low) * scale))
        target = np.uint32(spare[slot])
        items[target], scores[target] = spare[BUCKETS + place], score
        spare[slot] += 1
