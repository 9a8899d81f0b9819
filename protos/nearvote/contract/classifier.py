"""The calls that `Index` and `Client` share."""

from collections.abc import Iterable
from typing import Protocol, TypedDict, Unpack

from nearvote.contract.filters import Value, Where
from nearvote.contract.queries import Queries
from nearvote.contract.results import IndexInfo, Neighbors, Ties, Votes, Weights


class SearchOptions(TypedDict, total=False):
    """One request's overrides of the index's stored defaults. None keeps the default."""

    recall: float | None
    nprobe: int | None
    classes: Value | Iterable[Value] | None
    where: Where | None


class VoteOptions(SearchOptions, total=False):
    """The overrides that a vote takes."""

    weights: Weights | None
    ties: Ties | None
    balance: bool | None
    max_distance: float | None


class Classifier(Protocol):
    """An index, whether in this process or behind a server."""

    def search(self, queries: Queries, k: int | None = None, **options: Unpack[SearchOptions]) -> Neighbors:
        """Find each query's k nearest references."""

    def classify(self, queries: Queries, k: int | None = None, **options: Unpack[VoteOptions]) -> Votes:
        """Label each query by the vote of its k nearest references."""

    def info(self) -> IndexInfo:
        """Describe the index."""
