"""An array of decoded pictures that remembers where they came from.

`Dataset.images` has to pick a size before anyone knows what the pixels are for. An index that wants another size goes
back to the pictures, rather than blow up thumbnails.
"""

from collections import Counter
from typing import Any, NamedTuple

import numpy as np
import xxhash

from nearvote.contract import Array, Batch, Form
from nearvote.images.collection import Pictures, collect
from nearvote.images.recipe import Recipe, Shape


class Origin(NamedTuple):
    """The pictures behind an array, and how they were decoded."""

    pictures: Pictures
    recipe: Recipe
    shapes: Counter[Shape]  # of the whole collection
    digests: Array  # of each image, since a caller may write to the array


class Decoded(np.ndarray[Any, Any]):
    """A choice of rows keeps its origin. Whatever else is made from it, or written to it, is just an array."""

    _origin: Origin | None = None

    @staticmethod
    def of(pictures: Pictures, threads: int | None) -> "Decoded":
        """Decode all the pictures, by the recipe that suits them."""
        images, shapes = pictures.with_recipe(lambda _, blocks: collect(blocks, len(pictures)), threads)
        recipe = pictures.sizing.choose(shapes)
        decoded = images.reshape(-1, *recipe.shape).view(Decoded)
        decoded._origin = Origin(pictures, recipe, shapes, _digests(images, len(pictures)))
        return decoded

    @property
    def origin(self) -> Origin | None:
        """Where the images came from, if they are still as they were decoded."""
        origin = self._origin
        return origin if origin and np.array_equal(_digests(self, len(origin.digests)), origin.digests) else None

    @property
    def needs_form(self) -> bool:
        """Whether the pictures hold more than these pixels do."""
        held = self._origin
        return held is not None and (
            held.recipe.deep or {shape[:2] for shape in held.shapes} != {held.recipe.shape[:2]}
        )

    def batch_for(self, form: Form | None) -> Batch:
        """The pixels if they are what the index would decode, and else the pictures."""
        held = self._origin
        if form and held and (held.recipe.deep or held.recipe.shape != form.shape) and self.needs_form and self.origin:
            return list(held.pictures)
        return np.asarray(self)

    def __getitem__(self, key: Any) -> Any:
        result, origin = np.asarray(self)[key], self._origin
        is_batch = origin and self.ndim > len(origin.recipe.shape)
        if origin and is_batch and not isinstance(key, tuple) and key is not None and np.ndim(key) < 2:
            result = result.view(Decoded)
            result._origin = origin._replace(pictures=origin.pictures[key], digests=np.atleast_1d(origin.digests[key]))
        return result

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False, /) -> Any:
        return array[()] if return_scalar else np.asarray(array)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return np.asarray(self).__reduce_ex__(protocol)


def _digests(images: Array, count: int) -> Array:
    rows: Any = np.ascontiguousarray(images).reshape(count, -1) if count else ()
    return np.fromiter(map(xxhash.xxh3_64_intdigest, rows), np.uint64, count)
