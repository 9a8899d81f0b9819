"""Choosing a sieve's levels: try bounds of every width on a sample, and take the chain that reads the least."""

from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from nearvote.contract import Array
from nearvote.search.kernels import aligned, raw, read_only
from nearvote.search.kernels.bounds import TRAILER
from nearvote.search.kernels.projection import LEAST_SLACK, Projection, project
from nearvote.search.references import References
from nearvote.search.request import Request
from nearvote.search.searcher import IDS_ARE_ROWS, scan_all
from nearvote.search.sieve import levels
from nearvote.search.sieve.components import Components
from nearvote.search.sieve.groups import Groups
from nearvote.search.space import Space, chunks

_SAMPLE, _SAMPLE_VALUES = 4096, 1 << 26  # references, and values in all, at most
_PROBES = 48  # of the sample, that act as queries
USUAL_K = 10
_LOOSENESS = 1.06  # of the running k-th best against the final one, rounding slack included
_MOST_LEVELS = 4
_CODE_SHARE, _FREE_CODE_BYTES = 0.5, 128  # records may take half of a reference's bytes, and always this many
_POOR = 2.0  # a plan's cost: twice that of reading a full-width first level

# Costs, in bytes read in sequence from the cache. They describe processors, not data.
_RECORD_BYTE, _RECORD_VISIT = 4.0, 500
_VALUE_BYTE, _VALUE_VISIT = 4.0, 2000
_FLOAT64_VALUE = 15  # converting and comparing one coordinate
# One multiplication of the query's projection. It counts high because a lone query reads the weights for itself, and
# an approximate one, which does a fifth of the rest, still pays it in full.
_PRODUCT = 7.0


class Plan(NamedTuple):
    """The levels, and a query's expected cost for each value that the references hold."""

    widths: tuple[int, ...]
    projection: Projection
    cost: float


def coordinates_of(space: Space, projection: Projection, count: int, values: Array) -> tuple[Array, Array]:
    """The values' `count` coordinates at all levels, and each one's slack."""
    coordinates, slack = np.zeros((len(values), count), np.float32), np.empty(len(values))
    project(space.formula, projection, raw(values), coordinates, slack)
    return coordinates, slack


def make_plan(space: Space, references: References, threads: int) -> Plan:
    """Learn the bounds, and choose among them. Data that narrow levels don't prune gets room for a full-width one."""
    budget = max(int(_CODE_SHARE * references.values[0].nbytes), _FREE_CODE_BYTES)
    plan, whole = _plan_within(space, references, budget, threads), levels.record_size(space.width + 1)
    if plan.cost > _POOR and budget < whole:
        return _plan_within(space, references, whole, threads)
    return plan


def _plan_within(space: Space, references: References, budget: int, threads: int) -> Plan:
    """The best plan whose records take at most `budget` bytes a reference."""
    count, row_bytes = len(references.ids), references.values[0].nbytes
    sample = references.values[references.sample(min(_SAMPLE, _SAMPLE_VALUES // space.width + 1))]
    points, centre, inverse_radius = _centred(space, sample)
    floor = LEAST_SLACK * (1 + inverse_radius * float(np.abs(centre).sum() + (space.metric == "cosine")))
    # Past `affordable` components, projecting a query would cost a quarter of measuring every reference.
    affordable = max(int(count * _VALUE_BYTE / _PRODUCT / 4), levels.WIDTHS[0])
    bounds: levels.Bounds = (
        Groups(points, budget) if space.metric == "l1" else Components(points, min(budget, affordable))
    )
    del points

    def projection(widths: Sequence[int]) -> Projection:
        components, gain, recipe = bounds.fields(widths)
        return Projection(centre, inverse_radius, floor, aligned(components), gain, read_only(recipe))

    shares = _surviving_shares(space, sample, projection(bounds.widths), bounds.widths, count, threads)
    converting = 0 if references.in_integers(space) else _FLOAT64_VALUE * space.width
    measuring = _VALUE_VISIT + _VALUE_BYTE * row_bytes + converting
    # Cells' boxes prune about as well as the narrowest bounds do.
    scanned = min(1.0, 2.5 * shares[bounds.widths[0]])

    def cost(widths: Sequence[int]) -> float:
        visits = [*(_RECORD_VISIT + _RECORD_BYTE * levels.record_size(width) for width in widths[1:]), measuring]
        refining = sum(shares[width] * visit for width, visit in zip(widths, visits, strict=True))
        projecting = 0 if space.metric == "l1" else _PRODUCT * widths[-1] * space.width
        return count * (scanned * (widths[0] + TRAILER) + refining) + projecting

    chains = (chain for size in range(1, _MOST_LEVELS + 1) for chain in combinations(bounds.widths, size))
    fitting = (chain for chain in chains if chain[0] + sum(map(levels.record_size, chain[1:])) <= budget)
    best = min(fitting, key=cost)
    return Plan(best, projection(best), cost(best) / (count * space.width))


def _centred(space: Space, sample: Array) -> tuple[Array, Array, float]:
    """The sample's float32 points, centred and brought to about unit length, with the centre and factor used."""
    parts = list(chunks(*sample.shape))
    centre = sum(space.points(sample[part]).sum(axis=0) for part in parts) / len(sample)
    size = sum(np.linalg.norm(space.points(sample[part]) - centre, axis=1).sum() for part in parts) / len(sample)
    inverse_radius = float(1 / size) if size > 1e-100 else 1.0
    points = np.empty(sample.shape, np.float32)
    for part in parts:
        points[part] = np.clip((space.points(sample[part]) - centre) * inverse_radius, -1e6, 1e6)
    return points, read_only(np.pad(centre, (0, len(space.formula.offset) - space.width))), inverse_radius


def _surviving_shares(
    space: Space, sample: Array, projection: Projection, widths: Sequence[int], count: int, threads: int
) -> dict[int, float]:
    """For each width, the share of references whose bound is within a query's k-th best distance."""
    from nearvote.search.reranking import pairwise

    probes = min(_PROBES, len(sample))
    rank = min(-(-USUAL_K * len(sample) // count), len(sample))
    request = Request(sample[:probes], rank, threads, skip_copies=True)
    kth = scan_all(space, raw(sample), IDS_ARE_ROWS, request).distances[:, -1:]
    reach = space.spans(kth) * projection.inverse_radius * _LOOSENESS
    starts = levels.starts(widths)
    coordinates, _ = coordinates_of(space, projection, starts[-1], sample)
    shares = {}
    for width, start in zip(widths, starts, strict=False):
        level = coordinates[:, start : start + width]
        within = pairwise(space, level[:probes], level) <= (reach if space.metric == "l1" else reach**2)
        # Each probe is within reach of itself and of its neighbours, which in a sample stand for too many.
        shares[width] = max(within.sum(axis=1).mean() - 1 - rank, 0) / len(sample) + USUAL_K / count
    return shares
