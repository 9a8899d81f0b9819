"""Several searchers that answer as one."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from nearvote.contract import Array, Kind
from nearvote.search import Found, Searcher, merge


class Engine(Protocol):
    """What an index asks of its searcher, be that one shard, several, or a cluster's."""

    @property
    def kind(self) -> Kind:
        """How it searches."""

    def search(
        self, queries: Array, k: int, *, recall: float = 1, nprobe: int | None = None, threads: int = 1
    ) -> Found:
        """Each query's k nearest references, by distance and then by id."""

    def vectors(self, ids: Array) -> Array:
        """The references with these ids, as they were given."""

    def warm(self) -> None:
        """Do now whatever would delay the first search."""


class Shards:
    """Shards in this process. Each holds a run of consecutive ids, and gets every thread in its turn."""

    def __init__(self, parts: Sequence[Searcher]) -> None:
        self.parts = tuple(parts)
        self.kind: Kind = parts[0].kind

    def search(
        self, queries: Array, k: int, *, recall: float = 1, nprobe: int | None = None, threads: int = 1
    ) -> Found:
        found = [
            part.search(queries, min(k, len(part)), recall=recall, nprobe=nprobe, threads=threads)
            for part in self.parts
        ]
        return merge(found, k)

    def vectors(self, ids: Array) -> Array:
        groups = group_by_shard(ids, [len(part) for part in self.parts])
        return regroup(groups, [self.parts[shard].vectors(ids[rows]) for shard, rows in groups.items()])

    def warm(self) -> None:
        for part in self.parts:
            part.warm()


def split(count: int, shards: int) -> list[range]:
    """The ids of each shard. Their sizes differ by one at most."""
    return [range(count * shard // shards, count * (shard + 1) // shards) for shard in range(shards)]


def group_by_shard(ids: Array, sizes: Sequence[int]) -> dict[int, Array]:
    """For each shard that holds any of `ids`, their places among them."""
    owners = np.searchsorted(np.cumsum(sizes), ids, side="right")
    return {shard: np.flatnonzero(owners == shard) for shard in np.unique(owners).tolist() or [0]}


def regroup(groups: dict[int, Array], vectors: Sequence[Array]) -> Array:
    """Put the vectors that each group's shard returned in the order of the ids."""
    ordered: Array = np.concatenate(vectors)[np.argsort(np.concatenate(list(groups.values())))]
    return ordered
