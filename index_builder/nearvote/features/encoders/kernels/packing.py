"""Weights laid out for `products.py`, and rounded to int8 in a way that every processor multiplies alike."""

import math

import numpy as np

from nearvote.contract import Array
from nearvote.features.encoders.kernels.layers import BYTE_OFFSET
from nearvote.features.encoders.kernels.layout import Linear, round_up, view
from nearvote.features.encoders.kernels.products import COLUMNS
from nearvote.runtime.jit import kernel


def pack(matrix: Array, bias: Array, layer: Linear, weights: Array) -> None:
    """Write a layer's (outputs, inputs) matrix and its bias into the weights."""
    if matrix.shape != (layer.outputs, layer.inputs):
        raise ValueError(f"a matrix of shape {matrix.shape} does not fit config.json")
    if not np.isfinite(matrix).all():  # rounding would hide it
        raise ValueError("some of them are not finite")
    gains, terms = view(weights, layer.gains, layer.inputs), view(weights, layer.terms, 4, layer.outputs)
    terms[2], count = bias, round_up(layer.outputs, COLUMNS) // COLUMNS
    if layer.int8:
        panels = view(weights, layer.panels, count, layer.inputs // 4, COLUMNS, 1).view(np.int8)
        _quantize(np.ascontiguousarray(matrix, np.float32), gains, terms, panels)
    else:
        gains[:] = 1
        padded = np.pad(matrix, ((0, count * COLUMNS - layer.outputs), (0, 0)))
        view(weights, layer.panels, count, layer.inputs, COLUMNS)[:] = padded.reshape(count, COLUMNS, -1).mT


@kernel
def _quantize(matrix: Array, gains: Array, terms: Array, panels: Array) -> None:
    """Round (outputs, inputs) weights into int8 `panels`, and fill the gains and all terms but the bias.

    A few inputs are far larger than the rest, and have small weights. Gains of the root of each input's weight even
    out both, as SmoothQuant does, but need no sample of images.

    AVX2 adds products in pairs, in 16 bits that saturate. So the scale holds each pair of weights of one sign to a sum
    of 128, which halves the error that 7-bit weights would have.
    """
    outputs, inputs = matrix.shape
    inverses = np.zeros(inputs, np.float32)
    for output in range(outputs):
        for place in range(inputs):
            inverses[place] += matrix[output, place] * matrix[output, place]
    for place in range(inputs):
        gains[place] = math.sqrt(math.sqrt(inverses[place]))
        inverses[place] = 1 / gains[place] if gains[place] else 0
    for output in range(outputs):
        reach = np.float32(1e-30)
        for place in range(0, inputs, 2):
            first, second = matrix[output, place] * inverses[place], matrix[output, place + 1] * inverses[place + 1]
            reach = max(reach, abs(first), abs(second), abs(first + second))
        factor, total = np.float32(127) / reach, 0
        for place in range(inputs):
            level = np.int32(np.rint(matrix[output, place] * inverses[place] * factor))
            panels[output // COLUMNS, place // 4, output % COLUMNS, place % 4] = level
            total += int(level)
        terms[0, output], terms[1, output] = 1 / factor, total / factor
        terms[3, output] = np.int32(BYTE_OFFSET * total).view(np.float32)
