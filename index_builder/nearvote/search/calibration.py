"""From the recall that a user asks for to the effort that reaches it.

An approximate search has one or more stages, each of which keeps a true neighbour if its effort is at least what that
neighbour *needs*. The needs of a sample of references' own neighbours are measured once, and their quantiles make a
ladder of efforts, each rung with a recall that it is sure of. A search that often does better than that is tried on a
few rungs as well.

A mask that allows one in m of the references around a query makes its k neighbours a sample of the nearest k * m. So
it takes the effort for that many, or exact search where that is more than was calibrated.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from nearvote.contract import Array
from nearvote.search.kernels.nearest import MISSING
from nearvote.search.mask import CellCounts
from nearvote.search.results import Found

KS = (1, 3, 10, 30, 100)
RECALLS = (0.5, 0.7, 0.8, 0.85, 0.9, 0.93, 0.95, 0.97, 0.98, 0.99, 0.995)
SAMPLE = 2000  # queries
DEPTH = 128  # neighbours found for each, which leaves room to drop its near copies
UNCALIBRATED = np.empty((0, len(RECALLS), 0), np.float32)
DILUTIONS = 2 ** (np.arange(13) / 4)  # references for each allowed one, at each rung of a masked search

_HALFWAY = DILUTIONS * 2 ** (1 / 8)  # to the next rung
_NEAR_COPY = 0.4  # of the distance to the last neighbour found
_FEW_COPIED = 0.2  # of the sample
_STANDARD_ERRORS = 2  # the margin for the sample's luck
_FEWEST_MISSES = 3  # that the sample must have room for, to tell a recall from 1
_SHARES = np.geomspace(0.5, 2e-4, 96)  # of true neighbours, that each stage may lose at each rung
_TRIED = (0.55, 0.8, 0.93, 0.98)  # the sure recalls of the rungs that are tried


class Evidence(NamedTuple):
    """What a searcher knows of the sample."""

    needs: Callable[[int], Array]  # k -> (queries, k, stages)
    trial: Callable[[int, Array, int], Array] | None = None  # k, efforts, n -> the first n queries' recalls


def without_near_copies(others: Found, spans: Array) -> tuple[Found, bool]:
    """The sample's neighbours, less those so near that they are copies, and whether few of the sample had any.

    A new query has no such neighbour, and finding one takes no effort. A trial would find them, so it tells nothing
    where they are common.
    """
    last = np.where(others.ids == MISSING, 0, spans).max(axis=1, keepdims=True)
    copies = (spans < _NEAR_COPY * last).sum(axis=1, keepdims=True)
    depth = spans.shape[1]
    places = np.arange(depth) + copies
    rows, distances = (np.take_along_axis(part, np.minimum(places, depth - 1), axis=1) for part in others)
    return Found(np.where(places < depth, rows, MISSING), distances), bool((copies > 0).mean() <= _FEW_COPIED)


def calibrate(evidence: Evidence, most: int) -> Array:
    """The efforts, (ks up to `most`, recalls, stages), NaN where only exact search will do."""
    table = [_efforts(evidence, k) for k in KS if k <= most]
    return np.array(table, np.float32) if table else UNCALIBRATED


def ladder(efforts: Array, k: int, recall: float) -> Array | None:
    """One request's efforts, (rungs, stages), for those of `DILUTIONS` that are calibrated. None if none is."""
    below, above, level = bisect_right(KS, k) - 1, bisect_left(KS, k), bisect_left(RECALLS, recall)
    if above >= len(efforts) or level == len(RECALLS) or np.isnan(efforts[:, level]).any():
        return None
    ks = KS[: len(efforts)]
    diluted = np.log(k * DILUTIONS[k * DILUTIONS <= ks[-1]])
    steps = np.transpose([np.interp(diluted, np.log(ks), stage) for stage in efforts[:, level].T])
    steps[0] = np.maximum(efforts[below, level], efforts[above, level])
    return np.maximum.accumulate(steps)


def rungs_of(counts: CellCounts) -> Array:
    """For each cell, the nearest of `DILUTIONS` to its own. A rung past the end of a ladder means exact search."""
    return np.searchsorted(_HALFWAY, counts.sizes / np.maximum(counts.allowed, 1e-3)).astype(np.uint8)


def _efforts(evidence: Evidence, k: int) -> Array:
    needs = evidence.needs(k)
    queries, _, stages = needs.shape
    by_stage = np.ascontiguousarray(needs.reshape(-1, stages).T)
    # The top rung loses none of the sample's neighbours.
    rungs = np.sort(by_stage)[:, np.ceil(np.append(1 - _SHARES, 1) * (queries * k - 1)).astype(int)].T
    first_rung = np.max([np.searchsorted(rungs[:, stage], by_stage[stage]) for stage in range(stages)], axis=0)
    slots = np.repeat(np.arange(queries), k) * len(rungs) + first_rung
    assured = _assured(np.bincount(slots, minlength=queries * len(rungs)).reshape(queries, -1).cumsum(axis=1) / k)

    if evidence.trial:
        tried = np.unique([_lowest_rung(assured, recall) for recall in _TRIED])
        count = int(queries / k**0.4)  # a query's recall varies less the more neighbours it has
        found = _assured(np.transpose([evidence.trial(k, rungs[rung].astype(np.float32), count) for rung in tried]))
        # Misses fall about geometrically from rung to rung.
        misses = np.log(np.maximum(1 - found, _FEWEST_MISSES / queries))
        assured = np.maximum(assured, 1 - np.exp(np.interp(np.arange(len(rungs)), tried, misses, left=0)))

    efforts = np.full((len(RECALLS), stages), np.nan)
    for level, recall in enumerate(RECALLS):
        if queries * (1 - recall) >= _FEWEST_MISSES:
            efforts[level] = rungs[_lowest_rung(assured, recall)]
    return efforts


def _assured(recalls: Array) -> Array:
    """From each query's recall at each rung, the recall that each rung can promise."""
    assured: Array = recalls.mean(axis=0) - _STANDARD_ERRORS * recalls.std(axis=0) / np.sqrt(len(recalls))
    return assured


def _lowest_rung(assured: Array, recall: float) -> int:
    return int(np.flatnonzero(assured < recall).max(initial=-1) + 1)
