"""The flat kind: FAISS's brute force, made exact."""

from typing import Self

import faiss
import numpy as np

from nearvote.contract import Array
from nearvote.search.references import References
from nearvote.search.request import Request
from nearvote.search.reranking import FaissSearcher, faiss_metric, faiss_scan, faiss_search, faiss_selector
from nearvote.search.results import Found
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

    def _like(self, references: References, threads: int) -> Self:
        return self.build(self.space, references, threads)

    def _nearest(self, request: Request) -> Found:
        queries, allowed = request.values, request.allowed
        in_integers = queries.dtype == np.uint8 and self.references.in_integers(self.space)
        if len(queries) <= _FEW and (in_integers or (allowed is not None and allowed.is_sparse)):
            return self._scan(request)
        return self._decide(request)

    def _shortlist(self, request: Request, points: Array, width: int, threads: int) -> tuple[Array, Array]:
        allowed = request.allowed
        if allowed is not None and len(points) <= _FEW:
            return faiss_search(self.index, points, width, threads, faiss.SearchParameters(**faiss_selector(allowed)))
        if allowed is None and threads == 1:
            return faiss_search(self.index, points, width, threads)
        held = faiss.rev_swig_ptr(self.index.get_xb(), len(self) * self.space.width).reshape(len(self), -1)
        return faiss_scan(self.space, held, None if allowed is None else allowed.rows, points, width, threads)
