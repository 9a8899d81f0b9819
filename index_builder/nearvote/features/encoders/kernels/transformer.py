"""One picture's way through the network, in stages.

Stage 0 embeds the patches. Stage s takes tokens through block s - 1 and computes their queries, keys and values for
block s. Tokens meet only in attention, which reads what the stage before wrote. So threads can share a stage's tokens,
and need wait for each other only between stages.
"""

import numpy as np

from nearvote.contract import Array
from nearvote.features.encoders.kernels.layers import GELU, NO, NORMALIZE, PLAIN, YES, attend, linear
from nearvote.features.encoders.kernels.layout import BLOCK, Linear, Scratch, Shape, State
from nearvote.features.encoders.kernels.merging import choose_groups, merge
from nearvote.features.encoders.kernels.products import ROWS, Place
from nearvote.runtime import simd
from nearvote.runtime.jit import inlined, kernel, subroutine

_TRANSPOSED = 16  # rows at a time


@kernel
def run_stages(
    memory: Array,
    weights: Array,
    layers: Array,
    shape: Shape,
    states: tuple[State, State],
    counts: Array,
    stages: tuple[int, int],
    share: tuple[int, int],
    scratch: Scratch,
) -> None:
    """Run a range of stages, for the share (i, n) of their tokens. Stage s leaves `counts[s]` in `states[s % 2]`.

    Each row of `layers` is a `Linear`: the patch embedding, and then four for each block.
    """
    groups, notes = np.empty(counts[0], np.int64), np.empty(counts[0], np.float32)
    for stage in range(stages[0], stages[1]):
        old, new = states[(stage + 1) % 2], states[stage % 2]
        count, kept = counts[max(0, stage - 1)], counts[stage]
        for token in range(count):
            groups[token] = token
        if 1 < kept < count:  # every thread works this out for itself, which is quicker than waiting for one
            choose_groups(memory, shape, old, count, kept, scratch, groups, notes)
        tiles = (kept + ROWS - 1) // ROWS
        passes = (kept + BLOCK * share[1] - 1) // (BLOCK * share[1])
        for part in range(share[0] * passes, (share[0] + 1) * passes):
            top = tiles * part // (passes * share[1]) * ROWS
            rows = min(tiles * (part + 1) // (passes * share[1]) * ROWS, kept) - top
            if rows > 0:
                _advance(memory, weights, layers, shape, stage, old, groups[:count], new, top, rows, scratch)


@inlined
def _layer(layers: Array, row: int) -> Linear:
    return Linear(layers[row, 0], layers[row, 1], layers[row, 2], layers[row, 3], layers[row, 4], layers[row, 5])


@subroutine
def _advance(
    memory: Array,
    weights: Array,
    layers: Array,
    shape: Shape,
    stage: int,
    old: State,
    groups: Array,
    new: State,
    top: int,
    rows: int,
    scratch: Scratch,
) -> None:
    """One stage, for `rows` of the new tokens from `top` on."""
    inner, epsilon = shape.heads * shape.head_width, shape.epsilon
    tokens = Place(new.tokens + 4 * shape.width * top, 4 * shape.width)
    if stage == 0:  # the tokens already hold their positions' embeddings
        embedding = _layer(layers, 0)
        patches = Place(old.projections + 4 * embedding.inputs * top, 4 * embedding.inputs)
        linear(memory, patches, rows, PLAIN, epsilon, weights, embedding, tokens, YES, scratch)
    else:
        # Merged tokens ask their questions together, but still find the keys and values of all.
        queries, sizes = Place(scratch.queries, 4 * inner), new.sizes + 4 * top
        merge(memory, Place(old.tokens, tokens.stride), old.sizes, groups, top, rows, shape.width, tokens, sizes)
        merge(memory, Place(old.projections, 12 * inner), old.sizes, groups, top, rows, inner, queries, sizes)
        for at in range(0, inner, shape.head_width):
            own = Place(queries.start + 4 * at, queries.stride)
            keys = Place(old.keys + at * old.key_stride, old.key_stride)
            values = Place(old.projections + 4 * (2 * inner + at), 12 * inner)
            attend(memory, own, rows, keys, values, old.sizes, len(groups), shape.head_width, scratch.scores)
        expansion = _layer(layers, 4 * stage - 1)
        hidden = Place(scratch.hidden, 4 * expansion.outputs)
        linear(memory, queries, rows, PLAIN, epsilon, weights, _layer(layers, 4 * stage - 2), tokens, YES, scratch)
        linear(memory, tokens, rows, NORMALIZE, epsilon, weights, expansion, hidden, NO, scratch)
        linear(memory, hidden, rows, GELU, epsilon, weights, _layer(layers, 4 * stage), tokens, YES, scratch)
    if stage < shape.blocks:
        projections = Place(new.projections + 12 * inner * top, 12 * inner)
        linear(
            memory, tokens, rows, NORMALIZE, epsilon, weights, _layer(layers, 4 * stage + 1), projections, NO, scratch
        )
        for first in range(0, rows, _TRANSPOSED):
            for column in range(inner):
                for row in range(first, min(first + _TRANSPOSED, rows)):
                    key = simd.load_one(
                        memory, projections.start + row * projections.stride + 4 * (inner + column), np.float32
                    )
                    simd.store(memory, new.keys + column * new.key_stride + 4 * (top + row), key)
