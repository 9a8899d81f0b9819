"""Pictures that stay where they lie until their pixels are wanted, and are then decoded a block at a time."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, Self, TypeAlias, TypeVar

import numpy as np

from nearvote.contract import Array, InvalidInputError, Picture, check_memory
from nearvote.contract.pictures import path_of
from nearvote.images.decoding import allocate, decode_into, read_shapes, unreadable
from nearvote.images.recipe import Recipe, Shape, Sizing
from nearvote.runtime import step

Chunks: TypeAlias = Callable[[], Iterable[Sequence[Picture]]]
"""Yields pictures in order, as many at a time as are comfortable in memory."""

Result = TypeVar("Result")

BLOCK_VALUES = 1 << 24
_SAMPLE = 32
_SHUFFLED_ROWS = 1024  # fetched at a time

_log = logging.getLogger("nearvote")


@dataclass(frozen=True, eq=False)
class Pictures:
    """Some rows of a source of pictures."""

    fetch: Callable[[Array], Chunks]  # takes the source's row numbers, in rising order
    rows: Array
    name: Callable[[int], str | None]  # of a row of the source, for messages
    sizing: Sizing = field(default_factory=Sizing)
    remedy: str = ""  # for unreadable pictures

    @classmethod
    def of(cls, pictures: Sequence[Picture]) -> Self:
        """The pictures in a list."""
        return cls(
            lambda rows: lambda: [[pictures[row] for row in rows.tolist()]],
            np.arange(len(pictures)),
            lambda row: path_of(pictures[row]),
        )

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: Any) -> Self:
        return replace(self, rows=np.atleast_1d(self.rows[rows]))

    def __iter__(self) -> Iterator[Picture]:
        return chain.from_iterable(self._chunks())

    def sample_shapes(self) -> Counter[Shape]:
        """The shapes of a few pictures, spread over the first chunk: that is all of them, if they are files."""
        first = next(self._chunks(), [])
        return read_shapes(first[:: len(first) // _SAMPLE + 1])

    def with_recipe(
        self, work: Callable[[Recipe, Iterator[Array]], Result], threads: int | None, *, is_costly: bool = False
    ) -> tuple[Result, Counter[Shape]]:
        """Call `work` with the recipe that suits the pictures and with their blocks. Also returns their shapes.

        Reading every header first would cost more than decoding small pictures does. So unless the work `is_costly`,
        a sample proposes the recipe, and for the rare collection that proves it wrong the work is done again.
        """
        recipe = self.sizing.choose(read_shapes(self) if is_costly else self.sample_shapes())
        while True:
            shapes: Counter[Shape] = Counter()
            result = work(recipe, self.blocks(recipe, threads, shapes))
            if (settled := self.sizing.choose(shapes)) == recipe:
                break
            recipe = settled
        sizes = {shape[:2] for shape in shapes}
        if sizes - {recipe.shape[:2]} and self.sizing == Sizing():
            came = f"{len(sizes):,} sizes" if len(sizes) > 1 else "{}x{}".format(*min(sizes))
            _log.info("Resized pictures of %s to %s. --size chooses another size.", came, recipe)
        return result, shapes

    def blocks(self, recipe: Recipe, threads: int | None, shapes: Counter[Shape] | None = None) -> Iterator[Array]:
        """The decoded images, counted in `shapes`. After an unreadable one it only looks for more, and then raises."""
        failures: dict[int, InvalidInputError] = {}
        for images, found, failed in self._decoded(recipe, threads):
            failures |= failed
            if shapes is not None:
                shapes.update(found)
            if not failures:
                yield images
        if failures:
            raise self.error(failures)

    def failures(self, threads: int | None) -> dict[int, InvalidInputError]:
        """The error of each picture that can't be decoded, by its place here."""
        return {row: why for *_, failed in self._decoded(Recipe(1, 1, 1), threads) for row, why in failed.items()}

    def error(self, failures: dict[int, InvalidInputError]) -> InvalidInputError:
        """One error that names these failures."""
        return unreadable(failures, lambda row: self.name(int(self.rows[row])), self.remedy)

    def _decoded(
        self, recipe: Recipe, threads: int | None
    ) -> Iterator[tuple[Array, Counter[Shape], dict[int, InvalidInputError]]]:
        size, done = max(1, BLOCK_VALUES // math.prod(recipe.shape)), 0
        with step("Reading pictures", len(self)) as advance:
            for chunk in self._chunks():
                for start in range(0, len(chunk), size):
                    pictures = chunk[start : start + size]
                    images = allocate(len(pictures), recipe)
                    shapes, failed = decode_into(images, pictures, recipe, threads)
                    yield images, shapes, {done + row: why for row, why in failed.items()}
                    done += len(images)
                    advance(len(images))

    def _chunks(self) -> Iterator[Sequence[Picture]]:
        if (self.rows[1:] > self.rows[:-1]).all():
            yield from self.fetch(self.rows)() if len(self) else ()
            return
        for start in range(0, len(self), _SHUFFLED_ROWS):
            rising, places = np.unique(self.rows[start : start + _SHUFFLED_ROWS], return_inverse=True)
            fetched = list(chain.from_iterable(self.fetch(rising)()))
            yield [fetched[place] for place in places.tolist()]


def collect(blocks: Iterable[Array], count: int) -> Array:
    """Consecutive blocks of `count` rows in all, as one array. It never holds them twice."""
    whole, done = np.empty(0), 0
    for block in blocks:
        if len(block) == count:
            whole = block
        else:
            if not done:
                check_memory(
                    count * block[:1].nbytes, f"{count:,} images", "Pass a limit or a smaller size, or shards."
                )
                whole = np.empty((count, *block.shape[1:]), block.dtype)
            whole[done : done + len(block)] = block
        done += len(block)
    return whole
