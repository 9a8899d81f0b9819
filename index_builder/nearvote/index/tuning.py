"""Choosing k, the metric, the weights, the normalisation and the features by cross-validation.

Features are extracted once. Each fold is searched once for each way of measuring distance, at the largest k, and
every k and weighting then votes on a prefix of those neighbours.
"""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Unpack

import numpy as np

from nearvote.contract import Array, InvalidInputError, Metric, Normalize, Queries, Ties, Weights
from nearvote.features import create_extractor
from nearvote.features.fitting import Examples, Fitting
from nearvote.index.building import assemble, choose_features, labels_of, plan_build
from nearvote.index.catalog import Catalog
from nearvote.index.index import Index
from nearvote.index.options import BuildOptions, Options
from nearvote.index.tuning_folds import Fold, Splitting
from nearvote.index.tuning_grid import AXES, Search, as_list, plan_searches, within
from nearvote.index.tuning_search import search_folds
from nearvote.index.voting import vote
from nearvote.runtime import step, thread_count
from nearvote.search import Space


@dataclass(frozen=True)
class Trial:
    """One point of the grid, and the share of each fold that it labelled rightly."""

    k: int
    metric: Metric
    weights: Weights
    normalize: Normalize
    features: str
    fold_accuracy: tuple[float, ...]

    @property
    def mean(self) -> float:
        """The folds' mean accuracy."""
        return statistics.fmean(self.fold_accuracy)

    @property
    def spread(self) -> float:
        """The standard deviation of the folds' accuracies; 0 for a hold-out."""
        return statistics.pstdev(self.fold_accuracy)


@dataclass(frozen=True)
class Tuning:
    """Every trial, in the order of the grid with k varying fastest, and the options that they shared."""

    trials: tuple[Trial, ...]
    fold_sizes: tuple[int, ...]  # images scored
    ties: Ties = "nearest"
    balance: bool = False
    deskew: bool = False

    @property
    def best(self) -> Trial:
        """The trial with the highest mean accuracy; among equals, the first."""
        return max(self.trials, key=lambda trial: round(trial.mean, 12))

    @property
    def build_options(self) -> BuildOptions:
        """The options with which `Index.build` stores the winner."""
        best = self.best
        return {
            "k": best.k,
            "metric": best.metric,
            "weights": best.weights,
            "normalize": best.normalize,
            "features": best.features,
            "ties": self.ties,
            "balance": self.balance,
            "deskew": self.deskew and best.features == "gradients",
        }


def tune(
    images: Queries,
    labels: Any = None,
    *,
    k: int | Sequence[int] | None = None,
    metric: str | Sequence[str] | None = None,
    weights: str | Sequence[str] | None = None,
    normalize: str | Sequence[str] | None = None,
    features: str | Sequence[str] | None = None,
    ties: Ties | None = None,
    balance: bool | None = None,
    deskew: bool = False,
    size: int | tuple[int, int] | None = None,
    grayscale: bool = False,
    folds: int | None = None,
    holdout: float | None = None,
    contiguous: bool = False,
    queries: int | None = None,
    seed: int = 0,
    threads: int | None = None,
) -> Tuning:
    """Score a grid of settings on training images alone.

    Each of `k`, `metric`, `weights`, `normalize` and `features` takes one value or several. Once any of them lists
    several, those left out keep an index's defaults; until then, every metric and weighting is tried. `k` has a usual
    list of its own. The folds (5) are stratified and shuffled by `seed`, or `contiguous`; `holdout` scores one share
    instead, and `queries` only a sample of that many images.
    """
    threads, examples = thread_count(threads), Examples.of(images)
    splitting = Splitting(folds, holdout, contiguous, queries, seed)
    count = len(examples)
    if count < 2:
        raise InvalidInputError(f"Tuning needs at least 2 images, and the data set holds {count}.")
    classes = Catalog.create(labels_of(examples.dataset, labels, None)[0], None, count).positions

    names = [
        choose_features(examples, {"features": name, "size": size, "grayscale": grayscale})
        for name in as_list("features", features) or [None]
    ]
    extractors = [
        create_extractor(name, deskew=deskew and (name == "gradients" or "gradients" not in names)) for name in names
    ]
    axes = {name: as_list(name, values) for name, values in zip(AXES, (k, metric, weights, normalize), strict=True)}
    explore = all(len(values) <= 1 for values in (names, *axes.values()))
    shared = {"ties": ties, "balance": balance}
    plans = [plan_searches(axes, shared, extractor.defaults, explore) for extractor in extractors]

    trials: list[Trial] = []
    rounds: list[Fold] = []
    for name, extractor, searches in zip(names, extractors, plans, strict=True):
        vectors = Fitting(extractor, size, grayscale).vectors(examples, threads)[1]
        rounds = rounds or splitting.split(classes, vectors)
        trials += _cross_validate(vectors, classes, rounds, name, searches, bool(axes["k"]), threads)
    return _report(trials, rounds, plans[0], deskew)


def build_tuned(
    images: Queries,
    labels: Any = None,
    *,
    names: Any = None,
    threads: int | None = None,
    **options: Unpack[BuildOptions],
) -> tuple[Index, Tuning]:
    """Tune whichever of k, the metric and the weights are left open, and build an index that stores the winner."""
    threads = thread_count(threads)
    given: dict[str, Any] = dict(options)
    if given.get("weights") == "softmax":
        given["metric"] = given.get("metric") or "cosine"
    plan = plan_build(images, labels, names, given)
    extractor, built, classes = plan.fitting.extractor, plan.options, plan.catalog.positions
    axes = {name: as_list(name, given.get(name)) for name in AXES}
    shared = {name: given.get(name) for name in ("ties", "balance")}
    searches = plan_searches(axes, shared, extractor.defaults, explore=True)

    pipeline, vectors = plan.fitting.vectors(plan.examples, threads)
    rounds = Splitting().split(classes, vectors)
    trials = list(_cross_validate(vectors, classes, rounds, built.features, searches, bool(axes["k"]), threads))
    tuning = _report(trials, rounds, searches, built.deskew)
    winner = plan._replace(options=Options.parse(given | dict(tuning.build_options), extractor.defaults))
    return Index(assemble(winner, pipeline, vectors, threads), threads), tuning


def _report(trials: list[Trial], rounds: list[Fold], searches: list[Search], deskew: bool) -> Tuning:
    shared = searches[0].votes[0]
    return Tuning(tuple(trials), tuple(len(fold.scored) for fold in rounds), shared.ties, shared.balance, deskew)


def _cross_validate(
    vectors: Array,
    classes: Array,
    rounds: list[Fold],
    features: str,
    searches: list[Search],
    own_ks: bool,
    threads: int,
) -> Iterator[Trial]:
    Space.fit(vectors, "l2", "none")  # names a NaN by its row in the whole set, not in some fold
    sizes = [np.bincount(classes[fold.references], minlength=classes.max() + 1) for fold in rounds]
    scored = [len(fold.scored) for fold in rounds]
    for search in within(searches, min(len(fold.references) for fold in rounds), own_ks):
        correct = np.zeros((len(search.votes), len(rounds)), np.int64)
        with step(f"Tuning {features}, {search.metric}", sum(scored)) as advance:
            for fold, rows, found in search_folds(vectors, rounds, search, threads):
                voters, truth = classes.take(found.ids), classes.take(rows)
                for place, settings in enumerate(search.votes):
                    winners = vote(voters, found.distances, sizes[fold], settings, probabilities=False)[0]
                    correct[place, fold] += np.count_nonzero(winners == truth)
                advance(len(rows))
        for settings, shares in zip(search.votes, (correct / scored).tolist(), strict=True):
            yield Trial(settings.k, search.metric, settings.weights, search.normalize, features, tuple(shares))
