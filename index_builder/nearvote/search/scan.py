"""A sieve with no levels, for references so few that no bound would repay its cost."""

from typing import Self

from nearvote.search.references import References
from nearvote.search.request import Request
from nearvote.search.results import Found, Stored
from nearvote.search.searcher import Searcher
from nearvote.search.sieve import Sieve
from nearvote.search.space import Space

_MOST_REFERENCES, _MOST_VALUES = 2048, 1 << 18
_MOST_IN_INTEGERS = 512  # references of any width: projecting a query costs as much as measuring a few hundred


class Scan(Searcher):
    """Measures every reference, at any recall. It copies nothing, so making one takes no time."""

    kind = "sieve"

    @staticmethod
    def suits(space: Space, references: References) -> bool:
        """Whether there are few enough."""
        count = len(references.ids)
        if count <= _MOST_IN_INTEGERS and references.in_integers(space):
            return True
        return count <= _MOST_REFERENCES and references.values.size <= _MOST_VALUES

    def calibrate(self, threads: int) -> None:
        """There is no effort to choose."""

    def _nearest(self, request: Request) -> Found:
        return self._scan(request)

    def _like(self, references: References, threads: int) -> Searcher:
        if self.suits(self.space, references):
            return Scan(self.space, references)
        return Sieve.build(self.space, references, threads)

    def _export(self) -> Stored:
        return Stored({}, {})

    @classmethod
    def _restore(cls, space: Space, references: References, stored: Stored) -> Self:
        return cls(space, references)
