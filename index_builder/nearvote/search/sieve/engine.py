"""The sieve as a searcher."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np

from nearvote.contract import Array
from nearvote.runtime import native_threads, step
from nearvote.search.kernels import aligned, raw
from nearvote.search.kernels.bounds import Tables
from nearvote.search.kernels.encoding import measure
from nearvote.search.kernels.nearest import Nearest
from nearvote.search.kernels.projection import Projection
from nearvote.search.kernels.traversal import traverse
from nearvote.search.references import References
from nearvote.search.results import Stored
from nearvote.search.searcher import Searcher, fill
from nearvote.search.sieve import layout
from nearvote.search.sieve.plan import Plan, coordinates_of, make_plan
from nearvote.search.space import Space


class Sieve(Searcher):
    """Its efforts are those of `kernels.traversal`."""

    kind = "sieve"

    def __init__(self, space: Space, references: References, projection: Projection, tables: Tables) -> None:
        super().__init__(space, references)
        self._projection, self._tables = projection, tables
        self._raw, self._coordinates = raw(references.values), int(tables.starts[-1])
        self._exact = np.array([np.inf] + [1] * (len(tables.starts) - 1), np.float32)

    @classmethod
    def plan(cls, space: Space, references: References, threads: int) -> Plan:
        """The first step of a build."""
        with step("Learning bounds"), native_threads(threads):
            return make_plan(space, references, threads)

    @classmethod
    def build(cls, space: Space, references: References, threads: int, plan: Plan | None = None) -> Self:
        """Index the references."""
        plan = plan or cls.plan(space, references, threads)
        with step("Training cells"):
            tables = layout.train(space, references, plan, threads)
        encoded = layout.encode_all(space, plan.projection, tables, references.values, threads)
        return cls(space, references, plan.projection, layout.pack(space.key.metric, tables, encoded))

    def _nearest(self, queries: Array, k: int, effort: Array | None, threads: int, beyond: float = -1.0) -> Nearest:
        space, projection = self.space, self._projection
        efforts = self._exact if effort is None else effort

        def work(part: slice, nearest: Nearest) -> None:
            values = queries[part]
            coordinates, slack = coordinates_of(space, projection, self._coordinates, values)
            traverse(
                space.key, self._tables, projection.zoom, self._raw, raw(values), coordinates, slack, efforts, nearest
            )

        return fill(work, len(queries), k, threads, beyond)

    def _others(self, queries: Array, k: int, threads: int) -> Nearest:
        return self._nearest(queries, k, None, threads, beyond=0.0)

    def _needs(self, queries: Array, rows: Array, distances: Array, threads: int) -> Callable[[int], Array]:
        coordinates, slack = coordinates_of(self.space, self._projection, self._coordinates, queries)
        stages = np.empty((*rows.shape, len(self._exact)), np.float32)
        measure(self.space.key.metric, self._tables, coordinates, slack, layout.places(self._tables)[rows], stages)
        reaches = self.space.spans(distances) * self._projection.zoom
        powers = np.array([2] + [1] * (len(self._exact) - 1))  # the cells' stage is in squares
        # A positive effort keeps its product with an infinite k-th best, at a search's start, a number.
        return lambda k: np.clip(stages[:, :k] / np.maximum(reaches[:, k - 1, None, None], 1e-15) ** powers, 1e-6, 1e30)

    def _updated(self, references: References, kept: Array, threads: int) -> Self:
        metric, fresh = self.space.key.metric, references.values[np.count_nonzero(kept) :]
        more = layout.encode_all(self.space, self._projection, self._tables, fresh, threads)
        pairs = zip(layout.unpack(metric, self._tables), more, strict=True)
        encoded = layout.Encoded(*(np.concatenate([old[kept], new]) for old, new in pairs))
        return type(self)(self.space, references, self._projection, layout.pack(metric, self._tables, encoded))

    def _retrained(self, references: References, threads: int) -> Self:
        return self.build(self.space, references, threads)

    def _export(self) -> Stored:
        fields: dict[str, Any] = self._projection._asdict() | self._tables._asdict()
        arrays = {name: field for name, field in fields.items() if isinstance(field, np.ndarray)}
        return Stored({name: field for name, field in fields.items() if name not in arrays}, arrays)

    @classmethod
    def _restore(cls, space: Space, references: References, stored: Stored) -> Self:
        def fields(names: tuple[str, ...]) -> list[Any]:
            return [aligned(stored.arrays[name]) if name in stored.arrays else stored.settings[name] for name in names]

        return cls(space, references, Projection(*fields(Projection._fields)), Tables(*fields(Tables._fields)))
