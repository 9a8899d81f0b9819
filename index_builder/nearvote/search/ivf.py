"""The IVF kind: FAISS's inverted file, which compares a query with the references in its nearest cells."""

import math
from typing import Self

import faiss
import numpy as np

from nearvote.contract import Array, InvalidInputError
from nearvote.runtime import step
from nearvote.search.calibration import Evidence
from nearvote.search.kernels.nearest import MISSING
from nearvote.search.proposals import FaissSearcher, faiss_build, faiss_metric, faiss_points, faiss_search
from nearvote.search.references import References
from nearvote.search.results import Found
from nearvote.search.searcher import scan_all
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

    def _probing(self, nprobe: int) -> Array | None:
        return np.array([min(nprobe, self.index.nlist)])

    def _nearest(self, queries: Array, k: int, effort: Array | None, threads: int) -> Found:
        if effort is None or effort[0] >= self.index.nlist:
            return scan_all(self.space, self.references.values, queries, k, threads)
        nearest = self._decide(queries, k, threads, faiss.SearchParametersIVF(nprobe=int(effort[0])))
        if (short := nearest.ids[:, -1] == MISSING).any():  # those cells hold fewer than k: probe further
            nearest.ids[short], nearest.distances[short] = self._nearest(queries[short], k, 2 * effort, threads)
        return nearest

    def _cells(self) -> Array:
        """Each row's cell."""
        cells, lists = np.empty(len(self), np.int64), self.index.invlists
        for cell in range(self.index.nlist):
            if size := lists.list_size(cell):
                cells[faiss.rev_swig_ptr(lists.get_ids(cell), size)] = cell
        return cells

    def _others(self, queries: Array, k: int, threads: int) -> Found:
        return Sieve.build(self.space, self.references, threads)._others(queries, k, threads)

    def _evidence(self, queries: Array, rows: Array, distances: Array, threads: int) -> Evidence:
        _, order = faiss_search(self.index.quantizer, faiss_points(self.space, queries), self.index.nlist, threads)
        probes = np.take_along_axis(np.argsort(order, axis=1), self._cells()[rows], axis=1) + 1
        return Evidence(lambda k: probes[:, :k, None])

    def _updated(self, references: References, kept: Array, threads: int) -> Self:
        metric, lists = faiss_metric(self.space), self.index.invlists
        centres = faiss.IndexFlat(self.space.width, metric)
        centres.add(self.index.quantizer.reconstruct_n())
        index = faiss.IndexIVFFlat(centres, self.space.width, self.index.nlist, metric)
        new_rows = np.cumsum(kept) - 1
        for cell in range(index.nlist):
            if size := lists.list_size(cell):
                rows = faiss.rev_swig_ptr(lists.get_ids(cell), size)
                points = faiss.rev_swig_ptr(lists.get_codes(cell), size * lists.code_size).reshape(size, -1)
                rows, points = new_rows[rows[kept[rows]]], points[kept[rows]]
                index.invlists.add_entries(cell, len(rows), faiss.swig_ptr(rows), faiss.swig_ptr(points))
        index.ntotal = int(kept.sum())
        return self.filled(self.space, references, index, threads)

    def _retrained(self, references: References, threads: int) -> Self:
        # Keep the ratio of cells to the square root of the count, whether it was the default or the user's.
        count = len(references.ids)
        nlist = round(self.index.nlist * math.sqrt(count / len(self)))
        return self.build(self.space, references, threads, min(max(nlist, 1), count))
