"""Holding searchers to the brute force."""

import numpy as np

from nearvote.features.normalization import fit_normalization
from nearvote.search import Found, Mask, References, Space, build_searcher
from tests import oracle

METRICS = ("l2", "l1", "cosine")
NORMALIZATIONS = ("center", "none", "minmax", "standardize")
KINDS = ("sieve", "flat", "ivf", "auto")


def build(references, metric="l2", kind="sieve", normalize="center", **options):
    return build_searcher(references, Space.fit(references, metric, normalize), kind, **options)


def compacted(searcher, fresh, ids, kept=None, **options):
    """A searcher like this one, of its `kept` rows and the fresh vectors."""
    space, allowed = searcher.space, None if kept is None else Mask(kept)
    parts = [(searcher.references, allowed), (References.of(fresh, ids, space), None)]
    return build_searcher(References.merged(parts), space, like=searcher, **options)


def true_distances(references, queries, metric, normalize, fitted_on=None, divisor=1):
    """The oracle's table, (queries, references), for the vectors divided by `divisor` without rounding.

    The normalisation's own tests hold it to scikit-learn's.
    """
    fitted_on = references if fitted_on is None else fitted_on
    offset = fit_normalization([fitted_on], normalize).offset
    scale = fit_normalization([fitted_on.astype(float) / divisor], normalize).scale / divisor
    references, queries = references.astype(float), queries.astype(float)
    if metric == "cosine":
        return oracle.distances((references - offset) * scale, (queries - offset) * scale, metric)
    # Subtracting first keeps small differences between large values.
    origin = np.zeros((1, references.shape[1]))
    return np.vstack([oracle.distances((references - query) * scale, origin, metric) for query in queries])


def assert_nearest(found, table, metric, tolerance=1e-12):
    """`found` holds the nearest of `table`, in order. With no tolerance, that is one answer, to the bit."""
    ids, distances = found
    assert (ids.dtype, distances.dtype) == (np.int64, np.float64)
    best = np.argsort(table, axis=1, kind="stable")[:, : ids.shape[1]]
    if not tolerance:
        np.testing.assert_array_equal(ids, best)
    # The oracle's 1 - cos is precise against 1, not against its own size.
    close = {"rtol": 0, "atol": tolerance} if metric == "cosine" else {"rtol": tolerance, "atol": 0}
    np.testing.assert_allclose(distances, np.take_along_axis(table, ids, axis=1), **close)
    np.testing.assert_allclose(distances, np.take_along_axis(table, best, axis=1), **close)
    assert ids.min() >= 0
    assert distances.min() >= 0
    rises, later = np.diff(distances), np.diff(ids) > 0
    assert ((rises > 0) | (rises == 0) & later).all()


def assert_same(found, expected):
    np.testing.assert_array_equal(found.ids, expected.ids)
    np.testing.assert_array_equal(found.distances, expected.distances)


def hold_to_brute_force(case, metric, normalize, ks, kinds=KINDS):
    """Check every kind at every k, and return the whole rankings.

    A search for all the references can discard none. It is checked against the oracle, and all other answers must be
    its first columns, to the bit: so rounding excuses no lost neighbour and no tie settled the wrong way.
    """
    references, space = case.references, Space.fit(case.references, metric, normalize)
    searchers = [build_searcher(references, space, kind, calibrate=False) for kind in kinds]
    rankings = []
    for queries in (case.queries, case.strangers):
        ranking = searchers[0].search(queries, len(references))
        in_integers = queries.dtype == np.uint8 and metric != "cosine" and normalize in ("center", "none")
        table = true_distances(references, queries, metric, normalize)
        assert_nearest(ranking, table, metric, 0 if in_integers else 1e-12)
        for searcher in searchers:
            for k in ks:
                assert_same(searcher.search(queries, k), Found(ranking.ids[:, :k], ranking.distances[:, :k]))
        rankings.append(ranking)
    return rankings
