"""The calls that `Index` and `Client` share."""

from collections.abc import Iterable, Mapping
from typing import Any, Protocol, TypedDict, Unpack

from nearvote.contract.filters import Value, Where
from nearvote.contract.queries import Queries
from nearvote.contract.results import Array, IndexInfo, Neighbors, Ties, Votes, Weights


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


class DefaultOptions(TypedDict, total=False):
    """The stored defaults, as `Index.build` and `Index.set` take them. None leaves one as it is."""

    k: int | None
    weights: Weights | None
    ties: Ties | None
    balance: bool | None
    recall: float | None
    max_distance: float | None
    reject: float | None


class Classifier(Protocol):
    """An index, whether in this process or behind a server."""

    def search(self, queries: Queries, k: int | None = None, **options: Unpack[SearchOptions]) -> Neighbors:
        """Find each query's k nearest references."""

    def classify(self, queries: Queries, k: int | None = None, **options: Unpack[VoteOptions]) -> Votes:
        """Label each query by the vote of its k nearest references."""

    def info(self) -> IndexInfo:
        """Describe the index."""


class Teachable(Classifier, Protocol):
    """An index that takes changes. One whose `request_id` it has seen lately is not made again."""

    def add(
        self,
        images: Queries,
        labels: Any = None,
        *,
        names: Any = None,
        attributes: Mapping[str, Any] | None = None,
        request_id: str | None = None,
    ) -> Array:
        """Add references, and return their ids."""

    def remove(
        self, references: Any = None, *, classes: Any = None, where: Where | None = None, request_id: str | None = None
    ) -> Array:
        """Remove references by id, by name or by a filter, and return their ids."""

    def relabel(self, references: Any, labels: Any, *, request_id: str | None = None) -> Array:
        """Give references one label or each its own, and return their ids."""

    def rename(self, mapping: Mapping[Any, Any], *, request_id: str | None = None) -> None:
        """Rename classes, or merge them."""

    def set(self, *, request_id: str | None = None, **defaults: Unpack[DefaultOptions]) -> None:
        """Change the stored defaults."""
