"""One picture's way through the network, in stages.

Stage 0 embeds the patches. Stage s takes tokens through block s - 1 and computes their queries, keys and values for
block s. Tokens meet only in attention, which reads what the stage before wrote. So threads can share a stage's tokens,
and need wait for each other only between stages.
"""

import numpy as np

from nearvote.contract import Array
from nearvote.features.encoders.kernels.layers import GELU, NO, NORMALIZE, PLAIN, YES, attend, linear
from nearvote.features.encoders.kernels.layout import BLOCK, Linear, Projections, Scratch, Shape, State
from nearvote.features.encoders.kernels.products import ROWS, Place
from nearvote.runtime import simd
from nearvote.runtime.jit import inlined, kernel, subroutine


@kernel
def run_stages(
    memory: Array,
    weights: Array,
    layers: Array,
    shape: Shape,
    state: State,
    stages: tuple[int, int],
    share: tuple[int, int],
    scratch: Scratch,
) -> None:
    """Run a range of stages, for the share (i, n) of their tokens.

    Each row of `layers` is a `Linear`: the patch embedding, and then four for each block.
    """
    for stage in range(stages[0], stages[1]):
        count = shape.tokens if stage < shape.blocks else 1  # of the last block, only the class token is read
        tiles = (count + ROWS - 1) // ROWS
        passes = (count + BLOCK * share[1] - 1) // (BLOCK * share[1])
        for part in range(share[0] * passes, (share[0] + 1) * passes):
            top = tiles * part // (passes * share[1]) * ROWS
            rows = min(tiles * (part + 1) // (passes * share[1]) * ROWS, count) - top
            if rows > 0:
                _advance(memory, weights, layers, shape, state, stage, top, rows, scratch)


@inlined
def _layer(layers: Array, row: int) -> Linear:
    return Linear(layers[row, 0], layers[row, 1], layers[row, 2], layers[row, 3], layers[row, 4], layers[row, 5])


@subroutine
def _advance(
    memory: Array,
    weights: Array,
    layers: Array,
    shape: Shape,
    state: State,
    stage: int,
    top: int,
    rows: int,
    scratch: Scratch,
) -> None:
    """One stage, for `rows` tokens from `top` on."""
    old, new = (state.even, state.odd) if stage % 2 else (state.odd, state.even)
    inner, epsilon = shape.heads * shape.head_width, shape.epsilon
    tokens = Place(state.tokens + 4 * shape.width * top, 4 * shape.width)
    if stage == 0:  # the tokens already hold their positions' embeddings
        embedding = _layer(layers, 0)
        patches = Place(old.rows + 4 * embedding.inputs * top, 4 * embedding.inputs)
        linear(memory, patches, rows, PLAIN, epsilon, weights, embedding, tokens, YES, scratch)
    else:
        queries = Place(old.rows + 12 * inner * top, 12 * inner)
        for at in range(0, inner, shape.head_width):
            own = Place(queries.start + 4 * at, queries.stride)
            keys = Place(old.keys + at * old.key_stride, old.key_stride)
            values = Place(old.rows + 4 * (2 * inner + at), queries.stride)
            attend(memory, own, rows, keys, values, shape.tokens, shape.head_width, scratch.scores)
        expansion = _layer(layers, 4 * stage - 1)
        hidden = Place(scratch.hidden, 4 * expansion.outputs)
        linear(memory, queries, rows, PLAIN, epsilon, weights, _layer(layers, 4 * stage - 2), tokens, YES, scratch)
        linear(memory, tokens, rows, NORMALIZE, epsilon, weights, expansion, hidden, NO, scratch)
        linear(memory, hidden, rows, GELU, epsilon, weights, _layer(layers, 4 * stage), tokens, YES, scratch)
    if stage < shape.blocks:
        projected = Place(new.rows + 12 * inner * top, 12 * inner)
        linear(memory, tokens, rows, NORMALIZE, epsilon, weights, _layer(layers, 4 * stage + 1), projected, NO, scratch)
        _transpose_keys(memory, new, inner, top, rows)


@inlined
def _transpose_keys(memory: Array, projections: Projections, inner: int, top: int, rows: int) -> None:
    for token in range(top, top + rows):
        key, column = projections.rows + 4 * inner * (3 * token + 1), projections.keys + 4 * token
        for place in range(inner):
            simd.store(
                memory, column + place * projections.key_stride, simd.load_one(memory, key + 4 * place, np.float32)
            )
