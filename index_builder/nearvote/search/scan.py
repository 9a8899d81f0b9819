"""A sieve with no levels, for references so few that no bound would repay its build."""

from typing import Self

from nearvote.contract import Array
from nearvote.search.references import References
from nearvote.search.results import Found, Stored
from nearvote.search.searcher import Searcher, scan_all
from nearvote.search.sieve import Sieve
from nearvote.search.space import Space

_MOST_REFERENCES, _MOST_VALUES = 2048, 1 << 18


class Scan(Searcher):
    """Measures every reference, at any recall. It becomes a `Sieve` when it outgrows that."""

    kind = "sieve"

    @staticmethod
    def suits(references: References) -> bool:
        """Whether there are few enough."""
        return len(references.ids) <= _MOST_REFERENCES and references.values.size <= _MOST_VALUES

    def calibrate(self, threads: int) -> None:
        """There is no effort to choose."""

    def _nearest(self, queries: Array, k: int, effort: Array | None, threads: int) -> Found:
        return scan_all(self.space, self.references.values, queries, k, threads)

    def _updated(self, references: References, kept: Array, threads: int) -> Searcher:
        return Scan(self.space, references)

    def _retrained(self, references: References, threads: int) -> Searcher:
        return Scan(self.space, references) if self.suits(references) else Sieve.build(self.space, references, threads)

    def _export(self) -> Stored:
        return Stored({}, {})

    @classmethod
    def _restore(cls, space: Space, references: References, stored: Stored) -> Self:
        return cls(space, references)
