"""The innermost loops: a block of BLOCK interleaved integer vectors against four queries, or against one.

Four at a time, the block is loaded once for all of them, and the multipliers rather than the loads set the pace.
`block`, `at` and `place` are offsets in bytes. Each query's BLOCK int32 sums go to its own row of `out`.
"""

from typing import Any

import numpy as np

from nearvote.contract import Array
from nearvote.runtime import simd
from nearvote.runtime.jit import inlined

BLOCK = 16
TILE = 4
_AHEAD = 2048  # bytes
Offsets = tuple[int, int, int, int]

# Coordinates in one step of a product. A sum waits several cycles for its last addition, so a step keeps as many sums
# going as the registers hold. It may run past the width, where the queries must hold zeros.
_ONE, _FOUR = 8, 4 if simd.LARGE_REGISTERS else 2
_ONE_LANES, _ONE_SUMS, _FOUR_LANES, _FOUR_SUMS = BLOCK * _ONE, BLOCK * _ONE // 2, BLOCK * _FOUR, BLOCK * _FOUR // 2


@inlined
def multiply_four(
    table: Array, block: int, dtype: Any, width: int, queries: Array, at: Offsets, out: Array, place: int
) -> None:
    """Dot products with int16 queries. The block holds `dtype`, interleaved in pairs."""
    a = b = c = d = simd.splat(0, np.int32, _FOUR_SUMS)
    for start in range(0, width, _FOUR):
        values = simd.convert(simd.load(table, block + BLOCK * table.itemsize * start, dtype, _FOUR_LANES), np.int16)
        a += simd.multiply_pairs(values, _pairs(queries, at[0] + 2 * start))
        b += simd.multiply_pairs(values, _pairs(queries, at[1] + 2 * start))
        c += simd.multiply_pairs(values, _pairs(queries, at[2] + 2 * start))
        d += simd.multiply_pairs(values, _pairs(queries, at[3] + 2 * start))
    simd.store_rows(
        out, place, simd.folded(a, BLOCK), simd.folded(b, BLOCK), simd.folded(c, BLOCK), simd.folded(d, BLOCK)
    )


@inlined
def _pairs(queries: Array, at: int) -> Any:
    return simd.load_repeated(queries, at, np.int32, BLOCK, np.int16, _FOUR_LANES)


@inlined
def multiply_one(table: Array, block: int, dtype: Any, width: int, queries: Array, at: int) -> Any:
    """`multiply_four` for one query, returning its sums."""
    sums = simd.splat(0, np.int32, _ONE_SUMS)
    for start in range(0, width, _ONE):
        values = simd.convert(simd.load(table, block + BLOCK * table.itemsize * start, dtype, _ONE_LANES), np.int16)
        pairs = simd.load_repeated(queries, at + 2 * start, np.int32, BLOCK, np.int16, _ONE_LANES)
        sums += simd.multiply_pairs(values, pairs)
    return simd.folded(sums, BLOCK)


@inlined
def subtract_four(table: Array, block: int, width: int, queries: Array, at: Offsets, out: Array, place: int) -> None:
    """L1 distances to uint8 queries. The block holds uint8, interleaved in eights. Half of it fills the registers."""
    for half in range(2):
        a = b = c = d = simd.splat(0, np.int64, 8)
        for start in range(0, width, 8):
            values = simd.load(table, block + BLOCK * start + 64 * half, np.uint8, 64)
            a += simd.sum_differences(values, simd.load_repeated(queries, at[0] + start, np.int64, 8, np.uint8, 64))
            b += simd.sum_differences(values, simd.load_repeated(queries, at[1] + start, np.int64, 8, np.uint8, 64))
            c += simd.sum_differences(values, simd.load_repeated(queries, at[2] + start, np.int64, 8, np.uint8, 64))
            d += simd.sum_differences(values, simd.load_repeated(queries, at[3] + start, np.int64, 8, np.uint8, 64))
        simd.store_rows(out, place + 32 * half, a, b, c, d)


@inlined
def subtract_one(table: Array, block: int, width: int, queries: Array, at: int) -> Any:
    """`subtract_four` for one query, returning its sums."""
    sums = simd.splat(0, np.int64, BLOCK)
    for start in range(0, width, 8):
        values = simd.load(table, block + BLOCK * start, np.uint8, 128)
        for line in (0, 64):  # this loop outruns the processor's own prefetching from memory
            simd.prefetch(table, block + BLOCK * start + line + _AHEAD)
        sums += simd.sum_differences(values, simd.load_repeated(queries, at + start, np.int64, BLOCK, np.uint8, 128))
    return simd.convert(sums, np.int32)
