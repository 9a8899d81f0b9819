"""Whether an index learns a metric."""

import logging
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from nearvote.contract import Array
from nearvote.features.learning import LearnedMetric, fitting_rows
from nearvote.index.options import Options
from nearvote.runtime import step
from nearvote.search import Found, Mask, Space, build_searcher
from nearvote.search.space import chunks
from nearvote.voting import Calibration, Evidence, Labelled, Search, gather_evidence

# With more references than this, the metric owes so little to any one that it may as well not have seen it.
_MOST_IN_FOLDS = 100_000
_BLOCK_VALUES = 1 << 22

_log = logging.getLogger("nearvote")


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
