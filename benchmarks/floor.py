"""The least time that the sieve's exact search could take, beside what it takes: `python -m benchmarks.floor`.

The floor supposes that a query knows its 10th best distance from the start, that the first level and the projection
run at the processor's peak, and that the survivors stream from memory. All on one thread.
"""

import numba
import numpy as np

from benchmarks.harness import Table, in_turn
from benchmarks.workloads import published
from nearvote.runtime import native_threads
from nearvote.search import Space, build_searcher
from nearvote.search.kernels.bounds import box_bounds
from nearvote.search.kernels.encoding import measure
from nearvote.search.sieve.packing import places
from nearvote.search.sieve.plan import coordinates_of

CASES = [(name, metric) for name in ("mnist", "fashion", "cifar") for metric in ("l2", "l1")] + [("dinov2", "cosine")]
_COUNTED = 50  # queries
_LANES = {"l2": 2, "cosine": 2, "l1": 4}  # int16 or uint8 lanes for each float32 one

_box_bounds = numba.njit(lambda *arguments: box_bounds(*arguments))


def machine_rates() -> tuple[float, float]:
    """Float32 multiply-adds, and bytes from memory, in a microsecond."""
    matrix, memory = np.ones((2000, 2000), np.float32), np.ones(1 << 29, np.uint8)
    with native_threads(1):
        times = in_turn({"product": lambda: matrix @ matrix, "read": memory.max})
    return 2000**3 / times["product"] / 1e6, memory.size / times["read"] / 1e6


def survivors(sieve, queries: np.ndarray) -> np.ndarray:
    """The mean count of references that the boxes, and then each level, leave within the 10th best distance."""
    space, projection, tables = sieve.space, sieve._projection, sieve._tables
    reaches = space.spans(sieve.search(queries, 10).distances[:, -1]) * projection.inverse_radius
    coordinates, slack = coordinates_of(space, projection, tables.starts[-1], space.values(queries))
    everywhere, boxes = places(tables), np.empty(16 * len(tables.boxes), np.float32)
    bounds = tables._replace(residual_cosines=np.ones_like(tables.residual_cosines))  # rather than estimates
    stages, counts = np.empty((1, len(sieve), len(tables.starts)), np.float32), []
    for at, reach in enumerate(reaches):
        _box_bounds(space.formula.metric, tables, coordinates, at, slack[at], boxes)
        measure(space.formula.metric, projection, bounds, coordinates[[at]], slack[[at]], everywhere[None], stages)
        stages[0, :, 0] = boxes[everywhere[:, 1]]
        counts.append(np.logical_and.accumulate(stages[0] <= reach, axis=1).sum(axis=0))
    return np.mean(counts, axis=0)


def main() -> None:
    products, bandwidth = machine_rates()
    print(f"One thread: {products / 1e3:.0f} G float32 multiply-adds a second, {bandwidth / 1e3:.1f} GB/s from memory.")
    table = Table("Data", "Metric", "Left by boxes, then levels", "Operations, M", "Read, kB", "Floor, µs", "Batch, µs")
    for name, metric in CASES:
        references, _, queries = published(name)
        references, queries = references.reshape(len(references), -1), queries[:1000].reshape(1000, -1)
        space = Space.fit(references, metric, "none")
        sieve = build_searcher(references, space, "sieve", calibrate=False, threads=2)
        left, tables = survivors(sieve, queries[:_COUNTED]), sieve._tables
        operations = left[0] * tables.first_width + sieve._projection.components.size
        read = left[1:] @ [*np.diff(tables.starts)[1:], sieve.references.values[0].nbytes]
        floor = operations / (products * _LANES[metric]) + read / bandwidth
        taken = in_turn({"search": lambda sieve=sieve, queries=queries: sieve.search(queries, 10)})["search"]
        counts = " / ".join(f"{count:,.0f}" for count in left)
        table.add(name, metric, counts, operations / 1e6, read / 1e3, floor, 1e6 * taken / len(queries))


if __name__ == "__main__":
    main()
