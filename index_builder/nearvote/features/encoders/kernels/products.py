"""Matrix products, a register tile at a time, in float32 or in int8.

Both types take the same steps. A step multiplies four bytes of each left-hand row, which are one float or four int8, by
a line of the right-hand matrix that holds four bytes for each column. That matrix lies in panels of COLUMNS columns.
"""

from typing import Any, NamedTuple

import numpy as np

from nearvote.contract import Array
from nearvote.runtime import simd
from nearvote.runtime.jit import inlined, subroutine

LANES = 16
"""Every width is a multiple of this."""

ROWS, COLUMNS = 6, 64 if simd.LARGE_REGISTERS else LANES  # a tile's sums fill three quarters of the registers


class Place(NamedTuple):
    """Where a matrix lies in an array of bytes."""

    start: int
    stride: int


@subroutine
def multiply_tile(
    memory: Array, left: Place, rows: int, matrix: Array, right: Place, columns: int, steps: int, out: Place, int8: bool
) -> None:
    """Up to ROWS rows of `left` times up to COLUMNS columns of `right`. All ROWS rows of `out` are written.

    `left` and `out` lie in `memory`, and `right` in `matrix`.
    """
    simd.never_inline()
    if columns >= COLUMNS and int8:
        _tile(memory, left, rows, matrix, right, steps, out, np.int32, COLUMNS)
    elif columns >= COLUMNS:
        _tile(memory, left, rows, matrix, right, steps, out, np.float32, COLUMNS)
    else:
        for at in range(0, 4 * columns, 4 * LANES):
            some, their_sums = Place(right.start + at, right.stride), Place(out.start + at, out.stride)
            if int8:
                _tile(memory, left, rows, matrix, some, steps, their_sums, np.int32, LANES)
            else:
                _tile(memory, left, rows, matrix, some, steps, their_sums, np.float32, LANES)


@inlined
def _tile(
    memory: Array, left: Place, rows: int, matrix: Array, right: Place, steps: int, out: Place, dtype: Any, lanes: int
) -> None:
    a = b = c = d = e = f = simd.splat(0, dtype, lanes)
    for step in range(steps):
        line = simd.load(matrix, right.start + step * right.stride, dtype, lanes)
        at, last = left.start + 4 * step, rows - 1
        a = _step(memory, at, line, a, dtype, lanes)
        b = _step(memory, at + min(1, last) * left.stride, line, b, dtype, lanes)
        c = _step(memory, at + min(2, last) * left.stride, line, c, dtype, lanes)
        d = _step(memory, at + min(3, last) * left.stride, line, d, dtype, lanes)
        e = _step(memory, at + min(4, last) * left.stride, line, e, dtype, lanes)
        f = _step(memory, at + min(5, last) * left.stride, line, f, dtype, lanes)
    simd.store(memory, out.start, a)
    simd.store(memory, out.start + out.stride, b)
    simd.store(memory, out.start + 2 * out.stride, c)
    simd.store(memory, out.start + 3 * out.stride, d)
    simd.store(memory, out.start + 4 * out.stride, e)
    simd.store(memory, out.start + 5 * out.stride, f)


@inlined
def _step(memory: Array, at: int, line: Any, sums: Any, dtype: Any, lanes: int) -> Any:
    return simd.multiply_add(simd.splat(simd.load_one(memory, at, dtype), dtype, lanes), line, sums)
