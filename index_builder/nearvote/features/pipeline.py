"""The one way from any image to its vector, which references and queries both take.

    source -> blocks of pixels in the index's shape -> check of their scale -> extractor

`fitting` makes a pipeline from the references.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from nearvote.contract import Array, Form, InvalidInputError, Queries, as_batch, as_rows
from nearvote.datasets import Dataset
from nearvote.features.catalog import restore_extractor
from nearvote.features.extractor import Extractor
from nearvote.features.scale import Scale
from nearvote.images import BLOCK_VALUES, Pictures, Recipe, collect, conform


@dataclass(frozen=True)
class Pipeline:
    """The references' form and scale, and the features taken from them."""

    form: Form
    scale: Scale | None  # None for plain vectors, which are never judged
    extractor: Extractor
    window: tuple[float, float] | None = None  # of deep pictures: the part of 0 to 255 that the references use
    choices: Mapping[str, Any] = field(default_factory=dict)  # the options that read the references' source
    adaptive: bool = True  # see `Recipe`; an index stored by 0.1.0 is not, so that it keeps its answers

    @cached_property
    def keeps_pixels(self) -> bool:
        """Whether the vectors are the images' own values."""
        return self.extractor.name == "pixels"

    @cached_property
    def recipe(self) -> Recipe | None:
        """How pictures are decoded for this index. None if it holds vectors, or images with an alpha channel."""
        recipe = Recipe.of(self.form.shape)
        return recipe and replace(recipe, deep=self.window is not None, adaptive=self.adaptive)

    def vectors(self, queries: Queries, threads: int) -> Array:
        """Check one image or a batch, and return their (n, d) vectors."""
        if type(queries) is np.ndarray and (queries.shape, queries.dtype) in self._vectors_already:
            return queries.reshape(1, -1)
        source = self.source(queries)
        if self.keeps_pixels and isinstance(source, np.ndarray) and not self._differs(source):
            if len(source) == 1 and self._is_only_viewed(queries, source):
                self._vectors_already.add((np.asarray(queries).shape, source.dtype))
            return self._checked(source).reshape(len(source), self._values)
        if not len(source):
            return self.blank(threads)[:0]
        return collect(self.stream(source, threads), len(source))

    def source(self, queries: Queries) -> Array | Pictures:
        """The images as a batch, without decoding any."""
        if isinstance(queries, Dataset) and isinstance(queries.current, Pictures):
            queries = queries.current
        if isinstance(queries, Pictures):
            return queries
        batch = as_batch(queries, self.form)
        return Pictures.of(batch) if isinstance(batch, list) else as_rows(batch, self.form)

    def stream(self, source: Array | Pictures, threads: int) -> Iterator[Array]:
        """The vectors of a `source`, a block at a time."""
        blocks = self._decoded(source, threads) if isinstance(source, Pictures) else blocks_of(source)
        return self.through(blocks, threads)

    def through(self, blocks: Iterable[Array], threads: int, *, check: bool = True) -> Iterator[Array]:
        """The vectors of consecutive blocks of images. An error names its row among them all."""
        done = 0
        for block in blocks:
            try:
                images = conform(block, self.recipe, threads=threads) if self._differs(block) and self.recipe else block
                yield self._extract(self._checked(images) if check else images, threads)
            except InvalidInputError as error:
                raise error.within(done) from None
            done += len(block)

    def blank(self, threads: int) -> Array:
        """The vector of a black image, (1, d)."""
        return self._extract(np.zeros((1, *self.form.shape), np.uint8), threads)

    def export(self) -> dict[str, Any]:
        """JSON for the manifest."""
        return self.form._asdict() | {
            "scale": self.scale and asdict(self.scale),
            "features": self.extractor.settings(),
            "window": self.window,
            "choices": dict(self.choices),
            "adaptive": self.adaptive,
        }

    @classmethod
    def restore(cls, settings: Mapping[str, Any], folder: Path | None = None) -> Self:
        """The reverse of `export`. Format 1 lacks some of the keys."""
        shape, given_shape, columns = (tuple(settings.get(key, ())) for key in ("shape", "given_shape", "columns"))
        window = settings.get("window")
        return cls(
            Form(shape, given_shape, columns, settings.get("resizes", False)),
            settings["scale"] and Scale(**settings["scale"]),
            restore_extractor(settings["features"], folder),
            window and (window[0], window[1]),
            settings.get("choices", {}),
            settings.get("adaptive", False),
        )

    @cached_property
    def _values(self) -> int:
        return math.prod(self.form.shape)

    @cached_property
    def _vectors_already(self) -> set[tuple[object, ...]]:
        """The shapes and types of single queries that have proved to need no check and no conversion."""
        return set()

    def _is_only_viewed(self, queries: Queries, source: Array) -> bool:
        if (self.scale and not self.scale.takes_any(source.dtype)) or type(queries) is not np.ndarray:
            return False
        return queries.dtype == source.dtype and queries.flags.c_contiguous and source.flags.c_contiguous

    def _differs(self, images: Array) -> bool:
        return images.shape[1:] != self.form.shape or self.window is not None

    def _checked(self, images: Array) -> Array:
        if self.scale and len(images):
            self.scale.check(images.reshape(len(images), -1))
        return images

    def _decoded(self, pictures: Pictures, threads: int) -> Iterator[Array]:
        if not self.recipe or not self.scale:
            raise InvalidInputError(f"This index takes arrays of shape {self.form.shape}, not pictures or text.")
        if self.scale.white is None:
            raise InvalidInputError(
                f"Pictures can't be put on the scale of the references, which have {self.scale}. "
                "Send arrays that are prepared as the references were."
            )
        dtype = np.result_type(self.scale.dtype, np.float16)
        for images in pictures.blocks(self.recipe, threads):
            # The same division that the user made, so that a reference's own file finds it at distance 0.
            yield images if self.scale.white == 255 else np.divide(images, 255, dtype=dtype)

    def _extract(self, images: Array, threads: int) -> Array:
        if self.scale and not self.keeps_pixels:
            if self.scale.white is None:
                raise InvalidInputError(
                    f"features={self.extractor.name!r} needs pixels of 0-255 or 0-1; these have {self.scale}."
                )
            if self.window:  # extractors work on bytes, so what the references use is spread over all of them
                low, high = self.window
                images = np.rint(np.clip((images - low) * (255 / (high - low)), 0, 255)).astype(np.uint8)
            elif self.scale.white == 1:
                images = np.multiply(images, 255, dtype=np.float32)
        return self.extractor(images, threads)


def blocks_of(images: Any, values: int | None = None) -> Iterator[Array]:
    """Consecutive slices, of about so many values, of anything that has a `shape`."""
    count, size = images.shape[0], max(1, (values or BLOCK_VALUES) // max(1, math.prod(images.shape[1:])))
    return (np.asarray(as_batch(images[start : min(start + size, count)])) for start in range(0, count, size))
