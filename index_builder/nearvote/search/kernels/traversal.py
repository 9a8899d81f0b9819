"""The sieve's one traversal, for every metric and type of data, exact or not.

A query reads its nearest cells, which gives a first k-th best distance. It then reads the other cells that may hold
anything nearer, roughly nearest first. Reading a cell keeps as *candidates* the references whose first-level bound is
within the k-th best. Candidates pass through the finer levels, and those left are measured exactly, best first.

Approximate search differs only in its efforts. A level's effort, 1 when exact, multiplies the k-th best that its bound
is held against. The cells' effort, infinite when exact, passes over cells much further off than the nearest one.
"""

import math
from typing import NamedTuple

import numpy as np

from nearvote.contract import Array
from nearvote.runtime.jit import inlined, kernel, subroutine
from nearvote.search.kernels import bounds, simd
from nearvote.search.kernels.bounds import BLOCK, Probe, Tables, floats
from nearvote.search.kernels.distance import Key, distance, inverse_length, span
from nearvote.search.kernels.nearest import Nearest, clear, finish, offer
from nearvote.search.kernels.projection import FLOAT32_SLACK

_LINE = 64  # bytes in a cache line
_LINES_AHEAD = 32  # that prefetching keeps in flight
_BUCKETS = 64
_SEED, _SEED_PER_NEIGHBOUR = 192, 6  # references read before there is any k-th best
_WAVE, _WAVE_PER_NEIGHBOUR = 16, 3  # of those, the best that are refined first
_BATCH = 192  # candidates gathered before they are refined


class _Job(NamedTuple):
    """What stays the same from query to query."""

    key: Key
    tables: Tables
    zoom: float
    references: Array
    queries: Array
    efforts: Array  # float32: the cells', then each level's
    nearest: Nearest
    probe: Probe


class _List(NamedTuple):
    """Rows or cells with a score each, and the room to sort them."""

    items: Array  # int32
    scores: Array  # float32
    spare_items: Array
    spare_scores: Array
    buckets: Array  # int32


@kernel
def traverse(
    key: Key,
    tables: Tables,
    zoom: float,
    references: Array,
    queries: Array,
    coordinates: Array,
    slack: Array,
    efforts: Array,
    nearest: Nearest,
) -> None:
    """Search for raw `queries`, given the `coordinates` and `slack` that `project` made of them."""
    levels, padded_cells = len(tables.starts) - 1, BLOCK * len(tables.centres)
    probe = Probe(np.empty(coordinates.shape[1], np.int16), np.empty((levels, 4)))
    job = _Job(key, tables, zoom, references, queries, efforts, nearest, probe)
    room = 4 * (_SEED + _SEED_PER_NEIGHBOUR * nearest.rows.shape[1])
    size = max(room, padded_cells)
    spare_items, spare_scores, buckets = (
        np.empty(size, np.int32),
        np.empty(size, np.float32),
        np.empty(size + _BUCKETS, np.int32),
    )
    candidates = _List(np.empty(room, np.int32), np.empty(room, np.float32), spare_items, spare_scores, buckets)
    cells = _List(
        np.empty(padded_cells, np.int32), np.empty(padded_cells, np.float32), spare_items, spare_scores, buckets
    )
    distances, boxes = np.empty(padded_cells, np.float32), np.empty(padded_cells, np.float32)
    for query in range(len(queries)):
        bounds.prepare(key.metric, tables, coordinates, query, slack[query], levels, probe)
        bounds.centre_distances(key.metric, tables, probe, distances)
        if efforts[0] == np.inf:
            bounds.box_bounds(key.metric, tables, coordinates, query, slack[query], boxes)
        clear(nearest, query)
        _search(job, query, distances, boxes, cells, candidates)
        finish(nearest, query)


@subroutine
def _search(job: _Job, query: int, distances: Array, boxes: Array, cells: _List, candidates: _List) -> None:
    starts, exact = job.tables.cell_starts, job.efforts[0] == np.inf
    cell = bounds.least(distances)
    floor, count, read = distances[cell] ** 2, np.int64(0), 0
    while distances[cell] < np.inf and read < _SEED + _SEED_PER_NEIGHBOUR * job.nearest.rows.shape[1]:
        count = _read_cell(job, query, cell, candidates, count)
        read += starts[cell + 1] - starts[cell]
        distances[cell] = np.inf
        cell = bounds.least(distances)
    count = _settle(job, query, candidates, count)

    # A cell is wanted while its score is within the limit: its box's bound, or else its centre's distance.
    scores, wanted = boxes if exact else distances, 0
    limit = floats(_cell_limit(job, query, floor))
    for first in range(0, len(distances), BLOCK):
        mask = simd.not_above(simd.load(scores, 4 * first, np.float32, BLOCK), limit)
        mask &= simd.not_above(simd.load(distances, 4 * first, np.float32, BLOCK), floats(3e38))  # unread
        while mask:
            cell = first + simd.lowest_bit(mask)
            cells.items[wanted], cells.scores[wanted] = cell, distances[cell]
            wanted += 1
            mask &= mask - 1
    _sort_roughly(cells, wanted)
    for place in range(wanted):
        cell = cells.items[place]
        if not scores[cell] > _cell_limit(job, query, floor):
            count = _read_cell(job, query, cell, candidates, count)
            if count >= _BATCH:
                count = _settle(job, query, candidates, count)
    _settle(job, query, candidates, count)


@inlined
def _reach(job: _Job, query: int) -> float:
    """The k-th best distance in the bounds' units, rounded up."""
    return span(job.key, job.nearest.distances[query, 0]) * job.zoom * (1 + FLOAT32_SLACK)


@inlined
def _cell_limit(job: _Job, query: int, floor: float) -> float:
    reach = _reach(job, query)
    return reach if job.efforts[0] == np.inf else math.sqrt(floor + job.efforts[0] * reach**2)


@inlined
def _read_cell(job: _Job, query: int, cell: int, candidates: _List, count: int) -> int:
    """Append the cell's candidates to the `count` there are, and return the new count."""
    tables = job.tables
    start, end = tables.cell_starts[cell], tables.cell_starts[cell + 1]
    limit = floats(_reach(job, query) * job.efforts[1])
    for first in range(start - start % BLOCK, end, BLOCK):
        lower = bounds.block_bounds(job.key.metric, tables.blocks, first // BLOCK, tables.first_width, job.probe)
        mask = simd.not_above(lower, limit)
        if mask:
            mask &= (1 << min(end - first, BLOCK)) - (1 << max(start - first, 0))
            simd.store(candidates.spare_scores, 0, lower)
            while mask:
                lane = simd.lowest_bit(mask)
                candidates.items[np.uint32(count)] = tables.rows[np.uint32(first + lane)]
                candidates.scores[np.uint32(count)] = candidates.spare_scores[np.uint32(lane)]
                count += 1
                mask &= mask - 1
            if count + BLOCK > len(candidates.items):
                count = _settle(job, query, candidates, count)
                limit = floats(_reach(job, query) * job.efforts[1])
    return count


@subroutine
def _settle(job: _Job, query: int, candidates: _List, count: int) -> int:
    """Decide all the candidates, and return the count that is left: 0."""
    start = np.int64(0)
    if job.nearest.distances[query, 0] == np.inf:  # nothing prunes yet, so begin with the most promising few
        _sort_roughly(candidates, count)
        start = min(count, _WAVE + _WAVE_PER_NEIGHBOUR * job.nearest.rows.shape[1])
        _refine(job, query, candidates, np.int64(0), start)
    _refine(job, query, candidates, start, count)
    return 0


@subroutine
def _refine(job: _Job, query: int, candidates: _List, start: int, end: int) -> None:
    """Pass those candidates through the finer levels, and measure the rest. Overwrites the list before `end`."""
    tables, rows, scores = job.tables, candidates.items, candidates.scores
    levels, reach, count = len(tables.starts) - 1, _reach(job, query), 0
    for place in range(start, end):
        rows[np.uint32(count)], scores[np.uint32(count)] = rows[np.uint32(place)], scores[np.uint32(place)]
        count += not scores[np.uint32(place)] > reach * job.efforts[1]

    for level in range(1, levels):
        offset, size = tables.starts[level] - tables.starts[1], tables.starts[level + 1] - tables.starts[level]
        ahead, limit, kept = _LINES_AHEAD * _LINE // size + 1, reach * job.efforts[1 + level], 0
        for place in range(-ahead, count):
            if place + ahead < count:
                _prefetch(tables.records, rows[np.uint32(place + ahead)], offset, size)
            if place >= 0:
                row = rows[np.uint32(place)]
                bound = bounds.record_bound(job.key.metric, tables, row, level, job.probe)
                rows[np.uint32(kept)], scores[np.uint32(kept)] = row, bound
                kept += not bound > limit
        count = kept

    if count:
        _sort_roughly(candidates, count)
        size, effort = min(job.references.shape[1], _LINES_AHEAD * _LINE), job.efforts[levels]
        ahead, inverse = _LINES_AHEAD * _LINE // max(size, _LINE), inverse_length(job.key, job.queries, query)
        for place in range(-ahead, count):
            if place + ahead < count and not scores[np.uint32(place + ahead)] > reach * effort:
                _prefetch(job.references, rows[np.uint32(place + ahead)], 0, size)
            if place >= 0 and not scores[np.uint32(place)] > reach * effort:
                row = np.int64(rows[np.uint32(place)])
                offer(job.nearest, query, row, distance(job.key, job.queries, query, inverse, job.references, row))
                reach = _reach(job, query)


@inlined
def _prefetch(table: Array, row: int, offset: int, size: int) -> None:
    start = row * table.shape[1] + offset
    for at in range(start - start % _LINE, start + size, _LINE):
        simd.prefetch(table, at)


@subroutine
def _sort_roughly(entries: _List, count: int) -> None:
    """Order the first `count` entries by a counting sort of their scores. Only speed depends on the order."""
    items, scores, buckets = entries.items, entries.scores, entries.buckets
    low, high = np.float32(np.inf), np.float32(-np.inf)
    for place in range(count):
        low, high = min(low, scores[place]), max(high, scores[place])
    used = min(count, _BUCKETS)
    scale = np.float32(used - 1) / (high - low)
    if not 0 < scale < np.inf:
        return
    for bucket in range(used):
        buckets[bucket] = 0
    for place in range(count):
        bucket = np.uint32(np.int32((scores[place] - low) * scale))
        buckets[np.uint32(_BUCKETS + place)] = bucket
        buckets[bucket] += 1
        entries.spare_items[place], entries.spare_scores[place] = items[place], scores[place]
    filled = 0
    for bucket in range(used):
        buckets[bucket], filled = filled, filled + buckets[bucket]
    for place in range(count):
        bucket = np.uint32(buckets[np.uint32(_BUCKETS + place)])
        target = np.uint32(buckets[bucket])
        items[target], scores[target] = entries.spare_items[place], entries.spare_scores[place]
        buckets[bucket] += 1
