"""Making a pipeline from the references, in the same pass that takes their vectors."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, TypeAlias, TypeVar

import numpy as np

from nearvote.contract import Array, Form, InvalidInputError, Queries, as_batch, columns_of, in_order
from nearvote.datasets import Dataset
from nearvote.features.extractor import Extractor
from nearvote.features.pipeline import Pipeline, blocks_of
from nearvote.features.scale import Scale
from nearvote.images import Decoded, Pictures, Recipe, Size, channels_last, collect, recipe_for_array

Result = TypeVar("Result")
Consumer: TypeAlias = Callable[[Pipeline, Iterator[Array]], Result]
"""Takes the pipeline and all the blocks of the references' vectors. It may be called again, to start afresh."""

_PHOTO_PIXELS = 64 * 64
_HOT_PIXELS = 0.001  # of a deep picture: so many may be stuck at an extreme without deciding the window


@dataclass(frozen=True, eq=False)
class Examples:
    """The images that an index is built from, not yet decoded: pictures, or any array that takes slices."""

    images: Any
    columns: tuple[str, ...]
    dataset: Dataset | None
    are_pictures: bool  # as the caller gave them, whether or not they have been decoded since

    @classmethod
    def of(cls, images: Queries) -> Self:
        """Take a data set, pictures, a data frame, or an array that may be larger than memory."""
        if isinstance(images, Dataset):
            given = cls.of(images.current)
            return cls(given.images, images.columns, images, isinstance(images.content, Pictures))
        columns = columns_of(images)
        is_chunked = not columns and not isinstance(images, np.ndarray) and len(getattr(images, "shape", ())) > 1
        if not (is_chunked or isinstance(images, Pictures | Decoded)):
            batch = as_batch(images)
            images = Pictures.of(batch) if isinstance(batch, list) else batch
        return cls(images, columns, None, isinstance(images, Pictures))

    def __len__(self) -> int:
        return len(self.images) if isinstance(self.images, Pictures) else math.prod(self.images.shape[:1] or [0])

    @property
    def pictures(self) -> Pictures | None:
        """The pictures, if the images are such or were decoded from such."""
        if isinstance(self.images, Decoded) and (origin := self.images.origin):
            return origin.pictures
        return self.images if isinstance(self.images, Pictures) else None

    def part(self, rows: slice) -> Pictures | Array:
        """Some of the images, as pictures where there are any."""
        pictures = self.pictures
        return np.asarray(as_batch(self.images[rows])) if pictures is None else pictures[rows]

    def are_photographs(self) -> bool:
        """Whether they are pictures, mostly larger than 64x64, for which no size or greyness was asked."""
        pictures = self.pictures if self.are_pictures else None
        if not pictures or replace(pictures.sizing, default_size=None) != type(pictures.sizing)():
            return False
        shapes = pictures.sample_shapes()
        return 2 * sum(count for shape, count in shapes.items() if shape[0] * shape[1] > _PHOTO_PIXELS) > shapes.total()


@dataclass(frozen=True)
class Fitting:
    """What a build asks of its pipeline."""

    extractor: Extractor
    size: Size | None = None
    grayscale: bool = False
    columns: Sequence[str] = ()
    is_start: bool = False  # of an index that was made empty: these few pictures need not be like those to come

    def vectors(self, examples: Examples, threads: int) -> tuple[Pipeline, Array]:
        """The pipeline, and all the references' vectors as one (n, d) array."""
        count, images = len(examples), examples.images

        def gather(pipeline: Pipeline, blocks: Iterator[Array]) -> tuple[Pipeline, Array]:
            form = pipeline.form
            is_ready = type(images) is np.ndarray and images.shape[1:] == form.shape and pipeline.keeps_pixels
            if is_ready and examples.columns in ((), form.columns):
                return pipeline, images.reshape(count, -1)  # they are their own vectors, and need no copy
            return pipeline, collect(blocks, count)

        return self.stream(examples, gather, threads)

    def stream(self, examples: Examples, consume: Consumer[Result], threads: int) -> Result:
        """Hand `consume` the pipeline and the references' vectors, holding one block of pixels at a time."""

        def run(pipeline: Pipeline, blocks: Iterable[Array]) -> Result:
            columns = tuple(self.columns) or examples.columns
            if len(columns) not in (0, width := math.prod(pipeline.form.given_shape)):
                raise InvalidInputError(f"There are {len(columns):,} columns for references of {width:,} values.")
            choices = examples.dataset.choices if examples.dataset else {}
            pipeline = replace(pipeline, form=pipeline.form._replace(columns=columns), choices=choices)
            return consume(pipeline, pipeline.through(blocks, threads, check=False))

        if pictures := examples.pictures:
            return self._from_pictures(pictures, examples.images, run, threads)
        return run(self._for_arrays(examples), self._blocks(examples))

    def _blocks(self, examples: Examples, values: int | None = None) -> Iterator[Array]:
        for block in blocks_of(examples.images, values):
            is_named = block.ndim == 2 and set(self.columns) == set(examples.columns)
            yield in_order(block, examples.columns, self.columns) if is_named else channels_last(block)

    def _for_arrays(self, examples: Examples) -> Pipeline:
        if 0 in examples.images.shape:
            raise InvalidInputError(
                f"There is nothing to index: the references have the shape {examples.images.shape}."
            )
        first = next(self._blocks(examples, 1))
        shape = given = first.shape[1:]
        is_resized = self.size is not None or self.grayscale
        if len(given) == 1:
            if is_resized:
                raise InvalidInputError(
                    f"size and grayscale are for images; these are vectors of shape {given}. Give their --shape."
                )
            return Pipeline(Form(shape, given), None, self.extractor)
        if is_resized:
            shape = recipe_for_array(given, self.size, self.grayscale).shape
        rows = (block.reshape(len(block), -1) for block in self._blocks(examples))
        return Pipeline(Form(shape, given), Scale.fit(rows, first.dtype), self.extractor)

    def _from_pictures(
        self, pictures: Pictures, images: object, run: Callable[[Pipeline, Iterable[Array]], Result], threads: int
    ) -> Result:
        asked, preferred = pictures.sizing, self.extractor.preferred_size
        sizing = replace(
            asked,
            size=asked.size if self.size is None else self.size,
            grayscale=self.grayscale or asked.grayscale,
            default_size=asked.default_size or preferred,
            recipe=asked.recipe if self.size is None and not self.grayscale else None,
        )
        if self.is_start and preferred is not None and sizing.recipe is None:
            # One grey or small picture must not cost all later ones what the encoder could see in them.
            size = sizing.size or preferred
            sizing = replace(sizing, recipe=recipe_for_array((1, 1, 3), size, sizing.grayscale))
        pictures = replace(pictures, sizing=sizing)

        def work(recipe: Recipe, blocks: Iterator[Array]) -> Result:
            form, window = Form(recipe.shape, recipe.shape, resizes=True), None
            if recipe.deep:
                window = _window(pictures.blocks(recipe, threads))
            scale = Scale(faintest=0, whole=False, dtype="float32") if recipe.deep else Scale()
            return run(Pipeline(form, scale, self.extractor, window, adaptive=recipe.adaptive), _noting(blocks, flat))

        flat: set[bytes] = set()
        origin = images.origin if isinstance(images, Decoded) else None
        if origin and sizing.choose(origin.shapes) == origin.recipe:
            result = work(origin.recipe, blocks_of(np.asarray(images)))
        else:
            result = pictures.with_recipe(work, threads, is_costly=preferred is not None)[0]
        if len(flat) == 1 and b"" not in flat:
            raise InvalidInputError(
                f"All {len(pictures):,} pictures decode to one flat value, so nothing could tell them apart. "
                "Check that they hold what a viewer shows, and that size leaves them any detail."
            )
        return result


def _noting(blocks: Iterable[Array], flat: set[bytes]) -> Iterator[Array]:
    """Pass the blocks on, and note in `flat` the one colour of each, or b"" once a block has several."""
    flat.clear()
    for block in blocks:
        if b"" not in flat:
            flat.add(block[0, 0, 0].tobytes() if (block == block[0, 0, 0]).all() else b"")
        yield block


def _window(blocks: Iterable[Array]) -> tuple[float, float]:
    """The range that deep pictures use, but for stray pixels. Where nothing else differs, those count too."""
    lows, highs = np.full(2, np.inf), np.full(2, -np.inf)
    for block in blocks:
        ends = np.quantile(block.reshape(len(block), -1), [_HOT_PIXELS, 0, 1 - _HOT_PIXELS, 1], axis=1)
        lows, highs = np.minimum(lows, ends[:2].min(axis=1)), np.maximum(highs, ends[2:].max(axis=1))
    return next(((low, high) for low, high in zip(lows.tolist(), highs.tolist(), strict=True) if low < high), (0, 255))
