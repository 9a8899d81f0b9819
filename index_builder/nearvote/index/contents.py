"""One version of an index, and the answers that it gives."""

import logging
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import numpy as np

from nearvote.contract import (
    Array,
    IndexInfo,
    InvalidInputError,
    LimitError,
    Metric,
    Neighbors,
    Normalize,
    Votes,
    check_memory,
)
from nearvote.features.pipeline import Pipeline
from nearvote.index.catalog import Catalog
from nearvote.index.confidence import Confidence
from nearvote.index.learning import Learned, refitting
from nearvote.index.options import Options, Settings
from nearvote.index.shards import Engine, Sharded
from nearvote.runtime import step
from nearvote.search import Found, Space
from nearvote.voting import Calibration, Evidence, Holdout, Labelled, gather_evidence, votes_of

MAX_SHARD_SIZE = 100_000_000
_MOST_REMEMBERED = 256
_SURELY_FITS = 1 << 20  # neighbours in one answer
_BYTES_A_NEIGHBOR = 48  # its id, distance, class, label and name, and a copy of the id

_log = logging.getLogger("nearvote")


def new_version() -> str:
    """A name for one state of an index. It is random, so that two writers never pick the same."""
    return secrets.token_hex(8)


@dataclass(frozen=True)
class Rejection:
    """What `reject` asked for, kept so that `max_distance` can follow the references as they change."""

    share: float = 0.0
    drift: int = 0  # references added or removed since `max_distance` was measured


@dataclass(frozen=True, eq=False)
class Contents:
    """Immutable, so that a call sees one version from start to end while another thread changes the index."""

    metric: Metric
    normalize: Normalize
    pipeline: Pipeline
    space: Space
    searcher: Engine
    catalog: Catalog
    defaults: Settings
    rejection: Rejection = Rejection()
    learned: Learned | None = None
    confidence: Confidence = field(default_factory=Confidence)
    version: str = field(default_factory=new_version)
    _resolved: dict[tuple[Any, ...], Settings] = field(default_factory=dict, init=False, repr=False)

    def changed(self, **changes: Any) -> Self:
        """The next version."""
        return replace(self, version=new_version(), **changes)

    def resolve(self, k: int | None, options: Mapping[str, Any]) -> Settings:
        """The defaults with one request's overrides. Checking them takes as long as a search, so it is remembered."""
        key = (k, type(k), *options.items())
        try:
            return self._resolved[key]
        except (KeyError, TypeError):  # an unhashable value goes on to be refused
            settings = self.defaults.overridden({"k": k, **options}, self.metric, self.searcher.kind)
        check_k(settings.k, self.catalog.count)
        if len(self._resolved) >= _MOST_REMEMBERED:
            self._resolved.clear()
        self._resolved[key] = settings
        return settings

    def find(self, vectors: Array, settings: Settings, threads: int) -> Found:
        """The ids and distances of the neighbours of (n, d) features."""
        if not len(vectors):
            return Found(np.empty((0, settings.k), np.int64), np.empty((0, settings.k)))
        if (neighbors := len(vectors) * settings.k) > _SURELY_FITS:
            check_memory(neighbors * _BYTES_A_NEIGHBOR, f"{neighbors:,} neighbours", "Split the batch, or lower k.")
        if self.learned:
            vectors = self.learned.metric(vectors, threads)
        return self.searcher.search(
            vectors, settings.k, recall=settings.recall, nprobe=settings.nprobe, threads=threads
        )

    def features_of(self, ids: Array) -> Array:
        """These references' (n, d) features, before any learned metric or normalisation."""
        return self.learned.features_of(ids) if self.learned else self.searcher.vectors(ids)

    def find_others(self, ids: Array, settings: Settings, threads: int) -> Found:
        """The neighbours of stored references, each left out of its own result."""
        k = settings.k
        if k >= self.catalog.count:
            raise InvalidInputError(f"k is {k:,}, and each reference has only {self.catalog.count - 1:,} others.")
        return leave_out(self.find(self.features_of(ids), replace(settings, k=k + 1), threads), ids)

    def describe(self, found: Found) -> tuple[Neighbors, Array]:
        """Add the neighbours' labels and names. Also returns their classes' positions."""
        catalog = self.catalog
        ids, distances = found
        positions = catalog.positions.take(ids)
        names = None if catalog.names is None else catalog.names.take(ids)
        return Neighbors(ids, distances, catalog.classes.take(positions), names, self.version), positions

    def vote(self, neighbors: Neighbors, positions: Array, settings: Settings, threads: int) -> Votes:
        """Label each query by its neighbours, whose classes are at `positions`."""
        catalog = self.catalog
        return votes_of(
            neighbors, positions, catalog.classes, catalog.sizes, settings, partial(self.calibration, threads)
        )

    def calibration(self, threads: int) -> Calibration:
        """What turns this version's votes into chances."""
        return self.confidence.calibration(partial(self.gather, threads), self.catalog.positions, self.catalog.sizes)

    def labelled(self, holdout: Holdout | None = None) -> Labelled:
        """The references, for learning from or validating on."""
        ids = self.catalog.ids()
        return Labelled(ids, self.catalog.positions[ids], self.features_of, self.confidence.groups_of(ids), holdout)

    def gather(self, threads: int, holdout: Holdout | None = None) -> Evidence:
        """New evidence of how this version votes. `confidence` remembers it."""
        labelled = self.labelled(holdout)
        refit = refitting(labelled, Options(self.metric, normalize=self.normalize), threads) if self.learned else None
        with step("Calibrating confidence"):
            return gather_evidence(labelled, lambda features, k: self.find(features, Settings(k=k), threads), refit)

    def info(self, size_bytes: int) -> IndexInfo:
        """The description that callers get."""
        catalog, defaults = self.catalog, self.defaults
        return IndexInfo(
            version=self.version,
            count=catalog.count,
            classes=tuple(catalog.classes.tolist()),
            class_sizes=tuple(catalog.sizes.tolist()),
            **self.pipeline.form._asdict(),
            choices=self.pipeline.choices,
            metric=self.metric,
            kind=self.searcher.kind,
            normalize=self.normalize,
            features=self.pipeline.extractor.name,
            shards=len(self.searcher.sizes) if isinstance(self.searcher, Sharded) else 1,
            size_bytes=size_bytes,
            k=defaults.k,
            weights=defaults.weights,
            ties=defaults.ties,
            balance=defaults.balance,
            recall=defaults.recall,
            max_distance=defaults.max_distance,
            learned=self.learned is not None,
            effort=self.pipeline.extractor.settings().get("effort"),
        )


def leave_out(found: Found, ids: Array) -> Found:
    """Drop one neighbour of each query: the reference with its id, or else the last."""
    k = found.ids.shape[1] - 1
    others = found.ids != ids[:, None]
    others[:, k] &= ~others.all(axis=1)  # duplicates with lower ids can crowd a reference out of its own result
    return Found(found.ids[others].reshape(-1, k), found.distances[others].reshape(-1, k))


def check_k(k: int, count: int) -> None:
    """Refuse a k that the index can't fill."""
    if k > count:
        raise InvalidInputError(f"k is {k:,}, and the index holds only {count:,} references. Give a smaller k.")


def warn_if_short(k: int, count: int) -> None:
    """An index may be too small for its default k, since it can grow. Say so before a query fails."""
    if k > count:
        _log.warning("The default k is %d and the index holds %d references, so queries need a smaller k.", k, count)


def check_shard_size(count: int) -> None:
    """Refuse a shard past the stated limit."""
    if count > MAX_SHARD_SIZE:
        raise LimitError(f"A shard holds {MAX_SHARD_SIZE:,} references at most, not {count:,}. Build more shards.")
