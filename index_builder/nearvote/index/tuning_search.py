"""The exact neighbours of each fold's scored images among that fold's references."""

from collections.abc import Iterator

import numpy as np

from nearvote.contract import Array
from nearvote.index.tuning_folds import Fold
from nearvote.index.tuning_grid import Search
from nearvote.search import Found, Mask, Searcher, Space, build_searcher

_BATCH_NEIGHBORS = 1 << 19  # held at a time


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
        searcher, allowed = whole, None
        if searcher is None:
            searcher = build(fold.references)
        else:
            allowed = Mask(np.isin(searcher.ids, fold.references))
        for start in range(0, len(fold.scored), size):
            rows = fold.scored[start : start + size]
            yield number, rows, searcher.search(vectors[rows], k, allowed=allowed, threads=threads)
