"""Building straight into a folder, for references that no process could hold.

One pass reads the source a block at a time, fits the normalisation, and spills each shard's vectors to a scratch file
in the index's folder. Each shard is then a job that needs nothing but that folder, so it can run anywhere.
"""

import math
import mmap
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias, Unpack

import numpy as np

from nearvote.contract import Array, Batch, IndexInfo, Queries, as_batch
from nearvote.images import choose_recipe
from nearvote.index.building import Plan, build_shard, count_of, finish, plan_build
from nearvote.index.index import Index
from nearvote.index.intake import Intake
from nearvote.index.options import BuildOptions, Options
from nearvote.index.storage.files import file_errors, scratch_file
from nearvote.index.storage.folder import check_destination, writing
from nearvote.index.storage.layout import StoredShards, save_contents, write_shard
from nearvote.index.storage.manifest import Location, Shard, as_folder, size_of
from nearvote.runtime import step, thread_count
from nearvote.search import Space, Stored

_BLOCK_VALUES = 1 << 24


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
    labels: Any,
    *,
    names: Any = None,
    force: bool = False,
    threads: int | None = None,
    **options: Unpack[BuildOptions],
) -> IndexInfo:
    """Build an index in a folder, holding one shard at a time. It answers as `Index.build`'s would.

    `images` may be memory-mapped, a list of files, or any chunked array that has a `shape` and takes slices.
    """
    budget = thread_count(threads)
    if options.get("shards") in (None, 1) and isinstance(images, np.ndarray):  # a spill would save no memory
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
    if isinstance(images, np.ndarray) or len(getattr(images, "shape", ())) < 2:
        images = as_batch(images)
    if isinstance(images, np.ndarray):
        images = images.view(_Unmapping)
    plan = plan_build(count_of(images), labels, names, options)
    intake = _fit(images, plan)
    with writing(folder) as writer:
        check_destination(folder, force)
        space, jobs = _spill(images, plan, intake, folder, threads)
        shards = []
        with step("Building shards", len(jobs)) as advance:
            for job, shard in zip(jobs, run(jobs), strict=True):
                shards.append(shard)
                job.scratch.unlink()
                advance(1)
        contents = finish(plan, intake, space, StoredShards(folder, shards, space, threads), threads)
        return contents.info(size_of(save_contents(contents, writer, threads)))


def _fit(images: Any, plan: Plan) -> Intake:
    extractor, size, grayscale = plan.extractor, plan.options.size, plan.options.grayscale
    if isinstance(images, list):
        recipe = choose_recipe(images, size=size, grayscale=grayscale, default_size=extractor.preferred_size)
        return Intake.for_pictures(recipe, extractor)
    blocks = _blocks(images, range(plan.catalog.count), images.shape[1:])
    return Intake.fit(map(np.asarray, blocks), extractor, size, grayscale)


def _spill(images: Any, plan: Plan, intake: Intake, folder: Path, threads: int) -> tuple[Space, list[ShardJob]]:
    scratches = [scratch_file(folder) for _ in plan.shards]
    dtype = ""

    def vectors() -> Iterator[Array]:
        nonlocal dtype
        for ids, scratch in zip(plan.shards, scratches, strict=True):
            for batch in _blocks(images, ids, intake.given_shape):
                block = np.ascontiguousarray(intake.references(batch, threads))
                with file_errors("write", scratch), scratch.open("ab") as file:
                    file.write(block.data)
                dtype = block.dtype.str
                advance(len(block))
                yield block

    with step("Reading references", plan.catalog.count) as advance:
        space = Space.fit(vectors(), plan.options.metric, plan.options.normalize)
    shared = space.export()
    parts = enumerate(zip(plan.shards, scratches, strict=True))
    return space, [ShardJob(number, ids, scratch, dtype, shared, plan.options) for number, (ids, scratch) in parts]


def _blocks(images: Any, ids: range, shape: tuple[int, ...]) -> Iterator[Batch]:
    rows = max(1, _BLOCK_VALUES // max(1, math.prod(shape)))
    for start in ids[::rows]:
        yield as_batch(images[start : min(start + rows, ids.stop)])
