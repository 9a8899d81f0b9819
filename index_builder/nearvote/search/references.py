"""The references that a searcher holds, in the order of their ids."""

from typing import NamedTuple, Self

import numpy as np

from nearvote.contract import Array, InvalidInputError, NotFoundError
from nearvote.search.kernels import aligned_empty
from nearvote.search.space import Space, chunks


class References(NamedTuple):
    """Values, (n, d), and ascending ids, (n,). So the order of rows is the order that settles ties."""

    values: Array
    ids: Array

    @classmethod
    def of(cls, vectors: Array, ids: Array, space: Space) -> Self:
        """Copy the caller's vectors into the narrowest type that loses nothing."""
        ids = np.array(ids, np.int64)
        if ids.shape != (len(vectors),) or (np.diff(ids) <= 0).any():
            raise InvalidInputError(f"{len(vectors)} references need as many ids, in ascending order.")
        values = aligned_empty(vectors.shape)
        for part in chunks(*vectors.shape):
            chunk = space.values(vectors[part], part.start)
            if chunk.dtype == np.float64 and values.dtype != np.float64 and (chunk.astype(np.float32) == chunk).all():
                chunk = chunk.astype(np.float32)
            if chunk.itemsize > values.itemsize:
                narrow, values = values, aligned_empty(vectors.shape, chunk.dtype)
                values[: part.start] = narrow[: part.start]
            values[part] = chunk
        return cls(values, ids)

    def rows_of(self, ids: Array) -> Array:
        """Where the references with these ids are."""
        ids = np.asarray(ids, np.int64)
        rows: Array = np.minimum(np.searchsorted(self.ids, ids), len(self.ids) - 1)
        if (absent := self.ids[rows] != ids).any():
            raise NotFoundError(f"The index holds no reference with id {ids[absent][0]}.")
        return rows

    def joined(self, more: "References") -> "References":
        """These and then `more`, whose ids must be higher."""
        if len(more.ids) and more.ids[0] <= self.ids[-1]:
            raise InvalidInputError(f"New ids must be above {self.ids[-1]}, but one is {more.ids[0]}.")
        return References(np.concatenate([self.values, more.values]), np.concatenate([self.ids, more.ids]))

    def in_integers(self, space: Space) -> bool:
        """Whether 8-bit queries are compared with these in integers, which is many times faster than in float64."""
        return self.values.dtype == np.uint8 and not space.key.scaled and space.metric != "cosine"

    def sample(self, count: int, seed: int = 0) -> Array:
        """The rows of a repeatable sample, in random order."""
        return np.random.default_rng(seed).choice(len(self.ids), min(count, len(self.ids)), replace=False)
