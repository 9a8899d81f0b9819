"""From images and labels to the first snapshot of an index."""

import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from nearvote.contract import Array, Form, InvalidInputError, LimitError, Queries
from nearvote.contract.labels import described
from nearvote.datasets import Dataset
from nearvote.features import Extractor, create_extractor, default_encoder
from nearvote.features.fitting import Examples, Fitting
from nearvote.features.learning import MAX_FEATURES, SUGGESTED, check_learnable
from nearvote.features.pipeline import Pipeline
from nearvote.images import channels_last
from nearvote.index.catalog import Catalog
from nearvote.index.confidence import own_holdout, with_findings
from nearvote.index.keeping import kept_pictures
from nearvote.index.learning import Choice, choose
from nearvote.index.options import Options, check_k
from nearvote.index.rejection import rejection
from nearvote.index.state import State
from nearvote.search import Searcher, Space, build_searcher
from nearvote.search.space import check_values, chunks
from nearvote.store import Blobs, Field, Geometry, Labels, Lazy, Member, Segment, Snapshot, first_fit
from nearvote.voting import Holdout, Labelled
from nearvote.voting.lookalikes import numbered

MAX_SHARD_SIZE = 100_000_000

_log = logging.getLogger("nearvote")


class Plan(NamedTuple):
    """A build whose labels and options have passed their checks, before any slow work."""

    examples: Examples
    catalog: Catalog
    fitting: Fitting
    options: Options
    shards: list[slice]  # of the rows
    given: Mapping[str, Any]  # the options as the caller gave them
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
    unlearned: Array | None  # the features, if a metric was learned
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


def as_labelled(dataset: Dataset | None, labels: Any) -> Dataset | None:
    """The data set, less its val split if the caller gave other labels than its own."""
    if dataset is None or labels is None or np.array_equal(labels, dataset.labels):
        return dataset
    return replace(dataset, validation=None)


def parse_build(given: Mapping[str, Any]) -> tuple[Extractor, Options]:
    """Check a build's options. While the features are still `auto`, those that depend on them are passed over."""
    if given.get("features") in (None, "auto"):
        given = {**given, "features": "pixels", "weights": None, "effort": None}
    extractor = create_extractor(given["features"], deskew=bool(given.get("deskew")), effort=given.get("effort"))
    return extractor, Options.parse(given, suggested(extractor, given.get("learn") in (True,)))


def suggested(extractor: Extractor, learned: bool) -> Mapping[str, Any]:
    """The options that suit an extractor's vectors, learned or not."""
    return {**extractor.defaults, **(SUGGESTED if learned else {})}


def may_learn(extractor: Extractor, given: Mapping[str, Any]) -> bool:
    """Whether a metric was asked for, or is left to validation. A given `max_distance` is meant for the features."""
    if given.get("learn") is not None:
        return bool(given["learn"])
    return extractor.name != "pixels" and given.get("max_distance") is None


def plan_build(images: Queries, labels: Any, names: Any, attributes: Any, asked: Mapping[str, Any]) -> Plan:
    """Check all that can be checked without decoding the images."""
    examples = Examples.of(images)
    count = len(examples)
    labels_used, names, attributes = described(
        examples.dataset, [] if labels is None and not count else labels, names, attributes
    )
    if not count and getattr(examples.images, "shape", None) == ():
        raise InvalidInputError("Give a batch of images or vectors, not one number.")
    catalog = Catalog.create(labels_used, names, count, attributes)
    given = {**asked, "features": choose_features(examples, asked)}
    extractor, options = parse_build(given if count else asked)
    if options.shards > max(count, 1):
        raise InvalidInputError(f"{count:,} references can't fill {options.shards:,} shards.")
    check_shard_size(-(-count // options.shards))
    if given.get("k") is not None and count:
        check_k(options.defaults.k, count)
    fitting = Fitting(extractor, options.size, options.grayscale, options.columns)
    learning = Options.parse(given, suggested(extractor, True)) if may_learn(extractor, given) else None
    dataset = as_labelled(examples.dataset, labels)
    ends = [count * shard // options.shards for shard in range(options.shards + 1)]
    return Plan(examples, catalog, fitting, options, list(map(slice, ends, ends[1:])), asked, learning, dataset)


def check_shard_size(count: int) -> None:
    """Refuse a shard past the stated limit."""
    if count > MAX_SHARD_SIZE:
        raise LimitError(f"A shard holds {MAX_SHARD_SIZE:,} references at most, not {count:,}. Build more shards.")


def build_snapshot(plan: Plan, threads: int) -> Snapshot:
    """Build every shard in this process, and keep them all."""
    if not len(plan.examples):
        return _empty(plan)
    pipeline, vectors = plan.fitting.vectors(plan.examples, threads)
    holdout = own_holdout(plan.dataset, pipeline, plan.catalog.classes, threads)
    return assemble(plan, pipeline, vectors, holdout, threads)


def assemble(plan: Plan, pipeline: Pipeline, vectors: Array, holdout: Holdout | None, threads: int) -> Snapshot:
    """The rest of `build_snapshot`, for a caller who has the vectors already."""
    choice, unlearned = decide(plan, vectors, holdout, threads), None
    if choice.metric:
        unlearned = np.array(vectors) if pipeline.keeps_pixels else vectors  # the caller may write to their array
        vectors = choice.metric(vectors, threads)
    space = Space.fit(vectors, choice.options.metric, choice.options.normalize)
    engines = (
        build_shard(vectors[rows], plan.catalog.ids[rows], space, choice.options, threads) for rows in plan.shards
    )
    segments = [Segment.of(engine, {}, None, None, trained=plan.catalog.next_id - 1) for engine in engines]
    return finish(plan, Prepared(pipeline, holdout, choice, unlearned, space), segments, threads)


def decide(plan: Plan, features: Array, holdout: Holdout | None, threads: int) -> Choice:
    """Settle whether the index learns a metric from these features."""
    learning, ids = plan.learning, plan.catalog.ids
    if learning is None or not (learning.learn or features.shape[1] <= MAX_FEATURES):
        return Choice(plan.options, None)
    for part in chunks(*features.shape):
        check_values(features[part], part.start)
    labelled = Labelled(
        ids, plan.catalog.positions, lambda some: features[ids.searchsorted(some)], plan.groups, holdout
    )
    return choose(labelled, plan.options, learning, threads)


def build_shard(vectors: Array, ids: Array, space: Space, options: Options, threads: int) -> Searcher:
    """Build the searcher of one shard."""
    return build_searcher(vectors, space, options.kind, ids=ids, nlist=options.nlist, threads=threads)


def finish(plan: Plan, prepared: Prepared, segments: Sequence[Segment], threads: int) -> Snapshot:
    """The last step of any build. So far the segments hold only their searchers."""
    pipeline, holdout, (options, metric, evidence), unlearned, space = prepared
    catalog, members = plan.catalog, []
    for segment, rows in zip(segments, plan.shards, strict=True):
        pictures = kept_pictures(plan.examples.part(rows), pipeline) if options.keep_pictures else None
        whole = replace(
            segment,
            fields=Lazy.of({key: Field.of(values[rows]) for key, values in catalog.fields.items()}),
            unlearned=Lazy.of(None if unlearned is None else unlearned[rows]),
            pictures=Lazy.of(None if pictures is None else Blobs.of(pictures)),
        )
        members.append(Member(whole))
    positions = np.full(catalog.next_id, -1, np.int32)
    positions[catalog.ids] = catalog.positions
    # One picture of each class validates nothing, so an encoder learns as the index grows, as after an empty start.
    waits = len(catalog.classes) == len(catalog.ids) and space.width <= MAX_FEATURES
    learns = bool(metric or (waits and plan.learning and pipeline.extractor.preferred_size))
    snapshot = Snapshot(
        pipeline,
        Geometry(space, options.normalize, metric, options.kind, options.nlist),
        Labels.of(catalog.classes.tolist(), positions),
        tuple(members),
        tuple(catalog.fields),
        {**_state(options, learns), "reject": 0.0, "built": catalog.next_id},
    )
    if options.kind == "auto" != snapshot.kind:
        _log.info("Chose the %s kind, the faster exact one on this data.", snapshot.kind)
    snapshot = with_findings(snapshot, plan.groups, evidence, holdout, threads)
    return replace(snapshot, settings={**snapshot.settings, **rejection(snapshot, options.reject, threads)})


def fit_first(images: Queries, asked: Mapping[str, Any], threads: int) -> tuple[Pipeline, Array, dict[str, Any]]:
    """For the first references of an index that was made empty: its pipeline, their features, and its settings.

    Nothing can be validated yet, so an encoder learns a metric as the index grows, and other features only if asked.
    """
    examples = Examples.of(images)
    given = {**asked, "features": choose_features(examples, asked)}
    extractor = parse_build(given)[0]
    learns = may_learn(extractor, given) and bool(given.get("learn") or extractor.preferred_size)
    options = Options.parse(given, suggested(extractor, learns))
    fitting = Fitting(extractor, options.size, options.grayscale, options.columns, is_start=True)
    pipeline, features = fitting.vectors(examples, threads)
    if learns:
        check_learnable(features.shape[1])
    fitted = first_fit(pipeline, Space.fit(features, options.metric, options.normalize), options.normalize)
    return pipeline, features, {**_state(options, learns), "pending": None, **fitted}


def _empty(plan: Plan) -> Snapshot:
    """An index whose pipeline and space only stand in, until the first references tell what they should be."""
    options, images = plan.options, plan.examples.images
    shape = channels_last(np.empty(images.shape)).shape[1:] if len(getattr(images, "shape", ())) > 1 else ()
    pending = json.loads(json.dumps(plan.given, default=lambda value: getattr(value, "tolist", value.__str__)()))
    return Snapshot(
        Pipeline(Form(shape, shape), None, plan.fitting.extractor),
        Geometry(
            Space.fit(np.zeros((1, 1), np.uint8), options.metric, "none"),
            options.normalize,
            None,
            options.kind,
            options.nlist,
        ),
        Labels.of([], np.empty(0, np.int32)),
        (),
        tuple(plan.catalog.fields),
        {**_state(options, False), "built": 0, "pending": pending},
    )


def _state(options: Options, learns: bool) -> State:
    return State(
        defaults=options.defaults.as_options(),
        reject=options.reject,
        threshold=None,
        learn=learns,
        learned_at=(0, 0),
        keep_pictures=options.keep_pictures,
    )


def without_learning(snapshot: Snapshot, threads: int) -> Snapshot:
    """The same references under their features' own defaults, searched exactly."""
    options, ids = Options.parse({}, snapshot.pipeline.extractor.defaults), snapshot.everything.ids()
    features = snapshot.features(ids)
    space = Space.fit(features, options.metric, options.normalize)
    engine = build_searcher(features, space, ids=ids, calibrate=False, threads=threads)
    fields = {
        key: Field.of([value if value != "" or key else None for value in snapshot.values(key)[ids]])
        for key in snapshot.fields
    }
    segment = Segment.of(engine, fields, None, None, trained=snapshot.next_id - 1)
    geometry = Geometry(space, options.normalize)
    return Snapshot(
        snapshot.pipeline, geometry, snapshot.labels, (Member(segment),), snapshot.fields, _state(options, False)
    )
