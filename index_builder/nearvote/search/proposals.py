"""FAISS proposes, the key decides: what the flat and IVF kinds share."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, Self

import faiss
import numpy as np

from nearvote.contract import Array
from nearvote.runtime import run_parts, step
from nearvote.search.kernels import raw
from nearvote.search.kernels.nearest import rerank
from nearvote.search.references import References
from nearvote.search.results import Found, Stored
from nearvote.search.searcher import Searcher, fill, scan_all
from nearvote.search.space import Space, chunks

_ROUNDING = 2.0**-24  # of float32
_FARTHEST = 1e17  # a point's coordinates are clipped here, so that FAISS is never given an infinity
_WIDENING = 8
_BATCH_VALUES = 1 << 22  # given to FAISS at a time


@contextmanager
def _openmp_threads(threads: int) -> Iterator[None]:
    """Set FAISS's thread count for this thread's calls.

    A thread that lets FAISS use more than one keeps that team of OpenMP threads for life. So each caller would add a
    team, and its forked child would wait for ever for one that is gone. Only `faiss_build` asks for more than one.
    """
    before = faiss.omp_get_max_threads()
    faiss.omp_set_num_threads(threads)
    try:
        yield
    finally:
        faiss.omp_set_num_threads(before)


def faiss_build(work: Callable[[Array], object], points: Array, threads: int) -> None:
    """Train on or add points, which FAISS must divide up itself: on a thread that ends, and takes its team along."""

    def run() -> None:
        with _openmp_threads(threads):
            work(points)

    with ThreadPoolExecutor(1, "nearvote-faiss") as apart:
        apart.submit(run).result()


def faiss_search(index: Any, points: Array, k: int, threads: int, parameters: Any = None) -> tuple[Array, Array]:
    """FAISS's scores and labels, each (n, k), with the queries divided among the pool's threads."""
    scores, labels = np.empty((len(points), k), np.float32), np.empty((len(points), k), np.int64)

    def work(part: slice) -> None:
        with _openmp_threads(1):
            index.search(points[part], k, params=parameters, D=scores[part], I=labels[part])

    run_parts(work, len(points), max(1, -(-len(points) // threads)), threads)
    return scores, labels


def faiss_scan(space: Space, held: Array, points: Array, k: int, threads: int) -> tuple[Array, Array]:
    """`faiss_search` of a flat index's points, which divides those instead.

    A share of the queries could be too small for FAISS's matrix product, which is several times as fast as its loop.
    """
    size = -(-len(held) // threads)
    shape = -(-len(held) // size), len(points), k
    scores, labels = np.empty(shape, np.float32), np.empty(shape, np.int64)

    def work(part: slice) -> None:
        with _openmp_threads(1):
            scores[part.start // size], rows = faiss.knn(points, held[part], k, faiss_metric(space))
        labels[part.start // size] = np.where(rows < 0, rows, rows + part.start)

    run_parts(work, len(held), size, threads)
    with _openmp_threads(1):
        merged: tuple[Array, Array] = faiss.merge_knn_results(scores, labels)
    return merged


def faiss_metric(space: Space) -> Any:
    """FAISS's metric for points. Cosine is L2 between unit vectors."""
    return faiss.METRIC_L1 if space.metric == "l1" else faiss.METRIC_L2


def faiss_points(space: Space, values: Array) -> Array:
    """The float32 points that FAISS holds, in the caller's units."""
    points = np.empty(values.shape, np.float32)
    for part in chunks(*values.shape):
        exact = space.points(values[part])
        if space.divisor != 1 and space.metric != "cosine":
            exact /= space.divisor
        points[part] = np.clip(exact, -_FARTHEST, _FARTHEST) if space.key.scaled else exact
    return points


def k_means(points: Array, count: int, iterations: int, threads: int) -> Array:
    """The centres of `count` clusters."""
    clustering = faiss.Kmeans(points.shape[1], count, niter=iterations, min_points_per_centroid=1)
    faiss_build(clustering.train, points, threads)
    centres: Array = clustering.centroids
    return centres


def pairwise(space: Space, few: Array, points: Array) -> Array:
    """FAISS's scores between points."""
    with _openmp_threads(1):
        scores: Array = faiss.pairwise_distances(few, points, faiss_metric(space))
    return scores


class FaissSearcher(Searcher):
    """A FAISS index whose labels are the references' rows."""

    def __init__(self, space: Space, references: References, index: Any) -> None:
        super().__init__(space, references)
        self.index = index

    @classmethod
    def filled(cls, space: Space, references: References, index: Any, threads: int) -> Self:
        """Add the references that the trained `index` does not hold yet."""
        fresh = references.values[index.ntotal :]
        with step("Adding references", len(fresh)) as advance:
            for part in chunks(len(fresh), space.width, _BATCH_VALUES):
                faiss_build(index.add, faiss_points(space, fresh[part]), threads)
                advance(len(fresh[part]))
        return cls(space, references, index)

    def _decide(self, queries: Array, k: int, threads: int, parameters: Any = None) -> Found:
        """The true k nearest of the references that FAISS compares. Where it compares fewer than k, of them all."""
        width = min(len(self), k + k // 4 + 8)
        nearest = Found(np.empty((len(queries), k), np.int64), np.empty((len(queries), k)))
        pending = np.arange(len(queries))
        while len(pending):
            doubtful = []
            for part in chunks(len(pending), max(width, self.space.width // _WIDENING), _BATCH_VALUES):
                chosen = pending[part]
                found, proven = self._propose(queries[chosen], k, width, threads, parameters)
                nearest.ids[chosen], nearest.distances[chosen] = found
                doubtful.append(chosen[~proven])
            pending = np.concatenate(doubtful)
            width *= _WIDENING
            if len(pending) and width * _WIDENING > len(self):  # measuring every reference is now the cheaper way
                found = scan_all(self.space, self.references.values, queries[pending], k, threads)
                nearest.ids[pending], nearest.distances[pending] = found
                break
        return nearest

    def _propose(self, queries: Array, k: int, width: int, threads: int, parameters: Any) -> tuple[Found, Array]:
        """Re-rank `width` proposals. Also say for which queries no reference left unproposed can be among the k."""
        points = faiss_points(self.space, queries)
        # A lone query is slower on two threads than on one.
        scores, proposed = self._shortlist(points, width, min(threads, len(queries)), parameters)
        key, references = self.space.key, raw(self.references.values)

        def work(part: Array, rows: Array, distances: Array) -> None:
            rerank(key, references, raw(queries[part]), proposed[part], rows, distances)

        nearest = fill(work, np.arange(len(queries)), k, threads)
        # Where FAISS ran out of references, the last score is the largest float32, which passes any usable ceiling.
        return nearest, scores[:, -1] > self._ceiling(points, nearest.distances[:, -1])

    def _shortlist(self, points: Array, width: int, threads: int, parameters: Any) -> tuple[Array, Array]:
        """FAISS's best `width` scores for each point, and their rows."""
        return faiss_search(self.index, points, width, threads, parameters)

    def _ceiling(self, points: Array, kth: Array) -> Array:
        """The highest score that FAISS can give a reference within `kth` of the query.

        Such a reference is no longer than the query plus `kth`, so the two lengths sum to at most `size`. Rounding
        both to float32 moves them apart by `_ROUNDING * size`. A float32 sum of d terms, in any order, is off by at
        most d * _ROUNDING times the sum of the terms' magnitudes: the distance itself for L1, and `size` squared for
        L2, which FAISS may expand into |x|^2 + |y|^2 - 2xy. Each allowance is doubled, and 1e-30 covers underflow.
        """
        summing = 2 * (self.space.width + 4) * _ROUNDING
        span = np.sqrt(2 * kth) if self.space.metric == "cosine" else kth
        size = 2 * np.linalg.norm(points.astype(float), 1 if self.space.metric == "l1" else 2, axis=1) + span
        apart = span + 2 * _ROUNDING * size
        ceiling = apart * (1 + summing) if self.space.metric == "l1" else apart**2 + summing * size**2
        return np.where(size < _FARTHEST, ceiling + 1e-30, np.inf)

    def _export(self) -> Stored:
        # `faiss.serialize_index` would copy the points three times. Each point and centre brings up to 16 bytes more.
        points = len(self) + getattr(self.index, "nlist", 0)
        data, size = np.empty(points * (4 * self.space.width + 16) + 4096, np.uint8), 0

        def write(piece: bytes) -> None:
            nonlocal size
            data.data[size : size + len(piece)] = piece
            size += len(piece)

        faiss.write_index(self.index, faiss.PyCallbackIOWriter(write))
        return Stored({}, {"index.faiss": data[:size]})

    @classmethod
    def _restore(cls, space: Space, references: References, stored: Stored) -> Self:
        data = stored.arrays["index.faiss"]
        index = faiss.read_index(faiss.ZeroCopyIOReader(faiss.swig_ptr(data), data.size))
        index.referenced_objects = [data]  # the index points into these bytes
        return cls(space, references, index)
