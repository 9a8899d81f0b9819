"""The one way from a caller's images to vectors, which references and queries both take."""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import chain
from typing import Any, Self

import numpy as np

from nearvote.contract import Array, Batch, InvalidInputError, Queries, as_batch
from nearvote.features import Extractor, restore_extractor
from nearvote.images import Recipe, Size, channels_last, conform, decode, decode_collection, recipe_for_array
from nearvote.index.scale import Scale
from nearvote.search import space

_CHUNK_VALUES = 1 << 22


@dataclass(frozen=True)
class Intake:
    """The references' shape and scale, and the features taken from them."""

    shape: tuple[int, ...]  # of one reference: (d,), (height, width) or (height, width, channels)
    given_shape: tuple[int, ...]  # as the references came, before `size` and `grayscale`; queries may have either
    scale: Scale | None  # None for plain vectors, which are never judged
    extractor: Extractor
    columns: tuple[str, ...] = ()  # the names of the coordinates, by which a later table is read

    @classmethod
    def fit(cls, blocks: Iterator[Array], extractor: Extractor, size: Size | None, grayscale: bool) -> Self:
        """Look over the references, which come as consecutive arrays. Of 8-bit ones, only the first is taken."""
        first = next(blocks)
        if first.size == 0:
            raise InvalidInputError(f"There is nothing to index: the references have the shape {first.shape}.")
        shape = given = channels_last(first).shape[1:]
        if len(given) == 1:
            if size is not None or grayscale:
                raise InvalidInputError(f"size and grayscale are for images; these are vectors of shape {given}.")
            return cls(shape, given, None, extractor)
        if size is not None or grayscale:
            shape = recipe_for_array(given, size, grayscale).shape
        rows = (_rows(block[part]) for block in chain([first], blocks) for part in chunks(len(block), given))
        return cls(shape, given, Scale.fit(rows, first.dtype), extractor)

    @classmethod
    def for_pictures(cls, recipe: Recipe, extractor: Extractor) -> Self:
        """For references that are decoded by this recipe."""
        return cls(recipe.shape, recipe.shape, Scale(), extractor)

    def with_columns(self, columns: tuple[str, ...]) -> Self:
        """This intake, with a name for each value of a reference."""
        if len(columns) not in (0, width := math.prod(self.given_shape)):
            raise InvalidInputError(f"There are {len(columns):,} columns for references of {width:,} values.")
        return replace(self, columns=columns)

    @cached_property
    def keeps_pixels(self) -> bool:
        """Whether the vectors are the images' own values."""
        return self.extractor.name == "pixels"

    @property
    def recipe(self) -> Recipe | None:
        """How pictures are decoded for this index. None if it holds vectors, or images with an alpha channel."""
        return Recipe.of(self.shape)

    @cached_property
    def _ready_shape(self) -> tuple[int, ...] | None:
        """The shape in which queries are their own vectors, but for flattening."""
        return self.shape if self.keeps_pixels and self.shape != self._planar(self.shape) else None

    def prepare(self, queries: Queries, threads: int) -> Array:
        """Check a batch of queries, and return their (n, d) vectors."""
        if type(queries) is np.ndarray and queries.dtype.kind in "uif":  # the usual case, in a microsecond
            shape = queries.shape
            count = 1 if shape == self._ready_shape else shape[0] if shape[1:] == self._ready_shape else 0
            if count:
                vectors = queries.reshape(count, -1)
                self._check_scale(vectors, 0)
                return vectors
        return self.extract(self.checked(queries, threads), threads)

    def checked(self, queries: Queries, threads: int) -> Array:
        """Bring queries to (n, *shape), once their shape and scale have proved to be the references'."""
        batch = as_batch(queries)
        if isinstance(batch, list):
            return self._decode(batch, threads)
        images = self._arrange(batch)
        for part in chunks(len(images), images.shape[1:]):
            self._check_scale(_rows(images[part]), part.start)
        return self._conform(images, threads)

    def references(self, batch: Batch, threads: int) -> Array:
        """The vectors of the references that this was fitted to, or of a slice of them."""
        if isinstance(batch, list):
            return self.extract(self._decode(batch, threads), threads)
        images = batch if batch.shape[1:] == self.shape else channels_last(batch)
        return self.extract(self._conform(images, threads), threads)

    def extract(self, images: Array, threads: int) -> Array:
        """The features of (n, *shape) images."""
        if self.scale and not self.keeps_pixels:
            if self.scale.white is None:
                raise InvalidInputError(
                    f"features={self.extractor.name!r} needs pixels of 0-255 or 0-1; these have {self.scale}."
                )
            if self.scale.white == 1:
                images = np.multiply(images, 255, dtype=np.float32)
        return self.extractor(images, threads)

    def export(self) -> dict[str, Any]:
        """JSON for the manifest."""
        scale = self.scale and asdict(self.scale)
        return {
            "shape": self.shape,
            "given_shape": self.given_shape,
            "scale": scale,
            "features": self.extractor.settings(),
        } | ({"columns": self.columns} if self.columns else {})

    @classmethod
    def restore(cls, settings: dict[str, Any]) -> Self:
        """The reverse of `export`."""
        scale = settings["scale"] and Scale(**settings["scale"])
        shape, given_shape, columns = (tuple(settings.get(key, ())) for key in ("shape", "given_shape", "columns"))
        return cls(shape, given_shape, scale, restore_extractor(settings["features"]), columns)

    def _check_scale(self, rows: Array, first_row: int) -> None:
        if self.scale and not (rows.dtype.char == "B" and self.scale.dtype == "uint8"):
            self.scale.check(rows, first_row)

    def _decode(self, pictures: list[Any], threads: int) -> Array:
        if not self.recipe or not self.scale:
            raise InvalidInputError(f"This index takes arrays of shape {self.shape}, not pictures or text.")
        if self.scale.white is None:
            raise InvalidInputError(
                f"Pictures can't be put on the scale of the references, which have {self.scale}. "
                "Send arrays that are prepared as the references were."
            )
        images = decode(pictures, self.recipe, threads=threads)
        if self.scale.white == 255:
            return images
        # The same division that the user made, so that a reference's own file finds it at distance 0.
        return np.asarray(np.divide(images, 255, dtype=np.result_type(self.scale.dtype, np.float16)))

    def _conform(self, images: Array, threads: int) -> Array:
        if images.shape[1:] == self.shape or not self.recipe:
            return images
        return conform(images, self.recipe, threads=threads)

    def _arrange(self, array: Array) -> Array:
        """View one query or a batch as (n, *shape) or (n, *given_shape)."""
        if array.shape == (0,):
            return array.reshape(0, *self.shape)
        for shape in (self.shape, self.given_shape):
            planar = self._planar(shape)
            if shape == planar and array.shape[-3:] == shape:
                raise InvalidInputError(f"The shape {array.shape} is ambiguous: its channels could be first or last.")
            # Grey images may carry a channel axis, or come flattened. Flattened colour has two orders in common use.
            forms = [shape, (*shape, 1), (1, *shape), (math.prod(shape),)] if len(shape) == 2 else [shape]
            if array.shape in forms or array.shape[1:] in forms:
                return array.reshape(-1, *shape)
            if planar and planar in (array.shape, array.shape[1:]):
                return np.moveaxis(array.reshape(-1, *planar), 1, 3)
        raise InvalidInputError(self._wrong_shape(array.shape))

    @staticmethod
    def _planar(shape: tuple[int, ...]) -> tuple[int, ...] | None:
        """A colour image's shape with its channels first."""
        return (shape[2], *shape[:2]) if len(shape) == 3 else None

    def _wrong_shape(self, got: tuple[int, ...]) -> str:
        batch = f"(n, {', '.join(map(str, self.shape))})"
        if self.scale is None:
            return f"The index holds vectors, and takes the shape {self.shape} or {batch}; got {got}."
        if len(self.shape) == 3 and len(got) <= 2 and got[-1:] == (math.prod(self.shape),):
            remedy = "Reshape them: flattened colour images could be in either of two orders."
        else:
            remedy = "Arrays are not resized; files and Pillow images are."
        return f"The index takes images of shape {self.shape} or {batch}; got {got}. {remedy}"


def ingest(
    images: Queries, extractor: Extractor, size: Size | None, grayscale: bool, threads: int
) -> tuple[Intake, Array]:
    """Fit an intake to references that fit in memory, and return it with their (n, d) vectors."""
    batch = as_batch(images)
    if not isinstance(batch, list):
        intake = Intake.fit(iter([batch]), extractor, size, grayscale)
        return intake, intake.references(batch, threads)
    decoded = decode_collection(
        lambda: [batch],
        len(batch),
        size=size,
        grayscale=grayscale,
        default_size=extractor.preferred_size,
        threads=threads,
    )
    intake = Intake.for_pictures(decoded.recipe, extractor)
    # Decoding again raises the error that names the unreadable pictures.
    return intake, intake.references(batch if decoded.failures else decoded.images, threads)


def chunks(count: int, shape: tuple[int, ...]) -> Iterator[slice]:
    """Slices of `count` images of this shape, each of a few megabytes."""
    return space.chunks(count, math.prod(shape), _CHUNK_VALUES)


def _rows(images: Array) -> Array:
    return images.reshape(len(images), -1)
