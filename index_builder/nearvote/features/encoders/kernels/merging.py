"""Fewer tokens in the later blocks. Each picture keeps those that its own class token attends to most.

Every other token is merged into the kept one that is most like it. A merged token counts for all its patches, in
attention and in later merges, as in ToMe (Bolya and others, 2023).
"""

import math

import numpy as np

from nearvote.contract import Array
from nearvote.features.encoders.kernels.layers import LINE, every, floats, weigh
from nearvote.features.encoders.kernels.layout import Scratch, Shape, State
from nearvote.features.encoders.kernels.products import Place
from nearvote.runtime import simd
from nearvote.runtime.jit import inlined, subroutine, whole


@subroutine
def _dot(memory: Array, first: int, second: int, width: int) -> float:
    sums = every(0.0)
    for at in range(0, 4 * width, LINE):
        sums = simd.multiply_add(floats(memory, first + at), floats(memory, second + at), sums)
    return float(simd.total(sums))


@inlined
def _number(memory: Array, start: int, place: int) -> float:
    return simd.load_one(memory, start + 4 * place, np.float32)  # type: ignore[no-any-return]


@subroutine
def choose_groups(
    memory: Array, shape: Shape, old: State, count: int, kept: int, scratch: Scratch, groups: Array, notes: Array
) -> None:
    """Give each of `count` tokens its place among the `kept`. `notes` is room for a float a token."""
    simd.never_inline()
    for token in range(count):
        notes[token] = 0
    for at in range(0, shape.heads * shape.head_width, shape.head_width):
        query, keys = Place(old.projections + 4 * at, whole(0)), Place(old.keys + at * old.key_stride, old.key_stride)
        weigh(memory, query, whole(1), keys, old.sizes, count, shape.head_width, scratch.scores)
        for token in range(count):
            notes[token] += _number(memory, scratch.scores, token)
    notes[0], places = np.inf, 0
    for token in range(count):
        rank = 0
        for other in range(count):
            rank += (notes[other] > notes[token]) | ((notes[other] == notes[token]) & (other < token))
        groups[token] = places if rank < kept and places < kept else -1
        places += groups[token] >= 0

    size = 4 * shape.width
    for token in range(count):  # the inverse lengths of the kept patches, and 0 for all others
        row = old.tokens + size * token
        notes[token] = 1 / math.sqrt(_dot(memory, row, row, shape.width)) if groups[token] > 0 else 0
    for token in range(count):
        if groups[token] < 0:
            best, groups[token] = -np.inf, kept - 1
            for other in range(count):
                if notes[other]:
                    product = _dot(memory, old.tokens + size * token, old.tokens + size * other, shape.width)
                    if product * notes[other] > best:
                        best, groups[token] = product * notes[other], groups[other]


@subroutine
def merge(
    memory: Array,
    source: Place,
    sizes: int,
    groups: Array,
    first: int,
    rows: int,
    width: int,
    target: Place,
    totals: int,
) -> None:
    """Fill `target` with the weighted means of `rows` groups from `first` on, and `totals` with their sizes."""
    simd.never_inline()
    for row in range(rows):
        simd.store(memory, totals + 4 * row, np.float32(0))
    for token in range(len(groups)):
        row = groups[token] - first
        if 0 <= row < rows:
            size, so_far = _number(memory, sizes, token), _number(memory, totals, row)
            simd.store(memory, totals + 4 * row, size + so_far)
            share, out = every(size / (size + so_far)), target.start + row * target.stride
            for at in range(0, 4 * width, LINE):
                value = floats(memory, source.start + token * source.stride + at)
                if so_far:
                    value = simd.multiply_add(value - floats(memory, out + at), share, floats(memory, out + at))
                simd.store(memory, out + at, value)
