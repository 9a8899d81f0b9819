"""The exact neighbours of each fold's scored images among that fold's references."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from nearvote.analysis.tuning.folds import Fold
from nearvote.analysis.tuning.grid import Search
from nearvote.contract import Array
from nearvote.features.learning import LearnedMetric
from nearvote.search import Found, Mask, Searcher, Space, build_searcher

_BATCH_NEIGHBORS = 1 << 19  # held at a time


class Batch(NamedTuple):
    """Some of a fold's scored rows, and their neighbours' rows and distances at a search's largest k."""

    search: int
    fold: int
    rows: Array
    found: Found


def search_folds(
    vectors: Array, classes: Array, folds: list[Fold], searches: list[Search], threads: int
) -> Iterator[Batch]:
    """Run every search on every fold. Whatever is fitted, a learned metric too, sees the fold's references alone."""

    def build(search: Search, points: Array, rows: Array) -> Searcher:
        references = points if len(rows) == len(points) else points[rows]
        space = Space.fit(references, search.metric, search.normalize)
        return build_searcher(references, space, ids=rows, calibrate=False, threads=threads)

    def run(number: int, place: int, points: Array, whole: Searcher | None = None) -> Iterator[Batch]:
        search, fold = searches[number], folds[place]
        searcher = build(search, points, fold.references) if whole is None else whole
        allowed = None if whole is None else Mask(np.isin(whole.ids, fold.references))
        k = max(settings.k for settings in search.votes)
        size = max(1, _BATCH_NEIGHBORS // k)
        for start in range(0, len(fold.scored), size):
            rows = fold.scored[start : start + size]
            yield Batch(number, place, rows, searcher.search(points[rows], k, allowed=allowed, threads=threads))

    for number, search in enumerate(searches):
        if not search.learn:
            # Where nothing fitted changes a distance, one searcher over all rows saves building one for each fold.
            unfitted = search.normalize == "none" or (search.normalize == "center" and search.metric != "cosine")
            whole = build(search, vectors, np.arange(len(vectors))) if unfitted and len(folds) > 1 else None
            for place in range(len(folds)):
                yield from run(number, place, vectors, whole)
    if learning := [number for number, search in enumerate(searches) if search.learn]:
        for place, fold in enumerate(folds):
            learned = LearnedMetric.fit(vectors[fold.references], classes[fold.references])(vectors, threads)
            for number in learning:
                yield from run(number, place, learned)
