"""The sieve's build-time kernels: writing references' records, and measuring what calibration needs."""

import numpy as np

from nearvote.contract import Array
from nearvote.runtime import simd
from nearvote.runtime.jit import kernel, whole
from nearvote.search.kernels import bounds
from nearvote.search.kernels.bounds import Tables
from nearvote.search.kernels.projection import Projection
from nearvote.search.kernels.tiles import BLOCK


@kernel
def encode(
    metric: int, projection: Projection, tables: Tables, coordinates: Array, slack: Array, records: Array, cells: Array
) -> None:
    """Write each vector's records at all levels, and the cell whose centre is nearest, if there are centres yet."""
    quantised, distances = (
        bounds.new_quantised(tables, len(coordinates)),
        np.empty(BLOCK * len(tables.centres), np.float32),
    )
    for row in range(len(coordinates)):
        for level in range(len(tables.starts) - 1):
            bounds.encode(metric, tables, coordinates, row, slack[row], level, records)
        if len(distances):
            bounds.locate(metric, projection, tables, coordinates, slack, row, np.bool_(False), quantised, distances)
            cells[row] = bounds.least(distances)


@kernel
def measure(
    metric: int, projection: Projection, tables: Tables, coordinates: Array, slack: Array, places: Array, stages: Array
) -> None:
    """For the queries' neighbours at `places`, (queries, k, 2) of position and cell, fill `stages`.

    Stage 0 is how much the cell's squared distance exceeds the nearest cell's. The others are each level's estimate.
    """
    levels, quantised = len(tables.starts) - 1, bounds.new_quantised(tables, len(coordinates))
    distances, lanes = np.empty(BLOCK * len(tables.centres), np.float32), np.empty(BLOCK, np.float32)
    for query in range(len(coordinates)):
        bounds.locate(metric, projection, tables, coordinates, slack, query, np.bool_(True), quantised, distances)
        nearest = distances[bounds.least(distances)]
        for place in range(places.shape[1]):
            position, cell = places[query, place, 0], places[query, place, 1]
            block, row = position // BLOCK, whole(tables.rows[position])
            slacks = simd.load(tables.blocks, bounds.slacks_at(tables, block), np.float32, BLOCK)
            simd.store(
                lanes, 0, bounds.block_distances(metric, tables, tables.blocks, block, quantised, query) - slacks
            )
            stages[query, place, 0] = distances[cell] ** 2 - nearest**2
            stages[query, place, 1] = lanes[position % BLOCK] - quantised.terms[query, 0, bounds.SLACK]
            for level in range(1, levels):
                stages[query, place, 1 + level] = bounds.record_bound(metric, tables, row, level, quantised, query)
