"""From the recall that a user asks for to the effort that reaches it.

An approximate search has one or more stages, each of which loses a true neighbour unless its effort is at least what
that neighbour *needs*. The needs of a sample of references' own neighbours are measured once; the efforts for each
recall are then quantiles of them.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable

import numpy as np

from nearvote.contract import Array

KS = (1, 3, 10, 30, 100)
RECALLS = (0.5, 0.7, 0.8, 0.85, 0.9, 0.93, 0.95, 0.97, 0.98, 0.99, 0.995)
SAMPLE = 2000  # queries
UNCALIBRATED = np.empty((0, len(RECALLS), 0), np.float32)

_STANDARD_ERRORS = 2  # the margin for the sample's luck
_FEWEST_MISSES = 3  # that the sample must have room for, to tell a recall from 1
_SHARES = np.geomspace(2e-4, 0.5, 96)  # of true neighbours, that each stage might be let lose


def calibrate(needs: Callable[[int], Array], most: int) -> Array:
    """The efforts, (ks, recalls, stages), NaN where only exact search will do.

    `needs(k)` is (queries, k, stages), for k up to `most`.
    """
    table = [_efforts(needs(k)) for k in KS if k <= most]
    return np.array(table, np.float32) if table else UNCALIBRATED


def effort_for(efforts: Array, k: int, recall: float) -> Array | None:
    """Each stage's effort for one request, or None outside the calibrated range."""
    below, above, level = bisect_right(KS, k) - 1, bisect_left(KS, k), bisect_left(RECALLS, recall)
    if above >= len(efforts) or level == len(RECALLS):
        return None
    effort: Array = np.maximum(efforts[below, level], efforts[above, level])
    return None if np.isnan(effort[0]) else effort


def _efforts(needs: Array) -> Array:
    queries, k, stages = needs.shape
    flat = needs.reshape(-1, stages)
    # Rung i lets every stage lose _SHARES[-1 - i] of the true neighbours. The top rung loses none of the sample's.
    rungs = np.quantile(flat, np.append(1 - _SHARES[::-1], 1), axis=0, method="higher")
    first_rung = np.max([np.searchsorted(rungs[:, stage], flat[:, stage]) for stage in range(stages)], axis=0)
    slots = np.repeat(np.arange(queries), k) * len(rungs) + first_rung
    recalls = np.bincount(slots, minlength=queries * len(rungs)).reshape(queries, -1).cumsum(axis=1) / k
    assured = recalls.mean(axis=0) - _STANDARD_ERRORS * recalls.std(axis=0) / np.sqrt(queries)
    efforts = np.full((len(RECALLS), stages), np.nan)
    for level, recall in enumerate(RECALLS):
        if queries * (1 - recall) >= _FEWEST_MISSES:
            efforts[level] = rungs[np.flatnonzero(assured < recall).max(initial=-1) + 1]
    return efforts
