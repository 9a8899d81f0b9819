"""The sieve's build-time kernels: writing references' records, and measuring what calibration needs."""

import numpy as np

from nearvote.contract import Array
from nearvote.runtime.jit import kernel
from nearvote.search.kernels import bounds, simd
from nearvote.search.kernels.bounds import BLOCK, Probe, Tables


@kernel
def encode(metric: int, tables: Tables, coordinates: Array, slack: Array, records: Array, cells: Array) -> None:
    """Write each vector's records at all levels, and the cell whose centre is nearest, if there are centres yet."""
    probe = Probe(np.empty(coordinates.shape[1], np.int16), np.empty((1, 4)))
    distances = np.empty(BLOCK * len(tables.centres), np.float32)
    for row in range(len(coordinates)):
        for level in range(len(tables.starts) - 1):
            bounds.encode(metric, tables, coordinates, row, slack[row], level, records)
        if len(distances):
            bounds.prepare(metric, tables, coordinates, row, slack[row], np.int64(1), probe)
            bounds.centre_distances(metric, tables, probe, distances)
            cells[row] = bounds.least(distances)


@kernel
def measure(metric: int, tables: Tables, coordinates: Array, slack: Array, places: Array, stages: Array) -> None:
    """For the queries' neighbours at `places`, (queries, k, 2) of position and cell, fill `stages`.

    Stage 0 is how much the cell's squared distance exceeds the nearest cell's. The others are each level's bound.
    """
    levels = len(tables.starts) - 1
    probe = Probe(np.empty(coordinates.shape[1], np.int16), np.empty((levels, 4)))
    distances, block = np.empty(BLOCK * len(tables.centres), np.float32), np.empty(BLOCK, np.float32)
    for query in range(len(coordinates)):
        bounds.prepare(metric, tables, coordinates, query, slack[query], levels, probe)
        bounds.centre_distances(metric, tables, probe, distances)
        nearest = distances[bounds.least(distances)]
        for place in range(places.shape[1]):
            position, cell = places[query, place, 0], places[query, place, 1]
            stages[query, place, 0] = distances[cell] ** 2 - nearest**2
            simd.store(
                block, 0, bounds.block_bounds(metric, tables.blocks, position // BLOCK, tables.first_width, probe)
            )
            stages[query, place, 1] = block[position % BLOCK]
            for level in range(1, levels):
                stages[query, place, 1 + level] = bounds.record_bound(
                    metric, tables, tables.rows[position], level, probe
                )
