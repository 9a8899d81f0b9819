"""Encoding references at a plan's levels, and laying the first level out cell by cell."""

import math
from typing import NamedTuple

import numpy as np

from nearvote.contract import Array
from nearvote.runtime import run_parts, step
from nearvote.search.kernels import aligned, aligned_empty, read_only
from nearvote.search.kernels.bounds import MIDDLE, STEP, TRAILER, Tables
from nearvote.search.kernels.distance import L1, LANES
from nearvote.search.kernels.encoding import encode
from nearvote.search.kernels.projection import Projection
from nearvote.search.kernels.tiles import BLOCK
from nearvote.search.references import References
from nearvote.search.sieve import levels
from nearvote.search.sieve.plan import Plan, coordinates_of
from nearvote.search.space import Space, chunks

_CELLS_PER_ROOT = 2  # cells, for each square root of the references
_TRAINING_PER_CELL, _ITERATIONS = 32, 10
_STRAY_SHARE = 0.0005  # of the sample, left outside the grid at each end, so that a stray value can't coarsen it
_STEP_RANGE = 64  # an L2 level's coarsest step against its finest; more would cost a query's weights their precision
_BOX_COMPONENTS = 16  # later ones vary as much within a cell as between cells
_COARSE_CELL = 8 * BLOCK  # references in a usual cell after joining
_PART = 512  # references that a thread encodes at a time


class Encoded(NamedTuple):
    """References in the order of their rows."""

    first: Array  # uint8, (n, first width + TRAILER)
    records: Array  # uint8, (n, bytes)
    cells: Array  # int64, (n,)


def cells_for(count: int) -> int:
    """How many cells are trained on that many references."""
    return min(_CELLS_PER_ROOT * math.isqrt(count), -(-count // BLOCK))


def train(space: Space, references: References, plan: Plan, threads: int) -> Tables:
    """Tables with a grid and cell centres, but no references yet."""
    from nearvote.search.reranking import k_means

    cells = cells_for(len(references.ids))
    starts, rows = levels.starts(plan.widths), references.sample(_TRAINING_PER_CELL * cells, seed=2)
    coordinates = np.empty((len(rows), starts[-1]), np.float32)

    def project(part: slice) -> None:
        coordinates[part], _ = coordinates_of(space, plan.projection, starts[-1], references.values[rows[part]])

    run_parts(project, len(rows), _PART, threads)
    width = plan.widths[0] + -plan.widths[0] % _interleaving(space.formula.metric)
    nothing = read_only(np.empty((0, 0), np.uint8))
    tables = Tables(
        read_only(starts),
        width,
        aligned(_grid(space.formula.metric, coordinates, starts, plan.widths)),
        residual_cosines=read_only(np.ones(len(plan.widths))),
        blocks=nothing,
        rows=read_only(np.empty(0, np.int32)),
        records=nothing,
        cells=read_only(np.zeros((cells, 2), np.int64)),
        centres=nothing,
        boxes=nothing,
    )
    centres = np.zeros((cells, starts[-1]), np.float32)
    padded = width + -width % LANES  # with zeros: FAISS takes twenty times as long over 4 coordinates as over 8
    centres[:, :padded] = k_means(np.clip(coordinates[:, :padded], -1e6, 1e6), cells, _ITERATIONS, threads)
    first = _encoded(space.formula.metric, plan.projection, tables, centres, np.zeros(cells)).first
    return tables._replace(centres=_centre_blocks(space.formula.metric, first))


def encode_all(space: Space, projection: Projection, tables: Tables, values: Array, threads: int) -> Encoded:
    """Encode references' values, and choose their cells."""
    count, starts = len(values), tables.starts
    first = np.empty((count, tables.first_width + TRAILER), np.uint8)
    whole = Encoded(first, aligned_empty((count, starts[-1] - starts[1])), np.empty(count, np.int64))

    def work(part: slice) -> None:
        coordinates, slack = coordinates_of(space, projection, starts[-1], values[part])
        for target, source in zip(
            whole, _encoded(space.formula.metric, projection, tables, coordinates, slack), strict=True
        ):
            target[part] = source
        advance(len(slack))

    with step("Encoding references", count) as advance:
        run_parts(work, count, _PART, threads)
    return whole


def pack(metric: int, tables: Tables, encoded: Encoded) -> Tables:
    """The tables, holding these references."""
    order = np.argsort(encoded.cells, kind="stable")
    sizes = np.bincount(encoded.cells, minlength=len(tables.cells))
    padded = sizes + -sizes % BLOCK
    cells = np.column_stack([np.cumsum(padded) - padded, sizes])
    rows = np.zeros(padded.sum(), np.int32)
    rows[_positions(cells)] = order
    return tables._replace(
        boxes=_boxes(metric, encoded.first[order], sizes),  # first, so that its copy is gone before the blocks exist
        blocks=_blocks(metric, encoded.first, rows),
        rows=read_only(rows),
        records=aligned(encoded.records),
        cells=read_only(cells),
    )


def subset(metric: int, tables: Tables, rows: Array, places: Array) -> Tables:
    """Tables whose first level holds only these rows, which are found at `places`."""
    positions, cells = places.T
    packed = pack(
        metric, *coarsened(metric, tables, Encoded(_gathered(metric, tables.blocks, positions), tables.records, cells))
    )
    return packed._replace(rows=read_only(rows.astype(np.int32)[packed.rows]))


def coarsened(metric: int, tables: Tables, encoded: Encoded) -> tuple[Tables, Encoded]:
    """Join cells that hold few of these references, since a visit to a cell costs as much as reading several blocks."""
    kept = np.unique(np.sort(encoded.cells)[::_COARSE_CELL])
    centres = _gathered(metric, tables.centres, np.arange(len(tables.cells)))
    points = (centres[:, :-TRAILER] - np.float32(MIDDLE)) * tables.grid[STEP, : tables.first_width].astype(np.float32)
    # einsum wakes no BLAS threads, which would spin beside the searches that follow.
    joins = np.argmin(np.square(points[kept]).sum(axis=1) - 2 * np.einsum("ik,jk", points, points[kept]), axis=1)
    coarse = tables._replace(cells=tables.cells[kept], centres=_centre_blocks(metric, centres[kept]))
    return coarse, encoded._replace(cells=joins[encoded.cells])


def places(tables: Tables) -> Array:
    """Each row's position in the blocks and its cell, (n, 2)."""
    positions = _positions(tables.cells)
    found = np.empty((len(positions), 2), np.int32)
    found[tables.rows[positions], 0] = positions
    found[tables.rows[positions], 1] = np.repeat(np.arange(len(tables.cells)), tables.cells[:, 1])
    return found


def _positions(cells: Array) -> Array:
    """The positions that hold references, rather than the padding that ends each cell."""
    starts, sizes = cells.T
    positions: Array = np.repeat(starts - (np.cumsum(sizes) - sizes), sizes) + np.arange(sizes.sum())
    return positions


def _boxes(metric: int, first: Array, sizes: Array) -> Array:
    """The boxes around cells of these sizes, whose references `first` holds one cell after another."""
    codes = first[:, :-TRAILER] if metric == L1 else first[:, :-TRAILER][:, :_BOX_COMPONENTS]
    occupied = np.flatnonzero(sizes)
    starts = (np.cumsum(sizes) - sizes)[occupied]
    limits = np.zeros((len(sizes) + -len(sizes) % BLOCK, codes.shape[1], 2), np.uint8)
    limits[occupied, :, 0], limits[occupied, :, 1] = (
        np.minimum.reduceat(codes, starts),
        np.maximum.reduceat(codes, starts),
    )
    slacks = np.zeros((len(limits), 1), np.float32)
    slacks[occupied] = np.maximum.reduceat(first[:, -TRAILER // 2 :].view(np.float32), starts)
    return aligned(
        np.hstack([_interleaved(limits.reshape(len(limits), -1), 1), _interleaved(slacks.view(np.uint8), 4)])
    )


def _grid(metric: int, coordinates: Array, starts: Array, widths: tuple[int, ...]) -> Array:
    low, high = np.quantile(coordinates[:8192], [_STRAY_SHARE, 1 - _STRAY_SHARE], axis=0).astype(float)
    origin, steps = (low + high) / 2, np.maximum((high - low) / (2 * MIDDLE - 1), 1e-9)
    for start, end, width in zip(starts, starts[1:], widths, strict=False):
        level, used = slice(start, end), slice(start, start + width)
        steps[level] = np.maximum(steps[level], steps[level].max() / (1 if metric == L1 else _STEP_RANGE))
        if metric == L1:  # put the least value, which blank backgrounds share, exactly on the grid
            origin[used] = low[used] + steps[used] * np.rint((origin[used] - low[used]) / steps[used])
    return np.stack([origin, steps, 1 / steps])


def _encoded(metric: int, projection: Projection, tables: Tables, coordinates: Array, slack: Array) -> Encoded:
    records, cells = np.empty(coordinates.shape, np.uint8), np.zeros(len(coordinates), np.int64)
    encode(metric, projection, tables, coordinates, slack, records, cells)
    end = tables.starts[1]
    return Encoded(
        np.hstack([records[:, : tables.first_width], records[:, end - TRAILER : end]]), records[:, end:], cells
    )


def _interleaving(metric: int) -> int:
    """How many of a reference's codes one vector lane compares at a time."""
    return 8 if metric == L1 else 2


def _blocks(metric: int, first: Array, rows: Array) -> Array:
    """Blocks of those rows of `first`, a whole number of blocks. A chunk at a time, to hold no further copy."""
    by_block = rows.reshape(-1, BLOCK)
    blocks = aligned_empty((len(by_block), BLOCK * first.shape[1]))
    for part in chunks(*blocks.shape):
        chosen = first[by_block[part].ravel()]
        codes, trailers = chosen[:, :-TRAILER], chosen[:, -TRAILER:]
        blocks[part] = np.hstack([_interleaved(codes, _interleaving(metric)), _interleaved(trailers, 4)])
    return read_only(blocks)


def _centre_blocks(metric: int, first: Array) -> Array:
    return _blocks(metric, first, np.arange(len(first) + -len(first) % BLOCK) % len(first))


def _interleaved(rows: Array, run: int) -> Array:
    """Turn each BLOCK rows into one, which takes `run` bytes from each in turn."""
    return rows.reshape(len(rows) // BLOCK, BLOCK, -1, run).transpose(0, 2, 1, 3).reshape(len(rows) // BLOCK, -1)


def _gathered(metric: int, blocks: Array, positions: Array) -> Array:
    """The inverse of `_blocks`, for some positions."""
    block, lane = np.divmod(positions, BLOCK)
    parts = (blocks[:, : -BLOCK * TRAILER], _interleaving(metric)), (blocks[:, -BLOCK * TRAILER :], 4)
    runs = (part.view(f"u{run}").reshape(len(blocks), -1, BLOCK)[block, :, lane] for part, run in parts)
    return np.hstack([np.ascontiguousarray(run).view(np.uint8) for run in runs])
