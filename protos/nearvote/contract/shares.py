"""A vote in sparse form: only the classes that got any of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from nearvote.contract.errors import UnsupportedError


class Shares(NamedTuple):
    """The classes that got votes, query after query, as in the rows of a CSR matrix."""

    counts: NDArray[Any]  # (n,): how many entries of the other two are each query's; at least 1
    positions: NDArray[Any]  # among the sorted classes; ascending within a query
    values: NDArray[np.float64]  # a query's shares sum to 1

    @property
    def rows(self) -> NDArray[np.intp]:
        """The query of each entry."""
        return np.arange(len(self.counts)).repeat(self.counts)

    def dense(self, classes: int) -> NDArray[np.float64]:
        """The shares as (n, classes)."""
        table = np.zeros((len(self.counts), classes))
        table[self.rows, self.positions] = self.values
        return table

    def greatest(self, values: NDArray[np.float64]) -> NDArray[np.float64]:
        """Of one value for each entry, each query's greatest."""
        return np.maximum.reduceat(values, np.cumsum(self.counts) - self.counts)

    def likeliest(self, chances: NDArray[np.float64], count: int, classes: int) -> tuple[NDArray[Any], NDArray[Any]]:
        """The positions and chances of each query's `count` likeliest classes, given each entry's chance.

        Classes without a vote come last, in order, and share what chance is left evenly.
        """
        rows, starts = self.rows, np.cumsum(self.counts) - self.counts
        order, ranks = np.lexsort((-chances, rows)), np.arange(len(rows)) - starts.repeat(self.counts)
        kept = ranks < count
        positions, likelihoods = np.full((len(starts), count), -1), np.empty((len(starts), count))
        positions[rows[kept], ranks[kept]] = self.positions[order[kept]]
        likelihoods[rows[kept], ranks[kept]] = chances[order[kept]]
        if (empty := positions < 0).any():
            # The first `count` classes hold enough without a vote to fill any row.
            free = np.ones(positions.shape, np.bool_)
            free[rows[self.positions < count], self.positions[self.positions < count]] = False
            free &= free.cumsum(axis=1) <= empty.sum(axis=1, keepdims=True)
            positions[empty] = free.nonzero()[1]
            left = (1 - np.add.reduceat(chances, starts)) / np.maximum(classes - self.counts, 1)
            left = np.clip(left, 0, np.minimum.reduceat(chances, starts))
            likelihoods[empty] = left[empty.nonzero()[0]]
        return positions, likelihoods


class Breakdown(Protocol):
    """How a vote was divided. It may be worked out only now, for the caller who asks."""

    def shares(self) -> Shares:
        """Each class's share of the vote."""

    def chances(self) -> NDArray[np.float64]:
        """The calibrated chance of each entry of `shares`. A query's winner has the highest."""


@dataclass(frozen=True)
class Settled:
    """A breakdown that holds nothing but its arrays."""

    divided: Shares
    calibrated: NDArray[np.float64] | str  # or the reason why there are no chances

    @classmethod
    def of(cls, parts: Sequence[Breakdown]) -> Self:
        """The parts' queries, one after another."""
        shares = Shares(*map(np.concatenate, zip(*(part.shares() for part in parts), strict=True)))
        try:
            return cls(shares, np.concatenate([part.chances() for part in parts]))
        except UnsupportedError as error:
            return cls(shares, str(error))

    def shares(self) -> Shares:
        return self.divided

    def chances(self) -> NDArray[np.float64]:
        if isinstance(self.calibrated, str):
            raise UnsupportedError(self.calibrated)
        return self.calibrated
