"""Choosing `max_distance`, so that a given share of ordinary images counts as unknown."""

from dataclasses import replace
from functools import partial

import numpy as np

from nearvote.contract import Array, InvalidInputError
from nearvote.index.contents import Contents, Rejection
from nearvote.index.options import Settings
from nearvote.runtime import step

_BEYOND = 200  # sampled references past the threshold; the share is then right to about 7% of itself
_MOST_SAMPLED = 20_000
_LOOK_PAST = (1, 16, 256)  # neighbours; an image with more copies than the last is left out of the sample
_DRIFT = 0.05  # the share of the references that may change before the threshold is measured again


def with_rejection(contents: Contents, share: float, threads: int) -> Contents:
    """Store the distance beyond which `share` of the references lie from their nearest other one. 0 stores none."""
    if not share:
        return contents.changed(rejection=Rejection())
    distance = _measure(contents, share, threads)
    if distance is None:
        raise InvalidInputError("reject needs references that differ from one another. Give max_distance instead.")
    return contents.changed(defaults=replace(contents.defaults, max_distance=distance), rejection=Rejection(share))


def after_drift(contents: Contents, changed: int, threads: int) -> Contents:
    """Note that so many references came or went, and measure the threshold again once enough have."""
    share, drift = contents.rejection.share, contents.rejection.drift + changed
    if not share:
        return contents
    if drift > _DRIFT * contents.catalog.count and (distance := _measure(contents, share, threads)) is not None:
        return contents.changed(defaults=replace(contents.defaults, max_distance=distance), rejection=Rejection(share))
    return contents.changed(rejection=Rejection(share, drift))


def _measure(contents: Contents, share: float, threads: int) -> float | None:
    ids = contents.catalog.ids()
    if len(ids) < 2:
        return None
    # A reference lies nearer to its own scene's shots, and under a metric fitted on it, than a new image would.
    evidence = contents.confidence.evidence(partial(contents.gather, threads))
    nearest = evidence.distances[:, 0] if contents.learned or not evidence.is_shuffled else np.empty(0)
    if not len(nearest := nearest[nearest > 0]):
        nearest = _nearest_others(contents, ids, share, threads)
    # This method's quantile is the one that a further value passes with the chance `share`, also in a small sample.
    return float(np.quantile(nearest, 1 - share, method="weibull")) if len(nearest) else None


def _nearest_others(contents: Contents, ids: Array, share: float, threads: int) -> Array:
    count = min(len(ids), _MOST_SAMPLED, int(_BEYOND / max(share, 1 / _MOST_SAMPLED)))
    sample = np.sort(np.random.default_rng(0).choice(ids, count, replace=False))
    # A new image has no copy among the references, so a sampled one looks past its own to the nearest that differs.
    nearest = np.full(count, np.inf)
    with step("Measuring distances for reject"):
        for k in _LOOK_PAST:
            if (rows := np.flatnonzero(nearest == np.inf)).size:
                distances = contents.find_others(sample[rows], Settings(k=min(k, len(ids) - 1)), threads).distances
                nearest[rows] = np.where(distances > 0, distances, np.inf).min(axis=1)
    return np.asarray(nearest[nearest < np.inf])
