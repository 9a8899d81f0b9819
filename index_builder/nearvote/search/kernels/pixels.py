"""Checking floats, and recognising those that are really 8-bit pixels."""

import numpy as np

from nearvote.contract import Array
from nearvote.runtime.jit import inlined, kernel


@inlined
def _undivided(value: float, divisor: float) -> float:
    """`value * divisor`, as the pixel that it came from if only the division's rounding separates the two."""
    product = value * divisor
    whole = np.rint(product)
    tolerance = 2.0**-23 if np.float32(value) == value else 2.0**-52
    is_pixel = (divisor != 1) & (whole <= 255) & (abs(product - whole) <= tolerance * whole)
    return float(whole) if is_pixel else product


@kernel
def undivide(vectors: Array, divisor: float, out: Array) -> bool:
    """Write `vectors * divisor` to `out`, bytes or float64. Stop with False at a row that `out` can't hold."""
    for row in range(vectors.shape[0]):
        held = True
        for column in range(vectors.shape[1]):
            value = _undivided(np.float64(vectors[row, column]), divisor)
            out[row, column] = min(max(value, 0.0), 255.0) if out.itemsize == 1 else value
            held &= out[row, column] == value
        if not held:
            return False
    return True


@kernel
def within(vectors: Array, limit: float) -> bool:
    """Whether every value is a number of at most that magnitude."""
    outside = 0
    for row in range(vectors.shape[0]):
        for column in range(vectors.shape[1]):
            outside += not abs(vectors[row, column]) <= limit
    return outside == 0
