"""FAISS draws up a shortlist, and the exact distance re-ranks it: what the flat and IVF kinds share."""

import threading
from abc import abstractmethod
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import reduce
from typing import Any, Self

import faiss
import numpy as np

from nearvote.contract import Array
from nearvote.runtime import run_parts, step
from nearvote.search.kernels import raw
from nearvote.search.kernels.nearest import rerank
from nearvote.search.mask import Mask
from nearvote.search.references import References
from nearvote.search.request import Request
from nearvote.search.results import Found, Stored
from nearvote.search.searcher import Searcher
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

    if threads == 1 or not threading.main_thread().is_alive():  # an interpreter that is exiting starts no executor
        run()
    else:
        with ThreadPoolExecutor(1, "nearvote-faiss") as apart:
            apart.submit(run).result()


def faiss_search(index: Any, points: Array, k: int, threads: int, parameters: Any = None) -> tuple[Array, Array]:
    """FAISS's scores and labels, each (n, k), with the queries divided among the pool's threads."""
    scores, labels = np.empty((len(points), k), np.float32), np.empty((len(points), k), np.int64)

    def work(part: slice) -> None:
        with _openmp_threads(1):
            index.search(points[part], k, params=parameters, D=scores[part], I=labels[part])

    if threads == 1:
        work(slice(None))
    else:
        run_parts(work, len(points), max(1, -(-len(points) // threads)), threads)
    return scores, labels


def faiss_scan(
    space: Space, held: Array, rows: Array | None, points: Array, k: int, threads: int
) -> tuple[Array, Array]:
    """`faiss_search` of a flat index's points, or of those `rows` of them, which divides those instead.

    A share of the queries could be too small for FAISS's matrix product, which is several times as fast as its loop.
    A selector would rule the product out too, so rows are copied together, a chunk at a time.
    """
    count, results = len(held if rows is None else rows), []

    def nearest(part: slice) -> tuple[Array, Array]:
        scores, places = faiss.knn(points, held[part if rows is None else rows[part]], k, faiss_metric(space))
        places = np.where(places < 0, places, places + part.start)
        return scores, places if rows is None else np.where(places < 0, places, rows[places])

    def merged(*parts: tuple[Array, Array]) -> tuple[Array, Array]:
        return parts[0] if len(parts) == 1 else faiss.merge_knn_results(*map(np.stack, zip(*parts, strict=True)))

    def work(share: slice) -> None:
        size = count if rows is None else max(1, _BATCH_VALUES // space.width)
        parts = (slice(start, min(start + size, share.stop)) for start in range(share.start, share.stop, size))
        with _openmp_threads(1):
            results.append(reduce(merged, map(nearest, parts)))

    run_parts(work, count, -(-count // threads), threads)
    with _openmp_threads(1):
        return merged(*results)


def faiss_selector(allowed: Mask | None) -> dict[str, Any]:
    """The arguments that make FAISS's search parameters heed a mask, which must outlive them."""
    return {} if allowed is None else {"sel": faiss.IDSelectorBitmap(len(allowed.bits), faiss.swig_ptr(allowed.bits))}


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
        points[part] = np.clip(exact, -_FARTHEST, _FARTHEST) if space.formula.scaled else exact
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
        """Add the references to the trained `index`."""
        values = references.values
        with step("Adding references", len(values)) as advance:
            for part in chunks(len(values), space.width, _BATCH_VALUES):
                faiss_build(index.add, faiss_points(space, values[part]), threads)
                advance(len(values[part]))
        return cls(space, references, index)

    def _decide(self, request: Request, widened: int = 1) -> Found:
        """The true k nearest of the references that FAISS compares. Where it compares fewer than k, of them all."""
        count, queries = len(self) if request.allowed is None else request.allowed.count, len(request.values)
        width = (request.k + request.k // 4 + 8) * widened
        if width * min(widened, _WIDENING) >= count or not queries:  # measuring every reference is the cheaper way
            return self._scan(request)
        parts = list(chunks(queries, max(width, self.space.width // _WIDENING), _BATCH_VALUES))
        if len(parts) > 1:
            answers = (self._decide(request.part(part), widened) for part in parts)
            return Found(*map(np.concatenate, zip(*answers, strict=True)))
        nearest, proven = self._rerank(request, width)
        if not proven.all():
            nearest.ids[~proven], nearest.distances[~proven] = self._decide(request.part(~proven), widened * _WIDENING)
        return nearest

    def _rerank(self, request: Request, width: int) -> tuple[Found, Array]:
        """Re-rank shortlists of `width`. Also say for which queries no reference left off can be among the k."""
        points = faiss_points(self.space, request.values)
        # A lone query is slower on two threads than on one.
        scores, shortlists = self._shortlist(request, points, width, min(request.threads, len(points)))
        nearest = request.run(rerank, (self.space.formula, self._raw, self._id_of), (raw(request.values), shortlists))
        # Where FAISS ran out of references, the last score is the largest float32, which passes any usable ceiling.
        return nearest, scores[:, -1] > self._ceiling(points, nearest.distances[:, -1])

    @abstractmethod
    def _shortlist(self, request: Request, points: Array, width: int, threads: int) -> tuple[Array, Array]:
        """FAISS's best `width` scores for each point, and their rows."""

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
