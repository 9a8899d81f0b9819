"""The flat kind: FAISS's brute force, made exact."""

from typing import Any, Self

import faiss
import numpy as np

from nearvote.contract import Array
from nearvote.search.proposals import FaissSearcher, faiss_metric, faiss_scan
from nearvote.search.references import References
from nearvote.search.results import Found
from nearvote.search.searcher import scan_all
from nearvote.search.space import Space

_FEW = 64  # queries, whose time goes on reading the references. As bytes they are a quarter of FAISS's floats.


class Flat(FaissSearcher):
    """Exact at any recall."""

    kind = "flat"

    @classmethod
    def build(cls, space: Space, references: References, threads: int) -> Self:
        """Index the references."""
        return cls.filled(space, references, faiss.IndexFlat(space.width, faiss_metric(space)), threads)

    def calibrate(self, threads: int) -> None:
        """There is no effort to choose."""

    def _nearest(self, queries: Array, k: int, effort: Array | None, threads: int) -> Found:
        if len(queries) <= _FEW and queries.dtype == np.uint8 and self.references.in_integers(self.space):
            return scan_all(self.space, self.references.values, queries, k, threads)
        return self._decide(queries, k, threads)

    def _shortlist(self, points: Array, width: int, threads: int, parameters: Any) -> tuple[Array, Array]:
        if threads == 1 or parameters is not None:
            return super()._shortlist(points, width, threads, parameters)
        return faiss_scan(self.space, self._points(), points, width, threads)

    def _points(self) -> Array:
        """A view of the points that FAISS holds."""
        points: Array = faiss.rev_swig_ptr(self.index.get_xb(), len(self) * self.space.width)
        return points.reshape(len(self), -1)

    def _updated(self, references: References, kept: Array, threads: int) -> Self:
        points = self._points()
        index = faiss.IndexFlat(self.space.width, faiss_metric(self.space))
        index.add(points if kept.all() else points[kept])
        return self.filled(self.space, references, index, threads)

    def _retrained(self, references: References, threads: int) -> Self:
        return self.build(self.space, references, threads)
