"""Ruling float32 references out in float32, which is several times as quick as their exact distance.

A difference of two float32 is rounded only once, so an L1 or L2 sum is right to a small share of itself. Cosine needs
the offset rounded too, which turns a vector by less than 2^-15 unless it is far shorter than the offset.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from nearvote.contract import Array
from nearvote.runtime import simd
from nearvote.runtime.jit import inlined, subroutine
from nearvote.search.kernels.distance import COSINE, L1, LANES, Formula, normalized, values

STEP = 32  # coordinates
_SLACK, _SLACK_PER_COORDINATE = 2.0**-14, 2.0**-27
_SHORTEST = 2.0**-16  # a centred reference's squared length, against the offset's, below which it is not screened
_UNDERFLOW = 1e-25  # a float32 sum above this lost nothing to it
_LONGEST_INVERSE = 1e100  # of a query's length: beyond it, float64 lost the length to underflow


class Screen(NamedTuple):
    """Vectors in float32, padded with zeros to whole steps."""

    queries: Array  # (any, padded d): as they are, or under cosine normalised and of unit length
    offset: Array
    shortest: float  # the least squared length of a reference that cosine screens


@inlined
def applies(formula: Formula, references: Array, queries: Array) -> bool:
    """Whether these raw references can be screened for these raw queries."""
    exact_in_float32 = queries.shape[1] <= 4 * formula.width
    are_float32 = references.shape[1] == 4 * formula.width
    return are_float32 and not formula.scaled and (exact_in_float32 or formula.metric == COSINE)


@subroutine
def round_offset(formula: Formula, offset: Array) -> float:
    """Write `Screen.offset`, and return `Screen.shortest`."""
    squares = simd.splat(0, np.float64, LANES)
    for start in range(0, formula.width, LANES):
        part = simd.load(formula.offset, 8 * start, np.float64, LANES)
        simd.store(offset, 4 * start, simd.convert(part, np.float32))
        squares += part * part
    return float(_SHORTEST * simd.total(squares) + _UNDERFLOW)


@subroutine
def hold(formula: Formula, screen: Screen, member: int, queries: Array, query: int, inverse: float) -> None:
    """Put a raw query, whose `inverse_length` is given, in one of the screen's rows."""
    factor = simd.splat(inverse if inverse < _LONGEST_INVERSE else np.nan, np.float64, LANES)  # NaN rules nothing out
    for start in range(0, formula.width, LANES):
        if formula.metric == COSINE:
            part = normalized(formula, queries, query, start) * factor
        else:
            part = values(queries, query, start, formula.width)
        simd.store(screen.queries, member * screen.queries.strides[0] + 4 * start, simd.convert(part, np.float32))


@subroutine
def passing(
    formula: Formula, screen: Screen, member: int, references: Array, start: int, chosen: int, limit: float
) -> int:
    """Of the rows from `start` on whose bits are set, clear those whose `distance_sum` surely exceeds `limit`."""
    simd.never_inline()
    slack, left = _SLACK + _SLACK_PER_COORDINATE * formula.width, chosen
    while left:
        lane = simd.lowest_bit(left)
        total, squares = _sums(formula, screen, member, references, start + lane)
        if formula.metric == COSINE:
            least = 1 - total / math.sqrt(squares) - slack if squares > screen.shortest else 0.0
        else:
            least = total * (1 - slack) - _UNDERFLOW
        chosen ^= np.int64(least > limit) << lane
        left &= left - 1
    return int(chosen)


@inlined
def _sums(formula: Formula, screen: Screen, member: int, references: Array, row: int) -> tuple[float, float]:
    """The L1 or L2 sum; or under cosine the product with the query, and the reference's squared length."""
    base, own = row * references.shape[1], member * screen.queries.strides[0]
    sums = squares = simd.splat(0, np.float32, STEP)
    for start in range(0, formula.width, STEP):
        query = simd.load(screen.queries, own + 4 * start, np.float32, STEP)
        part = _step(references, base + 4 * start, formula.width - start)
        if formula.metric == COSINE:
            part -= simd.load(screen.offset, 4 * start, np.float32, STEP)
            sums += part * query
            squares += part * part
        else:
            part -= query
            sums += simd.absolute(part) if formula.metric == L1 else part * part
    return np.float64(simd.total(sums)), np.float64(simd.total(squares))


@inlined
def _step(references: Array, at: int, left: int) -> Any:
    if left >= STEP:
        return simd.load(references, at, np.float32, STEP)
    return simd.load_first(references, at, np.float32, STEP, left)
