"""The many forms that a batch of images arrives in, reduced to two: an array, or a list of pictures."""

import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from nearvote.contract.errors import InvalidInputError
from nearvote.contract.forms import Form
from nearvote.contract.results import Array

if TYPE_CHECKING:
    from PIL.Image import Image

Picture: TypeAlias = "bytes | str | os.PathLike[str] | Image"
"""An image that has still to be decoded or converted: encoded bytes, a file's path or a Pillow image."""

Batch: TypeAlias = "Array | list[Picture]"

Queries: TypeAlias = Any
"""Anything that `np.asarray` takes, a picture, a list of arrays or of pictures, or a `Dataset`."""


def as_batch(queries: Queries, form: Form | None = None) -> Batch:
    """Return a list of pictures, or else an array of real numbers whose shape is left as it came.

    Given the index's `form`, a data frame's columns are put in its order. A data set and its images, which this
    package does not know, choose their own batch through `batch_for`.
    """
    if type(queries) is not np.ndarray:
        if hasattr(queries, "batch_for"):
            return as_batch(queries.batch_for(form))
        if _is_picture(queries):
            return [queries]
        if isinstance(queries, list | tuple) and any(map(_is_picture, queries)):
            if not all(map(_is_picture, queries)):
                raise InvalidInputError("A batch holds either arrays or pictures; this one mixes them.")
            return list(queries)
        if form and form.resizes and _are_mixed_frames(queries):
            from PIL.Image import fromarray

            return list(map(fromarray, queries))
        queries = in_order(_as_array(queries), columns_of(queries), form.columns) if form else _as_array(queries)
    array: Array = queries
    if array.dtype.kind in "uif":
        return array
    if array.dtype.kind == "b":
        return array.astype(np.uint8)
    if array.dtype.kind in "OU" and array.ndim == 1 and all(map(_is_picture, array)):
        return list(array.tolist())
    raise InvalidInputError(f"Images and vectors must hold real numbers, not values of type {array.dtype}.")


def needs_form(queries: Queries) -> bool:
    """Whether the batch that these queries make depends on the index."""
    return type(queries) is not np.ndarray and (
        getattr(queries, "needs_form", False) or bool(columns_of(queries)) or _are_mixed_frames(queries)
    )


def columns_of(table: object) -> tuple[str, ...]:
    """The headers of a data frame or of one of its rows. Numbered columns have none."""
    for attribute in ("column_names", "columns", "index"):
        if (headers := getattr(table, attribute, None)) is not None and not callable(headers):
            return tuple(headers) if all(isinstance(header, str) for header in headers) else ()
    return ()


def in_order(values: Array, headers: Sequence[str], wanted: Sequence[str]) -> Array:
    """The `wanted` columns of a table, if both sides name theirs. Of several with one header, each in its turn."""
    if not headers or not wanted or tuple(headers) == tuple(wanted):
        return values
    places: dict[str, list[int]] = {}
    for place, header in enumerate(headers):
        places.setdefault(_spelling(header), []).append(place)
    order = []
    for header in wanted:
        if not (alike := places.get(_spelling(header))):
            raise InvalidInputError(
                f"The table has no column {header!r:.60}, as the references do. It has {', '.join(headers):.200}."
            )
        order.append(next((place for place in alike if headers[place] == header), alike[0]))
        alike.remove(order[-1])
    chosen = values[..., order]
    return _as_array(chosen.tolist()) if chosen.dtype.kind == "O" else chosen  # other columns may have held text


def _spelling(header: str) -> str:
    return "".join(filter(str.isalnum, header.casefold()))


def _are_mixed_frames(queries: object) -> bool:
    return (
        isinstance(queries, list | tuple)
        and all(isinstance(frame, np.ndarray) and frame.dtype == np.uint8 for frame in queries)
        and len({frame.shape for frame in queries}) > 1
        and all(frame.ndim > 1 and frame.shape[2:] in ((), (3,), (4,)) for frame in queries)
    )


def _is_picture(item: object) -> bool:
    # A Pillow image can exist only once Pillow is imported, so a caller who sends arrays never loads it.
    pillow = sys.modules.get("PIL.Image")
    return isinstance(item, bytes | str | os.PathLike) or (pillow is not None and isinstance(item, pillow.Image))


def _as_array(queries: Queries) -> Array:
    try:
        return np.asarray(queries)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InvalidInputError(f"The images don't form one array: {error}") from error
