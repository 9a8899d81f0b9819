"""What an index answers, in process and over the wire."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from nearvote.contract.checks import whole_number
from nearvote.contract.limits import check_memory
from nearvote.contract.shares import Breakdown, Settled

Array: TypeAlias = NDArray[Any]

Metric: TypeAlias = Literal["l2", "l1", "cosine"]
Kind: TypeAlias = Literal["auto", "flat", "ivf", "sieve"]
Normalize: TypeAlias = Literal["center", "minmax", "standardize", "none"]
Weights: TypeAlias = Literal["uniform", "distance", "softmax"]
Effort: TypeAlias = Literal["fast", "balanced", "best", "plain"]
Ties: TypeAlias = Literal["nearest", "lowest"]


@dataclass(slots=True, eq=False)
class Neighbors:
    """Each query's k nearest references, ordered by distance and then by id. Every array is (n, k)."""

    ids: NDArray[np.int64]
    distances: NDArray[np.float64]
    labels: Array  # int64 or numpy strings
    names: Array | None  # objects of type str, "" for a reference without one; None if no reference has a name
    version: str  # of the index that answered
    attributes: Mapping[str, Array] = field(default_factory=dict)  # objects by name; None where one is absent


@dataclass(eq=False)
class Votes:
    """Each query's label, and the evidence for it."""

    labels: Array  # (n,)
    classes: Array  # (classes,), sorted; under a filter, those of the references that match
    known: NDArray[np.bool_]  # (n,); False where even the nearest neighbour lies beyond `max_distance`
    neighbors: Neighbors
    breakdown: Breakdown = field(repr=False)

    @cached_property
    def probabilities(self) -> NDArray[np.float64]:
        """Each class's share of the vote, (n, classes). Rows sum to 1."""
        count, classes = len(self.labels), len(self.classes)
        check_memory(8 * count * classes, f"{count:,} x {classes:,} probabilities", "Use top(n), or split the batch.")
        return self.breakdown.shares().dense(classes)

    @property
    def confidence(self) -> NDArray[np.float64]:
        """The calibrated chance that each label is right, (n,)."""
        return self.breakdown.shares().greatest(self.breakdown.chances())

    def top(self, n: int) -> tuple[Array, NDArray[np.float64]]:
        """Each query's n likeliest labels and their calibrated chances, both (queries, n), with `labels` first.

        An index of fewer than n classes gives them all.
        """
        n, classes = min(whole_number("n", n), len(self.classes)), len(self.classes)
        check_memory(32 * len(self.labels) * n, f"{len(self.labels):,} x {n:,} labels", "Lower n, or split the batch.")
        positions, chances = self.breakdown.shares().likeliest(self.breakdown.chances(), n, classes)
        return self.classes[positions], chances

    def __reduce__(self) -> tuple[Any, ...]:
        return Votes, (self.labels, self.classes, self.known, self.neighbors, Settled.of([self.breakdown]))


@dataclass(frozen=True, slots=True)
class IndexInfo:
    """What an index holds, how it was built, and its stored defaults."""

    version: str
    count: int
    classes: tuple[int, ...] | tuple[str, ...]
    class_sizes: tuple[int, ...]  # the references in each of `classes`
    shape: tuple[int, ...]  # of one query: (height, width), (height, width, channels) or (d,)
    given_shape: tuple[int, ...]  # of the references before `size` or `grayscale`; queries may have it too
    columns: tuple[str, ...]  # the names of a vector's coordinates, if the references came with any
    metric: Metric
    kind: Kind
    normalize: Normalize
    features: str
    shards: int
    size_bytes: int
    k: int
    weights: Weights
    ties: Ties
    balance: bool
    recall: float
    max_distance: float | None
    resizes: bool = False  # it was built from pictures, so it takes 8-bit arrays of any size as it does those
    choices: Mapping[str, Any] = field(default_factory=dict, hash=False)  # the options that read its source
    learned: bool = False  # whether distances are measured after a metric that was learned from the labels
    effort: Effort | None = None  # an encoder's point between accuracy and time
    attributes: tuple[str, ...] = ()  # their names
    keeps_pictures: bool = False
    next_id: int = 0  # that the next new reference will get
