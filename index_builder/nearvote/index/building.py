"""From images and labels to the contents of an index, in memory."""

import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from nearvote.contract import Array, Batch, InvalidInputError, Kind, Queries, as_batch
from nearvote.features import Extractor, create_extractor
from nearvote.index.catalog import Catalog
from nearvote.index.contents import Contents, check_k, check_shard_size
from nearvote.index.intake import ingest
from nearvote.index.options import Options
from nearvote.index.rejection import with_rejection
from nearvote.index.shards import Shards, split
from nearvote.search import Searcher, Space, build_searcher

_log = logging.getLogger("nearvote")


class Plan(NamedTuple):
    """A build whose labels and options have passed their checks, before any slow work."""

    batch: Batch
    catalog: Catalog
    extractor: Extractor
    options: Options
    shards: list[range]


def plan_build(images: Queries, labels: Any, names: Any, given: Mapping[str, Any]) -> Plan:
    """Check all that can be checked without reading the images."""
    extractor = create_extractor(given.get("features") or "pixels", deskew=bool(given.get("deskew")))
    options = Options.parse(given, extractor.defaults)
    batch = as_batch(images)
    count = len(batch) if isinstance(batch, list) or batch.ndim else 0
    if count == 0:
        raise InvalidInputError("An index needs at least 1 reference, and the data set holds 0.")
    if options.shards > count:
        raise InvalidInputError(f"{count:,} references can't fill {options.shards:,} shards.")
    check_shard_size(-(-count // options.shards))
    if given.get("k") is not None:
        check_k(options.defaults.k, count)
    return Plan(batch, Catalog.create(labels, names, count), extractor, options, split(count, options.shards))


def build_contents(plan: Plan, threads: int) -> Contents:
    """Build every shard in this process."""
    options = plan.options
    intake, vectors = ingest(plan.batch, plan.extractor, options.size, options.grayscale, threads)
    space = Space.fit(vectors, options.metric, options.normalize)
    parts: list[Searcher] = []
    for ids in plan.shards:
        kind = parts[0].kind if parts else options.kind
        parts.append(build_shard(vectors[ids.start : ids.stop], ids, space, kind, options.nlist, threads))
    searcher = parts[0] if len(parts) == 1 else Shards(parts)
    contents = Contents(options.metric, options.normalize, intake, space, searcher, plan.catalog, options.defaults)
    return with_rejection(contents, options.reject, threads) if options.reject else contents


def build_shard(vectors: Array, ids: range, space: Space, kind: Kind, nlist: int | None, threads: int) -> Searcher:
    """Build the searcher of one run of ids."""
    searcher = build_searcher(vectors, space, kind, ids=np.arange(ids.start, ids.stop), nlist=nlist, threads=threads)
    if kind == "auto":
        _log.info("Using the %s kind: it is the faster exact one on this data.", searcher.kind)
    return searcher
