"""From images and labels to the contents of an index, in memory."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from nearvote.contract import Array, InvalidInputError, Queries
from nearvote.datasets import Dataset
from nearvote.features import Extractor, create_extractor, default_encoder
from nearvote.features.fitting import Examples, Fitting
from nearvote.features.learning import MAX_FEATURES, SUGGESTED
from nearvote.features.pipeline import Pipeline
from nearvote.index.catalog import Catalog
from nearvote.index.confidence import Confidence, own_holdout
from nearvote.index.contents import Contents, check_k, check_shard_size, warn_if_short
from nearvote.index.learning import Choice, Learned, choose
from nearvote.index.options import Options
from nearvote.index.rejection import with_rejection
from nearvote.index.shards import Engine, Shards, split
from nearvote.search import References, Searcher, Space, build_searcher
from nearvote.search.space import check_values, chunks
from nearvote.voting import Holdout, Labelled
from nearvote.voting.lookalikes import numbered

_log = logging.getLogger("nearvote")


class Plan(NamedTuple):
    """A build whose labels and options have passed their checks, before any slow work."""

    examples: Examples
    catalog: Catalog
    fitting: Fitting
    options: Options
    shards: list[range]
    learning: Options | None  # the options if a metric is learned; None if none may be
    dataset: Dataset | None

    @property
    def groups(self) -> Array | None:
        """The data set's groups, each named by its first row."""
        return None if self.dataset is None or self.dataset.groups is None else numbered(self.dataset.groups)


class Prepared(NamedTuple):
    """All that a build has settled once it has read the references, and before it builds their searchers."""

    pipeline: Pipeline
    holdout: Holdout | None
    choice: Choice
    learned: Learned | None
    space: Space


def choose_features(examples: Examples, given: Mapping[str, Any]) -> str:
    """The features that were asked for or, under `auto`, those that suit the images."""
    if given.get("features") not in (None, "auto"):
        return str(given["features"])
    wants_pixels = given.get("size") is not None or given.get("grayscale")
    if not wants_pixels and examples.are_photographs():
        encoder = default_encoder(given.get("effort"))
        _log.info("These are photographs, so the features are %s. --features chooses others.", encoder)
        return encoder
    if examples.are_pictures:
        _log.info("These pictures are small or resized, so the features are pixels. --features chooses others.")
    return "pixels"


def labels_of(dataset: Dataset | None, labels: Any, names: Any) -> tuple[Any, Any]:
    """The labels and the names that were given, or else the data set's."""
    if dataset is not None:
        return dataset.labels if labels is None else labels, dataset.names if names is None else names
    if labels is None:
        raise InvalidInputError("The images have no labels. Give one for each, or pass the data set that `load` gave.")
    return labels, names


def as_labelled(dataset: Dataset | None, labels: Any) -> Dataset | None:
    """The data set, less its val split if the caller gave other labels than its own."""
    if dataset is None or labels is None or np.array_equal(labels, dataset.labels):
        return dataset
    return replace(dataset, validation=None)


def parse_build(given: Mapping[str, Any], count: int | None = None) -> tuple[Extractor, Options]:
    """Check a build's options. While the features are still `auto`, those that depend on them are passed over."""
    if given.get("features") in (None, "auto"):
        given = {**given, "features": "pixels", "weights": None, "effort": None}
    extractor = create_extractor(given["features"], deskew=bool(given.get("deskew")), effort=given.get("effort"))
    return extractor, Options.parse(given, suggested(extractor, given.get("learn") in (True,), count))


def suggested(extractor: Extractor, learned: bool, count: int | None = None) -> Mapping[str, Any]:
    """The options that suit an extractor's vectors, learned or not, in an index of so many references."""
    options = {**extractor.defaults, **(SUGGESTED if learned else {})}
    return {**options, "k": min(options["k"], count)} if count and "k" in options else options


def may_learn(extractor: Extractor, given: Mapping[str, Any]) -> bool:
    """Whether a metric was asked for, or is left to validation. A given `max_distance` is meant for the features."""
    if given.get("learn") is not None:
        return bool(given["learn"])
    return extractor.name != "pixels" and given.get("max_distance") is None


def plan_build(images: Queries, labels: Any, names: Any, given: Mapping[str, Any]) -> Plan:
    """Check all that can be checked without decoding the images."""
    examples = Examples.of(images)
    count = len(examples)
    if count == 0:
        raise InvalidInputError("An index needs at least 1 reference, and the data set holds 0.")
    catalog = Catalog.create(*labels_of(examples.dataset, labels, names), count)
    given = {**given, "features": choose_features(examples, given)}
    extractor, options = parse_build(given, count)
    if options.shards > count:
        raise InvalidInputError(f"{count:,} references can't fill {options.shards:,} shards.")
    check_shard_size(-(-count // options.shards))
    if given.get("k") is not None:
        check_k(options.defaults.k, count)
    fitting = Fitting(extractor, options.size, options.grayscale, options.columns)
    learning = Options.parse(given, suggested(extractor, True, count)) if may_learn(extractor, given) else None
    dataset = as_labelled(examples.dataset, labels)
    return Plan(examples, catalog, fitting, options, split(count, options.shards), learning, dataset)


def build_contents(plan: Plan, threads: int) -> Contents:
    """Build every shard in this process, and keep them all."""
    pipeline, vectors = plan.fitting.vectors(plan.examples, threads)
    return assemble(
        plan, pipeline, vectors, own_holdout(plan.dataset, pipeline, plan.catalog.classes, threads), threads
    )


def assemble(plan: Plan, pipeline: Pipeline, vectors: Array, holdout: Holdout | None, threads: int) -> Contents:
    """The rest of `build_contents`, for a caller who has the vectors already."""
    choice, learned = decide(plan, vectors, holdout, threads)
    if learned:
        # The caller's own array may be written to later.
        learned = (
            replace(learned, kept=learned.kept._replace(values=np.array(vectors))) if pipeline.keeps_pixels else learned
        )
        vectors = learned.metric(vectors, threads)
    options = choice.options
    space = Space.fit(vectors, options.metric, options.normalize)
    parts = [build_shard(vectors[ids.start : ids.stop], ids, space, options, threads) for ids in plan.shards]
    return finish(plan, Prepared(pipeline, holdout, choice, learned, space), Shards.of(parts), threads)


def decide(plan: Plan, features: Array, holdout: Holdout | None, threads: int) -> tuple[Choice, Learned | None]:
    """Settle whether the index learns a metric from these features."""
    learning = plan.learning
    if learning is None or not (learning.learn or features.shape[1] <= MAX_FEATURES):
        return Choice(plan.options, None), None
    for part in chunks(*features.shape):
        check_values(features[part], part.start)
    ids = np.arange(len(features))
    labelled = Labelled(ids, plan.catalog.positions, features.__getitem__, plan.groups, holdout)
    choice = choose(labelled, plan.options, learning, threads)
    return choice, Learned(choice.metric, References(features, ids), learning.nlist) if choice.metric else None


def build_shard(vectors: Array, ids: range, space: Space, options: Options, threads: int) -> Searcher:
    """Build the searcher of one run of ids."""
    numbers = np.arange(ids.start, ids.stop)
    return build_searcher(vectors, space, options.kind, ids=numbers, nlist=options.nlist, threads=threads)


def finish(plan: Plan, prepared: Prepared, searcher: Engine, threads: int) -> Contents:
    """The last step of any build."""
    pipeline, holdout, (options, _, evidence), learned, space = prepared
    if options.kind == "auto" != searcher.kind:
        _log.info("Chose the %s kind, the faster exact one on this data.", searcher.kind)
    warn_if_short(options.defaults.k, plan.catalog.count)
    contents = Contents(
        *(options.metric, options.normalize, pipeline, space, searcher, plan.catalog, options.defaults),
        learned=learned,
        confidence=Confidence(plan.groups, evidence),
    )
    if holdout is not None:  # now, since the index does not keep those images
        contents.confidence.evidence(partial(contents.gather, threads, holdout))
    return with_rejection(contents, options.reject, threads) if options.reject else contents


def without_learning(contents: Contents, threads: int) -> Contents:
    """The same references under their features' own defaults, searched exactly."""
    extractor, ids = contents.pipeline.extractor, contents.catalog.ids()
    options, features = Options.parse({}, extractor.defaults), contents.features_of(ids)
    space = Space.fit(features, options.metric, options.normalize)
    searcher = build_searcher(features, space, ids=ids, calibrate=False, threads=threads)
    return Contents(
        options.metric, options.normalize, contents.pipeline, space, searcher, contents.catalog, options.defaults
    )
