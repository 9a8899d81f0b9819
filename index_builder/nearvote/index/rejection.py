"""Choosing `max_distance`, so that a given share of ordinary images counts as unknown."""

import numpy as np

from nearvote.contract import Array, InvalidInputError
from nearvote.index.answering import Request
from nearvote.index.confidence import evidence_of
from nearvote.index.options import Settings
from nearvote.index.state import State, metric_mark, state_of
from nearvote.runtime import step
from nearvote.store import Snapshot

_BEYOND = 200  # sampled references past the threshold; the share is then right to about 7% of itself
_MOST_SAMPLED = 20_000
_LOOK_PAST = (1, 16, 256)  # neighbours; an image with more copies than the last is left out of the sample


def rejection(snapshot: Snapshot, share: float, threads: int) -> State:
    """The settings that mark this share as unknown. 0 marks none, and an empty index measures it as it grows."""
    threshold = measure_threshold(snapshot, share, threads) if share else None
    if share and threshold is None and snapshot.count:
        raise InvalidInputError("reject needs references that differ from one another. Give max_distance instead.")
    under = metric_mark(state_of(snapshot))
    return State(reject=share, threshold=threshold, threshold_at=snapshot.drift.references, threshold_under=under)


def measure_threshold(snapshot: Snapshot, share: float, threads: int) -> float | None:
    """The distance beyond which `share` of new images lie from their nearest reference, if any two differ."""
    if snapshot.count < 2:
        return None
    # A reference lies nearer to its own scene's shots, and under a metric fitted on it, than a new image would.
    evidence = evidence_of(snapshot, threads)
    nearest = (
        evidence.distances[evidence.surest, 0] if snapshot.geometry.learned or not evidence.is_shuffled else np.empty(0)
    )
    nearest = nearest[nearest > 0]
    # The evidence leaves out a class's only reference, so a young index may have too little for this quantile.
    if not len(nearest) or (len(nearest) * share < 1 and len(evidence.ids) < min(snapshot.count, 1 / share)):
        nearest = np.concatenate([nearest, _nearest_others(snapshot, share, threads)])
    # This method's quantile is the one that a further value passes with the chance `share`, also in a small sample.
    return float(np.quantile(nearest, 1 - share, method="weibull")) if len(nearest) else None


def _nearest_others(snapshot: Snapshot, share: float, threads: int) -> Array:
    ids = snapshot.everything.ids()
    count = min(len(ids), _MOST_SAMPLED, int(_BEYOND / max(share, 1 / _MOST_SAMPLED)))
    sample = np.sort(np.random.default_rng(0).choice(ids, count, replace=False))
    # A new image has no copy among the references, so a sampled one looks past its own to the nearest that differs.
    nearest = np.full(count, np.inf)
    with step("Measuring distances for reject"):
        for k in _LOOK_PAST:
            if (rows := np.flatnonzero(nearest == np.inf)).size:
                request = Request.checked(snapshot, Settings(k=min(k, len(ids) - 1)))
                distances = request.find_others(sample[rows], threads).distances
                nearest[rows] = np.where(distances > 0, distances, np.inf).min(axis=1)
    return np.asarray(nearest[nearest < np.inf])
