"""Choosing `max_distance`, so that a given share of ordinary images counts as unknown."""

from dataclasses import replace

import numpy as np

from nearvote.contract import InvalidInputError
from nearvote.index.contents import Contents, Rejection
from nearvote.index.options import Settings
from nearvote.runtime import step

_BEYOND = 200  # sampled references past the threshold; the share is then right to about 7% of itself
_MOST_SAMPLED = 20_000
_COPIES = 8  # of one image, that a sampled reference looks past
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
    count = min(len(ids), _MOST_SAMPLED, int(_BEYOND / max(share, 1 / _MOST_SAMPLED)))
    sample = np.sort(np.random.default_rng(0).choice(ids, count, replace=False))
    with step("Measuring distances for reject"):
        distances = contents.find_others(sample, Settings(k=min(_COPIES, len(ids) - 1)), threads).distances
    # A new image has no copy among the references, so copies would make the threshold too tight.
    nearest = np.where(distances > 0, distances, np.inf).min(axis=1)
    nearest = nearest[np.isfinite(nearest)]
    return float(np.quantile(nearest, 1 - share, method="weibull")) if len(nearest) else None
