"""The exact distance: the one key that orders neighbours for every kind of index.

Two 8-bit vectors are compared in integers, anything else in float64. The float sums have a fixed order and no fused
multiply-add, so every processor gives the same bits, and for whole numbers the same bits as the integers do.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from nearvote.contract import Array
from nearvote.runtime import simd
from nearvote.runtime.jit import inlined, subroutine, whole

L2, L1, COSINE = range(3)
LANES = 8
_SAFE_BYTES = 32_768  # a 32-bit sum holds this many squared differences of bytes


class Formula(NamedTuple):
    """The definition of distance. A normalised vector is `(vector - offset) * scale`."""

    metric: int
    width: int  # d
    scaled: bool  # whether any scale differs from 1
    divisor: float  # of the finished L1 or L2 distance
    offset: Array  # float64, padded with zeros to whole vectors of LANES
    scale: Array  # likewise


@inlined
def values(vectors: Array, row: int, start: int, width: int) -> Any:
    """LANES coordinates of one raw vector from `start` on, as float64, with zeros past the vector's end."""
    size, left = vectors.shape[1], width - start
    at = row * size
    if left >= LANES:
        if size == width:
            return simd.convert(simd.load(vectors, at + start, np.uint8, LANES), np.float64)
        if size == 4 * width:
            return simd.convert(simd.load(vectors, at + 4 * start, np.float32, LANES), np.float64)
        return simd.load(vectors, at + 8 * start, np.float64, LANES)
    if size == width:
        return simd.convert(simd.load_first(vectors, at + start, np.uint8, LANES, left), np.float64)
    if size == 4 * width:
        return simd.convert(simd.load_first(vectors, at + 4 * start, np.float32, LANES, left), np.float64)
    return simd.load_first(vectors, at + 8 * start, np.float64, LANES, left)


@inlined
def normalized(formula: Formula, vectors: Array, row: int, start: int) -> Any:
    """`values`, normalised."""
    centred = values(vectors, row, start, formula.width) - simd.load(formula.offset, 8 * start, np.float64, LANES)
    return centred * simd.load(formula.scale, 8 * start, np.float64, LANES)


@subroutine
def inverse_length(formula: Formula, vectors: Array, row: int) -> float:
    """What turns a normalised vector into the point that is compared: under cosine 1 / length (0 for none), else 1."""
    if formula.metric != COSINE:
        return 1.0
    squares = simd.splat(0, np.float64, LANES)
    for start in range(0, formula.width, LANES):
        part = normalized(formula, vectors, row, start)
        squares += part * part
    length = math.sqrt(simd.total(squares))
    return 1 / length if length > 0 else 0.0


@inlined
def distance_sum(
    formula: Formula, queries: Array, query: int, query_inverse: float, references: Array, row: int
) -> float:
    """What `finished` makes the exact distance between a query, whose `inverse_length` is given, and a reference."""
    if formula.metric == COSINE:
        return _cosine(formula, queries, query, query_inverse, references, row)
    if queries.shape[1] == references.shape[1] == formula.width and not formula.scaled:
        return float(_sum_of_bytes(formula.metric, queries, query, references, row))
    return _sum_of_floats(formula, queries, query, references, row)


@inlined
def finished(formula: Formula, summed: float) -> float:
    """The exact distance."""
    if formula.metric == COSINE:
        return summed
    return (summed if formula.metric == L1 else math.sqrt(summed)) / formula.divisor


@inlined
def greatest_sum(formula: Formula, exact: float) -> float:
    """No greater sum is `finished` as that distance or less."""
    summed = exact if formula.metric == COSINE else exact * formula.divisor
    return (summed * summed if formula.metric == L2 else summed) * (1 + 2.0**-48) + 1e-300


@inlined
def _sum_of_bytes(metric: int, queries: Array, query: int, references: Array, row: int) -> int:
    width = references.shape[1]
    first, second = query * width, row * width
    summed, done = 0, width - width % 16
    for start in range(0, done, _SAFE_BYTES):
        end = min(start + _SAFE_BYTES, done)
        middle = end - end % 128  # wide steps keep several sums going at once
        summed += _sum_of_runs(metric, queries, first, references, second, start, middle, 128)
        summed += _sum_of_runs(metric, queries, first, references, second, middle, end, 16)
    for at in range(done, width):
        last = np.int64(simd.load_one(queries, first + at, np.uint8)) - simd.load_one(references, second + at, np.uint8)
        summed += abs(last) if metric == L1 else last * last
    return summed


@inlined
def _sum_of_runs(
    metric: int, queries: Array, first: int, references: Array, second: int, start: int, end: int, lanes: int
) -> int:
    if start == end:
        return 0
    zeros = simd.splat(0, np.uint8, lanes)
    if metric == L1:
        gaps = simd.sum_differences(zeros, zeros)
        for at in range(start, end, lanes):
            a, b = simd.load(queries, first + at, np.uint8, lanes), simd.load(references, second + at, np.uint8, lanes)
            gaps += simd.sum_differences(a, b)
        return whole(simd.total(gaps))
    squares = simd.multiply_pairs(simd.convert(zeros, np.int16), simd.convert(zeros, np.int16))
    for at in range(start, end, lanes):
        a, b = simd.load(queries, first + at, np.uint8, lanes), simd.load(references, second + at, np.uint8, lanes)
        gap = simd.convert(a, np.int16) - simd.convert(b, np.int16)
        squares += simd.multiply_pairs(gap, gap)
    return whole(simd.total(squares))


@inlined
def _sum_of_floats(formula: Formula, queries: Array, query: int, references: Array, row: int) -> float:
    sums = simd.splat(0, np.float64, LANES)
    for start in range(0, formula.width, LANES):
        gap = values(queries, query, start, formula.width) - values(references, row, start, formula.width)
        gap *= simd.load(formula.scale, 8 * start, np.float64, LANES)
        sums += simd.absolute(gap) if formula.metric == L1 else gap * gap
    return float(simd.total(sums))


@subroutine
def _cosine(formula: Formula, queries: Array, query: int, query_inverse: float, references: Array, row: int) -> float:
    """1 - cos, as half the squared distance between unit vectors: never negative, and 0 for a vector and itself."""
    row_inverse = inverse_length(formula, references, row)
    if query_inverse == 0 or row_inverse == 0:
        return 1.0
    first, second = simd.splat(query_inverse, np.float64, LANES), simd.splat(row_inverse, np.float64, LANES)
    squares = simd.splat(0, np.float64, LANES)
    for start in range(0, formula.width, LANES):
        gap = normalized(formula, queries, query, start) * first - normalized(formula, references, row, start) * second
        squares += gap * gap
    return min(float(simd.total(squares)) / 2, 2.0)


@inlined
def span(formula: Formula, exact: float) -> float:
    """How far apart, in L1 or L2, the compared points of two vectors at that exact distance can lie."""
    return math.sqrt(2 * exact) if formula.metric == COSINE else exact * formula.divisor
