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

from nearvote.contract import Array, IndexInfo, Queries
from nearvote.features.pipeline import Pipeline, blocks_of
from nearvote.index.building import Plan, Prepared, build_shard, decide, finish, plan_build
from nearvote.index.confidence import own_holdout
from nearvote.index.index import Index
from nearvote.index.learning import Choice
from nearvote.index.options import BuildOptions, Options
from nearvote.index.storage.files import file_errors, scratch_file
from nearvote.index.storage.folder import check_destination, writing
from nearvote.index.storage.layout import StoredShards, save_contents, write_shard
from nearvote.index.storage.manifest import Location, Shard, as_folder, size_of
from nearvote.runtime import step, thread_count
from nearvote.search import Space, Stored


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

    number: int
    ids: range
    scratch: Path
    dtype: str
    space: Stored
    options: Options

    def run(self, threads: int) -> Shard:
        """Build and write the shard. Running it again does no harm."""
        with file_errors("read", self.scratch):
            vectors = np.memmap(self.scratch, self.dtype, "r").reshape(len(self.ids), -1).view(_Unmapping)
        searcher = build_shard(vectors, self.ids, Space.restore(self.space), self.options, threads)
        return write_shard(self.scratch.parent, self.number, searcher, threads)


Runner: TypeAlias = Callable[[list[ShardJob]], Iterable[Shard]]
"""Runs the jobs, and yields their results in order."""


def build_stored(
    path: Location,
    images: Queries,
    labels: Any = None,
    *,
    names: Any = None,
    force: bool = False,
    threads: int | None = None,
    **options: Unpack[BuildOptions],
) -> IndexInfo:
    """Build an index in a folder, holding one shard at a time. It answers as `Index.build`'s would.

    `images` may be a `Dataset`, a list of files, a memory-mapped array, or any other that takes slices.
    """
    budget = thread_count(threads)
    if options.get("shards") in (None, 1):  # a spill would save no memory
        check_destination(path, force)
        index = Index.build(images, labels, names=names, threads=budget, **options)
        index.save(path, force=force)
        return index.info()
    return build_with(
        lambda jobs: (job.run(budget) for job in jobs), path, images, labels, names, force, budget, options
    )


def build_with(
    run: Runner,
    path: Location,
    images: Queries,
    labels: Any,
    names: Any,
    force: bool,
    threads: int,
    options: Mapping[str, Any],
) -> IndexInfo:
    """`build_stored`, with the shards built wherever `run` builds them."""
    folder = as_folder(path).absolute()
    check_destination(folder, force)
    plan = plan_build(images, labels, names, options)
    examples = plan.examples
    if type(examples.images) is np.ndarray:
        examples = replace(examples, images=examples.images.view(_Unmapping))
    with writing(folder) as writer:
        check_destination(folder, force)
        prepared, jobs = plan.fitting.stream(examples, partial(_prepare, plan, folder, threads), threads)
        shards = []
        with step("Building shards", len(jobs)) as advance:
            for job, shard in zip(jobs, run(jobs), strict=True):
                shards.append(shard)
                job.scratch.unlink()
                advance(1)
        contents = finish(plan, prepared, StoredShards(folder, shards, prepared.space, threads), threads)
        return contents.info(size_of(save_contents(contents, writer, threads)))


def _prepare(
    plan: Plan, folder: Path, threads: int, pipeline: Pipeline, blocks: Iterator[Array]
) -> tuple[Prepared, list[ShardJob]]:
    holdout = own_holdout(plan.dataset, pipeline, plan.catalog.classes, threads)
    choice, learned = Choice(plan.options, None), None
    if plan.learning:  # the metric must be known before any shard's vectors are
        features = _mapped(blocks, plan.catalog.count, scratch_file(folder))
        choice, learned = decide(plan, features, holdout, threads)
        blocks = blocks_of(features)
        if learned:
            blocks = map(partial(learned.metric, threads=threads), blocks)
    space, jobs = _spill(plan, choice.options, folder, blocks)
    return Prepared(pipeline, holdout, choice, learned, space), jobs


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

    with step("Reading references", plan.catalog.count) as advance:
        space = Space.fit(vectors(), options.metric, options.normalize)
    shared = space.export()
    parts = enumerate(zip(plan.shards, scratches, strict=True))
    return space, [ShardJob(number, ids, scratch, dtype, shared, options) for number, (ids, scratch) in parts]
