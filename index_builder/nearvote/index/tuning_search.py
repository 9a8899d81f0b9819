"""The exact neighbours of each fold's scored images among that fold's references."""

import math
from collections.abc import Callable, Iterator
from functools import cache, partial

import numpy as np

from nearvote.contract import Array
from nearvote.index.tuning_folds import Fold
from nearvote.index.tuning_grid import Search
from nearvote.search import Found, Searcher, Space, build_searcher

_BATCH_NEIGHBORS = 1 << 19  # held at a time
_WIDENING = 4


def search_folds(vectors: Array, folds: list[Fold], search: Search, threads: int) -> Iterator[tuple[int, Array, Found]]:
    """Yield a fold's number, a batch of its scored rows, and their neighbours' rows and distances at the largest k."""
    k = max(settings.k for settings in search.votes)

    def build(rows: Array) -> Searcher:
        references = vectors if len(rows) == len(vectors) else vectors[rows]
        space = Space.fit(references, search.metric, search.normalize)
        return build_searcher(references, space, ids=rows, calibrate=False, threads=threads)

    # Where nothing fitted changes a distance, one searcher over all rows saves building one for each fold.
    unfitted = search.normalize == "none" or (search.normalize == "center" and search.metric != "cosine")
    whole = build(np.arange(len(vectors))) if unfitted and len(folds) > 1 else None
    size = max(1, _BATCH_NEIGHBORS // k)
    for number, fold in enumerate(folds):
        own = cache(partial(build, fold.references))
        allowed = np.zeros(len(vectors), np.bool_)
        allowed[fold.references] = True
        for start in range(0, len(fold.scored), size):
            rows = fold.scored[start : start + size]
            if whole is None:
                yield number, rows, own().search(vectors[rows], k, threads=threads)
            else:
                yield number, rows, _among(allowed, whole, own, vectors[rows], k, threads)


def _among(allowed: Array, whole: Searcher, own: Callable[[], Searcher], queries: Array, k: int, threads: int) -> Found:
    """Search all rows for more than k neighbours, and keep the first k that are allowed."""
    share = float(allowed.mean())
    # The query itself, and two deviations more than it takes on average to come upon k allowed rows.
    width = 1 + math.ceil((k + 2 * math.sqrt(k * (1 - share))) / share)
    found = Found(np.empty((len(queries), k), np.int64), np.empty((len(queries), k)))
    pending, budget = np.arange(len(queries)), len(queries) * width
    while 0 < len(pending) * width <= budget:
        ids, distances = whole.search(queries[pending], min(width, len(whole)), threads=threads)
        kept = allowed[ids]
        counts = kept.cumsum(axis=1)
        enough = counts[:, -1] >= k
        kept &= (counts <= k) & enough[:, None]
        found.ids[pending[enough]] = ids[kept].reshape(-1, k)
        found.distances[pending[enough]] = distances[kept].reshape(-1, k)
        pending, width = pending[~enough], width * _WIDENING
    if len(pending):  # they are surrounded by their own fold, as in contiguous folds of sorted data
        found.ids[pending], found.distances[pending] = own().search(queries[pending], k, threads=threads)
    return found
