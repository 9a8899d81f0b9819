"""The innermost loops: a block of BLOCK interleaved integer vectors against four queries, or against one.

Four at a time, the block is loaded once for all of them, and the multipliers rather than the loads set the pace.
`block`, `at` and `place` are offsets in bytes. Each query's BLOCK int32 sums go to its own row of `out`.
"""

from typing import Any

import numpy as np

from nearvote.contract import Array
from nearvote.runtime.jit import inlined
from nearvote.search.kernels import simd

BLOCK = 16
TILE = 4
Offsets = tuple[int, int, int, int]


@inlined
def multiply_four(
    table: Array, block: int, dtype: Any, width: int, queries: Array, at: Offsets, out: Array, place: int
) -> None:
    """Dot products with int16 queries. The block holds `dtype`, interleaved in pairs."""
    a = b = c = d = simd.splat(0, np.int32, BLOCK)
    for pair in range(width // 2):
        values = simd.convert(simd.load(table, block + 2 * BLOCK * table.itemsize * pair, dtype, 32), np.int16)
        a += simd.multiply_pairs(values, simd.load_repeated(queries, at[0] + 4 * pair, np.int32, np.int16, 32))
        b += simd.multiply_pairs(values, simd.load_repeated(queries, at[1] + 4 * pair, np.int32, np.int16, 32))
        c += simd.multiply_pairs(values, simd.load_repeated(queries, at[2] + 4 * pair, np.int32, np.int16, 32))
        d += simd.multiply_pairs(values, simd.load_repeated(queries, at[3] + 4 * pair, np.int32, np.int16, 32))
    simd.store_rows(out, place, a, b, c, d)


@inlined
def multiply_one(table: Array, block: int, dtype: Any, width: int, queries: Array, at: int) -> Any:
    """`multiply_four` for one query, returning its sums."""
    sums = simd.splat(0, np.int32, BLOCK)
    for pair in range(width // 2):
        values = simd.convert(simd.load(table, block + 2 * BLOCK * table.itemsize * pair, dtype, 32), np.int16)
        sums += simd.multiply_pairs(values, simd.load_repeated(queries, at + 4 * pair, np.int32, np.int16, 32))
    return sums


@inlined
def subtract_four(table: Array, block: int, width: int, queries: Array, at: Offsets, out: Array, place: int) -> None:
    """L1 distances to uint8 queries. The block holds uint8, interleaved in eights. Half of it fills the registers."""
    for half in range(2):
        a = b = c = d = simd.splat(0, np.int64, 8)
        for start in range(0, width, 8):
            values = simd.load(table, block + BLOCK * start + 64 * half, np.uint8, 64)
            a += simd.sum_differences(values, simd.load_repeated(queries, at[0] + start, np.int64, np.uint8, 64))
            b += simd.sum_differences(values, simd.load_repeated(queries, at[1] + start, np.int64, np.uint8, 64))
            c += simd.sum_differences(values, simd.load_repeated(queries, at[2] + start, np.int64, np.uint8, 64))
            d += simd.sum_differences(values, simd.load_repeated(queries, at[3] + start, np.int64, np.uint8, 64))
        simd.store_rows(out, place + 32 * half, a, b, c, d)


@inlined
def subtract_one(table: Array, block: int, width: int, queries: Array, at: int) -> Any:
    """`subtract_four` for one query, returning its sums."""
    sums = simd.splat(0, np.int64, BLOCK)
    for start in range(0, width, 8):
        values = simd.load(table, block + BLOCK * start, np.uint8, 128)
        sums += simd.sum_differences(values, simd.load_repeated(queries, at + start, np.int64, np.uint8, 128))
    return simd.convert(sums, np.int32)
