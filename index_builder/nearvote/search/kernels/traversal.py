"""The sieve's one traversal, for every metric and type of data, exact or not.

1. Each query reads its nearest cells, nearest first, which brings its k-th best distance close to the final one.
2. For an exact answer, a sweep over all other cells follows. While a cell is in the cache it is read for every query
   that its box does not rule out.

Reading a cell keeps as *candidates* the references whose first-level bound is within the k-th best; `refine` decides
them. Approximate search is step 1 alone, and is set by its efforts: the cells' effort, infinite when exact, says how
much further off than the nearest a cell may be, and a level's effort, 1 when exact, multiplies the k-th best.
It also turns the L2 bounds into estimates: see `bounds.locate`.

Under a mask, cells and blocks with no allowed reference are passed over, and an excluded reference is never a
candidate. Each query takes its efforts from the rung of its nearest cells, and the top rung is exact.
"""

import math
from typing import Any

import numpy as np

from nearvote.contract import Array
from nearvote.runtime import simd
from nearvote.runtime.jit import inlined, kernel, subroutine, whole
from nearvote.search.kernels import bounds
from nearvote.search.kernels.bounds import floats
from nearvote.search.kernels.distance import L1
from nearvote.search.kernels.nearest import RUN, Nearest, begin, finish, first_bits, prefetch_row
from nearvote.search.kernels.projection import project
from nearvote.search.kernels.refining import BUCKETS, Job, Scratch, settle, sort_roughly, update_reach
from nearvote.search.kernels.tiles import BLOCK, TILE, Offsets

_BLOCK_BITS = (1 << BLOCK) - 1
_SEED, _SEED_PER_NEIGHBOUR = 192, 6  # references read before there is any k-th best
_BATCH = 192  # candidates gathered before they are decided
_MOST_CANDIDATES = 4096
_NEAR_EFFORT, _NEAR_SHARE = 0.5, 48  # before a sweep, step 1 has this effort, and reads at most one cell in this many


@kernel
def traverse(
    sieve: Any,
    ladder: Array,
    projected: bool,
    queries: Array,
    coordinates: Array,
    slack: Array,
    ids: Array,
    distances: Array,
    resume: bool,
    skip_copies: bool,
) -> None:
    """Search a `Bundle` for raw `queries`. `ladder` holds each rung's efforts.

    Unless the queries are `projected`, their `coordinates` and `slack` are written here, for other sieves to use. Both
    may be empty instead.
    """
    formula, projection, tables = sieve.formula, sieve.projection, sieve.tables
    count, cells = len(queries), BLOCK * len(tables.centres)
    if not len(slack):
        coordinates, slack = np.zeros((count, tables.starts[-1]), np.float32), np.empty(count)
    if not projected:
        project(formula, projection, queries, coordinates, slack)
    seed = _SEED + _SEED_PER_NEIGHBOUR * ids.shape[1]
    room = min(3 * seed, _MOST_CANDIDATES)
    spare = max(room, cells)
    quantised = bounds.new_quantised(tables, count)
    scratch = Scratch(
        np.empty((count + 1, spare), np.int32),
        np.empty((count + 1, spare), np.float32),
        np.empty(count, np.int64),
        np.empty(count, np.float32),
        np.empty(2 * spare + BUCKETS, np.int32),
        np.empty(spare, np.float32),
        np.empty((TILE, RUN), np.int32),
    )
    nearest, efforts = Nearest(ids, distances, resume, skip_copies, sieve.ids), np.empty(ladder.shape[1], np.float32)
    job = Job(
        formula,
        tables,
        sieve.allowed,
        projection.inverse_radius,
        sieve.references,
        queries,
        efforts,
        nearest,
        quantised,
        scratch,
    )
    centres, boxes = np.empty(cells, np.float32), np.empty((count, cells), np.float32)
    sweepers, sweeping, top = np.empty((2, count), np.int64), whole(0), len(ladder) - 1
    for query in range(count):
        begin(nearest, query)
        scratch.counts[query] = 0
        update_reach(job, query)
        rung = 0
        if top:
            bounds.locate(formula.metric, projection, tables, coordinates, slack, query, top > 0, quantised, centres)
            rung = min(_rung(job.allowed.rungs, centres), top)
        if rung == top:
            bounds.locate(formula.metric, projection, tables, coordinates, slack, query, rung < top, quantised, centres)
        for stage in range(len(efforts)):
            efforts[stage] = ladder[rung, stage]
        if rung < top or scratch.reaches[query] == np.inf:  # an earlier result does for a sweep what step 1 would
            _read_near_cells(job, query, seed, centres)
        if rung == top:
            bounds.box_bounds(formula.metric, tables, coordinates, query, slack[query], boxes[sweeping])
            for cell in range(cells):
                boxes[sweeping, cell] = np.nan if centres[cell] == np.inf else boxes[sweeping, cell]
            sweepers[0, sweeping] = query
            sweeping += 1
    if sweeping:
        for stage in range(len(efforts)):
            efforts[stage] = ladder[top, stage]
        _sweep(job, sweepers[0, :sweeping], boxes, sweepers[1])
    for query in range(count):
        finish(nearest, query)


@subroutine
def _rung(rungs: Array, distances: Array) -> int:
    """The higher rung of the two nearest cells."""
    if not len(rungs):
        return whole(0)
    first = bounds.least(distances)
    nearest, distances[first] = distances[first], np.inf
    second = bounds.least(distances)
    distances[first] = nearest
    return whole(max(rungs[first], rungs[second]))


@subroutine
def _read_near_cells(job: Job, query: int, seed: int, distances: Array) -> None:
    """Step 1. It sets the distance of each cell that it reads, or that has nothing to read, to infinity."""
    simd.never_inline()
    scratch, counts, readers, one = job.scratch, job.allowed.counts, (query, query, query, query), whole(1)
    cell = bounds.least(distances)
    floor = np.float64(distances[cell]) ** 2
    if len(job.allowed.lanes):
        for other in range(len(counts)):
            distances[other] = distances[other] if counts[other] else np.float32(np.inf)
        cell = bounds.least(distances)
    while seed > 0 and distances[cell] < np.inf:
        _prefetch_cell(job, cell)
        distances[cell] = np.inf
        following = bounds.least(distances)
        _prefetch_cell(job, following)
        _read_cell(job, cell, readers, one, scratch.items.shape[1] - RUN)
        seed -= counts[cell]
        cell = following
    settle(job, query)

    exact = job.efforts[0] == np.inf
    effort, most = (
        (_NEAR_EFFORT, len(distances) // _NEAR_SHARE) if exact else (np.float64(job.efforts[0]), len(distances))
    )
    limit = floats(min(math.sqrt(floor + effort * np.float64(scratch.reaches[query]) ** 2), 3e38))
    cells, scores, count = scratch.items[-1], scratch.scores[-1], whole(0)
    for first in range(0, len(distances), BLOCK):
        within = simd.not_above(simd.load(distances, 4 * first, np.float32, BLOCK), limit)
        while within:
            cell = first + simd.lowest_bit(within)
            cells[count], scores[count] = cell, distances[cell]
            count += 1
            within &= within - 1
    sort_roughly(scratch, cells, scores, count)
    for place in range(min(count, most)):
        if place + 1 < count:
            _prefetch_cell(job, whole(cells[place + 1]))
        if not np.float64(scores[place]) ** 2 - floor > effort * np.float64(scratch.reaches[query]) ** 2:
            _read_cell(job, whole(cells[place]), readers, one, whole(_BATCH))
            distances[cells[place]] = np.inf
    settle(job, query)


@subroutine
def _sweep(job: Job, queries: Array, boxes: Array, readers: Array) -> None:
    """Step 2. `boxes` holds each of these queries' bound on each cell, and NaN for the cells that it has read."""
    simd.never_inline()
    for cell in range(len(job.tables.cells)):
        count = 0
        for place in range(len(queries) if job.allowed.counts[cell] else 0):
            readers[count] = queries[place]
            count += boxes[place, cell] <= job.scratch.reaches[queries[place]]
        for first in range(0, count, TILE):
            size = min(TILE, count - first)
            tile = (
                readers[first],
                readers[first + (size > 1)],
                readers[first + 2 * (size > 2)],
                readers[first + size - 1],
            )
            _read_cell(job, cell, tile, size, whole(_BATCH))
    for place in range(len(queries)):
        settle(job, queries[place])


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
    metric, tables, quantised, scratch = job.formula.metric, job.tables, job.quantised, job.scratch
    start, end = tables.cells[cell, 0], tables.cells[cell, 0] + tables.cells[cell, 1]
    for first in range(start, end, RUN):
        size = min(RUN, end - first)
        allowed = first_bits(size)
        if len(job.allowed.lanes):
            allowed &= simd.load_one(job.allowed.lanes, first >> 3, np.int64)
            if not allowed:
                continue
        for lane in range(0, size, BLOCK):
            block = (first + lane) // BLOCK
            if not allowed >> lane & _BLOCK_BITS:
                continue
            if count == 1:
                simd.store(
                    scratch.sums,
                    4 * lane,
                    bounds.block_sums(metric, tables, tables.blocks, block, quantised, readers[0]),
                )
            else:
                bounds.tile_sums(metric, tables, block, quantised, readers, scratch.sums, 4 * lane)
        for member in range(count):
            query = readers[member]
            if _collect(job, query, member, first, size, allowed) >= batch:
                settle(job, query)


@inlined
def _collect(job: Job, query: int, member: int, first: int, size: int, allowed: int) -> int:
    """From one row of sums, append to the query's candidates those whose bound is within reach. Return their count."""
    metric, tables, scratch = job.formula.metric, job.tables, job.scratch
    allowance = job.quantised.terms[query, 0, bounds.SLACK]
    limit, within = floats(scratch.reaches[query] * job.efforts[1] + allowance), 0
    for lane in range(0, size, BLOCK):
        block, sums = (first + lane) // BLOCK, simd.load(scratch.sums, 4 * (member * RUN + lane), np.int32, BLOCK)
        powers = bounds.block_powers(metric, tables, tables.blocks, block, job.quantised, query, sums)
        simd.store(scratch.spare_scores, 4 * lane, powers)
        limits = limit + simd.load(tables.blocks, bounds.slacks_at(tables, block), np.float32, BLOCK)
        within |= simd.not_above(powers, limits if metric == L1 else limits * limits) << lane
    count = scratch.counts[query]
    within &= allowed  # a block that was passed over left stale sums
    while within:
        lane = simd.lowest_bit(within)
        at = bounds.slacks_at(tables, (first + lane) >> 4) + 4 * (lane & 15)
        slack = simd.load_one(tables.blocks, at, np.float32) + allowance
        scratch.items[query, count] = tables.rows[first + lane]
        scratch.scores[query, count] = bounds.root(metric, scratch.spare_scores[lane]) - slack
        count += 1
        within &= within - 1
    scratch.counts[query] = count
    return int(count)
