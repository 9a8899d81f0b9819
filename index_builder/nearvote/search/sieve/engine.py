"""The sieve as a searcher."""

from functools import cached_property
from typing import Any, Self

import numpy as np

from nearvote.contract import Array
from nearvote.runtime import native_threads, run_parts, step
from nearvote.search.calibration import Evidence
from nearvote.search.kernels import aligned, raw, read_only
from nearvote.search.kernels.bounds import Tables
from nearvote.search.kernels.bundle import Bundle, bundle
from nearvote.search.kernels.encoding import measure
from nearvote.search.kernels.projection import Projection
from nearvote.search.kernels.traversal import traverse
from nearvote.search.references import References
from nearvote.search.results import Found, Stored
from nearvote.search.searcher import Searcher, fill
from nearvote.search.sieve import layout
from nearvote.search.sieve.plan import USUAL_K, Plan, coordinates_of, make_plan
from nearvote.search.space import Space

_LIKENESS_PAIRS, _LIKENESS_QUANTILE = 500, 0.99


class Sieve(Searcher):
    """Its efforts are those of `kernels.traversal`."""

    kind = "sieve"

    def __init__(self, space: Space, references: References, projection: Projection, tables: Tables) -> None:
        super().__init__(space, references)
        self._projection, self._tables = projection, tables
        self._exact = np.array([np.inf] + [1] * (len(tables.starts) - 1), np.float32)

    @cached_property
    def _bundle(self) -> Bundle:
        """Made by the first search, so that opening an index to describe it loads no kernel."""
        made: Bundle = bundle(self.space.key, self._projection, self._tables, raw(self.references.values))
        return made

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

    def _nearest(self, queries: Array, k: int, effort: Array | None, threads: int, beyond: float = -1.0) -> Found:
        efforts = self._exact if effort is None else effort
        return fill(
            lambda part, ids, found: traverse(self._bundle, raw(part), efforts, ids, found, beyond), queries, k, threads
        )

    def _others(self, queries: Array, k: int, threads: int) -> Found:
        return self._nearest(queries, k, None, threads, beyond=0.0)

    def _evidence(self, queries: Array, rows: Array, distances: Array, threads: int) -> Evidence:
        if self.space.metric != "l1":
            self._tables = self._tables._replace(likeness=read_only(self._likeness(queries, rows, distances)))
            del self._bundle  # it holds the old tables
        projection, tables = self._projection, self._tables
        stages, places = np.empty((*rows.shape, len(self._exact)), np.float32), layout.places(tables)[rows]

        def work(part: slice) -> None:
            coordinates, slack = coordinates_of(self.space, projection, tables.starts[-1], queries[part])
            measure(self.space.key.metric, projection, tables, coordinates, slack, places[part], stages[part])

        run_parts(work, len(queries), 256, threads)
        reaches = np.maximum(self.space.spans(distances) * projection.zoom, 1e-15)
        powers = np.array([2] + [1] * (len(self._exact) - 1))  # the cells' stage is in squares

        def needs(k: int) -> Array:
            # A positive effort keeps its product with an infinite k-th best, at a search's start, a number.
            ratios: Array = stages[:, :k] / reaches[:, k - 1, None, None] ** powers
            return np.clip(ratios, 1e-6, 1e30).astype(np.float32)

        def trial(k: int, efforts: Array, count: int) -> Array:
            found = self._nearest(queries[:count], k, efforts, threads, beyond=0.0)
            recalls: Array = (found.distances <= distances[:count, k - 1, None]).mean(axis=1)
            return recalls

        return Evidence(needs, trial)

    def _likeness(self, queries: Array, rows: Array, distances: Array) -> Array:
        """`Tables.likeness`, from pairs of a query and one of its nearest few."""
        pairs = np.arange(min(len(queries), _LIKENESS_PAIRS))
        ranks = pairs % min(rows.shape[1], USUAL_K)
        first, second = (
            coordinates_of(self.space, self._projection, self._tables.starts[-1], values)[0].astype(float)
            for values in (queries[pairs], self.references.values[rows[pairs, ranks]])
        )
        squares = (self.space.spans(distances[pairs, ranks]) * self._projection.zoom) ** 2
        likeness = []
        for start, count in self._projection.recipe:
            # The squared distance exceeds the squared bound by 2 * (1 - cosine) * the two remainders' product.
            excess = squares - np.square(first - second)[:, start : start + count + 1].sum(axis=1)
            products = np.maximum(2 * first[:, start + count] * second[:, start + count], 1e-12)
            likeness.append(np.quantile(1 - excess / products, _LIKENESS_QUANTILE))
        clipped: Array = np.clip(likeness, 0, 1)
        return clipped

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
