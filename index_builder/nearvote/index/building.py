"""From images and labels to the contents of an index, in memory."""

import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from nearvote.contract import Array, InvalidInputError, Queries
from nearvote.datasets import Dataset
from nearvote.features import Extractor, create_extractor, default_encoder
from nearvote.features.fitting import Examples, Fitting
from nearvote.features.pipeline import Pipeline
from nearvote.index.catalog import Catalog
from nearvote.index.contents import Contents, check_k, check_shard_size, warn_if_short
from nearvote.index.options import Options
from nearvote.index.rejection import with_rejection
from nearvote.index.shards import Engine, Shards, split
from nearvote.search import Searcher, Space, build_searcher

_log = logging.getLogger("nearvote")


class Plan(NamedTuple):
    """A build whose labels and options have passed their checks, before any slow work."""

    examples: Examples
    catalog: Catalog
    fitting: Fitting
    options: Options
    shards: list[range]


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


def parse_build(given: Mapping[str, Any]) -> tuple[Extractor, Options]:
    """Check a build's options. While the features are still `auto`, those that depend on them are passed over."""
    if given.get("features") in (None, "auto"):
        given = {**given, "features": "pixels", "weights": None}
    extractor = create_extractor(given["features"], deskew=bool(given.get("deskew")))
    return extractor, Options.parse(given, extractor.defaults)


def plan_build(images: Queries, labels: Any, names: Any, given: Mapping[str, Any]) -> Plan:
    """Check all that can be checked without decoding the images."""
    examples = Examples.of(images)
    count = len(examples)
    if count == 0:
        raise InvalidInputError("An index needs at least 1 reference, and the data set holds 0.")
    catalog = Catalog.create(*labels_of(examples.dataset, labels, names), count)
    extractor, options = parse_build({**given, "features": choose_features(examples, given)})
    if options.shards > count:
        raise InvalidInputError(f"{count:,} references can't fill {options.shards:,} shards.")
    check_shard_size(-(-count // options.shards))
    if given.get("k") is not None:
        check_k(options.defaults.k, count)
    fitting = Fitting(extractor, options.size, options.grayscale, options.columns)
    return Plan(examples, catalog, fitting, options, split(count, options.shards))


def build_contents(plan: Plan, threads: int) -> Contents:
    """Build every shard in this process, and keep them all."""
    return assemble(plan, *plan.fitting.vectors(plan.examples, threads), threads)


def assemble(plan: Plan, pipeline: Pipeline, vectors: Array, threads: int) -> Contents:
    """The rest of `build_contents`, for a caller who has the vectors already."""
    options = plan.options
    space = Space.fit(vectors, options.metric, options.normalize)
    parts = [build_shard(vectors[ids.start : ids.stop], ids, space, options, threads) for ids in plan.shards]
    return finish(plan, pipeline, space, Shards.of(parts), threads)


def build_shard(vectors: Array, ids: range, space: Space, options: Options, threads: int) -> Searcher:
    """Build the searcher of one run of ids."""
    numbers = np.arange(ids.start, ids.stop)
    return build_searcher(vectors, space, options.kind, ids=numbers, nlist=options.nlist, threads=threads)


def finish(plan: Plan, pipeline: Pipeline, space: Space, searcher: Engine, threads: int) -> Contents:
    """The last step of any build."""
    options = plan.options
    if options.kind == "auto" != searcher.kind:
        _log.info("Chose the %s kind, the faster exact one on this data.", searcher.kind)
    warn_if_short(options.defaults.k, plan.catalog.count)
    contents = Contents(options.metric, options.normalize, pipeline, space, searcher, plan.catalog, options.defaults)
    return with_rejection(contents, options.reject, threads) if options.reject else contents
