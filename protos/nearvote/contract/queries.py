"""The many forms that a batch of images arrives in, reduced to two: an array, or a list of pictures."""

import os
import sys
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from nearvote.contract.errors import InvalidInputError
from nearvote.contract.results import Array

if TYPE_CHECKING:
    from PIL.Image import Image

Picture: TypeAlias = "bytes | str | os.PathLike[str] | Image"
"""An image that has still to be decoded or converted: encoded bytes, a file's path or a Pillow image."""

Batch: TypeAlias = "Array | list[Picture]"

Queries: TypeAlias = Any
"""Anything that `np.asarray` takes, a picture, or a list of arrays or of pictures."""


def as_batch(queries: Queries) -> Batch:
    """Return a list of pictures, or else an array of real numbers whose shape is left as it came."""
    if type(queries) is not np.ndarray:
        if _is_picture(queries):
            return [queries]
        if isinstance(queries, list | tuple) and any(map(_is_picture, queries)):
            if not all(map(_is_picture, queries)):
                raise InvalidInputError("A batch holds either arrays or pictures; this one mixes them.")
            return list(queries)
        queries = _as_array(queries)
    array: Array = queries
    if array.dtype.kind in "uif":
        return array
    if array.dtype.kind == "b":
        return array.astype(np.uint8)
    if array.dtype.kind in "OU" and array.ndim == 1 and all(map(_is_picture, array)):
        return list(array.tolist())
    raise InvalidInputError(f"Images and vectors must hold real numbers, not values of type {array.dtype}.")


def _is_picture(item: object) -> bool:
    # A Pillow image can exist only once Pillow is imported, so a caller who sends arrays never loads it.
    pillow = sys.modules.get("PIL.Image")
    return isinstance(item, bytes | str | os.PathLike) or (pillow is not None and isinstance(item, pillow.Image))


def _as_array(queries: Queries) -> Array:
    try:
        return np.asarray(queries)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InvalidInputError(f"The images don't form one array: {error}") from error
