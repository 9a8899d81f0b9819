"""What every kind of searcher does alike: checking a request, keeping references, and calibrating recall."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import lru_cache, partial
from typing import ClassVar, Literal, Self

import numpy as np

from nearvote.contract import Array, InvalidInputError
from nearvote.runtime import step
from nearvote.search import calibration
from nearvote.search.kernels import raw, read_only
from nearvote.search.kernels.nearest import MISSING, scan
from nearvote.search.mask import Mask
from nearvote.search.references import References
from nearvote.search.request import Queries, Request
from nearvote.search.results import Found, Stored
from nearvote.search.space import Space

EVERY_ROW = read_only(np.empty(0, np.uint8))  # what kernels take in place of a mask's bits
IDS_ARE_ROWS = read_only(np.empty(0, np.int64))  # and of ids, which saves looking them up
_STREAMED = 3  # references that are read in sequence in the time that one takes after a gap
OUTGROWN = 4  # times the references that it was trained on, a searcher would have twice the cells


def scan_all(space: Space, references: Array, ids: Array, request: Request) -> Found:
    """Exact search that measures every allowed one of the raw references."""
    allowed, queries = request.allowed, request.values
    stream = allowed is None or allowed.count * _STREAMED > allowed.size * len(queries)
    shared = space.fields, references, ids, EVERY_ROW if allowed is None else allowed.bits, stream
    return request.run(scan, shared, (raw(queries),))


class Searcher(ABC):
    """Finds the nearest of a fixed set of references. Any number of threads may search at once."""

    kind: ClassVar[Literal["flat", "ivf", "sieve"]]
    _efforts = calibration.UNCALIBRATED
    _ladder: Callable[[int, float], Array | None] | None = None  # by k and recall, once calibrated

    def __init__(self, space: Space, references: References) -> None:
        self.space, self.references = space, references
        self.ids, self._raw = references.ids, raw(references.values)
        self._id_of = read_only(self.ids) if len(self.ids) and self.ids[-1] != len(self.ids) - 1 else IDS_ARE_ROWS

    def __len__(self) -> int:
        return len(self.ids)

    def search(
        self,
        queries: Array | Queries,
        k: int,
        *,
        recall: float = 1.0,
        nprobe: int | None = None,
        allowed: Mask | None = None,
        best: Found | None = None,
        threads: int = 1,
    ) -> Found:
        """The k nearest references of each of the (n, d) queries, padded with MISSING where there are fewer.

        Only the `allowed` rows are searched. `best` is a result of the same queries and k among references with other
        ids: it prunes this search, and is merged into the answer. Only `ivf` heeds `nprobe`.
        """
        if isinstance(queries, Queries):
            values, projected = queries.values, queries.projected
        else:
            values, projected = self.space.values(queries), None
        if k < 1:
            raise InvalidInputError(f"k must be at least 1, not {k}.")
        if best is not None and not best.ids.shape == best.distances.shape == (len(values), k):
            raise ValueError(f"Expected an earlier result of shape {(len(values), k)}, but got {best.ids.shape}.")
        if allowed is not None:
            if allowed.size != len(self.ids):
                raise ValueError(f"Expected a mask of {len(self.ids)} rows, but got one of {allowed.size}.")
            allowed = None if allowed.count == allowed.size else allowed
        ladder = None if nprobe is None else self._probing(nprobe)
        if ladder is None and recall < 1 and self._ladder:
            ladder = self._ladder(k, recall)
        if allowed is not None and allowed.is_sparse:
            ladder = None
        return self._nearest(tuple.__new__(Request, (values, k, threads, ladder, allowed, best, projected, False)))

    def vectors(self, ids: Array) -> Array:
        """The references with these ids, as they were given."""
        values: Array = self.references.values[self.references.rows_of(ids)]
        return values if self.space.divisor == 1 else np.divide(values, self.space.divisor, dtype=np.float64)

    def warm(self) -> None:
        """Load the kernels that a search uses, for every type of query, with a mask or without."""
        for dtype in (np.uint8, np.float32, np.float64):
            self.search(np.full((1, self.space.width), 2.5).astype(dtype), 1)
        self.search(np.zeros((1, self.space.width), np.uint8), 1, allowed=Mask(np.zeros(len(self), bool)))

    def calibrate(self, threads: int) -> None:
        """Measure the effort that each recall takes. Part of building: no search may run beside it."""
        with step("Calibrating recall"):
            queries = self.references.values[self.references.sample(calibration.SAMPLE, seed=1)]
            others = self._exactly(Request(queries, min(calibration.DEPTH, len(self)), threads, skip_copies=True))
            (ids, distances), typical = calibration.without_near_copies(others, self.space.spans(others.distances))
            most = min(int(np.median((ids != MISSING).sum(axis=1))), calibration.KS[-1])
            if most:
                whole = ids[:, most - 1] != MISSING
                rows = self.references.rows_of(ids[whole, :most])
                needs, trial = self._evidence(queries[whole], rows, distances[whole, :most], threads)
                self._use_efforts(calibration.calibrate(calibration.Evidence(needs, trial if typical else None), most))

    def export(self) -> Stored:
        """The state that `restore` takes."""
        settings, arrays = self._export()
        shared = {"references": self.references.values, "ids": self.ids, "efforts": self._efforts}
        return Stored({"engine": type(self).__name__, **settings}, shared | arrays)

    @classmethod
    def restore(cls, stored: Stored, space: Space) -> Self:
        """The inverse of `export`."""
        searcher = cls._restore(space, References(stored.arrays["references"], stored.arrays["ids"]), stored)
        searcher._use_efforts(stored.arrays["efforts"])
        return searcher

    def __reduce__(self) -> tuple[object, ...]:
        return self.restore, (self.export(), self.space)

    def _use_efforts(self, efforts: Array) -> None:
        self._efforts = efforts
        self._ladder = lru_cache(256)(partial(self._ladder_of, efforts))

    @staticmethod
    def _ladder_of(efforts: Array, k: int, recall: float) -> Array | None:
        """The ladder in the form that `_nearest` takes."""
        return calibration.ladder(efforts, k, recall)

    def _probing(self, nprobe: int) -> Array | None:
        """The ladder for an `nprobe`, in kinds that have one."""
        return None

    def _scan(self, request: Request) -> Found:
        return scan_all(self.space, self._raw, self._id_of, request)

    def _exactly(self, request: Request) -> Found:
        """The quickest way through a large exact batch."""
        return self._nearest(request)

    def _evidence(self, queries: Array, rows: Array, distances: Array, threads: int) -> calibration.Evidence:
        """What `calibration.calibrate` takes, given the queries' true neighbours. For kinds that calibrate."""
        raise NotImplementedError

    @abstractmethod
    def _nearest(self, request: Request) -> Found:
        """Search."""

    @abstractmethod
    def _like(self, references: References, threads: int) -> "Searcher":
        """A searcher of this kind over other references, which reuses this one's training unless they outgrow it."""

    @abstractmethod
    def _export(self) -> Stored:
        """The state that is particular to this kind."""

    @classmethod
    @abstractmethod
    def _restore(cls, space: Space, references: References, stored: Stored) -> Self:
        """The inverse of `_export`."""
