"""How an index turns features into distances. All of its segments share one geometry."""

from dataclasses import dataclass

from nearvote.contract import Array, Kind, Normalize
from nearvote.features.learning import LearnedMetric
from nearvote.search import References, Searcher, Space, build_searcher
from nearvote.search.space import check_values


@dataclass(frozen=True, eq=False)
class Geometry:
    """`kind` and `nlist` are as the build was given them, for the searchers that are trained later."""

    space: Space
    normalize: Normalize
    learned: LearnedMetric | None = None
    kind: Kind = "auto"
    nlist: int | None = None

    def vectors(self, features: Array, threads: int) -> Array:
        """The vectors that searchers compare."""
        return self.learned(features, threads) if self.learned else features

    def check(self, features: Array) -> None:
        """Refuse NaN, infinity and huge values."""
        if features.dtype.char != "B":
            check_values(features)

    def train(self, references: References, threads: int) -> Searcher:
        """A searcher that learns its structure from these references."""
        nlist = self.nlist and min(self.nlist, len(references.ids))
        return build_searcher(references, self.space, self.kind, nlist=nlist, threads=threads)
