"""A transformer's two layers, linear and attention, for a block of tokens.

Activations are float32 rows in one array of bytes, `memory`. Weights are in another, as `layout.py` lays them out.
"""

import math
from typing import Any, cast

import numpy as np

from nearvote.contract import Array
from nearvote.features.encoders.kernels.layout import Linear, Scratch
from nearvote.features.encoders.kernels.products import COLUMNS, LANES, ROWS, Place, multiply_tile
from nearvote.runtime import simd
from nearvote.runtime.jit import inlined, subroutine, whole

LINE = 4 * LANES
"""The bytes of a vector of floats."""

# NumPy scalars, since numba compiles a callee anew for each literal that it is passed.
PLAIN, NORMALIZE, GELU = cast(list[int], list(np.arange(3)))  # what a linear layer does to its input first
NO, YES = cast(list[bool], [np.False_, np.True_])

BYTE_OFFSET = 128 if simd.UNSIGNED_BYTES else 0

# Least-squares fits. The first is 2^x for |x| <= 1/2, to 3e-6. The second is (Φ(x) - 1/2) / x for |x| <= _GELU_END,
# in 2 (x / _GELU_END)² - 1, which gives GELU to 2e-5.
_POWER_OF_TWO = (0.009560515, 0.055917081, 0.24024981, 0.69312196, 0.99999919)
_NORMAL_CDF = (
    *(-0.0016696049, 0.0048061616, -0.0065832167, 0.0099356623, -0.018161898),
    *(0.028704199, -0.040307658, 0.054662926, -0.07718203, 0.15690543),
)
_GELU_END = 4.5
_LEAST_EXPONENT = -60.0  # far enough from float32's least that no product is subnormal, which is slow


@inlined
def _floats(memory: Array, at: int) -> Any:
    return simd.load(memory, at, np.float32, LANES)


@inlined
def _every(value: float) -> Any:
    return simd.splat(value, np.float32, LANES)


@inlined
def _polynomial(coefficients: tuple[float, ...], x: Any) -> Any:
    value = _every(coefficients[0])
    for place in range(1, len(coefficients)):
        value = simd.multiply_add(value, x, _every(coefficients[place]))
    return value


@inlined
def _gelu(x: Any) -> Any:
    x = simd.greater(x, _every(-_GELU_END))
    held = simd.lesser(x, _every(_GELU_END))
    slope = _polynomial(_NORMAL_CDF, simd.multiply_add(held * held, _every(2 / _GELU_END**2), _every(-1.0)))
    return x * simd.multiply_add(held, slope, _every(0.5))


@inlined
def _power_of_two(x: Any) -> Any:
    x = simd.greater(x, _every(_LEAST_EXPONENT))
    exponent = simd.nearest_whole(x)
    bits = simd.convert(simd.multiply_add(exponent, _every(2.0**23), _every(127 * 2.0**23)), np.int32)
    return _polynomial(_POWER_OF_TWO, x - exponent) * simd.reinterpret(bits, np.float32)


@inlined
def _moments(memory: Array, row: int, width: int, epsilon: float) -> tuple[Any, Any]:
    """What layer normalisation subtracts from a row, and what it then multiplies it by."""
    sums = squares = _every(0.0)
    for at in range(row, row + 4 * width, LINE):
        sums += _floats(memory, at)
    mean = _every(simd.total(sums) / width)
    for at in range(row, row + 4 * width, LINE):
        gap = _floats(memory, at) - mean
        squares = simd.multiply_add(gap, gap, squares)
    return mean, _every(1 / math.sqrt(simd.total(squares) / width + epsilon))


@subroutine
def _activate(memory: Array, row: int, first: int, epsilon: float, weights: Array, layer: Linear, out: int) -> Any:
    """Write a row as the layer's weights take it. Return its least and greatest values."""
    simd.never_inline()
    mean, scale = _moments(memory, row, layer.inputs, epsilon) if first == NORMALIZE else (_every(0.0), _every(1.0))
    low = high = _every(0.0)
    for at in range(0, 4 * layer.inputs, LINE):
        value = _floats(memory, row + at)
        value = (_gelu(value) if first == GELU else (value - mean) * scale) * _floats(weights, layer.gains + at)
        simd.store(memory, out + at, value)
        low, high = simd.lesser(value, low), simd.greater(value, high)
    return -simd.greatest(_every(0.0) - low), simd.greatest(high)


@inlined
def _quantize(memory: Array, row: int, width: int, low: float, high: float, out: int, grid: int) -> None:
    """Round a row to 256 levels between its own extremes, so that no token's error depends on another's."""
    step = max(np.float64(high) - low, 1e-20) / 255
    simd.store(memory, grid, np.float32(step))
    simd.store(memory, grid + 4, np.float32(low + 128 * step))
    inverse, shift = _every(1 / step), _every(BYTE_OFFSET - 128.0)
    for column in range(0, width, LANES):
        level = simd.nearest_whole((_floats(memory, row + 4 * column) - _every(low)) * inverse) + shift
        simd.store(memory, out + column, simd.convert(simd.convert(level, np.int32), np.uint8))


@subroutine
def linear(
    memory: Array,
    source: Place,
    rows: int,
    first: int,
    epsilon: float,
    weights: Array,
    layer: Linear,
    target: Place,
    add: bool,
    scratch: Scratch,
) -> None:
    """Write or add `first(source) @ weights + bias` to `target`, for up to BLOCK rows."""
    simd.never_inline()
    steps = layer.inputs // 4 if layer.int8 else layer.inputs
    for row in range(rows):
        factors = scratch.factors + 4 * steps * row
        out = scratch.row if layer.int8 else factors
        low, high = _activate(memory, source.start + row * source.stride, first, epsilon, weights, layer, out)
        if layer.int8:
            _quantize(memory, out, layer.inputs, low, high, factors, scratch.grids + 8 * row)
    tile, panel_size = Place(scratch.tile, whole(4 * COLUMNS)), 4 * COLUMNS * steps
    ahead = (panel_size * ROWS // rows + 63) // 64 * 64
    for column in range(0, layer.outputs, COLUMNS):
        panel = Place(layer.panels + 4 * steps * column, whole(4 * COLUMNS))
        columns = min(COLUMNS, layer.outputs - column)
        for top in range(0, rows, ROWS):
            for at in range(top // ROWS * ahead, min((top // ROWS + 1) * ahead, panel_size), 64):
                simd.prefetch(weights, panel.start + panel_size + at)
            left, height = Place(scratch.factors + 4 * steps * top, 4 * steps), min(ROWS, rows - top)
            multiply_tile(memory, left, height, weights, panel, columns, steps, tile, layer.int8 != 0)
            for at in range(0, 4 * columns, LINE):
                terms, size = layer.terms + 4 * column + at, 4 * layer.outputs
                scale, total = _floats(weights, terms), _floats(weights, terms + size)
                bias, correction = _floats(weights, terms + 2 * size), _floats(weights, terms + 3 * size)
                for row in range(height):
                    value = _floats(memory, tile.start + row * tile.stride + at)
                    if layer.int8:
                        grid = scratch.grids + 8 * (top + row)
                        exact = simd.reinterpret(value, np.int32) - simd.reinterpret(correction, np.int32)
                        step = _every(simd.load_one(memory, grid, np.float32)) * scale
                        base = simd.multiply_add(_every(simd.load_one(memory, grid + 4, np.float32)), total, bias)
                        value = simd.multiply_add(simd.convert(exact, np.float32), step, base)
                    else:
                        value += bias
                    out = target.start + (top + row) * target.stride + 4 * column + at
                    simd.store(memory, out, value + _floats(memory, out) if add else value)


@subroutine
def attend(
    memory: Array, queries: Place, rows: int, keys: Place, values: Place, count: int, width: int, at: int
) -> None:
    """Replace one head's queries, which are `width` wide, with what they find in `count` tokens.

    The queries are scaled for powers of two, and `keys` is transposed. `at` is room for scores, values and sums.
    """
    simd.never_inline()
    scores = Place(at, (count + LANES - 1) // LANES * LINE)
    found = Place(at + ROWS * scores.stride, 4 * width)
    for top in range(0, rows, ROWS):
        left, height = Place(queries.start + top * queries.stride, queries.stride), min(ROWS, rows - top)
        _multiply(memory, left, height, keys, width, scores)
        for row in range(height):
            start = scores.start + row * scores.stride
            simd.store(memory, found.start + ROWS * found.stride + 4 * row, _exponentiate(memory, start, count))
        _multiply(memory, scores, height, values, count, found)
        for row in range(height):
            scale = _every(1 / simd.load_one(memory, found.start + ROWS * found.stride + 4 * row, np.float32))
            for column in range(0, found.stride, LINE):
                value = _floats(memory, found.start + row * found.stride + column)
                simd.store(memory, left.start + row * left.stride + column, value * scale)


@inlined
def _multiply(memory: Array, left: Place, rows: int, right: Place, steps: int, out: Place) -> None:
    """Fill whole rows of `out` with a product of floats."""
    for at in range(0, out.stride, 4 * COLUMNS):
        some, their_sums = Place(right.start + at, right.stride), Place(out.start + at, out.stride)
        multiply_tile(memory, left, rows, memory, some, (out.stride - at) // 4, steps, their_sums, NO)


@inlined
def _exponentiate(memory: Array, scores: int, count: int) -> Any:
    """Replace each score with `2^(score - greatest)`, and return their sum. The rest of the last vector is lost."""
    end = scores + (count + LANES - 1) // LANES * LINE
    for at in range(scores + 4 * count, end, 4):
        simd.store(memory, at, np.float32(-np.inf))
    top, sums = _floats(memory, scores), _every(0.0)
    for at in range(scores + LINE, end, LINE):
        top = simd.greater(_floats(memory, at), top)
    top = _every(simd.greatest(top))
    for at in range(scores, end, LINE):
        weight = _power_of_two(_floats(memory, at) - top)
        simd.store(memory, at, weight)
        sums += weight
    return simd.total(sums)
