"""What every kind of searcher does alike: checking a request, keeping references, and following changes to them."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import lru_cache, partial
from typing import ClassVar, Literal, Self

import numpy as np

from nearvote.contract import Array, InvalidInputError
from nearvote.runtime import run_parts, step
from nearvote.search import calibration
from nearvote.search.kernels import raw
from nearvote.search.kernels.nearest import MISSING, scan
from nearvote.search.references import References
from nearvote.search.results import Found, Stored
from nearvote.search.space import Space

_RECALIBRATE = 0.1  # the share of references added or removed after which the calibration is renewed
_RETRAIN = 1.0  # and after which the whole structure is
_LEAST_PART, _PART = 8, 128  # queries that a thread takes at a time; fewer would not repay waking it


def fill(work: Callable[[Array, Array, Array], object], inputs: Array, k: int, threads: int) -> Found:
    """Call `work(inputs, rows, distances)` on parts of the inputs and of the results, on up to `threads` threads."""
    count = len(inputs)
    rows, distances = np.empty((count, k), np.int64), np.empty((count, k))
    if count <= _LEAST_PART:
        work(inputs, rows, distances)
    else:
        size = min(_PART, max(_LEAST_PART, -(-count // threads)))
        run_parts(lambda part: work(inputs[part], rows[part], distances[part]), count, size, threads)
    return Found(rows, distances)


def scan_all(space: Space, references: Array, queries: Array, k: int, threads: int, beyond: float = -1.0) -> Found:
    """Exact search of values that measures every reference."""
    rows = raw(references)
    return fill(lambda part, ids, found: scan(space.key, rows, raw(part), ids, found, beyond), queries, k, threads)


class Searcher(ABC):
    """Finds the nearest of a fixed set of references. Any number of threads may search at once."""

    kind: ClassVar[Literal["flat", "ivf", "sieve"]]

    def __init__(self, space: Space, references: References) -> None:
        self.space, self.references, self.ids = space, references, references.ids
        self._ids_are_rows = bool(self.ids[-1] == len(self.ids) - 1)
        self._since_training = self._since_calibration = 0  # references added or removed
        self._use_efforts(calibration.UNCALIBRATED)

    def __len__(self) -> int:
        return len(self.ids)

    def search(
        self, queries: Array, k: int, *, recall: float = 1.0, nprobe: int | None = None, threads: int = 1
    ) -> Found:
        """The k nearest references of each of the (n, d) queries."""
        if not 1 <= k <= len(self.ids):
            raise InvalidInputError(f"k is {k}, but the index holds {len(self.ids)} references.")
        effort = self._effort_for(k, recall) if nprobe is None else self._probing(nprobe)
        found = self._nearest(self.space.values(queries), k, effort, threads)
        return found if self._ids_are_rows else Found(self.ids[found.ids], found.distances)

    def vectors(self, ids: Array) -> Array:
        """The references with these ids, as they were given."""
        values: Array = self.references.values[self.references.rows_of(ids)]
        return values if self.space.divisor == 1 else np.divide(values, self.space.divisor, dtype=np.float64)

    def added(self, vectors: Array, ids: Array, *, threads: int = 1) -> "Searcher":
        """A copy that also holds these references, whose ids are above all present ones."""
        return self.joined(References.of(vectors, ids, self.space), threads)

    def joined(self, more: References, threads: int) -> "Searcher":
        """`added`, for references that are values already."""
        return self._changed(self.references.joined(more), np.ones(len(self), bool), len(more.ids), threads)

    def removed(self, ids: Array, *, threads: int = 1) -> "Searcher":
        """A copy without these references."""
        kept = np.ones(len(self), bool)
        kept[self.references.rows_of(ids)] = False
        if not kept.any():
            raise InvalidInputError(f"That would remove all {len(self)} references, and an index needs one.")
        references = References(self.references.values[kept], self.ids[kept])
        return self._changed(references, kept, len(self) - len(references.ids), threads)

    def warm(self) -> None:
        """Load the kernels that a search uses, for every type of query."""
        for dtype in (np.uint8, np.float32, np.float64):
            self.search(np.full((1, self.space.width), 2.5).astype(dtype), 1)

    def calibrate(self, threads: int) -> None:
        """Measure the effort that each recall takes. Part of building: no search may run beside it."""
        with step("Calibrating recall"):
            queries = self.references.values[self.references.sample(calibration.SAMPLE, seed=1)]
            others = self._others(queries, min(calibration.DEPTH, len(self)), threads)
            (rows, distances), typical = calibration.without_near_copies(others, self.space.spans(others.distances))
            most = min(int(np.median((rows != MISSING).sum(axis=1))), calibration.KS[-1])
            if most:
                whole = rows[:, most - 1] != MISSING
                needs, trial = self._evidence(queries[whole], rows[whole, :most], distances[whole, :most], threads)
                self._use_efforts(calibration.calibrate(calibration.Evidence(needs, trial if typical else None), most))
        self._since_calibration = 0

    def export(self) -> Stored:
        """The state that `restore` takes."""
        settings, arrays = self._export()
        drift = {"since_training": self._since_training, "since_calibration": self._since_calibration}
        shared = {"references": self.references.values, "ids": self.ids, "efforts": self._efforts}
        return Stored({"engine": type(self).__name__, **drift, **settings}, shared | arrays)

    @classmethod
    def restore(cls, stored: Stored, space: Space) -> Self:
        """The inverse of `export`."""
        searcher = cls._restore(space, References(stored.arrays["references"], stored.arrays["ids"]), stored)
        searcher._use_efforts(stored.arrays["efforts"])
        searcher._since_training = stored.settings["since_training"]
        searcher._since_calibration = stored.settings["since_calibration"]
        return searcher

    def _use_efforts(self, efforts: Array) -> None:
        self._efforts = efforts
        self._effort_for = lru_cache(256)(partial(calibration.effort_for, efforts))

    def _changed(self, references: References, kept: Array, changes: int, threads: int) -> "Searcher":
        size = min(len(self), len(references.ids))
        retrain = self._since_training + changes > _RETRAIN * max(size - self._since_training, size / 2)
        changed = self._retrained(references, threads) if retrain else self._updated(references, kept, threads)
        changed._since_training = 0 if retrain else self._since_training + changes
        if retrain or self._since_calibration + changes > _RECALIBRATE * size:
            changed.calibrate(threads)
        else:
            changed._use_efforts(self._efforts)
            changed._since_calibration = self._since_calibration + changes
        return changed

    def __reduce__(self) -> tuple[object, ...]:
        return self.restore, (self.export(), self.space)

    def _probing(self, nprobe: int) -> Array | None:
        raise InvalidInputError(f"nprobe is for ivf indexes, and this one is {self.kind}. Use recall.")

    def _others(self, queries: Array, k: int, threads: int) -> Found:
        """Exact search that leaves out the references equal to the query. For kinds that calibrate."""
        raise NotImplementedError

    def _evidence(self, queries: Array, rows: Array, distances: Array, threads: int) -> calibration.Evidence:
        """What `calibration.calibrate` takes, given the queries' true neighbours. For kinds that calibrate."""
        raise NotImplementedError

    @abstractmethod
    def _nearest(self, queries: Array, k: int, effort: Array | None, threads: int) -> Found:
        """Search values; exactly, if `effort` is None. Within a searcher, a result's `ids` are rows."""

    @abstractmethod
    def _updated(self, references: References, kept: Array, threads: int) -> "Searcher":
        """The same structure over `references`: the present ones where `kept` is set, and then new ones."""

    @abstractmethod
    def _retrained(self, references: References, threads: int) -> "Searcher":
        """A searcher of this kind, built anew."""

    @abstractmethod
    def _export(self) -> Stored:
        """The state that is particular to this kind."""

    @classmethod
    @abstractmethod
    def _restore(cls, space: Space, references: References, stored: Stored) -> Self:
        """The inverse of `_export`."""
