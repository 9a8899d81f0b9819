"""Small changes that leave a searcher as it is. Working one into its structure copies every reference."""

import math
from dataclasses import dataclass, replace

import numpy as np

from nearvote.contract import Array, Kind
from nearvote.search.kinds import build_searcher
from nearvote.search.mask import Mask
from nearvote.search.references import References
from nearvote.search.results import Found
from nearvote.search.scan import Scan
from nearvote.search.searcher import Searcher


@dataclass(frozen=True, eq=False)
class Amended:
    """A searcher, the references added since, and a mask of those that it still holds.

    Once the changes pass the square root of its size they are folded in, which balances what they add to each search
    against what folding costs.
    """

    base: Searcher
    extra: Scan | None = None
    live: Mask | None = None

    @property
    def kind(self) -> Kind:
        """That of the searcher."""
        return self.base.kind

    def added(self, vectors: Array, ids: Array, *, threads: int = 1) -> "Amended | Searcher":
        """A copy that also holds these references, whose ids are above all present ones."""
        space = self.base.space
        parts = [*([self.extra.references] if self.extra else []), References.of(vectors, ids, space)]
        return replace(self, extra=Scan(space, References.merged([(part, None) for part in parts])))._settled(threads)

    def removed(self, ids: Array, *, threads: int = 1) -> "Amended | Searcher":
        """A copy without these references, all of which it holds."""
        live, extra = self.live or Mask(np.ones(len(self.base), bool)), self.extra
        if extra:
            extra = Scan(extra.space, References.merged([(extra.references, Mask(~np.isin(extra.ids, ids)))]))
        rows = self.base.references.rows_of(ids[ids <= self.base.ids[-1]])
        return Amended(self.base, extra, live.without(rows))._settled(threads)

    def folded(self, threads: int) -> Searcher:
        """One searcher of the same references."""
        parts = [(self.base.references, self.live), *([(self.extra.references, None)] if self.extra else [])]
        return build_searcher(References.merged(parts), self.base.space, self.kind, like=self.base, threads=threads)

    def search(
        self, queries: Array, k: int, *, recall: float = 1.0, nprobe: int | None = None, threads: int = 1
    ) -> Found:
        """See `Searcher.search`."""
        found = self.base.search(queries, k, recall=recall, nprobe=nprobe, allowed=self.live, threads=threads)
        return self.extra.search(queries, k, best=found, threads=threads) if self.extra else found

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

    def _settled(self, threads: int) -> "Amended | Searcher":
        changes = len(self.extra or ()) + (self.live.size - self.live.count if self.live else 0)
        return self if changes <= math.isqrt(len(self.base)) else self.folded(threads)
