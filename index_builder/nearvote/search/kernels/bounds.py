"""Coordinates held in 8 bits, and the lower bounds on distance that they give.

A reference's *record* at one level is a code for each coordinate, padding, and a trailer of two float32: the decoded
vector's squared length, and its slack, which is how far rounding and clipping moved it. A query is rounded too. By the
triangle inequality, the distance between the two rounded vectors, less both slacks, is still a lower bound. Squared
lengths and steps are made smaller, and slacks larger, by FLOAT32_SLACK, to cover the arithmetic here.

The first level is stored in *blocks* of BLOCK references, interleaved so that each vector lane is one reference.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from nearvote.contract import Array
from nearvote.runtime import simd
from nearvote.runtime.jit import inlined, kernel, subroutine
from nearvote.search.kernels.distance import L1, LANES
from nearvote.search.kernels.projection import FLOAT32_SLACK, INT16_LENGTH, Projection
from nearvote.search.kernels.tiles import BLOCK, Offsets, multiply_four, multiply_one, subtract_four, subtract_one

TRAILER = 8  # bytes
MIDDLE = 128  # the code of a coordinate at its origin
MOST_L2_COORDINATES = 512  # times INT16_LENGTH times MIDDLE still fits int32
ORIGIN, STEP, INVERSE_STEP = range(3)
_SQUARE, _FACTOR, _BIAS, SLACK = range(4)
_SHRUNK, _GROWN = 1 - FLOAT32_SLACK, 1 + 4 * FLOAT32_SLACK
_BOX_SHRUNK = 1 - 2.0**-10  # covers a float32 sum of thousands of terms


class Tables(NamedTuple):
    """All that a sieve knows of its references, short of their values."""

    starts: Array  # int64, (levels + 1,): where each level's coordinates, and its record, begin
    first_width: int  # the first level's coordinates
    grid: Array  # float64, (3, coordinates): ORIGIN, STEP, INVERSE_STEP. Under L1 a level has one step.
    residual_cosines: Array  # float64, (levels,): a cosine that few neighbours' residuals exceed
    blocks: Array  # uint8, (blocks, bytes): the first level, cell after cell
    rows: Array  # int32: the reference at each position of the blocks
    records: Array  # uint8, (references, bytes): the other levels
    cells: Array  # int64, (cells, 2): each one's first position, which begins a block, and its size
    centres: Array  # uint8: the cells' centres, as blocks
    boxes: Array  # uint8, (blocks of cells, bytes): each coordinate's least and greatest codes, then the greatest slack


class Allowed(NamedTuple):
    """A mask, in the order of a sieve's first level."""

    lanes: Array  # uint8: a bit for each position, and a spare word. Empty if every reference is allowed.
    counts: Array  # int64, (cells,): of allowed references
    rungs: Array  # uint8, (cells,): the efforts that a query nearby takes; see `calibration.rungs_of`


class Quantised(NamedTuple):
    """Queries, rounded for comparison with codes."""

    weights: Array  # int16, (queries, coordinates). Under L1 each row begins with uint8 codes instead.
    terms: Array  # float64, (queries, levels, 4)


@kernel
def new_quantised(tables: Tables, count: int) -> Quantised:
    """Room for `count` queries."""
    return Quantised(np.empty((count, tables.starts[-1]), np.int16), np.empty((count, len(tables.starts) - 1, 4)))


@subroutine
def encode(metric: int, tables: Tables, coordinates: Array, row: int, slack: float, level: int, records: Array) -> None:
    """Write one level of a reference's record, at the place that its coordinates have."""
    start, end = tables.starts[level], tables.starts[level + 1]
    base = row * records.shape[1]
    squares, errors = simd.splat(0, np.float64, LANES), simd.splat(0, np.float64, LANES)
    for at in range(start, end, LANES):
        moved = _moved(tables.grid, coordinates, row, at)
        codes = simd.nearest_whole(_clipped(moved * _grid(tables.grid, INVERSE_STEP, at)))
        simd.store(records, base + at, _as_bytes(codes))
        decoded = codes * _grid(tables.grid, STEP, at)
        squares += decoded * decoded
        errors += simd.absolute(moved - decoded) if metric == L1 else (moved - decoded) * (moved - decoded)
    error = simd.total(errors) if metric == L1 else math.sqrt(simd.total(errors))
    simd.store(records, base + end - TRAILER, np.float32(simd.total(squares) * _SHRUNK))
    simd.store(records, base + end - TRAILER // 2, np.float32((slack + error) * _GROWN))


@subroutine
def locate(
    metric: int,
    projection: Projection,
    tables: Tables,
    coordinates: Array,
    slack: Array,
    row: int,
    estimate: bool | np.bool_,
    quantised: Quantised,
    distances: Array,
) -> None:
    """Round a query for every level, and find its distance to each cell's centre (infinite for the padding).

    An L2 bound supposes that the query's and the reference's residuals point the same way. With `estimate`, they are
    supposed only as alike as `tables.residual_cosines` says, which is no bound but ranks references much better.
    """
    simd.never_inline()
    for level in range(len(tables.starts) - 1):
        start, end = tables.starts[level], tables.starts[level + 1]
        if metric == L1:
            moved = _prepare_codes(tables.grid, coordinates, row, start, end, quantised, level)
        else:
            last = start + projection.recipe[level, 1]
            residual, cosine = coordinates[row, last], tables.residual_cosines[level] if estimate else 1.0
            coordinates[row, last] = cosine * residual
            moved = _prepare_weights(tables.grid, coordinates, row, start, end, quantised, level)
            coordinates[row, last] = residual
            quantised.terms[row, level, _SQUARE] += (1 - cosine**2) * residual**2
        quantised.terms[row, level, SLACK] = slack[row] * _GROWN + moved
    for block in range(len(tables.centres)):
        simd.store(distances, 4 * BLOCK * block, block_distances(metric, tables, tables.centres, block, quantised, row))
    for cell in range(len(tables.cells), len(distances)):
        distances[cell] = np.inf


@inlined
def _prepare_codes(
    grid: Array, coordinates: Array, row: int, start: int, end: int, quantised: Quantised, level: int
) -> float:
    """What clipping cuts off a query is part of its L1 distance from every code, so it counts against the slack."""
    errors, excess = simd.splat(0, np.float64, LANES), simd.splat(0, np.float64, LANES)
    for at in range(start, end, LANES):
        exact = _moved(grid, coordinates, row, at) * _grid(grid, INVERSE_STEP, at)
        clipped = _clipped(exact)
        codes = simd.nearest_whole(clipped)
        simd.store(quantised.weights, row * quantised.weights.strides[0] + at, _as_bytes(codes))
        errors += simd.absolute(clipped - codes)
        excess += simd.absolute(exact - clipped)
    quantised.terms[row, level, _FACTOR] = grid[STEP, start] * _SHRUNK
    return float(grid[STEP, start] * (simd.total(errors) * _GROWN - simd.total(excess) * _SHRUNK))


@inlined
def _prepare_weights(
    grid: Array, coordinates: Array, row: int, start: int, end: int, quantised: Quantised, level: int
) -> float:
    """Folding each coordinate's step into the query's weight makes q.r one integer product with the codes."""
    largest = simd.splat(1e-30, np.float64, LANES)
    for at in range(start, end, LANES):
        largest = simd.greater(simd.absolute(_moved(grid, coordinates, row, at) * _grid(grid, STEP, at)), largest)
    unit = simd.greatest(largest) / INT16_LENGTH
    units, inverses = simd.splat(unit, np.float64, LANES), simd.splat(1 / unit, np.float64, LANES)
    sums = squares = errors = simd.splat(0, np.float64, LANES)
    for at in range(start, end, LANES):
        moved = _moved(grid, coordinates, row, at)
        weights = simd.nearest_whole(moved * _grid(grid, STEP, at) * inverses)
        simd.store(quantised.weights, row * quantised.weights.strides[0] + 2 * at, simd.convert(weights, np.int16))
        decoded = weights * units * _grid(grid, INVERSE_STEP, at)
        sums += weights
        squares += decoded * decoded
        errors += (moved - decoded) * (moved - decoded)
    quantised.terms[row, level, _SQUARE], quantised.terms[row, level, _FACTOR] = simd.total(squares) * _SHRUNK, 2 * unit
    quantised.terms[row, level, _BIAS] = -MIDDLE * simd.total(sums)
    return math.sqrt(simd.total(errors)) * _GROWN


@inlined
def _grid(grid: Array, which: int, at: int) -> Any:
    return simd.load(grid, 8 * (which * grid.shape[1] + at), np.float64, LANES)


@inlined
def _moved(grid: Array, coordinates: Array, row: int, at: int) -> Any:
    part = simd.load(coordinates, 4 * (row * coordinates.shape[1] + at), np.float32, LANES)
    return simd.convert(part, np.float64) - _grid(grid, ORIGIN, at)


@inlined
def _clipped(steps: Any) -> Any:
    low, high = simd.splat(-MIDDLE, np.float64, LANES), simd.splat(MIDDLE - 1, np.float64, LANES)
    return simd.lesser(simd.greater(steps, low), high)


@inlined
def _as_bytes(codes: Any) -> Any:
    return simd.convert(simd.convert(codes + simd.splat(MIDDLE, np.float64, LANES), np.int32), np.uint8)


@inlined
def floats(value: float) -> Any:
    """The value in each of a block's float32 lanes."""
    return simd.splat(value, np.float32, BLOCK)


@inlined
def block_sums(metric: int, tables: Tables, blocks: Array, block: int, quantised: Quantised, query: int) -> Any:
    """The integer sums that compare a query with a block: of differences for L1, of products for L2."""
    base, at = block * blocks.shape[1], query * quantised.weights.strides[0]
    if metric == L1:
        return subtract_one(blocks, base, tables.first_width, quantised.weights, at)
    return multiply_one(blocks, base, np.uint8, tables.first_width, quantised.weights, at)


@inlined
def tile_sums(
    metric: int, tables: Tables, block: int, quantised: Quantised, queries: Offsets, out: Array, place: int
) -> None:
    """`block_sums` for four queries, written to rows of `out`."""
    base, size = block * tables.blocks.shape[1], quantised.weights.strides[0]
    at = (queries[0] * size, queries[1] * size, queries[2] * size, queries[3] * size)
    if metric == L1:
        subtract_four(tables.blocks, base, tables.first_width, quantised.weights, at, out, place)
    else:
        multiply_four(tables.blocks, base, np.uint8, tables.first_width, quantised.weights, at, out, place)


@inlined
def block_powers(
    metric: int, tables: Tables, blocks: Array, block: int, quantised: Quantised, query: int, sums: Any
) -> Any:
    """From a block's sums, the distances between the rounded query and the decoded vectors; for L2, their squares."""
    factor = floats(quantised.terms[query, 0, _FACTOR])
    if metric == L1:
        return simd.convert(sums, np.float32) * factor
    squares = simd.load(blocks, block * blocks.shape[1] + BLOCK * tables.first_width, np.float32, BLOCK)
    products = simd.convert(sums + simd.splat(quantised.terms[query, 0, _BIAS], np.int32, BLOCK), np.float32)
    return squares + floats(quantised.terms[query, 0, _SQUARE]) - products * factor


@inlined
def root(metric: int, power: float) -> float:
    """The distance that one of `block_powers` stands for."""
    return power if metric == L1 else math.sqrt(np.maximum(power, np.float32(0)))


@inlined
def slacks_at(tables: Tables, block: int) -> int:
    """The offset of a block's slacks."""
    return int(block * tables.blocks.shape[1] + BLOCK * (tables.first_width + TRAILER // 2))


@inlined
def block_distances(metric: int, tables: Tables, blocks: Array, block: int, quantised: Quantised, query: int) -> Any:
    """The distances between the rounded query and a block's decoded vectors."""
    sums = block_sums(metric, tables, blocks, block, quantised, query)
    powers = block_powers(metric, tables, blocks, block, quantised, query, sums)
    return powers if metric == L1 else simd.square_root(simd.greater(powers, floats(0)))


@inlined
def record_bound(metric: int, tables: Tables, row: int, level: int, quantised: Quantised, query: int) -> float:
    """A lower bound on the distance to one reference, at a level after the first."""
    records, weights, terms = tables.records, quantised.weights, quantised.terms[query, level]
    start, end = tables.starts[level], tables.starts[level + 1]
    base, own = row * records.shape[1] - tables.starts[1], query * weights.strides[0]
    slack = simd.load_one(records, base + end - TRAILER // 2, np.float32) + terms[SLACK]
    if metric == L1:
        gaps = last = simd.splat(0, np.int64, 8)
        for at in range(start, end, 64):
            gaps += last
            last = simd.sum_differences(
                simd.load(records, base + at, np.uint8, 64), simd.load(weights, own + at, np.uint8, 64)
            )
        return float(simd.total(gaps + simd.without_last(last)) * terms[_FACTOR] - slack)  # less the trailer's sum
    products = simd.splat(0, np.int32, 32)
    for at in range(start, end, 64):  # the trailer's weights are 0
        codes = simd.convert(simd.load(records, base + at, np.uint8, 64), np.int16)
        products += simd.multiply_pairs(codes, simd.load(weights, own + 2 * at, np.int16, 64))
    product = np.int32(simd.total(products) + np.int64(terms[_BIAS]))  # undoes any wrapping of the total
    square = simd.load_one(records, base + end - TRAILER, np.float32) + terms[_SQUARE]
    return float(math.sqrt(np.float32(max(square - product * terms[_FACTOR], 0.0))) - slack)


@subroutine
def box_bounds(metric: int, tables: Tables, coordinates: Array, row: int, slack: float, bounds: Array) -> None:
    """Lower bounds on the distances to all the references of each cell."""
    boxes, grid = tables.boxes, tables.grid
    width = boxes.shape[1] // (2 * BLOCK) - 2
    for block in range(len(boxes)):
        simd.store(bounds, 4 * BLOCK * block, floats(0))
    margin = slack * _GROWN
    for at in range(width):
        code = floats((coordinates[row, at] - grid[ORIGIN, at]) * grid[INVERSE_STEP, at] + MIDDLE)
        step = floats(grid[STEP, at])
        margin += grid[STEP, at] * MIDDLE * FLOAT32_SLACK  # `code` is rounded
        for block in range(len(boxes)):
            base = block * boxes.shape[1] + 2 * BLOCK * at
            low = simd.convert(simd.load(boxes, base, np.uint8, BLOCK), np.float32)
            high = simd.convert(simd.load(boxes, base + BLOCK, np.uint8, BLOCK), np.float32)
            gap = (code - simd.lesser(simd.greater(code, low), high)) * step
            term = simd.absolute(gap) if metric == L1 else gap * gap
            simd.store(bounds, 4 * BLOCK * block, simd.load(bounds, 4 * BLOCK * block, np.float32, BLOCK) + term)
    for block in range(len(boxes)):
        sums = simd.load(bounds, 4 * BLOCK * block, np.float32, BLOCK)
        slacks = simd.load(boxes, block * boxes.shape[1] + 2 * BLOCK * width, np.float32, BLOCK) + floats(margin)
        apart = sums if metric == L1 else simd.square_root(sums)
        simd.store(bounds, 4 * BLOCK * block, apart * floats(_BOX_SHRUNK) - slacks)


@subroutine
def least(distances: Array) -> int:
    """The position of the least of whole blocks of float32."""
    simd.never_inline()
    lowest = floats(np.inf)
    for at in range(0, len(distances), BLOCK):
        lowest = simd.lesser(simd.load(distances, 4 * at, np.float32, BLOCK), lowest)
    lowest = floats(-simd.greatest(floats(0) - lowest))
    for at in range(0, len(distances), BLOCK):
        mask = simd.not_above(simd.load(distances, 4 * at, np.float32, BLOCK), lowest)
        if mask:
            return int(at + simd.lowest_bit(mask))
    return 0
