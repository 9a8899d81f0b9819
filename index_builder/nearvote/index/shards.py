"""Several searchers that answer as one."""

from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

import numpy as np

from nearvote.contract import Array, Kind
from nearvote.runtime import run_parts
from nearvote.search import Found, Searcher, merge

Item = TypeVar("Item")
Result = TypeVar("Result")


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


class Sharded:
    """Shards, wherever they are. Each holds a run of consecutive ids."""

    def __init__(self, kinds: Sequence[Kind], sizes: Sequence[int]) -> None:
        # Under `auto` each shard picks its own kind, which changes no exact answer.
        self.kind: Kind = kinds[0] if len(set(kinds)) == 1 else "auto"
        self.sizes = sizes

    def gather(self, ids: Array, fetch: Callable[[dict[int, Array]], Sequence[Array]]) -> Array:
        """The vectors of `ids`. `fetch` gets the ids that each shard holds, and returns their vectors in that order."""
        owners = np.searchsorted(np.cumsum(self.sizes), ids, side="right")
        places = {shard: np.flatnonzero(owners == shard) for shard in np.unique(owners).tolist() or [0]}
        vectors = np.concatenate(fetch({shard: ids[rows] for shard, rows in places.items()}))
        ordered: Array = vectors[np.argsort(np.concatenate(list(places.values())))]
        return ordered


class Shards(Sharded):
    """Shards in this process."""

    def __init__(self, kinds: Sequence[Kind], sizes: Sequence[int], part: Callable[[int], Searcher]) -> None:
        super().__init__(kinds, sizes)
        self.part = part

    @staticmethod
    def of(parts: Sequence[Searcher]) -> Engine:
        """Join searchers. One stands for itself."""
        if len(parts) == 1:
            return parts[0]
        return Shards([part.kind for part in parts], [len(part) for part in parts], parts.__getitem__)

    def search(
        self, queries: Array, k: int, *, recall: float = 1, nprobe: int | None = None, threads: int = 1
    ) -> Found:
        # A large batch keeps every thread busy in one shard. A small one leaves threads over for other shards.
        within = min(threads, len(queries))

        def search_shard(shard: int) -> Found:
            size = self.sizes[shard]
            return self.part(shard).search(queries, min(k, size), recall=recall, nprobe=nprobe, threads=within)

        return merge(each(search_shard, range(len(self.sizes)), threads // within), k)

    def vectors(self, ids: Array) -> Array:
        return self.gather(ids, lambda wanted: [self.part(shard).vectors(own) for shard, own in wanted.items()])

    def warm(self) -> None:
        for shard in range(len(self.sizes)):
            self.part(shard).warm()


def each(work: Callable[[Item], Result], items: Sequence[Item], threads: int) -> list[Result]:
    """`work` of each item, in order, from up to `threads` threads."""
    results: dict[int, Result] = {}
    run_parts(lambda part: results.update({part.start: work(items[part.start])}), len(items), 1, threads)
    return [results[place] for place in range(len(items))]


def split(count: int, shards: int) -> list[range]:
    """The ids of each shard. Their sizes differ by one at most."""
    return [range(count * shard // shards, count * (shard + 1) // shards) for shard in range(shards)]
