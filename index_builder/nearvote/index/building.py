"""From images and labels to the contents of an index, in memory."""

import logging
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from nearvote.contract import Array, InvalidInputError, Queries, as_batch
from nearvote.features import Extractor, create_extractor
from nearvote.index.catalog import Catalog
from nearvote.index.contents import Contents, check_k, check_shard_size, warn_if_short
from nearvote.index.intake import Intake, ingest
from nearvote.index.options import Options
from nearvote.index.rejection import with_rejection
from nearvote.index.shards import Engine, Shards, split
from nearvote.search import Searcher, Space, build_searcher

_log = logging.getLogger("nearvote")


class Plan(NamedTuple):
    """A build whose labels and options have passed their checks, before any slow work."""

    catalog: Catalog
    extractor: Extractor
    options: Options
    shards: list[range]


def parse_build(given: Mapping[str, Any]) -> tuple[Extractor, Options]:
    """Check a build's options."""
    extractor = create_extractor(given.get("features") or "pixels", deskew=bool(given.get("deskew")))
    return extractor, Options.parse(given, extractor.defaults)


def plan_build(count: int, labels: Any, names: Any, given: Mapping[str, Any]) -> Plan:
    """Check all that can be checked without reading the images."""
    extractor, options = parse_build(given)
    if count == 0:
        raise InvalidInputError("An index needs at least 1 reference, and the data set holds 0.")
    if options.shards > count:
        raise InvalidInputError(f"{count:,} references can't fill {options.shards:,} shards.")
    check_shard_size(-(-count // options.shards))
    if given.get("k") is not None:
        check_k(options.defaults.k, count)
    return Plan(Catalog.create(labels, names, count), extractor, options, split(count, options.shards))


def build_contents(images: Queries, labels: Any, names: Any, given: Mapping[str, Any], threads: int) -> Contents:
    """Build every shard in this process, and keep them all."""
    batch = as_batch(images)
    plan = plan_build(count_of(batch), labels, names, given)
    return assemble(plan, *ingest(batch, plan.extractor, plan.options.size, plan.options.grayscale, threads), threads)


def assemble(plan: Plan, intake: Intake, vectors: Array, threads: int) -> Contents:
    """The rest of `build_contents`, for a caller who has the vectors already."""
    options = plan.options
    space = Space.fit(vectors, options.metric, options.normalize)
    parts = [build_shard(vectors[ids.start : ids.stop], ids, space, options, threads) for ids in plan.shards]
    return finish(plan, intake, space, Shards.of(parts), threads)


def build_shard(vectors: Array, ids: range, space: Space, options: Options, threads: int) -> Searcher:
    """Build the searcher of one run of ids."""
    numbers = np.arange(ids.start, ids.stop)
    return build_searcher(vectors, space, options.kind, ids=numbers, nlist=options.nlist, threads=threads)


def finish(plan: Plan, intake: Intake, space: Space, searcher: Engine, threads: int) -> Contents:
    """The last step of any build."""
    options = plan.options
    if options.kind == "auto" != searcher.kind:
        _log.info("Chose the %s kind, the faster exact one on this data.", searcher.kind)
    warn_if_short(options.defaults.k, plan.catalog.count)
    intake = intake.with_columns(options.columns)
    contents = Contents(options.metric, options.normalize, intake, space, searcher, plan.catalog, options.defaults)
    return with_rejection(contents, options.reject, threads) if options.reject else contents


def count_of(images: Any) -> int:
    """How many references a list or an array holds."""
    return len(images) if isinstance(images, list) else math.prod(images.shape[:1] or [0])
