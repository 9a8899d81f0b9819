"""Whether an index learns a metric, and what it keeps so that it can learn again."""

import logging
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from nearvote.contract import Array
from nearvote.features.learning import LearnedMetric, fitting_rows
from nearvote.index.options import Options
from nearvote.runtime import step
from nearvote.search import Found, Mask, References, Space, Stored, build_searcher
from nearvote.search.space import chunks
from nearvote.voting import Calibration, Evidence, Labelled, Search, gather_evidence

# With more references than this, the metric owes so little to any one that it may as well not have seen it.
_MOST_IN_FOLDS = 100_000
_BLOCK_VALUES = 1 << 22
_REFIT = 0.1  # the drift at which the metric is fitted again
_DOUBLING = 10  # so that 1% of the classes, being new or twice their size, weigh as much as 10% of the references

_log = logging.getLogger("nearvote")


@dataclass(frozen=True, eq=False)
class Learned:
    """An index's metric, and its references' features from before the metric. Immutable."""

    metric: LearnedMetric
    kept: References
    nlist: int | None = None  # as the build was given it, for the searcher that follows each fit
    recent: References | None = None  # added since; apart, so that an add copies only these
    drift: float = 0.0

    @property
    def is_stale(self) -> bool:
        """Whether the references have changed enough to fit again."""
        return self.drift >= _REFIT

    def features_of(self, ids: Array) -> Array:
        """The (n, d) features of these references."""
        if self.recent is None:
            return np.asarray(self.kept.values[self.kept.rows_of(ids)])
        features = np.empty((len(ids), len(self.metric.mean)), np.result_type(self.kept.values, self.recent.values))
        is_recent = ids >= self.recent.ids[0]
        for part, own in ((self.kept, ~is_recent), (self.recent, is_recent)):
            features[own] = part.values[part.rows_of(ids[own])]
        return features

    def added(self, features: Array, ids: Array, sizes: Array, growth: Array) -> Self:
        """With these references too. `sizes` has each class's references with them, and `growth` how many are new.

        A class that the metric has not seen is at a disadvantage, so it soon leads to a new fit, and again as it grows.
        """
        more = References(np.array(features), ids)
        doubled = np.count_nonzero(np.frexp(sizes)[1] > np.frexp(sizes - growth)[1])
        drift = self.drift + len(ids) / sizes.sum() + _DOUBLING * doubled / len(sizes)
        return replace(
            self,
            recent=more if self.recent is None else References.merged([(self.recent, None), (more, None)]),
            drift=float(drift),
        )

    def removed(self, share: float) -> Self:
        """After that share of the references went. Their features go at the next `holding`."""
        return replace(self, drift=self.drift + share)

    def holding(self, ids: Array) -> Self:
        """With the features of just these references, in one array."""
        if self.recent is None and len(ids) == len(self.kept.ids):
            return self
        return replace(self, kept=References(self.features_of(ids), ids), recent=None)

    def export(self) -> Stored:
        """The state that `restore` takes. Call `holding` first."""
        settings, arrays = self.metric.export()
        return Stored(
            {**settings, "nlist": self.nlist, "drift": self.drift},
            {**arrays, "features": self.kept.values, "ids": self.kept.ids},
        )

    @classmethod
    def restore(cls, stored: Stored) -> Self:
        """The inverse of `export`."""
        kept = References(stored.arrays["features"], stored.arrays["ids"])
        return cls(LearnedMetric.restore(*stored), kept, stored.settings["nlist"], drift=stored.settings["drift"])


class Choice(NamedTuple):
    """A build's options as they turned out, its metric if it learns one, and any evidence that choosing left behind."""

    options: Options
    metric: LearnedMetric | None
    evidence: Evidence | None = None


def choose(labelled: Labelled, plain: Options, learning: Options | None, threads: int) -> Choice:
    """Take `learning` if there is one and it was asked for, or if validation shows a gain over `plain`."""
    if learning is None:
        return Choice(plain, None)
    if learning.learn:
        with step("Learning the metric"):
            return Choice(learning, fit_metric(labelled, labelled.ids))
    pool = labelled if len(labelled.ids) <= _MOST_IN_FOLDS else labelled.sample(_MOST_IN_FOLDS)
    with step("Validating a learned metric"):
        before = _plain_evidence(pool, plain, threads)
        if not len(before.ids):
            _log.info("No class has enough references to validate a learned metric, so there is none.")
            return Choice(plain, None)
        metric = fit_metric(labelled, labelled.ids)
        refit = partial(_search_among, pool, learning, threads)
        after = gather_evidence(pool, lambda *query: refit(pool.ids, metric)(*query), refit)

    positions = np.full(labelled.ids[-1] + 1, -1)
    positions[labelled.ids] = labelled.classes
    old, new = (Calibration(evidence, positions, np.bincount(pool.classes)) for evidence in (before, after))
    was, now = old.accuracy(plain.defaults), new.accuracy(learning.defaults)
    # Where errors are so few that luck decides between the accuracies, the log loss still tells.
    is_close = was - now <= math.sqrt(was * (1 - was) / len(old))
    gains = now > was or (is_close and new.log_loss(learning.defaults) < old.log_loss(plain.defaults))
    _log.info(
        "%s: on %s, accuracy is %.1f%% with it and %.1f%% without.",
        "Learned a metric from the labels" if gains else "Left out the learned metric",
        after.source,
        100 * now,
        100 * was,
    )
    return Choice(learning, metric, after if pool is labelled else None) if gains else Choice(plain, None)


def fit_metric(labelled: Labelled, ids: Array) -> LearnedMetric:
    """Learn from the references with these ids."""
    classes = labelled.classes[labelled.ids.searchsorted(ids)]
    rows = fitting_rows(classes, labelled.width)
    return LearnedMetric.fit(labelled.features_of(ids[rows]), classes[rows])


def learned_blocks(metric: LearnedMetric, labelled: Labelled, ids: Array, threads: int) -> Iterator[Array]:
    """The learned vectors of these references, a block at a time."""
    return (
        metric(labelled.features_of(ids[part]), threads) for part in chunks(len(ids), labelled.width, _BLOCK_VALUES)
    )


def refitting(labelled: Labelled, options: Options, threads: int) -> Callable[[Array], Search] | None:
    """What `gather_evidence` needs for an index with a learned metric."""
    return partial(_search_among, labelled, options, threads) if len(labelled.ids) <= _MOST_IN_FOLDS else None


def _search_among(
    labelled: Labelled, options: Options, threads: int, ids: Array, fitted: LearnedMetric | None = None
) -> Search:
    metric = fitted or fit_metric(labelled, ids)
    vectors = np.concatenate(list(learned_blocks(metric, labelled, ids, threads)))
    space = Space.fit(vectors, options.metric, options.normalize)
    # For one batch of queries, the sieve would take longer to build than it saves.
    searcher = build_searcher(vectors, space, "flat", ids=ids, calibrate=False, threads=threads)
    return lambda features, k: searcher.search(metric(features, threads), k, threads=threads)


def _plain_evidence(labelled: Labelled, options: Options, threads: int) -> Evidence:
    """Without a metric, but in the same folds as with one."""
    vectors = labelled.features_of(labelled.ids)
    space = Space.fit(vectors, options.metric, options.normalize)
    searcher = build_searcher(vectors, space, ids=labelled.ids, calibrate=False, threads=threads)

    def search(allowed: Mask | None, features: Array, k: int) -> Found:
        return searcher.search(features, k, allowed=allowed, threads=threads)

    return gather_evidence(
        labelled, partial(search, None), lambda ids: partial(search, Mask(np.isin(labelled.ids, ids)))
    )
