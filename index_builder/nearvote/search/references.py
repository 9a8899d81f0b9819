"""The references that a searcher holds, in the order of their ids."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from nearvote.contract import Array, InvalidInputError, NotFoundError
from nearvote.search.kernels import aligned_empty
from nearvote.search.mask import Mask
from nearvote.search.space import Space, chunks


class References(NamedTuple):
    """Values, (n, d), and ascending ids, (n,)."""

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

    @classmethod
    def merged(cls, parts: Sequence[tuple["References", Mask | None]]) -> Self:
        """The allowed references of all the parts, in the widest of their types. No id may be in two."""
        rows = [np.arange(len(part.ids)) if allowed is None else allowed.rows for part, allowed in parts]
        kept = [part.ids[chosen] for (part, _), chosen in zip(parts, rows, strict=True)]
        ids = np.sort(np.concatenate(kept), kind="stable")
        if (twice := np.diff(ids) == 0).any():
            raise InvalidInputError(f"Two references have the id {ids[1:][twice][0]}.")
        width = parts[0][0].values.shape[1]
        values = aligned_empty((len(ids), width), np.result_type(*(part.values for part, _ in parts)))
        for (part, _), chosen, own in zip(parts, rows, kept, strict=True):
            places = np.searchsorted(ids, own)
            for piece in chunks(len(own), width):
                values[places[piece]] = part.values[chosen[piece]]
        return cls(values, ids)

    def rows_of(self, ids: Array) -> Array:
        """Where the references with these ids are."""
        ids = np.asarray(ids, np.int64)
        rows: Array = np.searchsorted(self.ids, ids)
        if (absent := np.searchsorted(self.ids, ids, "right") == rows).any():
            raise NotFoundError(f"The index holds no reference with id {ids[absent][0]}.")
        return rows

    def in_integers(self, space: Space) -> bool:
        """Whether 8-bit queries are compared with these in integers, which is many times faster than in float64."""
        return self.values.dtype == np.uint8 and not space.formula.scaled and space.metric != "cosine"

    def sample(self, count: int, seed: int = 0) -> Array:
        """The rows of a repeatable sample, in random order."""
        return np.random.default_rng(seed).choice(len(self.ids), min(count, len(self.ids)), replace=False)
