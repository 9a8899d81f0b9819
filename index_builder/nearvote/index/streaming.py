"""Building straight into a folder, for references that no process could hold.

One pass reads the source a block at a time, fits the normalisation, and spills each shard's vectors to a scratch file
in the index's folder. Each shard is then a job that needs nothing but that folder, so it can run anywhere.
"""

import mmap
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias, Unpack

import numpy as np

from nearvote import store
from nearvote.contract import Array, IndexInfo, Queries
from nearvote.features.pipeline import Pipeline, blocks_of
from nearvote.index.answering import info_of
from nearvote.index.building import Plan, Prepared, build_shard, build_snapshot, decide, finish, plan_build
from nearvote.index.confidence import own_holdout
from nearvote.index.learning import Choice
from nearvote.index.options import BuildOptions, Options
from nearvote.index.stored import check_destination
from nearvote.index.upkeep import UPKEEP
from nearvote.runtime import step, thread_count
from nearvote.search import Space, Stored
from nearvote.store import Loader, Location, as_folder, writing
from nearvote.store.files import file_errors, scratch_file
from nearvote.store.layout import write_part, write_snapshot
from nearvote.store.manifest import SegmentRecord


class _Unmapping(np.ndarray[Any, Any]):
    """An array that, if it maps a file, lets go of the pages of earlier slices: they count as this process's memory."""

    def __getitem__(self, key: Any) -> Any:
        owner: object = self
        while isinstance(owner, np.ndarray):
            owner = owner.base
        # A writable mapping may be private, and would lose its changes.
        if isinstance(owner, mmap.mmap) and memoryview(owner).readonly and hasattr(mmap, "MADV_DONTNEED"):
            owner.madvise(mmap.MADV_DONTNEED)
        return np.asarray(self)[key]


@dataclass(frozen=True)
class ShardJob:
    """Turns one scratch file of vectors into a shard's files, beside it."""

    ids: range
    scratch: Path
    dtype: str
    space: Stored
    options: Options

    def run(self, threads: int) -> SegmentRecord:
        """Build and write the shard. Running it again does no harm."""
        with file_errors("read", self.scratch):
            vectors = np.memmap(self.scratch, self.dtype, "r").reshape(len(self.ids), -1).view(_Unmapping)
        searcher = build_shard(
            vectors, np.arange(self.ids.start, self.ids.stop), Space.restore(self.space), self.options, threads
        )
        engine = write_part(self.scratch.parent, "engine", searcher.export(), threads)
        return SegmentRecord(kind=searcher.kind, trained=self.ids.stop - 1, parts={"engine": engine})


Runner: TypeAlias = Callable[[list[ShardJob]], Iterable[SegmentRecord]]
"""Runs the jobs, and yields their results in order."""


def build_stored(
    path: Location,
    images: Queries,
    labels: Any = None,
    *,
    names: Any = None,
    attributes: Mapping[str, Any] | None = None,
    force: bool = False,
    threads: int | None = None,
    **options: Unpack[BuildOptions],
) -> IndexInfo:
    """Build an index in a folder, holding one shard at a time. It answers as `Index.build`'s would.

    `images` may be a `Dataset`, a list of files, a memory-mapped array, or any other that takes slices.
    """
    budget = thread_count(threads)
    check_destination(path, force)
    plan = plan_build(images, labels, names, attributes, options)
    if plan.options.shards > 1:
        return build_with(lambda jobs: (job.run(budget) for job in jobs), path, plan, force, budget)
    snapshot = UPKEEP.completed(build_snapshot(plan, budget), budget)  # a spill would save no memory
    store.save(snapshot, as_folder(path), budget, force, None)
    return info_of(snapshot)


def build_with(run: Runner, path: Location, plan: Plan, force: bool, threads: int) -> IndexInfo:
    """`build_stored`, with the shards built wherever `run` builds them."""
    folder = as_folder(path).absolute()
    examples = plan.examples
    if type(examples.images) is np.ndarray:
        examples = replace(examples, images=examples.images.view(_Unmapping))
    with writing(folder) as writer:
        store.check_destination(folder, force)
        prepared, jobs = plan.fitting.stream(examples, partial(_prepare, plan, folder, threads), threads)
        shards = []
        with step("Building shards", len(jobs)) as advance:
            for job, shard in zip(jobs, run(jobs), strict=True):
                shards.append(shard)
                job.scratch.unlink()
                advance(1)
        segments = Loader(folder, threads, "lazy").segments(shards, prepared.space)
        snapshot = UPKEEP.completed(finish(plan, prepared, segments, threads), threads)
        writer.commit(write_snapshot(snapshot, folder, threads, reuse=True))
        return info_of(snapshot)


def _prepare(
    plan: Plan, folder: Path, threads: int, pipeline: Pipeline, blocks: Iterator[Array]
) -> tuple[Prepared, list[ShardJob]]:
    holdout = own_holdout(plan.dataset, pipeline, plan.catalog.classes, threads)
    choice, features = Choice(plan.options, None), None
    if plan.learning:  # the metric must be known before any shard's vectors are
        features = _mapped(blocks, len(plan.examples), scratch_file(folder))
        choice = decide(plan, features, holdout, threads)
        blocks = blocks_of(features)
        if choice.metric:
            blocks = map(partial(choice.metric, threads=threads), blocks)
    space, jobs = _spill(plan, choice.options, folder, blocks)
    return Prepared(pipeline, holdout, choice, features if choice.metric else None, space), jobs


def _mapped(blocks: Iterator[Array], count: int, scratch: Path) -> Array:
    """All the blocks as one array on disk. The commit clears its file."""
    with step("Reading references", count) as advance:
        for block in blocks:
            with file_errors("write", scratch), scratch.open("ab") as file:
                file.write(np.ascontiguousarray(block).data)
            advance(len(block))
    with file_errors("read", scratch):
        return np.memmap(scratch, block.dtype, "r").reshape(count, -1).view(_Unmapping)


def _spill(plan: Plan, options: Options, folder: Path, blocks: Iterator[Array]) -> tuple[Space, list[ShardJob]]:
    scratches = [scratch_file(folder) for _ in plan.shards]
    dtype = ""

    def vectors() -> Iterator[Array]:
        nonlocal dtype
        done = 0
        for block in map(np.ascontiguousarray, blocks):
            for ids, scratch in zip(plan.shards, scratches, strict=True):
                if len(own := block[max(0, ids.start - done) : max(0, ids.stop - done)]):
                    with file_errors("write", scratch), scratch.open("ab") as file:
                        file.write(own.data)
            dtype, done = block.dtype.str, done + len(block)
            advance(len(block))
            yield block

    with step("Reading references", len(plan.examples)) as advance:
        space = Space.fit(vectors(), options.metric, options.normalize)
    shared = space.export()
    parts = zip(plan.shards, scratches, strict=True)
    return space, [ShardJob(range(rows.start, rows.stop), scratch, dtype, shared, options) for rows, scratch in parts]
