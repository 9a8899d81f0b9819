"""The sieve as a searcher."""

import hashlib
from functools import cached_property
from typing import Any, Self

import numpy as np

from nearvote.contract import Array
from nearvote.runtime import native_threads, run_parts, step
from nearvote.search.calibration import Evidence, ladder
from nearvote.search.kernels import aligned, raw, read_only
from nearvote.search.kernels.bounds import Allowed, Tables
from nearvote.search.kernels.bundle import Bundle, bundle
from nearvote.search.kernels.encoding import measure
from nearvote.search.kernels.projection import Projection
from nearvote.search.kernels.traversal import traverse
from nearvote.search.mask import Mask
from nearvote.search.references import References
from nearvote.search.request import Request
from nearvote.search.results import Found, Stored
from nearvote.search.searcher import OUTGROWN, Searcher
from nearvote.search.sieve import packing
from nearvote.search.sieve.plan import USUAL_K, Plan, coordinates_of, make_plan
from nearvote.search.sieve.selection import Selection, everything
from nearvote.search.space import Space

_COSINE_PAIRS, _COSINE_QUANTILE = 500, 0.99
_STORED_AS = {"inverse_radius": "zoom", "residual_cosines": "likeness"}
_NO_COORDINATES, _NO_SLACK = np.empty((0, 0), np.float32), np.empty(0)
# Allowed references, and values of them in floats, that are measured in the time that a traversal takes to start.
_FEW_IN_INTEGERS, _FEW_VALUES = 384, 1 << 16
_REPACKED_PER_QUERY, _REPACKING_QUERIES = 64, 32  # repacking's cost in references and at least, against a query's gain


def _topped(efforts: Array) -> Array:
    """The rungs, and the exact one above them."""
    return np.vstack([efforts, [np.inf] + [1] * (efforts.shape[1] - 1)]).astype(np.float32, order="C")


class Sieve(Searcher):
    """Its efforts are those of `kernels.traversal`."""

    kind = "sieve"

    def __init__(self, space: Space, references: References, projection: Projection, tables: Tables) -> None:
        super().__init__(space, references)
        self._projection, self._tables = projection, tables
        self._exact, self._width = _topped(np.empty((0, len(tables.starts)))), int(tables.starts[-1])

    @cached_property
    def _bundle(self) -> Bundle:
        """Made by the first search, so that opening an index to describe it loads no kernel."""
        return self._bundled(self._tables, everything(self._tables))

    @cached_property
    def _places(self) -> Array:
        return packing.places(self._tables)

    @cached_property
    def _digest(self) -> bytes:
        """Equal for sieves that give a query the same coordinates."""
        fields = (*self._projection, self._tables.starts)
        return hashlib.sha256(b"".join(np.asarray(field).tobytes() for field in fields)).digest()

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
            tables = packing.train(space, references, plan, threads)
        encoded = packing.encode_all(space, plan.projection, tables, references.values, threads)
        return cls(space, references, plan.projection, packing.pack(space.formula.metric, tables, encoded))

    def _like(self, references: References, threads: int) -> Self:
        if packing.cells_for(len(references.ids) // OUTGROWN) > len(self._tables.cells):
            return self.build(self.space, references, threads)
        encoded = packing.encode_all(self.space, self._projection, self._tables, references.values, threads)
        metric, tables = self.space.formula.metric, self._tables
        if len(references.ids) * OUTGROWN <= len(self):
            tables, encoded = packing.coarsened(metric, tables, encoded)
        return type(self)(self.space, references, self._projection, packing.pack(metric, tables, encoded))

    def _nearest(self, request: Request) -> Found:
        values, _, _, efforts, allowed, _, projected, _ = request
        if allowed is None:
            sieve = self._bundle
        elif self._are_few(allowed.count, values):
            return self._scan(request)
        else:
            sieve = self._masked(allowed, len(values))
        efforts = self._exact if efforts is None else efforts
        if projected is None:
            return request.run(traverse, (sieve, efforts, False), (raw(values), _NO_COORDINATES, _NO_SLACK))
        known = projected.get(self._digest)
        coordinates, slack = known or (np.zeros((len(values), self._width), np.float32), np.empty(len(values)))
        found = request.run(traverse, (sieve, efforts, bool(known)), (raw(values), coordinates, slack))
        projected[self._digest] = coordinates, slack
        return found

    def _are_few(self, count: int, queries: Array) -> bool:
        if count * self.space.width <= _FEW_VALUES:
            return True
        return count <= _FEW_IN_INTEGERS and queries.dtype == np.uint8 and self.references.in_integers(self.space)

    def _masked(self, mask: Mask, queries: int) -> Bundle:
        """The bundle to search.

        A sparse mask wastes most lanes of the blocks that are read. Once it has served enough queries to pay for it,
        its references are packed together. Its searches are exact, so that changes no answer.
        """
        selection = mask.derived(self, self._selection)
        if mask.is_sparse and selection.repacked is None:
            selection.served += queries
            if selection.served > _REPACKING_QUERIES + mask.count // _REPACKED_PER_QUERY:
                rows = mask.rows
                tables = packing.subset(self.space.formula.metric, self._tables, rows, self._places[rows])
                selection.repacked = self._bundled(tables, everything(tables))
        if selection.repacked is not None:
            return selection.repacked
        if selection.bundle is None:
            selection.bundle = self._bundled(self._tables, selection.allowed())
        return selection.bundle

    def _selection(self, mask: Mask) -> Selection:
        return Selection.of(mask, self._tables, self._places)

    def _bundled(self, tables: Tables, allowed: Allowed) -> Bundle:
        made: Bundle = bundle(self.space.formula, self._projection, tables, allowed, self._raw, self._id_of)
        return made

    @staticmethod
    def _ladder_of(efforts: Array, k: int, recall: float) -> Array | None:
        rungs = ladder(efforts, k, recall)
        return None if rungs is None else _topped(rungs)

    def _evidence(self, queries: Array, rows: Array, distances: Array, threads: int) -> Evidence:
        if self.space.metric != "l1":
            self._tables = self._tables._replace(
                residual_cosines=read_only(self._residual_cosines(queries, rows, distances))
            )
            del self._bundle  # it holds the old tables
        projection, tables = self._projection, self._tables
        stages, places = np.empty((*rows.shape, len(tables.starts)), np.float32), packing.places(tables)[rows]

        def work(part: slice) -> None:
            coordinates, slack = coordinates_of(self.space, projection, tables.starts[-1], queries[part])
            measure(self.space.formula.metric, projection, tables, coordinates, slack, places[part], stages[part])

        run_parts(work, len(queries), 256, threads)
        reaches = np.maximum(self.space.spans(distances) * projection.inverse_radius, 1e-15)
        powers = np.array([2] + [1] * (len(tables.starts) - 1))  # the cells' stage is in squares

        def needs(k: int) -> Array:
            # A positive effort keeps its product with an infinite k-th best, at a search's start, a number.
            ratios: Array = stages[:, :k] / reaches[:, k - 1, None, None] ** powers
            return np.clip(ratios, 1e-6, 1e30).astype(np.float32)

        def trial(k: int, efforts: Array, count: int) -> Array:
            found = self._nearest(Request(queries[:count], k, threads, _topped(efforts[None]), skip_copies=True))
            recalls: Array = (found.distances <= distances[:count, k - 1, None]).mean(axis=1)
            return recalls

        return Evidence(needs, trial)

    def _residual_cosines(self, queries: Array, rows: Array, distances: Array) -> Array:
        """`Tables.residual_cosines`, from pairs of a query and one of its nearest few."""
        pairs = np.arange(min(len(queries), _COSINE_PAIRS))
        ranks = pairs % min(rows.shape[1], USUAL_K)
        first, second = (
            coordinates_of(self.space, self._projection, self._tables.starts[-1], values)[0].astype(float)
            for values in (queries[pairs], self.references.values[rows[pairs, ranks]])
        )
        squares = (self.space.spans(distances[pairs, ranks]) * self._projection.inverse_radius) ** 2
        residual_cosines = []
        for start, count in self._projection.recipe:
            # The squared distance exceeds the squared bound by 2 * (1 - cosine) * the two residuals' product.
            excess = squares - np.square(first - second)[:, start : start + count + 1].sum(axis=1)
            products = np.maximum(2 * first[:, start + count] * second[:, start + count], 1e-12)
            residual_cosines.append(np.quantile(1 - excess / products, _COSINE_QUANTILE))
        clipped: Array = np.clip(residual_cosines, 0, 1)
        return clipped

    def _export(self) -> Stored:
        named: dict[str, Any] = self._projection._asdict() | self._tables._asdict()
        fields = {_STORED_AS.get(name, name): field for name, field in named.items()}
        arrays = {name: field for name, field in fields.items() if isinstance(field, np.ndarray)}
        return Stored({name: field for name, field in fields.items() if name not in arrays}, arrays)

    @classmethod
    def _restore(cls, space: Space, references: References, stored: Stored) -> Self:
        def fields(names: tuple[str, ...]) -> list[Any]:
            keys = (_STORED_AS.get(name, name) for name in names)
            return [aligned(stored.arrays[key]) if key in stored.arrays else stored.settings[key] for key in keys]

        return cls(space, references, Projection(*fields(Projection._fields)), Tables(*fields(Tables._fields)))
