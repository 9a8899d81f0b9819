"""The IVF kind: FAISS's inverted file, which compares a query with the references in its nearest cells."""

import math
from functools import cached_property
from typing import Self

import faiss
import numpy as np

from nearvote.contract import Array, InvalidInputError
from nearvote.runtime import step
from nearvote.search.calibration import DILUTIONS, Evidence, rungs_of
from nearvote.search.mask import CellCounts, Mask
from nearvote.search.references import References
from nearvote.search.request import Request
from nearvote.search.reranking import (
    FaissSearcher,
    faiss_build,
    faiss_metric,
    faiss_points,
    faiss_search,
    faiss_selector,
)
from nearvote.search.results import Found
from nearvote.search.searcher import OUTGROWN
from nearvote.search.sieve import Sieve
from nearvote.search.space import Space

_TRAINING_PER_CELL = 40  # references


class Ivf(FaissSearcher):
    """Its one effort is `nprobe`."""

    kind = "ivf"

    @classmethod
    def build(cls, space: Space, references: References, threads: int, nlist: int | None = None) -> Self:
        """Train `nlist` cells, by default the square root of the count, and index the references."""
        count = len(references.ids)
        nlist = math.isqrt(count) if nlist is None else nlist
        if not 1 <= nlist <= count:
            raise InvalidInputError(f"nlist must be from 1 to the {count} references, not {nlist}.")
        metric = faiss_metric(space)
        index = faiss.IndexIVFFlat(faiss.IndexFlat(space.width, metric), space.width, int(nlist), metric)
        index.cp.min_points_per_centroid = 1  # or FAISS prints advice to standard error
        with step("Training cells"):
            sample = references.values[references.sample(_TRAINING_PER_CELL * nlist)]
            faiss_build(index.train, faiss_points(space, sample), threads)
        return cls.filled(space, references, index, threads)

    def _like(self, references: References, threads: int) -> Self:
        count, nlist = len(references.ids), self.index.nlist
        # Cells that were too few before now are so by the user's choice.
        if math.isqrt(count // OUTGROWN) > nlist >= math.isqrt(len(self) // OUTGROWN):
            return self.build(self.space, references, threads)
        centres = faiss.IndexFlat(self.space.width, faiss_metric(self.space))
        centres.add(self.index.quantizer.reconstruct_n())
        index = faiss.IndexIVFFlat(centres, self.space.width, nlist, faiss_metric(self.space))
        return self.filled(self.space, references, index, threads)

    def _probing(self, nprobe: int) -> Array | None:
        """Under a mask, as many more cells as keep up the number of references compared."""
        ladder: Array = min(nprobe, self.index.nlist) * DILUTIONS[:, None]
        return ladder

    def _nearest(self, request: Request) -> Found:
        if request.ladder is None or request.allowed is None:
            return self._at_rung(request, 0)
        by_cell = rungs_of(request.allowed.derived(self, self._cell_counts))
        if not by_cell.any():
            return self._at_rung(request, 0)
        points, nearby = faiss_points(self.space, request.values), min(2, len(by_cell))
        cells = faiss_search(self.index.quantizer, points, nearby, min(request.threads, max(len(points), 1)))[1]
        rungs = np.minimum(by_cell[cells].max(axis=1), len(request.ladder))
        nearest = Found(np.empty((len(rungs), request.k), np.int64), np.empty((len(rungs), request.k)))
        for rung in set(rungs.tolist()):
            chosen = rungs == rung
            nearest.ids[chosen], nearest.distances[chosen] = self._at_rung(request.part(chosen), rung)
        return nearest

    def _at_rung(self, request: Request, rung: int) -> Found:
        if request.ladder is None or rung >= len(request.ladder) or request.ladder[rung, 0] >= self.index.nlist:
            return self._scan(request)
        return self._decide(request._replace(ladder=request.ladder[rung:]) if rung else request)

    def _shortlist(self, request: Request, points: Array, width: int, threads: int) -> tuple[Array, Array]:
        assert request.ladder is not None  # exact search takes no shortlist
        parameters = faiss.SearchParametersIVF(
            nprobe=math.ceil(request.ladder[0, 0]), **faiss_selector(request.allowed)
        )
        return faiss_search(self.index, points, width, threads, parameters)

    @cached_property
    def _cells(self) -> tuple[Array, Array]:
        """Each row's cell, and each cell's size."""
        cells, lists = np.empty(len(self), np.int32), self.index.invlists
        for cell in range(self.index.nlist):
            if size := lists.list_size(cell):
                cells[faiss.rev_swig_ptr(lists.get_ids(cell), size)] = cell
        return cells, np.bincount(cells, minlength=self.index.nlist)

    def _cell_counts(self, mask: Mask) -> CellCounts:
        return CellCounts.of(mask.rows, *self._cells)

    def _exactly(self, request: Request) -> Found:
        return Sieve.build(self.space, self.references, request.threads)._nearest(request)

    def _evidence(self, queries: Array, rows: Array, distances: Array, threads: int) -> Evidence:
        _, order = faiss_search(self.index.quantizer, faiss_points(self.space, queries), self.index.nlist, threads)
        probes = np.take_along_axis(np.argsort(order, axis=1), self._cells[0][rows], axis=1) + 1
        return Evidence(lambda k: probes[:, :k, None])
