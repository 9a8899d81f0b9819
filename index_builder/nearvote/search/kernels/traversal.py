"""The sieve's one traversal, for every metric and type of data, exact or not.

1. Each query reads its nearest cells, nearest first, which brings its k-th best distance close to the final one.
2. For an exact answer, a sweep over all other cells follows. While a cell is in the cache it is read for every query
   that its box does not rule out.

Reading a cell keeps as *candidates* the references whose first-level bound is within the k-th best; `refine` decides
them. Approximate search is step 1 alone, and is set by its efforts: the cells' effort, infinite when exact, says how
much further off than the nearest a cell may be, and a level's effort, 1 when exact, multiplies the k-th best.
It also turns the L2 bounds into estimates: see `bounds.locate`.
"""

import math
from typing import Any

import numpy as np

from nearvote.contract import Array
from nearvote.runtime.jit import inlined, kernel, subroutine, whole
from nearvote.search.kernels import bounds, simd
from nearvote.search.kernels.bounds import floats
from nearvote.search.kernels.distance import L1
from nearvote.search.kernels.nearest import Nearest, clear, finish
from nearvote.search.kernels.projection import project
from nearvote.search.kernels.refining import BUCKETS, Job, Scratch, prefetch_row, settle, sort_roughly
from nearvote.search.kernels.tiles import BLOCK, TILE, Offsets

_RUN = 64  # references whose verdicts make one bit mask
_SEED, _SEED_PER_NEIGHBOUR = 192, 6  # references read before there is any k-th best
_BATCH = 192  # candidates gathered before they are decided
_MOST_CANDIDATES = 4096
_NEAR_EFFORT, _NEAR_SHARE = 0.5, 48  # before a sweep, step 1 has this effort, and reads at most one cell in this many


@kernel
def traverse(sieve: Any, queries: Array, efforts: Array, rows: Array, found: Array, beyond: float) -> None:
    """Search a `Bundle` for raw `queries`. The last three arguments make a `Nearest`."""
    key, projection, tables, nearest = sieve.key, sieve.projection, sieve.tables, Nearest(rows, found, beyond)
    coordinates, slack = np.zeros((len(queries), tables.starts[-1]), np.float32), np.empty(len(queries))
    project(key, projection, queries, coordinates, slack)
    count, cells, exact = len(queries), BLOCK * len(tables.centres), efforts[0] == np.inf
    seed = _SEED + _SEED_PER_NEIGHBOUR * nearest.rows.shape[1]
    room = min(3 * seed, _MOST_CANDIDATES)
    spare = max(room, cells)
    probes = bounds.new_probes(tables, count)
    scratch = Scratch(
        np.empty((count + 1, spare), np.int32),
        np.empty((count + 1, spare), np.float32),
        np.empty(count, np.int64),
        np.empty(count, np.float32),
        np.empty(2 * spare + BUCKETS, np.int32),
        np.empty(spare, np.float32),
        np.empty((TILE, _RUN), np.int32),
    )
    job = Job(key, tables, projection.zoom, sieve.references, queries, efforts, nearest, probes, scratch)
    distances, boxes = np.empty(cells, np.float32), np.empty((count if exact else 0, cells), np.float32)
    for query in range(count):
        bounds.locate(key.metric, projection, tables, coordinates, slack, query, not exact, probes, distances)
        clear(nearest, query)
        scratch.counts[query], scratch.reaches[query] = 0, np.inf
        _read_near_cells(job, query, seed, distances)
        if exact:
            bounds.box_bounds(key.metric, tables, coordinates, query, slack[query], boxes[query])
            for cell in range(cells):
                boxes[query, cell] = np.nan if distances[cell] == np.inf else boxes[query, cell]
    if exact:
        _sweep(job, boxes, np.empty(count, np.int64))
    for query in range(count):
        finish(nearest, query)


@subroutine
def _read_near_cells(job: Job, query: int, seed: int, distances: Array) -> None:
    """Step 1. It sets the distance of each cell that it reads to infinity."""
    simd.never_inline()
    scratch, readers, one = job.scratch, (query, query, query, query), whole(1)
    cell = bounds.least(distances)
    floor = np.float64(distances[cell]) ** 2
    while seed > 0 and distances[cell] < np.inf:
        _prefetch_cell(job, cell)
        distances[cell] = np.inf
        following = bounds.least(distances)
        _prefetch_cell(job, following)
        _read_cell(job, cell, readers, one, scratch.items.shape[1] - _RUN)
        seed -= job.tables.cells[cell, 1]
        cell = following
    settle(job, query)

    exact = job.efforts[0] == np.inf
    effort, most = (
        (_NEAR_EFFORT, len(distances) // _NEAR_SHARE) if exact else (np.float64(job.efforts[0]), len(distances))
    )
    limit = floats(min(math.sqrt(floor + effort * np.float64(scratch.reaches[query]) ** 2), 3e38))
    cells, scores, count = scratch.items[-1], scratch.scores[-1], whole(0)
    for first in range(0, len(distances), BLOCK):
        mask = simd.not_above(simd.load(distances, 4 * first, np.float32, BLOCK), limit)
        while mask:
            cell = first + simd.lowest_bit(mask)
            cells[count], scores[count] = cell, distances[cell]
            count += 1
            mask &= mask - 1
    sort_roughly(scratch, cells, scores, count)
    for place in range(min(count, most)):
        if place + 1 < count:
            _prefetch_cell(job, whole(cells[place + 1]))
        if not np.float64(scores[place]) ** 2 - floor > effort * np.float64(scratch.reaches[query]) ** 2:
            _read_cell(job, whole(cells[place]), readers, one, whole(_BATCH))
            distances[cells[place]] = np.inf
    settle(job, query)


@subroutine
def _sweep(job: Job, boxes: Array, readers: Array) -> None:
    """Step 2. `boxes` holds each query's bound on each cell, and NaN for the cells that it has read."""
    simd.never_inline()
    for cell in range(len(job.tables.cells)):
        count = 0
        for query in range(len(boxes)):
            readers[count] = query
            count += boxes[query, cell] <= job.scratch.reaches[query]
        for first in range(0, count, TILE):
            size = min(TILE, count - first)
            tile = (
                readers[first],
                readers[first + (size > 1)],
                readers[first + 2 * (size > 2)],
                readers[first + size - 1],
            )
            _read_cell(job, cell, tile, size, whole(_BATCH))
    for query in range(len(boxes)):
        settle(job, query)


@inlined
def _prefetch_cell(job: Job, cell: int) -> None:
    """Fetch a cell's first block and rows. The processor fetches what follows by itself."""
    tables = job.tables
    start = tables.cells[cell, 0]
    prefetch_row(tables.blocks, start // BLOCK, 0, tables.blocks.shape[1])
    for at in range(start, start + tables.cells[cell, 1], BLOCK):
        simd.prefetch(tables.rows, 4 * at)


@inlined
def _read_cell(job: Job, cell: int, readers: Offsets, count: int, batch: int) -> None:
    """Add a cell's candidates to the lists of the first `count` readers. Decide any list that reaches `batch`."""
    metric, tables, probes, scratch = job.key.metric, job.tables, job.probes, job.scratch
    start, end = tables.cells[cell, 0], tables.cells[cell, 0] + tables.cells[cell, 1]
    for first in range(start, end, _RUN):
        size = min(_RUN, end - first)
        for lane in range(0, size, BLOCK):
            block = (first + lane) // BLOCK
            if count == 1:
                simd.store(
                    scratch.sums, 4 * lane, bounds.block_sums(metric, tables, tables.blocks, block, probes, readers[0])
                )
            else:
                bounds.tile_sums(metric, tables, block, probes, readers, scratch.sums, 4 * lane)
        for member in range(count):
            query = readers[member]
            if _collect(job, query, member, first, size) >= batch:
                settle(job, query)


@inlined
def _collect(job: Job, query: int, member: int, first: int, size: int) -> int:
    """From one row of sums, append to the query's candidates those whose bound is within reach. Return their count."""
    metric, tables, scratch = job.key.metric, job.tables, job.scratch
    allowance = job.probes.terms[query, 0, bounds.SLACK]
    limit, mask = floats(scratch.reaches[query] * job.efforts[1] + allowance), 0
    for lane in range(0, size, BLOCK):
        block, sums = (first + lane) // BLOCK, simd.load(scratch.sums, 4 * (member * _RUN + lane), np.int32, BLOCK)
        powers = bounds.block_powers(metric, tables, tables.blocks, block, job.probes, query, sums)
        simd.store(scratch.spare_scores, 4 * lane, powers)
        limits = limit + simd.load(tables.blocks, bounds.slacks_at(tables, block), np.float32, BLOCK)
        mask |= simd.not_above(powers, limits if metric == L1 else limits * limits) << lane
    count = scratch.counts[query]
    mask &= -1 if size == _RUN else (1 << size) - 1
    while mask:
        lane = simd.lowest_bit(mask)
        at = bounds.slacks_at(tables, (first + lane) >> 4) + 4 * (lane & 15)
        slack = simd.load_one(tables.blocks, at, np.float32) + allowance
        scratch.items[query, count] = tables.rows[first + lane]
        scratch.scores[query, count] = bounds.root(metric, scratch.spare_scores[lane]) - slack
        count += 1
        mask &= mask - 1
    scratch.counts[query] = count
    return int(count)
