"""The two calls: `tune`, and a build that tunes first."""

from collections.abc import Sequence
from typing import Any, Unpack

import numpy as np

from nearvote.analysis.tuning.folds import Splitting
from nearvote.analysis.tuning.grid import AXES, Search, as_list, plan_searches
from nearvote.analysis.tuning.results import Trial, Tuning
from nearvote.analysis.tuning.scoring import Rounds, score
from nearvote.contract import Array, Effort, InvalidInputError, Queries, Ties
from nearvote.contract.labels import as_labels, described
from nearvote.datasets import Dataset
from nearvote.features import Extractor, create_extractor
from nearvote.features.fitting import Examples, Fitting
from nearvote.features.pipeline import Pipeline
from nearvote.index.building import as_labelled, assemble, choose_features, plan_build, suggested
from nearvote.index.catalog import Catalog
from nearvote.index.confidence import holdout_of, own_holdout
from nearvote.index.index import Index
from nearvote.index.options import BuildOptions, Options
from nearvote.runtime import thread_count
from nearvote.voting import Holdout
from nearvote.voting.lookalikes import numbered

_PLAIN = ("pixels", "gradients")  # in rising order of how well they tell one scene from another


def tune(
    images: Queries,
    labels: Any = None,
    *,
    k: int | Sequence[int] | None = None,
    metric: str | Sequence[str] | None = None,
    weights: str | Sequence[str] | None = None,
    normalize: str | Sequence[str] | None = None,
    features: str | Sequence[str] | None = None,
    learn: bool | Sequence[bool] | None = None,
    effort: Effort | None = None,
    ties: Ties | None = None,
    balance: bool | None = None,
    deskew: bool = False,
    size: int | tuple[int, int] | None = None,
    grayscale: bool = False,
    validate: Dataset | tuple[Queries, Any] | None = None,
    groups: Any = None,
    shuffled: bool = False,
    folds: int | None = None,
    holdout: float | None = None,
    contiguous: bool = False,
    queries: int | None = None,
    seed: int = 0,
    threads: int | None = None,
) -> Tuning:
    """Score a grid of settings without touching the test set.

    Each of `k`, `metric`, `weights`, `normalize`, `features` and `learn` takes one value or several. Once any of them
    lists several, those left out keep an index's defaults; until then, every metric and weighting is tried.

    Settings are scored on `validate` (a data set, or images and labels), or else in folds that keep each of `groups`
    whole. Both default to the data set's own. Without either they are scored twice, in shuffled folds and with
    look-alikes kept together, and the second score decides. `shuffled` scores in shuffled folds alone.
    """
    threads, examples = thread_count(threads), Examples.of(images)
    splitting = Splitting(folds, holdout, contiguous, queries, seed, shuffled)
    count = len(examples)
    if count < 2:
        raise InvalidInputError(f"Tuning needs at least 2 images, and the data set holds {count}.")
    catalog = Catalog.create(described(examples.dataset, labels)[0], None, count)
    dataset = None if shuffled or contiguous else as_labelled(examples.dataset, labels)
    is_split = bool(folds or holdout or groups is not None)
    if validate is not None and (is_split or shuffled or contiguous):
        raise InvalidInputError("validate is scored in place of folds, so it goes with no option that makes them.")
    if groups is not None and (shuffled or contiguous):
        raise InvalidInputError("groups decide the folds, so they go with neither shuffled nor contiguous.")
    groups = _as_groups(dataset.groups if groups is None and dataset is not None else groups, count)

    names = [
        choose_features(examples, {"features": name, "size": size, "grayscale": grayscale})
        for name in as_list("features", features) or [None]
    ]
    extractors = {name: _extractor(name, names, deskew, effort) for name in names}
    given = (k, metric, weights, normalize, learn)
    axes = {name: as_list(name, values) for name, values in zip(AXES, given, strict=True)}
    explore = all(len(values) <= 1 for values in (names, *axes.values()))
    shared = {"ties": ties, "balance": balance}
    plans = {name: plan_searches(axes, shared, extractor, explore) for name, extractor in extractors.items()}

    trials: dict[str, list[Trial]] = {}
    rounds = None
    # All share the folds, whose look-alikes are those of the features that see them best.
    for name in sorted(plans, key=lambda name: _PLAIN.index(name) if name in _PLAIN else len(_PLAIN), reverse=True):
        pipeline, vectors = Fitting(extractors[name], size, grayscale).vectors(examples, threads)
        held: Holdout | None
        if validate is not None:
            held = _given_holdout(validate, pipeline, catalog.classes, threads)
        else:
            held = None if is_split else own_holdout(dataset, pipeline, catalog.classes, threads)
        rounds = rounds or Rounds.plan(splitting, vectors, catalog.positions, groups, held)
        trials[name] = list(
            score(vectors, catalog.positions, held, rounds, name, plans[name], bool(axes["k"]), threads)
        )
    assert rounds
    return _report([trial for name in plans for trial in trials[name]], rounds, plans[names[0]], deskew, effort)


def build_tuned(
    images: Queries,
    labels: Any = None,
    *,
    names: Any = None,
    attributes: Any = None,
    threads: int | None = None,
    **options: Unpack[BuildOptions],
) -> tuple[Index, Tuning]:
    """Tune whichever of k, the metric, the weights and `learn` are open, and build an index that stores the winner."""
    threads = thread_count(threads)
    given: dict[str, Any] = dict(options)
    if given.get("weights") == "softmax":
        given["metric"] = given.get("metric") or "cosine"
    plan = plan_build(images, labels, names, attributes, given)
    extractor, built, classes = plan.fitting.extractor, plan.options, plan.catalog.positions
    axes = {name: as_list(name, given.get(name)) for name in AXES}
    searches = plan_searches(axes, given, extractor, explore=True)

    pipeline, vectors = plan.fitting.vectors(plan.examples, threads)
    held = own_holdout(plan.dataset, pipeline, plan.catalog.classes, threads)
    rounds = Rounds.plan(Splitting(), vectors, classes, plan.groups, held)
    trials = list(score(vectors, classes, held, rounds, built.features, searches, bool(axes["k"]), threads))
    tuning = _report(trials, rounds, searches, built.deskew, built.effort)
    learns = tuning.best.learn
    won = Options.parse(given | dict(tuning.build_options), suggested(extractor, learns))
    winner = plan._replace(options=won, learning=won if learns else None)
    return Index(assemble(winner, pipeline, vectors, held, threads), threads), tuning


def _extractor(name: str, names: list[str], deskew: bool, effort: Effort | None) -> Extractor:
    """Each option goes to the features that it is for. If there are none, it goes to these, to be refused."""
    takes_effort = name not in _PLAIN or set(names) <= set(_PLAIN)
    takes_deskew = name == "gradients" or "gradients" not in names
    return create_extractor(name, deskew=deskew and takes_deskew, effort=effort if takes_effort else None)


def _as_groups(groups: Any, count: int) -> Array | None:
    if groups is None:
        return None
    values = np.asarray(groups, object)
    if values.shape != (count,):
        raise InvalidInputError(
            f"groups needs one value for each of the {count:,} images, not the shape {values.shape}."
        )
    return numbered(values)


def _given_holdout(validate: Any, pipeline: Pipeline, classes: Array, threads: int) -> Holdout:
    if isinstance(validate, tuple) and len(validate) == 2:
        images = pipeline.source(validate[0])
        validate = Dataset(images, as_labels(validate[1], len(images)))
    if not isinstance(validate, Dataset):
        raise InvalidInputError(f"validate takes a data set or (images, labels), not {type(validate).__name__}.")
    if (held := holdout_of(validate, pipeline, classes, threads, len(validate))) is None:
        raise InvalidInputError("No image in validate has a label that the training images have.")
    return held


def _report(trials: list[Trial], rounds: Rounds, searches: list[Search], deskew: bool, effort: Effort | None) -> Tuning:
    shared, sizes = searches[0].votes[0], tuple(len(fold.scored) for fold in rounds.usual)
    return Tuning(tuple(trials), sizes, shared.ties, shared.balance, deskew, effort, rounds.scheme)
