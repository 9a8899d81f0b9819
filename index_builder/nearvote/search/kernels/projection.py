"""Vectors -> short coordinates, level by level, whose distances never exceed the true ones.

L2 and cosine: with any matrix B of norm at most 1, |x|^2 - |Bx|^2 is the square of a seminorm, the *residual*. So the
distance between (Bx, residual of x) and (By, residual of y) is at most |x - y|. B holds principal components as
int16, and x is rounded to int16 too, so the products are exact integers and only that rounding needs slack.

L1: sums over any partition of the coordinates are no further apart than the vectors.
"""

import math
from typing import NamedTuple

import numpy as np

from nearvote.contract import Array
from nearvote.runtime import simd
from nearvote.runtime.jit import kernel, subroutine
from nearvote.search.kernels.distance import L1, LANES, Formula, inverse_length, normalized
from nearvote.search.kernels.tiles import BLOCK, TILE, multiply_four, multiply_one

INT16_LENGTH = 32_000  # of a rounded vector or component: their product, and every part of it, fits int32
FLOAT32_SLACK = 2.0**-20  # relative; covers a handful of float32 roundings, each 2^-24
LEAST_SLACK = 1e-12  # covers underflow, and float64 rounding of values near 1
_FARTHEST = 1e12  # a point beyond this could overflow float32 squares, so it gets infinite slack instead
_GROUP = 16  # vectors that share one read of the components


class Projection(NamedTuple):
    """Points are moved by `centre` and multiplied by `inverse_radius`, so references have about unit length."""

    centre: Array  # float64, padded like Formula.offset
    inverse_radius: float
    floor: float  # the least slack: what float64 may lose in making a point, before it is centred
    components: Array  # L2: int16, (blocks, padded d / 2, BLOCK, 2)
    gain: float  # L2: brings the components' norm to at most 1
    # int32, (any, 2). L2: (start, count) of each level: `count` components and then their residual.
    # L1: (term, sum), in an order that adds every term up first. Both index the padded point, then the coordinates.
    recipe: Array


@kernel
def project(formula: Formula, projection: Projection, vectors: Array, coordinates: Array, slack: Array) -> None:
    """Fill the zeroed float32 `coordinates`, and the `slack` by which rounding may have moved each vector."""
    simd.never_inline()
    padded, group = len(projection.centre), min(_GROUP, len(vectors))
    point = np.empty(padded + coordinates.shape[1])
    rounded = np.empty((group, padded), np.int16)
    products = np.empty((group, len(projection.components) * BLOCK), np.int32)
    sizes = np.empty((group, 2))
    for first in range(0, len(vectors), _GROUP):
        count = min(_GROUP, len(vectors) - first)
        for member in range(count):
            row = first + member
            length = _place(formula, projection, vectors, row, point)
            slack[row] = FLOAT32_SLACK * length + projection.floor
            if formula.metric == L1:
                _sum_groups(projection.recipe, point, padded, coordinates, row)
            else:
                slack[row] += _round(point, length, rounded, sizes, member)
        if formula.metric != L1:
            _multiply(projection.components, rounded, count, products)
            for member in range(count):
                _write_levels(projection, products, sizes, member, coordinates, first + member)


@subroutine
def _place(formula: Formula, projection: Projection, vectors: Array, row: int, point: Array) -> float:
    """Write the moved and rescaled point, and return its length in the metric."""
    inverse = simd.splat(inverse_length(formula, vectors, row), np.float64, LANES)
    inverse_radius, sums = simd.splat(projection.inverse_radius, np.float64, LANES), simd.splat(0, np.float64, LANES)
    for start in range(0, formula.width, LANES):
        part = normalized(formula, vectors, row, start) * inverse
        part = (part - simd.load(projection.centre, 8 * start, np.float64, LANES)) * inverse_radius
        simd.store(point, 8 * start, part)
        sums += simd.absolute(part) if formula.metric == L1 else part * part
    length = float(simd.total(sums)) if formula.metric == L1 else math.sqrt(simd.total(sums))
    if length < _FARTHEST:
        return length
    for at in range(len(projection.centre)):
        point[at] = 0
    return np.inf


@subroutine
def _sum_groups(recipe: Array, point: Array, padded: int, coordinates: Array, row: int) -> None:
    for at in range(padded, len(point)):
        point[at] = 0
    for entry in range(len(recipe)):
        point[np.uint32(recipe[entry, 1])] += point[np.uint32(recipe[entry, 0])]
    for at in range(coordinates.shape[1]):
        coordinates[row, at] = point[np.uint32(padded + at)]


@subroutine
def _round(point: Array, length: float, rounded: Array, sizes: Array, member: int) -> float:
    """Round the point to int16, note its unit and squared length in `sizes`, and return how far it moved."""
    unit = length / INT16_LENGTH if LEAST_SLACK < length < np.inf else 1.0
    inverse = simd.splat(1 / unit, np.float64, LANES)
    squares, errors = simd.splat(0, np.float64, LANES), simd.splat(0, np.float64, LANES)
    for start in range(0, rounded.shape[1], LANES):
        exact = simd.load(point, 8 * start, np.float64, LANES) * inverse
        whole = simd.nearest_whole(exact)
        simd.store(rounded, 2 * (member * rounded.shape[1] + start), simd.convert(whole, np.int16))
        squares += whole * whole
        errors += (exact - whole) * (exact - whole)
    sizes[member, 0], sizes[member, 1] = unit, simd.total(squares)
    return unit * math.sqrt(simd.total(errors))


@subroutine
def _multiply(components: Array, rounded: Array, count: int, products: Array) -> None:
    """`products = rounded @ components.T`, four vectors at a time and then the rest singly."""
    width, row, out_row = rounded.shape[1], rounded.strides[0], products.strides[0]
    for block in range(len(components)):
        base, out = block * components.strides[0], 4 * BLOCK * block
        for member in range(0, count - TILE + 1, TILE):
            at = (member * row, (member + 1) * row, (member + 2) * row, (member + 3) * row)
            multiply_four(components, base, np.int16, width, rounded, at, products, out + member * out_row)
        for member in range(count - count % TILE, count):
            sums = multiply_one(components, base, np.int16, width, rounded, member * row)
            simd.store(products, out + member * out_row, sums)


@subroutine
def _write_levels(
    projection: Projection, products: Array, sizes: Array, member: int, coordinates: Array, row: int
) -> None:
    """The residual loses up to 2^-22 of the vector's length to cancellation, which FLOAT32_SLACK covers."""
    unit, done, left = sizes[member, 0], 0, sizes[member, 1]
    for level in range(len(projection.recipe)):
        start, count = projection.recipe[level, 0], projection.recipe[level, 1]
        for component in range(count):
            coordinates[row, np.uint32(start + component)] = products[member, component] * (projection.gain * unit)
        for component in range(done, count):
            left -= (products[member, np.uint32(component)] * projection.gain) ** 2
        done = count
        coordinates[row, start + count] = unit * math.sqrt(max(left, 0.0))
