"""Small changes that leave a searcher as it is. Working one into its structure copies every reference."""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from nearvote.contract import Array, Kind
from nearvote.search.references import References
from nearvote.search.results import Found, merge
from nearvote.search.scan import Scan
from nearvote.search.searcher import Searcher


@dataclass(frozen=True, eq=False)
class Amended:
    """A searcher, the references added since, and the ids removed since.

    Once the changes pass the square root of its size they are folded in, which balances what they add to each search
    against what folding costs.
    """

    base: Searcher
    extra: Scan | None = None
    gone: Array = field(default_factory=lambda: np.empty(0, np.int64))  # ascending

    @property
    def kind(self) -> Kind:
        """That of the searcher."""
        return self.base.kind

    def added(self, vectors: Array, ids: Array, *, threads: int = 1) -> "Amended | Searcher":
        """See `Searcher.added`."""
        if not self._has_room(len(ids)):
            return self.folded(threads).added(vectors, ids, threads=threads)
        space = self.base.space
        more = References.of(vectors, ids, space)
        return replace(self, extra=Scan(space, self.extra.references.joined(more) if self.extra else more))

    def removed(self, ids: Array, *, threads: int = 1) -> "Amended | Searcher":
        """A copy without these references, all of which it holds."""
        amended = replace(self, gone=np.union1d(self.gone, ids))
        return amended if self._has_room(len(ids)) else amended.folded(threads)

    def folded(self, threads: int) -> Searcher:
        """One searcher of the same references."""
        searcher = self.base.joined(self.extra.references, threads) if self.extra else self.base
        return searcher.removed(self.gone, threads=threads) if len(self.gone) else searcher

    def search(
        self, queries: Array, k: int, *, recall: float = 1.0, nprobe: int | None = None, threads: int = 1
    ) -> Found:
        """See `Searcher.search`. A query that finds a removed reference searches again, with room for them all."""
        found = self._with_gone(queries, k, recall, nprobe, threads)
        if len(self.gone) and (stale := self._is_gone(found.ids)).any():
            again = stale.any(axis=1)
            ids, distances = self._with_gone(queries[again], k + len(self.gone), recall, nprobe, threads)
            first = np.argsort(self._is_gone(ids), axis=1, kind="stable")[:, :k]
            found.ids[again], found.distances[again] = (np.take_along_axis(part, first, 1) for part in (ids, distances))
        return found

    def vectors(self, ids: Array) -> Array:
        """See `Searcher.vectors`."""
        new = ids > self.base.ids[-1]
        if not (self.extra and new.any()):
            return self.base.vectors(ids)
        old_vectors, new_vectors = self.base.vectors(ids[~new]), self.extra.vectors(ids[new])
        vectors = np.empty((len(ids), self.base.space.width), np.result_type(old_vectors, new_vectors))
        vectors[~new], vectors[new] = old_vectors, new_vectors
        return vectors

    def warm(self) -> None:
        """See `Searcher.warm`."""
        self.base.warm()
        if self.extra:
            self.extra.warm()

    def _has_room(self, changes: int) -> bool:
        return len(self.extra or ()) + len(self.gone) + changes <= math.isqrt(len(self.base))

    def _is_gone(self, ids: Array) -> Array:
        gone: Array = self.gone.take(self.gone.searchsorted(ids), mode="clip") == ids
        return gone

    def _with_gone(self, queries: Array, k: int, recall: float, nprobe: int | None, threads: int) -> Found:
        found = self.base.search(queries, min(k, len(self.base)), recall=recall, nprobe=nprobe, threads=threads)
        if not self.extra:
            return found
        more = self.extra.search(queries, min(k, len(self.extra)), threads=threads)
        # The added references have the highest ids, so they lose ties.
        enters = k > len(self.base) or (more.distances[:, 0] < found.distances[:, -1]).any()
        return merge([found, more], k) if enters else found
