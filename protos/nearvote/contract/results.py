"""What an index answers, in process and over the wire."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]

Metric: TypeAlias = Literal["l2", "l1", "cosine"]
Kind: TypeAlias = Literal["auto", "flat", "ivf", "sieve"]
Normalize: TypeAlias = Literal["center", "minmax", "standardize", "none"]
Weights: TypeAlias = Literal["uniform", "distance", "softmax"]
Ties: TypeAlias = Literal["nearest", "lowest"]


@dataclass(slots=True, eq=False)
class Neighbors:
    """Each query's k nearest references, ordered by distance and then by id. Every array is (n, k)."""

    ids: NDArray[np.int64]
    distances: NDArray[np.float64]
    labels: Array  # int64 or numpy strings
    names: Array | None  # objects of type str, "" for a reference without one; None if no reference has a name
    version: str  # of the index that answered


@dataclass(slots=True, eq=False)
class Votes:
    """Each query's label, and the evidence for it."""

    labels: Array  # (n,)
    probabilities: NDArray[np.float64]  # (n, classes); rows sum to 1
    classes: Array  # (classes,), sorted
    known: NDArray[np.bool_]  # (n,); False where even the nearest neighbour lies beyond `max_distance`
    neighbors: Neighbors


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
