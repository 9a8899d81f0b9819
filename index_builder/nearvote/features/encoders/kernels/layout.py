"""Where things lie. Kernels take two arrays of bytes, the weights and one picture's memory, and offsets into them."""

from typing import NamedTuple

import numpy as np

from nearvote.contract import Array
from nearvote.features.encoders.kernels.products import COLUMNS, LANES, ROWS

BLOCK = 22 * ROWS
"""The most tokens that pass through a layer together. Their activations stay in a core's own cache."""

_CACHE_LINE = 64


class Shape(NamedTuple):
    """A network's dimensions."""

    tokens: int
    width: int
    heads: int
    head_width: int
    blocks: int
    epsilon: float


class Linear(NamedTuple):
    """Where a linear layer lies in the weights."""

    inputs: int
    outputs: int
    int8: int
    panels: int
    gains: int  # a factor for each input
    terms: int  # four rows, with for each output: its scale, the sum of its weights, its bias, and an int32 correction


class Projections(NamedTuple):
    """Where a stage leaves the tokens' queries, keys and values."""

    rows: int  # all three, for each token
    keys: int  # once more, transposed
    key_stride: int


class State(NamedTuple):
    """Where a picture lies in the memory. A stage reads the projections of the one before, while it writes its own."""

    tokens: int
    even: Projections
    odd: Projections  # before stage 0, its rows hold the patches' pixels


class Scratch(NamedTuple):
    """Where one thread keeps its intermediate values in the memory."""

    row: int
    factors: int  # a block's inputs, ready to be multiplied
    grids: int  # for each of them, the step and the middle of its quantisation
    tile: int
    scores: int
    hidden: int


class Arena:
    """Hands out the offsets of one array, each at the start of a cache line."""

    def __init__(self) -> None:
        self._size = 0

    def take(self, words: int) -> int:
        """Room for so many values of four bytes."""
        start, self._size = self._size, self._size + round_up(4 * words, _CACHE_LINE)
        return start

    def allocate(self) -> Array:
        """The array, as zero bytes."""
        spare = np.zeros(self._size + _CACHE_LINE, np.uint8)
        return spare[-spare.ctypes.data % _CACHE_LINE :][: self._size]

    def linear(self, inputs: int, outputs: int, int8: bool) -> Linear:
        """Room for a layer's weights."""
        panels = self.take(round_up(outputs, COLUMNS) * inputs // (4 if int8 else 1))
        return Linear(inputs, outputs, int(int8), panels, self.take(inputs), self.take(4 * outputs))

    def state(self, shape: Shape, patch_values: int) -> State:
        """Room for one picture."""
        inner = shape.heads * shape.head_width
        padded = (
            round_up(shape.tokens, LANES) | LANES
        )  # an odd number of cache lines, so that rows fall in different sets
        rows = shape.tokens * max(3 * inner, patch_values)
        even, odd = (Projections(self.take(rows), self.take(inner * padded), 4 * padded) for _ in range(2))
        return State(self.take(shape.tokens * shape.width), even, odd)

    def scratch(self, shape: Shape, widest: int) -> Scratch:
        """Room for one thread, where no layer takes more than `widest` inputs."""
        rows, scores = min(shape.tokens, BLOCK), ROWS * (round_up(shape.tokens, LANES) + shape.head_width + 1)
        return Scratch(*map(self.take, (widest, rows * widest, 2 * rows, ROWS * COLUMNS, scores, rows * widest)))


def round_up(count: int, multiple: int) -> int:
    """The least multiple that is not below `count`."""
    return -(-count // multiple) * multiple


def view(memory: Array, start: int, *shape: int) -> Array:
    """The floats that lie at an offset."""
    return np.ndarray(shape, np.float32, memory.data, start)
